"""Adds rows or elements into a table of zeros. A tile owns some of it, so sums have one order."""

from tilewright.backends.cpu.frame import Frame, Stage, Template, Tile, product
from tilewright.backends.cpu.lines import TILE_ELEMENTS, Column, Lines
from tilewright.backends.cpu.values import Int, Value, ceil_div, maximum, minimum
from tilewright.backends.faults import BAD_INDEX
from tilewright.compiler.strides import unravel

SHORT_ROW = 4


class ScatterAdd(Template):
    def stages(self) -> list[Stage]:
        return [Stage(self._count, self._emit)]

    def _count(self, frame: Frame) -> Int:
        root = self.kernel.root
        work = product(frame.shape(root)) + product(frame.shape(root.operands[1]))
        # Each tile reads every index, and guesses wrongly whose it is: more than a short row costs.
        is_short = frame.k.value(product(frame.shape(root)[1:])) < SHORT_ROW
        count: Int = minimum(ceil_div(work, TILE_ELEMENTS), is_short.select(1, frame.threads))
        return count

    def _emit(self, frame: Frame, tile: Tile) -> None:
        k, (indices, rows), tiles = frame.k, self.kernel.root.operands, self._count(frame)
        (count, *inner, width), outer = frame.shape(self.kernel.root), frame.shape(indices)
        first, stop = (number * count // tiles for number in (tile.number, tile.number + 1))
        lines = product(inner)
        (frame.out + first * lines * width).clear((stop - first) * lines * width)
        with k.loop(0, product(outer)) as flat:
            index = unravel(flat, outer)
            row = frame.check_index(Lines(frame).element(indices, index), count, BAD_INDEX)
            with k.when((row >= first) & (row < stop)), k.loop(0, lines) as line:
                out = frame.out + (row * lines + line) * width

                def add(at: Column, value: Value) -> None:
                    place = out + at.position
                    if width == 1:
                        place.store(place.load() + value.lane(0))
                    else:
                        place.store(place.load(k.wide, at.count) + value, at.count)

                Lines(frame).line(rows, (*index, *unravel(line, inner))).sweep(k, add)


class ScatterAlong(Template):
    def stages(self) -> list[Stage]:
        return [Stage(self._count, self._emit)]

    def _lines(self, frame: Frame) -> tuple[Int, Int]:
        """In all, and in each tile."""
        root = self.kernel.root
        *outer, width = frame.shape(root)
        work = width + frame.shape(root.operands[1])[-1]
        return product(outer), maximum(TILE_ELEMENTS // work, 1)

    def _count(self, frame: Frame) -> Int:
        count: Int = ceil_div(*self._lines(frame))
        return count

    def _emit(self, frame: Frame, tile: Tile) -> None:
        k, (indices, values), (lines, each) = frame.k, self.kernel.root.operands, self._lines(frame)
        (*outer, length), width = frame.shape(values), frame.shape(self.kernel.root)[-1]
        first, stop = tile.number * each, minimum((tile.number + 1) * each, lines)
        (frame.out + first * width).clear((stop - first) * width)
        with k.loop(first, stop) as line:
            index, out = unravel(line, outer), frame.out + line * width
            with k.loop(0, length) as at:
                column, value = (Lines(frame).element(n, (*index, at)) for n in (indices, values))
                out[frame.check_index(column, width, BAD_INDEX)] += value
