"""The indexer: its scores against float64, and its fused selection against an exact one of those scores."""

import pytest
import torch

import cases
import reference
from calls import Output
from cases import FP8, integers
from compare import assert_same_bits, assert_scores, assert_selection
from marks import params, sanitize, small

main_types = pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["bfloat16", "fp8"])


def among_empty_rows(lib, case):
    """A GPU stores the scores of few rows. With two more rounds of blocks it selects while it scores."""
    rows = torch.arange(len(case.q) + 2 * 16 * lib.backend.processors, device=lib.home)
    longer = case.rows(rows.clamp(max=len(case.q) - 1))
    ends = torch.full_like(rows, len(case.k)) if case.ends is None else longer.ends
    return longer.replace(ends=ends.where(rows < len(case.q), 0))


def check_selection(lib, case, k, **options):
    scores, got = lib.indexer_scores(case), lib.indexer_topk(case, k, **options)
    want = reference.topk(scores, k, starts=case.starts, ends=case.ends)
    assert_selection(got, want)
    if lib.backend.name != "cpu" and len(case.q) and len(case.k) > 1024:
        fused = lib.indexer_topk(among_empty_rows(lib, case), k, **options)
        assert_selection(fused._make(None if t is None else t[: len(case.q)] for t in fused), want)
    return scores, got


def check(lib, case, k, **options):
    scores, got = check_selection(lib, case, k, **options)
    assert_scores(scores, case, lib.backend.name)
    return got


@main_types
@params("Hi", [1, 24, 64], [2, 7, 8, 16, 17, 32, 33, 48, 63])
def test_head_counts(lib, Hi, dtype):
    check(lib, cases.indexer(lib.home, T=9, Hi=Hi, dtype=dtype), 40)


@main_types
@pytest.mark.parametrize(("Hi", "N", "k"), [(32, 20_000, 2048), (64, 9000, 512), (16, 70_001, 4096)])
def test_model_shapes(lib, Hi, N, k, dtype):
    check(lib, cases.indexer(lib.home, T=10, Hi=Hi, N=N, dtype=dtype), k)


@params("dtype", [torch.float16], [torch.float32])
def test_other_types(lib, dtype):
    check(lib, cases.indexer(lib.home, dtype=dtype), 40)


@small
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_and_key_scales(lib, dtype):
    case = cases.indexer(lib.home)
    check(lib, case.replace(weights=case.weights.to(dtype), k_scale=case.k_scale.to(dtype)), 40)


@small
@pytest.mark.parametrize("absent", ["k_scale", "starts", "ends"])
def test_optional_inputs(lib, absent):
    check(lib, cases.indexer(lib.home).replace(**{absent: None}), 40, with_scores=absent != "ends")


@small
def test_negative_scales(lib):
    case = cases.indexer(lib.home)
    check(lib, case.replace(scale=-2.0, k_scale=case.k_scale - 1), 40)


@params(
    "T,N,k",
    [(1, 1, 1), (3, 65, 1), (3, 100, 100), (3, 100, 4096), (0, 9, 4), (3, 0, 4), (3, 9, 0)],
    [(235, 705, 705), (1100, 600, 64), (2, 300_000, 2048)],
)
def test_shapes(lib, T, N, k):
    scores, _ = check_selection(lib, case := cases.indexer(lib.home, T=T, Hi=4, N=N, ranges=False), k)
    assert_scores(scores, case, lib.backend.name, cancels=N == 1)


@small
@sanitize
@pytest.mark.parametrize(("dtype", "bounds"), [(torch.bfloat16, torch.int32), (FP8, torch.int64)], ids=str)
def test_ranges(lib, dtype, bounds):
    low, high = torch.iinfo(bounds).min, torch.iinfo(bounds).max
    ranges = [(0, 0), (9, 3), (0, 1), (5, 68), (64, 128), (63, 128), (699, 700), (700, 900), (-4, 70)]
    ranges += [(low, high), (high, low), (1, 699), (300, -1)]
    case = cases.indexer(lib.home, T=len(ranges), Hi=32, N=700, dtype=dtype)
    case.starts, case.ends = (integers(column, lib.home, bounds) for column in zip(*ranges, strict=True))
    assert check(lib, case, 64).lengths.tolist() == [0, 0, 1, 63, 64, 64, 1, 0, 64, 64, 0, 64, 0]


@small
@main_types
def test_what_a_row_cannot_see_has_no_effect(lib, dtype):
    case = cases.indexer(lib.home, T=4, dtype=dtype)
    case.starts, case.ends = integers([10, 150, 0, 20], lib.home), integers([100, 290, 0, 99], lib.home)
    clean = lib.indexer_topk(case, 40)
    for unseen in (slice(0, 10), slice(100, 150), slice(290, 300)):
        case.k[unseen] = case.k_scale[unseen] = torch.nan
    case.q[2] = case.weights[2] = torch.nan
    assert_selection(lib.indexer_topk(case, 40), clean)


def all_products_negative(case):
    case.q, case.k = case.q.abs(), -case.k.abs()


def most_products_negative(case):
    case.q, case.k = case.q.abs(), case.k - 0.6


def few_distinct_keys(case):
    case.k, case.k_scale = case.k[torch.randint(3, (len(case.k),))], None


def rising_scores(case):
    case.k, case.weights = case.k[:1].repeat(len(case.k), 1), case.weights.abs()
    case.k_scale = torch.linspace(1, 2, len(case.k), device=case.k.device)


def falling_scores(case):
    rising_scores(case)
    case.k_scale = case.k_scale.flip(0)


def periodic_scores(case):
    case.weights = case.weights.abs()
    case.k_scale[::64] = 1000


def scores_not_finite(case):
    case.k_scale[:] = torch.nan
    case.k_scale[5::97], case.k_scale[7::101], case.k_scale[9::103] = torch.inf, -torch.inf, 1


HARD_SCORES = [
    all_products_negative,
    most_products_negative,
    few_distinct_keys,
    rising_scores,
    falling_scores,
    periodic_scores,
    scores_not_finite,
]


@pytest.mark.parametrize("change", HARD_SCORES)
@params("N,k", [(1500, 100)], [(60_000, 2048)])
def test_hard_scores(lib, change, N, k):
    case = cases.indexer(lib.home, T=3, Hi=8, N=N, ranges=False)
    change(case)
    _, got = check_selection(lib, case, k)
    if change is all_products_negative:
        assert got.indices.tolist() == [list(range(k))] * 3
        assert not got.scores.any()


@small
@pytest.mark.parametrize("layout", cases.LAYOUTS[1:])
@main_types
def test_strided_inputs(lib, layout, dtype):
    case = cases.indexer(lib.home, T=5, N=150, dtype=dtype)
    assert_selection(check(lib, case.map(lambda t: cases.relaid(t, layout)), 40), lib.indexer_topk(case, 40))


@main_types
@pytest.mark.parametrize("Hi", [16, 64])
def test_a_row_depends_on_no_other_nor_on_the_sizes(lib, dtype, Hi):
    case = cases.indexer(lib.home, T=150, Hi=Hi, N=1500, dtype=dtype)
    whole = lib.indexer_topk(case, 200)._asdict()
    more_keys = case.replace(k=case.k.repeat(30, 1), k_scale=case.k_scale.repeat(30))
    assert_same_bits(lib.indexer_topk(more_keys, 200)._asdict(), whole)
    for rows in (slice(0, 1), slice(1, 49), slice(49, 149), torch.randperm(150)):
        assert_same_bits(
            lib.indexer_topk(case.rows(rows), 200)._asdict(), {n: t[rows] for n, t in whole.items()}
        )


@small
@pytest.mark.parametrize("width", [0, 1, 130, 700])
def test_local_columns(lib, width):
    case = cases.indexer(lib.home, T=11, N=600)
    plain = torch.nn.functional.pad(lib.indexer_scores(case), (0, width), value=-torch.inf)
    want = plain.gather(1, case.starts[:, None] + torch.arange(width, device=lib.home))
    scores = Output((11, width), torch.float32)
    assert torch.equal(lib.call("indexer_scores", **case.inputs(), scores=scores, local=True)["scores"], want)
    got = lib.call("indexer_scores", **case.inputs(), scores=scores, local=True, ranges_only=True)["scores"]
    assert torch.equal(got.where(~got.isnan(), -torch.inf), want)
    assert not lib.guard or torch.equal(got.isnan(), want == -torch.inf)  # the buffer held NaN
