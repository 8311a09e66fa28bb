"""What is measured, in the order in which it runs, and the targets."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..gemm.shapes import Shape
from ..random_models import CONFIGS, Config

# Our contenders are named by their precision, but for the masked form of the grouped product.
BFLOAT16, FLOAT16, FLOAT8, INT8, INT4 = "bfloat16", "float16", "float8", "int8", "int4"
MASKED = "masked"
CUBLAS, LOOP, GROUPED = "cuBLAS bfloat16", "a loop of cuBLAS calls", "PyTorch's grouped_mm"
EAGER, COMPILED, COPY = "PyTorch eager", "compiled transformers", "device copy"
# These two do not run: their times follow from a rate.
BANDWIDTH, DEEPGEMM = "the measured bandwidth", "DeepGEMM on an H800, as published"


class Goal(NamedTuple):
    ours: str
    rival: str
    ratio: float  # the rival's time over ours


@dataclass(frozen=True)
class Case:
    row: str
    title: str
    unit: str
    kind: str  # the function that sets it up: see worker.py
    settings: dict[str, Any]
    goals: tuple[Goal, ...]
    reserve: float = 10  # seconds that must be left to start on a contender; a guess
    published: float | None = None  # DeepGEMM's FLOP/s

    @property
    def contenders(self) -> list[str]:
        names = dict.fromkeys(name for goal in self.goals for name in (goal.ours, goal.rival))
        return [name for name in names if name not in (BANDWIDTH, DEEPGEMM)]


def ceilings(copied: int, size: int) -> Case:
    settings = {"copied": copied, "shape": Shape(size, size, size)}
    return Case("ceilings", "ceilings", "", "ceilings", settings, (Goal(COPY, CUBLAS, 0),))


def large(shape: str) -> Case:
    settings, goal = {"shape": Shape.parse(shape)}, Goal(BFLOAT16, CUBLAS, 0.95)
    return Case("gemm", f"GEMM {shape}", "TFLOP/s", "plain", settings, (goal,))


def fused(shape: str) -> Case:
    settings, goal = {"shape": Shape.parse(shape)}, Goal(BFLOAT16, EAGER, 1.1)
    return Case("gemm", f"GEMM + bias + GELU {shape}", "TFLOP/s", "fused", settings, (goal,))


def few_rows(shape: str) -> Case:
    goals = Goal(BFLOAT16, CUBLAS, 1.1), Goal(INT8, CUBLAS, 1.8), Goal(FLOAT8, CUBLAS, 1.8)
    settings = {"shape": Shape.parse(shape)}
    return Case("few-rows", f"few rows {shape}", "µs", "plain", settings, goals)


def block_scaled(shape: str, tflops: float) -> Case:
    goals = Goal(FLOAT8, CUBLAS, 1.4), Goal(FLOAT8, DEEPGEMM, 1)
    settings, title = {"shape": Shape.parse(shape)}, f"block-scaled {shape}"
    return Case("fp8", title, "TFLOP/s", "plain", settings, goals, published=tflops * 1e12)


def grouped(shape: str, experts: int = 64, is_decoding: bool = True) -> Case:
    goals = [Goal(BFLOAT16, GROUPED, 1)]
    goals += [Goal(BFLOAT16, LOOP, 2), Goal(MASKED, LOOP, 2)] if is_decoding else []
    settings = {"shape": Shape.parse(shape), "experts": experts}
    return Case("grouped", f"{experts} experts {shape}", "µs", "grouped", settings, tuple(goals))


def decode(
    size: str, config: Config, reserve: float, *more: Goal, prompt: int = 256, steps: int = 128
) -> Case:
    goals = *more, Goal(BFLOAT16, COMPILED, 1.3), Goal(FLOAT8, COMPILED, 2)
    settings = {"config": config, "prompt": prompt, "steps": steps}
    title = f"decode, Llama {size}"
    return Case(f"decode-{size.lower()}", title, "tokens/s", "decode", settings, goals, reserve)


def bert(config: Config, texts: int, longest: int = 128, batches: int = 8) -> Case:
    settings = {"config": config, "texts": texts, "longest": longest, "batches": batches}
    title = f"BERT-base, {texts} texts"
    return Case("bert", title, "µs", "encode", settings, (Goal(FLOAT16, EAGER, 4),), 30)


LLAMA = CONFIGS["llama-3b"] | {"num_attention_heads": 32}
LLAMA_1B = LLAMA | {"num_hidden_layers": 16, "hidden_size": 2048, "head_dim": 64}  # Llama-3.2-1B
LLAMA_8B = LLAMA | {  # Llama-3.1-8B
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "tie_word_embeddings": False,
    "rope_scaling": LLAMA["rope_scaling"] | {"factor": 8.0},
}
BERT = {"model_type": "bert", "dtype": "float16"}  # transformers' defaults are BERT-base's
AT_BANDWIDTH, IN_FOUR_BITS = Goal(BFLOAT16, BANDWIDTH, 0.8), Goal(INT4, BFLOAT16, 2.5)

# The most targets for the time come first, since the budget cuts from the end.
FULL = (
    ceilings(copied=2**31, size=8192),
    *map(large, ("4096x4096x4096", "8192x8192x8192")),
    *map(fused, ("4096x4096x4096", "8192x4096x1024")),
    *map(few_rows, ("1x4096x4096", "1x14336x4096", "4x4096x14336", "16x14336x4096")),
    block_scaled("4096x7168x16384", 1358),
    block_scaled("64x7168x16384", 336),
    block_scaled("64x2112x7168", 206),
    grouped("128x2048x2048"),
    grouped("512x2048x2048"),
    grouped("16384x2048x2048", is_decoding=False),
    bert(BERT, texts=4),
    bert(BERT, texts=16),
    decode("1B", LLAMA_1B, 45),
    decode("8B", LLAMA_8B, 75, AT_BANDWIDTH, IN_FOUR_BITS),
)
ROWS = list(dict.fromkeys(case.row for case in FULL[1:]))

TOY = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "vocab_size": 64,
    "initializer_range": 0.125,  # so that a layer changes its input as much as a wide one does
}
TOY_LLAMA = LLAMA_8B | TOY | {"num_key_value_heads": 1, "head_dim": 32}
TOY_LLAMA |= {"bos_token_id": 1, "eos_token_id": 2}
TINY = (
    ceilings(copied=2**16, size=32),
    large("80x32x32"),
    fused("80x32x32"),
    few_rows("1x32x128"),
    block_scaled("80x32x128", 1),
    grouped("6x32x32", experts=4),
    bert(BERT | TOY, texts=2, longest=8, batches=1),
    decode("8B", TOY_LLAMA, 10, AT_BANDWIDTH, IN_FOUR_BITS, prompt=3, steps=1),
)
