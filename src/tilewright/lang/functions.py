"""The element-wise functions, with NumPy's names and arguments."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tilewright.ir.elementwise import BITS, ELEMENTWISE
from tilewright.ir.types import INDEX_TYPES
from tilewright.lang.eager import eager
from tilewright.lang.rules import with_gradient
from tilewright.lang.tensor import (
    Operand,
    Tensor,
    combined,
    converted,
    dtype_name,
    elementwise,
    promoted,
    to_node,
    widened,
)


def _named(name: str, function: Callable[..., Tensor]) -> eager[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    return eager(function)


def _unary(name: str, body: Callable[[Tensor], Tensor] | None = None) -> eager[..., Tensor]:
    return _named(name, lambda x: (body or partial(elementwise, name))(asarray(x)))


def _binary(name: str, body: Callable[[Any, Any], Any] | None = None) -> eager[..., Tensor]:
    def function(a: Operand, b: Operand) -> Tensor:
        is_tensor = isinstance(a, Tensor) or isinstance(b, Tensor)
        if not is_tensor:
            a, b = (a, asarray(b)) if isinstance(a, int | float) else (asarray(a), b)
        return (body or partial(elementwise, name))(a, b)

    return _named(name, function)


def of_row(name: str) -> eager[..., Tensor]:
    """The function that applies a row of the IR's table, as it is."""
    function = (_binary if getattr(ELEMENTWISE[name].evaluate, "nin", 1) == 2 else _unary)(name)
    function.__module__ = "tilewright.lang"  # where pickle looks for it
    return function


@eager
def asarray(x: Operand | Any) -> Tensor:
    return Tensor(to_node(x))


@eager
def astype(x: Operand, dtype: Any) -> Tensor:
    """Floats round to nearest, or toward zero and with saturation if they become integers."""
    name = dtype_name(dtype)
    node = to_node(x, "int64" if isinstance(x, int) else "float32" if name == "bool" else "float64")
    return Tensor(converted(node, name))


def real(x: Operand) -> Tensor:
    return Tensor(widened(x))


@eager
def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    if type(a) is type(b) is int:
        a = astype(a, "int32" if -(2**31) <= min(a, b) <= max(a, b) < 2**31 else "int64")
    return combined("where", astype(condition, "bool").node, *promoted((a, b), BITS))


@eager
def stop_gradient(x: Operand) -> Tensor:
    """The same value, which gradients treat as a constant."""
    return with_gradient(asarray(x), [], lambda g, y: [])


abs, negative, sqrt, exp, log, tanh, erf, sin, cos = map(
    _unary, ("abs", "negative", "sqrt", "exp", "log", "tanh", "erf", "sin", "cos")
)
add, subtract, multiply, divide, maximum, minimum, less, less_equal, equal = map(
    _binary,
    ("add", "subtract", "multiply", "divide", "maximum", "minimum", "less", "less_equal", "equal"),
)
round = _unary("round", lambda x: x if x.dtype.name in INDEX_TYPES else elementwise("round", x))
greater, greater_equal = _binary("greater", operator.gt), _binary("greater_equal", operator.ge)
not_equal = _binary("not_equal", operator.ne)
logical_and = _binary("logical_and", lambda a, b: astype(a, bool) & astype(b, bool))
logical_or = _binary("logical_or", lambda a, b: astype(a, bool) | astype(b, bool))
logical_not = _unary("logical_not", lambda x: x == 0)
isnan = _unary("isnan", lambda x: x != x)
isfinite = _unary("isfinite", lambda x: abs(real(x)) < math.inf)
square = _unary("square", lambda x: x * x)
sign = _unary("sign", lambda x: stop_gradient(where(x > 0, 1, where(x < 0, -1, x))))
floor = _unary("floor", lambda x: where(round(x) > x, round(x) - 1, round(x)))
ceil = _unary("ceil", lambda x: -floor(-x))


@eager
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """At a bound, the gradient goes to `x`."""
    x = asarray(x)
    for bound, is_past in ((min, operator.lt), (max, operator.gt)):
        if bound is not None:
            is_number = isinstance(bound, int | float) and not math.isnan(bound)
            past = is_past(x, bound)
            x = where(past if is_number else past | isnan(bound), bound, x)
    return x


@eager
def log1p(x: Operand) -> Tensor:
    """Dividing by what was really added to 1 cancels the rounding of that sum."""
    x = real(x)
    added = (1 + x) - 1
    value = where((added == 0) | (x == math.inf), x, log(1 + x) * (x / added))
    return with_gradient(value, [x], lambda g, y: [g / (1 + x)])


@eager
def expm1(x: Operand) -> Tensor:
    x = real(x)
    half = tanh(x * 0.5)
    value = where(abs(x) < 1, 2 * half / (1 - half), exp(x) - 1)
    return with_gradient(value, [x], lambda g, y: [g * exp(x)])


@eager
def floor_divide(a: Operand, b: Operand) -> Tensor:
    left, right = map(Tensor, promoted((a, b), INDEX_TYPES))
    if left.dtype.kind == "i":
        return elementwise("floor_divide", left, right)
    rest = elementwise("fmod", left, right)
    quotient = round((left - rest) / right) - where(_wraps(rest, right), 1.0, 0.0)
    return stop_gradient(where(right == 0, left / right, quotient))


def _wraps(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether dividing toward zero left a rest with another sign than the divisor's."""
    return where(divisor < 0, rest > 0, rest < 0)


@eager
def remainder(a: Operand, b: Operand) -> Tensor:
    left, right = map(Tensor, promoted((a, b), INDEX_TYPES))
    if left.dtype.kind == "i":
        return where(right == 0, 0, left - floor_divide(left, right) * right)
    rest = elementwise("fmod", left, right)
    return where(_wraps(rest, right), rest + right, rest)


@eager
def fmod(a: Operand, b: Operand) -> Tensor:
    """The remainder with the sign of `a`."""
    left, right = map(Tensor, promoted((a, b), INDEX_TYPES))
    if left.dtype.kind != "i":
        return elementwise("fmod", left, right)
    rest = remainder(left, right)
    return where(_wraps(rest, left), rest - right, rest)


def _power(base: Tensor, p: Tensor) -> Tensor:
    """Far from 1, squaring loses no more than a logarithm does, and keeps 2 ** 15 exact."""
    steps, product, square = astype(abs(p), "int32"), asarray(1.0), base
    for bit in range(7):  # within the range of float32, there are no more
        product, square = where(steps & 1 << bit, product * square, product), square * square
    is_squared = (round(p) == p) & (abs(p) < 128) & ((base >= 2) | (base <= 0.5))
    is_normal = (product >= 2.0**-126) & (product < math.inf)
    return where(is_squared & is_normal, where(p < 0, 1 / product, product), exp(p * log(base)))


@eager
def pow(x: Operand, exponent: Operand) -> Tensor:
    """Integers stay integers under a Python integer from 1 to 16."""
    if type(exponent) is int and 1 <= exponent <= 16:
        return reduce(operator.mul, [asarray(x)] * exponent)
    x = real(x)
    if isinstance(exponent, int | float) and exponent in (-2, -1, -0.5, 0.5, 1, 2, 3):
        power = sqrt(x) if exponent % 1 else pow(x, int(math.fabs(exponent)))
        return power if exponent > 0 else 1 / power
    p = real(exponent)
    size = where((p == 0) | (abs(x) == 1), 1.0, _power(abs(x), p))
    is_whole, is_negative = round(p) == p, (x < 0) | (1 / x < 0)
    signed = where(is_negative & is_whole & (round(p / 2) != p / 2), -size, size)
    value = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)

    def backward(g: Tensor, y: Tensor) -> list[Tensor]:
        return [where(p == 0, 0, g * p * pow(x, p - 1)), where(x == 0, 0, g * y * log(x))]

    return with_gradient(value, [x, p], backward)
