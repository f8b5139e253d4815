"""The quantisers, bit for bit against tests/formats.py."""

import math

import pytest
import torch
import torch.nn.functional as F

import formats
import foveal
from calls import Output
from formats import E4M3, E8M0, FORMATS, as_bytes, round_up
from marks import params, sanitize, small

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SIGNS = 0xD7E8  # Transformer Engine's


def values(*shape, dtype=BF16, transposed=False):
    """Blocks of many sizes, and some of zeros."""
    *lead, length = shape
    sizes = 2.0 ** torch.randint(-12, 6, (*lead, length // 8 + 1)) * (torch.rand(*lead, 1) > 0.1)
    x = (torch.randn(shape) * sizes.repeat_interleave(8, -1)[..., :length]).to(dtype)
    return x.mT.contiguous().mT if transposed else x


def quantize(lib, x, name, length=None, *, transposed=False, **fields):
    form, (batch, rows, k) = FORMATS[name], x.shape
    length = round_up(k, form.packing) if length is None else length
    columns = -(-length // fields.get("block_length", form.block))
    shape = (rows, columns) if fields.get("plain_scales") else (round_up(rows, 128), round_up(columns, 4))
    data = Output((batch, rows, length // form.packing), form.data, transposed=transposed)
    found = lib.call("quantize", x=x, **fields, data=data, scales=Output((batch, *shape), form.scales))
    return {name: tensor.cpu() for name, tensor in found.items()}


def dequantize(lib, shape, dtype=F32, *, transposed=False, **fields):
    return lib.call("dequantize", **fields, x=Output(shape, dtype, transposed=transposed))["x"].cpu()


def assert_codes(got, want):
    assert got.dtype == want.dtype
    torch.testing.assert_close(as_bytes(got).flatten(), as_bytes(want).flatten(), rtol=0, atol=0)


def assert_equal(got, want):
    torch.testing.assert_close(got, want.to(got.dtype), rtol=0, atol=0, equal_nan=True)


def nvfp4_encode_scale(amax):
    return torch.where(amax > 0, torch.tensor(2688.0) / amax.float(), 1)


@params(
    "name, dtype, shape, transposed",
    [
        ("nvfp4", BF16, (2, 130, 80), False),
        ("mxfp4", F16, (1, 136, 70), True),
        ("mxfp8", F32, (1, 8, 160), False),
        ("mxfp8_e5m2", BF16, (1, 5, 33), False),
    ],
    [
        *((name, BF16, (2, 256, 512), transposed) for name in FORMATS for transposed in (False, True)),
        ("nvfp4", F32, (3, 129, 191), True),
        ("mxfp4", F32, (1, 1, 1), False),
        *(("nvfp4", BF16, shape, False) for shape in [(0, 4, 32), (1, 0, 32), (1, 4, 0)]),
    ],
)
@pytest.mark.parametrize("plain", [False, True], ids=["blocked", "plain"])
def test_codes_and_scales_both_ways(lib, name, dtype, shape, transposed, plain):
    x = values(*shape, dtype=dtype, transposed=transposed)
    data, scales = formats.quantize(x, name)
    got = quantize(lib, x, name, plain_scales=plain)
    assert_codes(got["data"], data)
    assert_codes(got["scales"], scales if plain else formats.blocked(scales))

    if not plain:
        got["scales"] = formats.blocked(scales, 0xFF).view(got["scales"].shape)
    back = dequantize(lib, shape, dtype, transposed=transposed, **got, plain_scales=plain)
    assert_equal(back, formats.dequantize(data, scales)[..., : shape[-1]].float())


@params("name", ["nvfp4", "mxfp8"], ["mxfp4", "mxfp8_e5m2"])
def test_every_code_under_every_scale(lib, name):
    form = FORMATS[name]
    data = formats.pack(torch.arange(256).expand(1, 256, 256) % (16 if form.packing == 2 else 256), form.data)
    scales = formats.pack(torch.arange(256)[:, None].expand(1, 256, 256 // form.block), form.scales)
    got = dequantize(lib, (1, 256, 256), data=data, scales=scales, plain_scales=True)
    assert_equal(got, formats.dequantize(data, scales))


@params("name", ["nvfp4", "mxfp8"], ["mxfp4", "mxfp8_e5m2"])
def test_ties_go_to_the_even_code(lib, name):
    form, table = FORMATS[name], formats.values_of(FORMATS[name].data)
    steps = table[(table >= 0) & (table <= form.limit)].unique()
    middles = ((steps[1:] + steps[:-1]) / 2).float()
    near = torch.cat([middles, middles.nextafter(middles * 2), middles.nextafter(middles * 0), steps.float()])
    x = torch.stack([near, -near, torch.full_like(near, form.limit)], -1)[None]
    got = quantize(lib, x, name, 4, plain_scales=True)
    assert (formats.decode(got["scales"]) == 1).all()
    assert_codes(got["data"], formats.quantize(F.pad(x, (0, 1)), name)[0])
    if form.packing == 1:  # PyTorch's own conversion is a second witness
        assert_codes(got["data"][..., :3].contiguous(), x.to(form.data))


@params("name", ["mxfp4"], ["nvfp4", "mxfp8", "mxfp8_e5m2"])
def test_the_ends_of_the_number_range(lib, name):
    sizes = torch.tensor([0, 1e-45, 1e-39, 2.0**-126, 1e-36, 1e-4, 2688, 1e4, 1e38, torch.finfo().max])
    x = (sizes[:, None] * torch.linspace(-1, 1, 32))[None]
    got = quantize(lib, x, name, plain_scales=True)
    for found, want in zip(got.values(), formats.quantize(x, name), strict=True):
        assert_codes(found, want)
    assert not as_bytes(got["scales"])[0, 0].any()


@params("name", ["nvfp4"], ["mxfp4", "mxfp8", "mxfp8_e5m2"])
def test_an_overflow_stays_visible_and_in_its_block(lib, name):
    x = torch.randn(1, 3, 64)
    x[0, :, 5] = torch.tensor([math.inf, -math.inf, math.nan])
    back = dequantize(lib, x.shape, **quantize(lib, x, name))
    assert (back.isnan() == (torch.arange(64) < FORMATS[name].block)).all()


@params("shared", [(1, 1, 1), (2, 130, 1)], [(2, 1, 1), (1, 130, 1)])
def test_nvfp4_finds_its_global_scale(lib, shared):
    x = values(2, 130, 96)
    amax = x.abs().amax([axis for axis in range(3) if shared[axis] == 1], keepdim=True)
    assert_equal(lib.call("amax", x=x, amax=Output(shared, F32))["amax"].cpu(), amax)
    got, g = quantize(lib, x, "nvfp4", global_scale=Output(shared, F32)), nvfp4_encode_scale(amax)
    data, scales = formats.quantize(x, "nvfp4", g)
    assert_equal(got["global_scale"], 1 / g)
    assert_codes(got["data"], data)
    assert_codes(got["scales"], formats.blocked(scales))
    assert_equal(dequantize(lib, x.shape, **got), formats.dequantize(data, scales).float() * (1 / g))


@params(
    "dtype, shape",
    [(BF16, (2, 3, 528)), (F16, (1, 5, 2064))],
    [(dtype, (2, 130, k)) for dtype in (BF16, F16) for k in (496, 512, 768, 2048, 7168, 16384, 16400)],
)
def test_nvfp4_with_a_scale_for_each_long_row(lib, dtype, shape):
    """On a GPU these have a kernel of their own, which rows with a gap between their values do not take."""
    x = values(*shape[:2], shape[2] + 8, dtype=dtype)[..., 8:]
    x[0, 0, -1], x[0, 1, 17] = math.inf, math.nan
    apart = x.repeat_interleave(2, -1)[..., ::2]
    got, want = (quantize(lib, t, "nvfp4", global_scale=Output((*shape[:2], 1), F32)) for t in (x, apart))
    for name in got:
        assert_codes(got[name], want[name])
    x, got_data = x[:, 2:], got["data"][:, 2:]
    assert_codes(
        got_data, formats.quantize(x, "nvfp4", nvfp4_encode_scale(x.abs().amax(-1, keepdim=True)))[0]
    )


@params("name", ["mxfp8"], ["nvfp4"])
def test_a_given_encode_scale(lib, name):
    x, g = values(2, 40, 64), torch.tensor([0.37, 5.0, 11.3])[::2].view(2, 1, 1)
    data, scales = formats.quantize(x, name, g)
    for more in ({}, {"global_scale": Output((2, 1, 1), F32)}):
        got = quantize(lib, x, name, encode_scale=g, **more)
        assert_codes(got["data"], data)
        assert_codes(got["scales"], formats.blocked(scales))
    assert_equal(got["global_scale"], 1 / g)


@params("shape", [(1, 136, 96)], [(2, 256, 192), (1, 33, 37)])
def test_fp8_that_keeps_the_major_of_its_input(lib, shape):
    x = values(*shape, transposed=True)
    data, scales = formats.quantize(x, "mxfp8")
    got = quantize(lib, x, "mxfp8", transposed=True)
    assert got["data"].stride(1) == 1
    assert_codes(got["data"], data)
    assert_equal(dequantize(lib, shape, **got), formats.dequantize(data, scales))


@small
def test_mxfp4_in_blocks_of_16(lib):
    x = values(1, 20, 80)
    data, scales = formats.quantize(x, "mxfp4", block=16)
    got = quantize(lib, x, "mxfp4", block_length=16)
    assert_codes(got["data"], data)
    assert_codes(got["scales"], formats.blocked(scales))
    assert_equal(dequantize(lib, x.shape, **got, block_length=16), formats.dequantize(data, scales, 16))
    with pytest.raises(ValueError, match="must have blocks of 32, got 16"):
        quantize(lib, x, "mxfp8", block_length=16)


@small
def test_any_strides(lib):
    x = values(2, 20, 200)[:, ::2, 1:-7:3]
    data, scales = formats.quantize(x, "mxfp8")
    got = quantize(lib, x, "mxfp8")
    assert_codes(got["data"], data)
    got["data"] = as_bytes(data).repeat_interleave(2, -1)[..., ::2].view(E4M3)
    assert_equal(dequantize(lib, x.shape, **got), formats.dequantize(data, scales))


def exact_values(*shape):
    """Sums of 16 of these are exact in float32, and need rounding to bfloat16."""
    return (torch.randint(-255, 256, shape) / 64).to(BF16)


@params("signs, transposed", [(SIGNS, True)], [(0, False), (0, True), (SIGNS, False)])
def test_the_hadamard_transform(lib, signs, transposed):
    x = exact_values(1, 80, 136).mT if transposed else exact_values(1, 136, 80)
    want = formats.hadamard(x, signs)
    for dtype in (F32, BF16):
        out = Output(x.shape, dtype, transposed=dtype == F32)
        assert_equal(lib.call("hadamard_transform", x=x, signs=signs, out=out)["out"].cpu(), want)
    transform = {"hadamard": True, "hadamard_signs": signs}
    amax = lib.call("amax", x=x, **transform, amax=Output((1, 1, 1), F32))["amax"]
    assert amax.item() == want.to(BF16).abs().max()

    data, scales = formats.quantize(want.to(BF16), "nvfp4")
    got = quantize(lib, x, "nvfp4", **transform)
    assert_codes(got["data"], data)
    assert_codes(got["scales"], formats.blocked(scales))
    back = formats.hadamard(formats.dequantize(data, scales), signs, inverse=True)
    assert_equal(dequantize(lib, x.shape, **got, **transform), back)


@sanitize
@params(
    "name, counts, ragged, hadamard",
    [("nvfp4", [70, 0, 1, 64], True, True), ("mxfp8", [0, 129, 7], False, False)],
    [
        ("nvfp4", [256, 384], False, False),
        ("mxfp4", [5, 0, 0, 300, 0], True, False),
        ("mxfp8", [200, 56], True, True),
        ("nvfp4", [i % 5 * 9 for i in range(300)], False, True),
    ],
)
def test_each_expert_is_padded_and_blocked_on_its_own(lib, name, counts, ragged, hadamard):
    form, ends, rows = FORMATS[name], torch.tensor(counts).cumsum(0), 136
    x, unit = exact_values(1, sum(counts) + 9, rows).mT, 4 * form.block
    x[..., -9:] = math.nan
    parts = [formats.pad_to(x[..., span], columns=unit) for span in formats.spans(ends, sum(counts))]
    parts = [formats.hadamard(part).to(BF16) if hadamard else part for part in parts]
    amax = torch.stack([F.pad(part, (0, 1)).abs().max() for part in parts])
    g = nvfp4_encode_scale(amax) if name == "nvfp4" else torch.ones(len(counts))
    padded_ends = torch.tensor([part.shape[-1] for part in parts]).cumsum(0)
    coded = [
        *map(formats.quantize, parts, [name] * len(parts), g),
        formats.quantize(torch.zeros(1, rows, unit), name),
    ]

    fields = {"ends": ends, "hadamard": hadamard}
    assert_equal(
        lib.call("amax", x=x, **fields, amax=Output((1, 1, len(counts)), F32))["amax"].cpu().flatten(), amax
    )
    fields["ragged"] = ragged
    outputs = {"padded_ends": Output(ends.shape, torch.int32)}
    outputs |= {"global_scale": Output((1, 1, len(counts)), F32)} if name == "nvfp4" else {}
    got = quantize(lib, x, name, int(padded_ends[-1]) + unit, **fields, **outputs)
    assert_equal(got.pop("padded_ends"), padded_ends)
    data = [as_bytes(data).flatten() if ragged else as_bytes(data) for data, _ in coded]
    assert_codes(got["data"], torch.cat(data, -1).view(form.data))
    assert_codes(
        got["scales"], torch.cat([as_bytes(formats.blocked(s)) for _, s in coded], -1).view(form.scales)
    )

    back = [formats.dequantize(*pair).float() * (1 / scale) for pair, scale in zip(coded, g, strict=False)]
    back = [
        (formats.hadamard(part) if hadamard else part)[..., :n] for part, n in zip(back, counts, strict=True)
    ]
    want = F.pad(torch.cat(back, -1), (0, 9)).float()
    # The inverse transform sums 16 products of float32's full width.
    torch.testing.assert_close(dequantize(lib, x.shape, **got, **fields), want, rtol=0, atol=2e-6 * hadamard)


def coded_outputs(name, shape, length, shared, *, plain=False, transposed=False):
    form, (batch, rows, _) = FORMATS[name], shape
    columns = -(-length // form.block)
    scales = (rows, columns) if plain else (round_up(rows, 128), round_up(columns, 4))
    fields = {"data": Output((batch, rows, length // form.packing), form.data, transposed=transposed)}
    fields |= {"scales": Output((batch, *scales), form.scales), "plain_scales": plain}
    return fields | ({"global_scale": Output(shared, F32)} if name == "nvfp4" else {})


@sanitize
@params(
    "name, dtype, shape, counts, more",
    [
        ("nvfp4", BF16, (1, 210, 136), [70, 0, 1, 64], {}),
        ("mxfp8", F32, (1, 140, 72), [0, 129, 7], {"transposed": True}),
        ("nvfp4", F16, (2, 40, 48), None, {}),
    ],
    [
        *((name, BF16, (1, 900, 384), [5, 0, 300, 256, 130], {}) for name in FORMATS),
        *((name, BF16, (2, 131, 202), [3, 77], {"plain": True}) for name in FORMATS),
        *((name, F32, (3, 257, 130), None, {}) for name in FORMATS),
        ("nvfp4", BF16, (1, 700, 64), [100, 300, 200], {"length": 256}),
        ("mxfp8", BF16, (1, 700, 64), [100, 300, 200], {"length": 0}),
        ("mxfp8", BF16, (1, 200, 64), [], {}),
        ("nvfp4", BF16, (1, 200, 64), [150], {"swapped_length": 320}),
        ("nvfp4", BF16, (1, 200, 96), [150], {"by_token": True}),
        *(("nvfp4", BF16, shape, [0], {}) for shape in [(0, 4, 32), (1, 0, 32), (1, 4, 0), (1, 1, 16)]),
    ],
)
def test_quantising_twice_gives_the_bits_of_two_calls(lib, name, dtype, shape, counts, more):
    (batch, tokens, width), plain = shape, more.get("plain", False)
    rows = values(*shape, dtype=dtype, transposed=more.get("by_token", False))
    rows[..., -1:, :1], rows[..., 2:3, -1:] = math.nan, math.inf
    source = {"x": rows.mT, "hadamard": "fp4" in name, "hadamard_signs": SIGNS * ("fp4" in name)}
    if counts is not None:
        source["ends"] = torch.tensor(counts, dtype=torch.int64).cumsum(0)
        source["padded_ends"] = Output((len(counts),), torch.int32)
    shared = {"encode_scale": 0.37 + torch.rand(batch, 1, 1)} if dtype == F32 else {}
    length = more.get("length", round_up(tokens + 127 * len(counts or []), 16 if counts is None else 128))
    first = coded_outputs(
        name,
        rows.mT.shape,
        length,
        (batch, 1, len(counts or [0])),
        plain=plain,
        transposed=more.get("transposed", False),
    )
    second = coded_outputs(
        name, shape, more.get("swapped_length", width), (batch, tokens if counts else 1, 1), plain=plain
    )

    def swapped(fields):
        return {f"swapped_{key}": value for key, value in fields.items()}

    got = lib.call("quantize_twice", **source, **shared, **first, **swapped(second))
    want = lib.call("quantize", **source, **shared, **first) | swapped(
        lib.call("quantize", x=rows, **shared, **second)
    )
    assert got.keys() == want.keys()
    for key in got:
        assert_codes(got[key].cpu().contiguous(), want[key].cpu().contiguous())


@small
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"swapped_data": Output((1, 64, 32), E4M3)}, "swapped: data must have shape .* with R = 32"),
        (
            {"swapped_data": Output((1, 32, 64), torch.float8_e5m2)},
            "swapped must have the types and the block",
        ),
        ({"encode_scale": torch.ones(1, 64, 1)}, "encode_scale must have one entry for each matrix at most"),
        (
            {"encode_scale": torch.ones(1, 1, 1), "swapped_global_scale": Output((1, 32, 1), F32)},
            "swapped's global_scale must have the shape of encode_scale",
        ),
    ],
)
def test_quantising_twice_names_a_bad_argument(lib, changes, message):
    fields = coded_outputs("mxfp8", (1, 64, 32), 32, None)
    fields |= {
        f"swapped_{key}": value for key, value in coded_outputs("mxfp8", (1, 32, 64), 64, None).items()
    }
    with pytest.raises(ValueError, match=message):
        lib.call("quantize_twice", x=values(1, 64, 32), **fields | changes)


@params("ends", [[-5, 90, 30, 2**40]], [[2**62] * 3, [100, -(2**62)], [1, 2, 3, 4, 5], []])
def test_bad_ends_are_clamped_and_what_does_not_fit_is_dropped(lib, ends):
    x, ends = values(1, 16, 200), torch.tensor(ends, dtype=torch.int64)
    clean = torch.tensor([span.stop for span in formats.spans(ends, 200)], dtype=torch.int32)
    outputs = {"padded_ends": Output(ends.shape, torch.int32), "ragged": True}
    got, want = (quantize(lib, x, "nvfp4", 192, ends=e, **outputs) for e in (ends, clean))
    for name in got:
        assert_codes(got[name], want[name])
    assert (got.pop("padded_ends") <= 192).all()
    assert dequantize(lib, x.shape, **got, ends=ends, ragged=True).isfinite().all()


@params("shape", [(2, 130, 5)], [(1, 128, 4), (3, 1, 1), (1, 0, 7), (1, 700, 33)])
def test_the_blocked_layout(lib, shape):
    scales = torch.randint(256, shape, dtype=torch.uint8).mT.contiguous().mT
    padded = (shape[0], round_up(shape[1], 128), round_up(shape[2], 4))
    blocked = lib.call("block_scales", plain=scales, blocked=Output(padded, torch.uint8))["blocked"].cpu()
    assert_codes(blocked, formats.blocked(scales))
    assert torch.equal(formats.unblocked(blocked.flatten(1), *shape[1:]), scales)
    back = lib.call("block_scales", blocked=blocked, inverse=True, plain=Output(shape, torch.uint8))["plain"]
    assert torch.equal(back.cpu(), scales)


@params(
    "dtype, shape",
    [(BF16, (9, 4, 128)), (F32, (1, 3, 200))],
    [(F16, (300, 1, 8)), (BF16, (2, 3, 1096)), (BF16, (0, 2, 8))],
)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_a_scale_for_each_row(lib, dtype, shape, power_of_two):
    x = values(*shape, dtype=dtype).transpose(0, 1)
    x[:1, :1, 3] = math.inf
    outputs = {"data": Output(x.shape, E4M3), "scales": Output(x.shape[:2], F32)}
    got = lib.call("quantize_rows", x=x, power_of_two=power_of_two, **outputs)
    scales = (x.float().abs().amax(-1) * torch.tensor(1 / 448)).clamp(min=2.0**-126)
    scales = (2 ** scales.double().log2().ceil()).float() if power_of_two else scales
    finite = scales.isfinite()
    assert_equal(got["scales"].cpu(), scales.where(finite, math.nan))
    codes = formats.nearest_codes(x.float() * (1 / scales[..., None]), E4M3)
    assert torch.equal(as_bytes(got["data"].cpu())[finite].long(), codes[finite])


@pytest.mark.parametrize("name", FORMATS)
def test_pytorch_round_trip(device, name):
    x = torch.randn(2, 3, 40, 70, device=device, requires_grad=True)
    ends = torch.tensor([33, 33, 70], device=device)
    # Half a step of the data's grid, at its coarsest, spread evenly: 0.1 for E2M1 on normal values.
    bound = {"nvfp4": 0.11, "mxfp4": 0.14, "mxfp8": 0.03, "mxfp8_e5m2": 0.06}[name]
    for options in (
        {},
        {"blocked": False},
        {"per_row": True},
        {"ends": ends},
        {"hadamard": True, "hadamard_signs": SIGNS},
    ):
        for given in (x, x.mT.contiguous().mT):
            back = foveal.dequantize(foveal.quantize(given, name, **options), F32)
            assert bound / 2 < (back - x).norm() / x.norm() < bound


def test_pytorch_gives_the_documented_tensors(device):
    x = values(3, 130, 96).to(device)
    q = foveal.quantize(x, "nvfp4")
    assert torch.equal(foveal.amax(x), x.abs().amax((1, 2), keepdim=True).float())
    data, scales = formats.quantize(x.cpu(), "nvfp4", nvfp4_encode_scale(foveal.amax(x).cpu()))
    assert (q.data.shape, q.scales.shape, q.global_scale.shape) == ((3, 130, 48), (3, 256, 8), (3, 1, 1))
    assert_codes(q.data.cpu(), data)
    assert_codes(foveal.unblock_scales(q.scales, 130, 6).cpu(), scales)
    assert_codes(foveal.block_scales(scales.to(device)), q.scales)

    given = foveal.quantize(x, "mxfp8", blocked=False, encode_scale=torch.tensor(4.0, device=device))
    assert_codes(given.scales.cpu(), formats.quantize(x.cpu(), "mxfp8", 4.0)[1])
    assert (given.global_scale == 0.25).all()
    rows, row_scales = foveal.quantize_rows(x)
    assert (rows.float() * row_scales[..., None] - x).norm() < 0.03 * x.float().norm()
    torch.testing.assert_close(foveal.hadamard(foveal.hadamard(x.float())), x.float())


def test_quantising_compiles_and_runs_in_deterministic_mode(device, deterministic_mode):
    def round_trip(x, ends):
        return foveal.dequantize(foveal.quantize(x.mT, "nvfp4", ends=ends, hadamard=True)).mT

    deterministic_mode(True)
    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (50, 70):
        inputs = values(tokens, 24).to(device), torch.tensor([20, 45], device=device)
        assert torch.equal(compiled(*inputs), round_trip(*inputs))


def _coded(**changes):
    return foveal.quantize(torch.ones(4, 64), "mxfp8")._replace(**changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: foveal.quantize(x, "fp4"), "format must be one of 'nvfp4'"),
        (lambda x: foveal.quantize(x[0], "nvfp4"), r"x must have shape \[..., R, K\], got \[64\]"),
        (
            lambda x: foveal.quantize(x.double(), "nvfp4"),
            "x must be float32, float16 or bfloat16, got torch.float64",
        ),
        (lambda x: foveal.quantize(x, "nvfp4", ends=x[0]), "ends must be int32 or int64"),
        (
            lambda x: foveal.quantize(x, "nvfp4", encode_scale=x[:3, :1]),
            "axis 1 of global_scale must have extent 1 or 4",
        ),
        (lambda x: foveal.quantize(x, "nvfp4", hadamard_signs=1), "hadamard_signs needs hadamard"),
        (lambda x: foveal.hadamard(x, signs=1 << 16), "signs must have 16 bits"),
        (lambda x: foveal.hadamard(x[:, :40]), "K of x must be a multiple of 16"),
        (lambda x: foveal.quantize_rows(x[:, :12]), "D of x must be a multiple of 8"),
        (
            lambda x: foveal.dequantize(_coded(blocked=False)),
            r"scales must have shape \[B, R, C\] with R = 4",
        ),
        (
            lambda x: foveal.dequantize(_coded(scales=x.to(E8M0))),
            "scales must have 128 rows and 4 columns, got 4 and 64",
        ),
        (
            lambda x: foveal.dequantize(_coded(scales=x.to(E4M3))),
            "scales must be float8_e8m0fnu, got float8_e4m3fn",
        ),
        (lambda x: foveal.dequantize(_coded(length=65)), "data must have from 65 to"),
        (lambda x: foveal.unblock_scales(_coded().scales, 129, 2), "do not hold 129 rows of 2 columns"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(4, 64))
