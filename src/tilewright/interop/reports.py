"""What ran where, in models that `torch.compile` gave to Tilewright."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple


class Fallback(NamedTuple):
    """An operation that PyTorch ran."""

    operation: str
    reason: str
    source: str  # the model's file and line, where PyTorch has kept them


@dataclass(eq=False)
class Report:
    seconds: float = 0.0  # of the whole block
    kernel_seconds: float = 0.0
    operations: Counter[str] = field(default_factory=Counter)  # PyTorch's, in our kernels
    fallbacks: dict[Fallback, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Each with the seconds of each of its calls."""

    @property
    def share(self) -> float:
        """Of the time, in Tilewright's kernels."""
        return self.kernel_seconds / self.seconds

    def __str__(self) -> str:
        calls = sum(map(len, self.fallbacks.values()))
        lines = [
            f"{self.share:.1%} of {1e3 * self.seconds:,.1f} ms in Tilewright's kernels: "
            f"{self.operations.total():,} operations, and {calls:,} in PyTorch"
        ]
        for what, times in sorted(self.fallbacks.items(), key=lambda pair: -sum(pair[1])):
            place = f" ({what.source})" * bool(what.source)
            cost = f"{1e3 * sum(times):9.2f} ms {len(times):5,} x"
            lines.append(f"{cost} {what.operation}: {what.reason}{place}")
        return "\n".join(lines)


open_reports: list[Report] = []  # for all threads, as PyTorch has its own for backward passes


def record(fallback: Fallback, start: float) -> None:
    seconds = perf_counter() - start
    for each in open_reports:
        each.fallbacks[fallback].append(seconds)


@contextmanager
def report() -> Iterator[Report]:
    """Records the compiled models that run in the block. Call them once before, to compile."""
    open_reports.append(own := Report())
    start = perf_counter()
    try:
        yield own
    finally:
        own.seconds = perf_counter() - start
        open_reports.remove(own)
