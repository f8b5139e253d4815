"""What this build of foveal can run on."""

from typing import NamedTuple

import torch

from . import _C, _native


class DeviceInfo(NamedTuple):
    name: str
    """The GPU's name, or the CPU's instruction set."""
    backends: tuple[str, ...]
    """Those that run here, fastest first."""
    capability: int
    """90 on Hopper; 0 on the CPU."""
    processors: int
    """Multiprocessors, or CPU threads."""


def device_info(device: torch.device | str | int) -> DeviceInfo:
    """Describes the CPU or a GPU. Raises if this build cannot use it."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    index = _native.device_index(device)
    if index == _C.OTHER_DEVICE:
        raise ValueError(f"device must be the CPU or a CUDA GPU, got {device}")
    return DeviceInfo(*_C.describe_device(index))
