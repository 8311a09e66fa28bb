"""The GPU results file: the latest outcome of each case, by its title."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from ..home import CHECKOUT
from ..results import Run

FILE = CHECKOUT / "benchmarks/gpu/results.json"


@dataclass
class Outcome:
    """One case. A contender with neither samples nor a failure was skipped for lack of time."""

    samples: dict[str, list[float]] = field(default_factory=dict)  # seconds, one for each round
    python: dict[str, float] = field(default_factory=dict)  # a call's seconds on the host
    failures: dict[str, str] = field(default_factory=dict)
    flops: float = 0
    bytes: float = 0
    run: Run | None = None

    def seconds(self, name: str) -> float | None:
        return median(self.samples[name]) if name in self.samples else None


def read(path: Path) -> dict[str, Outcome]:
    entries = json.loads(path.read_text()) if path.exists() else {}
    return {title: Outcome(**data | {"run": Run(**data["run"])}) for title, data in entries.items()}


def write(path: Path, outcomes: dict[str, Outcome]) -> None:
    lines = (f'"{title}": {json.dumps(asdict(outcome))}' for title, outcome in outcomes.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
