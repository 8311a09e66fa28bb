"""Subscripts, gathers and scatters."""

import operator
from functools import reduce
from typing import Any, SupportsIndex

import numpy as np

from tilewright.errors import InputError, OutOfRangeError, ShapeError
from tilewright.ir.graph import Node, apply
from tilewright.ir.types import INDEX_TYPES, known, show
from tilewright.lang import loops
from tilewright.lang.eager import eager
from tilewright.lang.functions import asarray, astype, where
from tilewright.lang.shapes import along, broadcast_to, moveaxis, permute_dims, reshape
from tilewright.lang.tensor import (
    NamedSize,
    Operand,
    Tensor,
    as_indices,
    axis_of,
    promoted,
    take_rows,
    taken_along,
    to_node,
)
from tilewright.lang.views import reshaped, sliced


def index(x: Tensor, key: Any) -> Tensor:
    """As in NumPy, but an array's indices are never negative, and never booleans."""
    parts = [
        np.array(p) if isinstance(p, list) else p
        for p in (key if isinstance(key, tuple) else [key])
    ]
    if viewed := loops.viewed(x, parts):
        return viewed[0]
    free = x.ndim - sum(part is not None and part is not ... for part in parts)
    ellipses = [place for place, part in enumerate(parts) if part is ...]
    if free < 0 or len(ellipses) > 1:
        raise ShapeError(f"too many indices for the shape {show(x.node.type.shape)}")
    has_arrays = any(map(_is_array, parts))
    # Beside an array, NumPy counts an integer as one too.
    places = [i for i, p in enumerate(parts) if not (isinstance(p, slice) or p is None or p is ...)]
    place = ellipses[0] if ellipses else len(parts)
    parts[place : place + 1] = [slice(None)] * free
    node, axis, shape, arrays, first = x.node, 0, list[int | str](), dict[int, Any](), None
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        if first is None and not isinstance(part, slice):
            first = len(shape)
        if _is_array(part):
            arrays[len(shape)] = part
        else:
            node = _select(node, axis, part)
        shape += node.type.shape[axis : axis + (isinstance(part, slice) or _is_array(part))]
        axis += 1
    result = Tensor(reshaped(node, tuple(shape)))
    if not has_arrays:
        return result
    are_adjacent = places[-1] - places[0] < len(places)
    return _gathered(result, arrays, (first or 0) * are_adjacent)


def _is_array(part: Any) -> bool:
    return hasattr(part, "shape") and not isinstance(part, np.generic)


def _select(node: Node, axis: int, part: slice | SupportsIndex) -> Node:
    if isinstance(part, slice) and part.start is part.stop is part.step is None:
        return node
    if isinstance(part, bool) or not isinstance(part, slice | int | np.integer | NamedSize):
        raise InputError(f"an index is an integer, a slice, None, ... or an array, not {part!r}")
    (size,) = known(node.type.shape[axis])
    if isinstance(part, slice):
        return sliced(node, axis, range(size)[part])
    if not -size <= (number := operator.index(part)) < size:
        raise OutOfRangeError(f"index {number} is outside an axis of size {size}")
    return sliced(node, axis, range(size)[number:][:1])


def _gathered(x: Tensor, arrays: dict[int, Operand], destination: int) -> Tensor:
    """Index some axes together. The indices' own axes go to `destination`."""
    indices = [_indices(each) for each in arrays.values()]
    if _are_columns(x, [*arrays], indices[0]):
        return moveaxis(taken_along(x, indices[0]), -1, destination)
    table = permute_dims(x, [*arrays, *(axis for axis in range(x.ndim) if axis not in arrays)])
    rows = indices[0]
    if len(indices) > 1:
        rows, table = as_one_axis(table, indices, 0)
    result, rank = take_rows(table, rows), rows.ndim
    if result.ndim == rank and loops.is_turn(rows) and not loops.is_turn(x):
        return loops.element(result, *indices)
    rest = range(rank, result.ndim)
    return permute_dims(result, [*rest[:destination], *range(rank), *rest[destination:]])


def as_one_axis(table: Tensor, indices: list[Tensor], first: int) -> tuple[Tensor, Tensor]:
    """The indices of neighbouring axes as one index, and the table with those axes merged.

    Where any of them is outside its own axis, that index is -1.
    """
    stop = first + len(indices)
    pairs = list(zip(indices, known(*table.node.type.shape[first:stop]), strict=True))
    inside = reduce(operator.and_, [(i >= 0) & (i < size) for i, size in pairs])
    rows = astype(indices[0], "int64")
    for each, size in pairs[1:]:
        rows = rows * size + each
    count = reduce(operator.mul, [size for _, size in pairs])
    merged = reshape(table, (*table.shape[:first], count, *table.shape[stop:]))
    return where(inside, rows, -1), merged


def _are_columns(x: Tensor, axes: list[int], indices: Tensor) -> bool:
    """Whether the indices are one list for the last of several axes, which need not move then."""
    return axes == [x.ndim - 1] != [0] and indices.ndim == 1


def _indices(indices: Operand) -> Tensor:
    node = as_indices(indices)
    if node.type.dtype not in INDEX_TYPES:
        remedy = "choose by a mask with tw.where" if node.type.dtype == "bool" else "use tw.astype"
        raise InputError(f"take: takes int32 or int64 indices, not {node.type.dtype}; {remedy}")
    return Tensor(node)


@eager
def take(table: Operand, indices: Operand, axis: int | None = 0) -> Tensor:
    """An index that is negative or too large raises IndexError."""
    table, axis = (reshape(table, -1), 0) if axis is None else (table, axis)
    axis = axis_of("take", table, axis)
    return _gathered(asarray(table), {axis: indices}, axis)


@eager
def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    x, axis = asarray(x), axis_of("take_along_axis", x, axis)
    if asarray(indices).ndim != x.ndim:
        raise ShapeError(f"take_along_axis: the indices need {x.ndim} axes, as x has")
    lines = zip(to_node(indices).type.shape[:-1], x.node.type.shape, strict=False)
    if 0 < axis == x.ndim - 1 and all(own in (1, size) for own, size in lines):
        return taken_along(x, _indices(indices))
    return _gathered(x, {a: indices if a == axis else along(x, a) for a in range(x.ndim)}, 0)


def scattered(indices: Tensor, rows: Tensor, count: int | str, is_checked: bool) -> Tensor:
    """A table of zeros with the rows added."""
    if rows.ndim == indices.ndim:
        return scattered(indices, rows[..., None], count, is_checked)[:, 0]
    return Tensor(apply("scatter_add", indices.node, rows.node, count=count, is_checked=is_checked))


def scattered_along(indices: Tensor, values: Tensor, count: int | str, is_checked: bool) -> Tensor:
    """Lines of zeros with the values added."""
    nodes = indices.node, values.node
    return Tensor(apply("scatter_along", *nodes, count=count, is_checked=is_checked))


@eager
def scatter_add(table: Operand, indices: Operand, values: Operand, axis: int = 0) -> Tensor:
    """The table with `values` added where `take` would read, as `np.add.at` does."""
    axis, rows = axis_of("scatter_add", table, axis), _indices(indices)
    shape, count = asarray(table).shape, to_node(table).type.shape[axis]
    table, values = map(Tensor, promoted([table, values], INDEX_TYPES))
    spread = broadcast_to(values, (*shape[:axis], *rows.shape, *shape[axis + 1 :]))
    if _are_columns(table, [axis], rows):
        return scattered_along(rows, spread, count, False) + table
    own = range(axis, axis + rows.ndim)
    spread = permute_dims(spread, [*own, *range(axis), *range(own.stop, spread.ndim)])
    return moveaxis(scattered(rows, spread, count, False), 0, axis) + table
