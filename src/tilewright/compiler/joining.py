"""Joins neighbouring kernels over the same elements into one that stores several values.

An optimiser's moments and parameter are then one pass, often in the gradient's own product.
"""

from tilewright.compiler.fusion import Kernel
from tilewright.compiler.reuse import overwrites_safely
from tilewright.ir.graph import Node
from tilewright.ir.ops import Kind

MAX_NODES = 100


def join(kernels: list[Kernel], kept: set[Node]) -> list[Kernel]:
    """`kept` are stored whether or not a later kernel reads them."""
    last_read = {node: index for index, kernel in enumerate(kernels) for node in kernel.reads}
    joined: list[Kernel] = []
    for index, kernel in enumerate(kernels):
        if joined and _go_together(earlier := joined[-1], kernel):
            extras = [n for n in earlier.writes if n in kept or last_read.get(n, 0) > index]
            both = Kernel(kernel.root, extras=extras)
            both.collect({*earlier.reads, *kernel.reads} - set(earlier.writes))
            if all(overwrites_safely(both, node.reuses) for node in both.writes if node.reuses):
                joined[-1] = both
                continue
        joined.append(kernel)
    return joined


def _go_together(earlier: Kernel, later: Kernel) -> bool:
    if later.template == "attention_gradient":
        return all(_are_siblings(node, later.root) for node in earlier.writes)
    # A model's packed products keep the epilogues that they are tuned with.
    is_product = earlier.template in ("gemm", "general_gemm") and not any(
        node.type.layout for node in earlier.reads
    )
    written = set(earlier.writes)
    return (
        earlier.root.type.shape == later.root.type.shape
        and (is_product or _is_elementwise(earlier))
        and _is_elementwise(later)
        and len(earlier.nodes) + len(later.nodes) <= MAX_NODES
        and not set(later.reads).isdisjoint([*written, *earlier.reads])
        and not any(node.kind is Kind.VIEW and node.operands[0] in written for node in later.nodes)
        and not any(node.reuses in written for node in later.writes)
    )


def _are_siblings(a: Node, b: Node) -> bool:
    """Gradients of one attention, by different operands."""
    if (a.op, a.operands) != (b.op, b.operands):
        return False
    return [name for name, value in a.attributes.items() if value != b.attributes[name]] == ["of"]


def _is_elementwise(kernel: Kernel) -> bool:
    return all(node.kind in (Kind.ELEMENTWISE, Kind.VIEW, Kind.LITERAL) for node in kernel.nodes)
