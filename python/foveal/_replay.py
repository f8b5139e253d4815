"""Lets the extension repeat a kernel's work without running its Python.

A kernel allocates outputs and calls the library. What it asks for depends only on its arguments' signature:
the numbers among them, each tensor's type, device, shape, strides and alignment, which tensors start at the
same address, and the deterministic mode. So the second call of a signature is recorded, and later ones
allocate the same outputs and make the same calls, the steps, with their own addresses. The library checks
each step again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, dtype

from . import _C

_MOST_SIGNATURES = 256  # for each kernel
_NO_PLACE = 255

Step = tuple[str, tuple[object, ...]]


class Recording(NamedTuple):
    layouts: tuple[tuple[tuple[int, ...], tuple[int, ...], dtype], ...]
    """Each output's shape, strides and type."""
    steps: tuple[object, ...]
    holder: type | None
    """The type that holds the outputs, unless the result is one tensor."""


def _address(value: object) -> int | None:
    return value.data_ptr() if isinstance(value, Tensor) and value.numel() else None


def _recording(arguments: tuple[object, ...], steps: list[Step], result: Any) -> Recording | None:
    """None unless each of the steps' tensors starts where an argument or output does."""
    outputs = [result] if isinstance(result, Tensor) else result
    places = {_address(value): place for place, value in enumerate((*arguments, *outputs))} | {
        None: _NO_PLACE
    }
    frozen = []
    for op, fields in steps:
        found: list[Any] = [places.get(_address(field)) for field in fields]
        if None in found:
            return None
        frozen.append(_C.freeze(op, bytes(found), *fields))
    layouts = tuple((tuple(output.shape), output.stride(), output.dtype) for output in outputs)
    return Recording(layouts, tuple(frozen), None if outputs is not result else type(result))


def book(kinds: bytes, kernel: Callable[..., Any], replayed: bool) -> tuple[object, ...]:
    """What `_C.replay` takes for a kernel whose arguments are of these kinds."""
    # For a signature with no recording, whether to try for one. Many occur only once.
    known: dict[bytes, Recording | bool] = {}

    def record(signature: bytes, arguments: tuple[object, ...]) -> Any:
        if not known.get(signature):
            result = kernel(_C.run, *arguments)
            if len(known) >= _MOST_SIGNATURES:
                known.clear()
            known.setdefault(signature, replayed)
            return result
        steps: list[Step] = []  # they keep any copies alive, so that no output takes one's address

        def run(op: str, workspace: None, *fields: object) -> None:
            _C.run(op, workspace, *fields)
            steps.append((op, fields))

        result = kernel(run, *arguments)
        known[signature] = _recording(arguments, steps, result) or False
        return result

    return kinds, known, record, partial(kernel, _C.run)
