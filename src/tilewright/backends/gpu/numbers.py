"""The arithmetic of kernels, where Triton's own differs from the language's or is missing.

Triton's interpreter holds bfloat16 and float8 as bare integers. It computes wrongly with the first,
and rounds wrongly to both, so there they are converted by their bits. Nor can it broadcast a scalar
condition into a mask, so kernels compare whole tiles.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.backends import fits
from tilewright.backends.gpu.device import IS_INTERPRETED
from tilewright.ir.ops import HADAMARD_BLOCK

INTERPRETED = tl.constexpr(IS_INTERPRETED)
FLOAT8_MAX = tl.constexpr(448.0)
_LOG2_TAIL, _TAIL_END = tl.constexpr(fits.LOG2_TAIL), tl.constexpr(fits.TAIL_END)
_DEGREE = tl.constexpr(len(fits.LOG2_TAIL) - 1)
ROTATED = tl.constexpr(HADAMARD_BLOCK)


@triton.jit
def size(given):
    """A size is given as a number, or in a replayed graph by its address."""
    number = given + tl.full((), 0, tl.int32)
    if number.dtype.is_ptr():
        number = tl.load(number)
    return number


@triton.jit
def checked(index, limit, live, status, FAULT: tl.constexpr):
    """The index as int64, or 0 if it is outside 0 to `limit`; and whether it is inside."""
    zeros = tl.full(live.shape, 0, tl.int32)
    inside = (index + zeros >= 0) & (index + zeros < limit)
    tl.store(status + zeros, FAULT, live & ~inside)
    return tl.where(inside, index, 0).to(tl.int64), inside


@triton.jit
def convert(x, dtype: tl.constexpr):
    """The language's `astype`."""
    if x.dtype != dtype:
        if INTERPRETED and x.dtype == tl.bfloat16:
            x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        if INTERPRETED and dtype == tl.bfloat16:
            bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            x = tl.where(x == x, rounded, 0x7FC0).to(tl.uint16).to(dtype, bitcast=True)
        elif dtype.is_int() and x.dtype.is_floating():
            if x.dtype != tl.float64:
                x = x.to(tl.float32)
            limit: tl.constexpr = 1 << (dtype.primitive_bitwidth - 1)
            safe = tl.where(x < 1.0 * limit, tl.maximum(x, -1.0 * limit), 0).to(dtype)
            x = tl.where(x >= 1.0 * limit, tl.full((), limit - 1, dtype), safe)
        else:
            x = x.to(dtype)
    return x


# Float8 is E4M3 with a largest value of 448. A GPU without it keeps the same bits in uint8, and
# one that has the FNUZ variant reads them as half the value.


@triton.jit
def to_float8(x, dtype: tl.constexpr):
    if INTERPRETED or dtype == tl.uint8:
        # This moves the exponent to float8's bias, and float8's subnormals to float32's.
        bits = (tl.minimum(tl.abs(x), FLOAT8_MAX) * 2.0**-120).to(tl.int32, bitcast=True)
        code = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
        return (
            tl.where((x < 0) & (code > 0), code | 0x80, code).to(tl.uint8).to(dtype, bitcast=True)
        )
    else:
        return (x * (0.5 if dtype == tl.float8e4b8 else 1.0)).to(dtype)


@triton.jit
def from_float8(x, dtype: tl.constexpr):
    if INTERPRETED or x.dtype == tl.uint8:
        code = x.to(tl.uint8, bitcast=True).to(tl.uint16)
        half = ((code & 0x80) << 8 | (code & 0x7F) << 7).to(tl.float16, bitcast=True)
        return convert(half * (128.0 if x.dtype == tl.float8e4b8 else 256.0), dtype)
    elif dtype == tl.bfloat16:  # Triton's own way takes F2F, the slowest conversion, for each value
        return x.to(tl.float16).to(tl.float32).to(dtype)
    else:
        return x.to(dtype)


@triton.jit
def dot(a, b, sums, IS_TF32: tl.constexpr):
    """Triton's default for float32 would be TF32."""
    if INTERPRETED and a.dtype == tl.bfloat16:
        a, b = convert(a, tl.float32), convert(b, tl.float32)
    return tl.dot(a, b, sums, input_precision="tf32" if IS_TF32 else "ieee", out_dtype=sums.dtype)


@triton.jit
def largest(x, axis: tl.constexpr):
    """NumPy's `max` with `keepdims`: NaN if any is."""
    has_nan = tl.max((x != x).to(tl.int32), axis, keep_dims=True) > 0
    return tl.where(has_nan, float("nan"), tl.max(x, axis, keep_dims=True))


@triton.jit
def _product(x, axis: tl.constexpr):
    """Through logarithms in float64, which have no range to leave, whatever their order."""
    exponent = tl.sum(tl.log2(tl.abs(x).to(tl.float64)), axis, keep_dims=True)
    # Only a true zero or infinity may give one, since together they make NaN.
    held = tl.minimum(tl.maximum(exponent, -1000), 1000)
    size = tl.exp2(tl.where(tl.abs(exponent) < float("inf"), held, exponent))
    signs = tl.sum((x.to(tl.int32, bitcast=True) < 0).to(tl.int32), axis, keep_dims=True)
    return size * (1 - 2 * (signs % 2))


@triton.jit
def no_total(ROWS: tl.constexpr, COLUMNS: tl.constexpr, OP: tl.constexpr, RESULT: tl.constexpr):
    """What `reduce` starts from, for a result of that type."""
    if RESULT.is_int():
        return tl.full((ROWS, COLUMNS), RESULT.get_int_min_value() if OP == "max" else 0, RESULT)
    elif OP == "max":
        return tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    else:
        return tl.full((ROWS, COLUMNS), 1 if OP == "prod" else 0, tl.float64)


@triton.jit
def reduce(total, x, inside, axis: tl.constexpr, OP: tl.constexpr):
    """Sums and products are kept in float64, so that their error does not grow with the length."""
    if total.dtype.is_int() and OP == "max":
        return tl.maximum(total, tl.max(tl.where(inside, x, total), axis, keep_dims=True))
    elif OP == "max":
        peak = largest(tl.where(inside, x, float("-inf")), axis)
        return tl.maximum(total, peak, tl.PropagateNan.ALL)
    elif OP == "prod":
        return total * _product(tl.where(inside, x, 1).to(tl.float32), axis)
    else:
        return total + tl.sum(tl.where(inside, x, 0).to(total.dtype), axis, keep_dims=True)


@triton.jit
def round_to_even(x):
    shift = tl.full((), 2.0**52 if x.dtype == tl.float64 else 2.0**23, x.dtype)
    rounded = (tl.abs(x) + shift) - shift
    return tl.where(tl.abs(x) < shift, tl.where(x < 0, rounded * -1, rounded), x)


# Triton's `/`, `exp` and `sqrt` are approximate. The interpreter cannot call vendors' libraries.


@triton.jit
def divide(a, b):
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def exp(x):
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)


@triton.jit
def truth(condition):
    """The interpreter broadcasts a comparison of two floats as a float."""
    return tl.where(condition, 1, 0) != 0 if INTERPRETED else condition


@triton.jit
def log(x):
    return tl.log(x) if INTERPRETED else libdevice.log(x)


@triton.jit
def floor_divide(a, b):
    """As NumPy's, which gives 0 for a divisor of 0. Triton's rounds toward zero."""
    safe = tl.where((b == 0) | (b == -1), 1, b)
    quotient = a // safe
    quotient = tl.where((quotient * safe != a) & ((a ^ safe) < 0), quotient - 1, quotient)
    return tl.where(safe == b, quotient, a * b)


@triton.jit
def fmod(a, b):
    """Exact, by long division in float64. Triton's own takes one rounded step."""
    rest, size = tl.abs(a).to(tl.float64), tl.abs(b).to(tl.float64)
    unit = size * 2.0**126 * 2.0**126
    for _ in tl.static_range(10):
        rest -= tl.floor(rest / unit + 0.5) * unit
        unit *= 2.0**-28
    rest = tl.where(rest < 0, rest + size, rest).to(a.dtype)
    return tl.where(tl.abs(a) < tl.abs(b), a, tl.where(a < 0, rest * -1, rest))


@triton.jit
def sqrt(x):
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def tanh(x):
    if INTERPRETED:
        exact = 2 / (1 + tl.exp(x.to(tl.float64) * -2)) - 1
        return tl.where(tl.abs(x) < 1e-5, x, exact.to(x.dtype))
    else:
        return libdevice.tanh(x)


@triton.jit
def normal_cdf(x):
    """The CPU's polynomial takes a quarter of the instructions of `erf`."""
    if x.dtype == tl.float64:
        return 0.5 + 0.5 * tl.erf(x * tl.full((), 0.5**0.5, x.dtype))
    else:
        distance = tl.minimum(tl.abs(x), _TAIL_END, tl.PropagateNan.ALL)
        logarithm = tl.full(x.shape, _LOG2_TAIL[_DEGREE], x.dtype)
        for power in tl.static_range(_DEGREE - 1, -1, -1):
            logarithm = tl.fma(logarithm, distance, _LOG2_TAIL[power])
        tail = tl.where(x <= -_TAIL_END, 0, tl.exp2(logarithm))
        return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def rotate(x):
    """The Hadamard transform of each block of a tile's columns, in six equal steps."""
    count: tl.constexpr = x.numel // ROTATED
    blocks = tl.reshape(x, (count, ROTATED))
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.reshape(blocks, (count, ROTATED // 2, 2)))
        blocks = tl.reshape(tl.permute(tl.join(even + odd, even - odd), 0, 2, 1), (count, ROTATED))
    return tl.reshape(blocks, x.shape) * 0.125


@triton.jit
def to_key(x):
    """An int32 that sorts as the float does, with NaN below all."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return tl.where(x == x, bits ^ (bits >> 31 & 0x7FFFFFFF), -0x7FFFFFFF)


@triton.jit
def from_key(key):
    return (key ^ (key >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
