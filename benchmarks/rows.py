"""What is measured: the rows of the tables, their workloads and their targets."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["int8", "lossless"]
Kind = Literal["prompt", "decode", "startup", "first-load", "memory"]

ENGINES = {
    "tilewright": "Tilewright",
    "openvino": "OpenVINO",
    "llama.cpp": "llama.cpp",
    "ctranslate2": "CTranslate2",
    "transformers": "transformers",
}
ALONE = ("tilewright",)
EVERYONE = tuple(ENGINES)
NATIVE = ("tilewright", "openvino", "llama.cpp", "ctranslate2")

STARTUP_PROMPT = "The capital of France is"


@dataclass(frozen=True)
class Workload:
    """Equally long prompts, then decode steps. One run times both phases."""

    prompt: int
    steps: int = 32
    sequences: int = 1


SHORT, LONG, BATCH = Workload(256, steps=48), Workload(2048), Workload(128, sequences=16)


@dataclass(frozen=True)
class Row:
    kind: Kind
    precision: Precision
    engines: tuple[str, ...]
    title: str
    work: Workload = SHORT
    target: str = ""


ROWS = {
    "prompt-256": Row("prompt", "int8", NATIVE, "prompt of 256", SHORT, "1.6x"),
    "prompt-2048": Row("prompt", "int8", NATIVE, "prompt of 2,048", LONG, "1.4x"),
    "decode-256": Row("decode", "int8", NATIVE, "decode after 256", SHORT, "1.7x or 85%"),
    "decode-2048": Row("decode", "int8", NATIVE, "decode after 2,048", LONG, "1.7x or 85%"),
    "decode-batch": Row("decode", "int8", NATIVE, "decode of 16 sequences", BATCH, "2.5x"),
    "lossless-prompt": Row("prompt", "lossless", EVERYONE, "prompt of 256", SHORT, "1.5x"),
    "lossless-decode": Row("decode", "lossless", EVERYONE, "decode after 256", SHORT, "2x"),
    "startup": Row("startup", "int8", NATIVE, "start to first token"),
    "lossless-startup": Row("startup", "lossless", NATIVE, "start to first token"),
    "first-load": Row("first-load", "int8", ALONE, "first load, empty cache"),
    "memory-256": Row("memory", "int8", NATIVE, "prompt of 256", SHORT),
    "memory-2048": Row("memory", "int8", ALONE, "prompt of 2,048", LONG),
    "lossless-memory": Row("memory", "lossless", ALONE, "prompt of 256", SHORT),
}
