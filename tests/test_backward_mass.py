"""The loss's target from the attention's backward. test_loss.py has the cases that all ways to it share."""

import pytest
import torch

import cases
import losses
from calls import Output
from compare import assert_attention, assert_same_bits
from marks import params, sanitize, small
from test_partners import enough, neighbours


def check(lib, case, *, deterministic=False, **options):
    """Asking for the mass leaves the gradients right."""
    mass = Output(case.indices.shape, torch.float32)
    got = lib.backward(case, lib.forward(case), mass=mass, deterministic=deterministic, **options)
    losses.assert_mass(got["mass"], case)
    assert_attention({name: value for name, value in got.items() if name != "mass"}, case)
    return got


@params(
    "H,D,common,dtype",
    [(40, 576, 150, torch.bfloat16), (65, 512, 0, torch.bfloat16), (8, 576, 190, torch.bfloat16)],
    [(64, 576, 0, torch.float16), (128, 512, 195, torch.bfloat16), (32, 512, 70, torch.bfloat16)],
)
@sanitize
def test_neighbours_with_common_keys(lib, H, D, common, dtype):
    check(lib, neighbours(lib, common, H=H, D=D, dtype=dtype))


@params("H", [3, 33], [16, 64, 100])
@pytest.mark.parametrize("ascending", [False, True])
def test_repeated_and_dead_ids_in_rows_of_unlike_lengths(lib, H, ascending):
    case = cases.attention(lib.home, T=enough(lib) + 2, H=H, D=512, N=150, K=200)
    case.indices[:, :170] = case.indices[0, :170].clone()
    case.indices[1::3, ::19], case.indices[2, 64:128] = 150, -1
    lengths = [(190, 180, 200, 0, 260, 70, 1)[t % 7] for t in range(len(case.q))]
    case.lengths = cases.integers(lengths, lib.home)
    if ascending:
        case.indices = case.indices.sort().values
    check(lib, case)


@params("H", [33], [8, 128])
def test_beside_a_sliding_window(lib, H):
    T = enough(lib)
    case = cases.pooled_attention(lib.home, "ids and window", T=T, H=H, D=512, N=130, Nw=T + 100, window=128)
    ends = 100 + torch.arange(T, dtype=torch.int32, device=lib.home)
    check(lib, case.replace(indices=case.indices.sort().values, window_starts=None, window_ends=ends))


@params("H", [33], [8, 80])
def test_rows_that_are_swept_again_count_once(lib, H):
    case = neighbours(lib, 130, H=H, D=512, K=150, sink=False)
    case.q[::3, :64] *= 40
    check(lib, case)


@params("H,D", [(33, 512), (4, 576)], [(64, 576), (128, 512)])
def test_it_repeats_in_deterministic_mode(lib, H, D):
    case = neighbours(lib, 100, H=H, D=D, K=130)
    assert_same_bits(
        check(lib, case, deterministic=True, scratch_limit=1), check(lib, case, deterministic=True)
    )


@small
def test_it_does_not_depend_on_dout(lib):
    """A token that the model's loss ignores still trains the indexer."""
    case = neighbours(lib, 60, H=33, D=512, K=70)
    case.dout[::2], case.dout[1, 0] = 0, torch.nan
    got = lib.backward(case, lib.forward(case), mass=Output(case.indices.shape, torch.float32))
    losses.assert_mass(got["mass"], case)


@small
def test_it_needs_indices(lib):
    case = cases.pooled_attention(lib.home, "range", T=2, D=512)
    with pytest.raises(ValueError, match="mass needs indices"):
        lib.backward(case, lib.forward(case), mass=Output((2, 3), torch.float32))
