"""The register tile: a few rows times one panel. Every GEMM, and attention, runs through it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.backends.cpu.builder import CACHE_LINE, Builder, Variable
from tilewright.backends.cpu.dots import DotStep, Panel, Sums
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div
from tilewright.formats.packed import Layout
from tilewright.ir.types import ITEM_BYTES


@dataclass(frozen=True)
class Microkernel:
    """Each sum runs over K in order, whatever the number of rows, so a row's bits never vary."""

    isa: Isa
    dot: DotStep
    layout: Layout
    out_stride: int  # in elements
    # Sizes that are compiled in; None where they are known only at run time.
    depth: int | None = None
    row_stride: int | None = None  # in bytes
    stream_stride: int = 0  # in bytes

    def __post_init__(self) -> None:
        runs = self._turn_depth // self.layout.run
        assert runs % self.layout.streams == 0, "a turn must take the same from every stream"

    @property
    def height(self) -> int:
        """The most rows in a tile."""
        return min(self.isa.rows, self.dot.max_rows)

    @property
    def single_pass_height(self) -> int:
        """The most rows for which the panel is read only once."""
        return max(rows for rows in range(1, self.height + 1) if len(self._passes(rows)) == 1)

    def __call__(
        self,
        k: Builder,
        *,
        count: Int,
        rows: Pointer,
        panel: Pointer,
        out: Pointer,
        prefetch: Pointer,
        prefetch_share: Int = 1,
        depth: Int = 0,
        row_stride: Int = 0,
        accumulate: Int = 0,
    ) -> None:
        """Multiply `count` rows, at most `height`, by a panel, and store or add the sums.

        Meanwhile fetch a share of the panel at `prefetch`.
        """
        parameters = f"int64 int8* int8* {self.dot.sum_type}* int8* int64 int64 int64 int64"
        name = k.module.shared(self, parameters, self._microkernel)
        pace = self._turn_bytes // prefetch_share
        k.call(name, count, rows, panel, out, prefetch, pace, depth, row_stride, accumulate)

    @property
    def _turn_depth(self) -> int:
        return self.dot.depth * self.dot.unroll

    @property
    def _turn_bytes(self) -> int:
        """How far one turn of the loop moves along each stream."""
        return self._offset(self._turn_depth // self.layout.run)

    def _offset(self, run: int) -> int:
        index, stream = divmod(run, self.layout.streams)
        run_bytes = self.layout.panel * self.layout.run * ITEM_BYTES[self.layout.format.dtype]
        return stream * self.stream_stride + index * run_bytes

    def _passes(self, rows: int) -> list[range]:
        """The panel's vectors, in the widest tiles that fit. Few rows need many to hide latency."""
        spare = 1 + self.dot.spare_registers + self.layout.format.spare_registers
        fitting = (
            v for v in (16, 8, 4, 2) if rows * v + min(rows, v) + spare <= self.isa.registers
        )
        width, vectors = next(fitting), range(ceil_div(self.layout.panel, self.isa.lanes))
        return [vectors[first : first + width] for first in vectors[::width]]

    def _microkernel(
        self,
        k: Builder,
        count: Value,
        first_row: Pointer,
        panel: Pointer,
        out: Pointer,
        prefetch: Pointer,
        pace: Value,
        depth: Value,
        row_stride: Value,
        accumulate: Value,
    ) -> None:
        for height in range(1, self.height + 1):
            with k.when(count.equals(height)):
                rows = [first_row + row * (self.row_stride or row_stride) for row in range(height)]
                passes, ahead = self._passes(height), k.variable(prefetch.address)
                most = self._turn_bytes // len(passes)

                def fetch(
                    most: int = most, ahead: Variable = ahead, passes: int = len(passes)
                ) -> None:
                    for stream in range(self.layout.streams):
                        for line in range(0, most, CACHE_LINE):
                            (
                                k.pointer(ahead.value, "int8") + self._offset(stream) + line
                            ).prefetch()
                    ahead.value += pace // passes

                for vectors in passes:
                    with self._sums(k, out, height, vectors, accumulate > 0) as sums:
                        self._walk(k, sums, rows, panel, vectors, self.depth or depth, fetch)

    @contextmanager
    def _sums(
        self, k: Builder, out: Pointer, height: int, vectors: range, accumulate: Value
    ) -> Iterator[Sums]:
        """A tile of zeros, whose final values are stored in `out` or added to it."""
        places = [
            Variable(out + row * self.out_stride + vector * k.lanes, k.lanes)
            for row in range(height)
            for vector in vectors
        ]
        if self.dot.sums_in_memory:
            sums = places
            with k.when(~accumulate):
                for place in places:
                    place.value = 0
        else:
            sums = [k.variable(k.zeros(out.dtype)) for _ in places]
        yield [sums[start : start + len(vectors)] for start in range(0, len(sums), len(vectors))]
        if sums is not places:
            with k.when(accumulate):
                for total, place in zip(sums, places, strict=True):
                    total.value += place.value
            for total, place in zip(sums, places, strict=True):
                place.value = total.value

    def _walk(
        self,
        k: Builder,
        sums: Sums,
        rows: list[Pointer],
        start: Pointer,
        vectors: range,
        depth: Int,
        fetch: Callable[[], None],
    ) -> None:
        def step(turn: Int, offset: int) -> None:
            first = offset * self.dot.depth // self.layout.run
            base = start + turn * self._turn_bytes
            panel = Panel(base, self.layout.format, vectors, lambda run: self._offset(first + run))
            self.dot.step(k, sums, rows, panel, k.value(turn * self.dot.unroll + offset))

        turns, rest = depth // self._turn_depth, depth % self._turn_depth // self.dot.depth
        with k.loop(0, turns) as turn:
            fetch()
            for offset in range(self.dot.unroll):
                step(turn, offset)
        for offset in range(rest if isinstance(rest, int) else self.dot.unroll - 1):
            with k.when(rest > offset):
                step(turns, offset)
