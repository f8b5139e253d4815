"""Each instruction set of the CPU back end. The rest of the suite runs only the fastest that is here."""

import pytest
import torch

import cases
import dense_losses as dense
import formats
import foveal
import losses
import reference
from backends import Backend
from calls import Library, Output
from cases import FP8
from compare import assert_attention, assert_same_bits, assert_scores, assert_selection
from formats import FORMATS
from grouped import ACTIVATIONS, GLUS, Operand, Tokens, Wgrad, ends_of

TYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(params=["portable", "avx2", "avx512", "avx512bf16", "amx"])
def cpu(request, monkeypatch):
    monkeypatch.setenv("FOVEAL_CPU_ISA", request.param)
    if request.param != "portable" and foveal.device_info("cpu").name != request.param:
        pytest.skip(f"this processor lacks {request.param}")
    threads = torch.get_num_threads()
    yield Library(Backend("cpu", "cpu"))
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    ("H", "D", "d_v", "K"),
    [
        (64, 576, 512, 600),
        (77, 144, 80, 300),
        (77, 272, 80, 300),
        (3, 48, 16, 70),
        (8, 64, 64, 33),
        (2, 576, 512, 99),
    ],
)
def test_attention(cpu, H, D, d_v, K, dtype):
    case = cases.attention("cpu", T=5, H=H, D=D, d_v=d_v, K=K, dtype=dtype)
    case = case.replace(kv=case.kv + torch.randn(D).to(dtype), indices=cases.spoil(case.indices, 200, 0.1))
    torch.set_num_threads(1)
    got = cpu.attention(case)
    assert_attention(got, case)
    torch.set_num_threads(12)
    assert_same_bits(cpu.attention(case), got)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("H", "D"), [(3, 64), (40, 64), (77, 64), (77, 272)])
def test_mass(cpu, H, D, dtype):
    """It comes from the forward's own products, unless threads share a query."""
    case = cases.pooled_attention("cpu", "ids and window", T=3, H=H, D=D, K=600, dtype=dtype)
    case = case.replace(indices=cases.spoil(case.indices, 200, 0.1), lengths=torch.tensor([600, 0, 300]))
    outputs = {"out": Output(case.dout.shape, dtype), "lse": Output((3, H), torch.float32)}
    results = []
    for threads in (1, 12):
        torch.set_num_threads(threads)
        results.append(
            cpu.call("attention_forward", **case.inputs(), **outputs, mass=Output((3, 600), torch.float32))
        )
    losses.assert_mass(results[0]["mass"], case)
    assert_same_bits(*results)


@pytest.mark.parametrize("dtype", [*TYPES, FP8], ids=str)
@pytest.mark.parametrize(("T", "Hi", "N", "k"), [(40, 5, 700, 33), (2, 64, 9000, 512)])
def test_selection(cpu, T, Hi, N, k, dtype):
    case = cases.indexer("cpu", T=T, Hi=Hi, N=N, dtype=dtype)
    torch.set_num_threads(1)
    scores = cpu.indexer_scores(case)
    assert_scores(scores, case, "cpu")
    torch.set_num_threads(7)  # more than the rows of one case, which splits each row's keys
    assert_selection(cpu.indexer_topk(case, k), reference.topk(scores, k, starts=case.starts, ends=case.ends))


def _dots(cpu, q, k):
    """relu(q · k), as the scores of an indexer with one head."""
    out = Output((len(q), len(k)), torch.float32)
    return cpu.call(
        "indexer_scores", q=q[:, None], k=k, weights=torch.ones(len(q), 1), scale=1.0, scores=out
    )["scores"]


@pytest.mark.parametrize("exponent", [0, -90, 90])
def test_float32_products_keep_every_bit(cpu, exponent):
    values, scale = 1 + torch.rand(128, 128), 2.0**exponent
    assert torch.equal(_dots(cpu, values * scale, torch.eye(128) / scale), values)
    assert torch.equal(_dots(cpu, torch.eye(128) * scale, values / scale), values.T)


@pytest.mark.parametrize("side", ["q", "k"])
def test_float32_infinities_and_nans_reach_only_their_own_products(cpu, side):
    clean = {"q": torch.randn(50, 128), "k": torch.randn(70, 128)}
    for x in clean.values():
        x[::3] = x[::3].bfloat16()
        x[5] = 0
    wild = clean[side].clone()
    wild[1, 7], wild[18, 127], wild[40, 0], wild[40, 99] = torch.inf, -torch.inf, torch.inf, torch.inf
    wild[33, 64] = torch.nan
    wild.view(torch.int32)[49, 3] = 0x7F800001  # a NaN whose upper half is an infinity
    given = clean | {side: wild}
    truth = (given["q"][:, None].double() * given["k"].double()).sum(-1)
    expected = _dots(cpu, **clean).where(truth.isfinite(), truth.relu().float())
    torch.testing.assert_close(_dots(cpu, **given), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_dense_loss(cpu, dtype):
    case = dense.case("cpu", T=50, N=1100, H=20, D=80, Hi=12, dtype=dtype, window=True)
    torch.set_num_threads(1)
    got = dense.run(cpu, case, scratch_limit=300_000)
    dense.assert_loss(got, case)
    for threads in (3, 12):
        torch.set_num_threads(threads)
        assert_same_bits(dense.run(cpu, case, scratch_limit=300_000), got)


@pytest.mark.parametrize("name", [*FORMATS, "bfloat16"])
def test_grouped_products_are_exact(cpu, name):
    tokens = Tokens.of(name, [70, 0, 1, 33], 168, 608, spare=3, exact=True)
    assert torch.equal(tokens.forward(cpu)["out"], tokens.forward_reference()["out"].float())
    wgrad = Wgrad.of(name, [640, 0, 128], 45, 136, exact=True)
    assert torch.equal(wgrad.run(cpu), wgrad.reference().float())


@pytest.mark.parametrize("name", [*FORMATS, "bfloat16"])
def test_weight_gradient_over_many_pieces_repeats(cpu, name):
    wgrad = Wgrad.of(name, [1152, 128], 1100, 296)
    torch.set_num_threads(1)
    got, want = wgrad.run(cpu), wgrad.reference()
    assert (got - want).norm() <= 1e-5 * want.norm()
    torch.set_num_threads(7)
    assert torch.equal(wgrad.run(cpu), got)
    assert torch.equal(wgrad.run(cpu, torch.bfloat16), got.bfloat16())


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
@pytest.mark.parametrize("name", ["bfloat16", "mxfp8", "float32"])
def test_weight_gradient_of_tall_blocks_in_either_major(cpu, name, transposed):
    """A block has 2048 rows. They stay packed for the short expert, and the long one has no room for that."""
    counts = [128, 0, 1152] if name == "mxfp8" else [67, 0, 1101]
    wgrad = Wgrad.of(name, counts, 2075, 536, exact=True)
    for side in transposed:
        setattr(wgrad, side, getattr(wgrad, side).transposed_in_memory())
    torch.set_num_threads(1)
    assert torch.equal(wgrad.run(cpu), wgrad.reference().float())


@pytest.mark.parametrize("name", ["bfloat16", "nvfp4", "mxfp8"])
def test_tokens_stay_packed_from_one_block_of_columns_to_the_next(cpu, name):
    tokens = Tokens.of(name, [700, 1, 0, 333], 776, 1056, exact=True)
    torch.set_num_threads(1)
    assert torch.equal(tokens.forward(cpu)["out"], tokens.forward_reference()["out"].float())


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", ["bfloat16", "nvfp4", "float32"])
def test_accumulation_keeps_subnormals_and_nans(cpu, name, dtype):
    wgrad = Wgrad.of(name, [64, 0, 1088], 13, 296, exact=True)
    scale = {"a_global_scale": torch.tensor([2.0**-133, 1, 1])}
    before = torch.randn(wgrad.shape).to(dtype)
    before[0, :5], before[2, 3, 70], before[2, 4, 290] = 2.0**-130, torch.nan, torch.inf
    got = wgrad.run(cpu, accumulate=True, out=Output(wgrad.shape, dtype, before), **scale)
    want = wgrad.reference(**scale).float().to(dtype) + before
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def _product(cpu, a, b, dtype=torch.float32):
    case = Tokens(a, Operand(b.data[None], b.scales[None]), ends_of([len(a.data)]))
    return case.forward(cpu, dtype)["out"], case.forward_reference()["out"]


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_every_pair_of_fp4_scales_meets_exactly(cpu, name):
    form, scales = FORMATS[name], torch.arange(256)[:, None]
    values = torch.zeros(256, 32)
    values[:, 3] = 1.5
    data = formats.pack(formats.nearest_codes(values, form.data), form.data)
    x = Operand(data, formats.pack(scales.expand(256, 32 // form.block), form.scales))
    got, want = _product(cpu, x, x)
    # At E8M0's very ends, a step on the way leaves float32's normal range in some sets.
    inside = torch.ones(256, dtype=torch.bool) if name == "nvfp4" else (scales[:, 0] - 3) % 256 < 246
    inside[255] = True
    kept = inside[:, None] & inside & ~((want.abs() > 1e38) | ((want != 0) & (want.abs() < 1e-37)))
    torch.testing.assert_close(got[kept], want.float()[kept], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_e5m2"])
def test_every_fp8_code_is_multiplied(cpu, name):
    form, codes = FORMATS[name], torch.zeros(256, 32)
    codes[:, 21] = torch.arange(256)
    scales = formats.pack(torch.full((256, 1), 130), form.scales)
    x = Operand(formats.pack(codes, form.data), scales)
    got, want = _product(cpu, x, x)
    torch.testing.assert_close(got, want.float(), rtol=0, atol=0, equal_nan=True)


def test_subnormal_results_are_rounded_not_flushed(cpu):
    wgrad = Wgrad.of("bfloat16", [64], 8, 256, exact=True)
    wgrad.b.data[:100] *= 2.0**20
    scale = {"a_global_scale": torch.tensor([2.0**-133])}
    assert torch.equal(wgrad.run(cpu, torch.bfloat16, **scale), wgrad.reference(**scale).bfloat16())


@pytest.mark.parametrize("kind", GLUS)
def test_gated_activations(cpu, kind):
    case = Tokens.of("bfloat16", [9], 64, 32)
    options = {"pre": torch.randn(9, 128) * 4.0 ** torch.arange(-4, 5)[:, None], **ACTIVATIONS[kind]}
    got, want = case.backward(cpu, **options), case.backward_reference(**options)
    for name in ("d_pre", "out"):
        assert ((got[name] - want[name]).norm(dim=1) <= 1e-5 * want[name].norm(dim=1) + 1e-6).all(), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("k", [1000, 4096])
def test_every_16_bit_number_is_read_and_ranked(cpu, dtype, k):
    scores = torch.randperm(2**16).to(torch.int16).view(dtype).view(16, 4096)
    assert_selection(cpu.topk(scores, k), reference.topk(scores, k))


def test_every_fp8_number_is_read(cpu):
    k = torch.zeros(256, 128, dtype=torch.uint8)
    k[:, 5] = torch.arange(256)
    signs = torch.tensor([[1.0, -1.0]])
    case = cases.Indexer(signs[..., None].repeat(1, 1, 128).to(FP8), k.view(FP8), signs)
    want = k.view(FP8)[:, 5].float()  # relu(x) - relu(-x)
    torch.testing.assert_close(cpu.indexer_scores(case)[0], want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_results_round_to_nearest_even(cpu, dtype):
    """Two keys of equal weight give their mean: for neighbouring numbers, a tie."""
    numbers = torch.arange(2**15, dtype=torch.int16).view(dtype)
    numbers = numbers[(numbers.float() > 1e-30) & (numbers.float() < 1e30)]
    rows = (len(numbers) - 1) // 16
    kv = torch.cat([numbers[start : start + 16 * rows].view(rows, 16) for start in (0, 1)])
    kv[:, ::3] *= -1
    q = torch.zeros(rows, 1, 16, dtype=dtype)
    case = cases.Attention(q, kv, torch.arange(2 * rows).view(2, rows).T, dout=q, scale=1.0)
    want = kv.view(2, rows, 1, 16).float().mean(0).to(dtype)
    assert torch.equal(cpu.forward(case)["out"], want)
