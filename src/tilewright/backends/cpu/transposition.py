"""The map kernel's way with operands whose neighbouring lines share the cache lines that they read.

A tile is a block of lines and columns. Floats are first turned in registers, into a buffer in L1,
or for a plain copy straight into the result.
"""

from collections import defaultdict

from tilewright.backends.cpu.frame import Frame, Stage, Template, Tile, product
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.lines import Lines, memory_line
from tilewright.backends.cpu.matmul.job import View
from tilewright.backends.cpu.matmul.staging import Target, stage
from tilewright.backends.cpu.values import Int, ceil_div, minimum
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.strides import padding_of, unravel, view_of
from tilewright.ir.graph import Node
from tilewright.ir.ops import Kind

LINES, COLUMNS, MOST_STAGED = 32, 128, 4
CROWDING = 512  # rows that are a multiple of this long fall in too few cache sets to write in turn
MOST_DIRECT = 4 << 20  # elements: beyond L3, memory wants longer runs than a vector
_LONG = defaultdict[str, int](lambda: 256)  # as named sizes are taken to be


def template(kernel: Kernel, isa: Isa) -> Template | None:
    is_pointwise = not any(node.kind is Kind.LINE for node in kernel.nodes)
    return Transposition(kernel, isa) if is_pointwise and _transposed(kernel) else None


def _transposed(kernel: Kernel) -> list[Node]:
    operands = (n for user in kernel.nodes if user.kind is not Kind.VIEW for n in user.operands)
    views = {node: view_of(node, _LONG).strides for node in operands if node.kind is Kind.VIEW}
    return [n for n, each in views.items() if len(each) > 1 and each[-2] == 1 and each[-1] >= LINES]


class Transposition(Template):
    def stages(self) -> list[Stage]:
        return [Stage(lambda frame: product(self._tiles(frame)), self._emit)]

    def _tiles(self, frame: Frame) -> list[Int]:
        *batch, height, width = frame.shape(self.kernel.root)
        return [*batch, ceil_div(height, LINES), ceil_div(width, COLUMNS)]

    def _can_stage(self, view: Node) -> bool:
        is_whole = view.type.shape == self.kernel.root.type.shape and not padding_of(view, _LONG)[0]
        return is_whole and view.type.dtype == "float32"

    def _emit(self, frame: Frame, tile: Tile) -> None:
        k, views, tiles = frame.k, _transposed(self.kernel), self._tiles(frame)
        *_, height, width = frame.shape(self.kernel.root)
        *batch, down, across = unravel(tile.number, tiles)
        top, left = down * LINES, across * COLUMNS
        rows, columns = minimum(height - top, LINES), minimum(width - left, COLUMNS)
        staged = list(filter(self._can_stage, views))[:MOST_STAGED]
        first = tile.number // product(tiles[-2:]) * height + top

        def source(view: Node) -> View:
            memory = frame.memory(view)
            strides = (k.value(4 * stride) for stride in memory.strides[-2:])
            return View(memory.at(*batch, top, left), *strides)

        root = self.kernel.root
        if root.op == "copy" and root.operands[0] in staged and not self.kernel.extras:
            # Dense rows would be stored in whole vectors, past the end of the result's.
            whole = source(root.operands[0])
            is_direct = ~whole.has_dense_rows & (width % CROWDING > 0)
            is_direct &= product(frame.shape(root)) <= MOST_DIRECT
            with k.when(is_direct):
                stage(whole, rows, columns, Target(frame.out + (first * width + left), 4 * width))
            k.return_if(is_direct)
        blocks = {view: k.stack("float32", LINES * COLUMNS) for view in staged}
        for view, block in blocks.items():
            stage(source(view), rows, columns, Target(block, 4 * COLUMNS))

        # Any others are gathered, so the lines take each vector of columns in turn.
        step = COLUMNS if len(blocks) == len(views) else k.wide
        with k.blocks(left, left + columns, step) as (column, length), k.loop(0, rows) as row:
            given = {
                view: memory_line(block + (row * COLUMNS - left), width)
                for view, block in blocks.items()
            }
            start = (first + row) * width
            line = Lines(frame, given).result((*batch, top + row), start)
            line.store_part(frame.out + start, column, length)
