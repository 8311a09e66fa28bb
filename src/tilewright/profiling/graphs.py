"""A program before and after fusion, as a Graphviz graph. Layers that repeat are drawn once."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import graphviz
import numpy as np

from tilewright.compiler.plan import Plan
from tilewright.errors import InputError
from tilewright.ir.graph import Node
from tilewright.ir.ops import Kind
from tilewright.profiling.names import kernel_name, origin_of
from tilewright.units import counted, printable

FEWEST_SAVED = 3  # boxes, for a fold to be worth its frame
MOST_BOXES = 2000  # after folding; more would take Graphviz minutes
_FILLS = {"input": "#e4e8ef", "product": "#fbd9bd", "other": "#cfe6f5"}


class Box(NamedTuple):
    key: Hashable  # the same in each layer
    lines: Sequence[str]
    kind: str
    sources: list[int]  # earlier boxes


class Run(NamedTuple):
    start: int
    period: int
    repeats: int


def _operations(plan: Plan) -> list[Box]:
    """Weights and numbers are left out, and the operations that read them say so."""
    nodes = [*plan.graph.inputs, *(n for n in plan.graph.nodes if n.operands or n.op == "arange")]
    places = {node: place for place, node in enumerate(nodes)}

    def box(node: Node) -> Box:
        if node.op == "input":
            return _input(node)
        held = [f"with {each.type}" for each in node.operands if each.op == "constant"]
        lines = [f"{node.op}: {node.type}", *held, str(node.origin or "")]
        kind = "product" if node.kind is Kind.TEMPLATE else "other"
        return Box(tuple(lines), lines, kind, [places[n] for n in node.operands if n in places])

    return list(map(box, nodes))


def _kernels(plan: Plan) -> list[Box]:
    boxes = list(map(_input, plan.graph.inputs))
    places = {node: place for place, node in enumerate(plan.graph.inputs)}
    for kernel in plan.kernels:
        ops = [n.op for n in kernel.nodes if n.kind not in (Kind.LITERAL, Kind.VIEW)]
        fused = [" ".join(ops[start : start + 5]) for start in range(0, len(ops), 5)]
        lines = [kernel_name(kernel, {}), *fused, str(origin_of(kernel) or "")]
        sources = [places[node] for node in kernel.reads if node in places]
        places |= dict.fromkeys(kernel.writes, len(boxes))
        kind = "other" if kernel.template == "map" else "product"
        boxes.append(Box(tuple(lines), lines, kind, sources))
    return boxes


def _input(node: Node) -> Box:
    return Box(node, [node.attributes["name"], str(node.type)], "input", [])


def repeats(keys: Sequence[Hashable]) -> list[Run]:
    """Stretches that repeat back to back: the one that saves the most, then those beside it."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)
    runs, pending = [], [(0, len(codes))]
    while pending:
        start, stop = pending.pop()
        if best := _best_run(codes[start:stop]):
            runs.append(run := best._replace(start=start + best.start))
            pending += [(start, run.start), (run.start + run.period * run.repeats, stop)]
    return sorted(runs)


def _best_run(codes: np.ndarray) -> Run | None:
    best, saved = None, FEWEST_SAVED - 1
    for period in range(1, len(codes) // 2 + 1):
        if len(codes) - period <= saved:
            break
        differs: np.ndarray = np.r_[True, codes[period:] != codes[:-period], True]
        breaks = np.flatnonzero(differs)
        longest = int(np.argmax(lengths := np.diff(breaks) - 1))
        if (more := int(lengths[longest]) // period) * period > saved:
            best, saved = Run(int(breaks[longest]), period, more + 1), more * period
    return best


def _draw(graph: graphviz.Digraph, side: str, title: str, boxes: Sequence[Box]) -> None:
    runs = repeats([box.key for box in boxes])
    drawn = list(range(len(boxes)))  # the box that stands for each
    for start, period, count in runs:
        drawn[start : start + period * count] = [*range(start, start + period)] * count
    if len(set(drawn)) > MOST_BOXES:
        raise InputError(
            f"show_graph: it has {len(set(drawn)):,} operations that do not repeat, and the most "
            f"is {MOST_BOXES:,}: draw a part of it"
        )

    def add(to: graphviz.Digraph, places: Sequence[int]) -> None:
        for place in places:
            lines = (graphviz.escape(printable(line)) for line in boxes[place].lines if line)
            label = graphviz.nohtml("\\n".join(lines).replace("&", "&amp;"))
            to.node(f"{side}{place}", label, fillcolor=_FILLS[boxes[place].kind])

    with graph.subgraph(name=f"cluster_{side}") as whole:
        whole.attr(label=title, color="#c9d0db")
        folded = {place for run in runs for place in range(run.start, run.start + run.period)}
        add(whole, sorted(set(drawn) - folded))
        for start, period, count in runs:
            with whole.subgraph(name=f"cluster_{side}{start}") as layer:
                layer.attr(label=f"{count} times", style="dashed", color="#6b7688", labeljust="r")
                add(layer, range(start, start + period))
    pairs = (
        (drawn[source], drawn[place]) for place, box in enumerate(boxes) for source in box.sources
    )
    for source, place in dict.fromkeys(pairs):
        # One that goes back leads to the next repetition.
        look: Mapping[str, str] = (
            {"style": "dashed", "constraint": "false"} if source >= place else {}
        )
        graph.edge(f"{side}{source}", f"{side}{place}", **look)


def fusion_graph(plans: Mapping[str, Plan]) -> graphviz.Digraph:
    """Each plan is under the words that its titles start with."""
    font = {"fontname": "Helvetica", "fontsize": "10"}
    graph = graphviz.Digraph(
        graph_attr=font | {"fontsize": "13", "ranksep": "0.25", "newrank": "true"},
        node_attr=font | {"shape": "box", "style": "filled,rounded", "penwidth": "0"},
        edge_attr={"color": "#6b7688", "arrowsize": "0.6"},
    )
    for number, (heading, plan) in enumerate(plans.items()):
        operations = _operations(plan)
        count = len(operations) - len(plan.graph.inputs)
        before = f"{heading}Before fusion: {count:,} operations"
        after = f"{heading}After fusion: {counted(len(plan.kernels), 'kernel')}"
        _draw(graph, f"operation{number}_", before, operations)
        _draw(graph, f"kernel{number}_", after, _kernels(plan))
    return graph
