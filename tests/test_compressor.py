"""The compressor and the layout of its entries."""

from itertools import accumulate

import pytest
import torch

import cases
import foveal
import layer_reference
from calls import Output
from cases import integers
from compare import assert_same_bits
from marks import card, params, sanitize, small

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
GRADIENTS = ("d_values", "d_gates", "d_bias")


def draw(device, lengths, ratio, d, overlap, dtype=BF16, *, lead=0, tail=0):
    """Documents between `lead` and `tail` rows of padding."""
    tokens, width = lead + sum(lengths) + tail, d * (1 + overlap)
    fields = {
        "values": torch.randn(tokens, width).to(dtype),
        "gates": (2 * torch.randn(tokens, width)).to(dtype),
        "bias": torch.randn(ratio, width),
        "cu_seqlens": torch.tensor([*accumulate(lengths, initial=lead)]),
        "cu_entries": torch.tensor([*accumulate((n // ratio for n in lengths), initial=0)]).int(),
        "d_entries": torch.randn(tokens // ratio, d).to(dtype),
    }
    return {name: tensor.to(device) for name, tensor in fields.items()} | {"overlap": overlap}


def run(lib, case):
    inputs = {name: value for name, value in case.items() if name != "d_entries"}
    like = Output(case["values"].shape, case["values"].dtype)
    forward = lib.call("compressor_forward", **inputs, entries=Output(case["d_entries"].shape, like.dtype))
    d_bias = Output(case["bias"].shape, F32)
    return forward | lib.call("compressor_backward", **case, d_values=like, d_gates=like, d_bias=d_bias)


def truth_of(case):
    leaves = [case[name].detach().double().requires_grad_() for name in ("values", "gates", "bias")]
    entries = layer_reference.compress(*leaves, case["overlap"], case["cu_seqlens"].tolist())
    entries = torch.nn.functional.pad(entries, (0, 0, 0, len(case["d_entries"]) - len(entries)))
    gradients = torch.autograd.grad(entries, leaves, case["d_entries"].double())
    return {"entries": entries.detach(), **dict(zip(GRADIENTS, gradients, strict=True))}


def assert_rounded_once(got, truth):
    """Half a unit in the last place, and float32's error on sums of terms as large as the largest."""
    for name, value in got.items():
        largest = truth[name].abs().max().item() if value.numel() else 0
        bounds = {"rtol": torch.finfo(value.dtype).eps / 2, "atol": 4e-6 * largest}
        torch.testing.assert_close(value.double(), truth[name], **bounds, msg=lambda m, n=name: f"{n}: {m}")
        assert not value[truth[name] == 0].any(), f"{name} is not zero where nothing adds to it"


@sanitize
@params(
    "ratio, d, overlap, dtype",
    [
        (4, 32, True, BF16),
        (128, 16, False, BF16),
        (5, 48, True, F16),
        (2, 16, False, F32),
        (3, 16, True, BF16),
        (1, 32, True, F32),
        (1, 32, False, BF16),
        (1, 16, False, F16),
        (33, 16, False, BF16),
    ],
    [
        *[(4, d, True, BF16) for d in (128, 512)],
        *[(128, 512, overlap, BF16) for overlap in (False, True)],
        (20, 1040, False, F16),
        (65, 64, False, BF16),
        (257, 32, False, F16),
        (513, 32, False, BF16),
        (1024, 16, True, BF16),
        (129, 144, False, BF16),
        (1024, 48, True, F32),
    ],
)
def test_packed_documents_match_float64(lib, ratio, d, overlap, dtype):
    lengths = [3 * ratio + 1, 0, ratio - 1, ratio, 2 * ratio, 1, (2 + 90 // ratio) * ratio - 1]
    case = draw(lib.home, lengths, ratio, d, overlap, dtype, lead=2, tail=ratio + 3)
    assert_rounded_once(run(lib, case), truth_of(case))


@params("ratio, overlap, seqlen", [(4, True, 11), (4, True, 3), (16, False, 35)], [(4, True, 4001)])
def test_a_batch_is_documents_of_one_length(lib, ratio, overlap, seqlen):
    case = draw(lib.home, [seqlen] * 3, ratio, 32, overlap)
    case["d_entries"] = case["d_entries"][: 3 * (seqlen // ratio)]
    batch = case | {"cu_seqlens": None, "cu_entries": None, "seqlen": seqlen}
    assert_rounded_once(run(lib, batch), truth_of(case))


@params(
    "ratio, overlap, entries",
    [(4, True, 70), (16, False, 36), (1, True, 300)],
    [(4, True, 3000), (128, False, 300), (2, False, 900)],
)
def test_chunks_of_entries_cross_documents(lib, ratio, overlap, entries):
    lengths = torch.randint(ratio, 7 * ratio, (entries // 3,)).tolist()
    # Two 16-bit values are often equal, and their gates' gradient is then zero only before rounding.
    case = draw(lib.home, lengths, ratio, 256, overlap, BF16 if ratio > 2 else F32)
    assert_rounded_once(run(lib, case), truth_of(case))


@small
@pytest.mark.parametrize("tokens", [0, 5])
def test_no_documents_give_zeros(lib, tokens):
    got = run(lib, draw(lib.home, [], 4, 16, True, tail=tokens))
    assert not any(value.any() for value in got.values())


@params("ratio", [4, 24], [])
def test_junk_that_reaches_no_entry_has_no_effect(lib, ratio):
    case = draw(lib.home, [2 * ratio + 3, 2, ratio], ratio, 16, True, lead=1, tail=2 * ratio)
    clean = run(lib, case)
    unused = truth_of(case)["d_values"] == 0
    case["values"][unused] = case["gates"][unused] = case["d_entries"][3:] = torch.nan
    assert_same_bits(run(lib, case), clean)


@params("ratio", [4, 24], [])
def test_gates_may_be_far_from_zero_or_masked(lib, ratio):
    case = draw(lib.home, [4 * ratio], ratio, 16, False)
    case["bias"].zero_()
    case["gates"][:ratio] += 3e4
    case["gates"][ratio : 2 * ratio] -= 3e4
    case["gates"][2 * ratio : 3 * ratio - 2] = -torch.inf
    truth = {name: value.where(value.abs() > 1e-40, 0) for name, value in truth_of(case).items()}
    got = run(lib, case)
    assert_rounded_once({name: got[name] for name in ("entries", "d_values")}, truth)
    torch.testing.assert_close(got["d_gates"].double(), truth["d_gates"], rtol=4e-3, atol=1e-5)


@small
@pytest.mark.parametrize("layout", cases.LAYOUTS[1:])
def test_any_strides_give_the_same_bits(lib, layout):
    case = draw(lib.home, [9, 14], 4, 16, True, F32 if layout == "stepped" else BF16)
    relaid = {n: cases.relaid(t, layout) if isinstance(t, torch.Tensor) else t for n, t in case.items()}
    assert_same_bits(run(lib, relaid), run(lib, case))


@small
def test_a_table_of_entries_may_cut_or_pad_a_document(lib):
    case = draw(lib.home, [13, 12], 4, 16, True)
    got = run(lib, case | {"cu_entries": integers([0, 2, 7], lib.home)})
    case["cu_seqlens"] = integers([0, 8, 11, 13, 25], lib.home)
    assert_rounded_once(got, truth_of(case))


@small
@sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_wild_tables_stay_inside_the_buffers(lib, dtype):
    """The guards round each buffer do the checking. They and fresh outputs hold NaN, which would show."""
    for ratio in (2, 3, 4, 4, 12):
        case = draw(lib.home, [10] * 6, ratio, 16, True)
        case["cu_seqlens"] = cases.random_bounds(7, 60, dtype).to(lib.home)
        case["cu_entries"] = cases.random_bounds(7, 60 // ratio, dtype).to(lib.home)
        got = run(lib, case)
        assert all(value.isfinite().all() for value in got.values())
        table = lay_out(lib, case["cu_seqlens"], ratio, 20)["cu_entries"]
        assert (table.diff(prepend=table.new_zeros(1)) >= 0).all()


def lay_out(lib, cu_seqlens, ratio, rows):
    outputs = {"cu_entries": Output(cu_seqlens.shape, torch.int32), "positions": Output((rows,), torch.int32)}
    return lib.call("entry_layout", cu_seqlens=cu_seqlens, ratio=ratio, **outputs)


@params("documents", [0, 3, 700], [20_000])
def test_entries_lie_back_to_back(lib, documents):
    lengths = torch.randint(14, (documents,)).tolist()
    positions = [4 * j for length in lengths for j in range(length // 4)]
    got = lay_out(lib, integers([*accumulate(lengths, initial=3)], lib.home), 4, len(positions) + 2)
    assert got["cu_entries"].tolist() == [*accumulate((length // 4 for length in lengths), initial=0)]
    assert got["positions"].tolist() == [*positions, 0, 0]


def train(case, function=foveal.compress):
    leaves = [case[name].detach().requires_grad_() for name in ("values", "gates", "bias")]
    entries = function(*leaves, overlap=case["overlap"], cu_seqlens=case["cu_seqlens"])
    gradients = torch.autograd.grad(entries, leaves, case["d_entries"])
    return {"entries": entries.detach(), **dict(zip(GRADIENTS, gradients, strict=True))}


def test_python_trains_packed_documents_and_batches(device):
    case = draw(device, [22, 22], 4, 32, True)
    case["bias"] = case["bias"].bfloat16()
    packed = train(case)
    assert_rounded_once(packed, truth_of(case))
    batch = {name: case[name].view(2, 22, 64) for name in ("values", "gates")}
    batch |= {"cu_seqlens": None, "d_entries": case["d_entries"][:10].view(2, 5, 32)}
    got = {name: value.flatten(0, -2) for name, value in train(case | batch).items()}
    assert_same_bits(got, packed | {"entries": packed["entries"][:10]})
    layout = foveal.entry_layout(44, case["cu_seqlens"], 4)
    assert layout.cu_seqlens.tolist() == [0, 5, 10]
    assert layout.positions.tolist() == [0, 4, 8, 12, 16] * 2 + [0]


def test_every_thread_count_gives_the_same_bits():
    case, threads = draw("cpu", [900, 1301], 4, 128, True), torch.get_num_threads()
    try:
        results = [torch.set_num_threads(count) or train(case) for count in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)


@card
@pytest.mark.parametrize(("ratio", "overlap"), [(4, True), (128, False)])
def test_gradients_repeat_beside_a_busy_stream(device, ratio, overlap):
    case, noise = draw(device, [9000, 7001], ratio, 512, overlap), torch.randn(2048, 2048, device=device)
    first, side = train(case), torch.cuda.Stream()
    for _ in range(100):
        with torch.cuda.stream(side):
            noise @ noise
        assert_same_bits(train(case), first)


@card
def test_short_windows_round_as_pytorch_does(device):
    case = draw(device, [4096], 4, 128, False)

    def in_float32(values, gates, bias, **_):
        shares = (gates.float().view(-1, 4, 128) + bias).softmax(1)
        return (values.float().view(-1, 4, 128) * shares).sum(1).bfloat16()

    assert_same_bits(train(case), train(case, in_float32), ["d_values", "d_gates"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": torch.zeros(8)}, r"values must have shape \[T, W\], or \[B, S, W\]"),
        ({"gates": torch.zeros(8, 16)}, r"gates must have values' shape \[8, 32\], got \[8, 16\]"),
        ({"gates": torch.zeros(8, 32).half()}, "gates must be float32, got float16"),
        ({"bias": torch.zeros(0, 32)}, "a ratio of 1 or more"),
        ({"bias": torch.zeros(1025, 32)}, "ratio of bias must be from 1 to 1024, got 1025"),
        ({"bias": torch.zeros(4, 16)}, "bias must have shape .* with W = 32"),
        ({"values": torch.zeros(8, 48), "gates": torch.zeros(8, 48)}, "W of values must be a multiple of 32"),
        ({"cu_seqlens": torch.zeros(2)}, "cu_seqlens must be int32 or int64, got float32"),
        ({"cu_seqlens": torch.zeros(0).int()}, r"B\+1 of cu_seqlens must be from 1"),
        ({"cu_seqlens": torch.zeros(1, 2).int()}, r"cu_seqlens must have shape \[B\+1\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"values": torch.zeros(8, 32), "gates": torch.zeros(8, 32), "bias": torch.zeros(4, 32)}
    with pytest.raises(ValueError, match=message):
        foveal.compress(**(good | change), overlap=True)


def test_a_second_derivative_is_an_error():
    values, bias = torch.randn(8, 16, requires_grad=True), torch.zeros(4, 16)
    (gradient,) = torch.autograd.grad(foveal.compress(values, values, bias).sum(), values, create_graph=True)
    with pytest.raises(RuntimeError, match=r"foveal\.compress has no second derivative"):
        gradient.sum().backward()


def test_function_transforms_are_refused_by_name():
    values, bias = torch.zeros(8, 16), torch.zeros(4, 16)
    with pytest.raises(NotImplementedError, match=r"foveal\.compress does not support torch\.func"):
        torch.func.grad(lambda gates: foveal.compress(values, gates, bias).sum())(values)
