"""The functions of the language, with NumPy's names and arguments."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from tilewright.errors import ShapeError
from tilewright.formats.packed import Packed
from tilewright.ir.graph import Node, apply
from tilewright.ir.types import known, same_shape, show, volume
from tilewright.lang.tensor import (
    NamedSize,
    Operand,
    Tensor,
    converted,
    dtype_name,
    elementwise,
    permuted,
    reshaped,
    right_operand,
    take_rows,
    to_node,
    widened,
)

Axes = int | tuple[int, ...] | None


def _unary(op: str) -> Callable[[Operand], Tensor]:
    def function(x: Operand) -> Tensor:
        return elementwise(op, x)

    function.__name__ = function.__qualname__ = op
    return function


abs, round, sqrt, exp, tanh, erf, sin, cos = map(
    _unary, ("abs", "round", "sqrt", "exp", "tanh", "erf", "sin", "cos")
)


def maximum(a: Operand, b: Operand) -> Tensor:
    return elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return elementwise("minimum", a, b)


def astype(x: Operand, dtype: Any) -> Tensor:
    """Floats round to nearest, or toward zero and with saturation if they become integers."""
    node = to_node(x, "int64" if isinstance(x, int) else "float64")
    return Tensor(converted(node, dtype_name(dtype)))


def _axes(name: str, node: Node, axis: Axes) -> list[int]:
    rank = len(node.type.shape)
    axes = range(rank) if axis is None else axis if isinstance(axis, tuple) else [axis]
    if not all(-rank <= each < rank for each in axes) or len({a % rank for a in axes}) < len(axes):
        raise ShapeError(f"{name}: the axis {axis} does not suit the shape {show(node.type.shape)}")
    return [each % rank for each in axes]


def _reduce(op: str, x: Operand, axis: Axes, keepdims: bool) -> Tensor:
    node = widened(x)
    axes = _axes(op, node, axis)
    for each in sorted(axes, reverse=True):
        node = apply(op, node, axis=each)
    kept = tuple(size for each, size in enumerate(node.type.shape) if keepdims or each not in axes)
    return Tensor(reshaped(node, kept))


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("sum", x, axis, keepdims)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("max", x, axis, keepdims)


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    node = to_node(x)
    count, names = volume(tuple(node.type.shape[each] for each in _axes("mean", node, axis)))
    sizes = [Tensor(apply("size", name=name)) for name in names]
    return sum(x, axis, keepdims) / math.prod(sizes, start=count)


def reshape(x: Operand, shape: Sequence[Any] | int) -> Tensor:
    node, shape = to_node(x), shape if isinstance(shape, Sequence) else [shape]
    sizes = [size.name if isinstance(size, NamedSize) else operator.index(size) for size in shape]
    if -1 in sizes:
        have, names = volume(node.type.shape)
        given, given_names = volume(tuple(size for size in sizes if size != -1))
        known(*(name for name in given_names if name not in names))
        for name in given_names:
            names.remove(name)
        if len(names) == 1 and have == given:
            sizes[sizes.index(-1)] = names[0]
        elif given:
            sizes[sizes.index(-1)] = math.prod(known(have, *names)) // given
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"reshape: {show(node.type.shape)} does not fit into {tuple(shape)}")
    return Tensor(reshaped(node, tuple(sizes)))


def permute_dims(x: Operand, axes: Sequence[int]) -> Tensor:
    node = to_node(x)
    return Tensor(permuted(node, tuple(_axes("permute_dims", node, tuple(axes)))))


def concat(parts: Sequence[Operand], axis: int = 0) -> Tensor:
    nodes = [to_node(part) for part in parts]
    if len({len(node.type.shape) for node in nodes}) != 1:
        raise ShapeError("concat: takes one or more tensors of the same rank")
    if len({node.type.dtype for node in nodes}) > 1:
        nodes = [widened(part) for part in parts]
    (axis,) = _axes("concat", nodes[0], operator.index(axis))
    shapes = [node.type.shape for node in nodes]
    others = [shape[:axis] + shape[axis + 1 :] for shape in shapes]
    if not all(same_shape(other, others[0]) for other in others):
        raise ShapeError(f"concat: {', '.join(map(show, shapes))} differ off the axis {axis}")
    order = list(range(len(shapes[0])))
    order[axis], order[-1] = order[-1], order[axis]
    joined = apply("concat", *(permuted(node, tuple(order)) for node in nodes))
    return Tensor(permuted(joined, tuple(order)))


def take(table: Operand, indices: Operand) -> Tensor:
    """The rows of `table` at `indices`. One that is negative or too large raises IndexError."""
    return take_rows(table, indices)


def top_k(x: Operand, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest along the last axis and their int32 indices, largest first and NaN last."""
    node, count = widened(x), operator.index(k)
    values, indices = (apply(op, node, count=count) for op in ("top_values", "top_indices"))
    return Tensor(values), Tensor(indices)


@runtime_checkable
class Routable(Protocol):
    """Stands in for a stack of matrices, as an object with `__rmatmul__` does for one."""

    def routed(self, x: Tensor, choices: Tensor) -> Tensor: ...


def routed_matmul(x: Tensor, weights: Operand | Packed | Routable, choices: Tensor) -> Tensor:
    """Multiply each row of `x` by its choice among the matrices in `weights`, [matrices, K, N].

    The rows broadcast against the choices: [tokens, 1, K] and [tokens, k] give [tokens, k, N].
    """
    if isinstance(weights, Routable):
        return weights.routed(x, choices)
    right = right_operand(weights)
    return Tensor(apply("matmul", widened(x), right, to_node(choices, "int64")))


def hadamard(x: Operand) -> Tensor:
    """Rotate each block of 64 along the last axis, which is first padded with zeros."""
    return Tensor(apply("hadamard", widened(x)))
