"""The grouped GEMM for experts: the GEMM template, with its rows sorted by the matrix they chose.

Rows are gathered as they are encoded and scattered as they are stored, so nothing else is copied,
and a packed matrix that no row chose is never read.
"""

from typing import NamedTuple

from tilewright.backends.cpu.frame import Frame, Sizes, Stage, Tile
from tilewright.backends.cpu.gemm import Gemm
from tilewright.backends.cpu.lines import Lines
from tilewright.backends.cpu.nest import Span
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div
from tilewright.backends.faults import BAD_INDEX

BLOCK_WORDS = 3  # a block is some sorted rows of one group: the group, the first row, the count


class Routes(NamedTuple):
    """What sorting leaves in the workspace."""

    block_count: Pointer
    ends: Pointer  # [groups] of each group's sorted rows
    order: Pointer  # [rows] each sorted row's row in the result
    blocks: Pointer  # at most one for each row


class RoutedGemm(Gemm):
    def stages(self) -> list[Stage]:
        return [Stage(lambda frame: 1, self._sort), *super().stages()]

    def workspace(self, sizes: Sizes, threads: int) -> Int:
        g = self._geometry(sizes)
        words = 1 + g.groups + (1 + BLOCK_WORDS) * g.rows
        return self._rows_offset(g) + g.rows * g.row_stride + 8 * words

    def _routes(self, frame: Frame) -> Routes:
        g = self._geometry(frame.sizes)
        count = (frame.workspace + self._rows_offset(g) + g.rows * g.row_stride).view("int64")
        return Routes(count, count + 1, count + 1 + g.groups, count + 1 + g.groups + g.rows)

    def result_row(self, frame: Frame, row: Value) -> Value:
        return self._routes(frame).order[row]

    def _choice(self, frame: Frame, row: Value) -> Value:
        choices, index = self.kernel.products[0].operands[2], self.row_index(frame, row)
        stored = Lines(frame).element(choices, index)
        return frame.check_index(stored, self._geometry(frame.sizes).groups, BAD_INDEX)

    def _sort(self, frame: Frame, tile: Tile) -> None:
        """A counting sort, which also cuts each group's rows into blocks."""
        k, g, routes = frame.k, self._geometry(frame.sizes), self._routes(frame)
        routes.block_count.clear(1 + g.groups)
        with k.loop(0, g.rows) as row:
            routes.ends[self._choice(frame, row)] += 1
        start = k.variable(0)
        with k.loop(0, g.groups) as group:
            stop = start.value + routes.ends[group]
            with k.blocks(start.value, stop, self._fitting(g) * self.height) as (top, count):
                block = routes.blocks + BLOCK_WORDS * routes.block_count[0]
                block[0], block[1], block[2] = group, top, count
                routes.block_count[0] += 1
            routes.ends[group], start.value = start.value, stop
        with k.loop(0, g.rows) as row:
            end = routes.ends + self._choice(frame, row)
            routes.order[end[0]] = row
            end[0] += 1

    def _encode_count(self, frame: Frame) -> Int:
        return self._encode_tiling(frame)[1]

    def _across(self, frame: Frame) -> tuple[Int, Int]:
        """Panels per tile, and tiles per block."""
        g, blocks = self._geometry(frame.sizes), self._routes(frame).block_count[0]
        panels = self._tile_panels(frame, g, g.rows // blocks, blocks)
        return panels, ceil_div(g.panels, panels)

    def _count(self, frame: Frame) -> Int:
        return self._routes(frame).block_count[0] * self._across(frame)[1]

    def _multiply(self, frame: Frame, tile: Tile) -> None:
        g, (panels, across) = self._geometry(frame.sizes), self._across(frame)
        block = self._routes(frame).blocks + BLOCK_WORDS * (tile.number // across)
        rows, columns = Span(block[1], block[2]), Span(tile.number % across * panels, panels)
        self._run(frame, frame.workspace + self._rows_offset(g), rows, columns, group=block[0])
