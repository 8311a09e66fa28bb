"""The GEMM template for operands that lie in memory unpacked: batches, transposes and windows.

Each tile gathers its own blocks of both, so no copy is larger than the caches. Sizes reach the
microkernel and the copies at run time, and a whole program shares one of each.
"""

from functools import partial
from typing import NamedTuple

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.dots import FLOAT_DOT
from tilewright.backends.cpu.frame import Frame, Sizes, Stage, Template, Tile
from tilewright.backends.cpu.gathering import gather
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.lines import Column, Line, Lines
from tilewright.backends.cpu.matmul.packing import even_blocks
from tilewright.backends.cpu.matmul.staging import Target
from tilewright.backends.cpu.microkernel import Microkernel, Panels, Pieces, Rows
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
SUMS_EACH = 2  # tiles for each thread whose sums can be kept, when they share out the depth


def suits(kernel: Kernel) -> bool:
    """Whether it serves a kernel that the fused template could."""
    (left, right), *twin = (node.operands for node in kernel.products)
    return not (twin or right.type.layout) and (left in kernel.reads or left.kind is Kind.VIEW)


def float_microkernel(isa: Isa) -> Microkernel:
    """On panels that are one register tile wide."""
    tile = Microkernel(isa, FLOAT_DOT, Layout(FLOAT32, isa.panel, isa.lanes, 1))
    width = tile.width(tile.height) * isa.lanes
    return Microkernel(isa, FLOAT_DOT, Layout(FLOAT32, width, isa.lanes, 1))


class Sides(NamedTuple):
    rows: Int
    columns: Int
    depth: Int


def _cut(
    k: Builder, tile: Microkernel, batch: Value, whole: Sides, threads: Value, out: Pointer
) -> None:
    """Store a tile's sides. The longest is cut until the threads have equal shares."""
    counts = [
        k.variable(ceil_div(n, most)) for n, most in zip(whole, (ROWS, COLUMNS), strict=False)
    ]
    down, across, parts = *counts, k.variable(1)
    with k.repeat() as leave_if:
        out[0] = rows = round_up(ceil_div(whole.rows, down.value), tile.height)
        out[1] = columns = round_up(ceil_div(whole.columns, across.value), tile.layout.panel)
        out[2] = depth = maximum(ceil_div(whole.depth, parts.value), 1)
        areas = batch * down.value * across.value
        tiles = areas * parts.value
        leave_if((tiles % threads).equals(0) | (tiles >= 6 * threads))
        leave_if(rows * columns * depth < 2 * SHARED_WORK)
        has_room = tiles + areas <= SUMS_EACH * threads
        is_deep = has_room & (depth > 2 * maximum(rows, columns))
        leave_if(~is_deep & (parts.value > 1))
        parts.value += is_deep.astype("int64")
        down.value += (~is_deep & (rows >= columns)).astype("int64")
        across.value += (~is_deep & (rows < columns)).astype("int64")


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

    # The workspace has each thread's rows and panels, and then the sums of some tiles.

    def _bytes(self, sizes: Sizes) -> tuple[Int, Int, Int, Int]:
        """Of the rows, the panels, one row of sums, and a tile of them."""
        _, whole = self._shape(sizes)
        rows, columns = minimum(whole.rows, ROWS), minimum(whole.columns, COLUMNS)
        panels = ceil_div(minimum(columns, GROUP), self.panel) * self.panel_bytes
        line = 4 * round_up(columns, max(self.panel, 16)) + 2 * CACHE_LINE
        return rows * ROW_BYTES, round_up(panels, CACHE_LINE), line, rows * line

    def workspace(self, sizes: Sizes, threads: int) -> Int:
        rows, panels, _, sums = self._bytes(sizes)
        return threads * (rows + panels + SUMS_EACH * sums)

    def sums(self, frame: Frame, slot: Int) -> Rows:
        rows, panels, line, sums = self._bytes(frame.sizes)
        start = frame.workspace + frame.threads * (rows + panels) + slot * sums
        return Rows(start.view("float32"), frame.k.value(line))

    def _tiling(self, frame: Frame) -> tuple[Sides, list[Int]]:
        """A tile's sides, and the tiles: in the batch, down, across and in depth."""
        k, (batch, whole), out = frame.k, self._shape(frame.sizes), frame.k.stack("int64", 3)
        sides = Sides(*map(k.value, whole))
        k.outline(_cut, self.microkernel, k.value(batch), sides, frame.threads, out)
        tile = Sides(out[0], out[1], out[2])
        return tile, [
            batch,
            *(maximum(ceil_div(*pair), 1) for pair in zip(whole, tile, strict=True)),
        ]

    def _spans(self, frame: Frame, number: Int) -> tuple[Int, list[Span], Value]:
        """A tile's batch, its rows, columns and depth, and how many tiles share that depth."""
        (tile, counts), (_, whole) = self._tiling(frame), self._shape(frame.sizes)
        batch, *index = unravel(number, counts)
        sides = zip(index, tile, whole, strict=True)
        spans = [Span(i * side, minimum(side, size - i * side)) for i, side, size in sides]
        return batch, spans, frame.k.value(counts[-1])

    def _count(self, frame: Frame) -> Int:
        batch, down, across, parts = self._tiling(frame)[1]
        return batch * down * across * parts

    def _multiply(self, frame: Frame, tile: Tile) -> None:
        batch, (rows, columns, depth), parts = self._spans(frame, tile.number)
        row_bytes, panel_bytes, *_ = self._bytes(frame.sizes)
        own = frame.workspace + tile.thread * (row_bytes + panel_bytes)
        sums = self.sums(frame, (parts > 1).select(tile.number, tile.thread))
        nest = _GatheringNest(
            self, frame, batch, Sides(rows.start, columns.start, depth.start), sums
        )
        nest.buffers, nest.is_whole = (own, own + row_bytes), parts.equals(1)
        nest.columns = columns
        nest.keeps_sums = (parts > 1) | (depth.length > DEPTH)
        group = even_blocks(columns.length, GROUP, self.panel)
        block = even_blocks(depth.length, DEPTH, 4)
        nest.run(rows, columns, depth.length, self.microkernel.height, group, block, 0)

    def _join_count(self, frame: Frame) -> Int:
        batch, down, across, parts = self._tiling(frame)[1]
        return frame.k.value(parts > 1, "bool").select(batch * down * across * parts, 0)

    def _join(self, frame: Frame, tile: Tile) -> None:
        """Of the tiles that shared a depth, each adds up and finishes a share of the rows."""
        k, (batch, (rows, columns, _), parts) = frame.k, self._spans(frame, tile.number)
        first, share = tile.number - tile.number % parts, ceil_div(rows.length, parts)
        top = tile.number % parts * share
        with k.loop(top, minimum(top + share, rows.length)) as row:
            totals = self.sums(frame, first).moved(row)
            with k.loop(1, parts) as part, k.loop(0, columns.length, k.wide) as at:
                more = self.sums(frame, first + part).at(row, at).load(k.wide)
                totals.at(0, at).store(totals.at(0, at).load(k.wide) + more)
            self.finish(frame, batch, Span(rows.start + row, 1), columns, totals)

    def finish(self, frame: Frame, batch: Int, rows: Span, columns: Span, sums: Rows) -> None:
        top = batch * self._shape(frame.sizes)[1].rows + rows.start
        parameters = "int64 int64 int64 int64 float32* int64"
        frame.subroutine(self._epilogue, parameters, top, rows.length, *columns, *sums)

    def _epilogue(
        self, frame: Frame, top: Value, count: Value, left: Value, length: Value, *sums: Pointer
    ) -> None:
        k, (*outer, width), rows = frame.k, frame.shape(self.kernel.root), Rows(*sums)  # type: ignore[arg-type]

        def read(start: Pointer, at: Column) -> Value:
            return (start + at.position + -left).load(1 if width == 1 else k.wide)

        given = {}
        for node in self._by_column():
            kept = k.stack("float32", COLUMNS + k.wide)
            Lines(frame).line(node, ()).store_part(kept + -left, left, length)
            given[node] = Line(width, partial(read, kept))
        with k.loop(0, count) as row:
            given[self.product], start = (
                Line(width, partial(read, rows.at(row))),
                (top + row) * width,
            )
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

    def rows(self, rows: Span, depth: Span) -> Rows:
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
        row, column = place.rows.start - self.corner.rows, place.columns.start - self.corner.columns
        own = self.sums.moved(*(self.keeps_sums.select(each, 0) for each in (row, column)))
        return [own], place.depth.start

    def finish(self, place: Place, sums: list[Rows], is_last: Value) -> None:
        with self.k.when(is_last & self.is_whole):
            self.gemm.finish(self.frame, self.batch, place.rows, place.columns, *sums)
