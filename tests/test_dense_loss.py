"""The dense indexer loss and its pieces on every back end."""

import pytest
import torch

import cases
import dense_losses as dense
from calls import Output
from compare import assert_same_bits
from marks import card, params, sanitize, small

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def check(lib, c, *, cancels=False, **options):
    got = dense.run(lib, c, **options)
    dense.assert_loss(got, c, factor=options.get("gradient_scale", 1), cancels=cancels)
    return got


def local_columns(matrix, c, width, outside):
    """A [T, N] matrix with each row's range moved to the front."""
    moved = matrix.new_full((len(matrix), width), outside)
    for to, row, seen in zip(moved, matrix, c.visible(), strict=True):
        to[: int(seen.sum())] = row[seen][:width]
    return moved


def check_target(lib, c):
    lib.skip_unless_typed(c.q.dtype)
    lse, mass = dense.true_target(c)
    got = lib.call("dense_lse", **c.attention(), lse=Output(lse.shape, F32))
    torch.testing.assert_close(got["lse"].double(), lse, rtol=2e-5, atol=1e-4)
    got |= lib.call("dense_mass", **c.attention(), **got, mass=Output(mass.shape, F32))
    if c.window:
        assert_same_bits(got, lib.call("dense_mass", **c.attention(), mass=Output(mass.shape, F32)))
    torch.testing.assert_close(
        got["mass"].double(), mass, rtol=2e-4 + 1e-6 * float(lse.nan_to_num(0, 0, 0).abs().max()), atol=1e-25
    )
    return got


def check_backward(lib, c, d_scores, **options):
    lib.skip_unless_typed(c.index_q.dtype)
    indexer = c.indexer()
    junk_outside = d_scores.where(c.visible(), torch.nan)
    outputs = dense.gradient_outputs(indexer, **options)
    got = lib.call("indexer_scores_backward", **indexer.inputs(), d_scores=junk_outside, **outputs)
    dense.assert_gradients(got, dense.true_gradients(indexer, d_scores), indexer.q.dtype)
    return got


@params(
    "T, N, H, D, dtype",
    [(4, 300, 64, 576, BF16), (2, 200, 128, 512, F16), (21, 150, 5, 48, BF16), (7, 140, 33, 272, F16)],
    [(300, 500, 1, 16, F16), (70, 1000, 16, 576, BF16), (9, 3000, 100, 320, BF16), (40, 333, 12, 192, F32)],
)
def test_lse_and_mass(lib, T, N, H, D, dtype):
    check_target(lib, dense.case(lib.home, T=T, N=N, H=H, D=D, dtype=dtype, window=H != 64))


@params("T, N, H", [(1, 2500, 3), (530, 100, 65)], [(1100, 200, 33), (3, 20000, 16)])
def test_few_rows_of_many_keys_and_many_of_few(lib, T, N, H):
    c = dense.case(lib.home, T=T, N=N, H=H, D=16)
    if lib.backend.emulated and T > 100:
        c.ends[torch.arange(T) % 40 != 1] = 0
    check_target(lib, c)


def test_more_keys_than_the_cpu_keeps_the_products_of(lib):
    c = dense.case(lib.home, T=4, N=120_000, H=64, D=16, window=True)
    c.starts = c.ends = None
    want = check_target(lib, c)["mass"][:, :90_000]
    cut = lib.call("dense_mass", **c.attention(), mass=Output(want.shape, F32), local=True)
    assert torch.equal(cut["mass"], want)


@params("gain", [-30], [0, 200])
def test_logits_far_from_zero(lib, gain):
    c = dense.case(lib.home, window=True)
    c.kv *= torch.linspace(0.1, 1, len(c.kv), device=lib.home)[:, None]
    c.scale *= gain
    c.sink[:3] = torch.tensor([torch.inf, -torch.inf, 1e4])
    check_target(lib, c)


@params("width", [77], [400])
def test_local_columns(lib, width):
    c = dense.case(lib.home)
    whole = check_target(lib, c)
    options = {"lse": whole["lse"], "mass": Output((len(c.q), width), F32), "local": True}
    got = lib.call("dense_mass", **c.attention(), **options, outside=-torch.inf)["mass"]
    assert torch.equal(got, local_columns(whole["mass"], c, width, -torch.inf))
    untouched = lib.call("dense_mass", **c.attention(), **options, ranges_only=True)["mass"]
    assert torch.equal(untouched.nan_to_num(-torch.inf, neginf=0), got)

    d_scores = torch.randn_like(whole["mass"])
    fields = {"d_scores": local_columns(d_scores, c, width, torch.nan), **dense.gradient_outputs(c.indexer())}
    got = lib.call("indexer_scores_backward", **c.indexer().inputs(), **fields, local=True)
    c.ends = c.ends.minimum(c.starts + width)
    dense.assert_gradients(got, dense.true_gradients(c.indexer(), d_scores), BF16)


@params(
    "T, N, Hi, dtype",
    [(5, 300, 64, BF16), (9, 200, 24, F16), (19, 130, 1, BF16), (1, 2000, 32, BF16), (40, 50, 33, F16)],
    [(100, 900, 16, BF16), (100, 700, 5, F32), (1, 12000, 40, F16), (700, 60, 17, BF16)],
)
def test_scores_backward(lib, T, N, Hi, dtype):
    c = dense.case(lib.home, T=T, N=N, Hi=Hi, dtype=dtype)
    check_backward(lib, c, torch.randn(T, N, device=lib.home), dq_dtype=F32 if Hi == 1 else None)


@params("size, gain", [(1e-12, 1e-3)], [(1e9, 1), (1e-6, 1e6), (1, 1e-9)])
def test_float16_keeps_its_digits_at_any_scale(lib, size, gain):
    c = dense.case(lib.home, dtype=F16)
    c.weights *= gain
    rows = torch.logspace(0, -5, len(c.q), device=lib.home)[:, None]
    check_backward(lib, c, size * rows * torch.randn(c.visible().shape, device=lib.home), dq_dtype=F32)


@params("sign", [-1], [0])
def test_products_that_are_not_positive_give_exact_zeros(lib, sign):
    c = dense.case(lib.home)
    c.index_q, c.index_k = c.index_q.abs(), sign * c.index_k.abs()
    got = check(lib, c)
    assert not any(got[name].any() for name in dense.GRADIENTS)


@params(
    "H, D, Hi, dtype, window",
    [(64, 576, 32, BF16, False), (8, 512, 64, F16, True)],
    [(128, 576, 64, BF16, False), (64, 512, 64, BF16, True), (3, 32, 7, F32, True)],
)
def test_loss(lib, H, D, Hi, dtype, window):
    check(lib, dense.case(lib.home, H=H, D=D, Hi=Hi, dtype=dtype, window=window), gradient_scale=1 / 6)


@sanitize
@params("documents, limit", [((70, 1, 45), 40_000)], [((80, 64, 3, 150), 0), ((200, 129), 100_000)])
def test_packed_documents_in_chunks(lib, documents, limit):
    c = dense.case(lib.home, documents=documents, Hi=4, window=True)
    check(lib, c, scratch_limit=limit, max_keys=max(documents))


def test_more_rows_than_the_lse_takes_at_a_time(lib):
    check(lib, dense.case(lib.home, T=8300, N=20, H=2, D=16, Hi=1), scratch_limit=500_000)


@small
def test_a_row_above_max_keys_has_a_loss_of_nan(lib):
    c = dense.case(lib.home, documents=(9, 4))
    assert dense.run(lib, c, max_keys=7)["loss"].isnan().tolist() == [7 <= t < 9 for t in range(13)]


@small
@sanitize
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_padding_adds_exactly_nothing(lib, dtype):
    c = dense.case(lib.home, T=12, N=400, dtype=dtype, window=True)
    c.starts = cases.integers([0, 0, 5, 90, 90, 200, 2**40, -9, 390, 250, 0, 7], lib.home, torch.int64)
    c.ends = cases.integers([0, 60, 5, 91, 20, 330, 2**41, 3, 2**33, 280, -3, 7], lib.home, torch.int64)
    clean = check(lib, c)
    rows, keys = ~c.visible().any(1), ~c.visible().any(0)
    c.q[rows] = c.index_q[rows] = c.weights[rows] = c.kv[keys] = c.index_k[keys] = torch.nan
    got = dense.run(lib, c)
    assert all(torch.equal(got[name], clean[name]) for name in clean)
    assert not any(
        t.any() for t in (got["loss"][rows], got["dq"][rows], got["d_weights"][rows], got["dk"][keys])
    )


@params("T, N", [(0, 9), (3, 0), (0, 0)], [])
def test_no_rows_or_keys(lib, T, N):
    assert not any(t.any() for t in dense.run(lib, dense.case(lib.home, T=T, N=N, window=True)).values())


@params("dtype", [BF16], [F16])
@pytest.mark.parametrize(("mean", "lean"), [(2, 0), (8, 0), (8, 0.3)])
def test_keys_that_share_a_mean(lib, dtype, mean, lean):
    """Heads that `lean` towards the mean are positive on every key, and none of it is left in their dq."""
    c = dense.case(lib.home, dtype=dtype)
    shared = torch.randn(128, device=lib.home)
    c.index_q += lean * shared
    c.index_k += mean * shared
    c.kv += 2 * torch.randn(c.kv.shape[1], device=lib.home)
    check(lib, c)


@small
def test_a_known_lse_or_mass_gives_the_same_bits(lib):
    c = dense.case(lib.home, window=True)
    want, target = check(lib, c), check_target(lib, c)
    blind = c.replace(window_kv=torch.zeros_like(c.window_kv))
    assert_same_bits(dense.run(lib, blind, lse=target["lse"]), want)
    assert_same_bits(dense.run(lib, blind, mass=local_columns(target["mass"], c, len(c.kv), torch.nan)), want)
    assert_same_bits(dense.run(lib, c, dq=None, dk=None, d_weights=None), want, ["loss"])


@params("layout", ["padded", "transposed"], ["shifted", "stepped"])
def test_layouts_give_the_same_bits(lib, layout):
    c = dense.case(lib.home, N=150, window=True)
    assert_same_bits(dense.run(lib, c.map(lambda t: cases.relaid(t, layout))), dense.run(lib, c))


@small
def test_broadcast_inputs(lib):
    c = dense.case(lib.home, N=150)
    c.q, c.index_q = c.q[:1].expand_as(c.q), c.index_q[:, :1].expand_as(c.index_q)
    check(lib, c)
    check(lib, c.replace(q=c.q[:, :1].expand_as(c.q), kv=c.kv[:1].expand_as(c.kv)))


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_hostile_ranges(lib, seed):
    torch.manual_seed(seed)
    T, N, H, steps, Hi = (int(torch.randint(1, most + 1, ())) for most in (60, 900, 128, 36, 64))
    c = dense.case(lib.home, T=T, N=N, H=H, D=16 * steps, Hi=Hi, dtype=(BF16, F16)[seed % 2], window=seed < 4)
    c.starts, c.ends = (cases.random_bounds(T, N, torch.int64).to(lib.home) for _ in range(2))
    check(lib, c, scratch_limit=seed * 20_000, cancels=True)


@card
@pytest.mark.parametrize("documents", [(2500,), (700, 5, 300, 1100, 64)], ids=str)
def test_many_rows_repeat_bit_for_bit(lib, documents):
    c = dense.case(lib.home, documents=documents, H=16, D=576, Hi=16)
    first = check(lib, c)
    for _ in range(3):
        assert_same_bits(dense.run(lib, c), first)


@small
@pytest.mark.parametrize("H", [64, 128])
def test_the_workspace_is_under_256_mib_at_128k_tokens_and_then_grows_linearly(lib, H):
    def size(tokens, **options):
        shapes = {"q": (H, 576), "kv": (576,), "index_q": (64, 128), "index_k": (128,), "dq": (64, 128)}
        floats = {"weights": (64,), "loss": (), "dk": (128,), "d_weights": (64,)}
        tensors = {
            name: torch.empty(tokens, *shape, dtype=F32 if name in floats else BF16, device="meta")
            for name, shape in (shapes | floats).items()
        }
        return lib.workspace_bytes("dense_indexer_loss", **tensors, **options)

    assert max(size(2**13), size(2**17), size(2**17, max_keys=64)) < 256 << 20
    assert size(2**22) < 4 * size(2**20) < 32 * (256 << 20)
