"""The sparse loss and its gradients in one call. test_loss.py checks it too, beside the steps.

Hopper rounds p - y on a guess of p's denominator, which these rows try to mislead.
"""

import pytest
import torch

import cases
import losses
from compare import assert_same_bits
from marks import card, params, sanitize, small

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

every_way = pytest.mark.parametrize(
    ("Hi", "N"), [(8, 900), (32, 900), (33, 9000)]
)  # Hopper takes the last in steps


def check(lib, c, **options):
    got = losses.at_once(lib, c, **options)
    losses.assert_loss(got, c)
    return got


def scores_of(c):
    return losses.truth(c)["scores"].value


def in_order(c, keys):
    order = keys.argsort()
    return c.replace(indices=c.indices.gather(1, order), mass=c.mass.gather(1, order))


@pytest.mark.parametrize("error", [0.3, 0.01])
@pytest.mark.parametrize("gain", [1, 5])
@params("Hi, dtype", [(8, BF16)], [(40, BF16), (32, F16)])
def test_an_indexer_that_has_learned(lib, Hi, dtype, error, gain):
    """p and y cancel, and the gradients must keep their digits."""
    c = losses.case(lib.home, T=4, Hi=Hi, N=400, K=400, dtype=dtype, ascending=True)
    c.scale *= gain
    c.mass = (scores_of(c) + error * torch.randn_like(c.mass).sign()).exp().float()
    check(lib, c)


@params("Hi", [8], [40])
@pytest.mark.parametrize("factor", [0, 1e-3, 3])
def test_a_first_tile_that_misleads(lib, Hi, factor):
    """Its slots have little mass, and so the guess from them is far off in a way that p - y is not."""
    c = losses.case(lib.home, T=3, Hi=Hi, N=3000, K=2000, ascending=True)
    c.mass = (scores_of(c) + 0.01 * torch.randn_like(c.mass)).exp().float()
    c.mass[:, :64] *= factor
    check(lib, c)


@params("dtype", [BF16, F16], [])
@pytest.mark.parametrize("rising", ["score", "mass", "-score", "-mass"])
def test_scores_and_mass_over_many_orders_of_magnitude(lib, dtype, rising):
    c = losses.case(lib.home, T=3, Hi=8, N=900, K=400, dtype=dtype)
    c.scale, c.mass = 40 * c.scale, c.mass**12
    keys = scores_of(c) if "score" in rising else c.mass
    check(lib, in_order(c, -keys if "-" in rising else keys))


@params("size", [1e-30, 1e30], [])
def test_the_size_of_the_mass_does_not_matter(lib, size):
    c = losses.case(lib.home, T=2, Hi=8, dtype=F16)
    check(lib, c.replace(mass=c.mass * size))


@params("dtype", [BF16], [F16])
def test_a_mean_that_keys_share_drops_out_of_a_learned_indexers_gradients(lib, dtype):
    c = losses.case(lib.home, T=4, Hi=16, N=900, K=500, dtype=dtype, ascending=True)
    c.k = (c.k + 8 * torch.randn(128, device=lib.home)).to(dtype)
    c.mass = (scores_of(c) + 0.2 * torch.randn_like(c.mass)).softmax(1).float()
    check(lib, c)
    losses.assert_loss(losses.run(lib, c), c)


@params("dtype", [BF16], [F16])
@pytest.mark.parametrize(("mean", "error"), [(8, 0.2), (8, 0.01), (32, 0.2)])
@pytest.mark.parametrize(("Hi", "N"), [(16, 900), (40, 900), (16, 40000)])  # Hopper has a way for each
def test_heads_that_lean_towards_the_keys_mean(lib, Hi, N, mean, error, dtype):
    """They are positive on every key, so none of the mean is left in their gradients to hide an error."""
    c = losses.case(lib.home, T=4, Hi=Hi, N=N, K=500, dtype=dtype, ascending=True)
    shared = torch.randn(128, device=lib.home)
    c.q, c.k = (c.q + 0.5 * shared).to(dtype), (c.k + mean * shared).to(dtype)
    c.mass = (scores_of(c) + error * torch.randn_like(c.mass).sign()).softmax(1).float()
    check(lib, c)
    losses.assert_loss(losses.run(lib, c), c)


@small
@sanitize
@every_way
def test_ragged_rows_with_repeats_and_dead_tiles(lib, Hi, N):
    c = losses.case(lib.home, T=9, Hi=Hi, N=N, K=330)
    c.lengths = cases.integers([330, 0, 1, 64, 65, 330, 193, 330, 330], lib.home)
    c.indices[0, :70], c.indices[5, 64:256], c.indices[7], c.mass[8] = -1, N, -1, 0
    c.factors[6], c.mass[~c.live()] = 0, torch.nan
    c.q[[1, 7, 8]] = torch.nan
    got = losses.at_once(lib, c)
    losses.assert_loss(got, c, cancels=True)
    assert not any(got[name][[1, 7, 8]].any() for name in ("loss", "dq", "d_weights"))
    assert not any(got[name][6].any() for name in ("dq", "d_weights"))


@small
@every_way
@pytest.mark.parametrize("spoiled", ["q", "k", "weights", "mass"])
def test_a_nan_stays_with_its_row(lib, Hi, N, spoiled):
    """Rows 0 and 3 are spoiled, and have the even keys."""
    c = losses.case(lib.home, T=4, Hi=Hi, N=N, K=70)
    c.indices = c.indices // 2 * 2 + cases.integers([0, 1, 1, 0], lib.home)[:, None]
    sound = c.rows(slice(1, 3))
    if spoiled == "k":
        c.k = c.k.clone()
        c.k[c.indices[::3, 9], 3] = torch.nan
    else:
        getattr(c, spoiled)[::3, 2] = torch.nan
    got = losses.at_once(lib, c)
    assert all(got[name][row].isnan().any() for name in ("loss", "dq") for row in (0, 3))
    got["dk"][::2] = 0
    losses.assert_loss({name: value if name == "dk" else value[1:3] for name, value in got.items()}, sound)


@params("layout", ["padded", "stepped"], ["shifted", "transposed"])
def test_layouts_and_types_give_the_same_bits(lib, layout):
    c = losses.case(lib.home, T=3, Hi=5, K=270)
    c.lengths, c.weights = cases.integers([270, 9, 66], lib.home), c.weights.bfloat16()
    other = c.replace(indices=c.indices.long()).map(lambda t: cases.relaid(t, layout))
    assert_same_bits(losses.at_once(lib, other, deterministic=True), check(lib, c, deterministic=True))


@small
@pytest.mark.parametrize(("T", "N", "K"), [(0, 9, 4), (3, 0, 4), (3, 9, 0)])
@pytest.mark.parametrize("Hi", [8, 33])
def test_no_rows_keys_or_slots(lib, Hi, T, N, K):
    got = losses.at_once(lib, losses.case(lib.home, T=T, Hi=Hi, N=N, K=K))
    assert not any(value.any() for value in got.values())


@pytest.mark.parametrize("T", [pytest.param(150, marks=small), pytest.param(60000, marks=card)])
def test_more_rows_than_the_workspace_has_room_for(lib, T):
    c = losses.case(lib.home, T=2 * T, Hi=3, N=90, K=97)
    whole, *halves = (
        losses.at_once(lib, c.rows(rows), dk_dtype=F32) for rows in (slice(2 * T), slice(T), slice(T, 2 * T))
    )
    assert_same_bits(
        whole, {name: torch.cat([h[name] for h in halves]) for name in ("loss", "dq", "d_weights")}
    )
    assert (whole["dk"] - halves[0]["dk"] - halves[1]["dk"]).norm() <= 1e-7 * T**0.5 * whole["dk"].norm()


@card
@pytest.mark.parametrize(("Hi", "N", "K"), [(32, 9000, 600), (20, 900, 512)])
def test_many_rows_repeat_bit_for_bit(lib, Hi, N, K):
    c = losses.case(lib.home, T=1501, Hi=Hi, N=N, K=K, ascending=True)
    c.lengths = cases.random_bounds(1501, 2 * K).to(lib.home)
    c.q, c.k = ((8 * t).round() / 8 for t in (c.q, c.k))  # so that no product is near relu's corner
    plain, first = check(lib, c), check(lib, c, deterministic=True, dk_dtype=F32)
    for _ in range(5):
        assert_same_bits(losses.at_once(lib, c), plain, ["loss", "dq", "d_weights"])
        assert_same_bits(losses.at_once(lib, c, deterministic=True, dk_dtype=F32), first)
