"""`tilewright probe`: the numbers to know about this machine."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from tilewright.backends.devices import open_gpu
from tilewright.errors import DeviceError
from tilewright.hardware.description import Cache, Hardware
from tilewright.profiling import charts
from tilewright.profiling.document import BUSY, Block, Chart, Heading, Report, Table
from tilewright.progress import Progress, silent
from tilewright.sizes import format_size
from tilewright.tuning import machine
from tilewright.tuning.probes import latency, patterns, system
from tilewright.tuning.probes.loops import scratch_memory
from tilewright.units import amount, counted, duration

SECONDS = 1.0  # for a typical probe
CLOSE = 2  # the factor within which a measured cache agrees with the system's


class FoundCache(NamedTuple):
    name: str
    measured: int | None
    reported: int | None
    seconds: float | None
    discrepancy: str  # why they differ, if they do


def compared(levels: list[latency.Level], reported: list[Cache], reach: int) -> list[FoundCache]:
    """Pairs each reported cache with the step nearest in size. `reach` is the largest set."""
    steps = {level.size: level.seconds for level in levels if level.size}
    if not reported:
        why = "The system lists no caches."
        return [FoundCache(f"L{n}", s, None, steps[s], why) for n, s in enumerate(steps, 1)]
    found = []
    for cache, following in zip_longest(reported, reported[1:]):
        own = [size for size in steps if not following or size**2 < cache.size * following.size]
        size = min(own, key=lambda size: max(size / cache.size, cache.size / size), default=None)
        seconds = steps[size] if size else None
        steps = {later: time for later, time in steps.items() if later > (size or 0)}
        found.append(FoundCache(cache.name, size, cache.size, seconds, _why(size, cache, reach)))
    return found


def _why(measured: int | None, cache: Cache, reach: int) -> str:
    if measured and cache.size / CLOSE <= measured <= cache.size * CLOSE:
        return ""
    if cache.size * CLOSE > reach:
        return f"The largest working set, {format_size(reach)}, is too small to show its end."
    if measured is None:
        return (
            "Latency shows no step of its own there: other programs fill it, or the TLB blurs it."
        )
    if measured > cache.size:
        return (
            "Its step came late. Other programs may have disturbed the readings, the next level "
            "may be nearly as quick, or a hypervisor may list another processor's caches."
        )
    return (
        "One thread gets only a part of it. Other cores share it, in a virtual machine also those "
        "of other guests; or it is cut into slices, of which a core uses the near ones."
    )


@dataclass(repr=False)
class Probe(Report):
    hardware: Hardware
    curve: list[latency.Point]
    caches: list[FoundCache]
    strides: dict[int, float]
    slowdowns: dict[str, float | None]
    scaling: list[patterns.Scaling]
    disk: system.Disk | None
    round_trips: dict[str, float]
    gpu: Hardware | None
    gpu_host: Any

    @property
    def title(self) -> str:
        return f"Numbers to know: {self.hardware.name}"

    def blocks(self) -> Iterator[Block]:
        cpu = self.hardware
        yield "Every figure is measured, and is the best of several runs unless it says median."
        yield from [BUSY] * cpu.was_busy
        yield Table(["what", ">measured", ""], [*_peaks(cpu), *self._memory(), *self._system()])
        yield from (f"{c.name}: {c.discrepancy}" for c in self.caches if c.discrepancy)
        yield Chart(
            "The cache staircase: latency. Dotted lines are the sizes that the system reports.",
            partial(charts.latencies, self.curve, cpu.caches),
        )
        yield Chart("The cache staircase: bandwidth.", partial(charts.bandwidths, cpu))
        yield Chart("The roofline.", partial(charts.roofline, cpu, []))
        yield Heading("Strides: one thread reads a float every so many bytes, from memory")
        yield Table(
            ["bytes", *(f">{stride}" for stride in self.strides)],
            [["each", *map(duration, self.strides.values())]],
        )
        yield Heading("Threads")
        one = self.scaling[0]
        rows = [
            [str(n), *_gain(flops, one.float32, "FLOP/s"), *_gain(read, one.memory, "B/s")]
            for n, flops, read in self.scaling
        ]
        yield Table([">threads", ">float32", ">gain", ">memory", ">gain"], rows)
        if self.gpu:
            yield Heading(f"GPU: {self.gpu.name}")
            yield Table(["what", ">measured", ""], [*_peaks(self.gpu), *self._transfers()])
            yield Chart("The GPU's bandwidth.", partial(charts.bandwidths, self.gpu))
            yield Chart("The GPU's roofline.", partial(charts.roofline, self.gpu, []))

    def _memory(self) -> Iterator[list[str]]:
        for name, measured, reported, seconds, _ in self.caches:
            said = f"the system reports {format_size(reported)}" if reported else ""
            yield [f"{name} size", format_size(measured) if measured else "not seen", said]
            if seconds:
                yield [f"{name} latency", duration(seconds), ""]
        yield ["memory latency", duration(self.curve[-1].seconds), "with the TLB's misses"]
        for name, factor in self.slowdowns.items():
            if factor:
                yield [name, f"{factor:.2f}x", _SLOWDOWNS[name][1]]

    def _system(self) -> Iterator[list[str]]:
        if disk := self.disk:
            cached = (
                "a drive or a host may cache it" if disk.is_uncached else "the system caches it"
            )
            yield ["disk, in sequence", amount(disk.sequential, "B/s"), f"one run; {cached}"]
            yield ["disk, at random", duration(disk.random_seconds), "median, for 4 KiB"]
        for protocol, seconds in self.round_trips.items():
            yield [f"{protocol} round trip", duration(seconds), "median, on loopback, from Python"]

    def _transfers(self) -> Iterator[list[str]]:
        yield ["host to GPU", amount(self.gpu_host.upload, "B/s"), "from pinned memory"]
        yield ["GPU to host", amount(self.gpu_host.download, "B/s"), ""]
        yield ["launch and wait", duration(self.gpu_host.launch_seconds), "from Python"]

    def as_dict(self) -> dict[str, Any]:
        return {
            "hardware": self.hardware.as_dict(),
            "latency": [point._asdict() for point in self.curve],
            "caches": [cache._asdict() for cache in self.caches],
            "stride_seconds": self.strides,
            "slowdowns": self.slowdowns,
            "scaling": [each._asdict() for each in self.scaling],
            "disk": self.disk and self.disk._asdict(),
            "round_trip_seconds": self.round_trips,
            "gpu": self.gpu and self.gpu.as_dict() | {"host": self.gpu_host._asdict()},
        }


def _gain(rate: float, alone: float, unit: str) -> tuple[str, str]:
    return amount(rate, unit), f"{rate / alone:.2f}x"


def _peaks(hardware: Hardware) -> Iterator[list[str]]:
    memory = hardware.memory_bandwidth
    for kind, rate in hardware.rates.items():
        ridge = f"needs {counted(round(rate / memory), 'operation')} for each byte from memory"
        yield [f"{kind} peak", amount(rate, "OP/s"), ridge]
    for cache in hardware.caches:
        read = hardware.stair(cache.total / 4).read
        yield [f"{cache.name} bandwidth", amount(read, "B/s"), "reading a quarter of it"]
    yield ["memory bandwidth", amount(memory, "B/s"), "reading"]
    yield ["updating in place", amount(hardware.stairs[-1].update, "B/s"), "each byte counted once"]
    if usual := hardware.usual.rates:
        for name, share in ("peaks", fmean(usual.values())), ("bandwidth", hardware.usual.memory):
            yield [f"usual share of the {name}", f"{share:.0%}", "plans are made from this"]
    how = "in a graph" if hardware.is_gpu else "median; all threads meet once"
    yield ["an empty kernel", duration(hardware.kernel_seconds), how]


_SLOWDOWNS: dict[str, tuple[Callable[..., float | None], str]] = {
    "misalignment": (patterns.misalignment, "as long, for a vector that straddles two lines of L1"),
    "reading backwards": (patterns.backwards, "as long, from memory"),
    "false sharing": (patterns.false_sharing, "as long, median, for two counters in one line"),
}


def probe(
    device: str | None = None,
    disk: str | os.PathLike[str] | None = None,
    network: bool = False,
    progress: Progress = silent,
) -> Probe:
    """`disk` is a folder for a scratch file. By default any GPU that is found is measured too."""
    gpu, done = _found_gpu() if device is None else open_gpu(device), iter(range(7))

    def step() -> None:
        progress("Measuring", next(done), 6)

    step()
    reads = None if disk is None else system.disk(Path(disk).expanduser(), SECONDS)
    trips = {name: system.round_trip(name, SECONDS / 2) for name in ("TCP", "UDP") if network}
    step()
    cpu = machine.measure(seconds=6 * SECONDS)
    step()
    curve = latency.curve(memory := scratch_memory(), 4 * SECONDS)
    caches = compared(latency.levels(curve), list(cpu.caches), curve[-1].size)
    step()
    strides = patterns.strides(memory, SECONDS)
    slowdowns = {name: run(memory, SECONDS / 2) for name, (run, _) in _SLOWDOWNS.items()}
    step()
    scaling = patterns.scaling(memory, 2 * SECONDS)
    cpu = replace(cpu, was_busy=cpu.was_busy or machine.is_busy())
    step()
    on_device = None, None
    if gpu:
        from tilewright.tuning.probes import on_gpu

        on_device = machine.measure(gpu), on_gpu.host(gpu)  # type: ignore[assignment]
    step()
    return Probe(cpu, curve, caches, strides, slowdowns, scaling, reads, trips, *on_device)


def _found_gpu() -> Any:
    try:
        return open_gpu("cuda") if find_spec("triton") else None
    except DeviceError:
        return None
