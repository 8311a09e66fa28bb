"""Computes each value once, however often a program spells it."""

from dataclasses import replace

from tilewright.ir.graph import Graph, Node
from tilewright.ir.ops import Kind


def merge_duplicates(graph: Graph) -> Graph:
    first: dict[object, Node] = {}
    merged: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.kind is Kind.STORED:
            merged[node] = node
            continue
        operands = tuple([merged[operand] for operand in node.operands])
        key = node.op, operands, repr(node.attributes)  # as text, 0.0 and -0.0 differ
        if key not in first:
            first[key] = Node(node.op, operands, node.type, node.attributes, node.serial)
        merged[node] = first[key]
        merged[node].hint = merged[node].hint | node.hint
    return replace(graph, outputs=tuple(merged[node] for node in graph.outputs))
