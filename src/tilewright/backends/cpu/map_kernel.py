"""The kernel for whatever needs no template: element-wise chains, reductions and gathers."""

from tilewright.backends.cpu.frame import Frame, Stage, Template, Tile, product
from tilewright.backends.cpu.lines import Lines
from tilewright.backends.cpu.values import Int, ceil_div, maximum, minimum
from tilewright.compiler.fusion import reduces_rows
from tilewright.compiler.strides import unravel
from tilewright.ir.ops import Kind

TILE_ELEMENTS = 8192  # a few microseconds of work: less is not worth a second thread


class MapKernel(Template):
    def stages(self) -> list[Stage]:
        return [Stage(self._count, self._emit)]

    def _geometry(self, frame: Frame) -> tuple[list[Int], Int, Int, Int]:
        """The outer shape, the line's width, lines per tile, and tiles per line."""
        *outer, width = frame.shape(self.kernel.root) or [1]
        work = width
        for node in self.kernel.nodes:
            if node.op in ("sum", "max"):
                axis = node.attributes["axis"]
                work = work + frame.shape(node.operands[0])[axis] * frame.shape(node)[-1]
            elif node.op in ("top_values", "top_indices"):
                work = work + 8 * frame.shape(node.operands[0])[-1]
        if reduces_rows(self.kernel.root):
            chunks = minimum(ceil_div(width, frame.k.wide), ceil_div(work, TILE_ELEMENTS))
        elif any(node.kind is Kind.LINE and node.op != "take" for node in self.kernel.nodes):
            chunks = 1
        else:
            chunks = ceil_div(width, TILE_ELEMENTS)
        return outer, width, maximum(TILE_ELEMENTS // work, 1), chunks

    def _count(self, frame: Frame) -> Int:
        outer, _, lines, chunks = self._geometry(frame)
        count: Int = ceil_div(product(outer), lines) * chunks
        return count

    def _emit(self, frame: Frame, tile: Tile) -> None:
        k = frame.k
        outer, width, lines, chunks = self._geometry(frame)
        first = tile.number // chunks * lines
        with k.loop(first, minimum(first + lines, product(outer))) as flat:
            line = Lines(frame).line(self.kernel.root, unravel(flat, outer))
            out = frame.out + flat * width
            if chunks == 1:
                line.store(out)
            else:
                span = ceil_div(width, chunks * k.wide) * k.wide
                start = minimum(tile.number % chunks * span, width)
                line.store_part(out, start, minimum(span, width - start))
