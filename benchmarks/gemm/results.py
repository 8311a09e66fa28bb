"""The GEMM results file: the latest run of each suite, one shape a line."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..home import CHECKOUT
from ..results import Run
from .shapes import Shape
from .suites import Match

FILE = CHECKOUT / "benchmarks/gemm/results.json"
FLOAT16 = "float16"  # among the errors: that of rounding the inputs


@dataclass
class Outcome:
    """One shape. A contender that failed, or gave a wrong result, has no rate."""

    shape: Shape
    rates: dict[str, float] = field(default_factory=dict)  # median GFLOP/s, zeros counted
    errors: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def fastest(self, names: tuple[str, ...]) -> float | None:
        return max((self.rates[name] for name in names if name in self.rates), default=None)

    def ratio(self, match: Match) -> float | None:
        ours, rival = self.rates.get(match.ours), self.fastest(match.rivals)
        return ours / rival if ours and rival else None


@dataclass
class Record:
    """One run of one suite."""

    run: Run
    rounds: int
    seed: int
    peak: float | None = None  # GFLOP/s in float32
    outcomes: list[Outcome] = field(default_factory=list)


def read(path: Path) -> dict[str, Record]:
    records = {}
    for name, data in json.loads(path.read_text()).items() if path.exists() else ():
        outcomes = [Outcome(Shape.parse(s), **fields) for s, fields in data["outcomes"].items()]
        records[name] = Record(**data | {"run": Run(**data["run"]), "outcomes": outcomes})
    return records


def write(path: Path, records: dict[str, Record]) -> None:
    def line(outcome: Outcome) -> str:
        fields = {key: value for key, value in vars(outcome).items() if value and key != "shape"}
        return f'  "{outcome.shape}": {json.dumps(fields)}'

    def entry(name: str, record: Record) -> str:
        head = json.dumps(asdict(record) | {"outcomes": {}}).removesuffix("}}")
        return f'"{name}": {head}\n' + ",\n".join(map(line, record.outcomes)) + "\n}}"

    path.write_text("{\n" + ",\n".join(entry(*item) for item in records.items()) + "\n}\n")
