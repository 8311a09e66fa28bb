"""Inner products: for a few rows against columns that are dense along K, as in `x @ w.T`."""

import operator
from dataclasses import dataclass

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.dots import outer_product
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.packing import even_blocks
from tilewright.backends.cpu.microkernel import Rows
from tilewright.backends.cpu.values import Int, Value, joined, minimum

WIDTH = 4  # columns in a register tile
STRIP = 24  # rows that pass each tile's columns while those are in L1


def height(isa: Isa) -> int:
    return (isa.registers - 1) // (WIDTH + 1)


@dataclass(frozen=True)
class InnerProducts:
    """Lanes run along K, so neither operand is repacked. Each sum is folded once, at its end."""

    isa: Isa

    def multiply(
        self,
        k: Builder,
        rows: Rows,
        columns: Rows,
        out: Rows,
        count: Value,
        width: Value,
        depth: Value,
        accumulate: Value,
    ) -> None:
        each = even_blocks(count, height(self.isa), 1)
        with k.blocks(0, width, WIDTH) as (left, valid), k.blocks(0, count, each) as (top, now):
            for tall in range(1, height(self.isa) + 1):
                with k.when(now.equals(tall)):
                    sums = self._tile(k, rows.moved(top), tall, columns.moved(left), valid, depth)
                    _store(sums, out.moved(top, left), valid, accumulate)

    def _tile(
        self, k: Builder, rows: Rows, count: int, columns: Rows, valid: Value, depth: Value
    ) -> list[Value]:
        dtype = rows.start.dtype
        lanes = k.lanes_of(dtype)
        lefts = [rows.at(row) for row in range(count)]
        rights = [columns.at(minimum(column, valid - 1)) for column in range(WIDTH)]
        sums = [[k.variable(k.value(0, dtype).splat(lanes)) for _ in rights] for _ in lefts]

        def step(at: Int, mask: Int | None) -> None:
            outer_product(
                sums,
                lambda row: (lefts[row] + at).load(lanes, mask),
                lambda column: (rights[column] + at).load(lanes, mask).astype(dtype),
                lambda total, a, b: a.fma(b, total),
            )

        k.sweep(0, depth, lanes, step)
        return [_fold([total.value for total in row]) for row in sums]


def dot(k: Builder, row: Rows, column: Rows, out: Rows, depth: Value, accumulate: Value) -> None:
    """A tile's width goes along K, since one vector would wait for itself.

    Only for a result of one value. In a larger one, it would round unlike its neighbours.
    """
    dtype = row.start.dtype
    lanes = WIDTH * k.lanes_of(dtype)
    total = k.variable(k.value(0, dtype).splat(lanes))

    def step(at: Int, mask: Int | None) -> None:
        a, b = ((each.start + at).load(lanes, mask).astype(dtype) for each in (row, column))
        total.value = a.fma(b, total.value)

    k.sweep(0, depth, lanes, step)
    _store([total.value.across(operator.add).splat(WIDTH)], out, k.value(1), accumulate)


def _store(sums: list[Value], out: Rows, valid: Value, accumulate: Value) -> None:
    k, totals = valid.k, [valid.k.variable(each) for each in sums]
    with k.when(accumulate > 0):
        for row, total in enumerate(totals):
            total.value += out.at(row).load(WIDTH, valid)
    for row, total in enumerate(totals):
        out.at(row).store(total.value, valid)


def _fold(vectors: list[Value]) -> Value:
    """A lane for the sum of each vector."""
    lanes = vectors[0].lanes
    while lanes > WIDTH:  # halves first: few shuffles then have to cross the register
        lanes //= 2
        vectors = [v.shuffle(range(lanes)) + v.shuffle(range(lanes, 2 * lanes)) for v in vectors]
    whole = joined(vectors)
    while whole.lanes > WIDTH:
        whole = whole.shuffle(range(0, whole.lanes, 2)) + whole.shuffle(range(1, whole.lanes, 2))
    return whole
