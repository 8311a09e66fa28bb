"""Where the elements of a value lie. A size here is a number, or a back end's run-time integer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.ir.graph import Node, is_contiguous
from tilewright.ir.ops import Kind
from tilewright.ir.types import Shape, split_axes


def extents(shape: Shape, sizes: Mapping[str, Any]) -> list[Any]:
    return [sizes[size] if isinstance(size, str) else size for size in shape]


def unravel(flat: Any, shape: Sequence[Any]) -> tuple[Any, ...]:
    index = []
    for size in shape[:0:-1]:
        index.append(flat % size)
        flat = flat // size
    return (flat, *index[::-1]) if shape else ()


def broadcast_index(index: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    """The part of an index that applies to an operand of this shape."""
    own = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else i for size, i in zip(shape, own, strict=True))


def dense_strides(shape: Sequence[Any]) -> list[Any]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class View(NamedTuple):
    base: Node  # a stored value or a literal
    offset: Any
    strides: list[Any]


def view_of(node: Node, sizes: Mapping[str, Any]) -> View:
    shape = extents(node.type.shape, sizes)
    if node.kind is not Kind.VIEW:
        return View(node, 0, dense_strides(shape))
    (source,) = node.operands
    base, offset, strides = view_of(source, sizes)
    if node.op == "permute":
        return View(base, offset, [strides[axis] for axis in node.attributes["axes"]])
    if node.op == "slice":
        axis, start, step = (node.attributes[name] for name in ("axis", "start", "step"))
        stepped = [*strides[:axis], strides[axis] * step, *strides[axis + 1 :]]
        return View(base, offset + strides[axis] * start, stepped)
    if is_contiguous(source):
        return View(base, offset, dense_strides(shape))
    axes = split_axes(source.type.shape, node.type.shape)
    assert axes is not None
    inner = [
        math.prod(shape[later] for later in range(new + 1, len(axes)) if axes[later] == old)
        for new, old in enumerate(axes)
    ]
    return View(base, offset, [strides[old] * size for old, size in zip(axes, inner, strict=True)])
