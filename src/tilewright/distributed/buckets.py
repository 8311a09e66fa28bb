"""Sums gradients over the ranks, a bucket at a time, while the backward pass goes on."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.distributed.operations import collective
from tilewright.distributed.world import everyone
from tilewright.errors import InputError
from tilewright.ir.graph import Node, apply
from tilewright.ir.ops import Kind
from tilewright.ir.types import Type, known
from tilewright.lang import Tensor, maximum, trees
from tilewright.lang.layers import term_counts
from tilewright.lang.tensor import constants, to_node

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


def count_as(terms: Any) -> None:
    """In a trainer's loss: say of how many terms on this rank it is the mean."""
    term_counts.get([]).insert(0, terms)


def summed(
    tree: Any,
    bucket_bytes: int = BUCKET_BYTES,
    listener: Listener | None = None,
    weight: Tensor | None = None,
) -> Any:
    """With each rank's `weight`, the weighted means. It is applied as a bucket is filled."""
    skeleton = trees.flatten(tree, lambda x: isinstance(x, Tensor), leaves := list[Tensor]())
    nodes = [leaf.node for leaf in leaves]
    if others := {node.type.dtype for node in nodes} - {"float32"}:
        raise InputError(f"all_reduce_fused takes float32, not {', '.join(sorted(others))}")
    # A one goes first, and comes back as the sum of the weights.
    one, factors = to_node(np.ones((), np.float32)), [] if weight is None else [weight.node]
    ordered = [one] * len(factors) + sorted(dict.fromkeys(nodes), key=_readiness)
    buckets = list(_buckets(ordered, bucket_bytes))
    exchanges = [_Exchange(listener or (lambda *_: None), len(bucket)) for bucket in buckets]
    flats = [
        collective(
            "all_reduce",
            each.start,
            Type((sum(map(_count, bucket)),), "float32"),
            *bucket,
            *factors,
        )
        for each, bucket in zip(exchanges, buckets, strict=True)
    ]
    sums: dict[Node, Tensor] = {}
    for exchange, bucket, flat in zip(exchanges, buckets, flats, strict=True):
        arrived, start = collective("wait", exchange.wait, flat.type, flat), 0
        for node in bucket:
            part = apply("slice", arrived, axis=0, start=start, step=1, count=_count(node))
            sums[node] = Tensor(apply("reshape", part, shape=node.type.shape))
            start += _count(node)
    if factors:
        share = 1 / maximum(sums[one], 1e-30)
        sums = {node: total * share for node, total in sums.items()}
    return trees.unflatten(skeleton, (sums[node] for node in nodes))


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
    def __init__(self, listener: Listener, count: int) -> None:
        self._listener, self._count = listener, count

    def start(self, flat: Any, *operands: Any) -> None:
        import torch

        tensors, weight = operands[: self._count], (*operands, 1.0)[self._count]
        for place, tensor in zip(flat.split([x.numel() for x in tensors]), tensors, strict=True):
            torch.mul(tensor, weight, out=place.view(tensor.shape))
        self._listener("start", flat.nbytes)
        group: Group = everyone(not flat.is_cpu)
        self._wait = group.start_sum(flat)

    def wait(self, flat: Any, _: Any) -> None:
        """Its result lies where its operand did."""
        self._listener("wait", flat.nbytes)
        self._wait()
        self._listener("done", flat.nbytes)
