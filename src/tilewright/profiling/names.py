"""What reports and pictures call a kernel."""

import linecache
from collections.abc import Mapping

from tilewright.compiler.fusion import COSTLY, Kernel
from tilewright.ir.graph import Node
from tilewright.ir.ops import REDUCTIONS, Kind
from tilewright.ir.origins import Origin


def chief(kernel: Kernel) -> Node:
    """The operation that most likely takes its time."""

    def weight(node: Node) -> tuple[bool, ...]:
        is_slow = node.op in (*COSTLY, "sqrt")
        return node.kind is Kind.TEMPLATE, is_slow, node.kind is Kind.LINE, node.op != "copy"

    work = [node for node in kernel.nodes if node.kind not in (Kind.VIEW, Kind.LITERAL)]
    return max(reversed(work), key=weight)


def kernel_name(kernel: Kernel, sizes: Mapping[str, int]) -> str:
    """A product's sizes are M x N x K. Those that `sizes` lacks stay names."""

    def shape(node: Node) -> list[int | str]:
        return [
            sizes.get(size, size) if isinstance(size, str) else size for size in node.type.shape
        ]

    node = chief(kernel)
    if kernel.products:
        right = node.operands[1]
        depth = shape(right)[node.attributes.get("batch", len(node.operands) - 2) : -1]
        kind = right.type.layout.format if right.type.layout else right.type.dtype
        template = "2 " * (len(kernel.products) > 1) + kernel.template
        if "kind" in node.attributes:  # the library's
            template, kind = "matmul", node.attributes["kind"]
        if "sparse" in node.attributes:
            template, depth = "sparse matmul", [node.attributes["sparse"][0]]
        return f"{template} {'x'.join(map(str, shape(node) + depth))} {kind}"
    shaped = node.operands[node.op == "write_cache"] if node.op in _SHAPED_BY_INPUT else node
    if shaped.type.shape[-1:] == (1,):  # as a norm's square root is
        shaped = kernel.root
    name = kernel.template if node.kind is Kind.TEMPLATE else f"map {node.op}"
    return f"{name} {'x'.join(map(str, shape(shaped)))}".rstrip()


_SHAPED_BY_INPUT = "write_cache", *REDUCTIONS


def origin_of(kernel: Kernel) -> Origin | None:
    return chief(kernel).origin or next((n.origin for n in kernel.nodes if n.origin), None)


def source_line(origin: Origin | None) -> str:
    return linecache.getline(origin.file, origin.line).strip() if origin else ""
