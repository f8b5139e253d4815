"""Inputs aimed at the GPU's way of selecting (docs/selection.md). They must be right on the CPU as well."""

import pytest
import torch

import cases
import reference
from cases import FP8, integers
from compare import assert_scores, assert_selection
from marks import card, params, sanitize, small
from test_indexer import check_selection

SAMPLE_STRIDE = 47


def high_where(chosen):
    return torch.rand(len(chosen)) + 1 + 100 * chosen


# Positive scores for the given ids. The indexer samples single keys, and topk runs of four.
PATTERNS = {
    "guess_too_high": lambda ids: high_where((ids % SAMPLE_STRIDE == 0) | (ids // 4 % SAMPLE_STRIDE == 0)),
    "indexer_guess_too_high": lambda ids: high_where(ids % SAMPLE_STRIDE == 0),
    "list_fills_again_and_again": lambda ids: (
        1.0 + ids * (ids % SAMPLE_STRIDE * (ids // 4 % SAMPLE_STRIDE) > 0)
    ),
    "samples_are_nan": lambda ids: (torch.rand(len(ids)) + 1).where(
        ids % SAMPLE_STRIDE * (ids // 4 % SAMPLE_STRIDE) > 0, torch.nan
    ),
    "ties_across_prunings": lambda ids: 1.0 + (torch.rand(len(ids)) < 0.003),
}
patterns = pytest.mark.parametrize("pattern", PATTERNS)


def scaled_keys(device, scores, **shape):
    """An indexer whose rows are multiples of `scores`, each by a positive factor."""
    case = cases.indexer(device, N=len(scores), ranges=False, **shape)
    case.q, case.weights = case.q.abs(), case.weights.abs()
    case.k, case.k_scale = case.k[:1].abs().repeat(len(scores), 1), scores.to(device)
    return case


def check_fused(lib, case, k, **options):
    return check_selection(lib, case, k, **options)[0]


@patterns
@params("T,N,k", [(4, 11_000, 300)], [(300, 40_000, 2048), (2, 500_000, 4096)])
def test_topk_whatever_the_guess(lib, pattern, T, N, k):
    scores = torch.stack([PATTERNS[pattern](torch.arange(N)) for _ in range(T)]).to(lib.home)
    assert_selection(lib.topk(scores, k), reference.topk(scores, k))


@patterns
@params(
    "T,Hi,N,k",
    [(2, 2, 9000, 300)],
    [
        pytest.param(2100, 2, 20_000, 2048, marks=card),
        pytest.param(1050, 33, 20_000, 512, marks=card),
        (3, 33, 400_000, 64),
        pytest.param(43, 33, 400_000, 64, marks=card),
    ],
)
def test_fused_whatever_the_guess(lib, pattern, T, Hi, N, k):
    check_fused(lib, scaled_keys(lib.home, PATTERNS[pattern](torch.arange(N)), T=T, Hi=Hi), k)


@small
@sanitize
@pytest.mark.parametrize("Hi", [4, 40])
def test_rows_of_one_block_take_different_paths(lib, Hi):
    """Rows whose guess fails, rows whose guess holds, and rows too short to guess or to score."""
    case = scaled_keys(lib.home, PATTERNS["indexer_guess_too_high"](torch.arange(6000)), T=8, Hi=Hi)
    case.weights[1::2] *= -1
    case.starts = integers([0, 0, 7, 7, 0, 5900, 50, 3000], lib.home)
    case.ends = integers([6000, 6000, 5001, 5001, 0, 5990, 700, 3201], lib.home)
    check_fused(lib, case, 200, with_scores=False)


@pytest.mark.parametrize("with_scores", [False, True])
@params("T,N", [(37, 4000)], [pytest.param(5000, 30_000, marks=card)])
def test_scattered_ranges(lib, T, N, with_scores):
    """A block's rows form several spans with gaps between them, and blocks take more than one item."""
    case = cases.indexer(lib.home, T=T, Hi=3, N=N, dtype=FP8)
    starts = torch.randint(N, (T,))
    case.starts, case.ends = starts.to(lib.home), (starts + torch.randint(300, (T,))).to(lib.home)
    assert_scores(check_fused(lib, case, 100, with_scores=with_scores), case, lib.backend.name)


@small
@pytest.mark.parametrize("with_scores", [False, True])
def test_short_rows_among_split_rows(lib, with_scores):
    """Few rows and many keys are cut into parts, and a part's padding must lose even to NaN."""
    ends = integers([0, 1, 50, 51, 3000, 40_000], lib.home)
    scores = torch.randn(40_000).where(torch.rand(40_000) < 0.001, torch.nan)
    rows = scores[None].to(lib.home)
    for end in ends:
        got = lib.topk(rows, 50, end[None], with_scores=with_scores)
        assert_selection(got, reference.topk(rows, 50, ends=end[None]))
    case = scaled_keys(lib.home, scores[:6000], T=len(ends), Hi=1)
    check_fused(lib, case.replace(ends=ends), 50, with_scores=with_scores)


@small
@pytest.mark.parametrize("with_scores", [False, True])
def test_few_rows_select_from_stored_scores(lib, with_scores):
    """Only the scores in a row's range are stored, so no others may be read."""
    N = 16_387
    case = scaled_keys(lib.home, torch.randn(N).round().where(torch.rand(N) > 0.01, torch.nan), T=6, Hi=1)
    case.starts = integers([0, 9, 70, 15_001, -5, 8000], lib.home)
    case.ends = integers([0, 3, 101, N + 9, 3000, 8050], lib.home)
    check_fused(lib, case, 50, with_scores=with_scores)


@small
@pytest.mark.parametrize("Hi", [1, 19, 35])
def test_padding_heads_do_not_turn_infinity_into_nan(lib, Hi):
    case = scaled_keys(lib.home, torch.ones(70), T=2, Hi=Hi)
    case.q += 1
    case.k[3, 5], case.k[4, 5], case.k[5, 5] = torch.inf, -torch.inf, torch.nan
    scores = check_fused(lib, case, 8)
    assert scores[:, 3:5].tolist() == [[torch.inf, 0.0]] * 2
    assert scores[:, 5].isnan().all()


@small
@pytest.mark.parametrize("Hi", [3, 40])
def test_a_ring_of_long_tiles_goes_round_between_sweeps(lib, Hi):
    """E4M3's sweeps end at every stage of the ring, and inside its tiles."""
    case = cases.indexer(lib.home, T=5, Hi=Hi, N=7000, dtype=FP8)
    case.starts = integers([1, 300, 900, 1800, 3100], lib.home)
    case.ends = integers([250, 813, 1700, 3000, 7000], lib.home)
    assert_scores(check_fused(lib, case, 100), case, lib.backend.name)


@small
def test_one_key_repeated_by_a_stride_of_zero(lib):
    case = cases.indexer(lib.home, T=3, N=3000)
    case.k = case.k[:1].expand(3000, -1)
    assert_scores(check_fused(lib, case, 40), case, lib.backend.name)
