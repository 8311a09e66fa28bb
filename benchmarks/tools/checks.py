"""Each row's measurement. What is compared takes turns, since the machine's bandwidth drifts."""

import math
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from timeit import repeat, timeit
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.api.bench import PLAIN, random_ids
from tilewright.profiling.planning import plan
from tilewright.tuning import machine

from ..home import LARGE, MODELS, RANDOM
from ..training import ours
from ..training.work import normal

Result = dict[str, Any] | None
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # to which the planner's constants were set
HELD_OUT = {
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "GPT-2": "openai-community/gpt2",
    "Flan-T5-small": "google/flan-t5-small",
    "BERT-base": "google-bert/bert-base-uncased",
}
STEPS, ROUND_SECONDS = 32, 3
SETTLING_SECONDS = 3  # a virtual machine is slow for a while after the probes free their memory


def _planned(
    title: str, name: Any, precision: str | None, batch: int, context: int, rounds: int
) -> Result:
    if not isinstance(name, str) and not name.exists():
        return None
    model = tw.load(name, precision, prefix_memory=0)
    writes = "generate" in model.abilities
    ids = random_ids(1000, batch, context)
    read = partial(model.generate, **PLAIN | {"max_new_tokens": 1}) if writes else model.encoder
    # Sequences start and end one after another, so further steps in between are timed, and the
    # plan is asked for the context that they have by then.
    lead = 1 + 2 * batch * context // 256 * (batch > 1)
    contexts = [context, *[context + lead + STEPS // 2] * (batch > 1)]

    def rates() -> tuple[float, float | None]:
        settled = time.perf_counter() + SETTLING_SECONDS
        while time.perf_counter() < settled:
            read(ids[:1])
        prompt = batch * context / timeit(partial(read, ids), number=1)
        if not writes:
            return prompt, None
        steps = after_prompts(lead + STEPS) - (after_prompts(lead) if batch > 1 else 0)
        return prompt, batch * STEPS / steps

    def after_prompts(tokens: int) -> float:
        results = model.generate(ids, **PLAIN | {"max_new_tokens": tokens})
        return max(r.seconds for r in results) - max(r.first_token_seconds for r in results)

    rates()  # which compiles
    predicted, measured = ([], []), ([], [])
    for _ in range(2 * rounds + 1):  # short turns: a shared host's speed changes within seconds
        seen_rates = rates()
        cases = plan(name, [precision or "lossless"], [batch], contexts, ["cpu"]).inference
        pairs = zip((cases[0].prompt_rate, cases[-1].decode_rate), seen_rates, strict=True)
        for kind, (said, seen) in enumerate(pairs):
            if said:
                predicted[kind].append(round(said, 2))
                measured[kind].append(round(seen, 2))
    title = f"{title}, {precision or 'lossless'}, {batch} x {context:,}"
    return {"title": title, "predicted": predicted, "measured": measured}


def _planned_training(title: str, name: str, batch: int, context: int, rounds: int) -> Result:
    model = tw.load_trainable(name, dropout=False)
    trainer = tw.optim.Trainer(model.loss, model.parameters, tw.optim.AdamW(1e-4))
    step = partial(trainer.step, model.batch(random_ids(1000, batch, context + 1)))
    step()
    predicted, measured = [], []
    for _ in range(rounds):
        (case,) = plan(name, ["lossless"], [batch], [context], ["cpu"]).training
        predicted.append(round(case.rate, 2))
        measured.append(round(batch * context / median(repeat(step, number=1, repeat=3)), 2))
    title = f"{title}, training, {batch} x {context:,}"
    return {"title": title, "predicted": [predicted, []], "measured": [measured, []]}


def _profiled(title: str, make: Callable[[], Callable[[], object]], rounds: int) -> Result:
    plain = make()
    decorated, recorder = tw.profile(plain), tw.profile()

    def in_a_block() -> None:
        with recorder:
            many(plain)

    def many(call: Callable[[], object]) -> None:
        for _ in range(calls):
            call()

    plain()  # compiles
    calls, measured = math.ceil(0.02 / timeit(plain, number=1)), machine.measure()
    ways = [partial(many, plain), in_a_block, partial(many, decorated)]
    times, deadline = [], time.perf_counter() + rounds * ROUND_SECONDS
    while time.perf_counter() < deadline or len(times) < 6 * rounds:
        order = np.roll(range(3), len(times))[:: (-1) ** (len(times) // 3)]
        times.append(np.array([timeit(ways[way], number=1) for way in order])[order.argsort()])
    decorated.report()
    report, ratios = recorder.report(), np.median([each[1:] / each[0] for each in times], axis=0)
    before, after = (
        np.array([*map(each.rate, measured.rates), *np.ravel(each.stairs)])
        for each in (measured, report.hardware)
    )
    return {
        "title": title,
        "bound": report.kernels[0].bound,
        "seconds": median(each[0] for each in times) / calls,
        "overheads": (ratios - 1).tolist(),
        "in_kernels": report.kernel_seconds / report.step_seconds,
        "roof_share": report.kernels[0].roof_share,
        "raised": float((after / before).max() - 1),
    }


def model_step(precision: str | None, tokens: int, name: str = SMALL) -> Callable[[], object]:
    """One step of the model itself: a prompt, or one token after 256."""
    runner = tw.load(name, precision).engine.forward
    rows = np.arange(256 if tokens == 1 else 0, 256 + (tokens == 1))
    table, last = np.arange(5)[None], [len(rows) - 1]
    batch = [np.array(each, np.int32) for each in (rows, rows, 0 * rows, table, last)]
    runner.cache[:5] = 0  # pages that were never written would all be one
    return partial(runner.step, *batch)


def _call(function: Callable[..., Any], *shapes: tuple[int, ...], **options: Any) -> Any:
    return lambda: partial(tw.jit(function, **options), *(normal(*shape) for shape in shapes))


def _gather() -> Callable[[], object]:
    rows = np.random.default_rng(0).integers(1 << 26, size=1 << 20, dtype=np.int32)
    return partial(tw.jit(tw.take), normal(1 << 26, 1), rows)


def _chain(x: tw.Tensor) -> tw.Tensor:
    for _ in range(8):
        x = tw.tanh(x)
    return x


_PROFILES = {
    "product": (
        "built for compute: a product",
        _call(lambda a, b: a @ b, (1024, 1024), (1024, 1024)),
    ),
    "chain": ("built for compute: eight tanh", _call(_chain, (512, 1024))),
    "sum": ("built for bandwidth: a sum", _call(lambda x: tw.sum(x, 0), (1 << 16, 1024))),
    "update": (
        "built for bandwidth: an update",
        _call(lambda x: tw.reuse_tensor(x, x + 1), (1 << 16, 1024), donate="x"),
    ),
    "gather": ("built for latency: a gather", _gather),
    "tiny": ("built for latency: 64 values", _call(lambda x: x + 1, (64,))),
    "norm": ("a small layer norm", partial(ours.norm, 512, 1024)),
    "prompt": ("SmolLM2-135M, int8, a prompt", partial(model_step, "int8", 256)),
    "decode": ("SmolLM2-135M, int8, decoding", partial(model_step, "int8", 1)),
    "lossless": ("SmolLM2-135M, lossless, decoding", partial(model_step, None, 1)),
    "training": ("a GPT's step of training", ours.gpt_training),
}
_PLANS = [
    *((title, name, p, 1, 256) for title, name in HELD_OUT.items() for p in (None, "int8")),
    ("SmolLM2-360M", HELD_OUT["SmolLM2-360M"], "int8", 1, 2048),
    ("GPT-2", HELD_OUT["GPT-2"], "int8", 16, 128),
    ("GPT-2", HELD_OUT["GPT-2"], "int4", 1, 900),
    *((RANDOM[name], MODELS / name / "hf", None, 1, 128) for name in (LARGE, "qwen3-moe")),
]
_LESSONS = [
    ("GPT-2", HELD_OUT["GPT-2"], 4, 128),
    ("SmolLM2-360M", HELD_OUT["SmolLM2-360M"], 1, 256),
]
ROWS: dict[str, Callable[[int], Result]] = {
    **{f"profile-{name}": partial(_profiled, *row) for name, row in _PROFILES.items()},
    **{f"plan-{number}": partial(_planned, *row) for number, row in enumerate(_PLANS, 1)},
    **{f"plan-training-{n}": partial(_planned_training, *row) for n, row in enumerate(_LESSONS, 1)},
}
