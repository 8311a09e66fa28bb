"""A plan as text, for people."""

from dataclasses import dataclass

from tilewright.compiler.arena import Placement
from tilewright.compiler.plan import Plan
from tilewright.ir.graph import Node
from tilewright.ir.ops import Kind


@dataclass(frozen=True)
class Report:
    kernel_count: int
    peak_bytes: int  # temporaries and workspaces; inputs and results are the caller's
    text: str

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Report(kernel_count={self.kernel_count}, peak_bytes={self.peak_bytes})"


def describe(plan: Plan, placement: Placement) -> Report:
    names: dict[Node, str] = {node: node.attributes["name"] for node in plan.graph.inputs}
    lines = [f"input {name}: {node.type}" for node, name in names.items()]
    for index, kernel in enumerate(plan.kernels):
        names[kernel.root] = f"t{index}"
        reads = ", ".join(names.get(node, str(node.type)) for node in kernel.reads)
        buffer = plan.buffer(kernel.root)
        if buffer is not kernel.root:
            where = f"in place of {names[buffer]}"
        elif buffer in placement.offsets:
            where = f"at arena+{placement.offsets[buffer]}"
        else:
            where = "returned"
        work = " ".join(n.op for n in kernel.nodes if n.kind not in (Kind.LITERAL, Kind.VIEW))
        lines += [
            f"t{index} = {kernel.template}({reads}): {kernel.root.type} {where}",
            f"    {work}",
        ]
    count = len(plan.kernels)
    lines.append(f"{count} kernel{'s' * (count != 1)}, {placement.byte_count} bytes of arena")
    return Report(count, placement.byte_count, "\n".join(lines))
