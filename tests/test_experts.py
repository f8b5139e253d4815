"""The expert layers in PyTorch: values, gradients, graphs and errors."""

import math

import pytest
import torch
import torch.nn.functional as F

import formats
import foveal
from formats import FORMATS
from marks import card

BF16, F32 = torch.bfloat16, torch.float32
COUNTS, SPARE = [70, 0, 1, 133], 5
SIGNS = 0xD7E8
# A product of two operands, each off by its format's rounding, is off by sqrt(2) times that. The longest
# chain, to gate_up's gradient, has three products.
ROUNDING = {None: 3e-3, "mxfp8": 0.03, "mxfp8_e5m2": 0.055, "nvfp4": 0.1, "mxfp4": 0.12}


def error(got, want):
    return ((got.double().cpu() - want).norm() / want.norm()).item()


def mlp_inputs(device, dtype=BF16, counts=COUNTS, width=72, inner=96):
    experts, tokens = len(counts), sum(counts) + SPARE
    x, prob = torch.randn(tokens, width), torch.rand(tokens)
    x[-SPARE:] = prob[-SPARE:] = math.nan
    gate_up, down = (
        torch.randn(experts, 2 * inner, width) / width**0.5,
        torch.randn(experts, width, inner) / inner**0.5,
    )
    leaves = [t.to(device, dtype).requires_grad_() for t in (x, gate_up, down, prob)]
    return leaves, torch.tensor(counts, device=device).cumsum(0)


def mlp(x, gate_up, down, prob, ends, **options):
    return foveal.expert_mlp(x, gate_up, down, ends, prob=prob, **options)


def mlp_in_float64(x, gate_up, down, prob, ends, limit=None):
    rows = []
    for e, span in enumerate(formats.spans(ends, len(x))):
        gate, up = (x[span] @ gate_up[e].T).chunk(2, -1)
        if limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        rows.append((prob[span, None] * F.silu(gate) * up) @ down[e].T)
    return F.pad(torch.cat(rows), (0, 0, 0, len(x) - ends[-1]))


def with_gradients(function, leaves, *arguments, **options):
    out = function(*leaves, *arguments, **options)
    dy = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    dy[-SPARE:] = math.nan
    return [out.detach(), *torch.autograd.grad(out, leaves, dy.to(out))]


def in_float64(leaves):
    return [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]


def assert_same(got, want):
    for found, expected in zip(got, want, strict=True):
        assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ROUNDING)
def test_the_mlp_is_within_its_formats_rounding(device, name):
    leaves, ends = mlp_inputs(device)
    got, want = (
        with_gradients(mlp, leaves, ends, format=name),
        with_gradients(mlp_in_float64, in_float64(leaves), ends.cpu()),
    )
    for found, truth in zip(got, want, strict=True):
        assert found.dtype == BF16
        assert ROUNDING[name] / 2 < error(found, truth) < 3 * ROUNDING[name]
    assert not any(got[i][-SPARE:].any() for i in (0, 1, 4))
    assert not any(got[i][1].any() for i in (2, 3))


@pytest.mark.parametrize("limit", [None, 0.5])
def test_the_mlp_in_float32_on_the_cpu(limit):
    leaves, ends = mlp_inputs("cpu", F32)
    want = with_gradients(mlp_in_float64, in_float64(leaves), ends, limit)
    for found, truth in zip(with_gradients(mlp, leaves, ends, limit=limit), want, strict=True):
        assert error(found, truth) < 1e-5


def as_quantised(x, name, amax_axes):
    """The values that x [..., K] has after quantising."""
    amax = x.abs().amax(amax_axes, keepdim=True).float()
    g = torch.where(amax > 0, torch.tensor(2688.0) / amax, 1) if name == "nvfp4" else torch.tensor(1.0)
    return formats.dequantize(*formats.quantize(x, name, g)) * (1 / g)


@pytest.mark.parametrize("name", FORMATS)
def test_each_product_of_a_linear_layer_is_that_of_its_quantised_operands(device, name):
    ends, live = torch.tensor(COUNTS).cumsum(0), sum(COUNTS)
    # Sums of 16 of these are exact, so the transform has one right answer.
    x, dy = (torch.randint(-255, 256, (live + SPARE, width)) / 64 for width in (72, 40))
    weights = torch.randn(len(COUNTS), 40, 72)
    leaves = [t.to(device).requires_grad_() for t in (x.clone(), weights.clone())]
    out = foveal.grouped_linear(*leaves, ends.to(device), format=name)
    dx, d_weights = torch.autograd.grad(out, leaves, dy.to(device))

    def by_feature(rows):
        padded = formats.pad_to(rows.T, columns=32)
        return as_quantised(
            formats.hadamard(padded, SIGNS).to(BF16) if "fp4" in name else padded, name, (0, 1)
        )

    for e, span in enumerate(formats.spans(ends, live)):
        if span.stop > span.start:
            for got, rows, matrix in ((out, x, weights[e]), (dx, dy, weights[e].T)):
                assert (
                    error(got[span], as_quantised(rows[span], name, 1) @ as_quantised(matrix, name, (0, 1)).T)
                    < 1e-5
                )
            assert error(d_weights[e], by_feature(dy[span]) @ by_feature(x[span]).T) < 1e-5


@pytest.mark.parametrize("name", [None, "nvfp4"])
def test_a_token_does_not_depend_on_the_others(device, name):
    (x, gate_up, down, prob), ends = mlp_inputs(device)
    with torch.no_grad():
        whole = mlp(x, gate_up, down, prob, ends, format=name)
        part = mlp(x[60:90], gate_up, down, prob[60:90], ends - 60, format=name)
    assert torch.equal(part, whole[60:90])


@pytest.mark.parametrize("name", [None, "nvfp4"])
def test_frozen_inputs_leave_the_other_gradients_alone(device, name):
    leaves, ends = mlp_inputs(device)
    want = with_gradients(mlp, leaves, ends, format=name)
    for i, leaf in enumerate(leaves):
        frozen = [other.detach() for other in leaves]
        got = with_gradients(lambda t, i=i, f=frozen: mlp(*f[:i], t, *f[i + 1 :], ends, format=name), [leaf])
        assert_same(got, [want[0], want[i + 1]])


@pytest.mark.parametrize("name", [None, "mxfp8"])
def test_float32_weights_under_autocast_get_unrounded_gradients(device, name):
    leaves, ends = mlp_inputs(device)
    want = with_gradients(mlp, leaves, ends, format=name)
    wide = [leaf.detach().float().requires_grad_() for leaf in leaves]
    with torch.autocast(device, BF16):
        got = with_gradients(mlp, wide, ends, format=name)
    assert_same([t.to(BF16) for t in got], want)
    assert got[0].dtype == BF16
    assert not torch.equal(got[2], want[2].float())


def test_weights_quantised_once(device):
    def cached(x, gate_up, down, prob):
        return mlp(
            x, *(foveal.quantize_weights(w, "nvfp4") for w in (gate_up, down)), prob, ends, format="nvfp4"
        )

    leaves, ends = mlp_inputs(device)
    assert_same(with_gradients(cached, leaves), with_gradients(mlp, leaves, ends, format="nvfp4"))


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
def test_quantised_weights_have_aligned_rows_and_the_same_values(device, name):
    weights = torch.randn(3, 40, 72, device=device)
    _, _, forward, backward = foveal.quantize_weights(weights, name)
    with torch.no_grad():
        alone = foveal.quantize_weights(weights, name).forward
    for coded, plain in ((forward, weights), (alone, weights), (backward, weights.mT)):
        assert coded.data.stride(-2) % 16 == 0
        assert torch.equal(
            foveal.dequantize(coded, F32), foveal.dequantize(foveal.quantize(plain, name), F32)
        )


@pytest.mark.parametrize("name", [None, "nvfp4"])
def test_no_tokens_and_the_gradient_of_a_sum(device, name):
    (x, gate_up, down, _), ends = mlp_inputs(device)
    foveal.expert_mlp(x[:0], gate_up, down, ends, format=name).sum().backward()
    assert not gate_up.grad.any()
    out = foveal.grouped_linear(x, gate_up, ends, format=name)
    assert_same(
        *(
            torch.autograd.grad(out, (x, gate_up), dy, retain_graph=True)
            for dy in (out.new_ones(()).expand_as(out), torch.ones_like(out))
        )
    )


@pytest.mark.parametrize("name", [None, "nvfp4"])
def test_one_compiled_graph_serves_every_token_count(device, name):
    torch.compiler.reset()
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    for stance, counts in (("default", COUNTS), ("fail_on_recompile", [9, 200, 0, 31])):
        leaves, ends = mlp_inputs(device, counts=counts)
        for by_token in (leaves[0], leaves[3]):
            torch._dynamo.mark_dynamic(by_token, 0)
        with torch.compiler.set_stance(stance):
            got = with_gradients(compiled, leaves, ends, format=name, limit=2.0)
        assert_same(got, with_gradients(mlp, leaves, ends, format=name, limit=2.0))


@card
@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
def test_the_default_compiler_keeps_the_bits_and_never_waits(device, name):
    def step(function):
        out = function(*leaves, ends, format=name)
        return [out.detach(), *torch.autograd.grad(out, leaves, out.detach())]

    torch.compiler.reset()
    compiled, (leaves, ends) = torch.compile(mlp, fullgraph=True), mlp_inputs(device)
    step(compiled)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got, want = step(compiled), step(mlp)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(got, want)


def test_activation_checkpointing(device):
    def checkpointed(*leaves):
        return torch.utils.checkpoint.checkpoint(mlp, *leaves, ends, format="nvfp4", use_reentrant=False)

    leaves, ends = mlp_inputs(device)
    assert_same(with_gradients(checkpointed, leaves), with_gradients(mlp, leaves, ends, format="nvfp4"))


def test_offloading_keeps_the_layout_of_what_is_saved(device):
    """`save_on_cpu` with pinned memory makes each tensor contiguous. Another major gets another kernel."""

    def pack(tensor):
        assert tensor.is_contiguous()
        return tensor.clone()

    leaves, ends = mlp_inputs(device)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        got = with_gradients(mlp, leaves, ends)
    assert_same(got, with_gradients(mlp, leaves, ends))


@card
@pytest.mark.parametrize("name", [None, "nvfp4", "mxfp8"])
def test_a_captured_step_follows_new_ends(device, name):
    def step():
        out = mlp(*leaves, ends, format=name)
        return [out.detach(), *torch.autograd.grad(out, leaves, out.detach())]

    with torch.cuda.stream(torch.cuda.Stream()):
        leaves, ends = mlp_inputs(device)
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step()
    ends.copy_(torch.tensor([0, 130, 131, 180]))
    graph.replay()
    assert_same(got, step())


def test_products_of_quantised_operands(device):
    ends = torch.tensor(COUNTS, device=device).cumsum(0)
    x, dy, weights = (torch.randn(shape, device=device) for shape in ((204, 64), (204, 24), (4, 24, 64)))
    spans = formats.spans(ends, 204)
    a, b = foveal.quantize(x, "nvfp4"), foveal.quantize(weights, "nvfp4")
    plain_a, plain_b = (foveal.dequantize(q, F32).cpu().double() for q in (a, b))
    want = torch.cat([plain_a[span] @ plain_b[e].T for e, span in enumerate(spans)])
    assert error(foveal.grouped_matmul(a, b, ends, dtype=F32), want) < 1e-5
    assert foveal.grouped_matmul(a, b, ends).dtype == BF16

    a, b = (foveal.quantize(rows.T, "mxfp8", ends=ends) for rows in (dy, x))
    plain_a, plain_b = (foveal.dequantize(q, F32).cpu().double() for q in (a, b))
    want = torch.stack([plain_a[:, span] @ plain_b[:, span].T for span in spans])
    assert error(foveal.grouped_wgrad(a, b, dtype=F32), want) < 1e-5
    add = torch.compile(
        lambda total: foveal.grouped_wgrad(a, b, add_to=total), fullgraph=True, backend="aot_eager"
    )
    total = torch.ones(4, 24, 64, device=device)
    assert foveal.grouped_wgrad(a, b, add_to=total) is total
    assert total._version > 0
    assert error(add(total), 1 + 2 * want) < 1e-5


def _nvfp4(x, **options):
    return foveal.quantize(x, "nvfp4", **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x, w, ends: foveal.grouped_linear(x[:, :32], w, ends),
            r"x must have shape \[T, 64\] to suit weights",
        ),
        (lambda x, w, ends: foveal.grouped_linear(x, w[0], ends), "weights must have three axes"),
        (lambda x, w, ends: foveal.grouped_linear(x, w[:, :12], ends), "the last two multiples of 8"),
        (lambda x, w, ends: foveal.grouped_linear(x, w, ends[:1]), r"ends must have shape \[E\] with E = 2"),
        (lambda x, w, ends: foveal.grouped_linear(x, w, ends, format="fp8"), "format must be one of"),
        (
            lambda x, w, ends: foveal.grouped_linear(x, foveal.quantize_weights(w, "mxfp4"), ends),
            "quantised to 'mxfp4', but format is None",
        ),
        (lambda x, w, ends: foveal.expert_mlp(x, w, w, ends), "gate_up and down must have shapes"),
        (lambda x, w, ends: foveal.expert_mlp(x, w, w[..., :32], ends, limit=0.0), "limit must be positive"),
        (
            lambda x, w, ends: foveal.grouped_matmul(_nvfp4(x, blocked=False), _nvfp4(w), ends),
            "x must have its scales in the blocked layout",
        ),
        (
            lambda x, w, ends: foveal.grouped_matmul(_nvfp4(x), _nvfp4(w, per_row=True), ends),
            "weights cannot have a global scale for each row",
        ),
        (
            lambda x, w, ends: foveal.grouped_matmul(_nvfp4(x, hadamard=True), _nvfp4(w), ends),
            "the same Hadamard transform",
        ),
        (
            lambda x, w, ends: foveal.grouped_wgrad(_nvfp4(x), _nvfp4(x), ends),
            "a must be quantised with ends",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(8, 64), torch.ones(2, 64, 64), torch.tensor([4, 8]))


def test_a_results_type_must_be_a_dtype():
    x, ends = torch.zeros(8, 8), torch.tensor([8])
    with pytest.raises(TypeError, match=r"dtype must be a torch\.dtype, got int"):
        foveal.grouped_matmul(x, x[None], ends, dtype=6)


def test_no_derivative_is_dropped_in_silence():
    leaves, ends = mlp_inputs("cpu")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(mlp(*leaves, ends).sum(), leaves, create_graph=True)
    with pytest.raises(RuntimeError, match="grouped_matmul has no gradient"):
        foveal.grouped_matmul(*leaves[:2], ends)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        mlp(torch.autograd.forward_ad.make_dual(leaves[0], leaves[0]), *leaves[1:], ends)
