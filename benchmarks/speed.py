"""Measures rates, start-up and memory, with the engines taking turns."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from statistics import median

from . import llama_cpp, processes
from .home import RANDOM
from .limits import Peaks, memory_budget
from .processes import Entrant, Worker
from .results import Figure
from .rows import ROWS, Precision, Row, Workload

WARM_UP = Workload(prompt=256, steps=2)


@dataclass(frozen=True)
class Contest:
    model: str
    engines: Sequence[str]
    threads: int
    rounds: int

    def entrants(self, row: Row) -> list[Entrant]:
        return [
            Entrant(engine, self.model, row.precision, self.threads)
            for engine in row.engines
            if engine in self.engines and (engine == "tilewright" or self.model != RANDOM)
        ]


def measure(contest: Contest, names: Sequence[str]) -> Iterator[Figure]:
    rows = {name: row for name, row in ROWS.items() if name in names}
    # One precision at a time, so that fewer models are in memory at once.
    precisions: tuple[Precision, ...] = "int8", "lossless"
    for precision in precisions:
        chosen = {name: row for name, row in rows.items() if row.precision == precision}
        yield from rates(
            contest, {name: row for name, row in chosen.items() if row.kind in ("prompt", "decode")}
        )
    for name, row in rows.items():
        if row.kind == "startup" and contest.model != RANDOM:  # which has no tokenizer
            yield from startup(contest, name)
        elif row.kind == "first-load":
            for entrant in contest.entrants(row):
                seconds = processes.first_load_seconds(entrant)
                yield Figure(contest.model, name, entrant.engine, [seconds])
        elif row.kind == "memory":
            yield from (memory(entrant, name) for entrant in contest.entrants(row))


def rates(contest: Contest, rows: dict[str, Row]) -> Iterator[Figure]:
    """Every engine runs a workload before any runs the next, so that drift hits them alike."""
    entrants = {row.work: contest.entrants(row) for row in rows.values()}
    samples: dict[tuple[Workload, Entrant], list[dict[str, float]]] = defaultdict(list)
    peaks: list[Peaks] = []
    with ExitStack() as stack:
        runners: dict[Entrant, Worker | llama_cpp.Bench] = {}
        for entrant in dict.fromkeys(entrant for group in entrants.values() for entrant in group):
            if entrant.engine == "llama.cpp":
                runners[entrant] = llama_cpp.Bench(entrant)  # it warms itself up
            else:
                runners[entrant] = stack.enter_context(processes.start(entrant))
                runners[entrant].rates(WARM_UP)
        for number in range(contest.rounds):
            if any(entrant.engine == "tilewright" for entrant in runners):
                peaks.append(measure_peaks())
            for work, group in entrants.items():
                for entrant in group[:: -1 if number % 2 else 1]:
                    sample = runners[entrant].rates(work)
                    samples[work, entrant].append(sample)
                    print(
                        f"{entrant.model} {entrant.precision} round {number + 1}, "
                        f"{work.sequences} x {work.prompt}: {entrant.engine} "
                        f"prompt {sample['prompt']:.0f}, decode {sample['decode']:.1f} tokens/s",
                        file=sys.stderr,
                    )
    for name, row in rows.items():
        for entrant in entrants[row.work]:
            values = [sample[row.kind] for sample in samples[row.work, entrant]]
            typical = median_peaks(peaks) if entrant.engine == "tilewright" else None
            yield Figure(contest.model, name, entrant.engine, values, peaks=typical)


def measure_peaks() -> Peaks:
    from tilewright.tuning import peaks

    found = peaks.measure()
    return Peaks(found.float32_flops, found.int16_ops, found.int8_ops, found.memory_bandwidth)


def median_peaks(rounds: list[Peaks]) -> Peaks:
    return Peaks(*(round(median(getattr(p, f.name) for p in rounds)) for f in fields(Peaks)))


def startup(contest: Contest, name: str) -> Iterator[Figure]:
    samples: dict[Entrant, list[float]] = {entrant: [] for entrant in contest.entrants(ROWS[name])}
    for _ in range(1 + contest.rounds):  # the first round warms the caches
        for entrant, seconds in samples.items():
            driver = llama_cpp if entrant.engine == "llama.cpp" else processes
            seconds.append(driver.startup_seconds(entrant))
    for entrant, seconds in samples.items():
        yield Figure(contest.model, name, entrant.engine, seconds[1:])


def memory(entrant: Entrant, name: str) -> Figure:
    """The peak of a fresh process that runs the row's workload once."""
    row = ROWS[name]
    figure = Figure(entrant.model, name, entrant.engine, [])
    if entrant.engine == "llama.cpp":
        figure.samples.append(llama_cpp.resident_bytes(entrant, row.work))
        return figure
    if entrant.engine == "tilewright":
        with processes.start(entrant) as worker:  # this one also warms the cache
            worker.rates(WARM_UP)
            figure.budget = memory_budget(row, **worker.ask("sizes"))
    with processes.start(entrant) as worker:
        worker.rates(row.work)
        figure.samples.append(processes.peak_resident(worker.child.pid))
    return figure
