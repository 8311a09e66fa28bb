"""Collectives as nodes of a graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tilewright.ir.graph import Action, Node, apply
from tilewright.ir.ops import Kind
from tilewright.ir.types import Type

if TYPE_CHECKING:
    from tilewright.distributed.group import Group


def collective(op: str, run: Callable[..., None], result: Type, *operands: Node) -> Node:
    """`run` is given PyTorch's views of the result, and then of the operands."""
    return _prepared_by(op, partial(partial, run), result, *operands)


def _prepared_by(op: str, prepare: Callable[..., Any], result: Type, *operands: Node) -> Node:
    node = apply(op, *map(_addressable, operands), action=Action(prepare), result=result)
    node.tag = node.serial  # every rank must take part in each, even if two look alike here
    return node


def _addressable(node: Node) -> Node:
    base = node
    while base.kind is Kind.VIEW and base.op != "pad":
        if base.op == "slice" and base.attributes["step"] < 0:
            break
        (base,) = base.operands
    return apply("copy", node) if base.kind in (Kind.VIEW, Kind.LITERAL) else node


def all_gather(own: Node, group: Group, axis: int, bounds: Sequence[int]) -> Node:
    shape = (*own.type.shape[:axis], bounds[-1], *own.type.shape[axis + 1 :])
    prepare = partial(group.gatherer, axis=axis, bounds=bounds)
    return _prepared_by("all_gather", prepare, Type(shape, own.type.dtype), own)


def send(value: Node, group: Group, target: int) -> Node:
    """Its result means nothing, but must be an output, or it would not run."""

    def run(_: Any, tensor: Any) -> None:
        group.send(tensor, target)

    return collective("send", run, Type((1,), "int32"), value)


def receive(kind: Type, group: Group, source: int) -> Node:
    return collective("receive", lambda out: group.receive(out, source), kind)
