"""Finding pages in the KV cache, and the kernel that fills them."""

from typing import cast

from tilewright.backends.cpu.dots import SMALLEST_SCALE, magnitude, on_stack
from tilewright.backends.cpu.frame import Frame, Stage, Template, Tile
from tilewright.backends.cpu.lines import Line, Lines, memory_line
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div, maximum, minimum
from tilewright.backends.faults import BAD_PAGE
from tilewright.ir.paged import KEYS, PAGE, SCALED_TYPES, VALUES

WRITE_TILE = 16  # tokens of one head: their keys fill whole cache lines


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


def scales_of(part: Pointer, size: int) -> Pointer:
    """The scales of an integer page's keys or values."""
    return (part + PAGE * size).view("float32")


class WriteCache(Template):
    def stages(self) -> list[Stage]:
        return [Stage(self._count, self._emit)]

    def _count(self, frame: Frame) -> Int:
        rows, heads, _ = frame.shape(self.kernel.root.operands[1])
        count: Int = ceil_div(rows, WRITE_TILE) * heads
        return count

    def _emit(self, frame: Frame, tile: Tile) -> None:
        k, cache = frame.k, Cache(frame)
        _, keys, values, *_ = self.kernel.root.operands
        rows = frame.shape(keys)[0]
        # By head first, as attention's tiles are, so that a thread tends to read what it wrote.
        blocks = ceil_div(rows, WRITE_TILE)
        head, first = tile.number // blocks, tile.number % blocks * WRITE_TILE
        with k.loop(first, minimum(first + WRITE_TILE, rows)) as row:
            position, sequence, lines = cache.position(row), cache.sequence(row), Lines(frame)
            for part, node in ((KEYS, keys), (VALUES, values)):
                page = cache.page(sequence, position, head, part)
                store_head(lines.line(node, (row, head)), page, position % PAGE, part)


def store_head(line: Line, page: Pointer, slot: Value, part: int) -> None:
    """Put one token's key or value into that part of a page."""
    if page.dtype in SCALED_TYPES:
        _store_scaled(line, page, slot, part)
    elif part == KEYS:
        _scatter(line, page + slot, PAGE)
    else:
        line.store(page + slot * line.width)


def _store_scaled(line: Line, page: Pointer, slot: Value, part: int) -> None:
    k, dot, size = page.k, page.k.isa.int16_dot, line.width
    assert isinstance(size, int)
    row = k.stack("int8", cast(int, dot.row_bytes(size)))
    stored, pair = dot.values(row), "int32"
    if page.dtype == "int16":
        dot.encode(k, line, row)
    else:
        line, peak = (
            memory_line(on_stack(k, line), size),
            k.variable(k.value(0, "int32").splat(k.wide)),
        )

        def measure(_: object, x: Value) -> None:
            peak.value = maximum(peak.value, magnitude(x))

        line.sweep(k, measure)
        dot.quantize(
            k, line, maximum(SMALLEST_SCALE, peak.value.across(maximum).view("float32") / 127), row
        )
        wide, stored, pair = memory_line(stored, size), k.stack("int8", size), "int16"
        Line(size, lambda at: wide.read(at).astype("int8")).store(stored)
    scales_of(page, size)[slot] = row.view("float32")[0]
    if part == KEYS:
        _scatter(memory_line(stored.view(pair), size // 2), page.view(pair) + slot, PAGE)
    else:
        _scatter(memory_line(stored, size), page + slot // 2 * 2 * size + slot % 2, 2)


def _scatter(line: Line, start: Pointer, stride: int) -> None:
    line.sweep(start.k, lambda at, x: (start + at.position * stride).scatter(x, stride, at.count))
