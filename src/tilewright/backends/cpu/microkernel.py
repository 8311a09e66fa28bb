"""The register tile: a few rows times one panel. Every GEMM, and attention, runs through it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from tilewright.backends.cpu.builder import Builder, Variable
from tilewright.backends.cpu.dots import DotStep, Panel, Sums
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div
from tilewright.formats import Format
from tilewright.ir.types import ITEM_BYTES

CACHE_LINE = 64


@dataclass(frozen=True)
class Microkernel:
    """Each sum runs over K in order, whatever the number of rows, so a row's bits never vary."""

    dot: DotStep
    format: Format
    vectors: int  # of columns
    step_bytes: int  # of the panel, per step
    run_bytes: int  # of the panel, per run
    out_stride: int  # in elements
    row_stride: int | None  # in bytes; None where it is known only at run time

    @classmethod
    def for_panels(cls, isa: Isa, format: Format) -> Self:
        """For packed weights. The sums of each row lie together."""
        dot, layout = isa.dot(format), isa.layout(format)
        row_bytes = layout.panel * ITEM_BYTES[format.dtype]
        vectors = layout.panel // isa.lanes
        return cls(
            dot, format, vectors, row_bytes * dot.depth, row_bytes * layout.run, layout.panel, None
        )

    def __call__(
        self,
        k: Builder,
        *,
        count: Int,
        rows: Pointer,
        panel: Pointer,
        steps: Int,
        out: Pointer,
        prefetch: Pointer,
        prefetch_share: Int = 1,
        row_stride: Int = 0,
        accumulate: Int = 0,
    ) -> None:
        """Multiply `count` rows, at most `height`, by a panel, and store or add the sums.

        Meanwhile fetch as many bytes from `prefetch` as the panel has, divided by the share.
        """
        parameters = f"int64 int8* int8* int64 {self.dot.sum_type}* int8* int64 int64 int64"
        name = k.module.shared(self, parameters, self._microkernel)
        pace = self.step_bytes * self.dot.unroll // prefetch_share
        k.call(name, count, rows, panel, steps, out, prefetch, pace, row_stride, accumulate)

    def height(self, isa: Isa) -> int:
        return min(isa.rows, self.dot.max_rows)

    def tile_vectors(self, isa: Isa, rows: int) -> int:
        """The widest register tile for so many rows. Few rows need many sums to hide latency."""
        budget = isa.registers - 1 - self.dot.spare_registers - self.format.spare_registers
        widths = (1 << bit for bit in range(4, 0, -1))
        return min(self.vectors, next(v for v in widths if rows * v + min(rows, v) <= budget))

    def _microkernel(
        self,
        k: Builder,
        count: Value,
        first_row: Pointer,
        start: Pointer,
        steps: Value,
        out: Pointer,
        prefetch: Pointer,
        pace: Value,
        row_stride: Value,
        accumulate: Value,
    ) -> None:
        for height in range(1, self.height(k.isa) + 1):
            with k.when(count.equals(height)):
                rows = [first_row + row * (self.row_stride or row_stride) for row in range(height)]
                width = self.tile_vectors(k.isa, height)
                passes = ceil_div(self.vectors, width)
                ahead = _Prefetcher(k, prefetch, pace, self.step_bytes * self.dot.unroll, passes)
                for first in range(0, self.vectors, width):
                    vectors = range(first, min(first + width, self.vectors))
                    panel = Panel(start, self.format, self.run_bytes, vectors)
                    with self._sums(k, out, height, vectors, accumulate > 0) as sums:
                        self._walk(k, sums, rows, panel, steps, ahead)

    @contextmanager
    def _sums(
        self, k: Builder, out: Pointer, height: int, vectors: range, accumulate: Value
    ) -> Iterator[Sums]:
        """A tile that starts at zero, or at what `out` holds, and is stored there at the end."""
        places = [
            Variable(out + row * self.out_stride + vector * k.lanes, k.lanes)
            for row in range(height)
            for vector in vectors
        ]
        in_memory = self.dot.sums_in_memory
        sums = places if in_memory else [k.variable(k.zeros(out.dtype)) for _ in places]
        with k.when(~accumulate if in_memory else accumulate):
            for total, place in zip(sums, places, strict=True):
                total.value = 0 if in_memory else place.value
        yield [sums[start : start + len(vectors)] for start in range(0, len(sums), len(vectors))]
        if not in_memory:
            for total, place in zip(sums, places, strict=True):
                place.value = total.value

    def _walk(
        self,
        k: Builder,
        sums: Sums,
        rows: list[Pointer],
        panel: Panel,
        steps: Value,
        ahead: "_Prefetcher",
    ) -> None:
        unroll = self.dot.unroll
        whole = steps - steps % unroll
        with k.loop(0, whole, unroll) as step:
            ahead.advance()
            for offset in range(unroll):
                self.dot.step(k, sums, rows, panel, step + offset)
        if unroll > 1:
            with k.loop(whole, steps) as step:
                self.dot.step(k, sums, rows, panel, step)


class _Prefetcher:
    """Spreads the fetching of `most` bytes a turn, at `pace` bytes a turn, over several passes."""

    def __init__(self, k: Builder, start: Pointer, pace: Value, most: int, passes: int) -> None:
        self._k, self._address = k, k.variable(start.address)
        self._pace, self._most = pace // passes, most // passes

    def advance(self) -> None:
        for line in range(0, self._most, CACHE_LINE):
            (self._k.pointer(self._address.value, "int8") + line).prefetch()
        self._address.value += self._pace
