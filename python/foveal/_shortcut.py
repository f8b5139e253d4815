"""Lets a plain eager call go round PyTorch's dispatcher.

For an operator written in Python, the trip through C++ and back takes longer than launching a small kernel.
It is skipped only when it could have no effect: nothing watches or transforms calls, and no argument needs
converting. Every other call takes the ordinary way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _dispatch_tls_local_include_set,
    _is_torch_function_mode_enabled,
)
from torch._C._autograd import _profiler_enabled
from torch.compiler import is_compiling

from . import _C

# A dispatch mode, a tracer or a function transform each adds a key to those that a thread always has.
_UNUSUAL_KEYS = ~(
    DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
).raw_repr()

_PLAIN_TYPES: dict[str, set[type]] = {
    "Tensor": {torch.Tensor, torch.nn.Parameter},
    "int": {int},
    "float": {float},
    "bool": {bool},
}


def _plain_types(schema_type: Any) -> frozenset[type]:
    if isinstance(schema_type, torch.OptionalType):
        return _plain_types(schema_type.getElementType()) | {type(None)}
    return frozenset(_PLAIN_TYPES[str(schema_type)])


def with_shortcut(operator: Any, compute: Callable[..., Any]) -> Callable[..., Any]:
    """`operator`, as a function that calls its kernel `compute` directly where it may."""
    types = tuple(_plain_types(argument.type) for argument in operator._schema.arguments)
    names = [argument.name for argument in operator._schema.arguments]
    # The dispatcher would pass None for a required tensor on to the kernel.
    tensors = [(i, names[i], type(None) in plain) for i, plain in enumerate(types) if torch.Tensor in plain]

    def dispatch(arguments: tuple[object, ...]) -> Any:
        for position, name, optional in tensors:
            value = arguments[position]
            if not isinstance(value, torch.Tensor) and not (optional and value is None):
                raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")
        return operator(*arguments)

    def call(*arguments: object) -> Any:
        if (
            is_compiling()
            or _is_torch_function_mode_enabled()
            or _profiler_enabled()
            or _dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS
            or not _C.plain(types, arguments)
        ):
            return dispatch(arguments)
        return compute(*arguments)

    return call
