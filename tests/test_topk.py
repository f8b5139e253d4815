"""Selection from given scores, compared with no tolerance."""

import pytest
import torch

import cases
import foveal
import reference
from compare import assert_selection
from marks import card, params, sanitize, small


def check(lib, scores, k, lengths=None, **options):
    scores, lengths = scores.to(lib.home), None if lengths is None else lengths.to(lib.home)
    got = lib.topk(scores, k, lengths, **options)
    assert_selection(got, reference.topk(scores, k, ends=lengths))
    return got


def from_bits(bits):
    return bits.int().view(torch.float32)


def with_specials(scores, share):
    specials = torch.tensor(
        [torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-45, -1e-45, 3e38, -3e38]
    )
    chosen = specials[torch.randint(len(specials), scores.shape)]
    return chosen.where(torch.rand(scores.shape) < share, scores)


# Each defeats a shortcut: a coarse histogram, a sampled cut-off, a running one, or a comparison of floats.
PATTERNS = {
    "normal": lambda *shape: torch.randn(shape),
    "all_equal": lambda *shape: torch.full(shape, 1.5),
    "few_values": lambda *shape: torch.randint(-2, 2, shape).float(),
    "one_bucket": lambda *shape: from_bits(0x3F800000 + torch.randint(200, shape)),
    "one_bucket_and_outliers": lambda *shape: with_specials(1 + torch.rand(shape) / 1000, 0.002),
    "relu_zeros": lambda *shape: (torch.randn(shape) - 2.5).relu() * torch.randn(shape).sign(),
    "rising": lambda *shape: torch.arange(shape[1]).float().repeat(shape[0], 1),
    "falling": lambda *shape: -torch.arange(shape[1]).float().repeat(shape[0], 1),
    "periodic": lambda *shape: torch.rand(shape) + 100 * (torch.arange(shape[1]) % 64 == 0),
    "best_in_one_run": lambda *shape: torch.rand(shape) + (torch.arange(shape[1]) * 9 // shape[1] == 4),
    "mostly_nan": lambda *shape: torch.randn(shape).where(torch.rand(shape) < 0.01, torch.nan),
    "mostly_minus_inf": lambda *shape: with_specials(torch.full(shape, -torch.inf), 0.02),
    "specials": lambda *shape: with_specials(torch.randn(shape), 0.9),
    "any_bits": lambda *shape: from_bits(torch.randint(-(2**31), 2**31, shape)),
}


@pytest.mark.parametrize("pattern", PATTERNS)
@params("N,k", [(3001, 200)], [(40_000, 2048), (140_001, 4096)])
def test_hard_scores(lib, pattern, N, k):
    check(lib, PATTERNS[pattern](3, N), k)


@params(
    "T,N,k",
    [(3, 1, 1), (3, 100, 1), (3, 100, 99), (3, 100, 101), (2, 5000, 4096), (0, 9, 4), (3, 0, 4), (3, 9, 0)],
    [
        (235, 705, 705),
        (1000, 2049, 2048),
        (3, 4096, 4096),
        (3, 4097, 4096),
        (2, 1_100_000, 512),
        (5, 70_000, 1),
    ],
)
def test_shapes(lib, T, N, k):
    check(lib, torch.randn(T, N), k)


@small
@sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_lengths(lib, dtype):
    info = torch.iinfo(dtype)
    lengths = torch.tensor([0, -3, 1, 63, 64, 65, 2999, 3000, 3001, info.max, info.min], dtype=dtype)
    scores = torch.randn(len(lengths), 3000).where(torch.arange(3000) < lengths[:, None], torch.inf)
    check(lib, scores, 64, lengths)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@params("N,k", [(1001, 100)], [(50_001, 2048)])
def test_16_bit_scores(lib, dtype, N, k):
    check(lib, with_specials(torch.randn(3, N), 0.02).to(dtype), k)


@small
@pytest.mark.parametrize("layout", cases.LAYOUTS[1:])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strided_inputs(lib, layout, dtype):
    scores, lengths = torch.randn(3, 777).to(lib.home, dtype), cases.integers([777, 40, 501], lib.home)
    check(lib, cases.relaid(scores, layout), 50, cases.relaid(lengths, layout))


@small
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_transposed_rows(lib, dtype):
    check(lib, torch.randn(333, 35).to(lib.home, dtype).T, 50)


@card
@pytest.mark.parametrize(("rows", "keys"), [(101, 1 << 20), (1601, 32771)])
def test_transposed_rows_that_outgrow_the_workspace(device, rows, keys):
    scores = torch.randn(keys, rows, device=device).T
    got, expected = (foveal.topk(x, 64, return_scores=True) for x in (scores, scores.contiguous()))
    assert all(map(torch.equal, got, expected))


@small
def test_without_scores(lib):
    assert check(lib, PATTERNS["few_values"](3, 900), 100, with_scores=False).scores is None


@small
def test_the_order_by_example(lib):
    scores = torch.tensor(
        [[torch.nan, -torch.inf, -0.0, 0.0, -1.0, 2.0, -torch.inf, torch.nan]], device=lib.home
    )
    best_first = [5, 2, 3, 4, 1, 6, 0, 7]
    for k in range(1, 9):
        assert lib.topk(scores, k).indices.tolist() == [sorted(best_first[:k])]


@small
@pytest.mark.parametrize("with_scores", [False, True])
@pytest.mark.parametrize(("T", "N", "k"), [(20, 300, 64), (2, 40_001, 100)])
def test_starts(lib, T, N, k, with_scores):
    scores = torch.randn(T, N).to(lib.home, torch.bfloat16)
    starts, ends = (cases.random_bounds(T, N).to(lib.home) for _ in range(2))
    starts[0], ends[0] = 3, N - 2
    got = lib._select("topk", T, k, with_scores, scores=scores, starts=starts, lengths=ends)
    assert_selection(got, reference.topk(scores, k, starts=starts, ends=ends))


@small
@pytest.mark.parametrize("pattern", ["relu_zeros", "specials", "mostly_minus_inf", "falling", "normal"])
@pytest.mark.parametrize(("T", "N", "k"), [(3, 300, 290), (3, 7001, 200), (1, 40_001, 400)])
def test_signed_zeros(lib, pattern, T, N, k):
    scores = PATTERNS[pattern](T, N)
    got = lib._select("topk", T, k, True, scores=scores.to(lib.home), signed_zeros=True)
    keys = scores.double().where(~scores.isnan(), -torch.inf)
    keys[(scores == 0) & scores.signbit()] = -1e-300
    want = keys.argsort(dim=1, descending=True, stable=True)[:, :k].sort().values
    assert torch.equal(got.indices.cpu().long(), want)
    assert torch.equal(got.scores.cpu().view(torch.int32), scores.gather(1, want).view(torch.int32))
