"""Concatenates by copying runs of memory, which may have named sizes, and which threads share."""

from tilewright.backends.cpu.cpython import WORD
from tilewright.backends.cpu.frame import Frame, Stage, Template, Tile, product
from tilewright.backends.cpu.lines import TILE_ELEMENTS
from tilewright.backends.cpu.values import Int, ceil_div, item_bytes, maximum, minimum
from tilewright.compiler.strides import unravel


class Join(Template):
    def stages(self) -> list[Stage]:
        return [Stage(self._count, self._emit)]

    def _count(self, frame: Frame) -> Int:
        count: Int = ceil_div(product(frame.shape(self.kernel.root)), TILE_ELEMENTS)
        return count

    def _emit(self, frame: Frame, tile: Tile) -> None:
        k, root = frame.k, self.kernel.root
        shape, axis = frame.shape(root), root.attributes["axis"]
        start, block = tile.number * TILE_ELEMENTS, product(shape[axis:])
        stop = minimum(start + TILE_ELEMENTS, product(shape))
        with k.loop(start // block, ceil_div(stop, block)) as flat:
            index, first = unravel(flat, shape[:axis]), flat * block
            for part in root.operands:
                last = first + product(frame.shape(part)[axis:])
                low, high = maximum(first, start), minimum(last, stop)
                with k.when(low < high):
                    source = frame.memory(part).at(*index) + (low - first)
                    size = (high - low) * item_bytes(source.dtype)
                    k.call("memcpy", frame.out + low, source, size, returns=WORD)
                first = last
