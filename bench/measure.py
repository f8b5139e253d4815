"""Times calls and finds their peak memory."""

import itertools
import json
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

Calls = Mapping[str, Callable[[], object]]
Samples = dict[str, list[float]]

_FLUSH_BYTES = 256 << 20  # twice the largest L2 of any GPU
_HOST_BATCH = 50  # few enough that the GPU's queue never fills and stalls the host


def _schedule(calls: Calls, repeats: int) -> Iterator[str]:
    """Contenders take turns in a changing order, so that a drifting clock speed treats them alike."""
    order = random.Random(0)
    for _ in range(repeats):
        yield from order.sample(list(calls), len(calls))


def gpu_seconds(calls: Calls, repeats: int, device: torch.device) -> Samples:
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    events = []
    for name in _schedule(calls, repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.zero_()
        start.record()
        calls[name]()
        end.record()
        events.append((name, start, end))
    torch.cuda.synchronize()
    return {name: [start.elapsed_time(end) / 1e3 for n, start, end in events if n == name] for name in calls}


def wall_seconds(calls: Calls, repeats: int, device: torch.device, batch: int = 1) -> Samples:
    samples: Samples = {name: [] for name in calls}
    for name in _schedule(calls, repeats):
        call = calls[name]
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(batch):
            call()
        samples[name].append((time.perf_counter() - start) / batch)
    return samples


def host_seconds(calls: Calls, repeats: int, device: torch.device) -> Samples:
    return wall_seconds(calls, repeats, device, _HOST_BATCH)


def memory_bytes(call: Callable[[], object], device: torch.device) -> tuple[int, int]:
    """What a call takes from PyTorch's allocator: at its peak, and at its end, which is its results."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = call()
        peak, kept = torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
    else:
        # The CPU's allocator keeps no statistics, but it tells the profiler of each allocation.
        os.environ.setdefault("KINETO_LOG_LEVEL", "5")  # or it reports a missing GPU as an error
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
            result = call()
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "trace.json")
            profiler.export_chrome_trace(str(trace))
            events = [e for e in json.loads(trace.read_bytes())["traceEvents"] if e["name"] == "[memory]"]
        changes = (event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"]))
        held = list(itertools.accumulate(changes, initial=0))
        peak, kept = max(held), held[-1]
    del result
    return peak, kept
