"""The dot step for int4 weights: a group is summed in registers, and then multiplied once."""

import operator
from collections.abc import Callable
from functools import partial
from itertools import chain

from tilewright.backends.cpu.builder import Builder, Variable
from tilewright.backends.cpu.dots import HEADER_BYTES, ByteDot, Panel, Sums, outer_product
from tilewright.backends.cpu.values import Int, Pointer, Value
from tilewright.formats.int4 import GROUP, RUN, ZERO, GroupedLayout
from tilewright.formats.packed import Layout

_WORDS = GROUP // 4 + 1  # of a row's group: its bytes, then what its sum starts from


class NibbleDot(ByteDot):
    """Codes are multiplied as they are stored, from 0 to 15. Sums start at what cancels that."""

    depth, unroll, cycles = GROUP, 1, 10.0
    spare_registers, sums_in_memory = 2, True
    max_rows = 5  # a word stays in its register for both halves, so six would spill on AVX-512

    def __init__(self, byte_dot: ByteDot | None = None) -> None:
        self._byte_dot = byte_dot

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._byte_dot})"

    def layout(self, plain: Layout) -> Layout:
        return GroupedLayout(plain.format, plain.panel, plain.lanes, plain.streams, RUN)

    def row_bytes(self, depth: Int) -> Int:
        return HEADER_BYTES + depth // GROUP * _WORDS * 4

    def store_bytes(
        self, k: Builder, read: Callable[[Value], Value], width: Int, row: Pointer, bias: int
    ) -> None:
        with k.loop(0, width // GROUP) as group:
            start, total = row + HEADER_BYTES + group * _WORDS * 4, k.zeros("int32")
            for at in range(0, GROUP, k.lanes):
                (start + at).store(values := read(group * GROUP + at))
                total += values.astype("int32")
            (start + GROUP).view("int32")[0] = self.first_sum(total * -ZERO)

    def unbiased(self, row: Pointer) -> Callable[[Value], Value]:
        return lambda sums: sums

    def step(self, k: Builder, sums: Sums, rows: list[Pointer], panel: Panel, step: Value) -> None:
        def word(number: int, row: int) -> Value:
            return (rows[row] + HEADER_BYTES).view("int32")[step * _WORDS + number].splat(k.lanes)

        def codes(number: int, vector: int) -> Value:
            return panel.load(number // 2, "int32", vector) >> number % 2 * 4 & 0x0F0F0F0F

        vectors = range(len(sums[0]))
        parts = [[k.variable(word(_WORDS - 1, row)) for _ in vectors] for row in range(len(sums))]
        for number in range(GROUP // 4):
            self.add_products(parts, partial(word, number), partial(codes, number))
        multipliers = [panel.multipliers(vector).load(k.lanes) for vector in vectors] * len(sums)
        for total, part, factor in zip(chain(*sums), chain(*parts), multipliers, strict=True):
            total.value += self.multiplied(part.value, factor.astype("int32"))

    def first_sum(self, terms: Value) -> Value:
        """From lanes that each stand for every so many of a group's values."""
        return terms.across(operator.add)

    def add_products(
        self,
        parts: list[list[Variable]],
        activations: Callable[[int], Value],
        codes: Callable[[int], Value],
    ) -> None:
        def add(total: Value, a: Value, w: Value) -> Value:
            return self.instruction(total, w.view("int8"), a.view("int8"))

        outer_product(parts, activations, codes, add)

    def instruction(self, total: Value, weights: Value, activations: Value) -> Value:
        if self._byte_dot:
            return self._byte_dot.instruction(total, weights, activations)
        w, a = weights.view("int16"), activations.view("int16")
        pairs = ((w & 15) * (a << 8 >> 8) + (w >> 8) * (a >> 8)).view("int32")
        return total + (pairs >> 16) + (pairs << 16 >> 16)

    def multiplied(self, part: Value, multipliers: Value) -> Value:
        return part * multipliers
