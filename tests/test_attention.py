"""The attention kernels, forward and backward, against float64."""

import pytest
import torch

import cases
import reference
from cases import integers
from compare import assert_attention, assert_same_bits
from marks import params, sanitize, small

FORWARD = ("out", "lse")


def check(lib, case, *, cancels=False, **options):
    got = lib.attention(case, **options)
    assert_attention(got, case, cancels=cancels)
    return got


@pytest.mark.parametrize(("H", "D", "K"), [(64, 576, 2048), (128, 512, 1152), (64, 512, 640), (32, 576, 512)])
def test_model_shapes(lib, H, D, K):
    check(lib, cases.attention(lib.home, T=6, H=H, D=D, N=3000, K=K))


@pytest.mark.parametrize("D", [512, 576])
@params("H", [1, 32, 65], [3, 8, 16, 17, 48, 64, 96, 127, 128])
def test_head_counts(lib, H, D):
    check(lib, cases.attention(lib.home, T=3, H=H, D=D, K=130), cancels=H == 1)


@params(
    "D,d_v",
    [(16, 16), (80, 48), (144, 144), (192, 128), (528, 496), (576, 576)],
    [(64, 64), (128, 128), (272, 256), (496, 496), (560, 512), (560, 16)],
)
def test_other_dimensions(lib, D, d_v):
    check(lib, cases.attention(lib.home, H=20, D=D, d_v=d_v))


@params("K", [1, 65], [2, 31, 32, 33, 63, 64, 127, 128, 129, 191, 257, 5000])
def test_slot_counts(lib, K):
    check(lib, cases.attention(lib.home, K=K))


@small
def test_a_long_row_with_a_gap(lib):
    """Kernels read ids 2048 at a time, and skip whole tiles of dead slots."""
    case = cases.attention(lib.home, T=1, H=8, N=300, K=2200)
    case.indices[:, 70:2000] = -1
    check(lib, case)


@small
@pytest.mark.parametrize("sink", [None, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_sink_types(lib, sink):
    case = cases.attention(lib.home, T=2, K=40)
    check(lib, case.replace(sink=case.sink.to(sink) if sink else None))


@params("dtype", [torch.float16], [torch.float32])
@pytest.mark.parametrize("D", [512, 576])
def test_other_types(lib, dtype, D):
    check(lib, cases.attention(lib.home, D=D, dtype=dtype))


@params("scale", [-0.05], [0.0, 0.1])
def test_scales(lib, scale):
    check(lib, cases.attention(lib.home).replace(scale=scale))


def test_more_queries_than_processors(lib):
    case = cases.attention(lib.home, T=700, H=4, N=500, K=70)
    check(lib, case.replace(lengths=cases.random_bounds(700, 70).to(lib.home)))


def test_keys_far_apart(lib):
    """Enough keys that a backward which works by key range has several."""
    case = cases.attention(lib.home, T=12, H=64, N=4096, K=300)
    spread = case.replace(kv=case.kv.repeat(10, 1), indices=case.indices * 10)
    check(lib, spread)
    check(lib, spread.replace(indices=spread.indices.sort().values))


@small
@pytest.mark.parametrize("empty", ["T", "N", "K"])
def test_empty_extents(lib, empty):
    got = check(lib, cases.attention(lib.home, **{empty: 0}))
    assert not any(got[name].any() for name in ("out", "dq", "dkv", "d_sink"))


# ---- Empty rows and dead slots ----


@small
@sanitize
@pytest.mark.parametrize(("H", "D"), [(16, 576), (72, 512)])
def test_empty_rows_among_others(lib, H, D):
    case = cases.attention(lib.home, T=9, H=H, D=D, K=192)
    case.lengths = integers([0, -3, 1, 63, 64, 65, 192, 1000, 0], lib.home)
    case.indices[6] = -1
    got = check(lib, case)

    empty, others = [0, 1, 6, 8], [2, 3, 4, 5, 7]
    assert not got["out"][empty].any()
    assert not got["dq"][empty].any()
    assert (got["lse"][empty] == -torch.inf).all()
    assert_same_bits({name: got[name][others] for name in FORWARD}, lib.forward(case.rows(others)))


@small
@pytest.mark.parametrize("how", ["lengths", "padding"])
@pytest.mark.parametrize("sink", [False, True])
def test_all_rows_empty(lib, how, sink):
    case = cases.attention(lib.home, sink=sink)
    if how == "lengths":
        case.lengths = integers([0, -1, 0, -(2**31)], lib.home)
    else:
        case.indices.fill_(-1)
    got = lib.attention(case)
    assert (got.pop("lse") == -torch.inf).all()
    assert not any(value.any() for value in got.values())


@small
def test_an_empty_row_may_hold_anything(lib):
    """Padding tokens often hold garbage."""
    case = cases.attention(lib.home)
    case.lengths = integers([96, 0, 50, 96], lib.home)
    case.indices[3] = -1
    truth = reference.attention(case)
    case.q[[1, 3]] = case.dout[[1, 3]] = torch.nan
    assert_attention(lib.attention(case), case, truth=truth)


@small
@sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_dead_slots_act_as_padding(lib, dtype):
    case = cases.attention(lib.home, T=5, N=400, K=200)
    case.indices = cases.spoil(case.indices.to(dtype), 400, 0.3)
    case.indices[0, :128] = 400  # whole tiles are dead, before the first live slot and between two
    case.indices[1, 64:128] = -1
    case.lengths = integers([200, 200, 70, 129, 5], lib.home, dtype)
    live = reference.live_slots(case)
    padded = case.replace(indices=case.indices.where(live, -1).int(), lengths=None, kv=case.kv.clone())

    named = torch.zeros(400, dtype=torch.bool, device=lib.home)
    named[case.indices[live]] = True
    case.kv[~named] = torch.nan
    got = check(lib, case)
    assert_same_bits(got, check(lib, padded), FORWARD)


@small
def test_first_and_last_keys_do_not_leak(lib):
    """Kernels are tempted to point dead slots at one of these."""
    case = cases.attention(lib.home, K=70)
    case.indices = cases.spoil(case.indices.clamp(1, 198), 200, 0.4)
    case.kv[0], case.kv[-1] = torch.nan, torch.inf
    check(lib, case)


@small
def test_repeated_ids_count_each_time(lib):
    case = cases.attention(lib.home, N=3, K=150)
    check(lib, case)
    once = lib.forward(case.replace(indices=case.indices[:, :1]))
    twice = lib.forward(case.replace(indices=case.indices[:, [0, 0]]))
    torch.testing.assert_close(twice["lse"], once["lse"] + 0.6931472)


@small
def test_one_key_and_no_sink_has_no_dq(lib):
    case = cases.attention(lib.home, K=1, sink=False)
    got = check(lib, case, cancels=True)
    assert torch.equal(got["out"], case.kv[case.indices, :512].expand_as(got["out"]))


# ---- Number range ----


@params("shift", [-300.0], [-40.0, 40.0, 300.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_logits_far_from_zero(lib, shift, dtype):
    case = cases.attention(lib.home, dtype=dtype)
    case.kv[:, -16:] = 4
    case.q[..., -16:] = shift / (64 * case.scale)
    case.sink += shift
    case.lengths = integers([96, 70, 33, 96], lib.home)
    check(lib, case)


@small
@pytest.mark.parametrize("D", [512, 576])
def test_a_sharp_softmax(lib, D):
    case = cases.attention(lib.home, H=16, D=D, N=400, K=256)
    check(lib, case.replace(q=case.q * 40))


@params("order", ["rising"], ["falling", "random"])
def test_logits_far_from_each_other(lib, order):
    """The running maximum moves at every tile, or never."""
    case = cases.attention(lib.home, H=16, N=256, K=256, sink=False)
    case.kv[:, -1] = torch.arange(256) / 16
    case.q[..., -1] = 150
    ids = {"rising": torch.arange(256), "falling": torch.arange(256).flip(0), "random": torch.randperm(256)}
    case.indices[:] = ids[order]
    check(lib, case)


@small
def test_sinks_far_from_zero(lib):
    case = cases.attention(lib.home, H=12)
    largest = torch.finfo(torch.float32).max
    sinks = [-torch.inf, -largest, -1e4, -100, -20, 0, 5, 20, 100, 1e4, largest, torch.inf]
    case.sink = torch.tensor(sinks, device=lib.home)
    case.lengths = integers([96, 0, 1, 65], lib.home)
    check(lib, case)


@params("mean", [2.0, 8.0], [0.5, 1.0])
@pytest.mark.parametrize(("D", "sink"), [(576, False), (576, True), (512, False)])
def test_keys_that_share_a_mean(lib, mean, D, sink):
    case = cases.attention(lib.home, H=16, D=D, N=400, K=256, sink=sink)
    case.kv = (case.kv + mean * torch.randn(D).sign().to(lib.home)).bfloat16()
    check(lib, case)


@small
@pytest.mark.parametrize("shifted", ["clusters", "outlier", "rotated"])
def test_keys_whose_last_columns_are_far_from_their_plain_mean(lib, shifted):
    """out has no columns past 511 to correct dq with. The keys that get the attention count."""
    case = cases.attention(lib.home, T=2, H=16, N=256, K=256, sink=False)
    case.indices[:] = torch.arange(256)
    positions = torch.arange(256.0, device=lib.home)[:, None]
    angles = (255 - positions) * 1e4 ** -torch.linspace(0, 1, 32, device=lib.home)
    shifts = {
        "clusters": (positions - 127.5).sign() * 8,
        "outlier": (positions == 0) * -3000,
        "rotated": torch.cat([angles.cos(), angles.sin()], 1) * 12,
    }
    case.kv[:, 512:] += shifts[shifted]
    case.q[..., 512:544] += 2
    check(lib, case)


def test_a_very_long_row_of_keys_that_share_a_mean(lib):
    case = cases.attention(lib.home, T=1, H=4, N=4000, K=200_000, sink=False)
    case.kv[:, 512:] += 16
    check(lib, case)


@params("D,d_v,K,period", [(192, 128, 4096, 0)], [(576, 512, 8192, 0), (576, 512, 16384, 56)])
def test_a_long_row_that_repeats_keys_with_a_common_mean(lib, D, d_v, K, period):
    """It is padded with id 0, or cycles through a few ids. Its tiles are alike, and must not round alike."""
    case = cases.attention(lib.home, T=1, H=16, D=D, d_v=d_v, N=K // 4, K=K, sink=False)
    mean = torch.randn(D).sign() * torch.tensor([1.5] * d_v + [8] * (D - d_v))
    case.kv = (case.kv.float() + mean.to(lib.home)).bfloat16()
    slots = torch.arange(K)
    case.indices[0] = slots % period if period else slots * (slots < K // 4)
    check(lib, case)


@params("repeated", [False, True], [])
def test_one_key_with_most_of_the_weight_among_keys_with_a_mean(lib, repeated):
    """By its logit, or by filling most slots. Only for some means is delta's error near what is allowed."""
    for mean in (1, 1.5, 2, 3) * 3:
        case = cases.attention(lib.home, T=1, H=16, D=512, N=128, K=128, sink=False)
        case.indices[0] = torch.arange(128)
        if repeated:
            case.indices[0, 16:], case.q = 0, case.q * 1.5
        else:
            case.q += case.kv[0] / 4
        case.kv += mean * torch.randn(512, device=lib.home).sign()
        check(lib, case)


@small
@pytest.mark.parametrize("K", [1, 70])
def test_many_short_rows_that_one_key_dominates(lib, K):
    """delta's error outweighs ds in each, so Hopper sweeps each again, straight after the first sweep."""
    case = cases.attention(lib.home, T=16 if lib.backend.emulated else 600, H=4, K=K, sink=False)
    check(lib, case.replace(q=case.q * 40), cancels=True)


@small
def test_rows_that_start_at_any_tile(lib):
    """With several waves of rows, Hopper's backward starts each at another tile and wraps round."""
    case = cases.attention(lib.home, T=13 if lib.backend.emulated else 700, H=4, D=512, N=500, K=300)
    case.lengths = integers([(300, 300, 130, 300, 0, 64, 300)[t % 7] for t in range(len(case.q))], lib.home)
    case.indices[::3, 64:192] = -1
    check(lib, case)


@params(
    "H,K,deterministic",
    [(2, 150, False), (66, 150, True)],
    [(1, 300, False), (8, 2000, True), (65, 256, False)],
)
def test_ids_in_any_order_among_many_keys(lib, H, K, deterministic):
    """Where the sums outgrow L2, Hopper's backward sorts a row's ids into its own rows of dq, if they fit."""
    T, N = (300, 20_000) if lib.backend.device == "cuda" else (6, 200)
    case = cases.attention(lib.home, T=T, H=H, D=512, N=N, K=K)
    case.lengths = integers([(K, K, 70, K, 0)[t % 5] for t in range(T)], lib.home)
    case.indices[::3] = case.indices[::3].sort().values
    case.indices[1::2, ::7] = N
    case.q[1::4] *= 40
    check(lib, case.replace(indices=case.indices.long()), deterministic=deterministic)


@pytest.mark.parametrize("size", [1e-20, 1e-8, 1e8])
def test_gradients_of_any_size(lib, size):
    case = cases.attention(lib.home)
    check(lib, case.replace(dout=case.dout * size))


def test_dkv_is_not_summed_in_16_bits(lib):
    """600 queries add much the same to one key. A bfloat16 sum would stop growing at 256 terms."""
    case = cases.attention(lib.home, T=600, H=2, N=2, K=2)
    case.indices[:] = torch.arange(2)
    case.dout = case.dout / 8 + 1
    check(lib, case)


# ---- Layouts, options and repeatability ----


@small
@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[sanitize] * (name == "shifted")) for name in cases.LAYOUTS[1:]]
)
def test_strided_inputs(lib, layout):
    case = cases.attention(lib.home, T=3, K=70)
    case.lengths = integers([70, 3, 66], lib.home)
    strided = case.map(lambda tensor: cases.relaid(tensor, layout))
    forward = lib.forward(strided)
    assert_same_bits(forward, lib.forward(case))
    saved = {name: cases.relaid(value, layout) for name, value in forward.items()}
    assert_attention(lib.backward(strided, saved), case)


@small
def test_broadcast_inputs(lib):
    case = cases.attention(lib.home)
    case.q = case.q[:1].expand_as(case.q)
    case.indices = case.indices[:1].expand_as(case.indices)
    case.dout = case.dout[:1, :1, :1].expand_as(case.dout)
    case.sink = case.sink[:1].expand_as(case.sink)
    check(lib, case)


@small
def test_dkv_in_float32(lib):
    assert check(lib, cases.attention(lib.home), dkv_dtype=torch.float32)["dkv"].dtype == torch.float32


@params("limit", [1], [300_000, 5_000_000])
def test_little_scratch(lib, limit):
    case = cases.attention(lib.home, T=7, H=64, K=130)
    case.lengths = integers([130, 0, 64, 130, 1, 100, 130], lib.home)
    check(lib, case, scratch_limit=limit)


@pytest.mark.parametrize(("H", "D"), [(16, 576), (128, 512)])
def test_a_row_depends_on_no_other_nor_on_the_sizes(lib, H, D):
    case = cases.attention(lib.home, T=150, H=H, D=D, K=150)
    case.lengths = cases.random_bounds(150, 150).to(lib.home)
    whole = lib.forward(case)
    more_keys = case.replace(kv=torch.cat([case.kv, case.kv.new_ones(20_000, D)]))
    assert_same_bits(lib.forward(more_keys), whole)
    for rows in (slice(0, 1), slice(1, 49), slice(49, 149), torch.randperm(150)):
        assert_same_bits(lib.forward(case.rows(rows)), {name: whole[name][rows] for name in FORWARD})
