"""From one row of logits to one token."""

import hashlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import ModelError

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

GREEDY_TEMPERATURE = 1e-4
"""At or below this, the likeliest token is taken: dividing by a tinier one could overflow."""


@dataclass(frozen=True)
class Sampling:
    """How to continue one prompt. The defaults are greedy, until the context is full."""

    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0  # as a share of the likeliest token's probability
    seed: int | None = None  # None draws a new one for each prompt
    end_tokens: Collection[int] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0


def choose(logits: Floats, history: list[int], sampling: Sampling, seed: int) -> int:
    """Pick the token that follows `history`. Overwrites `logits`."""
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    if sampling.repetition_penalty != 1:
        penalize_repeats(logits, history, sampling.repetition_penalty)

    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise ModelError(
            f"the top logit at position {len(history)} is {logits[best]}: "
            "the weights are damaged, or the options rule out every token"
        )
    if sampling.temperature <= GREEDY_TEMPERATURE:
        return best

    tokens, weights = distribution(logits, sampling)
    bounds = weights.cumsum(dtype=np.float64)
    index = bounds.searchsorted(uniform(seed, len(history)) * bounds[-1], side="right")
    return int(tokens[index])


def penalize_repeats(logits: Floats, history: list[int], penalty: float) -> None:
    """Make every token of `history` less likely, once however often it occurs."""
    seen = np.array(history)
    values = logits[seen]
    logits[seen] = np.where(values < 0, values * penalty, values / penalty)


def distribution(logits: Floats, sampling: Sampling) -> tuple[Ids, Floats]:
    """The tokens that pass top-k, top-p and min-p, and weights in proportion to their chances."""
    if 0 < sampling.top_k < len(logits):
        tokens = top_k(logits, sampling.top_k)
        logits = logits[tokens]
    else:
        tokens = np.arange(len(logits))
    with np.errstate(over="ignore"):  # overflow is towards -inf, whose weight is rightly 0
        weights = np.exp((logits - logits.max()) / np.float32(sampling.temperature))
    if sampling.top_p < 1:
        kept = top_p(weights, sampling.top_p)
        tokens, weights = tokens[kept], weights[kept]
    if sampling.min_p:
        return tokens[weights >= sampling.min_p], weights[weights >= sampling.min_p]
    return tokens, weights


def top_k(logits: Floats, count: int) -> Ids:
    """Indices of the `count` largest logits, and of any that tie with the last of them."""
    return np.flatnonzero(logits >= np.partition(logits, -count)[-count])


def top_p(weights: Floats, share: float) -> Ids:
    """Indices of the fewest weights that hold `share` of the total. The largest weight is 1."""
    needed = share * weights.sum(dtype=np.float64)
    # A few tokens usually hold nearly all the weight, so only those above a floor get sorted.
    for floor in (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 0.0):
        indices = np.flatnonzero(weights > floor)
        heavy = weights[indices]
        if heavy.sum(dtype=np.float64) >= needed:
            break
    descending = np.sort(heavy)[::-1]
    last = descending[:-1].cumsum(dtype=np.float64).searchsorted(needed)
    above = indices[heavy > descending[last]]
    tied = indices[heavy == descending[last]]
    return np.concatenate([above, tied[: last + 1 - len(above)]])


def uniform(seed: int, position: int) -> float:
    """A draw from [0, 1) that needs no state, so batching and recomputing cannot change it."""
    digest = hashlib.blake2b(b"%d %d" % (seed, position), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48
