"""What the search needs to know about a product, whichever kernel computes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.backends.cpu.isa import choose_isa
from tilewright.backends.cpu.microkernel import Microkernel
from tilewright.compiler.records import Records, Settings
from tilewright.hardware import processor
from tilewright.hardware.resources import thread_count

Point = dict[str, int]
"""Departures from the default, which is {}. Being relative, they carry over to other shapes."""

Knob = range | tuple[int, ...]
"""Steps up and down from the default, or choices in no order. Both include 0, the default."""


Machine = tuple[str, str, int]
"""Its name, its instruction set, and its threads or units."""


def this_processor() -> Machine:
    return processor.model_name(), choose_isa().name, thread_count()


class Stage(NamedTuple):
    """Knobs that are searched together, while the others keep their best values so far."""

    knobs: dict[str, Knob]
    compile_seconds: float = 0.0  # roughly, for each new point
    weight: float = 1.0  # its share of the time


class Candidate(NamedTuple):
    settings: Settings
    runs: Sequence[Callable[[], object]]  # one for each workload
    is_correct: Callable[[], bool]


class Problem(ABC):
    name: str  # the key of its record
    records: Records
    stages: Sequence[Stage]
    workloads: Sequence[int]  # their numbers of rows
    products: int = 1  # in one run
    features: Sequence[float]  # shapes that lie 1 apart behave noticeably differently
    cost: float  # an estimate of the time, up to a factor

    @abstractmethod
    def settings(self, point: Point) -> Settings:
        """Complete, so that points which come to the same thing are timed once."""

    @abstractmethod
    def candidate(self, settings: Settings) -> Candidate:
        """As a user would call it. Empty settings give the untuned kernel."""

    def save(self, settings: Settings) -> None:
        self.records.put(self.name, settings)


def scaled(value: int, steps: int) -> int:
    return max(round(value * 2.0**steps), 1)


def tile_knobs(default: Microkernel) -> dict[str, Knob]:
    """Register tiles with nearly as many sums as the default's, and longer turns of the loop."""
    sums = default.height * default.width(default.height)
    heights = range(2, min(default.dot.max_rows, default.isa.registers // 2) + 1)
    others = (h for h in heights if h != default.height and 3 * h * default.width(h) >= 2 * sums)
    return {"rows": (0, *(h for h in others if default.width(h) > 1)), "unroll": range(2)}


def tile_settings(default: Microkernel, point: Point) -> Settings:
    unroll = scaled(default.dot.unroll, point.get("unroll", 0))
    return {"rows": point.get("rows") or default.height, "unroll": unroll}
