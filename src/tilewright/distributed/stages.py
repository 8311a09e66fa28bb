"""Pipeline parallelism: cuts a model's graph after some of its attentions.

An attention is pinned to a stage. Any other node goes to the first stage that uses it, and what
depends on no product, such as RoPE's angles, is computed by each stage that needs it.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilewright.distributed.operations import receive, send
from tilewright.distributed.rewriting import is_cache, rebuilt
from tilewright.ir.graph import Graph, Node, users_of
from tilewright.ir.ops import Kind
from tilewright.lang.tensor import constant

if TYPE_CHECKING:
    from tilewright.distributed.group import Group


def _layers(graph: Graph) -> tuple[dict[Node, int], dict[Node, int]]:
    """The layer of each node that uses the cache, and the number of each attention without one."""
    cached = (node for node in graph.nodes if node.op in ("attention", "write_cache"))
    packed = (node for node in graph.nodes if node.op == "packed_attention")
    layers = {node: int(node.operands[-4].attributes["value"]) for node in cached}
    return layers, {node: number for number, node in enumerate(packed)}


def _homes(graph: Graph, pins: Mapping[Node, int], last: int) -> dict[Node, int]:
    users, homes = users_of(graph.nodes), dict(pins)
    for node in reversed(graph.nodes):
        homes.setdefault(node, min((homes[user] for user in users[node]), default=last))
    return homes


def divide_layers(graph: Graph, stages: int) -> list[int]:
    """Each layer's stage, so that the stages have about equal shares of the weights."""
    cached, packed = _layers(graph)
    count = max((cached or packed).values()) + 1
    weights = np.zeros(count + 1)
    for node, layer in _homes(graph, cached or packed, count).items():
        weights[layer] += node.type.byte_count({}) if node.type.layout else 0
    before, starts = np.cumsum(weights) - weights, [0]
    for stage in range(1, stages):
        wanted = int(np.abs(before - weights.sum() * stage / stages).argmin())
        starts.append(min(max(wanted, starts[-1] + 1), count - stages + stage))
    return [sum(start <= layer for start in starts) - 1 for layer in range(count)]


def own_stage(graph: Graph, group: Group, layer_stages: Sequence[int]) -> Graph:
    """The last stage is the group's first rank, and has the results.

    Only the stage's own layers are in its cache, which is an output if the stage writes to it.
    """
    last = group.size - 1
    own, (cached, packed) = last - group.rank, _layers(graph)
    pins = {node: layer_stages[layer] for node, layer in cached.items()}
    for node, number in packed.items():  # an encoder beside a decoder is cut evenly
        pins[node] = number * group.size // len(packed) if cached else layer_stages[number]
    homes, first = _homes(graph, pins, last), layer_stages.index(own)

    new: dict[Node, Node] = {}
    for old in graph.donated:
        pages, _, *rest = old.type.shape
        kind = old.type._replace(shape=(pages, layer_stages.count(own), *rest))
        cache = new[old] = Node("input", (), kind, old.attributes)
    inputs = tuple(new.get(node, node) for node in graph.inputs)
    donated, sent = frozenset(new.values()), list[Node]()
    present: dict[Node, set[int]] = {}  # the stages that have each value that not all can compute
    for node in graph.nodes:
        if node in new:
            continue
        needed = [each for each in node.operands if each in present and not is_cache(each, graph)]
        if node.kind is Kind.TEMPLATE or needed:
            home = homes[node]
            present[node] = {home}
            for operand in (operand for operand in needed if home not in present[operand]):
                present[operand].add(home)
                if homes[operand] == own:
                    sent.append(send(new[operand], group, last - home))
                elif home == own:
                    new[operand] = receive(operand.type, group, last - homes[operand])
            if home != own:
                continue
        operands = [cache if is_cache(each, graph) else new[each] for each in node.operands]
        if node in cached:
            operands[-4] = constant(np.array(cached[node] - first, np.int32))
        new[node] = rebuilt(node, operands)
        if node.op == "write_cache":
            cache = new[node]
    results = [new[node] for node in graph.outputs if not is_cache(node, graph) and own == last]
    written = [cache] if donated and cache not in donated else []
    return Graph(inputs, (*results, *written, *sent), donated)
