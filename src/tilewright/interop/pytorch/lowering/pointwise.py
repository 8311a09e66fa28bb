"""Element-wise operations, with PyTorch's rules for types. Results are converted by the caller."""

import math
from collections.abc import Callable
from typing import Any

from tilewright import lang as tw
from tilewright.interop.pytorch.lowering.arranged import Arranged, Spec, Unsupported, flat
from tilewright.ir.ops import Kind
from tilewright.ir.types import HALF_TYPES, volume
from tilewright.lang import Tensor
from tilewright.lang.functions import real
from tilewright.lang.tensor import sizes_of

Lower = Callable[..., Any]


def _leader(out: Spec, operands: list[Arranged]) -> Arranged:
    """The operand whose axes the result takes: the latest that is computed, so that it fuses."""

    def rank(x: Arranged) -> tuple[bool, int]:
        node = x.tensor.node
        return node.kind is not Kind.VIEW and node.op != "broadcast", node.serial

    volumes = list(map(volume, out.dims))
    whole = [x for x in operands if list(map(volume, x.dims)) == volumes]
    return max(whole, key=rank) if whole else filled(out, 0)


def filled(out: Spec, value: Any) -> Arranged:
    value = value.spelled(()) if isinstance(value, Arranged) else value
    return Arranged.of(tw.full(sizes_of(flat(out.dims)), value, out.dtype), out.dims)


def mapped(out: Spec, function: Callable[..., Tensor], *args: Any) -> Arranged:
    """Broadcast the tensors among the arguments, and compute."""
    leader = _leader(out, [x for x in args if isinstance(x, Arranged)])
    result = function(*(x.beside(leader) if isinstance(x, Arranged) else x for x in args))
    return leader.holding(tw.broadcast_to(result, leader.tensor.shape))


def in_type(x: Any, dtype: str) -> Any:
    """As an operand of arithmetic whose result has this type."""
    if not isinstance(x, Tensor):
        return float(x) if "float" in dtype and isinstance(x, int) else x
    return tw.astype(x, "float32" if dtype in HALF_TYPES else dtype)


def arithmetic(function: Callable[..., Tensor]) -> Lower:
    def lower(out: Spec, *args: Any) -> Arranged:
        return mapped(out, lambda *xs: function(*(in_type(x, out.dtype) for x in xs)), *args)

    return lower


def reading(function: Callable[..., Tensor]) -> Lower:
    """For a function that takes its operands' types as they are."""
    return lambda out, *args: mapped(out, function, *args)


def _priority(x: Any) -> tuple[int, int, int]:
    """Floats outrank integers, and among either, tensors with axes outrank single numbers."""
    if not isinstance(x, Arranged):
        return 2 * isinstance(x, float) + (type(x) is int), 0, 0
    category = 2 if "float" in x.dtype else x.dtype != "bool"
    return category, 1 + bool(x.ndim), x.tensor.dtype.itemsize


def comparison(function: Callable[..., Tensor]) -> Lower:
    def lower(out: Spec, *pair: Any) -> Arranged:
        first = max(pair, key=_priority)
        own = "float32" if isinstance(first, float) else "int64"
        dtype = first.dtype if isinstance(first, Arranged) else own
        if dtype == "float64" or {getattr(x, "dtype", "") for x in pair} == set(HALF_TYPES):
            raise Unsupported("float64" if dtype == "float64" else "both 16-bit floats")
        return mapped(out, lambda *xs: function(*(tw.astype(x, dtype) for x in xs)), *pair)

    return lower


def scaled(x: Any, factor: Any) -> Any:
    return x if not isinstance(factor, Tensor) and factor == 1 else x * factor


def add(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return tw.add(a, scaled(b, alpha))


def subtract(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return tw.subtract(a, scaled(b, alpha))


def _exact_divisor(a: Any, b: Any) -> None:
    """PyTorch raises on a zero, and floors reals more exactly than their quotient does."""
    if type(b) is not int or not b or a.dtype.kind != "i":
        raise Unsupported("rounded division, other than of integers by a constant")


def divide(a: Tensor, b: Any, rounding: str | None = None) -> Tensor:
    if rounding is None:
        return tw.divide(a, b)
    _exact_divisor(a, b)
    floor: Tensor = a // b
    return floor if rounding == "floor" else floor + ((floor < 0) & (floor * b != a))


def remainder(a: Any, b: Any) -> Tensor:
    _exact_divisor(a, b)
    return tw.remainder(a, b)


def fmod(a: Tensor, b: Any) -> Tensor:
    _exact_divisor(a, b)
    return tw.fmod(a, b)


def power(x: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or not isinstance(x, Tensor):
        raise Unsupported("an exponent that varies")
    if x.dtype.kind != "f":
        if exponent not in range(1, 17) or type(exponent) is bool:
            raise Unsupported("such a power of integers")
    elif exponent not in (-2, -1, -0.5, 0.5, *range(1, 17)):
        # It would go through a logarithm, which loses up to two digits.
        raise Unsupported("an exponent that is neither small and whole, nor a half")
    return tw.pow(x, exponent if exponent % 1 else int(exponent))


def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else tw.maximum(x, low)
    return x if high is None else tw.minimum(x, high)


def sign(x: Tensor) -> Tensor:
    return tw.where(x > 0, 1, tw.where(x < 0, -1, 0))


def rounding(function: Callable[[Tensor], Tensor]) -> Lower:
    return arithmetic(lambda x: function(x) if x.dtype.kind == "f" else x)


def trunc(x: Tensor) -> Tensor:
    return tw.where(x < 0, tw.ceil(x), tw.floor(x))


def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return tw.where(x > 0, x * scale, tw.expm1(x * input_scale) * (alpha * scale))


def where(out: Spec, condition: Any, a: Any, b: Any) -> Arranged:
    return mapped(
        out, lambda c, *xs: tw.where(c, *(in_type(x, out.dtype) for x in xs)), condition, a, b
    )


def convert(out: Spec, x: Arranged) -> Arranged:
    return x


def copy(out: Spec, _: Arranged, source: Arranged) -> Arranged:
    return mapped(out, tw.asarray, source)


def is_infinite(x: Tensor) -> Tensor:
    return abs(real(x)) == math.inf


def arange(out: Spec, start: Any, _: Any, step: Any = 1) -> Arranged:
    steps = Arranged.of(tw.arange(*sizes_of(out.shape))).reshaped(out.dims)
    if any(isinstance(x, float) or "float" in getattr(x, "dtype", "") for x in (start, step)):
        # PyTorch computes these in float64.
        if any(isinstance(x, Arranged) or x % 1 for x in (start, step)):
            raise Unsupported("fractional steps")
        start, step = int(start), int(step)
    return mapped(out, lambda i, a, b: tw.astype(i, "int64") * b + a, steps, start, step)
