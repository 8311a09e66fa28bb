"""Restates reductions so that they read memory in its own order, along lines that are long.

The axes are sorted as the operands lie, and neighbours that can be walked as one are merged. So a
sum along transposed rows becomes one across rows, and a whole array's has a single line.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from tilewright.compiler.fusion import MAX_DEPTH
from tilewright.compiler.strides import dense_strides, extents, padding_of, view_of
from tilewright.ir import origins
from tilewright.ir.graph import Node, ancestry, apply, next_serial, users_of
from tilewright.ir.ops import REDUCTIONS, Kind
from tilewright.ir.types import Shape, Size, Type, known, volume

SHORT_LINE = 64  # elements, below which a line's own costs show
TINY_LINE = 4
_ANY_SIZE = 1_000_003  # stands for a named size, where only the order of strides matters

Groups = list[list[int]]
"""For each new axis, the old ones that it stands for."""


class _Operand(NamedTuple):
    """A value that a reduction's expression reads, with as many axes as that has."""

    node: Node
    shape: Shape
    base: Node
    strides: list[int]
    is_whole: bool  # whether it has as many elements as its base, and no padding

    @classmethod
    def of(cls, node: Node, rank: int) -> _Operand:
        sizes, missing = defaultdict[str, int](lambda: _ANY_SIZE), rank - len(node.type.shape)
        (base, _, strides), (bounds, _) = view_of(node, sizes), padding_of(node, sizes)
        is_whole = not bounds and volume(base.type.shape) == volume(node.type.shape)
        return cls(node, (1,) * missing + node.type.shape, base, [0] * missing + strides, is_whole)

    def is_dense(self, order: list[int]) -> bool:
        """Whether taking the axes in this order walks through all of the base."""
        own = [axis for axis in order if self.shape[axis] != 1]
        sizes = extents(self.shape, defaultdict(lambda: _ANY_SIZE))
        wanted = dense_strides([sizes[axis] for axis in own])
        return self.is_whole and [self.strides[axis] for axis in own] == wanted

    def regrouped(self, groups: Groups) -> Node:
        order, shape = [axis for group in groups for axis in group], _merged(self.shape, groups)
        if self.is_dense(order):
            return apply("reshape", self.base, shape=shape)
        ones = [axis for axis in range(len(self.shape)) if axis not in order]
        aligned = apply("reshape", self.node, shape=self.shape)
        return apply("reshape", apply("permute", aligned, axes=(*ones, *order)), shape=shape)


def arrange_reductions(results: tuple[Node, ...]) -> None:
    nodes = ancestry(results)
    users = users_of(nodes)
    for node in (*results, *(node for node in nodes if node.reuses)):
        users[node].append(node)  # it is stored whoever else reads it

    def is_step(node: Node) -> bool:
        """Of a reduction over several axes, and not the last."""
        return [user.op for user in users[node]] == [node.op] and node not in users[node]

    for node in nodes:
        if node.op in REDUCTIONS and not (node.reuses or is_step(node)):
            steps = [node]
            while is_step(steps[-1].operands[0]) and steps[-1].operands[0].op == node.op:
                steps += steps[-1].operands
            with origins.imposed(node.origin):
                if new := _arranged(steps, users):
                    node.op, node.operands, node.attributes = new.op, new.operands, new.attributes
        if node.kind is not Kind.STORED:
            node.serial = next_serial()  # after its new operands


def _arranged(steps: list[Node], users: dict[Node, list[Node]]) -> Node | None:
    """A view that equals `steps[0]`, if there is a better way to it than those."""
    (source,), reduced = steps[-1].operands, {step.attributes["axis"] for step in steps}
    shape = source.type.shape
    inner, leaves = _expression(steps[-1], users)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    # A view would force a gather or a concatenation into memory.
    is_lazy = any(leaf.kind is Kind.LINE and leaf.op not in REDUCTIONS for leaf in leaves)
    if is_lazy or 0 in shape or reduced.isdisjoint(axes):
        return None
    operands = [_Operand.of(leaf, len(shape)) for leaf in leaves]
    order = _memory_order(axes, [each for each in operands if each.shape == shape])
    if _is_across_rows_better(steps[0], shape, order, reduced, users):
        order = [*order[:-2], order[-1], order[-2]]
    groups = _groups(shape, order, reduced, operands)
    new_shape = _merged(shape, groups)
    new_axes = [axis for axis, group in enumerate(groups) if group[0] in reduced]
    is_short = isinstance(shape[-1], int) and shape[-1] < SHORT_LINE
    if not (
        order != axes or len(new_axes) < len(steps) or (is_short and new_shape[-1] != shape[-1])
    ):
        return None

    new = {each.node: each.regrouped(groups) for each in operands}
    for node in inner:
        new[node] = replace(
            node,
            operands=tuple(new.get(each, each) for each in node.operands),
            type=Type(new_shape, node.type.dtype),
            attributes={"shape": new_shape} if node.op == "broadcast" else node.attributes,
            serial=next_serial(),
        )
    result = new[source]
    for axis in reversed(new_axes):
        result = apply(steps[0].op, result, axis=axis)
        result.hint = steps[0].hint
    final = steps[0].type.shape
    kept = [axis for axis in order if axis not in reduced]
    if kept != sorted(kept):
        result = apply("reshape", result, shape=tuple(shape[axis] for axis in kept))
        result = apply("permute", result, axes=tuple(map(kept.index, sorted(kept))))
    return apply("reshape", result, shape=final)


def _is_across_rows_better(
    node: Node, shape: Shape, order: list[int], reduced: set[int], users: dict[Node, list[Node]]
) -> bool:
    """Whether the lines are so short that a vector should hold one element of many.

    That takes a kernel of its own, so it is not for a result that goes back into its line.
    """
    if reduced != {order[-1]} or len(order) < 2:
        return False
    rows, width = shape[order[-2]], shape[order[-1]]
    is_narrow = isinstance(width, int) and width <= TINY_LINE
    is_tall = isinstance(rows, str) or rows >= SHORT_LINE
    return is_narrow and is_tall and not _is_spread(node, users)


def _is_spread(node: Node, users: dict[Node, list[Node]]) -> bool:
    """Whether it is broadcast, at once or after some arithmetic."""
    seen, waiting = {node}, [node]
    while waiting and len(seen) < MAX_DEPTH:
        for user in users[waiting.pop()]:
            if user.kind is Kind.ELEMENTWISE and user not in seen:
                if user.type.shape != node.type.shape:
                    return True
                seen.add(user)
                waiting.append(user)
    return False


def _expression(reduction: Node, users: dict[Node, list[Node]]) -> tuple[list[Node], list[Node]]:
    """The element-wise nodes that only this reduction needs, operands first, and what they read."""
    (source,), inner, leaves = reduction.operands, [reduction], []
    waiting = {source}
    while waiting:
        waiting.remove(node := max(waiting, key=lambda each: each.serial))  # after all its users
        is_own = node.kind is Kind.ELEMENTWISE and set(users[node]) <= set(inner)
        if is_own and node.type.shape == source.type.shape and len(inner) < MAX_DEPTH:
            inner.append(node)
            waiting.update(node.operands)
        elif node.type.shape:
            leaves.append(node)
    return inner[:0:-1], leaves


def _memory_order(axes: list[int], operands: list[_Operand]) -> list[int]:
    """The axes as they are, unless all operands lie most densely along another than the last."""
    orders = [sorted(axes, key=lambda axis: -abs(each.strides[axis])) for each in operands]
    densest = {order[-1] for order in orders}
    return orders[0] if len(densest) == 1 and axes[-1] not in densest else axes


def _groups(shape: Shape, order: list[int], reduced: set[int], operands: list[_Operand]) -> Groups:
    def are_one(a: int, b: int) -> bool:
        sizes = shape[a], shape[b]
        if (a in reduced) != (b in reduced) or any(isinstance(size, str) for size in sizes):
            return False
        pairs = ((each, (each.shape[a], each.shape[b])) for each in operands)
        return all(own == (1, 1) or (own == sizes and each.is_dense(order)) for each, own in pairs)

    groups = [order[:1]]
    for axis in order[1:]:
        if are_one(groups[-1][-1], axis):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def _merged(shape: Shape, groups: Groups) -> Shape:
    def size(first: Size, *others: Size) -> Size:
        return math.prod(known(first, *others)) if others else first

    return tuple(size(*(shape[axis] for axis in group)) for group in groups)
