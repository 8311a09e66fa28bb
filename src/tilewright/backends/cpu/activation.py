"""An element-wise function of the language, in a form that a library kernel can apply."""

from dataclasses import dataclass
from typing import Any

from tilewright.backends.cpu.elementwise import ELEMENTWISE
from tilewright.backends.cpu.values import Value
from tilewright.errors import InputError
from tilewright.ir.graph import Node, ancestry

# Our own forms of these are only as accurate as float32.
_FROM_LIBM = {"round": "rint", **{name: name for name in ("exp", "tanh", "erf", "sin", "cos")}}


@dataclass(frozen=True)
class Activation:
    """Each step is an operation and its operands' step numbers, or "scalar" and a number."""

    steps: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(result: Node) -> "Activation":
        """The function that leads from a graph's one input to `result`."""
        numbers = {node: number for number, node in enumerate(ancestry([result]))}
        for node in numbers:
            if node.op == "astype" or node.op not in ("input", "scalar", *ELEMENTWISE):
                raise InputError(f"an activation is element-wise arithmetic, not {node.op}")
        return Activation(
            tuple(
                (node.op, node.attributes.get("value", tuple(map(numbers.get, node.operands))))
                for node in numbers
            )
        )

    def __call__(self, x: Value) -> Value:
        """Apply it in the type of `x`."""
        values: list[Value] = []
        for op, detail in self.steps:
            if op == "input":
                values.append(x)
            elif op == "scalar":
                values.append(x.k.value(detail if x.is_float else int(detail), x.dtype))
            elif x.dtype == "float64" and op in _FROM_LIBM:
                values.append(_each_lane(_FROM_LIBM[op], values[detail[0]]))
            elif x.dtype == "float64" and op == "normal_cdf":
                values.append(_each_lane("erfc", values[detail[0]] * -(0.5**0.5)) * 0.5)
            else:
                values.append(ELEMENTWISE[op](*(values[number] for number in detail)))
        return values[-1].splat(x.lanes)


def _each_lane(function: str, x: Value) -> Value:
    lanes = x.k.stack(x.dtype, x.lanes)
    lanes.store(x)
    with x.k.loop(0, x.lanes) as lane:
        lanes[lane] = x.k.call(function, lanes[lane], returns=(x.dtype, 1))
    return lanes.load(x.lanes)
