"""A device as the cost model sees it, whether it was measured or is known from a data sheet."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self


class Cache(NamedTuple):
    name: str
    size: int  # bytes that one thread can use
    total: int  # that all the threads can


class Stair(NamedTuple):
    """Bytes a second, when all threads go round and round a working set of `size` bytes."""

    size: int
    read: float
    update: float  # each byte is read and written back, and counts once


@dataclass(frozen=True)
class Usual:
    """Shares of the best rates. Those are roofs, but poor forecasts where a host is shared."""

    rates: Mapping[str, float] = field(default_factory=dict)  # by type, as Hardware has them
    memory: float = 1

    def compute(self, kind: str) -> float:
        return self.rates.get(kind) or self.rates.get("float32", 1)


@dataclass(frozen=True)
class Hardware:
    name: str
    threads: int  # or a GPU's units
    rates: Mapping[str, float]  # operations a second in matrix products, by the type multiplied
    stairs: Sequence[Stair]  # smallest first; the last is main memory
    caches: Sequence[Cache] = ()  # nearest first
    kernel_seconds: float = 0  # what a kernel takes that does nothing
    is_gpu: bool = False
    was_busy: bool = False  # whether its threads had to share cores while it was measured
    usual: Usual = field(default_factory=Usual)

    @property
    def memory_bandwidth(self) -> float:
        return self.stairs[-1].read

    def rate(self, kind: str) -> float:
        """A type with no instructions of its own is widened."""
        if kind not in self.rates and self.is_gpu and kind != "float16":
            return self.rate("float16")
        return self.rates.get(kind) or self.rates["float32"]

    def stair(self, working_set: float) -> Stair:
        """Between two measured sizes, the logarithms are interpolated."""
        index = bisect_left(self.stairs, working_set, key=lambda stair: stair.size)
        if index in (0, len(self.stairs)):
            return self.stairs[min(index, len(self.stairs) - 1)]
        near, far = self.stairs[index - 1 : index + 1]
        way = math.log(working_set / near.size, far.size / near.size)
        read, update = (a * (b / a) ** way for a, b in zip(near[1:], far[1:], strict=True))
        return Stair(round(working_set), read, update)

    def level(self, working_set: float) -> str:
        """The nearest cache that holds so many bytes."""
        return next((cache.name for cache in self.caches if working_set <= cache.total), "memory")

    def as_dict(self) -> dict[str, Any]:
        rows: dict[str, Any] = {"stairs": self.stairs, "caches": self.caches}
        return asdict(self) | {name: [row._asdict() for row in each] for name, each in rows.items()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        stairs = tuple(Stair(**row) for row in values["stairs"])
        caches = tuple(Cache(**row) for row in values["caches"])
        return replace(cls(**values), stairs=stairs, caches=caches, usual=Usual(**values["usual"]))


def smoothed(sizes: list[int], reads: list[float], updates: list[float]) -> tuple[Stair, ...]:
    """From measurements with the largest first. A smaller set can be no slower than a larger."""
    best = accumulate(reads, max), accumulate(updates, max)
    return tuple(map(Stair, sizes, *best, strict=True))[::-1]


def only_memory(bandwidth: float) -> tuple[Stair]:
    """For a device of which one bandwidth is known, which reads and writes share."""
    return (Stair(1 << 40, bandwidth, bandwidth / 2),)
