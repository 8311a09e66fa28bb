"""One model on one engine, or one framework's bridge, in a process of its own."""

import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np

import tilewright as tw

from ..worker import Requests, seconds, serve
from .work import MODELS, ROWS


def model_requests(name: str, engine: str) -> Requests:
    import torch
    import transformers

    row = ROWS[name]
    _, kind, checkpoint = MODELS[row.model]
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_pretrained(checkpoint, dtype=torch.float32)
    if row.model == "resnet":
        given = {"pixel_values": torch.randn(row.batch, 3, row.length, row.length)}
    else:
        ids = torch.randint(1000, 20000, (row.batch, row.length))
        given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if row.trains:
        given["labels"] = torch.arange(row.batch) % 2
    model.train(row.trains)
    torch.set_grad_enabled(row.trains)
    prepare = {"eager": lambda model: model, "frozen": tw.interop.freeze}
    fast = prepare.get(engine, partial(torch.compile, backend=engine))(model)

    def step(function: Any = fast) -> Any:
        output = function(**given)
        if row.trains:
            model.zero_grad()
            output.loss.backward()
        return output.logits.detach()

    def check() -> dict[str, float]:
        torch.manual_seed(0)
        expected = step(model)
        step()  # PyTorch's threads spin for a while after their work
        torch.manual_seed(0)
        with tw.interop.report() as report:
            actual = step()
        error = float((actual - expected).abs().max() / expected.abs().max())
        fallbacks = sum(map(len, report.fallbacks.values()))
        return {"error": error, "share": report.share, "fallbacks": fallbacks}

    return {"seconds": partial(seconds, step), "check": check}


def calls(framework: str, function: Any, x: np.ndarray) -> dict[str, Callable[[], object]]:
    if framework == "torch":
        import torch

        own, plain, tracked = tw.interop.to_torch(function), torch.tensor(x), torch.tensor(x)
        tracked.requires_grad_()
        return {
            "eager": lambda: own(plain, plain),
            "recording gradients": lambda: own(tracked, plain),
        }
    if framework == "jax":
        import jax

        own, array = tw.interop.to_jax(function), jax.numpy.asarray(x)
        modes = {"eager": own, "`jax.jit`": jax.jit(own)}
        return {name: lambda f=f: f(array, array).block_until_ready() for name, f in modes.items()}
    import tensorflow as tf

    own, tensor = tw.interop.to_tensorflow(function), tf.constant(x)
    modes = {"eager": own, "`tf.function`": tf.function(own)}
    return {name: partial(f, tensor, tensor) for name, f in modes.items()}


def overheads(framework: str) -> dict[str, float]:
    """The seconds that each mode adds to the same call on NumPy's arrays."""
    function, x = tw.jit(lambda x, y: tw.tanh(x + y)), np.ones((4, 8), np.float32)
    direct = partial(function, x, x)
    return {
        mode: median(seconds(call, 300) - seconds(direct, 300) for _ in range(15))
        for mode, call in calls(framework, function, x).items()
    }


def load() -> Requests:
    return model_requests(*sys.argv[1:]) if sys.argv[1:] else {"overheads": overheads}


if __name__ == "__main__":
    serve(load)
