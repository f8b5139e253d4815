"""Connects the C extension to PyTorch."""

from contextlib import suppress
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from . import _C

_DTYPES = {
    torch.float32: _C.FLOAT32,
    torch.float16: _C.FLOAT16,
    torch.bfloat16: _C.BFLOAT16,
    torch.float8_e4m3fn: _C.FLOAT8_E4M3,
    torch.float8_e5m2: _C.FLOAT8_E5M2,
    torch.float8_e8m0fnu: _C.FLOAT8_E8M0,
    torch.float4_e2m1fn_x2: _C.FLOAT4_E2M1X2,
    torch.uint8: _C.UINT8,
    torch.int32: _C.INT32,
    torch.int64: _C.INT64,
}

# The checks want an aligned address other than NULL, and never read it.
_UNUSED_ADDRESS = 256


class View(NamedTuple):
    """An fv_tensor. The extension takes one wherever it takes a tensor."""

    address: int
    type_code: int
    place: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Description(View):
    """A View that can also name its tensor's type and device, for error messages."""

    dtype: torch.dtype
    device: torch.device


def device_index(device: torch.device) -> int:
    """The library's number for a device."""
    if device.type == "cpu":
        return _C.CPU
    return device.index if device.type == "cuda" and not torch.version.hip else _C.OTHER_DEVICE


def describe(tensor: Tensor, address: int | None = None, place: int | None = None) -> Description:
    """Describes a tensor, as if it were at another address or on another device if these are given."""
    view = Description(
        tensor.data_ptr() if address is None else address,
        _DTYPES.get(tensor.dtype, 0),
        device_index(tensor.device) if place is None else place,
        tensor.shape,
        tensor.stride(),
    )
    view.dtype, view.device = tensor.dtype, tensor.device
    return view


def check(op: str, _workspace: None, *fields: object) -> None:
    """Stands in for `_C.run` on fake and meta tensors: checks the arguments and computes nothing.

    Reading a symbolic size would fix it in the compiled graph, so such a call is checked when it runs.
    """
    tensors = [field for field in fields if isinstance(field, Tensor)]
    numbers = [*fields, *(n for tensor in tensors for n in (*tensor.shape, *tensor.stride()))]
    if any(isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers):
        return
    place = _C.CPU if all(tensor.is_meta for tensor in tensors) else None
    views = [describe(f, _UNUSED_ADDRESS, place) if isinstance(f, Tensor) else f for f in fields]
    # Only ValueError is about the arguments. A graph may be traced for a device that this machine lacks.
    with suppress(RuntimeError):
        _C.plan(op, *views)


def _current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def _new_empty(like: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


# What `_C.replay` works with.
_TYPES = (Tensor, torch.nn.Parameter, torch.dtype, Tensor.is_neg, torch._C._get_deterministic_algorithms)

# What `_C.empty` works with. Beside a real tensor it calls the allocators that Inductor's code does. They are
# quicker than `new_empty`, and in deterministic mode do not fill what an operator is about to overwrite.
_MEMORY = (
    _new_empty,
    torch.uint8,
    *(getattr(torch._C._dynamo.guards, f"_empty_strided_{place}") for place in ("cpu", "cuda")),
    getattr(torch._C, "_cuda_getDevice", None),
    *(getattr(torch._C, f"_cuda_cudaCachingAllocator_raw_{verb}", None) for verb in ("alloc", "delete")),
)


def attach(extension: ModuleType, *, dlpack: bool = True) -> bool:
    """Gives a build of the extension its view of PyTorch. True if it reads tensors through DLPack."""
    exchange_api = getattr(Tensor, "__dlpack_c_exchange_api__", None) if dlpack else None
    return bool(
        extension.attach(exchange_api, describe, _current_stream, torch.get_num_threads, _TYPES, _MEMORY)
    )


attach(_C)
