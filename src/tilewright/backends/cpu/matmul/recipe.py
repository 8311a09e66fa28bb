"""All that is compiled into a library kernel, and which arithmetic suits which operands."""

import math
from dataclasses import dataclass, replace

from tilewright.backends.activation import Activation
from tilewright.backends.cpu.dots import FLOAT_DOT, DotStep, FloatDot
from tilewright.backends.cpu.isa import STREAMS, Isa
from tilewright.backends.cpu.matmul.arithmetic import (
    Arithmetic,
    Bytes,
    Coded,
    Rounded,
    ScaledInt8,
    ScaledInt16,
    Widened,
)
from tilewright.backends.cpu.matmul.packing import SkewedLayout
from tilewright.backends.cpu.microkernel import Microkernel
from tilewright.backends.cpu.targets.amx import TileDot, TileMicrokernel
from tilewright.backends.cpu.values import item_bytes
from tilewright.formats import BFLOAT16, FORMATS, INT8, Format
from tilewright.formats.packed import Layout

BYTES = ("int8", "uint8")
PRECISIONS = ("bfloat16", "int16", "int8")


@dataclass(frozen=True)
class Recipe:
    isa: Isa
    arithmetic: Arithmetic
    a: str
    b: str | None  # None if it comes packed
    c: str
    activation: Activation | None = None
    rows: int = 0  # in a register tile; with `unroll`, see Microkernel
    unroll: int = 0

    @property
    def reads_a_in_place(self) -> bool:
        return self.arithmetic.is_plain and self.a == self.arithmetic.staged

    @property
    def reads_b_in_place(self) -> bool:
        return self.arithmetic.is_plain and self.b is not None

    @property
    def final(self) -> str:
        """The type of the bias, in which the epilogue works. It loses nothing of c."""
        return "float64" if self.c == "float64" else self.arithmetic.result

    @property
    def has_rivals(self) -> bool:
        """Whether the algorithms that Python builds from smaller products can take its place."""
        return self.reads_a_in_place and self.a == self.b == self.c

    def microkernel(self, format: Format | None = None) -> Microkernel:
        """For the arithmetic's own panels, or for a matrix in this format, read where it lies."""
        arithmetic = self.arithmetic
        # Such a matrix's rows are taken as four streams, which needs the fewest address registers.
        layout = (
            replace(arithmetic.layout, format=format, streams=4) if format else arithmetic.layout
        )
        edges = not arithmetic.folds, self.reads_b_in_place
        dot = arithmetic.dot
        if isinstance(dot, TileDot):
            if layout.streams == 1:
                return TileMicrokernel(self.isa, dot, layout, rows=self.rows)
            dot = dot.vector_step  # for a caller's own layout
        return Microkernel(self.isa, dot, layout, *edges, self.rows, self.unroll)


def deepest_exact(a: str, b: str, addend: int = 0) -> int:
    """The most products of bytes of these types whose sum, with such an addend, fits int32."""
    largest = math.prod(255 if dtype == "uint8" else 128 for dtype in (a, b))
    return (2**31 - 1 - addend) // largest


def choose_arithmetic(
    isa: Isa, a: str, b: str, precision: str | Format | None, is_packed: bool
) -> Arithmetic:
    """For operands of these types. A packed layout depends on `a` only through its kind."""

    def parts(dot: DotStep, format: Format) -> tuple[DotStep, Layout]:
        narrowing = item_bytes(dot.sum_type) // 4
        # A panel is as wide as the tallest tile, which then reads whole lines in order.
        lanes, vectors = isa.lanes // narrowing, max(isa.registers // 8, format.fewest_vectors)
        plain = SkewedLayout(format, vectors * lanes, lanes, STREAMS if is_packed else 1)
        return dot, dot.layout(plain)

    if a in BYTES and b in BYTES:
        if isa.byte_dot:
            row_shift, column_shift = (128 * (dtype == "uint8") for dtype in (a, b))
            layout = parts(isa.byte_dot, INT8)[1]
            return Bytes(isa.byte_dot, layout, row_shift, column_shift)
        return Widened(*parts(isa.int16_dot, Format(b if is_packed else "int16")))
    if isinstance(precision, Format):
        return Coded(*parts(FLOAT_DOT, precision))
    if precision == "int8":
        return ScaledInt8(*parts(isa.byte_dot or isa.int8_dot, INT8))
    if precision == "int16":
        return ScaledInt16(*parts(isa.int16_dot, Format("int16")))
    if precision == "bfloat16":  # only when asked for: its instructions drop denormals
        if isa.bfloat16_dot:
            return Rounded(*parts(isa.bfloat16_dot, Format("bfloat16")))
        return Rounded(*parts(FLOAT_DOT, BFLOAT16))
    wide = "float64" if "float64" in (a, b) else "float32"
    return Arithmetic(
        *parts(FloatDot(wide), FORMATS.get(b, Format(b)) if is_packed else Format(wide))
    )
