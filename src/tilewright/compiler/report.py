"""A plan as text, for people."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.compiler.arena import Placement
from tilewright.compiler.plan import Plan
from tilewright.ir.graph import Node
from tilewright.ir.ops import Kind


@dataclass(frozen=True)
class Report:
    kernel_count: int
    peak_bytes: int  # temporaries and workspaces; inputs and results are the caller's
    moved_bytes: int  # that kernels read and write, counting each of their buffers once
    text: str

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Report(kernel_count={self.kernel_count}, peak_bytes={self.peak_bytes})"


def describe(plan: Plan, placement: Placement, sizes: Mapping[str, int]) -> Report:
    names: dict[Node, str] = {node: node.attributes["name"] for node in plan.graph.inputs}
    lines = [f"input {name}: {node.type}" for node, name in names.items()]

    def located(node: Node) -> str:
        if (buffer := plan.buffer(node)) is not node:
            return f"{node.type} in place of {names[buffer]}"
        offset = placement.offsets.get(buffer)
        return f"{node.type} {'returned' if offset is None else f'at arena+{offset}'}"

    moved = 0
    for index, kernel in enumerate(plan.kernels):
        names |= {node: f"t{index}" + "'" * n for n, node in enumerate(kernel.writes)}
        reads = ", ".join(names.get(node, str(node.type)) for node in kernel.reads)
        written, places = (", ".join(map(f, kernel.writes)) for f in (names.__getitem__, located))
        work = " ".join(n.op for n in kernel.nodes if n.kind not in (Kind.LITERAL, Kind.VIEW))
        lines += [f"{written} = {kernel.template}({reads}): {places}", f"    {work}"]
        moved += sum(node.type.byte_count(sizes) for node in (*kernel.reads, *kernel.writes))
    count = len(plan.kernels)
    lines.append(f"{count} kernel{'s' * (count != 1)}, {placement.byte_count} bytes of arena")
    return Report(count, placement.byte_count, moved, "\n".join(lines))
