"""The register tile: a few rows times a few vectors. Every GEMM, and attention, runs through it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.backends.cpu.builder import CACHE_LINE, Builder, Variable
from tilewright.backends.cpu.dots import DotStep, Panel, Sums
from tilewright.backends.cpu.targets.base import Isa
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div, round_up
from tilewright.formats.packed import Layout, Strides


class Rows(NamedTuple):
    start: Pointer
    stride: Int  # in bytes

    def at(self, row: Int, column: Int = 0) -> Pointer:
        return (self.start.view("int8") + row * self.stride).view(self.start.dtype) + column

    def moved(self, row: Int, column: Int = 0) -> "Rows":
        return Rows(self.at(row, column), self.stride)


def row_stride(dot: DotStep, depth: Int) -> Int:
    """For encoded rows. An odd number of cache lines keeps them out of each other's cache sets."""
    stride: Int = (ceil_div(dot.row_bytes(depth), CACHE_LINE) | 1) * CACHE_LINE
    return stride


class Panels(NamedTuple):
    start: Pointer  # to bytes
    strides: Strides


class Share(NamedTuple):
    """Panels to prefetch, of which this call takes one part in `among`."""

    start: Pointer
    among: Int = 1


class Strip(NamedTuple):
    """One call's work: `height` rows, times `columns` columns, over `depth`."""

    rows: Rows
    panels: Panels
    out: Rows
    height: Int
    columns: Int
    depth: Int
    prefetch: Share | Int  # a number is how many bytes to fetch ahead of each load
    accumulate: Int = 0  # whether to add to `out`


@dataclass(frozen=True)
class Microkernel:
    """Each sum runs over K in order, whatever the number of rows, so a row's bits never vary."""

    isa: Isa
    dot: DotStep
    layout: Layout
    # Unless these are set, memory must be padded to whole vectors.
    ragged_out: bool = False
    ragged_panels: bool = False
    # Zero leaves these to the instruction set and the dot step.
    rows: int = 0
    unroll: int = 0

    def __post_init__(self) -> None:
        assert self._turn_runs % self.layout.streams == 0, "a turn takes the same from each stream"

    def __call__(self, k: Builder, strip: Strip) -> None:
        """Sizes and strides that are Python numbers are compiled in."""
        # All heights are generated anyway, so one of them need not make a function of its own.
        k.outline(self._microkernel, strip._replace(height=k.value(strip.height)))

    @property
    def height(self) -> int:
        """The most rows in a tile."""
        return self.rows or min(self.isa.rows, self.dot.max_rows)

    @property
    def single_pass_height(self) -> int:
        """The most rows for which a panel is read only once."""
        heights = range(1, self.height + 1)
        return max(h for h in heights if self.width(h) * self.layout.lanes >= self.layout.panel)

    def width(self, height: int) -> int:
        """The most vectors in a tile. Few rows need many, to hide the instruction's latency."""
        spare = 1 + self.dot.spare_registers + self.layout.format.spare_registers
        return next(
            vectors
            for vectors in (16, 8, 4, 2, 1)
            if vectors <= ceil_div(self.layout.panel, self.layout.lanes)
            and height * vectors + min(height, vectors) + spare <= self.isa.registers
        )

    @property
    def _unroll(self) -> int:
        return self.unroll or self.dot.unroll

    @property
    def _turn_runs(self) -> int:
        return self.dot.depth * self._unroll // self.layout.run

    def _microkernel(self, k: Builder, strip: Strip) -> None:
        for height in range(1, self.height + 1):
            with k.when(k.value(strip.height).equals(height)):
                self._cross(k, strip, height)

    def _cross(self, k: Builder, strip: Strip, height: int) -> None:
        """Cover the columns with the widest tiles that fit, and the rest with narrower ones."""
        lanes, vectors = self.layout.lanes, self.width(height)
        fewest = max(self.dot.fewest_vectors, self.layout.format.fewest_vectors)
        columns = strip.columns if self.ragged_out else round_up(strip.columns, fewest * lanes)
        done: Int = 0
        # A masked tile can take the place of the narrowest, unless that is the only one.
        while vectors >= min(fewest << self.ragged_out, self.width(height)):
            stop = columns - columns % (vectors * lanes)
            if isinstance(stop, Value) or stop != done:
                with k.loop(done, stop, vectors * lanes) as left:
                    self._tile(k, strip, height, vectors, left, None)
            done, vectors = stop, vectors // 2
        if self.ragged_out:
            with k.loop(done, columns, fewest * lanes) as left:
                self._tile(k, strip, height, fewest, left, columns - left)

    def _tile(
        self, k: Builder, strip: Strip, height: int, vectors: int, left: Value, count: Value | None
    ) -> None:
        """`count` is the columns that remain, where they may not fill the tile."""
        layout, strides = self.layout, strip.panels.strides
        start = strip.panels.start + layout.offset(strides, 0, left)
        rows = [strip.rows.at(row).view("int8") for row in range(height)]
        turn_bytes = layout.offset(strides, self._turn_runs)
        loaded = count if self.ragged_panels else None

        def step(sums: Sums, turn: Value, number: Int) -> None:
            base, first = start + turn * turn_bytes, number * self.dot.depth // layout.run
            panel = Panel(lambda run: base + layout.offset(strides, first + run), layout, loaded)
            self.dot.step(k, sums, rows, panel, turn * self._unroll + number)

        steps = strip.depth // self.dot.depth
        turns, rest = steps // self._unroll, steps % self._unroll
        with self._sums(k, strip, height, vectors, left, count) as sums:
            with k.loop(0, turns) as turn:
                for line in self._prefetched(strip, vectors, left, turn, turns):
                    line.prefetch()
                for number in range(self._unroll):
                    step(sums, turn, number)
            if self._unroll > 1 and (isinstance(rest, Value) or rest):
                with k.loop(0, rest) as last:
                    step(sums, k.value(turns), last)

    def _prefetched(
        self, strip: Strip, vectors: int, left: Value, turn: Value, turns: Int
    ) -> list[Pointer]:
        """As many cache lines as one turn reads."""
        layout, strides, runs = self.layout, strip.panels.strides, self._turn_runs
        run_bytes = layout.run_bytes(vectors * layout.lanes)
        if isinstance(strip.prefetch, Share):
            # Whatever the tiles' widths, the fetches go through each stream in order.
            each, (start, among) = runs // layout.streams, strip.prefetch
            passed = layout.run_bytes(left) * each * turns // among
            start += passed + turn * (each * run_bytes // among)
            runs, run_bytes = layout.streams, each * run_bytes
        else:
            start = strip.panels.start + (layout.offset(strides, 0, left) + strip.prefetch)
            start += turn * layout.offset(strides, runs)
        lines = range(0, run_bytes, CACHE_LINE)
        return [start + layout.offset(strides, run) + line for run in range(runs) for line in lines]

    @contextmanager
    def _sums(
        self, k: Builder, strip: Strip, height: int, vectors: int, left: Value, count: Value | None
    ) -> Iterator[Sums]:
        """A tile of zeros, whose final values are stored in `out` or added to it."""
        lanes, accumulate = self.layout.lanes, k.value(strip.accumulate) > 0
        out = Rows(strip.out.start.view(self.dot.sum_type), strip.out.stride)
        places = [
            (out.at(row, left) + column, None if count is None else count - column)
            for row in range(height)
            for column in range(0, vectors * lanes, lanes)
        ]
        if self.dot.sums_in_memory:
            sums = [Variable(place, lanes) for place, _ in places]
            with k.when(~accumulate):
                for total in sums:
                    total.value = 0
        else:
            sums = [k.variable(k.value(0, self.dot.sum_type).splat(lanes)) for _ in places]
        yield [sums[start : start + vectors] for start in range(0, len(sums), vectors)]
        if not self.dot.sums_in_memory:
            with k.when(accumulate):
                for total, (place, valid) in zip(sums, places, strict=True):
                    total.value += place.load(lanes, valid)
            for total, (place, valid) in zip(sums, places, strict=True):
                place.store(total.value, valid)
