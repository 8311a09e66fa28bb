"""The table of operations: for each, the type of its result and its meaning in NumPy."""

import math
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import Float64Error, InputError, OutOfRangeError, ShapeError
from tilewright.formats.int8 import DEPTH_MULTIPLE, MAX_DEPTH
from tilewright.ir import attention, paged
from tilewright.ir.elementwise import ELEMENTWISE, Row
from tilewright.ir.types import (
    HALF_TYPES,
    INDEX_TYPES,
    ITEM_BYTES,
    Shape,
    Size,
    Type,
    broadcast,
    known,
    same_shape,
    same_size,
    show,
    volume,
)

HADAMARD_BLOCK = DEPTH_MULTIPLE
COLLECTIVES = "all_gather", "all_to_all", "all_reduce", "wait", "send", "receive"
"""Exchanges with other ranks. The host runs each one's `action`, between kernels."""
REDUCTIONS = "sum", "prod", "max"
GATHERS, SCATTERS = ("take", "take_along"), ("scatter_add", "scatter_along")
MAX_TOP = 1024  # the best so far are kept in order, on the stack


class Kind(Enum):
    """How an operation reads its operands, which is all that fusion needs to know."""

    STORED = auto()  # already in memory when the program starts
    LITERAL = auto()  # a scalar that costs nothing
    VIEW = auto()  # other strides over its operand's memory
    ELEMENTWISE = auto()
    LINE = auto()  # works on whole lines: reductions, concatenation, gathers, rotation
    TEMPLATE = auto()  # has a kernel template of its own


class Op(NamedTuple):
    kind: Kind
    infer: Callable[..., Type] | None = None  # (*operand types, **attributes); None for leaves
    evaluate: Callable[..., Any] | None = None  # (*arrays, **attributes)


def _require(name: str, operand: Type, *dtypes: str) -> None:
    if operand.dtype not in dtypes:
        raise (Float64Error if operand.dtype == "float64" else InputError)(
            f"{name}: takes {' or '.join(dtypes)}, not {operand.dtype}; convert with tw.astype"
        )


def _arithmetic(name: str, row: Row, first: Type, *others: Type) -> Type:
    _require(name, first, *row.dtypes)
    shape = first.shape
    for other in others:
        _require(name, other, first.dtype)
        shape = broadcast(name, shape, other.shape)
    return Type(shape, "bool" if row.compares else first.dtype)


def _where(condition: Type, a: Type, b: Type) -> Type:
    _require("where", condition, "bool")
    _require("where", b, a.dtype)
    return Type(broadcast("where", broadcast("where", condition.shape, a.shape), b.shape), a.dtype)


def _broadcast(x: Type, *, shape: Shape) -> Type:
    if not same_shape(broadcast("broadcast_to", x.shape, shape), shape):
        raise ShapeError(f"broadcast_to: {show(x.shape)} is larger than {show(shape)}")
    return Type(shape, x.dtype)


def _astype(x: Type, *, dtype: str) -> Type:
    if dtype == "uint8":
        raise InputError(
            "astype: uint8 can only be read; convert to int32, and narrow that in NumPy"
        )
    if dtype not in ITEM_BYTES:
        raise InputError(f"astype: {dtype} is not one of {', '.join(ITEM_BYTES)}")
    return Type(x.shape, dtype)


def _convert(x: np.ndarray, dtype: str) -> np.ndarray:
    if dtype.startswith("int") and x.dtype.kind not in "iub":
        limits, wide = np.iinfo(dtype), np.nan_to_num(x.astype(float))
        x = np.where(wide >= limits.max, limits.max, wide.clip(limits.min).astype(dtype))
    return x


def _reduce(name: str, x: Type, *, axis: int, is_product: bool = False) -> Type:
    """A matrix product's sum need not be kept in float64."""
    _require(name, x, "float32", *{"sum": ("int64",), "max": INDEX_TYPES}.get(name, ()))
    return Type((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)


def _cumsum(x: Type, *, axis: int) -> Type:
    _require("cumsum", x, "float32", "int64")
    return x


def _total_type(x: np.ndarray) -> Any:
    return float if x.dtype.kind == "f" else x.dtype


def _summed(function: Callable[..., Any], x: np.ndarray, axis: int, **_: Any) -> Any:
    return function(x, axis, _total_type(x))


def lowest(dtype: str) -> float:
    """The maximum of nothing."""
    return int(np.iinfo(dtype).min) if dtype in INDEX_TYPES else -np.inf


def _largest(x: np.ndarray, axis: int) -> Any:
    return x.max(axis, initial=lowest(x.dtype.name))


def _reshape(x: Type, *, shape: Shape) -> Type:
    if volume(x.shape) != volume(shape):
        known(*(size for size in x.shape + shape if x.shape.count(size) != shape.count(size)))
        raise ShapeError(f"reshape: {show(x.shape)} does not fit into {show(shape)}")
    return Type(shape, x.dtype)


def _slice(x: Type, *, axis: int, start: int, step: int, count: int) -> Type:
    (size,) = known(x.shape[axis])
    if count and not (0 <= start < size and 0 <= start + step * (count - 1) < size):
        raise OutOfRangeError(f"slice: index {start} is outside an axis of size {size}")
    return Type((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype)


def _pad(x: Type, *, axis: int, before: int, after: int, value: float) -> Type:
    size = before + known(x.shape[axis])[0] + after
    return Type((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)


def _padded(x: np.ndarray, axis: int, before: int, after: int, value: float) -> np.ndarray:
    widths = [(before, after) if each == axis else (0, 0) for each in range(x.ndim)]
    return np.pad(x, widths, constant_values=value)


def _window(x: Type, *, axis: int, taps: int, stride: int, dilation: int) -> Type:
    """The axis becomes two: where each window lies, and its taps."""
    count = (known(x.shape[axis])[0] - (taps - 1) * dilation - 1) // stride + 1
    return Type((*x.shape[:axis], count, taps, *x.shape[axis + 1 :]), x.dtype)


def _windows(x: np.ndarray, axis: int, taps: int, stride: int, dilation: int) -> np.ndarray:
    starts = np.arange(0, x.shape[axis] - (taps - 1) * dilation, stride)
    return np.asarray(x.take(starts[:, None] + np.arange(taps) * dilation, axis))


def _permute(x: Type, *, axes: tuple[int, ...]) -> Type:
    if sorted(axes) != list(range(len(x.shape))):
        raise ShapeError(f"permute_dims: {axes} does not order the axes of {show(x.shape)}")
    return Type(tuple(x.shape[axis] for axis in axes), x.dtype)


def _concat(*parts: Type) -> Type:
    return _join(*parts, axis=len(parts[0].shape) - 1)


def _join(*parts: Type, axis: int) -> Type:
    """Along any axis. From that one on, each part must be dense."""
    first = parts[0]
    outer, inner = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        _require("concat", part, first.dtype)
        others = part.shape[:axis] + part.shape[axis + 1 :]
        if not (part.shape and same_shape(others, outer + inner)):
            raise ShapeError(f"concat: shapes {show(first.shape)} and {show(part.shape)} differ")
    return Type((*outer, sum(known(*(p.shape[axis] for p in parts))), *inner), first.dtype)


def _take(table: Type, indices: Type) -> Type:
    _require("take", indices, *INDEX_TYPES)
    if len(table.shape) < 2:
        raise ShapeError(f"take: a table has rows, but its shape is {show(table.shape)}")
    return Type(indices.shape + table.shape[1:], table.dtype)


def _take_rows(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    if ((indices < 0) | (indices >= len(table))).any():
        raise OutOfRangeError(f"take: an index is outside a table of {len(table)} rows")
    return np.asarray(np.take(table, indices, axis=0))


def _scatter_add(indices: Type, rows: Type, *, count: Size, is_checked: bool) -> Type:
    """A table of `count` rows. `is_checked` says that an earlier kernel has vetted the indices."""
    _require("scatter_add", indices, *INDEX_TYPES)
    _require("scatter_add", rows, "float32", *INDEX_TYPES)
    rank = len(indices.shape)
    assert len(rows.shape) > rank and rows.shape[:rank] == indices.shape
    return Type((count, *rows.shape[rank:]), rows.dtype)


def _scattered(indices: np.ndarray, rows: np.ndarray, count: int, is_checked: bool) -> np.ndarray:
    table = np.zeros((count, *rows.shape[indices.ndim :]), _total_type(rows))
    _take_rows(table, indices)
    np.add.at(table, indices, rows)
    return table


def _take_along(table: Type, indices: Type) -> Type:
    """Elements of each line. Lines may share their indices, by broadcasting."""
    _require("take", indices, *INDEX_TYPES)
    return _broadcast(
        indices._replace(dtype=table.dtype), shape=table.shape[:-1] + indices.shape[-1:]
    )


def _taken_along(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    columns = _take_rows(np.arange(table.shape[-1]), indices)
    return np.take_along_axis(table, columns[(None,) * (table.ndim - indices.ndim)], -1)


def _scatter_along(indices: Type, values: Type, *, count: Size, is_checked: bool) -> Type:
    """Lines of `count` zeros, with the values added where `take_along` would read."""
    _require("scatter_add", values, "float32", *INDEX_TYPES)
    table = Type((*values.shape[:-1], count), values.dtype)
    assert _take_along(table, indices) == values
    return table


def _scattered_along(
    indices: np.ndarray, values: np.ndarray, count: int, is_checked: bool
) -> np.ndarray:
    size = math.prod(values.shape[:-1]) * count
    places = _taken_along(np.arange(size).reshape(*values.shape[:-1], count), indices)
    return _scattered(places, values, size, is_checked)


def _hadamard(x: Type) -> Type:
    _require("hadamard", x, "float32")
    if not x.shape or (width := known(x.shape[-1])[0]) > MAX_DEPTH:
        raise ShapeError(f"hadamard: takes a last axis of at most {MAX_DEPTH}, not {show(x.shape)}")
    return Type((*x.shape[:-1], width + -width % HADAMARD_BLOCK), x.dtype)


def _rotate(x: np.ndarray) -> np.ndarray:
    """Pad the last axis to whole blocks and apply the orthonormal Walsh-Hadamard matrix to each."""
    index = np.arange(HADAMARD_BLOCK)
    matrix = (-1.0) ** np.bitwise_count(index[:, None] & index) / math.sqrt(HADAMARD_BLOCK)
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % HADAMARD_BLOCK)])
    return np.reshape(x.reshape(-1, HADAMARD_BLOCK) @ matrix, x.shape)


def _contract(a: Type, b: Type, batch: int, depth: int) -> Type:
    """[*batch, *rows, *depth] times [*batch, *depth, columns]. The batches broadcast."""
    for operand in (a, b):
        _require("matmul", operand, "float32", *HALF_TYPES)
    inner = len(a.shape) - depth
    if not same_shape(a.shape[inner:], b.shape[batch:-1]):
        raise _inner_sizes_differ("matmul", a, b)
    outer = broadcast("matmul", a.shape[:batch], b.shape[:batch])
    return Type((*outer, *a.shape[batch:inner], b.shape[-1]), "float32")


def _inner_sizes_differ(name: str, a: Type, b: Type) -> ShapeError:
    return ShapeError(
        f"{name}: inner sizes differ: a is {show(a.shape)}, b is {show(b.shape)}; "
        "b needs a row for each column of a, so transpose or reshape one"
    )


def _matmul(a: Type, b: Type, choices: Type | None = None, **axes: int) -> Type:
    """With `choices`, b is a stack of matrices, and each row is multiplied by the chosen one."""
    if axes:
        return _contract(a, b, **axes)
    name = "routed_matmul" if choices else "matmul"
    shapes = f"a is {show(a.shape)}, b is {show(b.shape)}"
    if len(a.shape) < 2 or len(b.shape) != 2 + bool(choices):
        right = "a stack of matrices" if choices else "one matrix"
        raise ShapeError(f"{name}: a must have rows and b must be {right}: {shapes}")
    if not same_size(a.shape[-1], b.shape[-2]):
        raise _inner_sizes_differ(name, a, b)
    _require(name, a, "float32")
    if not b.layout:
        _require(name, b, "float32", *HALF_TYPES)
    rows = a.shape[:-1]
    if choices:
        _require(name, choices, *INDEX_TYPES)
        rows = broadcast(name, rows, choices.shape)
    return Type((*rows, b.shape[-1]), "float32")


def _multiply(
    a: np.ndarray, b: np.ndarray, choices: np.ndarray | None = None, **axes: int
) -> np.ndarray:
    a, b = a.astype(float), b.astype(float)
    if axes:
        batch, depth = axes["batch"], math.prod(b.shape[axes["batch"] : -1])
        rows = math.prod(a.shape[batch : a.ndim - axes["depth"]])
        a = a.reshape(*a.shape[:batch], rows, depth)
        b = b.reshape(*b.shape[:batch], depth, b.shape[-1])
    if choices is None:
        return np.asarray(a @ b)
    routed: np.ndarray = a[..., None, :] @ _take_rows(b, choices)
    return routed[..., 0, :]


def _top(x: Type, *, count: int, is_nan_first: bool = False) -> Type:
    _require("top_k", x, "float32", *(INDEX_TYPES if is_nan_first else ()))
    if not x.shape or not 1 <= count <= min(known(x.shape[-1])[0], MAX_TOP):
        raise ShapeError(f"top_k: cannot take {count} from {show(x.shape)}; the most is {MAX_TOP}")
    return Type((*x.shape[:-1], count), "int32")


def _top_indices(x: np.ndarray, count: int, is_nan_first: bool = False) -> np.ndarray:
    """Of equal values the earlier comes first. NaN is last, but with one place it can be first."""
    if is_nan_first:
        return np.asarray(np.argmax(x, -1, keepdims=True))
    return np.argsort(-x, axis=-1, kind="stable")[..., :count]


OPS: dict[str, Op] = {
    "input": Op(Kind.STORED),
    "constant": Op(Kind.STORED),
    "scalar": Op(Kind.LITERAL, lambda value, dtype: Type((), dtype), lambda value, dtype: value),
    "size": Op(Kind.LITERAL, lambda name: Type((), "float32")),
    # The same value, to which `grad` attaches a rule. Planning drops it.
    "alias": Op(Kind.VIEW, lambda x, **rule: x, lambda x, **rule: x),
    "pad": Op(Kind.VIEW, _pad, _padded),
    "window": Op(Kind.VIEW, _window, _windows),
    "reshape": Op(Kind.VIEW, _reshape, lambda x, shape: x),
    "permute": Op(Kind.VIEW, _permute, np.transpose),
    "slice": Op(
        Kind.VIEW,
        _slice,
        lambda x, axis, start, step, count: x.take(start + step * np.arange(count), axis),
    ),
    "copy": Op(Kind.ELEMENTWISE, lambda x, **how: x, lambda x, **how: x.copy()),
    "astype": Op(Kind.ELEMENTWISE, _astype, _convert),
    "where": Op(Kind.ELEMENTWISE, _where, np.where),
    "broadcast": Op(Kind.ELEMENTWISE, _broadcast, np.broadcast_to),
    **{
        name: Op(Kind.ELEMENTWISE, partial(_arithmetic, name, row), row.evaluate)
        for name, row in ELEMENTWISE.items()
    },
    "arange": Op(Kind.LINE, lambda count: Type((count,), "int32"), lambda count: np.arange(count)),
    "sum": Op(Kind.LINE, partial(_reduce, "sum"), partial(_summed, np.sum)),
    "prod": Op(Kind.LINE, partial(_reduce, "prod"), lambda x, axis: x.prod(axis, float)),
    "max": Op(Kind.LINE, partial(_reduce, "max"), _largest),
    "concat": Op(Kind.LINE, _concat, lambda *parts: np.concat(parts, axis=-1)),
    "take": Op(Kind.LINE, _take, _take_rows),
    "take_along": Op(Kind.LINE, _take_along, _taken_along),
    "hadamard": Op(Kind.LINE, _hadamard, _rotate),
    "top_indices": Op(Kind.LINE, _top, _top_indices),
    "matmul": Op(Kind.TEMPLATE, _matmul, _multiply),
    "packed_attention": Op(Kind.TEMPLATE, attention.infer_packed, attention.packed),
    "attention_gradient": Op(Kind.TEMPLATE, attention.infer_gradient, attention.gradient),
    "join": Op(Kind.TEMPLATE, _join, lambda *parts, axis: np.concat(parts, axis)),
    "cumsum": Op(Kind.TEMPLATE, _cumsum, partial(_summed, np.cumsum)),
    "scatter_add": Op(Kind.TEMPLATE, _scatter_add, _scattered),
    "scatter_along": Op(Kind.TEMPLATE, _scatter_along, _scattered_along),
    "write_cache": Op(Kind.TEMPLATE, paged.infer_write, paged.write),
    "attention": Op(Kind.TEMPLATE, paged.infer_attention, paged.attention),
    **dict.fromkeys(COLLECTIVES, Op(Kind.TEMPLATE, lambda *operands, action, result: result)),
}
