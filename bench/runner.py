"""Runs one case: builds each contender, checks it, then times them all in turns."""

import importlib
import math
import os
import statistics
from collections.abc import Collection
from functools import cache, partial
from importlib.util import find_spec

import torch

import foveal

from . import attention, compressor, dense_loss, expert_layers, experts, loss, measure, selection
from .cases import Case
from .results import Measurement, Result
from .workload import PEER_MODULES, UNITS, Contender, NotApplicableError

_WORKLOADS = {
    "forward": attention.forward,
    "backward": attention.backward,
    "indexer_topk": selection.indexer_topk,
    "indexer_scores": selection.indexer_scores,
    "topk": selection.topk,
    "mass": loss.mass,
    "loss": loss.forward,
    "loss_backward": loss.backward,
    "compress": compressor.forward,
    "compress_backward": compressor.backward,
    "wgrad": experts.wgrad,
    "matmul": experts.matmul,
    "dgrad": experts.dgrad,
    "dense_loss": dense_loss.dense_loss,
    "quantize": expert_layers.quantize,
    "mlp": expert_layers.mlp,
}


def installed(name: str) -> bool:
    return all(find_spec(module) for module in PEER_MODULES.get(name, ()))


def _version(module: str) -> str:
    try:
        return str(getattr(importlib.import_module(module), "__version__", "installed"))
    except Exception:  # its rows in the table give the reason
        return "fails to load"


def describe_setting(device: torch.device, peers: Collection[str], repeats: int) -> dict[str, str]:
    info = foveal.device_info(device)
    modules = {module for name in peers for module in PEER_MODULES.get(name, ())}
    return {
        "device": info.name if device.type == "cuda" else f"CPU ({info.name}), {info.processors} threads",
        "back ends": os.environ.get("FOVEAL_BACKEND") or " ".join(info.backends),
        "repeats": str(repeats),
        "foveal": foveal.__version__,
        "PyTorch": str(torch.__version__),
        **{module: _version(module) for module in sorted(modules)},
    }


@cache
def _empty_operator() -> torch.library.Library:
    library = torch.library.Library("foveal_bench", "DEF")
    library.define("empty(Tensor a, Tensor b, Tensor c) -> ()")
    library.impl("empty", lambda a, b, c: None, "CompositeExplicitAutograd")
    return library


def _empty_call(device: torch.device) -> Contender:
    """The least that any operator written in Python costs."""
    _empty_operator()
    tensor = torch.empty(1, device=device)
    return Contender(partial(torch.ops.foveal_bench.empty.default, tensor, tensor, tensor))


def _check(contender: Contender, device: torch.device) -> Measurement:
    """Also warms the contender up."""
    error = contender.error() if contender.error else None
    if error is not None and not math.isfinite(error):
        raise ArithmeticError("the result is not finite")
    peak, kept = measure.memory_bytes(contender.call, device)
    return Measurement(peak_bytes=peak, scratch_bytes=peak - kept, error=error, note=contender.note)


def describe_failure(device: torch.device, culprit: str, failure: Exception) -> str:
    """One line. It ends the run if a kernel faulted, since CUDA then refuses all further work."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise SystemExit(
                f"{culprit} left the GPU unusable, so the run ends here. The earlier cases are saved, and "
                f"the options can leave this one out. {error}"
            ) from None
    return " ".join(f"{type(failure).__name__}: {failure}".split())


def run_case(case: Case, device: torch.device, peers: Collection[str], repeats: int) -> Result:
    torch.manual_seed(0)
    workload = _WORKLOADS[case.op](case, device)
    builders = workload.contenders
    if case.host:
        builders = {name: builders[name] for name in ("foveal", "pytorch")}
        builders["empty-op"] = partial(_empty_call, device)

    contenders: dict[str, Contender] = {}
    measurements: dict[str, Measurement] = {}
    for name, build in builders.items():
        if name not in ("foveal", "pytorch", *peers):
            continue
        try:
            contender = build()
            measurements[name] = _check(contender, device)
            contenders[name] = contender
        except NotApplicableError:
            continue
        except Exception as error:  # a peer may raise anything, and must not end the run
            measurements[name] = Measurement(failure=describe_failure(device, name, error))

    timer = measure.gpu_seconds if device.type == "cuda" else measure.wall_seconds
    calls = {name: contender.call for name, contender in contenders.items()}
    samples = (measure.host_seconds if case.host else timer)(calls, repeats, device)
    for name, seconds in samples.items():
        low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
        measurement = measurements[name]
        measurement.seconds = median / contenders[name].share
        measurement.spread = (high - low) / median
        measurement.rate = None if case.host else workload.work / measurement.seconds / UNITS[workload.unit]
        ours = measurements["foveal"].seconds  # foveal comes first
        measurement.ratio = measurement.seconds / ours if ours and name != "foveal" else None
    return Result(case.group, case.label, workload.unit, measurements)
