"""What `tw.profile` reports."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from tilewright.errors import InputError
from tilewright.hardware.description import Hardware
from tilewright.profiling import charts
from tilewright.profiling.advice import Advice, advise
from tilewright.profiling.document import BUSY, Block, Chart, Heading, Report, Table
from tilewright.profiling.kernels import METRICS, KernelProfile, kernel_profiles, under_roofs
from tilewright.profiling.names import source_line
from tilewright.profiling.timeline import save_timeline
from tilewright.profiling.timings import Heard
from tilewright.tuning import machine
from tilewright.units import amount, counted, digits, duration

SHOWN_KERNELS, SHOWN_ADVICE = 16, 5
PROVENANCE = {
    "measured": "times, waiting, and the machine's peaks and bandwidths",
    "counted": "FLOPs and bytes, from each kernel's operations, with each buffer once",
    "modelled": "the level that bytes come from, and so the roof; the bound; the savings",
}


@dataclass(repr=False)
class Profile(Report):
    """Times and counts are totals over `calls`."""

    name: str
    metric: str
    hardware: Hardware
    kernels: list[KernelProfile]  # in the metric's order
    advice: list[Advice]
    calls: Sequence[Heard]
    step_seconds: float  # in the calls of compiled programs
    seconds: float  # with the Python around them
    notes: list[str]

    @classmethod
    def of(
        cls, name: str, calls: Sequence[Heard], metric: str, around: float | None, notes: list[str]
    ) -> Self:
        """`around` is the seconds that were spent between the calls, if that is known."""
        if gpu := next((each.gpu for each in calls if each.gpu), None):
            calls, around = [each for each in calls if each.gpu is gpu], None  # the host runs ahead
        timings = [each.timing() for each in calls]
        if not (rows := kernel_profiles(calls, timings, machine.remembered(gpu))):
            raise InputError(f"{name} has run no kernel: its results were empty")
        rows, raised = under_roofs(rows)
        hardware = rows[0].hardware
        rows.sort(key=METRICS[metric], reverse=True)
        steps = sum(timing.whole for timing in timings)
        seconds = steps + (around or 0)
        outside = 0 if gpu else seconds - sum(row.seconds for row in rows)
        advice = advise(rows, seconds, outside)
        return cls(
            name,
            metric,
            hardware,
            rows,
            advice,
            calls,
            steps,
            seconds,
            notes + raised + [BUSY] * hardware.was_busy,
        )

    @property
    def title(self) -> str:
        return f"{self.name}, on {self.hardware.name}"

    @property
    def kernel_seconds(self) -> float:
        return sum(row.seconds for row in self.kernels)

    @property
    def flops(self) -> float:
        return sum(row.flops for row in self.kernels)

    @property
    def bytes(self) -> float:
        return sum(row.bytes for row in self.kernels)

    @property
    def flops_per_byte(self) -> float:
        return self.flops / self.bytes

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """A Chrome trace, which Perfetto opens."""
        save_timeline(self.calls, path)

    def blocks(self) -> Iterator[Block]:
        yield from self.findings()
        yield from provenance()

    def findings(self) -> Iterator[Block]:
        count, kernels = len(self.calls), self.kernel_seconds
        around = (self.seconds - self.step_seconds) / count
        outside = f", and {duration(around)} of Python around it" if around else ""
        yield (
            f"{counted(count, 'call')} of {duration(self.step_seconds / count)} each, "
            f"{kernels / self.step_seconds:.1%} of it in kernels{outside}. "
            f"The kernels do {amount(self.flops / kernels, 'FLOP/s')} and "
            f"{amount(self.bytes / kernels, 'B/s')}, at {digits(self.flops_per_byte)} FLOPs a byte."
        )
        yield from self.notes
        yield Chart("Time by kernel, coloured by its bound.", partial(charts.times, self.kernels))
        yield Chart(
            "The roofline. A kernel's number is its row in the table, its area is its time, and "
            "the tick above it is its own roof. Kernels with no FLOPs are left out.",
            partial(charts.roofline, self.hardware, self.kernels),
        )
        header = ">#,kernel,source,>runs,>each,>share,>FLOPs,>bytes,>FLOP/B,>FLOP/s,>B/s"
        header += ",>of roof,>waiting,bound"
        rows = [[str(number), *self._cells(row)] for number, row in enumerate(self.kernels, 1)]
        yield Table(header.split(","), rows, SHOWN_KERNELS)
        for number, (seconds, _, subject, text) in enumerate(self.advice[:SHOWN_ADVICE], 1):
            yield f"{number}. Save about {seconds / self.seconds:.0%} in {subject}: {text}"
        origins = dict.fromkeys(row.origin for row in self.kernels if row.origin)
        yield Table(
            ["source", "line"], [[str(each), source_line(each)] for each in origins], shown=0
        )

    def _cells(self, row: KernelProfile) -> list[str]:
        about = "~" * (not row.is_exact)
        return [
            row.name,
            str(row.origin or "-"),
            f"{row.runs:,}",
            duration(row.seconds / row.runs),
            f"{row.seconds / self.kernel_seconds:.1%}",
            *(about + amount(total / row.runs) for total in (row.flops, row.bytes)),
            digits(row.flops_per_byte),
            *(amount(total / row.seconds) for total in (row.flops, row.bytes)),
            f"{row.roof_share:.0%}",
            "" if row.measured_waiting is None else f"{row.waiting:.0%}",
            f"bandwidth of {row.level}" if row.bound == "bandwidth" else row.bound,
        ]

    def as_dict(self) -> dict[str, Any]:
        fields = "name runs seconds flops bytes flops_per_byte is_exact kind level bound"
        shares = "compute_share bandwidth_share roof_share"
        kernels = [
            {name: getattr(row, name) for name in f"{fields} {shares}".split()}
            | {"waiting": row.measured_waiting}
            | {"source": row.origin and row.origin._asdict() | {"text": source_line(row.origin)}}
            for row in self.kernels
        ]
        totals = "name metric seconds step_seconds kernel_seconds flops bytes notes"
        return {name: getattr(self, name) for name in totals.split()} | {
            "calls": len(self.calls),
            "kernels": kernels,
            "advice": [each._asdict() for each in self.advice],
            "hardware": self.hardware.as_dict(),
            "provenance": PROVENANCE,
        }


def provenance() -> Iterator[Block]:
    yield Heading("Where the figures come from")
    yield from (f"{kind.capitalize()}: {figures}." for kind, figures in PROVENANCE.items())
    yield "A count with ~ is expected, since it depends on indices or on a router's choices."
