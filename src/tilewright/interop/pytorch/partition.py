"""Splits a graph into as few segments of ours as its other operations allow.

A node is ours if tracing it succeeds. A view is nobody's: each segment that needs it takes it
again, and PyTorch takes it for the rest, so that what shares memory in eager mode does here.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import fx

from tilewright.errors import InputError
from tilewright.interop.pytorch.lowering.arranged import Arranged, Unsupported
from tilewright.interop.pytorch.sizes import Sizes, example
from tilewright.interop.pytorch.translation import Translation, operands, row_of
from tilewright.ir.graph import Node
from tilewright.ir.types import UnknownSizeError
from tilewright.lang import Tensor
from tilewright.lang.tracing import tracing

aten = torch.ops.aten
# Tracing has checked it, and running it would only force a value into memory.
_CHECKED = aten._assert_tensor_metadata.default
_SIZES = aten.sym_size.int, aten.sym_numel.default


def is_view(node: fx.Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False))  # type: ignore[union-attr]


def known_size(node: fx.Node, sizes: Sizes) -> tuple[int | str, ...] | None:
    """Its factors, if it is a tensor's size that needs no tensor."""
    try:
        return sizes.dim(example(node)) if node.target in _SIZES else None
    except Unsupported:
        return None


def expected_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The order in memory of a traced tensor's axes, or None if it has gaps."""
    sizes, strides = (
        [n if isinstance(n, int) else 2 if n.node.hint is None else n.node.hint for n in each]
        for each in (tensor.shape, tensor.stride())
    )
    order = sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1))
    span = 1
    for axis in reversed(order):
        if sizes[axis] != 1 and strides[axis] != span and 0 not in sizes:
            return None
        span *= sizes[axis]
    return tuple(order)


def refusals(graph: fx.Graph, sizes: Sizes, device: torch.device) -> dict[fx.Node, str]:
    """The nodes that are not ours, each with the reason."""
    fixed: dict[str, int] = {}
    while True:
        try:
            with tracing():
                return _tried(graph, Translation(sizes, device, fixed))
        except UnknownSizeError as error:
            fixed = fixed | sizes.hints(error.names)


def _tried(graph: fx.Graph, translation: Translation) -> dict[fx.Node, str]:
    refused: dict[fx.Node, str] = {}
    for node in graph.nodes:
        is_part = node.target is operator.getitem and node.args[0] not in refused
        if not (is_part or (row := row_of(node))):
            refused[node] = "not in the table"
            continue
        try:
            for operand in operands(node):
                if operand in refused and operand not in translation.values:
                    _give(translation, operand)
            if not is_view(node):
                _check_dense(example(node))
            translation.add(node)
        except UnknownSizeError as error:
            is_new = translation.sizes.hints(error.names).keys() - translation.fixed.keys()
            if row and row.specializes and is_new:
                raise
            refused[node] = "it needs the value of a size that varies"
        except InputError as error:
            refused[node] = str(error)
        if node in refused:
            translation.values.pop(node, None)
    return refused


def _give(translation: Translation, node: fx.Node) -> None:
    kind, value = translation.type_of(node), example(node)
    dims = translation.dims(value) if torch.is_tensor(value) else []
    translation.values[node] = Arranged.of(Tensor(Node("input", (), kind)), dims)


def _check_dense(results: object) -> None:
    for each in results if isinstance(results, list | tuple) else [results]:
        if isinstance(each, torch.Tensor) and each.layout is torch.strided:
            offset = each.storage_offset()
            if expected_order(each) is None or not isinstance(offset, int) or offset:
                raise Unsupported("a result with gaps")


@dataclass(eq=False)
class Part:
    """Nodes that become one program."""

    nodes: list[fx.Node] = field(default_factory=list)
    inputs: list[fx.Node] = field(default_factory=list)
    # Each with the order that PyTorch expects of its axes, or None if it may keep its own.
    outputs: dict[fx.Node, tuple[int, ...] | None] = field(default_factory=dict)


def schedule(
    graph: fx.Graph, refused: dict[fx.Node, str], sizes: Sizes, visible: int | None
) -> list[fx.Node | Part]:
    """What to run, in order. Outputs after the first `visible` are only saved for the gradients."""
    *nodes, output = (node for node in graph.nodes if node.target is not _CHECKED)
    place = {node: number for number, node in enumerate(nodes)}
    levels = _levels(nodes, refused, sizes)
    parts: dict[int, Part] = defaultdict(Part)
    theirs: set[fx.Node] = set()

    def provide(node: fx.Node, any_order: bool) -> None:
        """Make a node's value exist as a tensor of PyTorch's."""
        if node in refused:
            return
        if is_view(node):
            theirs.add(node)
            for each in node.all_input_nodes:
                provide(each, any_order and node.target is aten.alias.default)
        elif not any_order or node not in parts[levels[node]].outputs:
            parts[levels[node]].outputs[node] = None if any_order else expected_order(example(node))

    for node in nodes:
        if node in refused:
            theirs.add(node)
            for each in [] if known_size(node, sizes) is not None else node.all_input_nodes:
                provide(each, False)
    for number, result in enumerate(output.args[0]):
        if isinstance(result, fx.Node):
            provide(result, visible is not None and number >= visible)

    for level in range(max(levels.values(), default=0), -1, -1):
        part, seen = parts[level], set[fx.Node]()
        pending = list(part.outputs)
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            if node not in refused and (is_view(node) or levels[node] == level):
                part.nodes.append(node)
                pending += operands(node)
            else:
                part.inputs.append(node)
                provide(node, True)
        part.nodes.sort(key=place.__getitem__)
        part.inputs.sort(key=place.__getitem__)

    steps: dict[int, list[fx.Node | Part]] = defaultdict(list)
    for node in sorted(theirs, key=place.__getitem__):
        # A view of ours comes after the segment that stores its base.
        steps[levels[node] + (node not in refused and _is_of_ours(node, refused))].append(node)
    for level, part in parts.items():
        steps[level] += [part] * bool(part.outputs)
    return [step for level in sorted(steps) for step in steps[level]]


def _is_of_ours(node: fx.Node, refused: dict[fx.Node, str]) -> bool:
    while node not in refused and is_view(node):
        node = node.args[0]  # type: ignore[assignment]
    return node not in refused


def _levels(nodes: list[fx.Node], refused: dict[fx.Node, str], sizes: Sizes) -> dict[fx.Node, int]:
    """At each level, PyTorch's nodes run, and then our segment. Each runs as early as it can."""
    levels: dict[fx.Node, int] = {}
    last_effect = 0
    for node in nodes:
        inputs = [] if known_size(node, sizes) is not None else node.all_input_nodes
        waits = node in refused
        ready = (levels[each] + (waits and _is_of_ours(each, refused)) for each in inputs)
        levels[node] = max(ready, default=0)
        if (
            node.op == "call_function" and node.is_impure()
        ):  # such as random draws, which keep their order
            levels[node] = last_effect = max(levels[node], last_effect)
    return levels
