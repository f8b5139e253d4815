"""What a run records, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Measurement:
    """One implementation on one case. The figures are None if it failed."""

    seconds: float | None = None
    spread: float | None = None
    """The interquartile range over the median."""
    rate: float | None = None
    peak_bytes: int | None = None
    """Beyond the inputs."""
    scratch_bytes: int | None = None
    """Beyond the inputs and the outputs."""
    error: float | None = None
    ratio: float | None = None
    """Its time over foveal's."""
    note: str = ""
    failure: str = ""


@dataclass
class Result:
    op: str
    case: str
    unit: str
    measurements: dict[str, Measurement]


@dataclass
class Run:
    setting: dict[str, str]
    results: list[Result] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")

    @staticmethod
    def load(path: Path) -> "Run":
        saved = json.loads(path.read_bytes())
        run = Run(dict(saved["setting"]))
        for result in saved["results"]:
            measurements = {name: Measurement(**fields) for name, fields in result["measurements"].items()}
            run.results.append(Result(result["op"], result["case"], result["unit"], measurements))
        return run
