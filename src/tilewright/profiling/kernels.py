"""A profile's rows: measured times beside counted work, and what bounds each kernel."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tilewright.compiler import estimates
from tilewright.compiler.costs import Counting, KernelCost
from tilewright.compiler.fusion import Kernel
from tilewright.errors import InputError
from tilewright.hardware.description import Hardware, Stair, smoothed
from tilewright.ir.origins import Origin
from tilewright.profiling.names import kernel_name, origin_of
from tilewright.profiling.timings import Heard, Timing

STALLED = 2.5  # times as long as its arithmetic and its bytes would likely take
MINOR = 0.05  # of all the kernels' time


class Sample(NamedTuple):
    """One kernel of a plan, over calls with the same sizes. Times are totals."""

    kernel: Kernel
    cost: KernelCost
    runs: int
    seconds: float
    busy: float


@dataclass
class KernelProfile:
    """All the runs of kernels that have one name and one source line, as a model's layers do."""

    name: str
    origin: Origin | None
    samples: list[Sample] = field(repr=False)
    hardware: Hardware = field(repr=False)

    def __post_init__(self) -> None:
        self.runs = sum(sample.runs for sample in self.samples)
        self.seconds = sum(sample.seconds for sample in self.samples)
        self.waiting = max(1 - sum(sample.busy for sample in self.samples) / self.seconds, 0)
        self.flops, self.bytes = self.total(lambda c: c.flops), self.total(lambda c: c.bytes)
        self.is_exact = all(sample.cost.is_exact for sample in self.samples)
        floors = [
            np.multiply(estimates.floors(s.cost, self.hardware), s.runs) for s in self.samples
        ]
        self.compute_share, self.bandwidth_share = (np.sum(floors, 0) / self.seconds).tolist()
        if not self.is_exact:  # then it did less than was expected, if time allows no more
            excess = max(self.compute_share, 1), max(self.bandwidth_share, 1)
            self.flops, self.compute_share = self.flops / excess[0], self.compute_share / excess[0]
            self.bytes = self.bytes / excess[1]
            self.bandwidth_share = self.bandwidth_share / excess[1]

    def total(self, amount: Callable[[KernelCost], float]) -> float:
        return sum(sample.runs * amount(sample.cost) for sample in self.samples)

    @property
    def roof_share(self) -> float:
        return float(max(self.compute_share, self.bandwidth_share))

    @property
    def flops_per_byte(self) -> float:
        return self.flops / self.bytes if self.bytes else 0.0

    @property
    def kind(self) -> str:
        """The type that it multiplies in."""
        return next(iter(self.samples[0].cost.core.products), "float32")

    @property
    def level(self) -> str:
        """Where the bytes that take longest would come from."""
        times: Counter[str] = Counter()
        for sample in self.samples:
            for size, _, working_set, _ in sample.cost.accesses:
                seconds = sample.runs * size / self.hardware.stair(working_set).read
                times[self.hardware.level(working_set)] += seconds  # type: ignore[assignment]
        return max(times, key=times.__getitem__)

    @property
    def measured_waiting(self) -> float | None:
        """Neither a GPU nor the library's products say when their threads wait."""
        is_library = "kind" in self.samples[0].kernel.root.attributes
        return None if self.hardware.is_gpu or is_library else self.waiting

    @property
    def bound(self) -> str:
        likely = sum(
            np.multiply(estimates.likely_times(s.cost, s.kernel, self.hardware), s.runs)
            for s in self.samples
        )
        times = estimates.Likely(*np.ravel(likely))
        if self.seconds > STALLED * times.seconds:
            return "latency"
        return "compute" if times.compute > times.memory else "bandwidth"


METRICS: dict[str, Callable[[KernelProfile], float]] = {
    "time": lambda row: row.seconds,
    "flops": lambda row: row.flops,
    "bytes": lambda row: row.bytes,
    "flops_per_byte": lambda row: row.flops_per_byte,
    "flops_per_second": lambda row: row.flops / row.seconds,
    "bandwidth": lambda row: row.bytes / row.seconds,
    "roofline": lambda row: row.roof_share,
    "waiting": lambda row: row.waiting,
}


def checked_metric(metric: str) -> str:
    if metric not in [*METRICS]:
        raise InputError(f"the metric {metric!r} is not one of {', '.join(METRICS)}")
    return metric


def kernel_profiles(
    calls: Sequence[Heard], timings: Sequence[Timing], hardware: Hardware
) -> list[KernelProfile]:
    alike = defaultdict(list)
    for heard, timing in zip(calls, timings, strict=True):
        alike[heard.call.kind].append((heard, timing))
    groups: dict[tuple[str, Origin | None], list[Sample]] = defaultdict(list)
    for members in alike.values():
        _, sizes, _, caller = members[0][0].call
        for sample in _samples(members, hardware.is_gpu):
            groups[kernel_name(sample.kernel, sizes), origin_of(sample.kernel) or caller].append(
                sample
            )
    return [KernelProfile(*key, samples, hardware) for key, samples in groups.items()]


def _samples(members: Sequence[tuple[Heard, Timing]], on_gpu: bool) -> Iterator[Sample]:
    plan, sizes, *_ = members[0][0].call
    indices = [
        {node: np.frombuffer(values, np.int32) for node, values in heard.call.indices.items()}
        for heard, _ in members
    ]
    costs = Counting(plan, sizes, indices, on_gpu).kernels()
    totals = np.sum([timing[1:] for _, timing in members], axis=0).T.tolist()
    for kernel, cost, times in zip(plan.kernels, costs, totals, strict=True):
        if times[0]:
            yield Sample(kernel, cost, len(members), *times)


def under_roofs(rows: Sequence[KernelProfile]) -> tuple[list[KernelProfile], list[str]]:
    """A probe shows only the least that a machine can do. A kernel that does more shows more.

    A minor kernel more likely found its bytes in a cache, so it moves no roof that the others use.
    """
    hardware, notes, settled = rows[0].hardware, [], []
    minor = MINOR * sum(row.seconds for row in rows)
    for row in sorted(rows, key=lambda row: -row.seconds):
        row = replace(row, hardware=hardware)
        if row.bandwidth_share > 1 and row.seconds < minor:
            row = replace(row, samples=list(map(_cached, row.samples)))
        settled.append(row)
        if (factor := row.compute_share) > 1:
            kinds = {row.kind, "float32"}
            rates = {**hardware.rates, **{kind: hardware.rate(kind) * factor for kind in kinds}}
            hardware = replace(hardware, rates=rates)
            notes.append(f"{row.name} beat the {row.kind} peak, {_raised(factor)}.")
        if (factor := row.bandwidth_share) > 1:
            hardware = replace(hardware, stairs=_raised_stairs(row, factor))
            notes.append(f"{row.name} beat {row.level}'s bandwidth, {_raised(factor)}.")
    return [replace(row, hardware=hardware) for row in settled], notes


def _cached(sample: Sample) -> Sample:
    cost = sample.cost
    accesses = tuple(each._replace(working_set=cost.bytes) for each in cost.accesses)
    return sample._replace(cost=cost._replace(accesses=accesses))


def _raised(factor: float) -> str:
    return f"so that roof is raised by {factor - 1:.1%}"


def _raised_stairs(row: KernelProfile, factor: float) -> Sequence[Stair]:
    """Only at the levels that the kernel uses, and for reading only if it reads too fast too."""
    hardware, accesses = row.hardware, [a for s in row.samples for a in s.cost.accesses]
    levels = {hardware.level(a.working_set * near) for a in accesses for near in (0.5, 1, 2)}
    reading = row.total(lambda cost: estimates.memory_floors(cost, hardware)[0]) / row.seconds
    sizes, reads, updates = [], [], []
    for size, read, update in reversed(hardware.stairs):
        is_used = hardware.level(size) in levels or size == hardware.stairs[0].size
        sizes.append(size)
        reads.append(read * factor if is_used and reading > 1 else read)
        updates.append(update * factor if is_used else update)
    return smoothed(sizes, reads, updates)
