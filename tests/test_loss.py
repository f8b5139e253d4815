"""The sparse indexer loss's operators on every back end."""

import pytest
import torch

import cases
import losses
from calls import Output
from compare import assert_same_bits
from marks import card, params, sanitize, small

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
GRADIENTS = ("dq", "dk", "d_weights")


def check(lib, c, *, cancels=False, **options):
    """In steps, and at once. Returns the former's results."""
    got = losses.run(lib, c, **options)
    losses.assert_loss(got, c, cancels=cancels)
    losses.assert_loss(losses.at_once(lib, c, **options), c, cancels=cancels)
    return got


def check_mass(lib, a):
    """All three ways to the mass. The forward's other results keep their bits."""
    plain = lib.forward(a)
    mass = Output(a.indices.shape, F32)
    outputs = {name: Output(t.shape, t.dtype) for name, t in plain.items()}
    fused = lib.call("attention_forward", **a.inputs(), **outputs, mass=mass)
    assert_same_bits(fused, plain)
    losses.assert_mass(fused["mass"], a)
    losses.assert_mass(lib.call("attention_mass", **a.inputs(), lse=plain["lse"], mass=mass)["mass"], a)
    if lib.backend.takes_attention(a.q.shape[2], a.d_v, heads=a.q.shape[1]):
        losses.assert_mass(lib.backward(a, plain, mass=mass)["mass"], a)
    return fused["mass"]


@params(
    "H, D, K, dtype",
    [(64, 576, 200, BF16), (128, 512, 70, F16), (5, 576, 1, BF16), (33, 48, 130, BF16), (9, 208, 130, BF16)],
    [
        (8, 576, 96, F32),
        (64, 512, 2048, BF16),
        (100, 576, 1000, F16),
        (2, 512, 5000, BF16),
        (8, 272, 33, F16),
    ],
)
def test_mass(lib, H, D, K, dtype):
    check_mass(lib, cases.attention(lib.home, T=3, H=H, D=D, K=K, dtype=dtype))


@small
@sanitize
def test_mass_of_ragged_rows_beside_a_window(lib):
    a = cases.pooled_attention(lib.home, "ids and window", T=14, H=8, D=512, K=330, window=20)
    a.lengths = cases.integers([330, 0, 1, -3, 64, 65, 0, 0, 330, 400, 63, 129, 330, 2], lib.home)
    a.indices = cases.spoil(a.indices, len(a.kv), 0.2)
    a.indices[8, 64:256], a.indices[12] = -1, -1
    check_mass(lib, a)


@params("gain, dtype", [(12, BF16)], [(12, F16), (200, BF16), (200, F16)])
def test_mass_when_the_largest_logit_keeps_rising(lib, gain, dtype):
    a = cases.attention(lib.home, T=2, H=8, K=300, dtype=dtype)
    a.kv *= torch.linspace(0.1, gain, len(a.kv), device=lib.home)[:, None]
    a.indices = a.indices.sort().values
    a.sink[:3] = torch.tensor([torch.inf, -torch.inf, 1e4])
    check_mass(lib, a)


@params("dtype", [F16], [BF16])
def test_mass_keeps_its_digits_when_the_window_outweighs_it(lib, dtype):
    a = cases.pooled_attention(lib.home, "ids and window", T=3, H=8, D=512, dtype=dtype)
    a.q[..., 0], a.kv[:, 0], a.window_kv[:, 0] = 24, 0, 24
    a.window_starts = None
    assert 0 < check_mass(lib, a).max() < 1e-8


@small
def test_mass_from_a_given_lse(lib):
    """It is used as it comes, even below the logits, and either infinity leaves a head out."""
    a = cases.attention(lib.home, T=2, H=4, D=64, sink=False)
    lse = torch.tensor([-2.0, torch.inf, 9.0, -torch.inf], device=lib.home).expand(2, 4)
    got = lib.call("attention_mass", **a.inputs(), lse=lse, mass=Output(a.indices.shape, F32))["mass"]
    logits = a.scale * a.q.double() @ a.kv.double()[a.indices.long()].mT
    torch.testing.assert_close(
        got.double(), (logits - lse[..., None]).exp()[:, ::2].sum(1), rtol=1e-4, atol=0
    )


@card
@pytest.mark.parametrize("H", [64, 128])
def test_a_rows_mass_does_not_depend_on_the_others(lib, H):
    a = cases.attention(lib.home, T=700, H=H, N=3000, K=600)
    a.lengths = cases.random_bounds(700, 600).to(lib.home)
    assert torch.equal(check_mass(lib, a)[301:305], check_mass(lib, a.rows(slice(301, 305))))


@params(
    "Hi, K, dtype",
    [(32, 150, BF16), (64, 70, F16), (1, 1, BF16), (17, 65, F16), (33, 64, BF16), (3, 1100, BF16)],
    [(32, 2048, BF16), (64, 512, BF16), (48, 2500, F16), (16, 20000, BF16), (32, 150, F32), (7, 97, F32)],
)
def test_shapes(lib, Hi, K, dtype):
    check(lib, losses.case(lib.home, T=3, Hi=Hi, K=K, dtype=dtype), cancels=K == 1)


@params("N, K", [(100, 100), (900, 600), (2000, 130)], [(2300, 2048), (9000, 4096)])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("Hi", [8, 40])
def test_neighbours_that_share_keys(lib, N, K, deterministic, Hi):
    c = losses.case(lib.home, T=3, Hi=Hi, N=N, K=K, ascending=True)
    c.indices[0, K // 3] = c.indices[1, 7] = -1
    check(lib, c, deterministic=deterministic)


@pytest.mark.parametrize(
    ("T", "Hi", "N", "K"),
    [
        pytest.param(37, 2, 30000, 700, marks=small),
        pytest.param(18, 33, 30000, 1600, marks=small),
        pytest.param(2401, 2, 90000, 700, marks=card),
        pytest.param(1200, 33, 90000, 1600, marks=card),
    ],
)
def test_many_rows_over_more_keys_than_the_cache_holds(lib, T, Hi, N, K):
    """There Hopper's blocks start part of the way along their rows."""
    c = losses.case(lib.home, T=T, Hi=Hi, N=N, K=K)
    c.lengths = cases.random_bounds(T, 2 * K).to(lib.home)
    # Of millions of products, some would be within a rounding of relu's corner. On this grid all are exact.
    c.q, c.k = ((8 * t).round() / 8 for t in (c.q, c.k))
    check(lib, c)


@pytest.mark.parametrize(
    ("T", "Hi", "N", "K"),
    [
        pytest.param(7, 5, 3000, 300, marks=[small, sanitize]),
        pytest.param(5, 33, 4300, 2100, marks=[small, sanitize]),
        pytest.param(3, 20, 192513, 7000, marks=small),
        pytest.param(9, 20, 170000, 6000, marks=card),
        pytest.param(1001, 33, 6000, 400, marks=card),
    ],
)
@pytest.mark.parametrize("ascending", [False, True])
def test_rows_that_name_a_large_share_of_their_keys(lib, T, Hi, N, K, ascending):
    """There Hopper sums dk by ranges of keys. Most rows leave some of those out."""
    c = losses.case(lib.home, T=T, Hi=Hi, N=N, K=K, ascending=ascending)
    c.lengths = cases.random_bounds(T, 2 * K).to(lib.home)
    c.indices[1:-2] = c.indices[1:-2].where(c.indices[1:-2] > N // 2, -1)
    c.indices[-1, : K // 2] = N - 1
    # In integer sums a key has fewer digits if its largest slot has no positive head of any weight.
    c.weights += c.weights.sign() / 4
    c.q, c.k = ((8 * t).round() / 8 for t in (c.q, c.k))
    check(lib, c, dk_dtype=F32)
    check(lib, c, deterministic=True)


@pytest.mark.parametrize("T", [pytest.param(300, marks=small), pytest.param(60000, marks=card)])
def test_more_rows_than_the_workspace_has_room_for(lib, T):
    """Hopper takes them in batches. Each half is one."""
    c = losses.case(lib.home, T=T, Hi=33, N=90, K=97)
    d_scores = torch.randn_like(c.mass)
    whole, *halves = (
        losses.backward(lib, c.rows(rows), d_scores[rows], dk_dtype=F32)
        for rows in (slice(T), slice(T // 2), slice(T // 2, T))
    )
    assert_same_bits(whole, {name: torch.cat([h[name] for h in halves]) for name in ("dq", "d_weights")})
    # float32 sums of T addends differ by about 2e-8 * T^0.5, and a lost row would show as T^-0.5.
    assert (whole["dk"] - halves[0]["dk"] - halves[1]["dk"]).norm() <= 1e-7 * T**0.5 * whole["dk"].norm()


@params("ascending", [False, True], [])
def test_repeatable_sums_over_many_keys_keep_small_rows_beside_large_ones(lib, ascending):
    c = losses.case(lib.home, T=4, Hi=8, N=30000, K=300, ascending=ascending)
    c.indices = c.indices // 4 * 4 + torch.arange(4, dtype=torch.int32, device=lib.home)[:, None]
    c.factors *= torch.tensor([1, 1e-4, 1e-9, 1e-20], device=lib.home)
    got, want = check(lib, c, deterministic=True, dk_dtype=F32)["dk"], losses.truth(c)["dk"].value
    for own in (slice(row, None, 4) for row in range(4)):
        assert (got[own] - want[own]).norm() <= losses.GRADIENT_BOUND * want[own].norm()


@small
@sanitize
@pytest.mark.parametrize("Hi", [20, 40])
def test_dead_slots_and_padding_rows_add_exactly_nothing(lib, Hi):
    c = losses.case(lib.home, T=11, Hi=Hi, K=130)
    c.indices = cases.spoil(c.indices.long().clamp(min=1), len(c.k), 0.2)
    c.lengths = cases.integers([0, 130, 63, -3, 0, 0, 200, 64, 130, 65, 130], lib.home)
    c.indices[6], c.mass[8], c.factors[10] = -1, 0, 0
    c.mass[~c.live()] = c.k[0] = torch.nan
    padding = [0, 3, 4, 5, 6, 8]
    c.q[padding] = c.weights[padding] = torch.nan
    got = check(lib, c)
    assert not any(got[name][padding].any() for name in ("loss", "d_scores", "dq", "d_weights"))
    assert not got["d_scores"][~c.live()].any()

    c.q[10] = torch.nan
    again = losses.backward(lib, c, got["d_scores"].where(c.live(), torch.nan))
    assert_same_bits(again, got, ["dq", "d_weights"])
    assert again["dk"].isfinite().all()


@params("N, value", [(200, torch.nan), (40000, torch.inf)], [(200, -torch.inf), (40000, torch.nan)])
@pytest.mark.parametrize("spoiled", ["q", "k", "weights", "d_scores"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_number_that_is_not_finite_stays_with_its_row(lib, N, value, spoiled, deterministic):
    """GPUs take rows of few heads in pairs. Rows 0 and 3 are spoiled, and have the even keys."""
    c = losses.case(lib.home, T=4, Hi=5, N=N, K=70)
    c.indices = c.indices // 2 * 2 + cases.integers([0, 1, 1, 0], lib.home)[:, None]
    d_scores, sound = losses.forward(lib, c)["d_scores"], c.rows(slice(1, 3))
    if spoiled == "k":
        c.k = c.k.clone()
        c.k[c.indices[::3, 9], 3] = value
    else:
        (d_scores if spoiled == "d_scores" else getattr(c, spoiled))[::3, 2] = value
    got = losses.backward(lib, c, d_scores, deterministic=deterministic)
    assert not any(all(got[name][row].isfinite().all() for name in ("dq", "d_weights")) for row in (0, 3))
    got["dk"][::2] = 0
    losses.assert_loss({"dq": got["dq"][1:3], "dk": got["dk"], "d_weights": got["d_weights"][1:3]}, sound)


@params("T, N, K", [(0, 9, 4), (3, 0, 4), (3, 9, 0)], [])
@pytest.mark.parametrize("deterministic", [False, True])
def test_no_rows_keys_or_slots(lib, T, N, K, deterministic):
    got = losses.run(lib, losses.case(lib.home, T=T, N=N, K=K), deterministic=deterministic)
    assert not any(got[name].any() for name in ("loss", "total", *GRADIENTS))
    check_mass(lib, cases.attention(lib.home, T=T, N=N, K=K))


@small
@pytest.mark.parametrize("sign", [0, -1])
def test_products_that_are_not_positive_give_exact_zeros(lib, sign):
    c = losses.case(lib.home, T=2, K=40)
    got = losses.run(lib, c.replace(q=c.q.abs(), k=sign * c.k.abs()))
    assert got["d_scores"].any()
    assert not any(got[name].any() for name in GRADIENTS)


@params("factor, gain", [(1e-7, 1), (6e4, 30)], [(1e-20, 1e-4), (1, 1e-6)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_float16_keeps_its_digits_at_any_scale(lib, factor, gain, deterministic):
    c = losses.case(lib.home, T=3, dtype=F16)
    c.factors, c.weights, c.scale = c.factors * factor, c.weights * gain, c.scale / max(gain, 1)
    check(lib, c, dk_dtype=F32, deterministic=deterministic)


@params("dtype", [], [BF16, F16])
def test_keys_that_share_a_mean(lib, dtype):
    c = losses.case(lib.home, T=8, N=3000, K=1024, dtype=dtype)
    check(lib, c.replace(k=(c.k + 8 * torch.randn(128, device=lib.home)).to(dtype)))


@small
@pytest.mark.parametrize("K", [500, 9000])
def test_a_rows_gradients_add_up_to_zero(lib, K):
    """Far more closely than float32 holds p and y, which a mean that the keys share would show."""
    scores = torch.randn(4, K, device=lib.home)
    mass = (scores + 0.01 * torch.randn_like(scores)).exp()
    outputs = {"loss": Output((4,), F32), "d_scores": Output((4, K), F32)}
    got = lib.call("indexer_loss", scores=scores, mass=mass, **outputs)["d_scores"].double()
    assert (got.sum(1).abs() <= 1e-6 * got.abs().sum(1)).all()
    want = scores.double().softmax(1) - mass.double() / mass.double().sum(1, keepdim=True)
    assert (got - want).norm() <= 1e-4 * want.norm()


@small
def test_the_loss_is_exact_for_large_scores_and_tiny_mass(lib):
    scores = torch.tensor([[1e4, 1e4 + 1, -1e4], [0.0, -200, 1]], device=lib.home)
    mass = torch.tensor([[1e-30, 3e-30, 0], [1e30, 1e30, 0]], device=lib.home)
    outputs = {"loss": Output((2,), F32), "d_scores": Output((2, 3), F32)}
    got = lib.call("indexer_loss", scores=scores, mass=mass, **outputs)
    y, log_p = mass.double() / mass.double().sum(1, keepdim=True), scores.double().log_softmax(1)
    torch.testing.assert_close(got["loss"], (y.xlogy(y) - y * log_p).sum(1).float())
    torch.testing.assert_close(got["d_scores"], (log_p.exp() - y).float())


@params("layout", ["padded", "stepped"], ["shifted", "transposed"])
def test_layouts_and_types_give_the_same_bits(lib, layout):
    c = losses.case(lib.home, T=3, Hi=5, K=70)
    c.lengths, c.weights = cases.integers([70, 9, 66], lib.home), c.weights.bfloat16()
    want = check(lib, c, deterministic=True)
    other = c.replace(indices=c.indices.long()).map(lambda t: cases.relaid(t, layout))
    assert_same_bits(losses.run(lib, other, deterministic=True), want)


@card
@pytest.mark.parametrize(("Hi", "N", "K"), [(32, 70000, 300), (64, 900, 512), (32, 400, 300)])
def test_many_rows_repeat_bit_for_bit(lib, Hi, N, K):
    c = losses.case(lib.home, T=1001, Hi=Hi, N=N, K=K, ascending=True)
    c.lengths = cases.random_bounds(1001, K).to(lib.home)
    check(lib, c)
    first = check(lib, c, deterministic=True, dk_dtype=F32)
    for _ in range(5):
        assert_same_bits(losses.run(lib, c, deterministic=True, dk_dtype=F32), first)
    alone = losses.forward(lib, c.rows(slice(5, 8)))
    assert_same_bits(alone, {name: first[name][5:8] for name in ("scores", "loss", "d_scores")})
