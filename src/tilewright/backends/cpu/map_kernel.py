"""The kernel for whatever needs no template: element-wise chains, reductions and gathers."""

from functools import cached_property

from tilewright.backends.cpu import reduction, transposition
from tilewright.backends.cpu.frame import Frame, Sizes, Stage, Template, Tile, product
from tilewright.backends.cpu.lines import TILE_ELEMENTS, Lines, narrow
from tilewright.backends.cpu.values import Int, ceil_div, maximum, minimum
from tilewright.compiler.fusion import COSTLY
from tilewright.compiler.strides import unravel
from tilewright.ir.graph import Node
from tilewright.ir.ops import GATHERS, REDUCTIONS, Kind

_POINTWISE = Kind.ELEMENTWISE, Kind.LITERAL
INTERLEAVED, LONG_LINE = 4, 256  # registers at once, where latency bounds a line of that length


class _OneLine(Lines):
    """Takes each value as one line, from its first element to its last."""

    def width(self, node: Node) -> Int:
        return product(self.frame.shape(node))


class MapKernel(Template):
    @cached_property
    def _special(self) -> Template | None:
        given = self.kernel, self.isa
        return reduction.template(*given) or transposition.template(*given)

    def stages(self) -> list[Stage]:
        return self._special.stages() if self._special else [Stage(self._count, self._emit)]

    def workspace(self, sizes: Sizes, threads: int) -> Int:
        return self._special.workspace(sizes, threads) if self._special else 0

    def _geometry(self, frame: Frame) -> tuple[list[Int], Int, Int, Int]:
        """The outer shape, the line's width, lines per tile, and tiles per line."""
        *outer, width = frame.shape(self.kernel.root) or [1]
        if self._is_flat:
            outer, width = [1] * len(outer), product([*outer, width])
        work = width
        for node in self.kernel.nodes:
            if node.op in REDUCTIONS:
                work = work + frame.shape(node.operands[0])[-1]
            elif node.op == "top_indices":
                work = work + 8 * frame.shape(node.operands[0])[-1]
        if any(node.kind is Kind.LINE and node.op not in GATHERS for node in self.kernel.nodes):
            chunks = 1
        else:
            chunks = ceil_div(width, TILE_ELEMENTS)
        return outer, width, maximum(TILE_ELEMENTS // work, 1), chunks

    @cached_property
    def _is_flat(self) -> bool:
        """Whether lines can be ignored. Their ends leave lanes idle, and their starts misalign."""
        kernel, shape = self.kernel, self.kernel.root.type.shape
        return len(shape) > 1 and all(
            node.type.shape in (shape, ()) and (node in kernel.reads or node.kind in _POINTWISE)
            for node in (*kernel.reads, *kernel.nodes)
        )

    def _count(self, frame: Frame) -> Int:
        outer, _, lines, chunks = self._geometry(frame)
        count: Int = ceil_div(product(outer), lines) * chunks
        return count

    def _parked(self) -> list[Node]:
        """A value that may wait in the result's own line: a long softmax's weights.

        Only a reduction reads a value again, and then a tile has its lines whole.
        """
        kernel = self.kernel
        keeps_columns = all(
            node.kind is not Kind.LINE or node.op in REDUCTIONS for node in kernel.nodes
        )
        if not keeps_columns or any(node.reuses for node in kernel.writes):
            return []
        fitting = (node for node in kernel.nodes if node.type == kernel.root.type)
        return [node for node in fitting if node in kernel.reread][-1:]

    def _is_latency_bound(self) -> bool:
        """Long chains over long lines. Sums keep the usual width, which decides their order."""
        ops, width = {node.op for node in self.kernel.nodes}, self.kernel.root.type.shape[-1:]
        is_long = any(isinstance(size, int) and size >= LONG_LINE for size in width)
        return is_long and ops.isdisjoint(("sum", "prod")) and not ops.isdisjoint(COSTLY)

    def _emit(self, frame: Frame, tile: Tile) -> None:
        k = frame.k
        outer, width, lines, chunks = self._geometry(frame)
        if self._is_latency_bound():
            k.wide = INTERLEAVED * k.lanes
        elif not self._is_flat:
            nodes = *self.kernel.reads, *self.kernel.nodes
            narrow(k, [size for node in nodes for size in frame.shape(node)[-1:]])
        first, span = tile.number // chunks * lines, ceil_div(width, chunks * k.wide) * k.wide
        start = minimum(tile.number % chunks * span, width)
        with k.loop(first, minimum(first + lines, product(outer))) as flat:
            index, out = unravel(flat, outer), frame.out + flat * width
            emitter = (_OneLine if self._is_flat else Lines)(frame)
            emitter.parked = dict.fromkeys(self._parked(), out)
            line = emitter.result(index, flat * width)
            if chunks == 1:
                line.store(out)
            else:
                line.store_part(out, start, minimum(span, width - start))
