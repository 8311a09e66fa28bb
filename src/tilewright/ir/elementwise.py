"""The element-wise operations: the types that each takes, its meaning, and its derivative."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewright.ir.types import INDEX_TYPES

FLOAT = ("float32",)
NUMBER = (*FLOAT, *INDEX_TYPES)
BITS = (*INDEX_TYPES, "bool")


class Row(NamedTuple):
    """`derivative(tw, g, y, *operands)` gives each operand's gradient, if y's is g.

    `evaluate` is a ufunc, or takes one operand. A row with `flops` is approximated to float32's
    accuracy, so in float64 the C library's function of the same name stands in.
    """

    dtypes: tuple[str, ...]
    evaluate: Callable[..., Any]
    derivative: Callable[..., list[Any]] | None = None  # None where the result is flat
    compares: bool = False
    flops: int = 0  # for each element, in the CPU's polynomial
    is_public: bool = True  # as a function of the language


def _shares(tw: Any, g: Any, is_first: Any, is_second: Any) -> list[Any]:
    """Equal operands get half each."""
    return [
        tw.where(own, g, tw.where(other, 0, g * 0.5))
        for own, other in ((is_first, is_second), (is_second, is_first))
    ]


_erf = np.vectorize(math.erf, otypes=[float])
_normal_cdf = np.vectorize(lambda x: math.erfc(-x / 2**0.5) / 2, otypes=[float])

ELEMENTWISE = {
    "add": Row(NUMBER, np.add, lambda tw, g, y, a, b: [g, g]),
    "subtract": Row(NUMBER, np.subtract, lambda tw, g, y, a, b: [g, -g]),
    "multiply": Row(NUMBER, np.multiply, lambda tw, g, y, a, b: [g * b, g * a]),
    "divide": Row(FLOAT, np.divide, lambda tw, g, y, a, b: [g / b, -g / b * y]),
    "floor_divide": Row(INDEX_TYPES, np.floor_divide),
    "fmod": Row(FLOAT, np.fmod, lambda tw, g, y, a, b: [g, g * tw.round((y - a) / b)], flops=8),
    "maximum": Row(NUMBER, np.maximum, lambda tw, g, y, a, b: _shares(tw, g, a > b, b > a)),
    "minimum": Row(NUMBER, np.minimum, lambda tw, g, y, a, b: _shares(tw, g, a < b, b < a)),
    "negative": Row(NUMBER, np.negative, lambda tw, g, y, x: [-g]),
    "abs": Row(NUMBER, np.abs, lambda tw, g, y, x: [g * tw.sign(x)]),
    "round": Row(FLOAT, np.rint),
    "sqrt": Row(FLOAT, np.sqrt, lambda tw, g, y, x: [g * 0.5 / y]),
    "exp": Row(FLOAT, np.exp, lambda tw, g, y, x: [g * y], flops=26),
    "log": Row(FLOAT, np.log, lambda tw, g, y, x: [g / x], flops=19),
    "tanh": Row(FLOAT, np.tanh, lambda tw, g, y, x: [g * (1 - y * y)], flops=37),
    "erf": Row(
        FLOAT, _erf, lambda tw, g, y, x: [g * tw.exp(-x * x) * (2 / math.pi**0.5)], flops=51
    ),
    "normal_cdf": Row(
        FLOAT,
        _normal_cdf,
        lambda tw, g, y, x: [g * tw.exp(x * x * -0.5) * math.tau**-0.5],
        flops=33,
        is_public=False,
    ),
    "sin": Row(FLOAT, np.sin, lambda tw, g, y, x: [g * tw.cos(x)], flops=20),
    "cos": Row(FLOAT, np.cos, lambda tw, g, y, x: [-g * tw.sin(x)], flops=20),
    "less": Row(NUMBER, np.less, compares=True),
    "less_equal": Row(NUMBER, np.less_equal, compares=True),
    "equal": Row(NUMBER, np.equal, compares=True),
    "truth": Row(("bool",), np.copy, compares=True, is_public=False),  # 1 for any byte but 0
    "bitwise_and": Row(BITS, np.bitwise_and),
    "bitwise_or": Row(BITS, np.bitwise_or),
    "bitwise_xor": Row(BITS, np.bitwise_xor),
    "high_half": Row(("int32",), lambda x: x >> 16 & 0xFFFF, is_public=False),
}
