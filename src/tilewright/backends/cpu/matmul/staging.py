"""Copies a block of a matrix, of any type and strides, into dense rows or panels."""

from typing import NamedTuple

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.matmul.job import View
from tilewright.backends.cpu.values import Int, Pointer, Value, item_bytes, joined

ROWS_AHEAD = 2  # to prefetch: pieces of rows are too short for the hardware to learn
LANE_BYTES = 16  # shuffles are cheap within this part of a vector


class Target(NamedTuple):
    """Rows that are padded to whole vectors, and cut into panels if `panel` is not 0."""

    start: Pointer
    row_stride: Int  # in bytes, as is the next
    panel_stride: Int = 0
    panel: int = 0

    def at(self, row: Int, column: Int) -> Pointer:
        offset = row * self.row_stride
        if self.panel:
            offset, column = offset + column // self.panel * self.panel_stride, column % self.panel
        return (self.start.view("int8") + offset).view(self.start.dtype) + column


def stage(source: View, rows: Int, columns: Int, target: Target) -> None:
    k = source.start.k
    k.outline(_stage, source, k.value(rows), k.value(columns), target)


def _stage(k: Builder, source: View, rows: Value, columns: Value, target: Target) -> None:
    assert target.panel % k.lanes_of(target.start.dtype) == 0, "a panel holds whole vectors"
    dtype = target.start.dtype

    def copy(row: Value, column: Value) -> None:
        target.at(row, column).store(source.at(row, column).load().astype(dtype))

    with k.when(source.has_dense_rows):
        _copy_rows(k, source, rows, columns, target)
    k.return_if(source.has_dense_rows)
    with k.when(~source.has_dense_columns), k.loop(0, rows) as row, k.loop(0, columns) as column:
        copy(row, column)
    k.return_if(~source.has_dense_columns)
    lanes, side = k.lanes_of(dtype), LANE_BYTES // item_bytes(dtype)
    whole_rows, whole_columns = rows - rows % side, columns - columns % lanes
    with k.loop(0, whole_columns, lanes) as column:
        transpose([source.at(0, column + i) for i in range(lanes)], whole_rows, target, column)
    with (
        k.loop(whole_rows.equals(rows).select(whole_columns, 0), columns) as column,
        k.loop((column < whole_columns).select(whole_rows, 0), rows) as row,
    ):
        copy(row, column)


def _copy_rows(k: Builder, source: View, rows: Value, columns: Value, target: Target) -> None:
    dtype = target.start.dtype
    lanes = k.lanes_of(dtype)
    chunk = target.panel or 4 * lanes
    whole = columns - columns % chunk
    with k.loop(0, rows) as row:
        line, later = source.at(row, 0), source.at(row + ROWS_AHEAD, 0)
        with k.loop(0, whole, chunk) as column:
            for offset in range(0, chunk, CACHE_LINE // item_bytes(line.dtype)):
                (later + column + offset).prefetch()
            target.at(row, column).store((line + column).load(chunk).astype(dtype))

        def copy(column: Int, count: Int | None) -> None:
            target.at(row, column).store((line + column).load(lanes, count).astype(dtype))

        k.sweep(whole, columns, lanes, copy)


def transpose(lines: list[Pointer], rows: Value, target: Target, column: Value) -> None:
    """One vector of dense columns. Loads put the squares in place, so no shuffle leaves a lane."""
    k, dtype = target.start.k, target.start.dtype
    lanes, side = k.lanes_of(dtype), LANE_BYTES // item_bytes(dtype)

    def zipped(a: Value, b: Value, half: int) -> Value:
        firsts = (i // side * side + half * side // 2 + i % side // 2 for i in range(lanes))
        return a.shuffle([first + i % 2 * lanes for i, first in enumerate(firsts)], b)

    with k.loop(0, rows, side) as row:
        pieces = [(line + row).load(side) for line in lines]
        vectors = [joined(pieces[first::side]).astype(dtype) for first in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
            vectors = [zipped(a, b, half) for a, b in pairs for half in (0, 1)]
        for offset, vector in enumerate(vectors):
            target.at(row + offset, column).store(vector)
