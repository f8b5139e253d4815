"""Lets a plain eager call go round PyTorch's dispatcher.

For an operator written in Python, the trip through C++ and back takes longer than launching a small kernel.
It is skipped only when it could have no effect: nothing watches or transforms calls, and no argument needs
converting. Every other call takes the ordinary way.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _dispatch_tls_local_include_set,
    _is_torch_function_mode_enabled,
)
from torch._C._autograd import _profiler_enabled
from torch.compiler import is_dynamo_compiling

from . import _C

# A dispatch mode, a tracer or a function transform each adds a key to those that a thread always has.
_UNUSUAL_KEYS = ~(
    DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
).raw_repr()

# The kinds of value that a kernel takes as they are, as the bits of `_C.replay`.
_NONE, _TENSOR, _INT, _FLOAT, _BOOL, _STR, _DTYPE = (1 << bit for bit in range(7))
_KINDS = {"Tensor": _TENSOR, "int": _INT, "float": _FLOAT, "bool": _BOOL, "str": _STR, "ScalarType": _DTYPE}


def intercepted() -> bool:
    """Whether a compiler, tracer, dispatch mode or function transform handles this thread's calls."""
    return is_dynamo_compiling() or _dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS != 0


def watched() -> bool:
    """Whether anything at all would miss a call that skipped the dispatcher."""
    return intercepted() or _is_torch_function_mode_enabled() or _profiler_enabled()


def _kinds(schema_type: Any) -> int:
    if isinstance(schema_type, torch.OptionalType):
        return _kinds(schema_type.getElementType()) | _NONE
    return _KINDS[str(schema_type)]


def argument_kinds(operator: Any) -> bytes:
    return bytes(_kinds(argument.real_type) for argument in operator._schema.arguments)


def with_type_checks(operator: Any) -> Callable[..., Any]:
    """Refuses what the dispatcher lets through: None for a tensor, and a tensor for a float."""
    expected = [
        (argument.name, bool(kinds & _TENSOR), bool(kinds & _NONE), bool(kinds & _FLOAT))
        for argument, kinds in zip(operator._schema.arguments, argument_kinds(operator), strict=True)
    ]

    def call(*arguments: object) -> Any:
        for (name, tensor, optional, number), value in zip(expected, arguments, strict=True):
            if tensor and not isinstance(value, torch.Tensor) and not (optional and value is None):
                raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")
            if number and isinstance(value, torch.Tensor):
                raise TypeError(
                    f"{name} must be a number, got a Tensor; to learn it, multiply it into an input"
                )
        return operator(*arguments)

    return call


def with_shortcut(operator: Any, book: tuple[object, ...]) -> Callable[..., Any]:
    """`operator`, as a function that goes straight to its kernel where it may."""
    dispatch = with_type_checks(operator)

    def call(*arguments: object) -> Any:
        return dispatch(*arguments) if watched() else _C.replay(book, dispatch, arguments)

    call.__dict__["unwatched"] = partial(_C.replay, book, dispatch)
    return call


def unwatched(kernel: Callable[..., Any]) -> Callable[[tuple[object, ...]], Any]:
    """A result of `with_shortcut`, for a caller that has asked `watched` itself. It takes one tuple."""
    call: Callable[[tuple[object, ...]], Any] = kernel.__dict__["unwatched"]
    return call
