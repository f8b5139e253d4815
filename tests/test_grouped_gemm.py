"""The grouped products against float64, on operands that tests/formats.py decodes."""

import math
from dataclasses import replace

import pytest
import torch

import formats
from calls import Output
from compare import assert_same_bits
from formats import FORMATS, as_bytes
from foveal.compat import _calls
from grouped import ACTIVATIONS, GLUS, Operand, Tokens, Wgrad, ends_of, operand
from marks import card, params, sanitize, small

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SCALED = list(FORMATS)
NAMES = [*SCALED, "bfloat16"]
FLOAT32_BOUND = 1e-5


def assert_exact(got, want):
    """One rounding of the true value."""
    torch.testing.assert_close(got, want.to(got.dtype), rtol=0, atol=0)


def assert_near(got, want):
    """The sums' error, by norm and for each element, beyond the half unit that a 16-bit type rounds by."""
    for name, value in got.items() if isinstance(got, dict) else [(None, got)]:
        truth = want if name is None else want[name]
        assert value.shape == truth.shape
        assert not value[truth == 0].any() or name in ("out", "d_pre", "amax"), f"{name} is not zero"
        info = torch.finfo(value.dtype)
        rounding = 0 if value.dtype == F32 else info.eps / 2 * truth.abs().clamp(min=info.smallest_normal)
        errors = ((value.double() - truth).abs() - rounding).clamp(min=0)
        assert errors.norm() <= FLOAT32_BOUND * truth.norm(), f"{name}: {errors.norm() / truth.norm():.2e}"
        assert not errors.numel() or errors.max() <= 5 * FLOAT32_BOUND * truth.abs().max(), name


def scales_of(*shape):
    """Not powers of two."""
    return 0.3 + torch.rand(shape)


def global_scales(experts):
    return {"a_global_scale": scales_of(experts), "b_global_scale": scales_of(experts)}


def apart(lib, tensor):
    """A copy of each expert's part, in an allocation of its own; and their addresses."""
    parts = [
        as_bytes(part).to(lib.backend.device, copy=True)
        if part.itemsize == 1
        else part.to(lib.backend.device, copy=True)
        for part in reversed(tensor.unbind())
    ][::-1]
    return parts, torch.tensor([part.data_ptr() for part in parts])


# ---- The weight gradient ----


@params("name, dtype", [], [(name, dtype) for name in NAMES for dtype in (BF16, F16, F32)])
def test_wgrad_is_exact_where_its_sums_are(lib, name, dtype):
    case = Wgrad.of(name, [256, 384], 384, 640, exact=True)
    options = {"a_global_scale": torch.tensor([1.0, 2.0]), "b_global_scale": torch.tensor([0.25, 0.5])}
    assert_exact(case.run(lib, dtype, **options), case.reference(**options))


@sanitize
@params(
    "name, counts, m, n, ragged",
    [
        ("bfloat16", [72, 68, 64, 4, *[0] * 30, 136], 24, 16, True),
        ("nvfp4", [64, 0, 192], 136, 72, True),
        ("mxfp4", [128, 128], 8, 264, False),
        ("mxfp8", [0, 256], 130, 40, False),
        ("bfloat16", [70, 0, 1, 33], 72, 136, False),
    ],
    [
        *((name, [128, 0, 640, 0], 300, 520, ragged) for name in NAMES for ragged in (False, True)),
        ("bfloat16", [3, 500, 9], 1, 8, True),
        ("float32", [3, 500, 0, 9], 70, 264, False),
        ("nvfp4", [i % 3 * 64 for i in range(128)], 24, 16, False),
        ("nvfp4", [0, 0], 16, 16, True),
        ("mxfp8", [], 16, 16, False),
    ],
)
def test_wgrad_of_uneven_experts_amid_junk(lib, name, counts, m, n, ragged):
    case = Wgrad.of(name, counts, m, n, spare=128, exact=True)
    for dtype in (F32, BF16):
        assert_exact(case.run(lib, dtype, ragged=ragged), case.reference())


@params(
    "name, sides",
    [("bfloat16", "ab"), ("mxfp8", "ab")],
    [(name, sides) for name in ("bfloat16", "mxfp8", "mxfp8_e5m2") for sides in ("a", "b")],
)
def test_wgrad_takes_either_major(lib, name, sides):
    case = Wgrad.of(name, [128, 0, 128] if name in FORMATS else [37, 0, 101], 144, 80, spare=128, exact=True)
    case = replace(case, **{side: getattr(case, side).transposed_in_memory() for side in sides})
    for ragged, dtype in ((False, F32), (True, F32), (True, BF16)):
        assert_exact(case.run(lib, dtype, ragged=ragged), case.reference())


@params("name", [], NAMES)
def test_wgrad_of_general_data_is_near_float64_and_repeats(lib, name):
    case, options = Wgrad.of(name, [1024, 128, 1152], 264, 392), global_scales(3)
    got = case.run(lib, **options)
    assert_near(got, case.reference(**options))
    assert_same_bits({"out": case.run(lib, scratch_limit=1, **options)}, {"out": got})


@sanitize
@params(
    "name, dtype, m, n",
    [("nvfp4", BF16, 40, 136), ("nvfp4", F32, 40, 136), ("bfloat16", F32, 135, 296)],
    [("nvfp4", F16, 40, 136), ("nvfp4", F32, 520, 264), ("nvfp4", F32, 263, 520)],
)
def test_wgrad_accumulates_with_two_roundings(lib, name, dtype, m, n):
    case = Wgrad.of(name, [64, 0, 64], m, n, exact=True)
    before = (100 * torch.randn(case.shape)).to(dtype)
    before[1, 0, :2] = torch.tensor([-0.0, math.inf])
    got = case.run(lib, accumulate=True, out=Output(case.shape, dtype, before))
    assert_exact(got, before + case.reference().to(dtype))
    assert_same_bits({"empty": got[1]}, {"empty": before[1]})


@small
def test_an_empty_expert_gets_zeros_whatever_its_scale(lib):
    case = Wgrad.of("nvfp4", [0, 64], 16, 16, exact=True)
    options = {"a_global_scale": torch.tensor([math.nan, 1]), "b_global_scale": torch.tensor([math.inf, 1])}
    assert_exact(case.run(lib, **options), case.reference())


@small
def test_wgrad_of_no_tokens(lib):
    assert not Wgrad.of("nvfp4", [0, 0], 16, 24).run(lib).any()


@params(
    "name, counts, dtype, accumulate",
    [("mxfp4", [128, 0, 128], F32, True), ("bfloat16", [0, *[9] * 33], BF16, False)],
    [
        (name, counts, dtype, accumulate)
        for name, counts in (("nvfp4", [64, 0, *[128] * 70]), ("mxfp8", [128]), ("bfloat16", [128, 0, 77]))
        for dtype in (BF16, F16, F32)
        for accumulate in (False, True)
    ],
)
def test_wgrad_writes_through_addresses(lib, name, counts, dtype, accumulate):
    """The second call's addresses take the place of the first's, in the same workspace."""
    case = Wgrad.of(name, counts, 40, 72, exact=True)
    before = torch.randint(9, case.shape).to(dtype)
    for parts, addresses in [apart(lib, before) for _ in range(2)]:
        out = Output(case.shape, dtype, before)
        assert torch.equal(case.run(lib, out=out, out_addresses=addresses, accumulate=accumulate), before)
        assert torch.equal(torch.stack(parts).cpu(), case.reference().to(dtype) + accumulate * before)


BAD_ENDS = [[-7, 200, 100, 2**40], [2**31 - 1, 5, -(2**31), 0], [1, 2, 3, 255], [-1, -(2**62), 2**62, 7]]


@params(
    "name, ends",
    [("nvfp4", BAD_ENDS[0]), ("bfloat16", BAD_ENDS[1])],
    [(name, ends) for name in ("mxfp8", "bfloat16") for ends in BAD_ENDS],
)
def test_bad_ends_are_clamped(lib, name, ends):
    wgrad = replace(Wgrad.of(name, [256], 24, 16, exact=True), ends=torch.tensor(ends))
    tokens = replace(Tokens.of(name, [64] * 4, 16, 32, exact=True), ends=torch.tensor(ends))
    for ragged, dtype in ((False, BF16), (True, F32)):
        assert_exact(wgrad.run(lib, dtype, ragged=ragged), wgrad.reference())
        assert_exact(tokens.forward(lib, dtype)["out"], tokens.forward_reference()["out"])
    if name == "bfloat16":
        wgrad = replace(wgrad, a=wgrad.a.transposed_in_memory(), b=wgrad.b.transposed_in_memory())
        assert_exact(wgrad.run(lib, BF16), wgrad.reference())


@params("names", [("mxfp8_e5m2", "mxfp8")], [("mxfp8", "mxfp8_e5m2")])
def test_e4m3_meets_e5m2(lib, names):
    wgrad = Wgrad(*(operand(name, 24, 128, exact=True) for name in names), ends_of([128]))
    assert_exact(wgrad.run(lib), wgrad.reference())
    tokens = Tokens(
        operand(names[0], 9, 64, exact=True), operand(names[1], 2, 24, 64, exact=True), ends_of([4, 5])
    )
    assert_exact(tokens.forward(lib)["out"], tokens.forward_reference()["out"])


@small
def test_mxfp4_in_blocks_of_16(lib):
    def with_e8m0(fields):
        scales = {name: fields[name].float().to(formats.E8M0) for name in ("a_scales", "b_scales")}
        return scales | {"a_block_length": 16, "b_block_length": 16}

    wgrad, tokens = (
        Wgrad.of("nvfp4", [64, 128], 24, 16, exact=True),
        Tokens.of("nvfp4", [9, 20], 24, 144, exact=True),
    )
    for x in (wgrad.a, wgrad.b, tokens.a, tokens.b):
        as_bytes(x.scales).bitwise_and_(0x78)  # powers of two, which both types hold
    assert_exact(wgrad.run(lib, BF16, **with_e8m0(wgrad.fields())), wgrad.reference())
    assert_exact(tokens.forward(lib, **with_e8m0(tokens.fields()))["out"], tokens.forward_reference()["out"])


# ---- The forward pass ----


@sanitize
@params(
    "name, counts, n, k, dtype",
    [
        ("nvfp4", [70, 0, 131], 136, 80, F32),
        ("mxfp4", [1, 9], 264, 160, BF16),
        ("mxfp8", [0, 140], 8, 96, F16),
        ("bfloat16", [5, 0, 133], 72, 72, BF16),
    ],
    [
        *((name, [256, 0, 700, 3], 520, 608, dtype) for name in NAMES for dtype in (F32, BF16)),
        *((name, [9, 20], 16, k, F32) for name in ("nvfp4", "mxfp8", "bfloat16") for k in (0, 2, 50)),
        ("float32", [3, 140, 0], 264, 300, F32),
        ("nvfp4", [i % 7 for i in range(128)], 24, 64, F32),
        ("nvfp4", [0, 0], 16, 32, F32),
        ("mxfp8", [], 16, 32, F32),
    ],
)
def test_forward_of_uneven_experts_amid_junk(lib, name, counts, n, k, dtype):
    case = Tokens.of(name, counts, n, k, spare=11, exact=True)
    assert_exact(case.forward(lib, dtype)["out"], case.forward_reference()["out"])


@params("name", ["nvfp4", "mxfp8"], ["mxfp4", "mxfp8_e5m2"])
def test_every_code_is_expanded_exactly(lib, name):
    form, table = FORMATS[name], formats.values_of(FORMATS[name].data)
    codes = torch.arange(len(table))[table.isfinite()].repeat(16)[:256]
    # Every finite scale, but for those of E8M0 under which a product leaves bfloat16's normal range.
    scales = torch.arange(127) if name == "nvfp4" else torch.arange(17, 239)
    scales = formats.pack(scales.repeat(3)[:256, None].expand(256, 256 // form.block), form.scales)
    every = Operand(formats.pack(codes.expand(256, 256), form.data), scales)
    ones = formats.pack(torch.full((256, 256 // form.block), 0x38 if name == "nvfp4" else 127), form.scales)
    identity = Operand(formats.pack(formats.nearest_codes(torch.eye(256), form.data), form.data), ones)
    for a, b, dtype in ((every, identity, F32), (identity, every, BF16)):
        case = Tokens(a, Operand(b.data[None], b.scales[None]), ends_of([256]))
        assert_exact(case.forward(lib, dtype)["out"], case.forward_reference()["out"])


@params("name", ["mxfp8"], ["nvfp4", "mxfp4", "bfloat16"])
def test_a_nan_reaches_only_its_own_row_and_column(lib, name):
    case = Tokens.of(name, [20, 20], 24, 64, exact=True)
    for x, row in ((case.a, (19,)), (case.b, (1, 5))):
        as_bytes(x.data if x.scales is None else x.scales)[row][:2] = 0xFF
    want = case.forward_reference()["out"]
    assert want.isnan().sum() == 24 + 20
    torch.testing.assert_close(case.forward(lib)["out"], want.float(), rtol=0, atol=0, equal_nan=True)


@params("name", ["bfloat16", "mxfp8", "mxfp8_e5m2"], ["float32"])
def test_forward_takes_weights_of_either_major(lib, name):
    case = Tokens.of(name, [30, 0, 50], 144, 96, exact=True)
    case.b = case.b.transposed_in_memory()
    assert_exact(case.forward(lib)["out"], case.forward_reference()["out"])


@params("name", ["bfloat16"], ["nvfp4", "mxfp8"])
def test_strided_and_unaligned_inputs(lib, name):
    def shifted(data):
        return torch.cat([data[..., :1], data, data], -1)[..., 1 : 1 + data.shape[-1]]

    def spaced(data):
        return data.repeat_interleave(2, -1)[..., ::2]

    tokens, wgrad = (
        Tokens.of(name, [9, 20], 24, 64, exact=True),
        Wgrad.of(name, [128, 128], 9, 24, exact=True),
    )
    for layout in (shifted, spaced):
        for case, run, want in (
            (tokens, lambda **f: tokens.forward(lib, **f)["out"], tokens.forward_reference()["out"]),
            (wgrad, lambda **f: wgrad.run(lib, **f), wgrad.reference()),
        ):
            fields = {key: value for key, value in case.fields().items() if isinstance(value, torch.Tensor)}
            fields = {
                key: layout(as_bytes(t)).view(t.dtype) if t.itemsize == 1 else layout(t)
                for key, t in fields.items()
            }
            assert_exact(run(**fields), want)


@params(
    "name, counts, dtype",
    [("nvfp4", [30, 0, 50], F32), ("bfloat16", [0, *[2] * 33], BF16)],
    [(name, [300, 0, *[5] * 70], dtype) for name in ("nvfp4", "mxfp8", "bfloat16") for dtype in (BF16, F32)],
)
def test_weights_given_by_addresses(lib, name, counts, dtype):
    case = Tokens.of(name, counts, 64, 96, exact=True)
    fields, kept = case.b.fields("b"), []
    for field, addresses in (("b", "b_addresses"), ("b_scales", "b_scale_addresses")):
        if fields[field] is not None:
            parts, fields[addresses] = apart(lib, fields[field])
            fields[field] = torch.full_like(as_bytes(fields[field]), 0xFF).view(fields[field].dtype)
            kept.append(parts)
    assert_exact(case.forward(lib, dtype, **fields)["out"], case.forward_reference()["out"])
    options = {"pre": torch.randn(sum(counts), 128), **ACTIVATIONS["swiglu"]}
    assert_near(case.backward(lib, **fields, **options), case.backward_reference(**options))


@params(
    "name, activation, interleaved, dtype",
    [("nvfp4", "swiglu", True, BF16), ("mxfp8", "clamped", False, F32), ("bfloat16", "identity", False, F16)],
    [
        *(("mxfp4", kind, interleaved, F32) for kind in ACTIVATIONS for interleaved in (False, True)),
        ("bfloat16", "situ", False, BF16),
        ("float32", "swiglu", False, F32),
    ],
)
def test_forward_with_everything(lib, name, activation, interleaved, dtype):
    case = Tokens.of(name, [70, 0, 61], 320, 96, spare=3)
    options = ACTIVATIONS[activation] | global_scales(3) | {"interleaved": interleaved}
    options |= {
        "bias": torch.randn(320, 3).to(dtype).T,
        "row_scale": scales_of(134),
        "bias_scale": scales_of(134),
    }
    options |= {"prob": (scales_of(134) - 0.5).to(dtype)}
    for per_token in ("row_scale", "bias_scale", "prob"):
        options[per_token][-3:] = math.nan
    got = case.forward(lib, dtype, extras=("pre", "amax"), **options)
    assert_near(got, case.forward_reference(**options))
    assert not got["out"][-3:].any()
    assert got["amax"][1] == 0


@params("name, dtype", [("nvfp4", BF16), ("bfloat16", BF16)], [("mxfp8", F16), ("mxfp4", BF16)])
@pytest.mark.parametrize("n", [8, 136, 400])
def test_a_plain_product_gives_each_experts_amax(lib, name, dtype, n):
    case = Tokens.of(name, [259, 0, 1, 70], n, 64, spare=3)
    options = {"prob": scales_of(333) * 2.0 ** (torch.arange(333) // 60)}
    options["prob"][-3:] = math.nan
    got = case.forward(lib, dtype, extras=("amax",), **options)
    assert_near(got, case.forward_reference(**options))
    assert_same_bits(case.forward(lib, dtype, **options), got, ["out"])


@params("name", ["nvfp4", "bfloat16"], [])
def test_with_no_experts_there_is_no_amax_to_write(lib, name):
    got = Tokens.of(name, [], 16, 32, spare=300).forward(lib, BF16, extras=("amax",))
    assert not got["out"].any()


@params(
    "name, activation, interleaved",
    [("nvfp4", "swiglu", False), ("bfloat16", "clamped", True)],
    [(name, kind, kind == "swiglu") for name in NAMES for kind in ("swiglu", "clamped")],
)
def test_a_layers_glu_in_bfloat16_with_no_bias(lib, name, activation, interleaved):
    case = Tokens.of(name, [199, 0, 5], 192, 96, spare=3)
    options = ACTIVATIONS[activation] | global_scales(3) | {"interleaved": interleaved}
    options |= {"row_scale": scales_of(207), "prob": scales_of(207) - 0.5}
    got = case.forward(lib, BF16, extras=("pre", "amax"), **options)
    assert_near(got, case.forward_reference(**options))
    assert_same_bits(case.forward(lib, BF16, **options), got, ["out"])
    options["pre"] = torch.randn(207, 384).to(BF16)
    assert_near(case.backward(lib, BF16, **options), case.backward_reference(**options))


@sanitize
@params(
    "name, activation, interleaved, counts, width",
    [("mxfp8", "swiglu", True, [257, 0, 1], 160), ("bfloat16", "swiglu", False, [3, 130], 32)],
    [
        (name, "clamped" if width == 96 else "swiglu", interleaved, [600, 64, 0, 129, 1, 250], width)
        for name in ("nvfp4", "mxfp8", "bfloat16")
        for interleaved in (False, True)
        for width in (96, 288)
    ],
)
def test_a_glu_in_bfloat16_stops_at_each_last_token_and_column(
    lib, name, activation, interleaved, counts, width
):
    tokens, experts = sum(counts) + 3, len(counts)
    options = ACTIVATIONS[activation] | global_scales(experts) | {"interleaved": interleaved}
    options |= {"row_scale": scales_of(tokens), "prob": (scales_of(tokens) - 0.5).to(BF16)}
    options["row_scale"][-3:] = options["prob"][-3:] = math.nan
    case = Tokens.of(name, counts, 2 * width, 64, spare=3)
    assert_near(case.forward(lib, BF16, extras=("pre", "amax"), **options), case.forward_reference(**options))

    case = Tokens.of(name, counts, width, 64, spare=3)
    options |= {"pre": torch.randn(tokens, 2 * width + 8).to(BF16)[:, 8:], "pre_scale": scales_of(experts)}
    options["pre"][-3:] = math.nan
    got = case.backward(lib, BF16, **options)
    assert_near(got, case.backward_reference(**options))
    assert_same_bits(case.backward(lib, BF16, extras=(), **options), got, ["d_pre"])


@small
def test_a_glus_backward_takes_one_row_for_every_token(lib):
    case = Tokens.of("bfloat16", [5, 4], 32, 64)
    options = ACTIVATIONS["swiglu"] | {"pre": torch.randn(64).to(BF16).expand(9, 64)}
    assert_near(case.backward(lib, BF16, **options), case.backward_reference(**options))


@card
@pytest.mark.parametrize("name", ["nvfp4", "mxfp8", "bfloat16"])
@pytest.mark.parametrize("depth", [64, 1056])
def test_many_tiles_of_a_glu_repeat(lib, name, depth):
    """A slot of the ring that is reused too soon shows."""
    counts = [4500, 0, 1, 700, 256, 129, *[40] * 4]
    options = ACTIVATIONS["swiglu"] | {"prob": scales_of(sum(counts))}
    case = Tokens.of(name, counts, 1088, depth)
    pre = {"pre": torch.randn(sum(counts), 2176).to(BF16)}
    for product, want in (
        (lambda: case.forward(lib, BF16, extras=("pre",), **options), case.forward_reference(**options)),
        (lambda: case.backward(lib, BF16, **options, **pre), case.backward_reference(**options, **pre)),
    ):
        got = product()
        assert_near(got, want)
        assert_same_bits(product(), got)


@card
def test_a_glu_with_no_memory_before_its_tensors(device):
    """Tensor maps that start before their tensors must not reach there, even for boxes that lie outside."""
    segments = [torch.zeros(32 << 20, dtype=BF16, device=device) for _ in range(7)][1::2]
    torch.cuda.empty_cache()
    shapes = ((300, 256), (300, 256), (300, 128))
    pre, d_pre, out = (t[: math.prod(shape)].view(shape) for t, shape in zip(segments, shapes, strict=True))
    x, weights = (torch.ones(shape, dtype=BF16, device=device) for shape in ((300, 64), (2, 256, 64)))
    fields = {"a": x, "ends": torch.tensor([1, 300], device=device), **ACTIVATIONS["swiglu"]}
    _calls.run("grouped_gemm", **fields, b=weights, pre=pre, out=out)
    assert (out == 64 * 64).all()
    _calls.run("grouped_glu_backward", **fields, b=weights[:, :128], pre=pre, d_pre=d_pre, out=out)
    assert (d_pre == 64 * 64).all()


@params("name", [], NAMES)
@pytest.mark.parametrize("activation", ["identity", "swiglu"])
def test_a_tokens_result_does_not_depend_on_the_others(lib, name, activation):
    case, options = Tokens.of(name, [300, 600], 512, 1024), ACTIVATIONS[activation]
    whole = case.forward(lib, **options)
    assert_near(whole, case.forward_reference(**options))
    assert_same_bits(case.forward(lib, scratch_limit=1, **options), whole)
    rows = slice(290, 333)
    few = Operand(case.a.data[rows], None if case.a.scales is None else case.a.scales[rows])
    assert_same_bits(
        Tokens(few, case.b, ends_of([10, 33])).forward(lib, **options), {"out": whole["out"][rows]}
    )


# ---- The gradient through a GLU ----


@sanitize
@params(
    "name, activation, interleaved, dtype",
    [("nvfp4", "swiglu", False, BF16), ("bfloat16", "clamped", True, F32)],
    [
        *(("mxfp8", kind, interleaved, F32) for kind in GLUS for interleaved in (False, True)),
        ("mxfp4", "situ", True, F16),
        ("float32", "swiglu", False, F32),
    ],
)
def test_glu_backward_matches_autograd(lib, name, activation, interleaved, dtype):
    case = Tokens.of(name, [70, 0, 61], 288, 96, spare=3)
    options = ACTIVATIONS[activation] | global_scales(3) | {"interleaved": interleaved}
    options |= {"pre": torch.randn(134, 576).to(dtype), "pre_scale": scales_of(3)}
    options |= {"row_scale": scales_of(134), "prob": scales_of(134) - 0.5}
    for per_token in ("pre", "row_scale", "prob"):
        options[per_token][-3:] = math.nan
    got = case.backward(lib, dtype, **options)
    assert_near(got, case.backward_reference(**options))
    assert not any(got[name][-3:].any() for name in ("d_pre", "d_prob", "out"))
    assert_same_bits(case.backward(lib, dtype, extras=("d_prob",), **options), got, ["d_pre", "d_prob"])


@small
def test_a_clamp_passes_the_gradient_at_its_limits(lib):
    case = Tokens.of("bfloat16", [4], 32, 16)
    pre = torch.tensor([[0.75, 1.0], [0.75, -0.5], [0.76, 1.01], [0.5, -0.51]]).repeat_interleave(32, -1)
    options = {"pre": pre, **ACTIVATIONS["clamped"]}
    got = case.backward(lib, **options)
    assert_near(got, case.backward_reference(**options))
    assert got["d_pre"][:, ::32].bool().tolist() == [
        [True, True],
        [True, True],
        [False, False],
        [True, False],
    ]


@small
def test_huge_gates_give_finite_results(lib):
    case = Tokens.of("bfloat16", [4], 32, 16)
    pre = torch.tensor([[-1e4, 1], [1e4, 1], [-100, 1], [-88, 1]]).repeat_interleave(32, -1)
    for kind in GLUS:
        options = {"pre": pre, **ACTIVATIONS[kind]}
        assert_near(case.backward(lib, **options), case.backward_reference(**options))


# ---- Sizes and refusals ----


@params("name", [], ["nvfp4", "bfloat16"])
def test_over_256k_tokens(lib, name):
    counts = [64, 2**18 + 64, 128]
    tokens = Tokens.of(name, counts, 8, 16, exact=True)
    assert_exact(tokens.forward(lib)["out"], tokens.forward_reference()["out"])
    wgrad = Wgrad.of(name, counts, 8, 8, exact=True)
    assert_near(wgrad.run(lib), wgrad.reference())


@card
def test_offsets_past_two_to_the_31(lib):
    """2^31 elements of out lie before the last expert's, in each product."""
    device, tokens = lib.backend.device, 2**19 + 256
    a, b = (torch.randint(-2, 3, shape, device=device).bfloat16() for shape in ((tokens, 16), (2, 4096, 16)))
    ends = torch.tensor([tokens - 256, tokens], device=device)
    out = lib.call("grouped_gemm", a=a, b=b, ends=ends, out=Output((tokens, 4096), BF16))["out"]
    assert torch.equal(out[-256:].cpu(), (a[-256:] @ b[1].T).cpu())
    a, ends = out[-129:].to(device).T.clamp(-1, 1), torch.arange(1, 130, device=device)
    out = lib.call("grouped_wgrad", a=a, b=a, ends=ends, out=Output((129, 4096, 4096), BF16))["out"]
    assert torch.equal(out[-1].cpu(), a[:, -1].outer(a[:, -1]).cpu())


def _bytes(*shape, dtype):
    return torch.zeros(shape, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": _bytes(16, 32, dtype=formats.E2M1)}, r"b must have shape \[N, T\] with T = 64 as in a"),
        ({"b": _bytes(16, 64, dtype=formats.E4M3)}, "b must be float4_e2m1fn_x2, got float8_e4m3fn"),
        ({"b": _bytes(12, 64, dtype=formats.E2M1)}, "N of b must be a multiple of 8"),
        ({"a": torch.zeros(16, 64, dtype=F16)}, "a must be .*got float16"),
        ({"a_scales": None}, "a_scales must be given, since a is float4_e2m1fn_x2"),
        ({"a_scales": _bytes(512, dtype=formats.E4M3)}, "a_scales must have 1024 scales .* got 512"),
        ({"b_scales": _bytes(512, dtype=formats.E8M0)}, "b_scales must be float8_e4m3fn, got float8_e8m0fnu"),
        ({"a_global_scale": torch.ones(3)}, r"with E = 2 as in ends, got \[3\]"),
        ({"ends": torch.ones(2)}, "ends must be int32 or int64, got float32"),
        ({"ends": torch.ones(4097, dtype=torch.int32)}, "E of ends must be from 0 to 4096, got 4097"),
        ({"out": torch.zeros(2, 16, 16).mT}, "out must be contiguous"),
        ({"out": torch.zeros(2, 16, 24)}, r"out must have shape \[E, M, N\] with N = 16"),
        ({"out_addresses": torch.ones(2, dtype=torch.int32)}, "out_addresses must be int64, got int32"),
        ({"a": _bytes(16, 80, dtype=formats.E2M1)[:, :64], "ragged": True}, "a ragged a must be contiguous"),
    ],
)
def test_wgrad_names_a_bad_argument(lib, changes, message):
    with pytest.raises(ValueError, match=message):
        Wgrad.of("nvfp4", [64, 64], 16, 16).run(lib, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": _bytes(2, 32, 32, dtype=formats.E4M3)}, r"b must have shape \[E, N, K\] with K = 64 as in a"),
        ({"b_scales": _bytes(2, 256, dtype=formats.E8M0)}, "b_scales must have 512 scales .* got 256"),
        ({"a_scales": _bytes(512, dtype=formats.E4M3)}, "a_scales must be float8_e8m0fnu"),
        ({"ends": torch.tensor([8])}, r"ends must have shape \[E\] with E = 2 as in b"),
        ({"activation": 1}, "N of b must be a multiple of 64"),
        ({"activation": 9}, "activation must be an fv_activation_kind, got 9"),
        ({"activation": 2}, "a clamp's minimum must be below its maximum"),
        ({"prob": torch.ones(7)}, r"prob must have shape \[T\] with T = 8"),
        ({"bias": torch.ones(32, 2)}, r"bias must have shape \[E, N\]"),
    ],
)
def test_forward_names_a_bad_argument(lib, changes, message):
    with pytest.raises(ValueError, match=message):
        Tokens.of("mxfp8", [4, 4], 32, 64).forward(lib, **changes)


def test_an_unaligned_output_is_refused_on_a_gpu(lib):
    case = Wgrad.of("bfloat16", [8], 8, 8, exact=True)
    out = torch.zeros(65, device=lib.backend.device)[1:].view(1, 8, 8)
    fields = {
        name: value.to(out.device) if name != "ragged" else value for name, value in case.fields().items()
    }
    ordered = lib._ordered("grouped_wgrad", fields | {"out": out})
    if lib.backend.name == "cpu":
        lib.backend.extension.run("grouped_wgrad", None, *ordered)
        assert_exact(out, case.reference())
    else:
        with pytest.raises(ValueError, match="out must start on a 16-byte boundary"):
            lib.backend.extension.run("grouped_wgrad", None, *ordered)
