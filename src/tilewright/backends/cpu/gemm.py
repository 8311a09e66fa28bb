"""The GEMM template: a prologue that encodes rows, a loop over panels, and an epilogue."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tilewright.backends.cpu.frame import Frame, Sizes, Stage, Template, Tile, product
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.lines import Column, Index, Line, Lines
from tilewright.backends.cpu.microkernel import Microkernel, Panels, Rows, row_stride
from tilewright.backends.cpu.nest import Nest, Place, Span
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div, choose, maximum, minimum
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.records import Records, Settings
from tilewright.compiler.strides import extents, unravel
from tilewright.formats import FLOAT32
from tilewright.formats.packed import Strides
from tilewright.ir.types import Type

FEW_ROWS = 2  # up to here each thread encodes the rows for itself, which is cheaper than a barrier
ENCODE_TILE = 4  # rows, if every thread gets as many
DEPTH_BLOCK = 1024  # an unpacked product may be very deep: summing by blocks keeps it accurate
TILE_WORK = (
    1 << 19
)  # products in a tile, if there are enough tiles; fewer than four rows count as four
SERIAL_WORK = 1 << 16  # products that are not worth sharing between threads


class GemmSettings(NamedTuple):
    """What tuning may change for packed weights. None of it changes the order of any sum."""

    rows: int = 0  # in a register tile; with `unroll`, see Microkernel
    unroll: int = 0
    block_bytes: int = 192 << 10  # of encoded rows, which stay in L2 while the panels stream past
    block_tiles: int = 16  # register tiles that share a fetch of a panel, however long their rows
    prefetch: int = 256  # bytes ahead, when a panel is read once
    thread_tiles: int = 8  # for each thread, if they stay tall


def records(isa: Isa) -> Records:
    """Fields of GemmSettings, by `weights_name`."""
    return Records(isa.name, "fused gemm")


def weights_name(weights: Type) -> str:
    *_, depth, columns = weights.shape
    return f"{weights.layout.format if weights.layout else weights.dtype} {columns}x{depth}"


class Geometry(NamedTuple):
    rows: Int
    depth: Int
    columns: Int
    groups: Int  # matrices in the right operand
    panels: Int  # of each
    row_stride: Int  # bytes
    strides: Strides  # of the panels


class Gemm(Template):
    """Computes one product, or two of the same rows, and the element-wise work that follows."""

    def __init__(self, kernel: Kernel, isa: Isa, tuned: Mapping[str, Settings]) -> None:
        super().__init__(kernel, isa)
        self.left = kernel.products[0].operands[0]
        self.rights = [node.operands[1] for node in kernel.products]
        self.is_packed = self.rights[0].type.layout is not None
        self.layout = self.rights[0].type.layout or replace(isa.layout(FLOAT32), streams=1)
        self.dot = isa.dot(self.layout.format)
        # An unpacked product's buffer of sums is only large enough for the default blocks.
        own = tuned.get(weights_name(self.rights[0].type), {}) if self.is_packed else {}
        self.settings = GemmSettings(**own)
        rows, unroll = self.settings.rows, self.settings.unroll
        self.microkernel = Microkernel(isa, self.dot, self.layout, rows=rows, unroll=unroll)
        if self.is_packed:
            assert self.layout == isa.layout(self.layout.format), "packed for another processor"
        self.height = self.microkernel.height

    def stages(self) -> list[Stage]:
        stages = [Stage(self._encode_count, self._encode), Stage(self._count, self._multiply)]
        return stages if self.is_packed else [Stage(self._pack_count, self._pack), *stages]

    def _geometry(self, sizes: Sizes) -> Geometry:
        *outer, columns = extents(self.kernel.products[0].type.shape, sizes)
        *stack, depth, _ = extents(self.rights[0].type.shape, sizes)
        groups, panels = product(stack), ceil_div(columns, self.layout.panel)
        strides = self.layout.strides(depth, groups * self.layout.span(columns))
        stride = row_stride(self.dot, depth)
        return Geometry(product(outer), depth, columns, groups, panels, stride, strides)

    def result_row(self, frame: Frame, row: Value) -> Value:
        """Which row of the result an encoded row belongs to."""
        return row

    def row_index(self, frame: Frame, result_row: Value) -> Index:
        return unravel(result_row, frame.shape(self.kernel.root)[:-1])

    # The workspace holds the panels of any operand that came unpacked, then the encoded rows.

    def workspace(self, sizes: Sizes, threads: int) -> Int:
        g = self._geometry(sizes)
        size: Int = self._rows_offset(g) + maximum(g.rows, FEW_ROWS * threads) * g.row_stride
        return size

    def _rows_offset(self, g: Geometry) -> Int:
        return 0 if self.is_packed else len(self.rights) * g.strides.stream

    def panel_starts(self, frame: Frame, g: Geometry) -> list[Pointer]:
        if self.is_packed:
            lead = self.layout.lead(g.depth)
            return [frame.stored[right].view("int8") + lead for right in self.rights]
        return [frame.workspace + i * g.strides.stream for i in range(len(self.rights))]

    def _pack_count(self, frame: Frame) -> Int:
        count: Int = ceil_div(self._geometry(frame.sizes).depth, self.layout.panel)
        return count

    def _pack(self, frame: Frame, tile: Tile) -> None:
        k, g, panel = frame.k, self._geometry(frame.sizes), self.layout.panel
        first = tile.number * panel
        span = self.layout.span(g.columns)
        with k.loop(0, g.groups) as group, k.loop(first, minimum(first + panel, g.depth)) as depth:
            for right, packed in zip(self.rights, self.panel_starts(frame, g), strict=True):
                base = packed.view("float32") + group * span * g.depth + depth * panel

                def place(column: Int, base: Pointer = base) -> Pointer:
                    return base + column // panel * panel * g.depth + column % panel

                def store(at: Column, value: Value) -> None:
                    place(at.position).store(value.astype("float32"))

                for column in range(-panel, 0, k.lanes):
                    place(span + column).store(k.zeros("float32"))
                Lines(frame).line(right, (group, depth)).sweep(k, store)

    def _encode_tiling(self, frame: Frame) -> tuple[Int, Int]:
        """Rows per tile, and tiles."""
        rows = self._geometry(frame.sizes).rows
        each = minimum(ceil_div(rows, frame.threads), ENCODE_TILE)
        return each, ceil_div(rows, each)

    def _encode_count(self, frame: Frame) -> Int:
        rows = frame.k.value(self._geometry(frame.sizes).rows)
        return (rows > FEW_ROWS).select(self._encode_tiling(frame)[1], 0)

    def _encode(self, frame: Frame, tile: Tile) -> None:
        g, (each, _) = self._geometry(frame.sizes), self._encode_tiling(frame)
        first = tile.number * each
        encoded = frame.workspace + self._rows_offset(g)
        self._call_encoder(frame, first, minimum(first + each, g.rows), encoded)

    def _call_encoder(self, frame: Frame, start: Int, stop: Int, encoded: Pointer) -> None:
        frame.subroutine(self._encode_rows, "int64 int64 int8*", start, stop, encoded)

    def _encode_rows(self, frame: Frame, start: Value, stop: Value, encoded: Pointer) -> None:
        stride = self._geometry(frame.sizes).row_stride
        with frame.k.loop(start, stop) as row:
            line = Lines(frame).line(self.left, self.row_index(frame, self.result_row(frame, row)))
            self.dot.encode(frame.k, line, encoded + row * stride)

    def _fitting(self, g: Geometry) -> Int:
        """The most register tiles in one tile."""
        own = self.settings
        fitting: Int = maximum(own.block_bytes // (g.row_stride * self.height), own.block_tiles)
        return fitting

    def _tile_panels(self, frame: Frame, g: Geometry, rows: Int, blocks: Int) -> Int:
        """A claim waits for the thread's earlier stores, so a tile should not be too short."""
        wanted = TILE_WORK // (maximum(rows, 4) * maximum(g.depth, 1) * self.layout.panel)
        affordable = blocks * g.panels // (frame.threads * self.settings.thread_tiles)
        panels: Int = maximum(minimum(wanted, affordable), 1)
        return panels

    def _blocking(self, frame: Frame, g: Geometry) -> tuple[Int, Int]:
        """Rows and panels per tile."""
        own, register_tiles = self.settings, ceil_div(g.rows, self.height)
        # Every thread should get two tiles at any cost, and more if they stay tall.
        needed, balanced = (ceil_div(n * frame.threads, g.panels) for n in (2, own.thread_tiles))
        blocks = maximum(needed, minimum(balanced, register_tiles // own.block_tiles))
        blocks = maximum(blocks, ceil_div(register_tiles, self._fitting(g)))
        serial = frame.k.value(g.rows * g.depth * g.columns) <= SERIAL_WORK
        rows = serial.select(g.rows, ceil_div(register_tiles, blocks) * self.height)
        return rows, serial.select(g.panels, self._tile_panels(frame, g, rows, blocks))

    def _count(self, frame: Frame) -> Int:
        g = self._geometry(frame.sizes)
        rows, panels = self._blocking(frame, g)
        count: Int = ceil_div(g.rows, rows) * ceil_div(g.panels, panels)
        return count

    def _multiply(self, frame: Frame, tile: Tile) -> None:
        k, g = frame.k, self._geometry(frame.sizes)
        few = k.value(g.rows) <= FEW_ROWS
        private = few.select(tile.thread * FEW_ROWS * g.row_stride, 0)
        encoded = frame.workspace + self._rows_offset(g) + private
        with k.when(few & tile.is_first):
            self._call_encoder(frame, 0, g.rows, encoded)

        tile_rows, tile_panels = self._blocking(frame, g)
        across = ceil_div(g.panels, tile_panels)
        top, left = tile.number // across * tile_rows, tile.number % across * tile_panels
        rows = Span(top, minimum(tile_rows, g.rows - top))
        self._run(frame, encoded, rows, Span(left, tile_panels))

    def _run(
        self, frame: Frame, encoded: Pointer, rows: Span, panels: Span, group: Int = 0
    ) -> None:
        g, width = self._geometry(frame.sizes), self.layout.panel
        nest = _FusedNest(self, frame, g, Rows(encoded, g.row_stride), rows.start, group)
        block = g.depth if self.is_packed else DEPTH_BLOCK
        # A thread takes neighbouring panels in order, so the next is the one to prefetch.
        with frame.k.loop(panels.start, minimum(panels.stop, g.panels)) as panel:
            columns = Span(panel * width, width)
            nest.run(rows, columns, g.depth, self.height, width, block, self.settings.prefetch)


class _FusedNest(Nest):
    """Reads rows that the prologue has encoded, and gives the sums to the epilogue."""

    def __init__(
        self, gemm: Gemm, frame: Frame, g: Geometry, encoded: Rows, top: Int, group: Int
    ) -> None:
        super().__init__(frame.k, gemm.microkernel)
        self.gemm, self.frame, self.g, self.encoded, self.top = gemm, frame, g, encoded, top
        self.first_column = group * gemm.layout.span(g.columns)
        # Between blocks of K the whole tile's sums are kept. Rows that deep make a short tile.
        height = gemm.height * (1 if gemm.is_packed else gemm.settings.block_tiles)
        width = gemm.layout.panel
        stacks = (self.k.stack(gemm.dot.sum_type, height * width) for _ in gemm.rights)
        self.sums = [Rows(stack, 4 * width) for stack in stacks]

    def rows(self, rows: Span, depth: Span) -> Rows:
        return self.encoded.moved(rows.start, 4 * depth.start)

    def panels(self, columns: Span, depth: Span) -> list[Panels]:
        column = self.first_column + columns.start
        offset = self.gemm.layout.offset(self.g.strides, depth.start, column)
        starts = self.gemm.panel_starts(self.frame, self.g)
        return [Panels(start + offset, self.g.strides) for start in starts]

    def begin(self, place: Place) -> tuple[list[Rows], Int]:
        with self.k.loop(place.rows.start, place.rows.stop) as row:
            at = self.gemm.result_row(self.frame, row)
            offset = at * self.g.columns + place.columns.start
            self.frame.prefetch_result(offset, self.gemm.layout.panel)
        if self.gemm.is_packed:
            return self.sums, 0
        first = choose(self.g.depth > DEPTH_BLOCK, place.rows.start - self.top, 0)
        return [sums.moved(first) for sums in self.sums], place.depth.start

    def finish(self, place: Place, sums: list[Rows], is_last: Value) -> None:
        with self.k.when(is_last), self.k.loop(0, place.rows.length) as row:
            row_sums = [out.at(row) for out in sums]
            at, left = self.gemm.result_row(self.frame, place.rows.start + row), place.columns.start
            self._epilogue(at, place.encoded.at(row), left, row_sums)

    def _epilogue(self, row: Value, encoded: Pointer, left: Int, sums: list[Pointer]) -> None:
        """Finish and store one row of one panel."""
        gemm, frame, columns = self.gemm, self.frame, self.g.columns
        finish, width = gemm.dot.finisher(encoded), gemm.layout.panel
        lanes = 1 if columns == 1 else self.k.wide

        def from_sums(pointer: Pointer) -> Line:
            return Line(columns, lambda at: finish((pointer + at.position + -left).load(lanes)))

        given = dict(zip(gemm.kernel.products, map(from_sums, sums), strict=True))
        line = Lines(frame, given).result(gemm.row_index(frame, row), row * columns)
        whole = columns % width == 0  # never true of a run-time size
        length = width if whole else minimum(columns - left, width)
        line.store_part(frame.out + row * columns, left, length)
