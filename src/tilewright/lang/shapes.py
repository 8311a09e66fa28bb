"""Making tensors and rearranging them, with NumPy's names and arguments."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tilewright.compiler.fusion import LONG_REDUCTION, MOST_PARTS
from tilewright.errors import InputError, ShapeError
from tilewright.ir.graph import Node, apply, is_run
from tilewright.ir.ops import Kind
from tilewright.ir.types import INDEX_TYPES, known, same_shape, show, volume
from tilewright.lang.eager import eager
from tilewright.lang.functions import asarray, astype, where
from tilewright.lang.tensor import (
    Axes,
    Operand,
    Tensor,
    axes_of,
    axis_of,
    dtype_name,
    promoted,
    shape_of,
    to_node,
)
from tilewright.lang.views import broadcast_node, padded, permuted, reshaped, sliced


def _sizes(name: str, shape: Any) -> tuple[int | str, ...]:
    sizes = shape_of(shape)
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"{name}: {show(sizes)} has a negative size")
    return sizes


@eager
def broadcast_to(x: Operand, shape: Any) -> Tensor:
    node, sizes = to_node(x), _sizes("broadcast_to", shape)
    apply("broadcast", node, shape=sizes)  # checks what the next line may look past
    return Tensor(broadcast_node(node, sizes))


@eager
def full(shape: Any, value: Operand, dtype: Any = "float32") -> Tensor:
    if dtype_name(dtype) == "uint8" and isinstance(value, int):  # which no kernel converts to
        value = np.array(value, np.uint8)
    return broadcast_to(astype(value, dtype), shape)


@eager
def zeros(shape: Any, dtype: Any = "float32") -> Tensor:
    return full(shape, 0, dtype)


@eager
def ones(shape: Any, dtype: Any = "float32") -> Tensor:
    return full(shape, 1, dtype)


@eager
def zeros_like(x: Operand) -> Tensor:
    return zeros(asarray(x).shape, asarray(x).dtype)


@eager
def ones_like(x: Operand) -> Tensor:
    return ones(asarray(x).shape, asarray(x).dtype)


@eager
def arange(start: Any, stop: int | None = None, step: int = 1) -> Tensor:
    """In int32. With one argument, that may be a named size."""
    if any(isinstance(each, float) for each in (start, stop, step)):
        raise InputError("arange: takes integers; for fractions, scale its result")
    if stop is None and step == 1 and isinstance(size := _sizes("arange", [start])[0], str):
        return Tensor(apply("arange", count=size))
    numbers = range(0, start, step) if stop is None else range(start, stop, step)
    if numbers and not all(-(2**31) <= end < 2**31 for end in (numbers[0], numbers[-1])):
        raise InputError(f"arange: {numbers} does not fit in int32")
    counted = Tensor(apply("arange", count=len(numbers)))
    return counted if (numbers.start, step) == (0, 1) else counted * step + numbers.start


def along(x: Tensor, axis: int) -> Tensor:
    """Each element's index along an axis, in a shape that broadcasts against `x`."""
    return arange(x.shape[axis])[(slice(None), *[None] * (x.ndim - 1 - axis % x.ndim))]


@eager
def reshape(x: Operand, shape: Sequence[Any] | int) -> Tensor:
    node, sizes = to_node(x), list(shape_of(shape))
    wanted = show(tuple(sizes))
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
        raise ShapeError(f"reshape: {show(node.type.shape)} does not fit into {wanted}")
    return Tensor(reshaped(node, tuple(sizes)))


@eager
def permute_dims(x: Operand, axes: Sequence[int]) -> Tensor:
    return Tensor(permuted(to_node(x), tuple(axes_of("permute_dims", x, tuple(axes)))))


@eager
def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    return asarray(x).T if axes is None else permute_dims(x, axes)


@eager
def swapaxes(x: Operand, first: int, second: int) -> Tensor:
    a, b = (axis_of("swapaxes", x, axis) for axis in (first, second))
    return permute_dims(x, [{a: b, b: a}.get(axis, axis) for axis in range(asarray(x).ndim)])


@eager
def moveaxis(x: Operand, source: int, destination: int) -> Tensor:
    old, new = (axis_of("moveaxis", x, axis) for axis in (source, destination))
    order = [axis for axis in range(asarray(x).ndim) if axis != old]
    return permute_dims(x, [*order[:new], old, *order[new:]])


@eager
def expand_dims(x: Operand, axis: int = 0) -> Tensor:
    axis, shape = axis_of("expand_dims", asarray(x)[None], axis), asarray(x).shape
    return reshape(x, (*shape[:axis], 1, *shape[axis:]))


@eager
def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    if axis is None:
        axis = [each for each, size in enumerate(known(*to_node(x).type.shape)) if size == 1]
    axes, shape = axes_of("squeeze", x, axis), to_node(x).type.shape
    if set(known(*(shape[each] for each in axes))) - {1}:
        raise ShapeError(f"squeeze: the axis {axis} of {show(shape)} does not have one element")
    return reshape(x, [size for each, size in enumerate(asarray(x).shape) if each not in axes])


@eager
def flip(x: Operand, axis: Axes = None) -> Tensor:
    node = to_node(x)
    for each in axes_of("flip", x, axis):
        node = sliced(node, each, range(known(node.type.shape[each])[0])[::-1])
    return Tensor(node)


@eager
def concat(parts: Sequence[Operand], axis: int = 0) -> Tensor:
    nodes = [to_node(part) for part in parts]
    if len({len(node.type.shape) for node in nodes}) != 1:
        raise ShapeError("concat: takes one or more tensors of the same rank")
    if len({node.type.dtype for node in nodes}) > 1:
        nodes = promoted(parts, INDEX_TYPES)
    axis = axis_of("concat", parts[0], axis)
    shapes = [node.type.shape for node in nodes]
    others = [shape[:axis] + shape[axis + 1 :] for shape in shapes]
    if not all(same_shape(other, others[0]) for other in others):
        raise ShapeError(f"concat: {', '.join(map(show, shapes))} differ off the axis {axis}")
    outer, inner = shapes[0][:axis], shapes[0][axis + 1 :]
    length = sum(known(*(shape[axis] for shape in shapes)))
    (lines, _), (each, names) = volume(outer), volume(inner)
    # Along lines, one thread would copy each.
    is_long = lines < MOST_PARTS and length * each >= len(nodes) * LONG_REDUCTION
    is_stored = all(n.kind in (Kind.STORED, Kind.VIEW) and is_run(n, axis) for n in nodes)
    if names or (is_long and is_stored):
        runs = (node if is_run(node, axis) else apply("copy", node) for node in nodes)
        return Tensor(apply("join", *runs, axis=axis))
    # With the inner axes merged it is along lines, and so fuses with its neighbours.
    merged = (_merged_from(node, axis) if inner else node for node in nodes)
    return Tensor(reshaped(apply("concat", *merged), (*outer, length, *inner)))


def _merged_from(node: Node, axis: int) -> Node:
    """With this axis and the later ones as one. A run along the first of them needs no copy."""
    shape = node.type.shape
    length, *inner = known(*shape[axis:])
    each = math.prod(inner)
    if node.op == "slice" and is_run(node, axis):
        (whole,), start = node.operands, node.attributes["start"] * each
        return sliced(_merged_from(whole, axis), axis, range(start, start + length * each))
    return reshaped(node, (*shape[:axis], length * each))


@eager
def stack(parts: Sequence[Operand], axis: int = 0) -> Tensor:
    return concat([expand_dims(part, axis) for part in parts], axis)


@eager
def split(x: Operand, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Into so many equal parts, or at these indices."""
    node, axis = to_node(x), axis_of("split", x, axis)
    (size,) = known(node.type.shape[axis])
    if isinstance(sections, int | np.integer):
        if sections < 1 or size % sections:
            raise ShapeError(f"split: {size} does not divide into {sections} equal parts")
        sections = [size // sections * part for part in range(1, sections)]
    bounds = pairwise([0, *sections, size])
    return [Tensor(sliced(node, axis, range(size)[start:stop])) for start, stop in bounds]


@eager
def pad(x: Operand, pad_width: Any, constant_values: float = 0) -> Tensor:
    node = to_node(x)
    try:
        widths = np.broadcast_to(pad_width, (len(node.type.shape), 2))
    except ValueError:
        raise ShapeError(f"pad: {pad_width} is not a pair for each axis of {node.type}") from None
    if widths.dtype.kind != "i" or (widths < 0).any():
        raise InputError(f"pad: widths are whole numbers from 0 up, not {pad_width}")
    if constant_values and node.type.dtype != "float32":
        is_own = pad(ones(Tensor(node).shape, "int32"), pad_width)
        return where(is_own, pad(x, pad_width), np.array(constant_values).astype(node.type.dtype))
    for axis, (before, after) in enumerate(widths.tolist()):
        node = padded(node, axis, before, after, float(constant_values))
    return Tensor(apply("copy", node))


@eager
def repeat(x: Operand, repeats: int, axis: int | None = None) -> Tensor:
    x, axis = (reshape(x, -1), 0) if axis is None else (asarray(x), axis)
    axis = axis_of("repeat", x, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    copies = broadcast_to(expand_dims(x, axis + 1), (*before, x.shape[axis], repeats, *after))
    return reshape(copies, (*before, x.shape[axis] * repeats, *after))


@eager
def tile(x: Operand, repeats: int | Sequence[int]) -> Tensor:
    counts = known(*_sizes("tile", repeats))
    x = asarray(x)[(None,) * (len(counts) - asarray(x).ndim)]
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        if count != 1:
            shape = *x.shape[:axis], count * x.shape[axis], *x.shape[axis + 1 :]
            x = reshape(repeat(expand_dims(x, axis), count, axis), shape)
    return x


@eager
def roll(x: Operand, shift: int, axis: int | None = None) -> Tensor:
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), asarray(x).shape)
    axis = axis_of("roll", x, axis)
    return concat(
        split(x, [-shift % (known(to_node(x).type.shape[axis])[0] or 1)], axis)[::-1], axis
    )


@eager
def eye(count: int, dtype: Any = "float32") -> Tensor:
    return astype(arange(count)[:, None] == arange(count), dtype)


def _triangle(name: str, x: Operand, keeps: Any) -> Tensor:
    x = asarray(x)
    axes_of(name, x, (-2, -1))
    return where(keeps(along(x, -1) - along(x, -2)), x, zeros((), x.dtype))


@eager
def tril(x: Operand, k: int = 0) -> Tensor:
    return _triangle("tril", x, lambda distance: distance <= k)


@eager
def triu(x: Operand, k: int = 0) -> Tensor:
    return _triangle("triu", x, lambda distance: distance >= k)
