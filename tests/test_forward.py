"""What only attention's forward has a path for. test_attention.py has the rest."""

import pytest
import torch

import cases
from compare import assert_attention, assert_same_bits
from marks import card, params, sanitize, small

BF16, F16 = torch.bfloat16, torch.float16


@params(
    "H, D, d_v, dtype",
    [
        (20, 144, 48, BF16),
        (66, 320, 256, F16),
        (3, 528, 512, BF16),
        (3, 400, 400, BF16),
        (3, 544, 528, F16),
        (33, 64, 32, BF16),
    ],
    [
        (64, 16, 16, F16),
        (64, 192, 128, F16),
        (128, 256, 256, BF16),
        (64, 272, 272, BF16),
        (7, 512, 496, BF16),
        (64, 576, 16, F16),
        (64, 384, 384, BF16),
        (64, 400, 400, F16),
        (128, 576, 576, BF16),
    ],
)
@sanitize
def test_columns_past_the_dimension_are_not_read(lib, H, D, d_v, dtype):
    case = cases.attention(lib.home, T=5, H=H, D=D, d_v=d_v, K=200, dtype=dtype)
    case.lengths = cases.integers([200, 0, 65, 200, 3], lib.home)
    got = lib.forward(case)
    assert_attention(got, case)

    def beside_nan(t):
        return torch.nn.functional.pad(t, (0, 64), value=torch.nan)[..., :D]

    assert_same_bits(lib.forward(case.replace(q=beside_nan(case.q), kv=beside_nan(case.kv))), got)


@params("dtype", [torch.int32, torch.int64], [])
def test_live_slots_are_found_after_any_run_of_dead_ones(lib, dtype):
    places = [64, 127, 128, 319, 320, 383, 600, 640, 699]
    case = cases.pooled_attention(lib.home, "ids and window", T=len(places) + 1, H=2, K=700, window=3)
    live, case.lengths = case.indices.clamp(0, len(case.kv) - 1), None
    # In int64, the low word alone would name a key.
    case.indices = torch.full_like(live, -1, dtype=dtype)
    case.indices[:, 200] = 2**32 if dtype == torch.int64 else len(case.kv)
    for row, place in enumerate(places):
        case.indices[row, place] = live[row, place]
    assert_attention(lib.forward(case), case)


@pytest.mark.parametrize("T", [pytest.param(12, marks=small), pytest.param(600, marks=card)])
@pytest.mark.parametrize("K", [129, 700])
def test_padding_gives_the_same_bits_without_lengths(lib, T, K):
    """With more rows than multiprocessors, Hopper first looks for each row's ends."""
    case = cases.pooled_attention(lib.home, "ids and window", T=T, H=2, D=144, K=K, window=3)
    starts, ends = torch.randint(K, (2, T, 1)).sort(0).values.to(lib.home)
    starts[:6], ends[4:8], ends[0] = 0, K, 0
    slots = torch.arange(K, device=lib.home)
    ids = case.indices.clamp(0, len(case.kv) - 1)
    case.indices, case.lengths = ids.where((slots >= starts) & (slots < ends), -1), None
    got = lib.forward(case)
    assert_attention(got, case)
    assert_same_bits(lib.forward(case.replace(lengths=torch.full_like(ids[:, 0], K))), got)


@small
def test_rows_of_unlike_lengths_over_far_more_keys_than_the_cache_holds(lib):
    """Hopper's blocks then wait for each other, but never for long, and no bit changes."""
    T, N = (700, 120_000) if lib.backend.device == "cuda" else (11, 600)
    case = cases.attention(lib.home, T=T, H=3, D=512, N=N, K=260)
    case.lengths = cases.random_bounds(T, 260).to(lib.home)
    got = lib.forward(case)
    assert_attention(got, case)
    alone = lib.forward(case.replace(q=case.q[-1:], indices=case.indices[-1:], lengths=case.lengths[-1:]))
    assert_same_bits({name: value[-1:] for name, value in got.items()}, alone)
