"""Orders kernels so that values can overwrite those that they were asked to, or says why not."""

import heapq
from collections import defaultdict
from itertools import pairwise
from typing import cast

from tilewright.compiler.fusion import Kernel, reduces_rows
from tilewright.errors import InputError
from tilewright.ir.graph import Graph, Node
from tilewright.ir.ops import COLLECTIVES, GATHERS, REDUCTIONS, SCATTERS, Kind


def overwrites_safely(kernel: Kernel, old: Node) -> bool:
    """Whether the kernel is done with each element of `old` by the time that it stores there."""
    derived = {old}
    for node in kernel.nodes:
        if not derived.isdisjoint(node.operands):
            is_own_line = node.op in REDUCTIONS and not reduces_rows(node)
            if not (node.kind is Kind.ELEMENTWISE or is_own_line):
                return False
            derived.add(node)
    return True


class Conflict(InputError):
    """Updates that could be made in place if their values were stored elsewhere first."""

    def __init__(self, updates: list[Node], reason: str) -> None:
        super().__init__(*_refusal(cast(Node, updates[0].reuses), reason).args)
        self.updates = updates


def ordered_for_reuse(kernels: list[Kernel], graph: Graph, results: list[Node]) -> list[Kernel]:
    """An update waits for those who read the old value, and then runs at once, to free its inputs.

    It also waits for earlier checks of indices, so that a bad one leaves everything as it was.
    Collectives keep their order. A sum over ranks starts at once, and the others run only when
    nothing else can.
    """
    updates = [kernel for kernel in kernels if kernel.root.reuses]
    if unsafe := [k.root for k in updates if not overwrites_safely(k, cast(Node, k.root.reuses))]:
        raise Conflict(unsafe, "is read out of order by the kernel that would overwrite it")
    writer = {kernel.root: index for index, kernel in enumerate(kernels)}
    readers: dict[Node, set[int]] = defaultdict(set)
    for index, kernel in enumerate(kernels):
        for node in kernel.reads:
            readers[node].add(index)
    waits = [{writer[node] for node in kernel.reads if node in writer} for kernel in kernels]
    taken: set[Node] = set()
    checks: set[int] = set()
    for index, kernel in enumerate(kernels):
        if old := kernel.root.reuses:
            if old.kind is Kind.STORED and old not in graph.donated:
                raise _refusal(old, "is not donated: name it in tw.jit(donate=...)")
            if old in results or old in taken:
                raise _refusal(old, "is returned, or reused, elsewhere")
            taken.add(old)
            waits[index] |= (readers[old] | checks | {writer.get(old, index)}) - {index}
        if can_fault(kernel):
            checks.add(index)
    exchanges = [index for index, kernel in enumerate(kernels) if kernel.template in COLLECTIVES]
    for earlier, later in pairwise(exchanges):
        waits[later].add(earlier)
    parts = _parts_of_updates(kernels, waits)
    for index, more in parts.items():
        waits[index] |= more
    waiting = _inverted(waits)

    def rank(index: int) -> tuple[int, int]:
        if (root := kernels[index].root).op in COLLECTIVES:
            return 0 if root.op == "all_reduce" else 2, index
        if set(root.type.shape) <= {1}:  # later, it could come between an update and its parts
            return -1, index
        return not (root.reuses or index in parts), index

    ready, order = sorted(rank(index) for index, each in enumerate(waits) if not each), []
    while ready:
        _, index = heapq.heappop(ready)
        order.append(kernels[index])
        for other in waiting[index]:
            waits[other].remove(index)
            if not waits[other]:
                heapq.heappush(ready, rank(other))
    if stuck := [k.root for k, left in zip(kernels, waits, strict=True) if left and k.root.reuses]:
        raise Conflict(stuck, "is still needed after the new value exists")
    return order


def _inverted(waits: list[set[int]]) -> dict[int, list[int]]:
    waiting: dict[int, list[int]] = defaultdict(list)
    for index, each in enumerate(waits):
        for other in each:
            waiting[other].append(index)
    return waiting


def _parts_of_updates(kernels: list[Kernel], waits: list[set[int]]) -> dict[int, set[int]]:
    """Maps that only updates read, such as an optimiser's new moments, and what those wait for.

    They should run just before their updates, to join them. What precedes every update waits for
    none, so waiting for that makes no cycle.
    """
    updates = {index for index, kernel in enumerate(kernels) if kernel.root.reuses}
    parts = {
        index: later
        for index, later in _inverted(waits).items()
        if kernels[index].template == "map" and index not in updates and updates.issuperset(later)
        if any(kernels[other].root.type == kernels[index].root.type for other in later)
    }
    first = min(updates, default=0)
    return {
        index: {each for other in later for each in waits[other] if each < min(index, first)}
        for index, later in parts.items()
    }


def can_fault(kernel: Kernel) -> bool:
    """Whether it may be the first to find an index out of range."""
    return kernel.template in ("routed_gemm", "attention", "write_cache") or any(
        (node.op in GATHERS and not _takes_the_top(node))
        or (node.op == "packed_attention" and node.operands[-1].type.dtype == "int32")  # its starts
        or (node.op in SCATTERS and not node.attributes["is_checked"])
        for node in kernel.nodes
    )


def _takes_the_top(gather: Node) -> bool:
    """As `top_k` does for its values."""
    table, indices = gather.operands
    is_own = indices.op == "top_indices" and indices.operands == (table,)
    return is_own and gather.op == "take_along"


def _refusal(old: Node, reason: str) -> InputError:
    return InputError(f"reuse_tensor: {old.attributes.get('name', old.type)} {reason}")
