"""The work that `threads.py` times, in a process for each engine and number of threads."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.backends.cpu.isa import choose_isa

from ..random_models import CONFIGS
from ..tools.checks import model_step
from ..training.work import normal
from ..worker import Requests, seconds, serve

PEER = "torch"
CONFIG = CONFIGS["llama-wordy"] | {  # SmolLM2-135M
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "vocab_size": 49152,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}
type Call = Callable[[], object]


class Work(NamedTuple):
    title: str
    ours: Callable[[], Call]
    theirs: Callable[[Any], Call] | None = None  # takes the module


def product(side: int, precision: str | None = None) -> Work:
    """PyTorch is given operands that are rounded already. Without AMX it would take minutes."""

    def ours() -> Call:
        a, b = normal(side, side), normal(side, side, seed=1)
        return partial(tw.matmul, a, tw.pack(b, precision) if precision else b)

    def theirs(torch: Any) -> Call:
        a, b = (torch.randn(side, side).to(getattr(torch, precision or "float32")) for _ in "ab")
        return partial(torch._int_mm if precision == "int8" else torch.mm, a, b)

    title = f"product, {side:,} cubed, {precision or 'float32'}"
    return Work(title, ours, None if precision and choose_isa().name != "amx" else theirs)


def softmax(*shape: int) -> Work:
    return Work(
        f"softmax, {shape[0]:,} x {shape[1]:,}",
        lambda: partial(tw.jit(tw.softmax), normal(*shape)),
        lambda torch: partial(torch.softmax, torch.randn(shape), -1),
    )


def step(precision: str | None, tokens: int) -> Work:
    def ours() -> Call:
        return model_step(precision, tokens, sys.argv[2])

    what = "a token" if tokens == 1 else f"a prompt of {tokens}"
    return Work(f"135M, {precision or 'lossless'}, {what}", ours)


WORKS = {
    "tiny": softmax(4, 64),
    "small": softmax(128, 1024),
    "large": softmax(8192, 1024),
    "product-64": product(64),
    "product-256": product(256),
    **{f"product-{each or 2048}": product(2048, each) for each in (None, "bfloat16", "int8")},
    **{f"prompt-{each or 'lossless'}": step(each, 256) for each in (None, "int8")},
    **{f"decode-{each or 'lossless'}": step(each, 1) for each in (None, "int8")},
}


def load() -> Requests:
    calls: list[Call] = []

    def prepare(name: str) -> bool:
        if sys.argv[1] != PEER:
            calls[:] = [WORKS[name].ours()]
        elif theirs := WORKS[name].theirs:
            calls[:] = [theirs(import_module(PEER))]
        else:
            return False
        calls[0]()
        return True

    return {"prepare": prepare, "seconds": lambda **count: seconds(calls[0], count["calls"])}


if __name__ == "__main__":
    serve(load)
