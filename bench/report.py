"""Formats results, for a terminal and as Markdown."""

import itertools
import math

from .results import Measurement, Result, Run

_COLUMNS = "  {:<20}{:>10}{:>8}{:>9}{:>10}{:>9}{:>9}{:>8}  {}"


def _figure(value: float | None, suffix: str = "") -> str:
    """Three significant digits, with no exponent."""
    if value is None:
        return ""
    decimals = max(2 - math.floor(math.log10(value)), 0) if value else 0
    return f"{value:.{decimals}f}{suffix}"


def _time(seconds: float) -> str:
    return _figure(seconds * 1e6, " us") if seconds < 1e-4 else _figure(seconds * 1e3, " ms")


def _cells(m: Measurement) -> list[str]:
    """Time, spread, rate, peak, scratch and error."""
    if m.seconds is None:
        return ["failed", "", "", "", "", ""]
    memory = [f"{(size or 0) / 2**20:.0f}" for size in (m.peak_bytes, m.scratch_bytes)]
    error = "" if m.error is None else f"{m.error:.1e}" if m.error else "0"
    return [_time(m.seconds), f"{m.spread:.1%}", _figure(m.rate), *memory, error]


def setting_line(run: Run) -> str:
    return "; ".join(f"{name}: {value}" for name, value in run.setting.items())


def text_heading(result: Result) -> str:
    unit = "" if result.op == "host" else result.unit
    return _COLUMNS.format("", "time", "spread", unit, "peak MiB", "scratch", "error", "ratio", "").rstrip()


def text_rows(result: Result) -> str:
    return "\n".join(
        _COLUMNS.format(name, *_cells(m), _figure(m.ratio, "x"), m.failure or m.note).rstrip()
        for name, m in result.measurements.items()
    )


def _markdown_peer(m: Measurement | None) -> str:
    if m is None:
        return ""
    if m.seconds is None:
        return "failed"
    ratio = f" ({_figure(m.ratio, 'x')})" if m.ratio else ""
    return _time(m.seconds) + ratio + ("\\*" if m.note else "")


def markdown(run: Run) -> str:
    """A table for each operator, with a row for each case and a column for each peer."""
    lines = [setting_line(run) + "."]
    for op, group in itertools.groupby(run.results, lambda result: result.op):
        results = list(group)
        peers = list(dict.fromkeys(name for r in results for name in r.measurements if name != "foveal"))
        heading = ["Case", "foveal", "Spread", results[0].unit, "Peak MiB", "Scratch MiB", "Error", *peers]
        rows = [
            [
                r.case,
                *_cells(r.measurements["foveal"]),
                *(_markdown_peer(r.measurements.get(p)) for p in peers),
            ]
            for r in results
        ]
        used = [column for column in range(len(heading)) if any(row[column] for row in rows)]
        rule = ["---", *["--:"] * (len(heading) - 1)]
        lines += ["", f"### `{op}`", ""]
        lines += ["| " + " | ".join(row[column] for column in used) + " |" for row in (heading, rule, *rows)]
        notes = dict.fromkeys(f"{p}: {m.note}" for r in results for p, m in r.measurements.items() if m.note)
        if notes:
            lines += ["", f"\\* {'; '.join(notes)}."]
    return "\n".join(lines)
