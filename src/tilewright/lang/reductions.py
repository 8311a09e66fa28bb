"""Reductions, with NumPy's names and arguments."""

import math
import operator

from tilewright.errors import ShapeError
from tilewright.ir.graph import apply
from tilewright.ir.types import INDEX_TYPES, known, volume
from tilewright.lang.eager import eager
from tilewright.lang.functions import (
    asarray,
    astype,
    exp,
    isfinite,
    log,
    maximum,
    real,
    sqrt,
    stop_gradient,
    where,
)
from tilewright.lang.rules import with_gradient
from tilewright.lang.shapes import moveaxis, permute_dims, reshape, squeeze
from tilewright.lang.tensor import (
    Axes,
    Operand,
    Tensor,
    axes_of,
    axis_of,
    promoted,
    taken_along,
    to_node,
)

DIGIT_BITS = 22


def _kept(result: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return result if keepdims else squeeze(result, axes)


def _summable(x: Operand) -> Tensor:
    """Integers and booleans as int64, as in NumPy."""
    return astype(x, "int64") if asarray(x).dtype.kind in "iub" else real(x)


def _reduce(op: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    node, axes = x.node, axes_of(op, x, axis)
    for each in sorted(axes, reverse=True):
        node = apply(op, node, axis=each) if node.type.shape[each] != 1 else node
    return _kept(Tensor(node), axes, keepdims)


def count(x: Operand, axis: Axes) -> Tensor | int:
    """Of the elements in each reduction."""
    shape = to_node(x).type.shape
    number, names = volume(tuple(shape[each] for each in axes_of("mean", x, axis)))
    return math.prod([Tensor(apply("size", name=name)) for name in names], start=number)


@eager
def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("sum", _summable(x), axis, keepdims)


@eager
def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x, axes = Tensor(*promoted([x], INDEX_TYPES)), axes_of("max", x, axis)
    largest = _reduce("max", x, axes, True)
    if len(axes) > 1 and x.dtype.kind == "f":  # one axis at a time, ties would get unequal shares
        largest = with_gradient(largest, [x], lambda g, y: max_gradient(g, y, x, axes))
    return _kept(largest, axes, keepdims)


def max_gradient(g: Tensor, y: Tensor, x: Tensor, axis: Axes) -> list[Tensor]:
    """Equal values share it, and so do NaNs."""
    is_largest = (x == y) | (x != x)
    return [where(is_largest, g / sum(real(is_largest), axis, True), 0)]


@eager
def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _kept(_reversed(max(_reversed(x), axis, True)), axes_of("min", x, axis), keepdims)


def _reversed(x: Operand) -> Tensor:
    """In the opposite order. The lowest integer has no negative."""
    x = Tensor(*promoted([x], INDEX_TYPES))
    return ~x if x.dtype.kind == "i" else -x


@eager
def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _kept(sum(real(x), axis, True) / count(x, axis), axes_of("mean", x, axis), keepdims)


@eager
def var(x: Operand, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Tensor:
    centred = x - mean(x, axis, True)
    total = sum(centred * centred, axis, True)
    freedom = count(x, axis)
    if isinstance(ddof, Tensor) or ddof:
        freedom = maximum(freedom - ddof, 0)
    return _kept(total / freedom, axes_of("var", x, axis), keepdims)


@eager
def std(x: Operand, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Tensor:
    variance = var(x, axis, True, ddof)
    root = with_gradient(sqrt(variance), [variance], lambda g, y: [where(y == 0, 0, g * 0.5 / y)])
    return _kept(root, axes_of("std", x, axis), keepdims)


@eager
def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    x, axis = (reshape(x, -1), 0) if axis is None else (x, axis)
    return Tensor(apply("cumsum", _summable(x).node, axis=axis_of("cumsum", x, axis)))


@eager
def prod(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x, axes = real(x), sorted(axes_of("prod", x, axis))
    if len(axes) < 2:
        return _reduce("prod", x, axes, keepdims)
    # As one line, since a product along one axis may be far outside the range of the whole.
    others = [each for each in range(x.ndim) if each not in axes]
    length = math.prod(known(*(x.node.type.shape[each] for each in axes)))
    lines = reshape(permute_dims(x, others + axes), (*(x.shape[each] for each in others), length))
    shape = [1 if each in axes else size for each, size in enumerate(x.shape)]
    return _kept(reshape(_reduce("prod", lines, -1, False), shape), axes, keepdims)


@eager
def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return sum(real(astype(x, bool)), axis, keepdims) > 0


@eager
def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ~any(~astype(x, bool), axis, keepdims)


@eager
def logsumexp(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    peak = stop_gradient(max(real(x), axis, True))
    peak = where(isfinite(peak), peak, 0)
    return _kept(
        log(sum(exp(x - peak), axis, True)) + peak, axes_of("logsumexp", x, axis), keepdims
    )


@eager
def top_k(x: Operand, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest along the last axis and their int32 indices, largest first and NaN last."""
    x, k = Tensor(*promoted([x], INDEX_TYPES)), operator.index(k)
    indices = _top_of_integers(x, k) if x.dtype.kind == "i" else _top(x, k)
    return taken_along(x, indices), indices


def _top(x: Tensor, k: int) -> Tensor:
    return Tensor(apply("top_indices", x.node, count=k))


def _top_of_integers(x: Tensor, k: int) -> Tensor:
    """By digits that float32 holds exactly. From the highest down, each breaks the ties for the
    last place. From the lowest up, they then sort the winners."""
    cuts = range(0, 8 * x.dtype.itemsize, DIGIT_BITS)
    masks = [(1 << DIGIT_BITS) - 1 << cut for cut in cuts[:-1]] + [-1 << cuts[-1]]
    *lower, keys = digits = [real(x & mask) for mask in masks]
    for digit in reversed(lower):
        last = taken_along(keys, _top(keys, k))[..., -1:]
        keys = where(keys == last, digit, where(keys > last, math.inf, -math.inf))
    indices = _top(keys, k)
    for digit in digits:
        indices = taken_along(indices, _top(taken_along(digit, indices), k))
    return indices


@eager
def argmax(x: Operand, axis: int | None = None) -> Tensor:
    """In int32: the first of the largest. As in NumPy, NaN outranks all."""
    lines = reshape(x, -1) if axis is None else moveaxis(x, axis_of("argmax", x, axis), -1)
    if lines.shape[-1] == 0:
        raise ShapeError("argmax: an empty axis has no largest value")
    keys = lines if lines.node.type.dtype in INDEX_TYPES else real(lines)
    return squeeze(Tensor(apply("top_indices", keys.node, count=1, is_nan_first=True)), -1)


@eager
def argmin(x: Operand, axis: int | None = None) -> Tensor:
    return argmax(_reversed(x), axis)
