"""Sums gradients over the ranks, a bucket at a time, while the backward pass goes on."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.distributed.operations import collective
from tilewright.distributed.world import everyone
from tilewright.errors import InputError
from tilewright.ir.graph import Node, apply
from tilewright.ir.ops import Kind
from tilewright.ir.types import Type, known
from tilewright.lang import Tensor, trees
from tilewright.lang.tensor import constants

if TYPE_CHECKING:
    from tilewright.distributed.group import Group

BUCKET_BYTES = 8 << 20  # large enough to hide a link's latency, and the last is never overlapped

Listener = Callable[[str, int], None]
"""Hears of "start", "wait" and "done", with the bucket's bytes."""


def all_reduce_fused(gradients: Any, bucket_bytes: int = BUCKET_BYTES) -> Any:
    """In a `jit` function: the sums over all ranks of a tree of float32 tensors.

    Each bucket leaves as soon as its tensors exist, and what uses it runs as soon as it is back.
    """
    if constants.get(None) is None:
        raise InputError("all_reduce_fused works inside a function that is decorated with tw.jit")
    return summed(gradients, bucket_bytes)


def summed(tree: Any, bucket_bytes: int = BUCKET_BYTES, listener: Listener | None = None) -> Any:
    skeleton = trees.flatten(tree, lambda x: isinstance(x, Tensor), leaves := list[Tensor]())
    nodes = [leaf.node for leaf in leaves]
    if others := {node.type.dtype for node in nodes} - {"float32"}:
        raise InputError(f"all_reduce_fused takes float32, not {', '.join(sorted(others))}")
    buckets = list(_buckets(sorted(dict.fromkeys(nodes), key=_readiness), bucket_bytes))
    exchanges = [_Exchange(listener or (lambda *_: None)) for _ in buckets]
    flats = [
        collective("all_reduce", each.start, Type((sum(map(_count, bucket)),), "float32"), *bucket)
        for each, bucket in zip(exchanges, buckets, strict=True)
    ]
    sums: dict[Node, Node] = {}
    for exchange, bucket, flat in zip(exchanges, buckets, flats, strict=True):
        arrived, start = collective("wait", exchange.wait, flat.type, flat), 0
        for node in bucket:
            part = apply("slice", arrived, axis=0, start=start, step=1, count=_count(node))
            sums[node], start = apply("reshape", part, shape=node.type.shape), start + _count(node)
    return trees.unflatten(skeleton, (Tensor(sums[node]) for node in nodes))


def _count(node: Node) -> int:
    return math.prod(known(*node.type.shape))


def _readiness(node: Node) -> int:
    while node.kind is Kind.VIEW:
        (node,) = node.operands
    return node.serial


def _buckets(nodes: Sequence[Node], most: int) -> Iterator[list[Node]]:
    bucket, size = list[Node](), 0
    for node in nodes:
        bucket.append(node)
        if (size := size + 4 * _count(node)) >= most:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


class _Exchange:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def start(self, flat: Any, *tensors: Any) -> None:
        for place, tensor in zip(flat.split([x.numel() for x in tensors]), tensors, strict=True):
            place.view(tensor.shape).copy_(tensor)
        self._listener("start", flat.nbytes)
        group: Group = everyone(not flat.is_cpu)
        self._wait = group.start_sum(flat)

    def wait(self, flat: Any, _: Any) -> None:
        """Its result lies where its operand did."""
        self._listener("wait", flat.nbytes)
        self._wait()
        self._listener("done", flat.nbytes)
