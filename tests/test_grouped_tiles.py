"""The grouped products where the GPU kernels' tiles, bands and rings begin and end."""

import pytest
import torch

import foveal
from formats import as_bytes
from grouped import Tokens, Wgrad
from marks import card, params, sanitize, small

BF16, F32 = torch.bfloat16, torch.float32
KINDS = ["bfloat16", "nvfp4", "mxfp8"]


def check_wgrad_of_activations(lib, counts, m, n):
    """Both operands have their features contiguous, as in training."""
    case = Wgrad.of("bfloat16", counts, m, n, spare=70, exact=True)
    case = Wgrad(case.a.transposed_in_memory(), case.b.transposed_in_memory(), case.ends)
    assert torch.equal(case.run(lib, BF16), case.reference().to(BF16))


@params(
    "name, counts, dtype",
    [("nvfp4", [65, 129, 193], BF16), ("bfloat16", [129, 257], BF16), ("mxfp8", [192, 1], F32)],
    [
        (name, [*(64 * i + extra for i in range(6) for extra in (0, 1)), 2049, 4200], dtype)
        for name in KINDS
        for dtype in (BF16, F32)
    ],
)
def test_forward_in_tiles_of_every_width(lib, name, counts, dtype):
    case = Tokens.of(name, counts, 136, 64, spare=5, exact=True)
    options = {"row_scale": 2.0 ** torch.randint(-2, 3, case.shape[:1])}
    want = case.forward_reference(**options)["out"]
    assert torch.equal(case.forward(lib, dtype, **options)["out"], want.to(dtype))


@params(
    "counts, n, k",
    [
        ([65, 0, 257, 1, 113, 790, 600], 136, 72),
        ([200, 144, 80, 80], 8, 600),
        ([3] * 33 + [0, 70], 8, 8),
        ([769], 1800, 8),
    ],
    [
        ([8 * i + extra for i in range(33) for extra in (0, 1)], 520, 1096),
        ([256 * i + extra for i in range(1, 10) for extra in (0, 1)], 264, 136),
        *(([i * 37 % 300 for i in range(experts)], 264, 72) for experts in (256, 257)),
        *(([count], 1160, 200) for count in (1, 130, 300, 1000)),
    ],
)
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "dgrad"])
def test_bfloat16_with_no_epilogue_in_tiles_of_every_width_and_pairing(lib, counts, n, k, transposed):
    case = Tokens.of("bfloat16", counts, n, k, spare=5, exact=True)
    if transposed:
        case = Tokens(case.a, case.b.transposed_in_memory(), case.ends)
    assert torch.equal(case.forward(lib, BF16)["out"], case.forward_reference()["out"].to(BF16))


@params("tokens", [232, 240, 248, 256], [])
def test_a_last_tile_leaves_through_the_memory_of_its_only_stage(lib, tokens):
    """The warpgroup that ends first must not write over what the other still reads."""
    case = Tokens.of("bfloat16", [tokens], 256, 64, exact=True)
    assert torch.equal(case.forward(lib, BF16)["out"], case.forward_reference()["out"].to(BF16))
    check_wgrad_of_activations(lib, [64], 256, tokens)


@sanitize
@small
def test_a_layers_three_products_in_bfloat16(lib):
    counts = [300, 0, 17]
    tokens = Tokens.of("bfloat16", counts, 72, 136, spare=3, exact=True)
    for weights in (tokens.b, tokens.b.transposed_in_memory()):
        case = Tokens(tokens.a, weights, tokens.ends)
        assert torch.equal(case.forward(lib, BF16)["out"], case.forward_reference()["out"].to(BF16))
    check_wgrad_of_activations(lib, counts, 72, 136)


@params(
    "counts, m, n",
    [([1, 63, 65, 0, 130, *[2] * 9], 72, 136)],
    [([7, 64, 0, 300, *[2] * 200], 264, n) for n in (64, 136, 2312)],
)
def test_wgrad_of_activations_stops_at_each_experts_last_token(lib, counts, m, n):
    """Most tiles are one stage deep."""
    check_wgrad_of_activations(lib, counts, m, n)


@params(
    "counts, m, n",
    [([3, 3], 24, 8264), ([1025, 2], 8, 2120)],
    [([1024, 1025, 0, 40], 520, 8456), ([256] * 5, 1160, 1160)],
)
def test_wgrad_in_bands_of_either_height(lib, counts, m, n):
    check_wgrad_of_activations(lib, counts, m, n)


@params(
    "counts, m, n",
    [([256, 100, 64, 0, 130], 8, 1544)],
    [([34 * i for i in range(20)], 520, 4104), ([1100, 1024, *[256] * 10], 2312, 1032)],
)
def test_wgrad_of_few_tokens_in_many_tiles(lib, counts, m, n):
    check_wgrad_of_activations(lib, counts, m, n)


@params("counts", [[2310, 0, *[1] * 33, 257]], [[70000, 3, 0, 4400, *[300] * 40]])
def test_every_token_is_in_one_tile(lib, counts):
    """Experts of several bands, and more experts and tiles than those who list them."""
    case = Tokens.of("mxfp8", counts, 8, 32, spare=3, exact=True)
    assert torch.equal(case.forward(lib, BF16)["out"], case.forward_reference()["out"].to(BF16))


@params("name", ["nvfp4", "mxfp8"], ["mxfp4"])
def test_expansion_beside_the_product_on_one_cluster(lib, name):
    """The spare tokens make the host take the products for long ones."""
    tokens = Tokens.of(name, [37, 0, *[3] * 8], 8, 1120, spare=4300, exact=True)
    assert torch.equal(tokens.forward(lib, BF16)["out"], tokens.forward_reference()["out"].to(BF16))
    wgrad = Wgrad.of(name, [1152, 0, 128, 256, 128, 128], 24, 24, spare=17408, exact=True)
    for ragged in (False, True):
        assert torch.equal(wgrad.run(lib, F32, ragged=ragged), wgrad.reference().float())


@card
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("times", [1, 6], ids=["short", "long"])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bfloat16", "float32"])
def test_many_tiles_on_every_multiprocessor(backend, name, times, dtype):
    """The sums are exact, so a stage or a staging that is reused too soon shows.

    The long products are expanded beside the multiplications, and so show rows that are read too soon.
    """
    counts = [3000 * times, 0, 1, 700 * times, 256, 129, 64, 2100 * times, *[40] * 8]
    ends = torch.tensor(counts, device=backend.device).cumsum(0)
    x, dy, weights = (
        torch.randint(-2, 3, shape, device=backend.device).bfloat16()
        for shape in ((sum(counts), 1056), (sum(counts), 2312), (len(counts), 2312, 1056))
    )

    def coded(values, **options):
        if name == "bfloat16":
            return values, values.double()
        one = values.new_ones((), dtype=F32) if name == "nvfp4" else None
        codes = foveal.quantize(values, name, encode_scale=one, **options)
        return codes, foveal.dequantize(codes, F32).double()

    (a, a_values), (b, b_values) = coded(x), coded(weights)
    want = torch.cat([rows @ w.T for rows, w in zip(a_values.split(counts), b_values, strict=True)])
    for _ in range(3):
        assert torch.equal(foveal.grouped_matmul(a, b, ends, dtype=dtype), want.to(dtype))

    (a, a_values), (b, b_values) = coded(dy.T, ends=ends), coded(x.T, ends=ends)
    pairs = zip(a_values.split(counts, 1), b_values.split(counts, 1), strict=True)
    want = torch.stack([left @ right.T for left, right in pairs])
    for _ in range(3):
        assert torch.equal(foveal.grouped_wgrad(a, b, ends, dtype=dtype), want.to(dtype))


@params("name", ["nvfp4", "mxfp8"], ["mxfp4"])
def test_16_bit_results_in_several_windows(lib, name):
    tokens = Tokens.of(name, [140, 0, 200], 8, 352, spare=5, exact=True)
    assert torch.equal(
        tokens.forward(lib, BF16, scratch_limit=1)["out"], tokens.forward_reference()["out"].to(BF16)
    )
    wgrad = Wgrad.of(name, [128, 0, 384], 272, 264, spare=128, exact=True)
    assert torch.equal(wgrad.run(lib, BF16, scratch_limit=1), wgrad.reference().to(BF16))


@params(
    "name, codes, dtype",
    [("mxfp8", [0x7F, 0xFF], BF16), ("mxfp8_e5m2", [0x7C, 0xFC, 0x7F, 0xFD], F32)],
    [("mxfp8", [0x7F, 0xFF], F32), ("mxfp8_e5m2", [0x7C, 0xFC, 0x7F, 0xFD], BF16)],
)
def test_a_code_that_is_not_finite_spoils_its_own_sums_wherever_it_lies(lib, name, codes, dtype):
    case = Tokens.of(name, [70], 200, 128, exact=True)
    for operand, rows in ((case.a, range(0, 70, 7)), (case.b, range(0, 200, 3))):
        for row in rows:
            as_bytes(operand.data)[..., row, 13 * row % 128] = codes[row % len(codes)]
    got, want = case.forward(lib, dtype)["out"], case.forward_reference()["out"].to(dtype)
    assert torch.equal(got.isfinite(), want.isfinite())
    assert torch.equal(got[want.isfinite()], want[want.isfinite()])


@params("name, spare", [("mxfp8", 16), ("bfloat16", 16), ("nvfp4", 64)], [("mxfp8", 256), ("bfloat16", 0)])
def test_empty_experts_get_16_bit_zeros_from_a_buffer_of_junk(lib, name, spare):
    case = Wgrad.of(name, [0, 0], 144, 32, spare=spare)
    if name != "nvfp4":
        case = Wgrad(case.a.transposed_in_memory(), case.b.transposed_in_memory(), case.ends)
    assert not case.run(lib, BF16).view(torch.int16).any()
