"""A product's operands as matrices whose rows, columns and batches each stand for several axes.

That is how a convolution is a product with no copy: its left operand is a view of padded windows.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.compiler.strides import extents, offset_at, padding_of, unravel, view_of
from tilewright.ir.graph import Node


class Axis(NamedTuple):
    size: Any
    steps: tuple[Any, ...]  # what one more adds to the address, and then to each bound


class Operand(NamedTuple):
    """An element is zero unless each of its bounds is from 0 to its limit."""

    base: Node
    origin: list[Any]  # the first element's address and bounds
    limits: list[int]
    batch: list[Axis]
    lines: list[Axis]  # the left operand's rows, or the right one's columns
    depth: list[Axis]


def count(axes: Sequence[Axis]) -> Any:
    return math.prod(axis.size for axis in axes)


def moved(origin: Sequence[Any], axes: Sequence[Axis], flat: Any) -> list[Any]:
    index = unravel(flat, [axis.size for axis in axes])
    return [
        start + offset_at(index, [axis.steps[number] for axis in axes])
        for number, start in enumerate(origin)
    ]


def operands(product: Node, sizes: Mapping[str, Any]) -> tuple[Operand, Operand]:
    batch, depth = product.attributes.get("batch", 0), product.attributes.get("depth", 1)
    outer = extents(product.type.shape[:batch], sizes)

    def describe(node: Node, lines: slice, inner: slice) -> Operand:
        (base, offset, strides), (bounds, _) = view_of(node, sizes), padding_of(node, sizes)
        steps = zip(strides, *(bound.strides for bound in bounds), strict=True)
        axes = [
            Axis(size, (0,) * len(own) if size == 1 else own)
            for size, own in zip(extents(node.type.shape, sizes), steps, strict=True)
        ]
        shared = [axis._replace(size=size) for axis, size in zip(axes, outer, strict=False)]
        origin, limits = [offset, *(b.offset for b in bounds)], [b.limit for b in bounds]
        return Operand(base, origin, limits, *map(_merged, (shared, axes[lines], axes[inner])))

    a, b = product.operands
    split = len(a.type.shape) - depth
    return (
        describe(a, slice(batch, split), slice(split, None)),
        describe(b, slice(-1, None), slice(batch, -1)),
    )


def _merged(axes: list[Axis]) -> list[Axis]:
    """Fewer axes that visit the same elements in the same order."""
    merged: list[Axis] = []
    for axis in (axis for axis in axes if axis.size != 1):
        is_known = all(isinstance(number, int) for number in (axis.size, *axis.steps))
        if merged and is_known and merged[-1].steps == tuple(s * axis.size for s in axis.steps):
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged
