"""The kinds of arithmetic: how both operands are encoded for a dot step, and sums read back."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.dots import (
    MAX_BLOCK,
    SMALLEST_SCALE,
    ByteDot,
    DotStep,
    Int16Dot,
    magnitude,
    nearest,
)
from tilewright.backends.cpu.elementwise import nan_maximum
from tilewright.backends.cpu.hadamard import rotate_columns, rotate_line
from tilewright.backends.cpu.lines import Line, memory_line
from tilewright.backends.cpu.values import Pointer, Value, item_bytes, maximum, minimum
from tilewright.formats import INT8
from tilewright.formats.int8 import DEPTH_MULTIPLE, GROUP
from tilewright.formats.packed import Layout

Convert = Callable[[Value], Value]
Fold = Callable[[Value, Value], Value]
"""From a vector of one block's sums, and its columns' terms, to its share of the result."""


@dataclass(frozen=True)
class Arithmetic:
    """Floats as they are. K is cut into blocks, and each block is encoded by itself."""

    dot: DotStep
    layout: Layout

    is_plain: ClassVar[bool] = True  # whether encoding is no more than a change of type
    has_terms: ClassVar[bool] = False  # one 32-bit value for each column of each block
    encode_cycles: ClassVar[float] = 0.0  # for a vector of either operand

    @property
    def staged(self) -> str:
        """The type in which operands are encoded from."""
        return self.result

    @property
    def result(self) -> str:
        return self.dot.sum_type

    @property
    def depth_multiple(self) -> int:
        return self.dot.depth

    @property
    def max_depth(self) -> int:
        """Of a block: the result is seldom revisited, and rounding errors still grow slowly."""
        return 4096 // item_bytes(self.staged)

    @property
    def folds(self) -> bool:
        """Whether sums need a buffer of their own on the way to the result."""
        return self.has_terms or self.dot.sums_in_memory

    def encode_row(self, k: Builder, values: Pointer, depth: Value, row: Pointer) -> None:
        self.dot.encode(k, memory_line(values, depth), row)

    def column_encoder(self, k: Builder, panel: Pointer, depth: Value, terms: Pointer) -> Convert:
        """Look at a dense [depth, panel] matrix, which may be changed, and store its terms."""
        return lambda row: row

    def folder(self, row: Pointer) -> Fold:
        return lambda sums, terms: sums

    def _rows(self, panel: Pointer, row: Value) -> Value:
        return (panel + row * self.layout.panel).load(self.layout.panel)


class Rounded(Arithmetic):
    """Both operands rounded to the layout's type."""

    is_plain, encode_cycles = False, 2.0

    def encode_row(self, k: Builder, values: Pointer, depth: Value, row: Pointer) -> None:
        line, dtype = memory_line(values, depth), self.layout.format.dtype
        rounded = Line(depth, lambda at: line.read(at).astype(dtype).astype("float32"))
        self.dot.encode(k, rounded, row)


class Coded(Arithmetic):
    """Float rows against a format's own codes and scales, which the format has made in NumPy."""

    has_terms = True

    @property
    def max_depth(self) -> int:
        return min(self.layout.format.scale_depth, super().max_depth)

    def column_encoder(self, k: Builder, panel: Pointer, depth: Value, terms: Pointer) -> Convert:
        return lambda row: row.astype("int32") if "int" in self.layout.format.dtype else row

    def folder(self, row: Pointer) -> Fold:
        return operator.mul


class Widened(Arithmetic):
    """Exact products of bytes, as 16-bit integers."""

    dot: Int16Dot
    is_plain, encode_cycles = False, 1.0

    @property
    def staged(self) -> str:
        return "int16"

    def encode_row(self, k: Builder, values: Pointer, depth: Value, row: Pointer) -> None:
        memory_line(values, depth).store(self.dot.values(row))


@dataclass(frozen=True)
class Bytes(Arithmetic):
    """Exact products of bytes. Unsigned ones are shifted down by 128, which terms make good."""

    dot: ByteDot
    row_shift: int
    column_shift: int

    is_plain, has_terms, encode_cycles = False, True, 1.5

    @property
    def staged(self) -> str:
        return "int16"

    @property
    def depth_multiple(self) -> int:
        return max(self.dot.depth, self.layout.lanes)

    def encode_row(self, k: Builder, values: Pointer, depth: Value, row: Pointer) -> None:
        def signed(at: Value) -> Value:
            return ((values + at).load(k.lanes) - self.row_shift).astype("int8")

        self.dot.store_bytes(k, signed, depth, row, self.layout.bias - self.column_shift)

    def column_encoder(self, k: Builder, panel: Pointer, depth: Value, terms: Pointer) -> Convert:
        total = k.variable(k.value(0, "int32").splat(self.layout.panel))
        with k.loop(0, depth) as row:
            total.value += self._rows(panel, row).astype("int32")
        terms.store(total.value)
        return lambda row: row - self.column_shift

    def folder(self, row: Pointer) -> Fold:
        unbiased = self.dot.unbiased(row)
        return lambda sums, terms: unbiased(sums) + terms * self.row_shift


class Scaled(Arithmetic):
    """Floats quantised to integers, with a scale for each row and each column of a block."""

    is_plain, has_terms = False, True

    @property
    def result(self) -> str:
        return "float32"

    def folder(self, row: Pointer) -> Fold:
        scale, unbiased = self.dot.scale(row), self.dot.unbiased(row)

        def fold(sums: Value, terms: Value) -> Value:
            # The smaller scale first: no step then leaves float32's range unless the result does.
            smaller, larger = minimum(terms, scale), maximum(scale, terms)
            share: Value = unbiased(sums).astype("float32") * smaller * larger
            return share

        return fold

    def column_encoder(self, k: Builder, panel: Pointer, depth: Value, terms: Pointer) -> Convert:
        ones = k.value(1.0, "float32").splat(self.layout.panel)
        scales, boost = _in_range(ones, lambda boost: self._column_scales(panel, depth, boost))
        terms.store(scales / boost)
        factor = 1 / scales
        return lambda row: nearest(row * boost, factor)

    def _column_scales(self, panel: Pointer, depth: Value, boost: Value) -> Value:
        raise NotImplementedError

    def encode_row(self, k: Builder, values: Pointer, depth: Value, row: Pointer) -> None:
        def encode(boost: Value) -> Value:
            self._encode(k, values, depth, boost, row)
            return self.dot.scale(row)

        scale, boost = _in_range(k.value(1.0, "float32"), encode)
        with k.when(~boost.equals(1)):
            row.view("float32")[0] = scale / boost

    def _encode(
        self, k: Builder, values: Pointer, depth: Value, boost: Value, row: Pointer
    ) -> None:
        raise NotImplementedError


def _in_range(one: Value, measure: Callable[[Value], Value]) -> tuple[Value, Value]:
    """Scales come from squares. Where those left float32's range, measure again with a boost."""
    k, boost = one.k, one.k.variable(one)
    is_second = k.variable(0)
    with k.repeat() as leave_if:
        scales = measure(boost.value)
        leave_if(is_second.value > 0)
        boost.value = (scales < 1e-15).select(
            one * 2.0**80, (scales > 1e15).select(one * 2.0**-80, one)
        )
        changed = (~boost.value.equals(1)).astype("int32")
        leave_if((changed if one.lanes == 1 else changed.across(operator.or_)).equals(0))
        is_second.value = 1
    return scales, boost.value


class ScaledInt16(Scaled):
    """Rows and columns get a Euclidean norm that keeps every sum within int32."""

    dot: Int16Dot
    encode_cycles = 3.0
    NORM = 46000

    @property
    def max_depth(self) -> int:
        return 768  # the error grows with its square root, and here is below float16's

    def _scale(self, squares: Value, peak: Value) -> Value:
        floor = maximum(peak / 32767, SMALLEST_SCALE)
        return nan_maximum(squares.intrinsic("sqrt") / self.NORM, floor)

    def _column_scales(self, panel: Pointer, depth: Value, boost: Value) -> Value:
        squares, peak = (panel.k.variable(boost * 0) for _ in range(2))
        with panel.k.loop(0, depth) as row:
            x = self._rows(panel, row) * boost
            squares.value, peak.value = x.fma(x, squares.value), maximum(peak.value, abs(x))
        return self._scale(squares.value, peak.value)

    def _encode(
        self, k: Builder, values: Pointer, depth: Value, boost: Value, row: Pointer
    ) -> None:
        stored = memory_line(values, depth)
        line = Line(depth, lambda at: stored.read(at) * boost)
        squares, peak = (k.variable(k.value(0.0, "float32").splat(k.wide)) for _ in range(2))

        def measure(_: object, x: Value) -> None:
            squares.value, peak.value = x.fma(x, squares.value), maximum(peak.value, abs(x))

        line.sweep(k, measure)
        scale = self._scale(squares.value.across(operator.add), peak.value.across(maximum))
        self.dot.quantize(k, line, scale, row)


class ScaledInt8(Scaled):
    """As for the models' weights: both operands are first rotated, which spreads their outliers."""

    encode_cycles = 8.0

    @property
    def depth_multiple(self) -> int:
        return DEPTH_MULTIPLE

    @property
    def max_depth(self) -> int:
        return MAX_BLOCK

    def _encode(
        self, k: Builder, values: Pointer, depth: Value, boost: Value, row: Pointer
    ) -> None:
        rotated = k.stack("float32", MAX_BLOCK)
        rotate_line(values, rotated, depth, boost)
        self.dot.encode(k, replace(memory_line(rotated, depth), dense=rotated), row)

    def column_encoder(self, k: Builder, panel: Pointer, depth: Value, terms: Pointer) -> Convert:
        rotate_columns(panel, depth, self.layout.panel)
        return super().column_encoder(k, panel, depth, terms)

    def _column_scales(self, panel: Pointer, depth: Value, boost: Value) -> Value:
        k, groups = panel.k, depth // GROUP
        peak, widest = k.variable(boost * 0), k.variable(magnitude(boost * 0))
        with k.loop(0, groups) as group:
            squares = k.variable(boost * 0)
            with k.loop(group, depth, groups) as row:
                x = self._rows(panel, row) * boost
                squares.value, peak.value = x.fma(x, squares.value), maximum(peak.value, abs(x))
            widest.value = maximum(widest.value, magnitude(squares.value))
        norm = widest.value.view("float32").intrinsic("sqrt")
        scales: Value = INT8.scales(nan_maximum, peak.value, norm)
        return scales
