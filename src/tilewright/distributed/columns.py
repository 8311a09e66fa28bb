"""Tensor parallelism: every rank computes some columns of each product, and some attention heads.

No sum is split between ranks. So quantised weights keep their groups and their bounds, and the
results are those of one rank. The pass picks the values at which the shares are gathered. Then,
from the outputs backwards, it finds which part of every other value this rank needs. That is right
wherever the gathers are: a badly placed one only leaves more for every rank to compute.
"""

from typing import TYPE_CHECKING

import numpy as np

from tilewright.compiler.fusion import last_in_epilogue
from tilewright.distributed.operations import all_gather
from tilewright.distributed.rewriting import Shards, is_cache, rebuilt
from tilewright.ir.graph import Graph, Node, apply, can_view, users_of
from tilewright.ir.ops import REDUCTIONS, Kind
from tilewright.ir.types import Shape, known
from tilewright.lang.tensor import constant

if TYPE_CHECKING:
    from tilewright.distributed.group import Group

Part = dict[int, np.ndarray]
"""The indices that are kept, in order, along each axis that is not whole."""

_ATTENDING = "attention", "packed_attention"


def split_columns(graph: Graph, group: Group, shards: Shards) -> Graph:
    gathers = _gathers(graph, group.size, shards) if group.size > 1 else {}
    parts: dict[Node, Part] = {node: {} for node in graph.outputs}
    needs: dict[Node, list[Part]] = {}
    for node in reversed(graph.nodes):
        if node in gathers:
            axis, bounds = gathers[node]
            parts[node] = {axis: np.arange(*bounds[group.rank : group.rank + 2])}
        elif is_cache(node, graph):
            parts[node] = _cache_part(node, group)
        parts[node], needs[node] = _needs(node, parts[node], graph, shards)
        for operand, need in zip(node.operands, needs[node], strict=True):
            parts[operand] = _union(parts[operand], need) if operand in parts else need

    new: dict[Node, Node] = {}
    for cache in graph.donated:
        parts[cache] = _cache_part(cache, group)
        kind = cache.type._replace(shape=_shape(cache.type.shape, parts[cache]))
        new[cache] = Node("input", (), kind, cache.attributes)
    constants: dict[tuple[Node, str], Node] = {}

    def narrowed(node: Node, part: Part) -> Node:
        if node.op != "constant":
            return _narrowed(new[node], parts[node], part)
        if (key := (node, repr({axis: part[axis].tolist() for axis in part}))) not in constants:
            constants[key] = _constant(node, part, shards)
        return constants[key]

    for node in (node for node in graph.nodes if node not in new and node.op != "constant"):
        operands = list(map(narrowed, node.operands, needs[node], strict=True))
        new[node] = _local(node, operands, parts[node])
        if node in gathers:
            new[node], parts[node] = all_gather(new[node], group, *gathers[node]), {}
    inputs = tuple(new.get(node, node) for node in graph.inputs)
    outputs = tuple(new[node] for node in graph.outputs)
    return Graph(inputs, outputs, frozenset(new[node] for node in graph.donated))


def _gathers(graph: Graph, ranks: int, shards: Shards) -> dict[Node, tuple[int, list[int]]]:
    """For each value: the axis that is shared out, and where each rank's share begins."""
    users, found = users_of(graph.nodes), {}
    for node in graph.nodes:
        if node.op in _ATTENDING:
            found[node] = 1, _head_bounds(*_head_counts(node), ranks)
        elif node.op == "matmul" and node.operands[1].attributes.get("value") in shards:
            last = last_in_epilogue(node, users, set(graph.outputs))
            (width,) = known(node.type.shape[-1])
            # Queries, keys and values stay where they are, for the same rank's heads.
            is_heads = any(u.op == "reshape" and u.type.shape[-1] != width for u in users[last])
            if width >= ranks and not is_heads:
                found[last] = (
                    len(last.type.shape) - 1,
                    [width * r // ranks for r in range(ranks + 1)],
                )
    return found


def _head_counts(node: Node) -> tuple[int, int]:
    """An attention's heads and KV heads."""
    holder, axis = (0, 2) if node.op == "attention" else (1, 1)
    heads, kv_heads = known(node.type.shape[1], node.operands[holder].type.shape[axis])
    return heads, kv_heads


def _kv_heads(count: int, ranks: int, rank: int) -> range:
    """With more ranks than KV heads, several ranks hold a copy of one."""
    first = count * rank // ranks
    return range(first, max(count * (rank + 1) // ranks, first + 1))


def _head_bounds(heads: int, kv_heads: int, ranks: int) -> list[int]:
    each, firsts = heads // kv_heads, [_kv_heads(kv_heads, ranks, r).start for r in range(ranks)]
    starts = (
        first * each + each * (rank - firsts.index(first)) // firsts.count(first)
        for rank, first in enumerate(firsts)
    )
    return [*starts, heads]


def _cache_part(cache: Node, group: Group) -> Part:
    own = _kv_heads(known(cache.type.shape[2])[0], group.size, group.rank)
    return {2: np.arange(own.start, own.stop)}


def _union(a: Part, b: Part) -> Part:
    return {axis: np.union1d(a[axis], b[axis]) for axis in a.keys() & b.keys()}


def _shape(shape: Shape, part: Part) -> Shape:
    return tuple(len(part[axis]) if axis in part else size for axis, size in enumerate(shape))


def _needs(node: Node, part: Part, graph: Graph, shards: Shards) -> tuple[Part, list[Part]]:
    """What is computed when `part` is wanted, which may be more; and the operands' parts for it."""
    shape, operands = node.type.shape, node.operands
    last, whole = len(shape) - 1, [Part() for _ in operands]
    if node.kind is Kind.ELEMENTWISE:
        return part, [_aligned(part, shape, operand.type.shape) for operand in operands]
    if node.op == "slice":
        axis, start, step = (node.attributes[name] for name in ("axis", "start", "step"))
        if step == 1:
            return part, [part | {axis: start + part.get(axis, np.arange(*known(shape[axis])))}]
    if node.op == "permute":
        return part, [{node.attributes["axes"][axis]: kept for axis, kept in part.items()}]
    if node.op == "reshape" and part and (source := _reshaped(part, shape, operands[0].type.shape)):
        return part, [source]
    if node.op in (*REDUCTIONS, "concat", "hadamard"):
        along = node.attributes.get("axis", last)
        part = {axis: kept for axis, kept in part.items() if axis != along}
        return part, [part] * len(operands)
    if node.op == "take":
        skipped = len(operands[1].type.shape) - 1
        part = {axis: kept for axis, kept in part.items() if axis > skipped}
        return part, [{axis - skipped: kept for axis, kept in part.items()}, {}]
    if node.op == "matmul" and last in part and operands[1].attributes.get("value") in shards:
        whole[1] = {len(operands[1].type.shape) - 1: part[last]}
        return {last: part[last]}, whole
    if node.op == "write_cache":
        return part, [part, {1: part[2]}, {1: part[2]}, *whole[3:]]
    if node.op in _ATTENDING and 1 in part:
        heads, is_cached = part[1], node.op == "attention"
        count, kv_count = _head_counts(node)
        kv = np.unique(heads // (count // kv_count))
        given = [{2: kv}, {1: heads}] if is_cached else [{1: heads}, {1: kv}, {1: kv}]
        has_bias = len(operands) > (6 if is_cached else 4)
        given += [{0: heads}] * has_bias
        return {1: heads}, given + whole[len(given) :]
    return part if is_cache(node, graph) else {}, whole


def _aligned(part: Part, shape: Shape, own: Shape) -> Part:
    """For an operand that broadcasts to `shape`."""
    extra = len(shape) - len(own)
    return {a - extra: kept for a, kept in part.items() if a >= extra and own[a - extra] != 1}


def _reshaped(part: Part, shape: Shape, source: Shape) -> Part | None:
    """The same elements in the source's axes, unless they are no block there."""
    rows = int(isinstance(shape[0], str) and shape[0] == source[0])
    if any(isinstance(size, str) for size in (*shape[rows:], *source[rows:])):
        return None
    sizes, others = known(*shape[rows:]), known(*source[rows:])
    kept = [part.get(axis, np.arange(size)) for axis, size in enumerate(sizes, rows)]
    flat = np.ravel_multi_index(np.ix_(*kept), sizes).ravel()
    found = list(map(np.unique, np.unravel_index(flat, others)))
    return dict(enumerate(found, rows)) if np.prod(list(map(len, found))) == len(flat) else None


def _narrowed(node: Node, held: Part, wanted: Part) -> Node:
    for axis, indices in wanted.items():
        places = np.searchsorted(held[axis], indices) if axis in held else indices
        if len(places) != node.type.shape[axis]:
            assert places[-1] - places[0] + 1 == len(places), "a part is one run of what is held"
            node = apply("slice", node, axis=axis, start=int(places[0]), step=1, count=len(places))
    return node


def _constant(node: Node, part: Part, shards: Shards) -> Node:
    value = node.attributes["value"]
    if node.type.layout:
        columns = part.get(len(value.shape) - 1)
        return constant(shards.read(value, columns, None)) if value in shards else node
    for axis, indices in part.items():
        value = value.take(indices, axis) if len(indices) < value.shape[axis] else value
    return node if value is node.attributes["value"] else constant(value)


def _local(node: Node, operands: list[Node], part: Part) -> Node:
    shape = _shape(node.type.shape, part)
    if node.op == "slice" and node.attributes["step"] == 1:  # its operand is narrowed already
        return operands[0]
    if node.op == "reshape" and not can_view(operands[0], shape):
        operands = [apply("copy", operands[0])]
    return rebuilt(node, operands, **{"shape": shape} if "shape" in node.attributes else {})
