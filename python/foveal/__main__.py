"""Shows the back ends that each of this machine's devices gets."""

import argparse
import os

import torch

from . import __version__, device_info


def _summary(device: str) -> str:
    try:
        info = device_info(device)
    except RuntimeError as error:
        return str(error)
    size = f"{info.processors} threads"
    if info.capability:
        size = f"sm_{info.capability}, {info.processors} multiprocessors"
    return f"{info.name}, {size}; back ends: {', '.join(info.backends) or 'none in this build'}"


def main() -> None:
    argparse.ArgumentParser(prog="python -m foveal", description=__doc__).parse_args()
    print(f"foveal {__version__}, PyTorch {torch.__version__}")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    for device in ("cpu", *gpus):
        print(f"{device:8}{_summary(device)}")
    if not gpus:
        print("PyTorch sees no GPU")
    if forced := os.environ.get("FOVEAL_BACKEND"):
        print(f"FOVEAL_BACKEND allows only {forced}")


if __name__ == "__main__":
    main()
