"""Sixteen-bit weights with one scale for each output column."""

from typing import Any

from tilewright.formats.base import Format

# Rows of activations have a Euclidean norm of 32,000, so by Cauchy and Schwarz no sum leaves
# int32. That leaves room for what rounding adds to both norms, up to a depth of two million.
NORM = 64_000


class Int16(Format):
    def quantize(self, xp: Any, columns: Any) -> tuple[Any, Any]:
        norms = xp.sqrt(xp.sum(columns * columns, axis=-1, keepdims=True))
        peaks = xp.max(xp.abs(columns), axis=-1, keepdims=True)
        scales = xp.maximum(xp.maximum(peaks / 32_000, norms / NORM), 1e-18)
        return xp.astype(xp.round(columns / scales), "int16"), scales


INT16 = Int16("int16")
