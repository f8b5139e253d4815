"""Times a layer's training step over one causal sequence, part by part, beside the best peers' parts."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

import torch

from .. import runner
from ..cases import KI
from ..patterns import OVERLAPS
from ..workload import relative_error
from . import report, steps
from .clock import Clock
from .inputs import MODELS, Inputs
from .report import Row, Timing

PATTERNS = ("chance", *OVERLAPS)
_DEFAULT_PATTERNS = ["chance", "overlap90"]
CONTENDERS: dict[str, Callable[[Inputs], steps.Step]] = {
    "foveal": steps.ours,
    "deterministic": partial(steps.ours, deterministic=True),
    "loss-returned": partial(steps.ours, returns_loss=True),
    "no-loss": partial(steps.ours, with_loss=False),
    "peers": steps.Peers,
    "peers-fused": partial(steps.Peers, fused_target=True),
}
_CHECKED_TOKENS = 8 * KI


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.layer", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), help="default: cuda where PyTorch sees a GPU")
    add("--model", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    add("--tokens", nargs="+", type=int, default=[8 * KI, 32 * KI, 128 * KI], help="default: %(default)s")
    add("--pattern", nargs="+", choices=PATTERNS, default=_DEFAULT_PATTERNS, help="default: %(default)s")
    add("--beside", nargs="*", choices=list(CONTENDERS)[1:], help="default: all that are installed")
    add("--repeats", type=int, default=3, help="timed steps (default: %(default)s)")
    add("--json", type=Path, default=Path("layer.json"), metavar="FILE", help="default: %(default)s")
    add("--markdown", action="store_true", help="print the run saved in --json as Markdown, and run nothing")
    add("--plot", type=Path, metavar="FILE", help="draw that run as an SVG, and run nothing")
    return parser


def _applies(name: str, x: Inputs, pattern: str) -> bool:
    if name == "peers-fused":
        return x.model.topk > 0 and x.model.heads <= 64
    if name in ("no-loss", "loss-returned"):
        return x.model.topk > 0
    return name != "deterministic" or pattern == "chance"


def _attempt(name: str, device: torch.device, action: Callable[[], Timing]) -> Timing:
    try:
        return action()
    except Exception as error:  # a peer may raise anything, and must not end the run
        return Timing(failure=runner.describe_failure(device, name, error))


def _check(x: Inputs, names: list[str]) -> dict[str, Timing]:
    """Compares each contender with foveal, which also warms them up."""
    if x.model.topk:
        x.steer(None)
    want = steps.ours(x)(Clock(x.device))

    def compare(name: str) -> Timing:
        got = CONTENDERS[name](x)(Clock(x.device))
        pairs = ((torch.cat(got[key]).detach(), want[key][0].detach()) for key in got.keys() & want.keys())
        return Timing(difference=max(relative_error(pair) for pair in pairs))

    return {n: _attempt(n, x.device, partial(compare, n)) for n in names if _applies(n, x, "chance")}


def _reserve(x: Inputs) -> None:
    """Has the allocator take all that a step needs as one block, so that no step waits for the driver."""
    if x.device.type == "cuda":
        torch.cuda.empty_cache()
        size = min(2 * x.nbytes + (4 << 30), torch.cuda.mem_get_info()[0] - (1 << 30))
        torch.empty(size, dtype=torch.uint8, device=x.device)


def _time(name: str, x: Inputs) -> Timing:
    on_gpu = x.device.type == "cuda"
    before = torch.cuda.memory_allocated() if on_gpu else 0
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    step = CONTENDERS[name](x)
    clock = Clock(x.device)
    step(clock)
    return Timing(clock.stop(), x.nbytes + torch.cuda.max_memory_allocated() - before if on_gpu else 0)


def _take_turns(checks: dict[str, Timing], x: Inputs, repeats: int) -> dict[str, Timing]:
    """Each contender's median step. A GPU that has idled runs faster for a while, so one step is untimed."""
    runs: dict[str, list[Timing]] = {name: [check] if check.failure else [] for name, check in checks.items()}
    for name in ["foveal", *[*checks] * repeats]:
        if not any(run.failure for run in runs[name]):
            runs[name].append(_attempt(name, x.device, partial(_time, name, x)))
    medians = {}
    for name, timed in runs.items():
        median = (
            timed[-1]
            if timed[-1].failure
            else sorted(timed[-repeats:], key=attrgetter("seconds"))[(repeats - 1) // 2]
        )
        medians[name] = replace(median, difference=checks[name].difference)
    return medians


def _rows(model: str, args: argparse.Namespace, names: list[str], device: torch.device) -> Iterator[Row]:
    torch.manual_seed(0)
    checks = _check(Inputs(MODELS[model], min(*args.tokens, _CHECKED_TOKENS), device), names)
    for tokens in args.tokens:
        if device.type == "cuda":
            torch.cuda.empty_cache()
        x = Inputs(MODELS[model], tokens, device)
        chance = 0.0
        if x.model.topk:
            chance = x.steer(None)
        _reserve(x)
        for pattern in filter(args.pattern.__contains__, PATTERNS):
            if pattern != "chance" and (not x.model.topk or OVERLAPS[pattern] <= chance):
                continue
            overlap = x.steer(OVERLAPS[pattern]) if pattern != "chance" else chance if x.model.topk else None
            wanted = {name: check for name, check in checks.items() if _applies(name, x, pattern)}
            yield Row(model, tokens, pattern, overlap, _take_turns(wanted, x, args.repeats))
        del x


def _run(args: argparse.Namespace, names: list[str], device: torch.device, setting: dict[str, str]) -> int:
    started, rows = time.perf_counter(), []
    print("; ".join(f"{name}: {value}" for name, value in setting.items()))
    print(report.text([report.HEADING]))
    for model in args.model:
        for row in _rows(model, args, names, device):
            rows.append(row)
            print(report.text(row.cells()), flush=True)
            report.save(args.json, setting, rows)  # so that an interrupted run keeps what it has
    notes = (
        f"{row.model}, {name}: {t.failure or f'{t.difference:.1e} from foveal'}"
        for row in rows
        for name, t in row.timings.items()
        if t.failure or name.startswith("peers")
    )
    print(
        "", *dict.fromkeys(notes), f"Saved {args.json} after {time.perf_counter() - started:.0f} s", sep="\n"
    )
    return int(any(row.timings["foveal"].failure for row in rows))


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.markdown or args.plot:
        try:
            setting, rows = report.load(args.json)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot read a saved run from {args.json}: {type(error).__name__}: {error}")
        if args.markdown:
            print(report.markdown(rows))
        if args.plot:
            from .plot import draw  # matplotlib is optional

            draw(setting, rows, args.plot)
        return 0

    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")
    if min(args.tokens) < 128 or args.repeats < 1:
        parser.error(
            f"--tokens must be 128 or more and --repeats 1 or more, got {args.tokens} and {args.repeats}"
        )
    with_peers = device.type == "cuda" and all(map(find_spec, steps.PEER_MODULES))
    names = [name for name in CONTENDERS if with_peers or not name.startswith("peers")]
    names = names if args.beside is None else ["foveal", *args.beside]
    peers = ["flashmla", "cudnn", "deepgemm+flashinfer"] if with_peers else []
    setting = runner.describe_setting(device, peers, args.repeats)
    try:
        report.save(args.json, setting, [])
    except OSError as error:
        parser.error(f"cannot write {args.json}: {error.strerror}")
    return _run(args, names, device, setting)


if __name__ == "__main__":
    sys.exit(main())
