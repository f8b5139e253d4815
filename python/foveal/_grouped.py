"""The grouped matrix products, on operands that are plain or already quantised. None has a gradient."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _C
from ._quantize import Quantized
from ._registry import Run, empty_like, kernel

Operand = Tensor | Quantized

IDENTITY, SWIGLU, CLAMPED_GLU, SITU_GLU, SQUARED_RELU = range(5)


class Activation(NamedTuple):
    """The fields of an fv_activation."""

    activation: int = IDENTITY
    interleaved: bool = False
    gate_min: float = -math.inf
    gate_max: float = 0.0
    up_min: float = 0.0
    up_max: float = 0.0
    sharpness: float = 1.0
    up_offset: float = 0.0


_NO_ACTIVATION = Activation()


def _swiglu(limit: float | None) -> Activation:
    if limit is None:
        return Activation(SWIGLU)
    return Activation(CLAMPED_GLU, gate_max=limit, up_min=-limit, up_max=limit)


def _spread(scale: Tensor | None, count: int) -> Tensor | None:
    """Global scales as a vector, where one may stand for all."""
    if scale is None:
        return None
    return scale.as_strided((count,), (0,)) if scale.numel() == 1 else scale.flatten()


def _flat(scales: Tensor | None) -> Tensor | None:
    return None if scales is None else scales.flatten(-2)


_INPUTS = (
    "Tensor a, Tensor? a_scales, Tensor? a_global, Tensor b, Tensor? b_scales, Tensor? b_global, Tensor ends"
)


class Inputs(NamedTuple):
    """What every product takes first."""

    a: Tensor
    a_scales: Tensor | None
    a_global: Tensor | None
    b: Tensor
    b_scales: Tensor | None
    b_global: Tensor | None
    ends: Tensor

    def fields(self, a_global: Tensor | None) -> tuple[object, ...]:
        experts = self.ends.numel()
        a = (self.a, _flat(self.a_scales), _spread(a_global, experts), None)
        b = (self.b, _flat(self.b_scales), _spread(self.b_global, experts), None)
        return *a, *b, self.ends, None

    def token_fields(self, activation: Activation) -> tuple[object, ...]:
        """Where a holds tokens. Its global scales are then their `row_scale`."""
        return *self.fields(None), None, None, *activation

    @property
    def row_scale(self) -> Tensor | None:
        return _spread(self.a_global, self.shape[0])

    @property
    def shape(self) -> tuple[int, int]:
        """The rows of a and of b. With a wrong rank, little is allocated before the library refuses."""
        return (self.a.shape[0], self.b.shape[-2]) if self.a.ndim == 2 and self.b.ndim >= 2 else (0, 0)


def _split(arguments: tuple[Any, ...]) -> tuple[Inputs, tuple[Any, ...]]:
    return Inputs._make(arguments[:7]), arguments[7:]


@kernel(f"grouped_matmul({_INPUTS}, ScalarType dtype) -> Tensor")
def matmul_kernel(run: Run, *arguments: Any) -> Any:
    inputs, (dtype,) = _split(arguments)
    out = _C.empty(inputs.a, dtype, *inputs.shape)
    fields = (*inputs.token_fields(_NO_ACTIVATION), None, inputs.row_scale, None, None)
    run("grouped_gemm", None, *fields, out, None, None)
    return out


@kernel(
    f"grouped_swiglu({_INPUTS}, Tensor? prob, float? limit, bool with_pre, ScalarType dtype)"
    " -> (Tensor out, Tensor pre)"
)
def swiglu_kernel(run: Run, *arguments: Any) -> Any:
    inputs, (prob, limit, with_pre, dtype) = _split(arguments)
    tokens, width = inputs.shape
    out = _C.empty(inputs.a, dtype, tokens, width // 2)
    pre = _C.empty(out, out.dtype, tokens if with_pre else 0, width)
    fields = (*inputs.token_fields(_swiglu(limit)), None, inputs.row_scale, None, prob)
    run("grouped_gemm", None, *fields, out, pre if with_pre else None, None)
    return out, pre


@kernel(
    f"grouped_swiglu_backward({_INPUTS}, Tensor pre, Tensor? prob, float? limit, bool with_out)"
    " -> (Tensor d_pre, Tensor d_prob, Tensor out)"
)
def swiglu_backward_kernel(run: Run, *arguments: Any) -> Any:
    inputs, (pre, prob, limit, with_out) = _split(arguments)
    tokens, width = inputs.shape
    d_pre = empty_like(pre)
    out = _C.empty(pre, pre.dtype, tokens if with_out else 0, width)
    d_prob = _C.empty(pre, torch.float32, 0 if prob is None else tokens)
    fields = (*inputs.token_fields(_swiglu(limit)), pre, None, inputs.row_scale, prob)
    outputs = (d_pre, None if prob is None else d_prob, out if with_out else None, None)
    run("grouped_glu_backward", None, *fields, *outputs)
    return d_pre, d_prob, out


@kernel(f"grouped_wgrad({_INPUTS}, ScalarType dtype) -> Tensor")
def wgrad_kernel(run: Run, *arguments: Any) -> Any:
    inputs, (dtype,) = _split(arguments)
    out = _C.empty(inputs.a, dtype, inputs.ends.numel(), *inputs.shape)
    run("grouped_wgrad", None, *inputs.fields(inputs.a_global), out, None, False, False)
    return out


@kernel(f"grouped_wgrad_add({_INPUTS}, Tensor(a!) out) -> ()", replayed=False)
def _wgrad_add(run: Run, *arguments: Any) -> None:
    inputs, (out,) = _split(arguments)
    run("grouped_wgrad", None, *inputs.fields(inputs.a_global), out, None, True, False)
    torch.autograd.graph.increment_version(out)


def _parts(
    name: str, x: Operand, *, by_expert: bool, per_row: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if not isinstance(x, Quantized):
        return x, None, None
    if not x.blocked:
        raise ValueError(f"{name} must have its scales in the blocked layout")
    if by_expert != (x.padded_ends is not None):
        raise ValueError(f"{name} must be quantised {'with' if by_expert else 'without'} ends")
    if not per_row and x.global_scale is not None and x.global_scale.shape[-2] != 1:
        raise ValueError(f"{name} cannot have a global scale for each row")
    return x.data, x.scales, x.global_scale


def _check_transforms(a: Operand, b: Operand) -> None:
    """The transform is orthogonal, so it cancels in the product if both operands had it."""
    if isinstance(a, Quantized) and isinstance(b, Quantized) and a.hadamard_signs != b.hadamard_signs:
        raise ValueError("both operands must have the same Hadamard transform, or none")


def token_inputs(x: Operand, weights: Operand, ends: Tensor) -> tuple[Tensor | None, ...]:
    _check_transforms(x, weights)
    a = _parts("x", x, by_expert=False, per_row=True)
    return *a, *_parts("weights", weights, by_expert=False, per_row=False), ends


def wgrad_inputs(a: Operand, b: Operand, ends: Tensor | None) -> tuple[Tensor | None, ...]:
    _check_transforms(a, b)
    parts = (*_parts("a", a, by_expert=True, per_row=False), *_parts("b", b, by_expert=True, per_row=False))
    return *parts, a.padded_ends if isinstance(a, Quantized) else ends


def _result_type(x: Operand, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is None:
        return x.dtype if isinstance(x, Tensor) else torch.bfloat16
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, got {type(dtype).__name__}")
    return dtype


def _refuse_gradients(name: str, *operands: Operand | None) -> None:
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands):
        raise RuntimeError(f"foveal.{name} has no gradient: use foveal.grouped_linear, or detach its inputs")


def grouped_matmul(x: Operand, weights: Operand, ends: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    """out[t] = weights[e] @ x[t] for each token t of each expert e, with no gradient.

    Args:
        x: [T, K], sorted by expert: bfloat16, float32 on the CPU, or quantised.
        weights: [E, N, K] in the same format. N is a multiple of 8.
        ends: [E] int32 or int64, where each expert's tokens end. Tokens past the last give zeros.
        dtype: The result's: float32 or 16-bit. x's by default, or bfloat16 if that is quantised.
    """
    _refuse_gradients("grouped_matmul", x, weights)
    out: Tensor = matmul_kernel(*token_inputs(x, weights, ends), _result_type(x, dtype))
    return out


def grouped_wgrad(
    a: Operand,
    b: Operand,
    ends: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """out[e] = a[:, tokens] @ b[:, tokens].T over the tokens of each expert e, with no gradient.

    Args:
        a: [M, T], usually `dy.T`: bfloat16, float32 on the CPU, or quantised with `ends`.
        b: [N, T], usually `x.T`, in the same format and with the same ends. N is a multiple of 8.
        ends: [E] int32 or int64, where each expert's tokens end. Quantised operands carry their own.
        dtype: The result's: float32 or 16-bit. a's by default, or bfloat16 if that is quantised.
        add_to: [E, M, N], contiguous. The result is rounded to its type and added to it, and it is returned.
    """
    _refuse_gradients("grouped_wgrad", a, b, add_to)
    inputs = wgrad_inputs(a, b, ends)
    if add_to is None:
        out: Tensor = wgrad_kernel(*inputs, _result_type(a, dtype))
        return out
    _wgrad_add(*inputs, add_to)
    return add_to
