"""The element-wise operations on vectors. None calls the C library, so all of them vectorise."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tilewright.backends.cpu.values import Operand, Value, maximum, minimum
from tilewright.backends.fits import LOG2_TAIL, TAIL_END

# Adding 1.5 * 2^23 to a small float32 rounds it to an integer, which then sits in the low bits.
ROUNDER = 1.5 * 2**23
_LN2_HIGH = 0.693359375  # has few bits, so its product with an exponent is exact
_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820  # times 2^192


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with the constant term first."""
    result = x.k.value(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = result.fma(x, coefficient)
    return result


def shallow_polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """Estrin's scheme: a product or two more than Horner's rule, in a chain half as long."""
    if len(coefficients) == 1:
        return x.k.value(coefficients[0], x.dtype)
    pairs = zip(coefficients[::2], coefficients[1::2], strict=False)
    terms = [x.fma(high, low) for low, high in pairs]
    return shallow_polynomial(x * x, [*terms, *coefficients[2 * len(terms) :]])


def _series(terms: int, term: Callable[[int], float]) -> list[float]:
    return [term(n) for n in range(terms)]


def _power_of_two(exponent: Value) -> Value:
    """Only the exponent's low bits count."""
    return ((exponent + 127) << 23).view("float32")


def exp(x: Value) -> Value:
    x = minimum(89.0, maximum(-104.0, x))
    shifted = x.fma(1 / math.log(2), ROUNDER)
    power = shifted - ROUNDER
    rest = power.fma(_LN2_HIGH - math.log(2), power.fma(-_LN2_HIGH, x))
    factor = shallow_polynomial(rest, _series(8, lambda n: 1 / math.factorial(n)))
    # In two halves, so that overflow and underflow happen in the multiplications.
    exponent = (shifted.view("int32") << 16) >> 16
    half = exponent >> 1
    return factor * _power_of_two(half) * _power_of_two(exponent - half)


def exp_of_negative(x: Value, degree: int = 6) -> Value:
    """A cheaper e^x for x <= 0, with an error that is small beside 1. It is 0 from -88 down.

    A degree of 6 is good for float32, and 4 for 18 bits.
    """
    x = maximum(-88.0, x)
    shifted = x.fma(1 / math.log(2), ROUNDER)
    rest = x.fma(1 / math.log(2), ROUNDER - shifted)
    return _exp2(shifted, rest, degree)


def _exp2(shifted: Value, rest: Value, degree: int) -> Value:
    """2 to the power of an integer, which is given plus ROUNDER, and a rest of at most a half."""
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, degree, domain=[-0.5, 0.5])
    coefficients = fit.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32).tolist()
    return shallow_polynomial(rest, coefficients) * _power_of_two(shifted.view("int32"))


def normal_cdf(x: Value) -> Value:
    """The tail's logarithm is nearly a parabola, so this needs no division and no second case."""
    logarithm = shallow_polynomial(minimum(TAIL_END, abs(x)), LOG2_TAIL)
    shifted = logarithm + ROUNDER
    tail = _exp2(shifted, logarithm - (shifted - ROUNDER), 5)
    return (x < 0).select(tail, 1 - tail)


def log(x: Value) -> Value:
    """With x = 2^e m, and m near 1, log m is a short series in (m - 1) / (m + 1)."""
    is_tiny = x < 2.0**-126
    bits = is_tiny.select(x * 2.0**24, x).view("int32")
    exponent = bits - 0x3F3504F3 >> 23  # of the square root of a half
    m = (bits - (exponent << 23)).view("float32")
    s, e = (m - 1) / (m + 1), exponent.astype("float32")
    e = is_tiny.select(e - 24, e)
    result = e.fma(math.log(2), s * polynomial(s * s, _series(5, lambda n: 2 / (2 * n + 1))))
    result = (x < math.inf).select(result, x)
    return (x > 0).select(result, x.equals(0).select(x * 0 - math.inf, math.nan))


def tanh(x: Value) -> Value:
    near_zero = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    decay = exp_of_negative(abs(x) * -2)
    return (abs(x) < 0.35).select(near_zero, ((1 - decay) / (1 + decay)).intrinsic("copysign", x))


def erf(x: Value) -> Value:
    """A Taylor series near zero, and formula 7.1.26 of Abramowitz and Stegun elsewhere."""
    taylor = _series(
        7, lambda n: 2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1)
    )
    t = 1 / abs(x).fma(0.3275911, 1)
    tail = polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    far = (1 - tail * exp_of_negative(-x * x)).intrinsic("copysign", x)
    return (abs(x) < 0.6).select(x * polynomial(x * x, taylor), far)


def _sine(x: Value, half_turns: float) -> Value:
    """sin(x + half_turns * pi), in float64: RoPE's angles reach the millions."""
    wide = x.astype("float64")
    turns = _mended(
        wide.fma(1 / math.pi, half_turns),
        (abs(x) >= 2.0**24) & (abs(x) < math.inf),
        lambda: _half_turns(wide) + half_turns,
    )
    shifted = turns + 1.5 * 2**52
    rest = (turns - (shifted - 1.5 * 2**52)) * math.pi
    sine = rest * polynomial(
        rest * rest, _series(7, lambda n: (-1) ** n / math.factorial(2 * n + 1))
    )
    return (sine.view("int64") ^ shifted.view("int64") << 63).view("float64").astype("float32")


def _half_turns(x: Value) -> Value:
    """x / pi less whole turns, after Payne and Hanek. `x` is a widened float32 of any size.

    Its product with 26 bits of 1 / pi is exact, and from 2^51 up is an even number.
    """
    total = x.k.value(0, "float64")
    for end in range(26, 183, 26):
        part = x * math.ldexp((_INVERSE_PI >> 192 - end) % 2**26, -end)
        even = (part + 1.5 * 2**53) - 1.5 * 2**53
        total += (abs(part) < 2.0**51).select(part - even, 0)
    return total


def _mended(usual: Value, is_rare: Value, rare: Callable[[], Value]) -> Value:
    """A choice for each lane, whose costly side is computed only if some lane needs it."""
    result, flags = usual.k.variable(usual), is_rare.cast("sext", "int32")
    with usual.k.when((flags.across(operator.or_) if flags.lanes > 1 else flags) < 0):
        result.value = is_rare.select(rare(), usual)
    return result.value


def round_to_even(x: Value) -> Value:
    rounded = ((abs(x) + 2.0**23) - 2.0**23).intrinsic("copysign", x)
    return (abs(x) < 2.0**23).select(rounded, x)


def nan_maximum(a: Value, b: Value) -> Value:
    """NumPy's maximum: NaN if either is."""
    return a.equals(a).select(maximum(a, b), a)


def floor_divide(a: Value, b: Value) -> Value:
    """As NumPy's, which gives 0 for a divisor of 0. The instruction would trap on 0 and on -1."""
    a, b = a.align(b)
    is_odd_case = b.equals(0) | b.equals(-1)
    safe = is_odd_case.select(1, b)
    quotient = a.like(a.k.llvm.sdiv(a.raw, safe.raw))
    is_too_high = ~(quotient * safe).equals(a) & (a ^ safe < 0)
    return is_odd_case.select(a * b, is_too_high.select(quotient - 1, quotient))


def fmod(a: Value, b: Value) -> Value:
    """Exact, by long division in float64: 28 bits of the quotient at a time, over all 277."""
    a, b = a.align(b)
    whole, size = abs(a).astype("float64"), abs(b).astype("float64")

    def reduced(rest: Value, shift: int) -> Value:
        unit = size * 2.0**shift
        return rest - (rest / unit + 1.5 * 2**52 - 1.5 * 2**52) * unit

    is_large = abs(a) >= abs(b) * 2.0**27
    rest = reduced(_mended(whole, is_large, lambda: reduce(reduced, range(252, 0, -28), whole)), 0)
    result = (rest < 0).select(rest + size, rest).astype(a.dtype).intrinsic("copysign", a)
    return (abs(a) < abs(b)).select(a, result)


def _truth(relation: Callable[..., Value]) -> Callable[..., Value]:
    """The language's booleans are bytes."""
    return lambda *operands: relation(*operands).cast("zext", "int8")


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "copy": lambda x, **how: x,
    "astype": Value.astype,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": nan_maximum,
    "minimum": lambda a, b: a.equals(a).select(minimum(a, b), a),
    "negative": operator.neg,
    "abs": abs,
    "round": round_to_even,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": exp,
    "log": log,
    "floor_divide": floor_divide,
    "fmod": fmod,
    "broadcast": lambda x, shape: x,
    "where": lambda condition, a, b: (~condition.equals(0)).select(a, b),
    "less": _truth(operator.lt),
    "less_equal": _truth(operator.le),
    "equal": _truth(Value.equals),
    "truth": _truth(lambda x: ~x.equals(0)),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "high_half": lambda x: x >> 16 & 0xFFFF,
    "tanh": tanh,
    "erf": erf,
    "normal_cdf": normal_cdf,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
}
