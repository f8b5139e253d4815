"""Registers operators as torch.ops.foveal.*, and holds what their Python wrappers share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from . import _C, _native, _replay
from ._shortcut import argument_kinds, with_shortcut, with_type_checks

# A kernel's first argument: `_C.run` or its recorder, or `_native.check` when the tensors hold no data.
Run = Callable[..., None]
Operator = Callable[..., Any]

_library = torch.library.Library("foveal", "DEF")
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _define(schema: str) -> tuple[str, Operator]:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return name, getattr(torch.ops.foveal, name).default


def kernel(schema: str, *, replayed: bool = True) -> Callable[[Operator], Operator]:
    """Makes an operator with no gradient of a function that allocates outputs and calls `run`.

    It may also take views and copies of its arguments. If it does anything else, it cannot be `replayed`.
    """

    def register(function: Operator) -> Operator:
        name, operator = _define(schema)
        book, compute = _replay.book(argument_kinds(operator), function, replayed), partial(function, _C.run)
        _library.impl(
            name, lambda *arguments: _C.replay(book, compute, arguments), "CompositeExplicitAutograd"
        )
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"foveal::{name}", partial(function, _native.check), lib=_library)
        return with_shortcut(operator, book)

    return register


def composite(schema: str, function: Operator) -> Operator:
    """Makes an operator of a function that calls other operators, and takes its gradient from them."""
    name, operator = _define(schema)
    _library.impl(name, function, "CompositeImplicitAutograd")
    return with_type_checks(operator)


def require_tensor(name: str, value: object) -> None:
    """For arguments whose shapes are read before an operator sees them."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")


def require_range(name: str, value: int, low: int, high: int) -> None:
    """Checks a size before it is used to allocate, which comes before the library's own checks."""
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {int(value)}")  # not a symbol's name


def empty_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous output. Like `_C.empty`, it is not filled in deterministic mode."""
    return _C.empty(tensor, dtype or tensor.dtype, *tensor.shape)


def needs_autograd(*inputs: Tensor | None) -> bool:
    """Whether a call must go through its autograd function, which is also what refuses forward mode."""
    for tensor in inputs:
        if tensor is not None and getattr(tensor, "requires_grad", False) and torch.is_grad_enabled():
            return True
    return forward_ad._current_level >= 0


def refuse_transforms(subject: str, *, takes_vmap: bool = True) -> None:
    """The wrappers of torch.func's transforms hide that a gradient is needed."""
    if torch._C._are_functorch_transforms_active():
        exception = ", other than vmap" if takes_vmap else ""
        raise NotImplementedError(f"{subject} does not support torch.func's transforms{exception}")


def bare_apply(function: type[torch.autograd.Function]) -> Operator:
    """`function.apply`, after `refuse_transforms`.

    Older versions of PyTorch wrap it in microseconds of Python that serve only torch.func.
    """
    apply: Operator = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def lowered(operand: Tensor) -> Tensor:
    if _is_any_autocast_enabled() and isinstance(operand, Tensor) and operand.dtype in _AUTOCAST_DTYPES:
        device_type = "cuda" if operand.is_cuda else "cpu"
        if torch.is_autocast_enabled(device_type):
            return operand.to(torch.get_autocast_dtype(device_type))
    return operand


def autocast(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Casts the operands of a product as autocast would for a matmul. FP8 stays as it is."""
    return (lowered(q), lowered(k)) if _is_any_autocast_enabled() else (q, k)


def rounded(keys: Tensor | None, q: Tensor) -> Tensor | None:
    """Keys may come in float32 beside a 16-bit q, so that their gradient is not rounded."""
    if keys is not None and keys.dtype == torch.float32 and q.dtype in (torch.bfloat16, torch.float16):
        return keys.to(q.dtype)
    return keys


def lowered_keys(keys: Tensor | None) -> Tensor | None:
    """Autocast leaves float32 keys to `rounded`."""
    return keys if not isinstance(keys, Tensor) or keys.dtype == torch.float32 else lowered(keys)
