"""Eight-bit weights with one scale for each output column."""

from collections.abc import Callable
from typing import Any

from tilewright.formats.base import Format

# Values i, i + K/16, i + 2K/16... of a column form a group whose Euclidean norm is bounded, which
# lets AVX2 sum 16 products in 16 bits. Members lie far apart so that one outlier, which a rotation
# spreads over its neighbours, cannot fill a group. The bound rarely binds.
GROUP = 16
GROUP_NORM = 208
ROUNDING_NORM = 0.5 * GROUP**0.5  # the most that rounding can add to a group's norm

DEPTH_MULTIPLE = 64
MAX_DEPTH = 131072  # sums of 127 * 127 stay within int32


class Int8(Format):
    def quantize(self, xp: Any, columns: Any) -> tuple[Any, Any]:
        count, depth = columns.shape
        groups = xp.reshape(columns, (count, GROUP, depth // GROUP))
        norms = xp.sqrt(xp.max(xp.sum(groups * groups, axis=1), axis=-1, keepdims=True))
        peaks = xp.max(xp.abs(columns), axis=-1, keepdims=True)
        scales = self.scales(xp.maximum, peaks, norms)
        return xp.astype(xp.round(columns / scales), "int8"), scales

    def scales(self, maximum: Callable[[Any, Any], Any], peaks: Any, norms: Any) -> Any:
        """From each column's largest magnitude, and the largest norm among its groups."""
        return maximum(maximum(peaks / 127, norms / (GROUP_NORM - ROUNDING_NORM)), 1e-18)


INT8 = Int8("int8")
