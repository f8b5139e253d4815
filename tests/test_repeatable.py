"""The backward in deterministic mode: the same bits on every run, and the same error bounds."""

import pytest
import torch

import cases
import reference
from compare import BOUNDS, assert_attention, assert_near, assert_same_bits
from marks import card, params, sanitize, small
from public import train


@pytest.fixture
def repeat(lib, monkeypatch):
    """Gives a case's gradients, having seen that another order of events and of chunks gives the same."""

    def run(case):
        forward = lib.forward(case)
        first = lib.backward(case, forward, deterministic=True, dkv_dtype=torch.float32)
        monkeypatch.setenv("FOVEAL_EMULATOR_SEED", "1")
        again = lib.backward(case, forward, deterministic=True, dkv_dtype=torch.float32, scratch_limit=2**20)
        assert_same_bits(again, first)
        return first

    return run


def assert_rows(got, truth, rows, name="dkv"):
    """Holds some keys to the bound on their own."""
    assert_near(name, got[name][rows], reference.Truth(*(t[rows] for t in truth[name])), BOUNDS[name])


@params("T,H,dtype", [(2, 72, torch.bfloat16), (3, 8, torch.float16)], [(300, 128, torch.bfloat16)])
@sanitize
def test_both_pools(lib, repeat, T, H, dtype):
    case = cases.pooled_attention(lib.home, "ids and window", T=T, H=H, N=40, dtype=dtype)
    assert_attention(repeat(case), case)


@params(
    "D,d_v",
    [(80, 48), (144, 144), (208, 176)],
    [(16, 16), (192, 128), (496, 496), (512, 448), (512, 512), (528, 512), (576, 576)],
)
@pytest.mark.parametrize("spike", [1, 3000])
def test_other_dimensions(lib, repeat, D, d_v, spike):
    """A spike in a few columns makes addends that are too large for one add."""
    case = cases.pooled_attention(lib.home, "range and window", D=D, d_v=d_v)
    case.dout[:, 0, [3, d_v - 1]] *= spike
    assert_attention(repeat(case), case)


@params("ratio", [1e4, 1e20], [1e-25])
def test_a_small_document_beside_a_large_one(lib, repeat, ratio):
    """Each has 30 keys of its own, and both pick the last 4."""
    case = cases.attention(lib.home, T=4, N=64, K=64)
    case.indices %= 30
    case.indices[2:] += 30
    case.indices[:, :4] = torch.arange(60, 64)
    case.dout[2:] *= ratio
    got, truth = repeat(case), reference.attention(case)
    for keys in (slice(0, 30), slice(30, 60), slice(60, 64)):
        assert_rows(got, truth, keys)


@params("gap", [14.0], [3.0, 7.0, -14.0])
def test_a_pool_that_gets_next_to_no_attention(lib, repeat, gap):
    case = cases.pooled_attention(lib.home, "range and window", sink=False)
    case.q[..., -16:] = gap / (64 * case.scale)
    case.kv[:, -16:], case.window_kv[:, -16:] = 0, 4
    assert_attention(repeat(case), case)


@pytest.mark.parametrize("gap", [13.0, 20.0, 24.0, 40.0])
def test_a_key_with_very_many_addends_and_next_to_no_attention(lib, repeat, gap):
    case = cases.pooled_attention(lib.home, "ids and window", T=1, H=1, D=512, N=1, K=2**17 + 1, sink=False)
    case.lengths[:], case.window_starts[:], case.window_ends[:] = 2**17 + 1, 0, 150
    case.q[..., -16:] = gap / (64 * case.scale)
    case.kv[:, -16:], case.window_kv[:, -16:] = 0, 4
    assert_attention(repeat(case), case)


@params("sharpness", [40], [3, 8])
def test_a_few_keys_take_all_the_attention(lib, repeat, sharpness):
    case = cases.attention(lib.home, T=2, N=400, K=256, sink=False)
    case.q *= sharpness
    assert_attention(repeat(case), case)


@params("others", [1e-9], [0.0, 1e-3])
def test_dout_in_one_element(lib, repeat, others):
    """A guess from some of its columns misses it."""
    case = cases.attention(lib.home, T=3, N=40, K=40)
    case.dout *= others
    case.dout[1, 5, 300] = 1
    assert_attention(repeat(case), case, cancels=True)


@small
@pytest.mark.parametrize("empty", ["T", "N", "K", "dout"])
def test_nothing_to_add(lib, repeat, empty):
    case = cases.attention(lib.home, **{"T": 2} | ({} if empty == "dout" else {empty: 0}))
    case.dout *= empty != "dout"
    assert not any(gradient.any() for gradient in repeat(case).values())


@params("value", [torch.inf], [torch.nan, -torch.inf])
def test_a_bad_value_reaches_only_its_own_keys_and_head(lib, value):
    case = cases.attention(lib.home, T=2, N=80, K=40)
    case.indices[:] = torch.arange(80).view(2, 40)
    truth = reference.attention(case)
    case.dout[0, 3, 0] = value
    got = lib.attention(case, deterministic=True)
    assert not got["dkv"][:40].isfinite().all(1).any()
    assert_rows(got, truth, slice(40, 80))
    assert got["d_sink"].isfinite().tolist() == [head != 3 for head in range(8)]


@pytest.mark.parametrize(("T", "K"), [(256, 256), (600, 512)])
def test_keys_with_very_many_addends_of_one_sign(lib, repeat, T, K):
    """Every query is the same, so the truth is T times that of one."""
    one = cases.attention(lib.home, T=1, H=2, D=512, N=2, K=K)
    one.indices[0] = torch.arange(K) == 0
    truth = reference.attention(one)["dkv"]
    got = repeat(one.rows([0] * T))
    assert_near("dkv", got["dkv"] / T, truth, BOUNDS["dkv"])


@card
@pytest.mark.parametrize("pools", ["ids and window", "range and window"])
def test_a_million_queries_on_a_few_keys(lib, pools):
    """Each of 64 queries comes 16,384 times, with as many signs of dout as leave a 64th of the sum."""
    case = cases.pooled_attention(lib.home, pools, T=64, H=1, D=512, N=8, K=8, Nw=8, window=4, sink=False)
    truth = reference.attention(case)
    many = case.rows(torch.arange(64).repeat(2**14))
    many.dout[(2**13 + 2**7) * 64 :] *= -1
    got = lib.attention(many, deterministic=True, dkv_dtype=torch.float32)
    assert_attention({name: got[name] / 2**8 for name in ("dkv", "d_window_kv")}, case, truth=truth)


@card
@pytest.mark.parametrize(("H", "D", "dtype"), [(64, 576, torch.bfloat16), (128, 512, torch.float16)])
def test_a_hundred_runs_beside_a_busy_stream(backend, deterministic_mode, H, D, dtype):
    case = cases.pooled_attention("cuda", "ids and window", T=400, H=H, D=D, N=300, K=200, dtype=dtype)
    case.q[::7] *= 5
    case = case.replace(kv=case.kv.float(), window_kv=case.window_kv.float())
    side, matrix = torch.cuda.Stream(), torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
    deterministic_mode(True)
    first, same = train(case), []
    for run in range(100):
        with torch.cuda.stream(side):
            for _ in range(run % 4):
                matrix @ matrix
        same += [(value == first[name]).all() for name, value in train(case).items()]
    assert torch.stack(same).all()
