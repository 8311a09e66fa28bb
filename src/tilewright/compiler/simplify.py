"""Computes each value once, however often a program spells it, unless that would take memory."""

from dataclasses import replace

from tilewright.compiler.fusion import MAX_DEPTH
from tilewright.ir.graph import Graph, Node, ancestry, next_serial
from tilewright.ir.ops import REDUCTIONS, Kind


def merge_duplicates(graph: Graph) -> Graph:
    first: dict[object, Node] = {}
    merged: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.kind is Kind.STORED:
            merged[node] = node
            continue
        operands = tuple([merged[operand] for operand in node.operands])
        if node.op == "alias":
            (merged[node],) = operands
            continue
        reuses = node.reuses and merged.get(node.reuses, node.reuses)
        # As text, 0.0 and -0.0 differ.
        key = node.op, operands, repr(node.attributes), node.tag, reuses
        if key not in first:
            first[key] = Node(node.op, operands, node.type, node.attributes, node.serial)
            first[key].reuses, first[key].origin = reuses, node.origin
        merged[node] = first[key]
        merged[node].hint = merged[node].hint | node.hint
    return replace(graph, outputs=tuple(merged[node] for node in graph.outputs))


def repeat_expansions(results: tuple[Node, ...]) -> None:
    """Give each reduction its own copy of what is larger than all that it is computed from.

    Pairwise differences, for one, are then never stored, however many sums and gradients use them.
    """
    expansions: dict[Node, int] = {}  # each with its depth

    def copied(node: Node, copies: dict[Node, Node]) -> Node:
        if node in expansions and node not in copies:
            operands = tuple(copied(operand, copies) for operand in node.operands)
            copies[node] = replace(node, operands=operands, serial=next_serial())
        return copies.get(node, node)

    for node in ancestry(results):
        shape, operands = node.type.shape, node.operands
        if node.op in REDUCTIONS:
            node.operands = (copied(operands[0], {}),)
        elif node.kind is Kind.ELEMENTWISE and not node.reuses:
            depth = 1 + max(expansions.get(each, 0) for each in operands)
            is_larger = all(each in expansions or each.type.shape != shape for each in operands)
            if is_larger and depth < MAX_DEPTH:
                expansions[node] = depth
        if node.kind is not Kind.STORED:
            node.serial = next_serial()  # after its copied operands
