"""Other shapes and strides over a node's memory, with a copy only where none can do."""

from typing import Any

from tilewright.ir.graph import Node, apply, can_view
from tilewright.ir.ops import Kind
from tilewright.ir.types import Shape, known
from tilewright.lang.orders import Stored, inverse

_MAX_VIEWS = 32  # of one another; the compiler follows them recursively


def reshaped(node: Node, shape: Shape) -> Node:
    if shape == node.type.shape:
        return node
    if node.op == "reshape" and can_view(node.operands[0], shape):
        return reshaped(node.operands[0], shape)
    return view("reshape", node if can_view(node, shape) else apply("copy", node), shape=shape)


def permuted(node: Node, axes: tuple[int, ...]) -> Node:
    if node.op == "permute" and len(axes) == len(node.type.shape):
        node, axes = node.operands[0], tuple(node.attributes["axes"][axis] for axis in axes)
    return node if axes == tuple(range(len(node.type.shape))) else view("permute", node, axes=axes)


def as_given(memory: Node, how: Stored) -> Node:
    """With gaps, each axis in turn is a row of windows, which span the axes inside it."""
    for axis, (step, span) in enumerate(zip(how.steps, how.spans[1:], strict=False)):
        memory = view("window", memory, axis=axis, taps=span, stride=step, dilation=1)
    return permuted(memory, inverse(how.order))


def broadcast_node(node: Node, shape: Shape) -> Node:
    if shape == node.type.shape:
        return node
    return apply("broadcast", unbroadcast(node), shape=shape)


def unbroadcast(node: Node) -> Node:
    return node.operands[0] if node.op == "broadcast" else node


def sliced(node: Node, axis: int, chosen: range) -> Node:
    if chosen == range(known(node.type.shape[axis])[0]):
        return node
    return view("slice", node, axis=axis, start=chosen.start, step=chosen.step, count=len(chosen))


def padded(node: Node, axis: int, before: int, after: int, value: float = 0) -> Node:
    """Negative widths cut. Only element-wise work and general products can read the result."""
    if before == after == 0:
        return node
    if before > 0 or after > 0:
        widths = {"before": max(before, 0), "after": max(after, 0)}
        node = view("pad", node, axis=axis, **widths, value=value)
    return sliced(
        node, axis, range(max(-before, 0), known(node.type.shape[axis])[0] + min(after, 0))
    )


def view(op: str, node: Node, **attributes: Any) -> Node:
    base, depth = node, 0
    while base.kind is Kind.VIEW:
        base, depth = base.operands[0], depth + 1
    return apply(op, node if depth < _MAX_VIEWS else apply("copy", node), **attributes)
