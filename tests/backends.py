"""The back ends that this machine can test. Every kernel test reaches the library through one of these."""

import os
from dataclasses import dataclass
from types import ModuleType

import torch

import foveal
from foveal import _C, _native

# Set where the package that is imported was built with FOVEAL_CUDA=EMULATED.
EMULATED = bool(os.environ.get("FOVEAL_TEST_EMULATED"))


@dataclass(frozen=True)
class Backend:
    name: str  # the value of FOVEAL_BACKEND
    device: str  # where its buffers live
    extension: ModuleType = _C
    emulated: bool = False  # GPU kernels on host memory: only tests marked `small` run
    gpu: int = 0

    @property
    def id(self):
        return f"emulated_{self.name}_on_sm{_C.describe_device(self.gpu)[2]}" if self.emulated else self.name

    @property
    def place(self):
        """The device that the library is told of."""
        return _C.CPU if self.name == "cpu" else self.gpu

    @property
    def processors(self):
        """The GPU's multiprocessors. The CPU counts as an emulated GPU does."""
        return torch.cuda.get_device_properties().multi_processor_count if self.device == "cuda" else 2

    @property
    def dtypes(self):
        halves = [torch.bfloat16, torch.float16]
        return [*halves, torch.float32] if self.name == "cpu" else halves

    def takes_attention(self, dim, d_v, *, backward=True, heads=1):
        """The only refusals that the tests accept."""
        fits = dim > 128 or heads > 32
        if backward:
            fits = dim > 128 and dim - 64 <= d_v <= 512
        return self.name != "sm90" or fits

    def present(self, value):
        """A field as the extension should see it."""
        if self.emulated and isinstance(value, torch.Tensor):
            return _native.describe(value, place=self.place)
        return value


def available():
    if EMULATED:
        # The emulator's GPUs are a Hopper, an A100 with 163 KB of shared memory, and an Ada with 99 KB.
        return [
            Backend(name, "cpu", emulated=True, gpu=gpu) for gpu, name in enumerate(["sm90", "sm80", "sm80"])
        ]
    found = [Backend("cpu", "cpu")]
    if torch.cuda.is_available():
        found += [Backend(name, "cuda") for name in reversed(foveal.device_info("cuda").backends)]
    return found
