"""What each precision costs a decoder in quality, and gains it in size and speed."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.api.bench import bench
from tilewright.api.limits import step_cost
from tilewright.api.model import Model
from tilewright.api.own_text import windows
from tilewright.engine.logits import divergences, log_softmax
from tilewright.errors import InputError
from tilewright.progress import Progress

WINDOW = 512
FEWEST_TOKENS = 16


@dataclass(frozen=True)
class Score:
    precision: str
    perplexity: float
    kl: float  # the mean divergence from the first precision's predictions, in nats
    top_1: float  # the share of positions at which both find the same token likeliest
    bytes_per_token: int  # that a step reads of the weights
    prompt_rate: float
    decode_rate: float
    tokens: int  # that were scored


def evaluate(
    load: Callable[[str | None], Model],
    precisions: Sequence[str],
    text: str,
    tokens: int,
    progress: Progress,
) -> Iterator[Score]:
    """Lossless comes first. Only each window's second half is scored, as llama.cpp does."""
    passages: list[list[int]] = []
    # The reference waits on disk, so only one model is in memory at a time.
    with tempfile.TemporaryFile() as reference:
        for precision in (None, *precisions):
            model = load(precision)
            passages = passages or _passages(model, text, tokens)
            reference.seek(0)
            totals, count = np.zeros(3), 0
            for done, ids in enumerate(passages, 1):
                start = (len(ids) - 1) // 2
                actual = expected = log_softmax(model.logits(ids)[start:-1])
                if precision is None:
                    np.save(reference, actual)
                else:
                    expected = np.load(reference)
                surprises = -actual[np.arange(len(actual)), ids[start + 1 :]]
                agree = actual.argmax(1) == expected.argmax(1)
                totals += np.sum([surprises, divergences(expected, actual), agree], 1, float)
                count += len(actual)
                progress(f"Scoring {precision or 'lossless'}", done, len(passages))
            surprise, kl, top_1 = np.maximum(totals / count, 0).tolist()
            prompt, decode, *_ = (each.rate for each in bench(model, progress).rates)
            size = round(step_cost(model, 1, 0).bytes)
            perplexity = math.exp(min(surprise, 700))
            yield Score(precision or "lossless", perplexity, kl, top_1, size, prompt, decode, count)
            del model


def _passages(model: Model, text: str, tokens: int) -> list[list[int]]:
    if "generate" not in model.abilities or model.engine.start_token is not None:
        raise InputError(f"eval scores the next token of a text, and {model.name} is no decoder")
    if model.precision:
        raise InputError(f"{model.name} is already in {model.precision}: give the original model")
    length = min(WINDOW, model.max_context, tokens)
    if length < FEWEST_TOKENS:
        raise InputError(f"the context is {length} tokens, but eval needs at least {FEWEST_TOKENS}")
    passages = windows(text, model.tokenizer, tokens // length, length)
    if (most := max(map(len, passages))) < FEWEST_TOKENS:
        raise InputError(f"the text has {most} tokens, but needs at least {FEWEST_TOKENS}")
    return [ids for ids in passages if len(ids) >= FEWEST_TOKENS]


def table(scores: Sequence[Score]) -> str:
    header = "precision", "perplexity", "KL", "top-1", "MiB a token", "prompt/s", "decode/s"
    rows = [
        (
            each.precision,
            f"{each.perplexity:.3f}",
            f"{each.kl:.2g}",
            f"{each.top_1:.1%}",
            f"{each.bytes_per_token / 2**20:,.0f}",
            f"{each.prompt_rate:,.0f}",
            f"{each.decode_rate:,.1f}",
        )
        for each in scores
    ]
    return "\n".join(
        f"{name:10}" + "".join(f"{c:>13}" for c in rest) for name, *rest in (header, *rows)
    )
