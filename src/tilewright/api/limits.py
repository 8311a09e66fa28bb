"""The least time that a model's work could take, from its compiled plan and the machine's peaks."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import cast

from tilewright.api.model import Model
from tilewright.api.runner import Runner
from tilewright.compiler.plan import Plan
from tilewright.formats import INT8
from tilewright.ir.graph import Node
from tilewright.ir.paged import PAGE
from tilewright.ir.types import ITEM_BYTES, known
from tilewright.tuning.peaks import Peaks


@dataclass(frozen=True)
class Cost:
    """The arithmetic of products and of attention, and the bytes of weights and KV cache read."""

    float32_flops: float = 0
    int16_ops: float = 0
    int8_ops: float = 0
    bytes: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def ops(self) -> float:
        return self.float32_flops + self.int16_ops + self.int8_ops

    def seconds(self, peaks: Peaks) -> float:
        """If arithmetic ran at its peak, and overlapped perfectly with reading memory."""
        arithmetic = (
            self.float32_flops / peaks.float32_flops
            + self.int16_ops / peaks.int16_ops
            + self.int8_ops / peaks.int8_ops
        )
        return max(arithmetic, self.bytes / peaks.memory_bandwidth)


def prompt_cost(model: Model, tokens: int, sequences: int = 1) -> Cost:
    """Of reading `sequences` texts of `tokens` each, up to the first result of each."""
    sizes = {"rows": sequences * tokens, "outputs": sequences}
    return _cost(_plan(model), sizes, sequences, range(tokens))


def step_cost(model: Model, prompt: int, written: int, sequences: int = 1) -> Cost:
    """Of one more token for each of `sequences`, which have `written` tokens after their prompts."""
    sizes = {"rows": sequences, "outputs": sequences}
    return _cost(_plan(model), sizes, sequences, range(prompt + written - 1, prompt + written))


def _plan(model: Model) -> Plan:
    return cast(Runner, model.engine.forward).compile()[0].plan


def _cost(plan: Plan, sizes: Mapping[str, int], sequences: int, positions: range) -> Cost:
    total = Cost()
    for node in plan.graph.nodes:
        if node.op == "matmul":
            total += _product(node, sizes)
        elif node.op == "attention":
            total += _attention(node, sequences, positions)
    return total


def _product(node: Node, sizes: Mapping[str, int]) -> Cost:
    rows, weights = (operand.type for operand in node.operands)
    count = math.prod(sizes[size] if isinstance(size, str) else size for size in rows.shape[:-1])
    ops, size = 2 * count * math.prod(known(*weights.shape)), weights.byte_count({})
    if weights.layout and weights.layout.format == INT8:
        return Cost(int8_ops=ops, bytes=size)
    return Cost(float32_flops=ops, bytes=size)


def _attention(node: Node, sequences: int, positions: range) -> Cost:
    cache, queries = (operand.type for operand in node.operands[:2])
    ops = 4 * math.prod(known(*queries.shape[1:])) * sequences * sum(p + 1 for p in positions)
    token_bytes = math.prod(known(*cache.shape[2:])) * ITEM_BYTES[cache.dtype] / PAGE
    size = sequences * positions.stop * token_bytes
    if cache.dtype == "int16":
        return Cost(int16_ops=ops, bytes=size)
    return Cost(float32_flops=ops, bytes=size)
