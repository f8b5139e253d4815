"""The layers of a mixture of experts, with their gradients, in bfloat16, FP8 or FP4.

A product's operands are quantised in blocks along the axis that it sums over. The three products of a linear
layer sum over three axes, so each tensor is quantised twice, both times from its unquantised values.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._grouped import (
    Operand,
    matmul_kernel,
    swiglu_backward_kernel,
    swiglu_kernel,
    token_inputs,
    wgrad_inputs,
    wgrad_kernel,
)
from ._quantize import Format, Quantized, quantize, quantize_aligned, quantize_twice, recipe_of
from ._registry import lowered, rounded

# Any signs keep a token block's common value from gathering in one place. These are Transformer Engine's.
_HADAMARD_SIGNS = 0xD7E8


class ExpertWeights(NamedTuple):
    """Weights [E, N, K] with their quantised forms, from `quantize_weights`. Their rows may be padded."""

    weights: Tensor
    format: Format
    forward: Quantized
    backward: Quantized | None


def quantize_weights(weights: Tensor, format: Format) -> ExpertWeights:
    """Quantises weights [E, N, K] once, for several calls between two steps of the optimiser.

    The result stands in for `weights`, which still get the gradient. It does not follow changes to them.
    """
    if torch.is_grad_enabled():
        return ExpertWeights(weights, format, *quantize_twice(weights, format))
    return ExpertWeights(weights, format, quantize_aligned(weights, format), None)


def _operands(x: Tensor, ends: Tensor, format: Format | None, by_token: bool, by_feature: bool) -> Any:
    """x for a product of tokens and for a weight gradient. One that is not asked for is None.

    Each token has its own scales, so no token's result depends on another. By feature, in FP4, the Hadamard
    transform spreads an outlying token over its block.
    """
    if format is None:
        return x if by_token else None, x.mT if by_feature else None
    if not by_feature:
        return quantize_aligned(x, format, per_row=True) if by_token else None, None
    signs = _HADAMARD_SIGNS if recipe_of(format).packing == 2 else None
    if by_token:
        return quantize_twice(x, format, per_row=True, ends=ends, signs=signs)
    return None, quantize(x.mT, format, ends=ends, hadamard=signs is not None, hadamard_signs=signs or 0)


def _weights(weights: Tensor, known: Quantized | None, like: Tensor, format: Format | None) -> Any:
    if format is None:
        return rounded(weights, like)
    return quantize_aligned(weights, format) if known is None else known


def _weight_gradient(dy: Operand, x: Operand, ends: Tensor, weights: Tensor) -> Any:
    return wgrad_kernel(*wgrad_inputs(dy, x, ends), weights.dtype)


def _keep(ctx: Any, kept: Operand | None, ends: Tensor, *others: Tensor | None) -> None:
    """Saves x as the weight gradient will take it, which in FP4 is under a third of its size."""
    if isinstance(kept, Quantized):
        ctx.hadamard_signs = kept.hadamard_signs
        ctx.save_for_backward(kept.data, kept.scales, kept.global_scale, kept.padded_ends, ends, *others)
    else:
        # As the caller laid it out, since a hook that offloads it may make it contiguous.
        ctx.save_for_backward(None if kept is None else kept.mT, None, None, None, ends, *others)


def _kept(ctx: Any) -> Any:
    """x by feature, ends, and the others."""
    if torch.is_grad_enabled():
        raise RuntimeError("foveal's expert layers have no second derivative, so create_graph must be False")
    x, scales, global_scale, padded_ends, *others = ctx.saved_tensors
    if scales is not None:
        return Quantized(
            x, scales, global_scale, padded_ends=padded_ends, hadamard_signs=ctx.hadamard_signs
        ), *others
    return None if x is None else x.mT, *others


class Known(NamedTuple):
    """The quantised forms that a caller has made of one tensor of weights."""

    forward: Quantized | None = None
    backward: Quantized | None = None


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        ends: Tensor,
        format: Format | None,
        known: Known,
        training: bool,
    ) -> Any:
        ctx.format, ctx.backward_weights = format, known.backward
        tokens, features = _operands(x, ends, format, True, training and weights.requires_grad)
        out = matmul_kernel(*token_inputs(tokens, _weights(weights, known.forward, x, format), ends), x.dtype)
        _keep(ctx, features, ends, weights)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, ends, weights = _kept(ctx)
        dx = d_weights = None
        tokens, features = _operands(dy, ends, ctx.format, *ctx.needs_input_grad[:2])
        if ctx.needs_input_grad[0]:
            transposed = _weights(weights.mT, ctx.backward_weights, dy, ctx.format)
            dx = matmul_kernel(*token_inputs(tokens, transposed, ends), dy.dtype)
        if ctx.needs_input_grad[1]:
            d_weights = _weight_gradient(features, x, ends, weights)
        return dx, d_weights, None, None, None, None


class ExpertMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        prob: Tensor | None,
        ends: Tensor,
        limit: float | None,
        format: Format | None,
        known: tuple[Known, Known],
        training: bool,
    ) -> Any:
        ctx.format, ctx.limit, ctx.backward_weights = format, limit, (known[0].backward, known[1].backward)
        tokens, features = _operands(x, ends, format, True, training and gate_up.requires_grad)
        inputs = token_inputs(tokens, _weights(gate_up, known[0].forward, x, format), ends)
        hidden, pre = swiglu_kernel(*inputs, prob, limit, training, x.dtype)
        tokens, _ = _operands(hidden, ends, format, True, False)
        inputs = token_inputs(tokens, _weights(down, known[1].forward, x, format), ends)
        out = matmul_kernel(*inputs, x.dtype)
        _keep(ctx, features, ends, gate_up, down, prob, pre)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, ends, gate_up, down, prob, pre = _kept(ctx)
        format, needs = ctx.format, ctx.needs_input_grad
        dx = d_gate_up = d_down = None
        tokens, features = _operands(dy, ends, format, True, needs[2])
        inputs = token_inputs(tokens, _weights(down.mT, ctx.backward_weights[1], dy, format), ends)
        # The hidden layer is made again from `pre`, which costs a store and saves keeping it.
        d_pre, d_prob, hidden = swiglu_backward_kernel(*inputs, pre, prob, ctx.limit, needs[2])
        del tokens, inputs
        if needs[2]:
            d_down = _weight_gradient(features, _operands(hidden, ends, format, False, True)[1], ends, down)
        del features, hidden
        tokens, features = _operands(d_pre, ends, format, *needs[:2])
        del d_pre
        if needs[0]:
            transposed = _weights(gate_up.mT, ctx.backward_weights[0], dy, format)
            dx = matmul_kernel(*token_inputs(tokens, transposed, ends), dy.dtype)
        if needs[1]:
            d_gate_up = _weight_gradient(features, x, ends, gate_up)
        return dx, d_gate_up, d_down, d_prob.to(prob.dtype) if needs[3] else None, *(None,) * 5


def _unwrap(name: str, weights: Tensor | ExpertWeights, format: Format | None) -> tuple[Tensor, Known]:
    if not isinstance(weights, ExpertWeights):
        plain, known = weights, Known()
    elif weights.format != format:
        raise ValueError(f"{name} was quantised to {weights.format!r}, but format is {format!r}")
    else:
        plain, known = weights.weights, Known(weights.forward, weights.backward)
    if plain.ndim != 3 or plain.shape[1] % 8 or plain.shape[2] % 8:
        raise ValueError(f"{name} must have three axes, the last two multiples of 8, got {list(plain.shape)}")
    return plain, known


def _tokens(x: Tensor, weights: Tensor, name: str) -> Tensor:
    if x.ndim != 2 or x.shape[1] != weights.shape[2]:
        raise ValueError(f"x must have shape [T, {weights.shape[2]}] to suit {name}, got {list(x.shape)}")
    return lowered(x)


def _training(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def grouped_linear(
    x: Tensor, weights: Tensor | ExpertWeights, ends: Tensor, *, format: Format | None = None
) -> Tensor:
    """out[t] = weights[e] @ x[t] for each token t of each expert e. x and the weights get gradients.

    Args:
        x: [T, K], sorted by expert. bfloat16, or float32 on the CPU; with a format, float32 or 16-bit.
        weights: [E, N, K], of x's type or float32. N and K are multiples of 8.
        ends: [E] int32 or int64, where each expert's tokens end. An expert may have any number, or none.
            Tokens past the last end give zeros and affect nothing.
        format: What the operands of all three products are quantised to. None leaves them as they are.

    Returns:
        [T, N] in x's type.
    """
    plain, known = _unwrap("weights", weights, format)
    out: Tensor = GroupedLinear.apply(
        _tokens(x, plain, "weights"), plain, ends, format, known, _training(x, plain)
    )
    return out


def expert_mlp(
    x: Tensor,
    gate_up: Tensor | ExpertWeights,
    down: Tensor | ExpertWeights,
    ends: Tensor,
    *,
    prob: Tensor | None = None,
    limit: float | None = None,
    format: Format | None = None,
) -> Tensor:
    """Each expert's SwiGLU network on its own tokens. x, both weights and `prob` get gradients.

        gate, up = (gate_up[e] @ x[t]).chunk(2)
        out[t] = down[e] @ (prob[t] * silu(gate) * up)

    Args:
        x: [T, H], sorted by expert, as for `grouped_linear`.
        gate_up: [E, 2 * I, H], of x's type or float32. H is a multiple of 8, and I of 32.
        down: [E, H, I].
        ends: [E], as for `grouped_linear`.
        prob: [T], the router's weight for each token. 1 by default.
        limit: As in DeepSeek V4, clamps the gate from above, and the up from both sides.
        format: What the operands of all six products are quantised to. None leaves them as they are.

    Returns:
        [T, H] in x's type.
    """
    (first, first_known), (second, second_known) = (
        _unwrap("gate_up", gate_up, format),
        _unwrap("down", down, format),
    )
    if first.shape[1] != 2 * second.shape[2] or second.shape[2] % 32 or first.shape[0] != second.shape[0]:
        raise ValueError(
            "gate_up and down must have shapes [E, 2 * I, H] and [E, H, I], with I a multiple of 32,"
            f" got {list(first.shape)} and {list(second.shape)}"
        )
    if limit is not None and not limit > 0:
        raise ValueError(f"limit must be positive, got {limit}")
    options = (limit, format, (first_known, second_known), _training(x, first, second, prob))
    out: Tensor = ExpertMLP.apply(_tokens(x, first, "gate_up"), first, second, prob, ends, *options)
    return out
