"""The map kernel's ways with a reduction that is its result.

Memory delivers several sequences side by side much faster than one, so all of them read a few.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.backends.cpu.builder import Variable
from tilewright.backends.cpu.frame import Frame, Sizes, Stage, Template, Tile, product
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.lines import TILE_ELEMENTS, Column, Index, Line, Lines, Reducer, narrow
from tilewright.backends.cpu.nest import Span
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div, maximum, minimum, round_up
from tilewright.compiler.fusion import (
    LONG_REDUCTION,
    MOST_PARTS,
    Kernel,
    is_long,
    may_part,
    reduces_rows,
)
from tilewright.compiler.strides import extents, unravel
from tilewright.ir.ops import GATHERS, REDUCTIONS, Kind
from tilewright.ir.types import volume

TOTALS = 2048  # columns that are reduced at once, with their totals in L1
PART_ROWS = 128  # the fewest in a part, so that joining costs little
STREAMS = 4
LINES = 3  # that are reduced side by side, with their totals in registers
LIGHT_NODES = 4  # the most in an expression whose code is repeated for each of those


def template(kernel: Kernel, isa: Isa) -> Template | None:
    if kernel.root.op not in REDUCTIONS:
        return None
    # These can start at any column, and need no pass of their own.
    others = (node.op for node in kernel.nodes[:-1] if node.kind is Kind.LINE)
    if not {*GATHERS, "arange"}.issuperset(others) and not reduces_rows(kernel.root):
        return None
    if reduces_rows(kernel.root) or (is_long(kernel.root) and not _shares_a_vector(kernel)):
        return InParts(kernel, isa)
    return SideBySide(kernel, isa) if _is_light(kernel) else None


def _shares_a_vector(kernel: Kernel) -> bool:
    """Whether it is a matrix times a vector, which lines side by side read once."""
    lines, _ = volume(kernel.root.type.shape)
    return "is_product" in kernel.root.attributes and lines >= 8 * LINES and _is_light(kernel)


def _is_light(kernel: Kernel) -> bool:
    return sum(node.kind not in (Kind.VIEW, Kind.LITERAL) for node in kernel.nodes) <= LIGHT_NODES


class SideBySide(Template):
    """Along many lines, which are taken from a few distant places at once."""

    def stages(self) -> list[Stage]:
        return [Stage(self._count, self._reduce)]

    def _geometry(self, frame: Frame) -> tuple[Int, Int]:
        """The lines in each of the places, and how many of those a tile takes."""
        *outer, width = frame.shape(self.kernel.root.operands[0])
        return product(outer) // LINES, maximum(TILE_ELEMENTS // (LINES * width + 1), 1)

    def _count(self, frame: Frame) -> Int:
        """The lines that are left over have a tile each."""
        count: Int = ceil_div(*self._geometry(frame))
        return count + product(frame.shape(self.kernel.root)) % LINES

    def _reduce(self, frame: Frame, tile: Tile) -> None:
        k, (source,), (each, step) = frame.k, self.kernel.root.operands, self._geometry(frame)
        (*outer, width), reducer = frame.shape(source), Reducer(frame, self.kernel.root)

        def reduce(*places: Value) -> None:
            lines = (Lines(frame).line(source, unravel(flat, outer)) for flat in places)
            for flat, total in zip(places, reducer.along(*lines), strict=True):
                frame.out[flat] = total.astype(frame.out.dtype)

        narrow(k, [width])
        with k.loop(tile.number * step, minimum((tile.number + 1) * step, each)) as flat:
            reduce(*(flat + place * each for place in range(LINES)))
        with k.when((spare := tile.number - ceil_div(each, step)) >= 0):
            reduce(LINES * each + spare)


class _Tiles(NamedTuple):
    lines: Int  # of the result, in each tile
    down: Int
    parts: Int
    across: Int


class InParts(Template):
    """Across lines, or along lines that are too few to share out.

    A long axis is reduced in parts, which a second stage joins. Their number depends on the shapes
    alone, so the thread count changes no bit.
    """

    @property
    def _axis(self) -> int:
        return int(self.kernel.root.attributes["axis"])

    @property
    def _streams(self) -> int:
        return STREAMS if _is_light(self.kernel) and may_part(self.kernel.root) else 1

    @property
    def _may_part(self) -> bool:
        return self._parts(defaultdict(lambda: sys.maxsize)) != 1

    def stages(self) -> list[Stage]:
        stages = [Stage(self._count, self._reduce), Stage(self._join_count, self._join)]
        return stages if self._may_part else stages[:1]

    def workspace(self, sizes: Sizes, threads: int) -> Int:
        parts = self._parts(sizes)
        return 0 if parts == 1 else 8 * parts * product(extents(self.kernel.root.type.shape, sizes))

    def _length(self, sizes: Sizes) -> Int:
        length: Int = extents(self.kernel.root.operands[0].type.shape, sizes)[self._axis]
        return length

    def _parts(self, sizes: Sizes) -> Int:
        """A named number of lines gets none: a line's bits must not depend on its company."""
        *outer, width = self.kernel.root.type.shape
        lines, names = volume(tuple(outer))
        width = width if isinstance(width, int) else TOTALS
        if names or not (lines * width and may_part(self.kernel.root)):
            return 1
        most = MOST_PARTS // (lines * ceil_div(width, TOTALS))
        least = max(LONG_REDUCTION // 2 // width, PART_ROWS)
        parts: Int = maximum(minimum(self._length(sizes) // least, most), 1)
        return parts

    def _tiles(self, frame: Frame) -> _Tiles:
        (*outer, width), parts = frame.shape(self.kernel.root), self._parts(frame.sizes)
        work = (self._length(frame.sizes) // parts + 1) * width
        lines = maximum(TILE_ELEMENTS // work, 1)
        down = ceil_div(product(outer), lines)
        return _Tiles(lines, down, parts, pieces_across(frame, width, work, down * parts))

    def _count(self, frame: Frame) -> Int:
        return product(self._tiles(frame)[1:])

    def _partial(self, frame: Frame, part: Int) -> Pointer:
        """That part's totals, in the shape of the result."""
        root = self.kernel.root
        return frame.workspace.view(Reducer.dtype_of(root)) + part * product(frame.shape(root))

    def _reduce(self, frame: Frame, tile: Tile) -> None:
        k, root, tiles = frame.k, self.kernel.root, self._tiles(frame)
        *outer, width = frame.shape(root)
        down, part, across = unravel(tile.number, tiles[1:])
        columns = share(width, across, tiles.across, k.wide)
        along = share(self._length(frame.sizes), part, tiles.parts, STREAMS * k.wide)
        reduce = self._across if reduces_rows(root) else self._along
        narrow(k, frame.shape(root.operands[0])[-1:])
        first = down * tiles.lines
        with k.loop(first, minimum(first + tiles.lines, product(outer))) as flat:
            totals = reduce(frame, unravel(flat, outer), along, columns)
            start, is_whole = flat * width + columns.start, k.value(tiles.parts).equals(1)
            with k.when(is_whole):
                totals.astype(frame.out.dtype).store(frame.out + start)
            if self._may_part:
                with k.when(~is_whole):
                    totals.store(self._partial(frame, part) + start)

    def _along(self, frame: Frame, index: Index, along: Span, _: Span) -> Line:
        k, reducer = frame.k, Reducer(frame, self.kernel.root)
        line, streams = Lines(frame).line(self.kernel.root.operands[0], index), self._streams
        each = along.length // (streams * k.wide) * k.wide
        pieces = [line.part(along.start + stream * each, each) for stream in range(streams)]
        rest = line.part(along.start + streams * each, along.length - streams * each)
        total = reducer.combine(*reducer.along(reducer.across(pieces)), *reducer.along(rest))
        return Line(1, lambda at: total)

    def _across(self, frame: Frame, index: Index, rows: Span, columns: Span) -> Line:
        """The rows are read in the order of memory."""
        k, axis, streams = frame.k, self._axis, self._streams
        reducer, (source,) = Reducer(frame, self.kernel.root), self.kernel.root.operands

        def lines(positions: Sequence[Int]) -> list[Line]:
            indices = ((*index[:axis], at, *index[axis + 1 :]) for at in positions)
            return [Lines(frame).line(source, each).part(*columns) for each in indices]

        if isinstance(rows.length, int) and 0 < rows.length <= streams:
            return reducer.across(lines(range(rows.length)))
        totals = column_totals(reducer.neutral.splat(k.wide), columns.length)
        so_far = Line(columns.length, lambda at: totals(at).value)

        def keep(at: Column, total: Value) -> None:
            totals(at).value = total

        def add(positions: Sequence[Int]) -> None:
            reducer.across([*lines(positions), so_far]).sweep(k, keep)

        each = rows.length // streams
        with k.loop(rows.start, rows.start + each) as position:
            add([position + stream * each for stream in range(streams)])
        if streams > 1 and rows.length % streams != 0:
            with k.loop(rows.start + streams * each, rows.stop) as position:
                add([position])
        return so_far

    def _join_count(self, frame: Frame) -> Int:
        has_parts = frame.k.value(self._parts(frame.sizes)) > 1
        return has_parts.select(ceil_div(product(frame.shape(self.kernel.root)), TOTALS), 0)

    def _join(self, frame: Frame, tile: Tile) -> None:
        k, reducer, start = frame.k, Reducer(frame, self.kernel.root), tile.number * TOTALS

        def read(at: Column) -> Value:
            total = k.variable(reducer.neutral.splat(k.wide))
            with k.loop(0, self._parts(frame.sizes)) as part:
                more = (self._partial(frame, part) + start + at.position).load(k.wide, at.count)
                total.value = reducer.combine(total.value, more)
            return total.value

        length = minimum(product(frame.shape(self.kernel.root)) - start, TOTALS)
        Line(length, read).astype(frame.out.dtype).store(frame.out + start)


def column_totals(first: Value, width: Int) -> Callable[[Column], Variable]:
    """Whole vectors even at the end of a line, where a masked load would wait for the store."""
    k = first.k
    if isinstance(width, int) and width <= first.lanes:  # in a register, no row waits for a store
        only = k.variable(first)
        return lambda at: only
    totals = k.stack(first.dtype, TOTALS)
    with k.loop(0, width, first.lanes) as column:
        (totals + column).store(first)
    return lambda at: Variable(totals + at.position, first.lanes)


def pieces_across(frame: Frame, width: Int, work: Int, tiles: Int) -> Int:
    """Long pieces of each row are read fastest, so there are only as many as threads need."""
    if isinstance(width, int) and width <= frame.k.wide:
        return 1
    wanted = minimum(ceil_div(frame.threads, tiles), ceil_div(work, TILE_ELEMENTS))
    pieces: Int = maximum(minimum(ceil_div(width, frame.k.wide), wanted), ceil_div(width, TOTALS))
    return pieces


def share(size: Int, number: Int, count: Int, multiple: int) -> Span:
    """One of `count` pieces, which start at multiples. A lone one keeps its size compiled in."""
    if count == 1:
        return Span(0, size)
    each = round_up(ceil_div(size, count), multiple)
    start = minimum(number * each, size)
    return Span(start, minimum(each, size - start))
