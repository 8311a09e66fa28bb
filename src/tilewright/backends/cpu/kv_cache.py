"""Finding pages in the KV cache, and the kernel that fills them."""

import numpy as np

from tilewright.backends.cpu.frame import BAD_PAGE, Frame, Stage, Template, Tile
from tilewright.backends.cpu.lines import Lines
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div, maximum, minimum
from tilewright.ir.paged import KEYS, PAGE, VALUES

WRITE_TILE = 8  # tokens


class Cache:
    """Finds the pages of a row. Every index is checked before it is used."""

    def __init__(self, frame: Frame) -> None:
        root = frame.kernel.root
        cache, *_, layer, positions, sequences, table = root.operands
        writes = root.op == "write_cache"
        self._frame = frame
        self._memory = frame.contiguous(frame.out, cache) if writes else frame.memory(cache)
        self._pages, layers, *_ = frame.shape(cache)
        self._layer = frame.check_index(frame.memory(layer).pointer.load(), layers, BAD_PAGE)
        self._positions, self._sequences, self._table = map(
            frame.memory, (positions, sequences, table)
        )
        self.sequence_count, self.width = frame.shape(table)

    def position(self, row: Int) -> Value:
        return self._frame.check_index(self._positions.at(row).load(), self.width * PAGE, BAD_PAGE)

    def sequence(self, row: Int) -> Value:
        stored = self._sequences.at(row).load()
        return self._frame.check_index(stored, self.sequence_count, BAD_PAGE)

    def page(self, sequence: Value, position: Value, head: Int, part: int) -> Pointer:
        stored = self._table.at(sequence, position // PAGE).load()
        page = self._frame.check_index(stored, self._pages, BAD_PAGE)
        return self._memory.at(page, self._layer, head, part)


class WriteCache(Template):
    def stages(self) -> list[Stage]:
        return [Stage(self._count, self._emit)]

    def _count(self, frame: Frame) -> Int:
        count: Int = ceil_div(frame.shape(self.kernel.root.operands[1])[0], WRITE_TILE)
        return count

    def _emit(self, frame: Frame, tile: Tile) -> None:
        k, cache = frame.k, Cache(frame)
        _, keys, values, *_ = self.kernel.root.operands
        rows, heads, size = frame.shape(keys)
        largest = float(np.finfo(frame.out.dtype).max)

        def narrow(value: Value) -> Value:
            clamped: Value = minimum(largest, maximum(-largest, value))
            return clamped.astype(frame.out.dtype)

        first = tile.number * WRITE_TILE
        with k.loop(first, minimum(first + WRITE_TILE, rows)) as row, k.loop(0, heads) as head:
            position, sequence, lines = cache.position(row), cache.sequence(row), Lines(frame)
            key = cache.page(sequence, position, head, KEYS) + position % PAGE
            value = cache.page(sequence, position, head, VALUES) + position % PAGE * size
            lines.line(keys, (row, head)).sweep(
                k, lambda at, x: (key + at.position * PAGE).scatter(narrow(x), PAGE, at.count)
            )
            lines.line(values, (row, head)).sweep(
                k, lambda at, x: (value + at.position).store(narrow(x), at.count)
            )
