"""The fastest that a workload could run, from its arithmetic, its bytes and the machine's peaks."""

import json
from dataclasses import dataclass
from typing import Self

from .home import MODELS
from .rows import Row

WEIGHT_BYTES = {"int8": 1, "lossless": 2}  # the checkpoints are bfloat16, and stay so
KV_BYTES = {"int8": 2, "lossless": 4}
PAGE_TOKENS = 64
OVERHEAD_BYTES = 170 * 2**20  # allowed for the interpreter, libraries, code and activations


@dataclass(frozen=True)
class Peaks:
    """A second's worth, on all threads."""

    float32_flops: float
    int16_ops: float
    int8_ops: float
    memory_bandwidth: float


@dataclass(frozen=True)
class Shape:
    """A model's sizes in values, summed over its layers."""

    layer_weights: int
    output_weights: int
    query_width: int
    kv_width: int

    @classmethod
    def of(cls, model: str) -> Self:
        config = json.loads((MODELS / model / "hf/config.json").read_text())
        layers, width = config["num_hidden_layers"], config["hidden_size"]
        heads = config["num_attention_heads"]
        head_width = config.get("head_dim", width // heads)
        query, kv = heads * head_width, 2 * config["num_key_value_heads"] * head_width
        layer = width * (2 * query + kv + 3 * config["intermediate_size"])
        return cls(layers * layer, config["vocab_size"] * width, layers * query, layers * kv)


@dataclass(frozen=True)
class Cost:
    """What one token of a row takes, on average."""

    gemm_ops: float
    attention_flops: float
    bytes: float

    @property
    def ops(self) -> float:
        return self.gemm_ops + self.attention_flops


def cost(shape: Shape, row: Row) -> Cost:
    work = row.work
    if row.kind == "prompt":
        tokens, context = work.prompt, (work.prompt + 1) / 2  # causal: half the keys on average
        cached = float(work.prompt)
    else:
        tokens, context = 1, work.prompt + (work.steps + 1) / 2
        cached = context
    # A step reads the weights once for all its sequences, and needs one row of logits for each.
    weights = WEIGHT_BYTES[row.precision] * (shape.layer_weights + shape.output_weights)
    kv = KV_BYTES[row.precision] * shape.kv_width * cached
    return Cost(
        gemm_ops=2 * (shape.layer_weights + shape.output_weights / tokens),
        attention_flops=4 * shape.query_width * context,
        bytes=(weights / work.sequences + kv) / tokens,
    )


def limit(shape: Shape, row: Row, peaks: Peaks) -> float:
    """Tokens a second if arithmetic ran at its peak and overlapped perfectly with memory."""
    token = cost(shape, row)
    gemm_peak = attention_peak = peaks.float32_flops
    if row.precision == "int8":
        gemm_peak, attention_peak = peaks.int8_ops, peaks.int16_ops
    arithmetic = token.gemm_ops / gemm_peak + token.attention_flops / attention_peak
    return 1 / max(arithmetic, token.bytes / peaks.memory_bandwidth)


def memory_budget(row: Row, weights: int, page: int) -> int:
    pages = -(-(row.work.prompt + row.work.steps) // PAGE_TOKENS)
    return weights + row.work.sequences * pages * page + OVERHEAD_BYTES
