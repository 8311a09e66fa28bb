"""Reverse-mode differentiation, from nodes of the IR to more of them."""

from collections.abc import Callable, Iterable, Sequence

from tilewright.ir import origins
from tilewright.ir.graph import Node, apply, next_serial
from tilewright.ir.types import HALF_TYPES
from tilewright.lang import reductions
from tilewright.lang.rules import Gradients, Rule
from tilewright.lang.tensor import Tensor
from tilewright.lang.views import broadcast_node, reshaped


def is_real(node: Node) -> bool:
    return node.type.dtype in ("float32", "float64", *HALF_TYPES)


def _rule(node: Node) -> Rule | None:
    return node.attributes.get("rule")


def _parents(node: Node) -> Sequence[Node]:
    return rule.inputs if (rule := _rule(node)) else node.operands


def region(results: Iterable[Node], after: int) -> tuple[list[Node], list[Node]]:
    """The nodes that gradients would pass through, newer than a serial; and the older ones next."""
    found, pending = set(), list(results)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            if node.serial > after:
                pending += [*_parents(node), *(rule.results if (rule := _rule(node)) else ())]
    ordered = sorted(found, key=lambda node: node.serial)
    return [n for n in ordered if n.serial > after], [n for n in ordered if n.serial <= after]


def backward(
    seeds: Sequence[tuple[Node, Tensor]], sources: Sequence[Node], after: int
) -> Gradients:
    """From some results' gradients, those of the `sources`, in float32. None is zero."""
    from tilewright.lang.derivatives import derivative  # some of which differentiate in turn

    nodes, _ = region((node for node, _ in seeds), after)
    active = set(sources)
    for node in nodes:
        if is_real(node) and not active.isdisjoint(_parents(node)):
            active.add(node)
    totals: dict[Node, Tensor] = {}

    def add(node: Node, gradient: Tensor | None) -> None:
        if gradient is not None and node in active:
            gradient = _summed_to(gradient, node)
            totals[node] = totals[node] + gradient if node in totals else gradient

    for seed in seeds:
        add(*seed)
    for node in reversed(nodes):
        rule, wanted = _rule(node), [parent in active for parent in _parents(node)]
        gradients = [totals.get(each) for each in (rule.results if rule else [node])]
        if not any(wanted) or all(g is None for g in gradients):
            continue
        with origins.imposed(node.origin and node.origin._replace(is_gradient=True)):
            if rule is None:
                shares = derivative(node, totals[node], wanted)
            else:
                shares = rule.backward(gradients, wanted) if node is rule.results[0] else []
            for parent, share in zip(_parents(node), shares, strict=False):
                add(parent, share)
    return [totals.get(source) for source in sources]


def _summed_to(gradient: Tensor, node: Node) -> Tensor:
    """Undo broadcasting."""
    shape, own = node.type.shape, gradient.node.type.shape
    if own == shape:
        return gradient
    aligned = (1,) * (len(own) - len(shape)) + shape
    axes = [axis for axis in range(-len(own), 0) if aligned[axis] == 1]
    total = reductions.sum(gradient, axes, keepdims=True).node
    return Tensor(reshaped(broadcast_node(total, aligned), shape))


def fresh(node: Node) -> Node:
    """The same value as a new node, which nothing else reads."""
    return apply("alias", node)


def pull_back(
    function: Callable[..., Tensor], inputs: Sequence[Node], g: Tensor, wanted: Sequence[bool]
) -> Gradients:
    start, sources = next_serial(), list(map(fresh, inputs))
    result = function(*map(Tensor, sources))
    chosen = [source for source, is_wanted in zip(sources, wanted, strict=True) if is_wanted]
    gradients = iter(backward([(result.node, g)], chosen, start))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]
