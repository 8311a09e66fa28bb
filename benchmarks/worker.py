"""One engine in a process of its own: a JSON request a line in, a JSON reply a line out."""

import json
import os
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from .engines import LOADERS, Engine
from .home import MODELS
from .rows import STARTUP_PROMPT

# Ordinary tokens of every benchmarked vocabulary. Random prompts leave no prefix to reuse.
TOKENS = range(1000, 40000)

Requests = dict[str, Callable[..., object]]


def rates(engine: Engine, prompt: int, steps: int, sequences: int) -> dict[str, float]:
    """Tokens a second, up to the first new token and from there to the last."""
    prompts = [random.choices(TOKENS, k=prompt) for _ in range(sequences)]
    first, *rest = engine.token_times(prompts, 1 + steps)
    if len(rest) != steps:
        raise RuntimeError(f"asked for {steps} decode steps, got {len(rest)}")
    return {"prompt": sequences * prompt / first, "decode": sequences * steps / (rest[-1] - first)}


def sizes(engine: Any) -> dict[str, int]:
    return {"weights": engine.model.weight_bytes, "page": engine.model.page_bytes}


def first_token(engine: Engine) -> str:
    return engine.first_token(STARTUP_PROMPT)


def load() -> Requests:
    random.seed(0)
    name, model, precision, threads = json.loads(sys.argv[1])
    engine = LOADERS[name](MODELS / model, precision, threads)
    return {
        "rates": partial(rates, engine),
        "sizes": partial(sizes, engine),
        "first_token": partial(first_token, engine),
    }


def serve(load: Callable[[], Requests]) -> None:
    # Replies get a descriptor of their own, since libraries print to standard output.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests = load()
    print("null", file=replies, flush=True)
    for line in sys.stdin:
        request, arguments = json.loads(line)
        print(json.dumps(requests[request](**arguments)), file=replies, flush=True)


if __name__ == "__main__":
    serve(load)
