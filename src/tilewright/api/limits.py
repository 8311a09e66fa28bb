"""The least time that a model's work could take, from its compiled plan and the machine's peaks."""

import math
from dataclasses import astuple, dataclass
from statistics import fmean
from typing import Any, NamedTuple, cast

from tilewright.api.model import Model
from tilewright.api.runner import EncoderRunner, Runner
from tilewright.compiler.plan import Plan
from tilewright.ir.graph import Node
from tilewright.ir.paged import PAGE, SCALED_TYPES
from tilewright.ir.types import ITEM_BYTES, known, resolve
from tilewright.tuning.peaks import Peaks


@dataclass(frozen=True)
class Cost:
    """The arithmetic of products and of attention, and the bytes of weights and KV cache read."""

    float32_flops: float = 0
    int16_ops: float = 0
    int8_ops: float = 0
    bytes: float = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def ops(self) -> float:
        return self.float32_flops + self.int16_ops + self.int8_ops

    def arithmetic_seconds(self, peaks: Peaks) -> float:
        return (
            self.float32_flops / peaks.float32_flops
            + self.int16_ops / peaks.int16_ops
            + self.int8_ops / peaks.int8_ops
        )

    def seconds(self, peaks: Peaks) -> float:
        """If arithmetic ran at its peak, and overlapped perfectly with reading memory."""
        return max(self.arithmetic_seconds(peaks), self.bytes / peaks.memory_bandwidth)


def prompt_cost(model: Model, tokens: int, sequences: int = 1) -> Cost:
    """Of reading `sequences` texts of `tokens` each: to their first new token, or their result."""
    plans = plans_of(model)
    outputs = tokens if "embed" in model.abilities else 1
    reading = _Step(sequences, range(tokens), outputs, tokens).cost(plans[-1])
    return reading + step_cost(model, tokens, 0, sequences) if len(plans) > 1 else reading


def step_cost(model: Model, prompt: int, written: int, sequences: int = 1) -> Cost:
    """Of one more token for each of `sequences`, which have `written` after their prompts."""
    step, *encoder = plans_of(model)
    position = written if encoder else prompt + written - 1
    return _Step(sequences, range(position, position + 1), 1, prompt).cost(step)


def executables_of(model: Model) -> list[Any]:
    runner = model.engine.forward if "generate" in model.abilities else model.encoder
    return cast(Runner | EncoderRunner, runner).compile()


def plans_of(model: Model) -> list[Plan]:
    return [executable.plan for executable in executables_of(model)]


class _Step(NamedTuple):
    """One call of a program, on sequences that are all alike."""

    sequences: int
    positions: range  # of each sequence's rows
    outputs: int  # of each sequence
    source: int  # the length of a text that is attended to whole

    def cost(self, plan: Plan) -> Cost:
        rules = {"matmul": self._product, "attention": self._paged, "packed_attention": self._whole}
        return sum((rules[node.op](node) for node in plan.graph.nodes if node.op in rules), Cost())

    def _shape(self, node: Node) -> tuple[int, ...]:
        each = {"rows": len(self.positions), "outputs": self.outputs}
        return resolve(node.type.shape, {name: self.sequences * n for name, n in each.items()})

    def _product(self, node: Node) -> Cost:
        _, matrix, *choices = node.operands
        weights = matrix.type
        *stack, depth, _ = known(*weights.shape)
        ops, size = 2 * depth * math.prod(self._shape(node)), float(weights.byte_count({}))
        if choices:  # the share of the experts that some row wants, if all are equally likely
            rows, *picks = self._shape(choices[0])
            size *= 1 - (1 - math.prod(picks) / stack[0]) ** rows
        if weights.dtype == "int8":
            return Cost(int8_ops=ops, bytes=size)
        if weights.dtype == "int16":
            return Cost(int16_ops=ops, bytes=size)
        return Cost(float32_flops=ops, bytes=size)

    def _paged(self, node: Node) -> Cost:
        cache, table = node.operands[0].type, node.operands[-1].type
        if table.shape[0] == "sources":
            keys, read = float(self.source), self.source
        else:
            window = node.attributes["window"] or self.positions.stop
            keys = fmean(min(position + 1, window) for position in self.positions)
            read = min(self.positions.stop, len(self.positions) + window - 1)
        token_bytes = math.prod(known(*cache.shape[2:])) * ITEM_BYTES[cache.dtype] / PAGE
        ops, size = 4 * math.prod(self._shape(node)) * keys, self.sequences * read * token_bytes
        if cache.dtype in SCALED_TYPES:
            return Cost(int16_ops=ops, bytes=size)
        return Cost(float32_flops=ops, bytes=size)

    def _whole(self, node: Node) -> Cost:
        return Cost(float32_flops=4 * math.prod(self._shape(node)) * self.source)
