"""An element-wise function of the language, in a form that a library kernel can apply."""

from dataclasses import dataclass
from typing import Any

from tilewright.errors import InputError
from tilewright.ir.graph import Node, ancestry
from tilewright.ir.ops import Kind


@dataclass(frozen=True)
class Activation:
    """Each step is an operation and its operands' step numbers, or "scalar" and a number."""

    steps: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(result: Node) -> Activation:
        """The function that leads from a graph's one input to `result`."""
        numbers = {node: number for number, node in enumerate(ancestry([result]))}
        for node in numbers:
            if node.op == "astype" or not (
                node.kind is Kind.ELEMENTWISE or node.op in ("input", "scalar")
            ):
                raise InputError(f"an activation is element-wise arithmetic, not {node.op}")
        return Activation(
            tuple(
                (node.op, node.attributes.get("value", tuple(map(numbers.get, node.operands))))
                for node in numbers
            )
        )
