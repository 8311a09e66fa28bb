"""The GEMM template for operands that lie in memory unpacked: batches, transposes and windows.

Each tile gathers its own blocks of both, so no copy is larger than the caches. Sizes reach the
microkernel and the copies at run time, and a whole program shares one of each.
"""

from dataclasses import replace
from enum import Enum
from functools import partial
from typing import NamedTuple

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.dots import FLOAT_DOT
from tilewright.backends.cpu.frame import Frame, Sizes, Stage, Template, Tile
from tilewright.backends.cpu.gathering import gather
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.lines import Column, Line, Lines
from tilewright.backends.cpu.matmul.inner import InnerProducts
from tilewright.backends.cpu.matmul.packing import even_blocks
from tilewright.backends.cpu.matmul.staging import Target
from tilewright.backends.cpu.microkernel import Microkernel, Panels, Pieces, Rows, Strip
from tilewright.backends.cpu.nest import Nest, Place, Span
from tilewright.backends.cpu.values import (
    Int,
    Pointer,
    Value,
    ceil_div,
    item_bytes,
    maximum,
    minimum,
    round_up,
)
from tilewright.compiler import products
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.strides import unravel
from tilewright.formats import FLOAT32
from tilewright.formats.packed import Layout, Strides
from tilewright.ir.graph import Node
from tilewright.ir.ops import Kind

ROWS, COLUMNS = 480, 768  # the most in a tile
DEPTH, GROUP = 256, 256  # of a block of panels, which stays in L2
ROW_BYTES = 4 * DEPTH + CACHE_LINE
SHARED_WORK = 1 << 17  # products that are worth a thread
# A small result is summed in parts of the depth. Their number depends on the shapes alone, and so
# the thread count changes no bit.
PARTS, PART_BYTES = 8, 320 << 10
JOINED_ROWS = 16
STREAMS = 8  # rows of a right operand that are read side by side
STREAMED_COLUMNS = 4096  # the most in a tile that reads them: memory is fastest in long runs
KEPT_COLUMNS = COLUMNS + 32  # a last vector may overrun


def suits(kernel: Kernel) -> bool:
    """Whether it serves a kernel that the fused template could."""
    (left, right), *twin = (node.operands for node in kernel.products)
    return not (twin or right.type.layout) and (left in kernel.reads or left.kind is Kind.VIEW)


def float_microkernel(isa: Isa) -> Microkernel:
    """On panels that are one register tile wide."""
    tile = Microkernel(isa, FLOAT_DOT, Layout(FLOAT32, isa.panel, isa.lanes, 1))
    width = tile.width(tile.height) * isa.lanes
    return Microkernel(isa, FLOAT_DOT, Layout(FLOAT32, width, isa.lanes, 1))


def _is_dense(axes: list[products.Axis]) -> bool:
    return [axis.steps for axis in axes] == [(1,)]


class InPlace(Enum):
    """A way to use the right operand where it lies, and the most rows for which that pays."""

    INNER_PRODUCTS = 16
    STREAMED = 4


class Sides(NamedTuple):
    rows: Int
    columns: Int
    depth: Int


def _line_bytes(columns: Int, panel: int) -> Int:
    """Of one row of sums."""
    size: Int = 4 * round_up(columns, max(panel, 16)) + 2 * CACHE_LINE
    return size


def _cut(
    k: Builder,
    tile: Microkernel,
    batch: Value,
    whole: Sides,
    threads: Value,
    may_part: Value,
    widest: Value,
    out: Pointer,
) -> None:
    """Store a tile's sides. The longer of its face is cut until the threads have equal shares."""
    panel, parts = tile.layout.panel, k.variable(1)
    is_small = batch * whole.rows * _line_bytes(whole.columns, panel) <= PART_BYTES
    with k.when(is_small & (may_part > 0)):
        for count in (2, 4, PARTS):
            parts.value = k.value(whole.depth >= count * DEPTH, "bool").select(count, parts.value)
    out[2] = depth = maximum(ceil_div(whole.depth, parts.value), 1)
    # Narrow panels are cheap to gather again, so their tiles keep their rows well inside L2.
    down = k.variable(ceil_div(whole.rows, minimum(maximum(6 * whole.columns, ROWS // 3), ROWS)))
    across = k.variable(ceil_div(whole.columns, widest))
    with k.repeat() as leave_if:
        out[0] = rows = round_up(ceil_div(whole.rows, down.value), tile.height)
        out[1] = columns = round_up(ceil_div(whole.columns, across.value), panel)
        tiles = batch * down.value * across.value * parts.value
        leave_if((tiles % threads).equals(0) | (tiles >= 6 * threads))
        leave_if(rows * columns * depth < 2 * SHARED_WORK)
        down.value += (rows >= columns).astype("int64")
        across.value += (rows < columns).astype("int64")


class GeneralGemm(Template):
    def __init__(self, kernel: Kernel, isa: Isa) -> None:
        super().__init__(kernel, isa)
        (self.product,), self.microkernel = kernel.products, float_microkernel(isa)
        self.panel = self.microkernel.layout.panel
        self.panel_bytes = (DEPTH + 1) * self.panel * 4

    def stages(self) -> list[Stage]:
        return [Stage(self._count, self._multiply), Stage(self._join_count, self._join)]

    def _shape(self, sizes: Sizes) -> tuple[Int, Sides]:
        a, b = products.operands(self.product, sizes)
        return products.count(a.batch), Sides(*map(products.count, (a.lines, b.lines, a.depth)))

    # The workspace has each thread's rows, panels and sums, and then the parts' sums.

    def _bytes(self, sizes: Sizes) -> tuple[Int, Int, Int]:
        """Of a thread's rows, panels and sums."""
        _, whole = self._shape(sizes)
        rows, columns = minimum(whole.rows, ROWS), minimum(whole.columns, COLUMNS)
        panels = ceil_div(minimum(columns, GROUP), self.panel) * self.panel_bytes
        sums = rows * _line_bytes(columns, self.panel)
        if self._in_place(sizes) is InPlace.STREAMED:
            line = _line_bytes(minimum(whole.columns, STREAMED_COLUMNS), self.panel)
            sums = maximum(sums, minimum(rows, InPlace.STREAMED.value) * line)
        return rows * ROW_BYTES, round_up(panels, CACHE_LINE), sums

    def workspace(self, sizes: Sizes, threads: int) -> Int:
        batch, whole = self._shape(sizes)
        part = minimum(batch * whole.rows * _line_bytes(whole.columns, self.panel), PART_BYTES)
        size: Int = threads * sum(self._bytes(sizes)) + PARTS * part
        return size

    def _part(self, frame: Frame, number: Int) -> Rows:
        """Its sums, for the rows of all batches."""
        batch, whole = self._shape(frame.sizes)
        start = frame.workspace + frame.threads * sum(self._bytes(frame.sizes))
        line = frame.k.value(_line_bytes(whole.columns, self.panel))
        return Rows(start.view("float32"), line).moved(number * batch * whole.rows)

    def _tiling(self, frame: Frame) -> tuple[Sides, list[Int]]:
        """A tile's sides, and the tiles: in the batch, down, across and in depth."""
        k, (batch, whole), out = frame.k, self._shape(frame.sizes), frame.k.stack("int64", 3)
        sides = Sides(*map(k.value, whole))
        # Inner products read the right operand's lines, which are fastest whole.
        may_part = (~self._goes(frame, InPlace.INNER_PRODUCTS)).astype("int64")
        limits = frame.threads, may_part, self._widest(frame)
        k.outline(_cut, self.microkernel, k.value(batch), sides, *limits, out)
        tile = Sides(out[0], out[1], out[2])
        return tile, [
            batch,
            *(maximum(ceil_div(*pair), 1) for pair in zip(whole, tile, strict=True)),
        ]

    def _count(self, frame: Frame) -> Int:
        batch, down, across, parts = self._tiling(frame)[1]
        return batch * down * across * parts

    def _multiply(self, frame: Frame, tile: Tile) -> None:
        k, (sides, counts), (_, whole) = frame.k, self._tiling(frame), self._shape(frame.sizes)
        (batch, *index), parts = unravel(tile.number, counts), k.value(counts[-1])
        rows, columns, depth = (
            Span(i * side, minimum(side, size - i * side))
            for i, side, size in zip(index, sides, whole, strict=True)
        )
        row_bytes, panel_bytes, _ = sizes = self._bytes(frame.sizes)
        own = frame.workspace + tile.thread * sum(sizes)
        part = self._part(frame, index[-1]).moved(batch * whole.rows + rows.start, columns.start)
        start = (parts > 1).select(part.start.address, (own + row_bytes + panel_bytes).address)
        line = _line_bytes(minimum(whole.columns, self._widest(frame)), self.panel)
        sums = Rows(k.pointer(start, "float32"), (parts > 1).select(part.stride, line))
        corner = Sides(rows.start, columns.start, depth.start)
        nest = _GatheringNest(self, frame, batch, corner, sums)
        nest.buffers, nest.is_whole = (own, own + row_bytes), parts.equals(1)
        if way := self._in_place(frame.sizes):
            with k.when(is_few := self._goes(frame, way)):
                multiply = self._streamed if way is InPlace.STREAMED else self._inner_products
                multiply(nest, rows, columns, depth)
                with k.when(nest.is_whole):
                    self._finish_wide(frame, batch, rows, columns, sums)
            k.return_if(is_few)
        nest.columns, nest.by_column = columns, self._column_values(frame, columns)
        nest.keeps_sums = (parts > 1) | (depth.length > DEPTH)
        group = even_blocks(columns.length, GROUP, self.panel)
        block = even_blocks(depth.length, DEPTH, 4)
        nest.run(rows, columns, depth.length, self.microkernel.height, group, block, 0)

    def _in_place(self, sizes: Sizes) -> InPlace | None:
        """The way that few rows go, if they may be few."""
        a, b = products.operands(self.product, sizes)
        if {a.base.type.dtype, b.base.type.dtype} != {"float32"}:
            return None
        if a.limits or b.limits or not _is_dense(a.depth) or max(len(a.lines), len(b.lines)) > 1:
            return None
        if _is_dense(b.depth):
            way = InPlace.INNER_PRODUCTS
        elif _is_dense(b.lines) and len(b.depth) == 1:
            way = InPlace.STREAMED
        else:
            return None
        rows = products.count(a.lines)
        return None if isinstance(rows, int) and rows > way.value else way

    def _goes(self, frame: Frame, way: InPlace) -> Value:
        is_few = frame.k.value(self._shape(frame.sizes)[1].rows) <= way.value
        return is_few & (self._in_place(frame.sizes) is way)

    def _widest(self, frame: Frame) -> Value:
        """The most columns in a tile."""
        return self._goes(frame, InPlace.STREAMED).select(STREAMED_COLUMNS, COLUMNS)

    def _inner_products(self, nest: _GatheringNest, rows: Span, columns: Span, depth: Span) -> None:
        k, a, b = nest.k, nest.in_place(nest.a, rows, 0), nest.in_place(nest.b, columns, 0)
        sizes = map(k.value, (rows.length, columns.length, depth.length, 0))
        k.outline(InnerProducts(self.isa).multiply, a, b, nest.sums, *sizes)

    def _streamed(self, nest: _GatheringNest, rows: Span, columns: Span, depth: Span) -> None:
        """A matrix whose rows are dense is panels with other strides."""
        k, row_bytes = nest.k, nest.k.value(4 * nest.b.depth[0].steps[0])
        multiply = replace(
            self.microkernel, ragged_out=True, ragged_panels=True, rows=InPlace.STREAMED.value
        )
        with k.blocks(0, maximum(depth.length, 1), STREAMS) as (top, count):
            start = nest.in_place(nest.b, columns, top).start.view("int8")
            panels = Panels(start, Strides(0, 4 * self.panel, row_bytes))
            sizes = rows.length, k.value(columns.length), minimum(count, depth.length)
            left = nest.in_place(nest.a, rows, top)
            multiply(k, Strip(left, panels, nest.sums, *sizes, 0, top))

    def _join_count(self, frame: Frame) -> Int:
        (batch, whole), parts = self._shape(frame.sizes), frame.k.value(self._tiling(frame)[1][-1])
        return (parts > 1).select(ceil_div(batch * whole.rows, JOINED_ROWS), 0)

    def _join(self, frame: Frame, tile: Tile) -> None:
        """Add up the parts of some rows, and finish them."""
        k, (batch, whole), top = frame.k, self._shape(frame.sizes), tile.number * JOINED_ROWS
        rows, totals = (
            Span(top, minimum(JOINED_ROWS, batch * whole.rows - top)),
            self._part(frame, 0),
        )
        with (
            k.loop(1, self._tiling(frame)[1][-1]) as part,
            k.loop(top, rows.stop) as row,
            k.loop(0, whole.columns, k.wide) as at,
        ):
            more = self._part(frame, part).at(row, at).load(k.wide)
            totals.at(row, at).store(totals.at(row, at).load(k.wide) + more)
        self._finish_wide(frame, 0, rows, Span(0, whole.columns), totals.moved(top))

    def _finish_wide(self, frame: Frame, batch: Int, rows: Span, columns: Span, sums: Rows) -> None:
        """For any number of columns."""
        with frame.k.blocks(columns.start, columns.stop, COLUMNS) as block:
            span = Span(*block)
            own = sums.moved(0, span.start - columns.start)
            self.finish(frame, batch, rows, span, self._column_values(frame, span), own)

    def _column_values(self, frame: Frame, columns: Span) -> Pointer:
        """A row for each of `_by_column`, to be indexed by the result's own columns."""
        nodes = self._by_column()
        kept = frame.k.stack("float32", max(len(nodes), 1) * KEPT_COLUMNS) + -columns.start
        for number, node in enumerate(nodes):
            Lines(frame).line(node, ()).store_part(kept + number * KEPT_COLUMNS, *columns)
        return kept

    def finish(
        self, frame: Frame, batch: Int, rows: Span, columns: Span, by_column: Pointer, sums: Rows
    ) -> None:
        top = batch * self._shape(frame.sizes)[1].rows + rows.start
        parameters = "int64 int64 int64 int64 float32* float32* int64"
        frame.subroutine(self._epilogue, parameters, top, rows.length, *columns, by_column, *sums)

    def _epilogue(
        self, frame: Frame, top: Value, count: Value, left: Value, length: Value, *rest: Pointer
    ) -> None:
        k, (*outer, width), rows = frame.k, frame.shape(self.kernel.root), Rows(*rest[1:])  # type: ignore[arg-type]

        def read(start: Pointer, at: Column) -> Value:
            return (start + at.position).load(1 if width == 1 else k.wide)

        given = {
            node: Line(width, partial(read, rest[0] + number * KEPT_COLUMNS))
            for number, node in enumerate(self._by_column())
        }
        with k.loop(0, count) as row:
            given[self.product] = Line(width, partial(read, rows.at(row) + -left))
            start = (top + row) * width
            line = Lines(frame, given).result(unravel(top + row, outer), start)
            line.store_part(frame.out + start, left, length)

    def _by_column(self) -> list[Node]:
        """What the epilogue computes alike for every row."""
        nodes, shape = self.kernel.nodes, self.kernel.root.type.shape
        used = {each for node in nodes if len(node.type.shape) > 1 for each in node.operands}
        return [
            node
            for node in nodes
            if node in used
            and node.kind is Kind.ELEMENTWISE
            and node.type[:2] == (shape[-1:], "float32")
        ]


class _GatheringNest(Nest):
    buffers: tuple[Pointer, Pointer]  # for rows, and for panels
    columns: Span  # of the tile
    by_column: Pointer
    is_whole: Value  # whether the tile has all of the depth
    keeps_sums: Value  # for the whole tile; otherwise strips take turns in one place

    def __init__(
        self, gemm: GeneralGemm, frame: Frame, batch: Int, corner: Sides, sums: Rows
    ) -> None:
        super().__init__(frame.k, gemm.microkernel)
        self.gemm, self.frame, self.batch, self.corner, self.sums = gemm, frame, batch, corner, sums
        self.a, self.b = products.operands(gemm.product, frame.sizes)

    def _gather(self, operand: products.Operand, lines: Span, depth: Span, target: Target) -> None:
        depth = depth._replace(start=self.corner.depth + depth.start)
        gather(self.frame, operand, self.batch, lines, depth, target)

    def in_place(self, operand: products.Operand, lines: Span, depth: Int) -> Rows:
        """A float32 operand's lines, from some depth in the tile on."""
        across, down = (axes[0].steps[0] if axes else 0 for axes in (operand.lines, operand.depth))
        offset = products.moved(operand.origin, operand.batch, self.batch)[0]
        offset += lines.start * across + (self.corner.depth + depth) * down
        return Rows(self.frame.start(operand.base) + offset, self.k.value(4 * across))

    def rows(self, rows: Span, depth: Span) -> Rows:
        """Dense rows are read where they lie."""
        a = self.a
        if len(a.lines) <= 1 and _is_dense(a.depth) and a.base.type.dtype == "float32":
            return self.in_place(a, rows, depth.start)
        start = self.buffers[0].view("float32")
        self._gather(self.a, rows, depth, Target(start, ROW_BYTES))
        return Rows(start, ROW_BYTES)

    def panels(self, columns: Span, depth: Span) -> list[Panels]:
        start, panel, stride = self.buffers[1], self.gemm.panel, self.gemm.panel_bytes
        self._gather(
            self.b, columns, depth, Target(start.view("float32"), 4 * panel, stride, panel)
        )
        return [Panels(start, Strides(0, stride, 4 * panel))]

    def prefetch(self, panels: Panels, place: Place, rows: Span, height: Int, ahead: Int) -> Pieces:
        """The strips share out the fetching of what will be gathered into the next panels."""
        k, b, start = self.k, self.b, self.frame.start(self.b.base)
        if b.limits or len(b.lines) != 1 or len(b.depth) != 1:
            return Pieces(Rows(start.view("int8"), k.value(0)), *[k.value(0)] * 3)
        wraps = k.value(place.columns.stop) >= self.columns.stop
        left = wraps.select(self.columns.start, place.columns.stop)
        top = self.corner.depth + wraps.select(place.depth.stop, place.depth.start)
        across, down, item = b.lines[0].steps[0], b.depth[0].steps[0], item_bytes(start.dtype)
        start += products.moved(b.origin, b.batch, self.batch)[0] + left * across + top * down
        sides = [(place.depth.length, down), (place.columns.length, across)]
        (count, stride), (length, _) = sides[:: 1 if across == 1 else -1]
        wide = ceil_div(place.columns.length, self.gemm.panel)
        each = ceil_div(count, wide * ceil_div(rows.length, height))
        first = (place.rows.start - rows.start) // height * wide * each
        count = k.value(top < b.depth[0].size, "bool").select(count - first, 0)
        source = Rows(start.view("int8"), k.value(stride * item)).moved(first)
        return Pieces(source, k.value(length * item), each, count)

    def begin(self, place: Place) -> tuple[list[Rows], Int]:
        k, (_, whole) = self.k, self.gemm._shape(self.frame.sizes)
        with (
            k.when(self.is_whole & (k.value(place.depth.stop) >= whole.depth)),
            k.loop(place.rows.start, place.rows.stop) as at,
        ):
            offset = (self.batch * whole.rows + at) * whole.columns + place.columns.start
            self.frame.prefetch_result(offset, place.columns.length, level=2)
        row, column = place.rows.start - self.corner.rows, place.columns.start - self.corner.columns
        own = self.sums.moved(*(self.keeps_sums.select(each, 0) for each in (row, column)))
        return [own], place.depth.start

    def finish(self, place: Place, sums: list[Rows], is_last: Value) -> None:
        with self.k.when(is_last & self.is_whole):
            self.gemm.finish(
                self.frame, self.batch, place.rows, place.columns, self.by_column, *sums
            )
