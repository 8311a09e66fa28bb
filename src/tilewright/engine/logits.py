"""Log-probabilities and the best few tokens, without a pass over the vocabulary in NumPy."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright import lang
from tilewright.errors import ModelError
from tilewright.lang import Tensor, jit

Floats = NDArray[np.float32]

BLOCK = 128
"""The best n tokens lie in the n blocks with the highest peaks, so only those are searched."""
_BLOCK_TOKENS = np.arange(BLOCK)


@dataclass(frozen=True, slots=True)
class Logprob:
    """One new token under the model's own distribution, before any option has changed it."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position, best first


class Candidate(NamedTuple):
    score: float
    row: int
    token: int


@jit(shapes={"values": ["rows", ...]})
def block_peaks(values: Tensor) -> Tensor:
    """The largest value in each block of each row. The last block may be short."""
    rows, vocabulary = values.shape
    count, rest = divmod(vocabulary, BLOCK)
    parts = []
    if count:
        parts.append(lang.max(lang.reshape(values[:, : count * BLOCK], (rows, count, BLOCK)), -1))
    if rest:
        parts.append(lang.max(values[:, count * BLOCK :], -1, keepdims=True))
    return lang.concat(parts, axis=-1) if len(parts) > 1 else parts[0]


@jit(shapes={"values": ["rows", ...]})
def _survey(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    peaks = block_peaks(values)
    top = lang.max(peaks, -1, keepdims=True)
    return peaks, top, lang.sum(lang.exp(values - top), -1, keepdims=True)


class Logits:
    """The logits of one step. The first request to need a survey has it made for all rows."""

    def __init__(self, values: Floats) -> None:
        self.values = values
        self._survey: tuple[Floats, list[float]] | None = None

    def survey(self, rows: slice) -> tuple[Floats, list[float]]:
        """For each row: its `block_peaks`, and the logarithm of the sum of its exponentials."""
        if self._survey is None:
            peaks, tops, sums = _survey(self.values)
            pairs = zip(tops.ravel().tolist(), sums.ravel().tolist(), strict=True)
            self._survey = peaks, [top + math.log(total) for top, total in pairs]
        peaks, normalizers = self._survey
        if not math.isfinite(sum(normalizers[rows])):
            raise ModelError("the logits are not finite: the weights are damaged")
        return peaks[rows], normalizers[rows]

    def likeliest(self, row: int, count: int) -> dict[int, float]:
        """The log-probabilities of a row's `count` best tokens."""
        rows = slice(row, row + 1)
        peaks, (normalizer,) = self.survey(rows)
        found = best(self.values[rows], peaks, [-normalizer], count) if count else []
        return {token: score for score, _, token in found}

    def logprob(self, row: int, token: int) -> float:
        return float(self.values[row, token]) - self.survey(slice(row, row + 1))[1][0]


def best(
    values: Floats, peaks: Floats, offsets: list[float], count: int, lowered: int = 0
) -> list[Candidate]:
    """The `count` highest finite sums of a value and its row's offset, highest first.

    `lowered` values have been made smaller since the `peaks` were taken. Each can spoil one block.
    """
    vocabulary, shifts = values.shape[1], np.array(offsets)[:, None]
    bounds = (peaks + shifts).ravel()
    searched = count + lowered
    if searched < len(bounds):
        blocks = bounds.argpartition(-searched)[-searched:]
        floor = bounds[blocks[0]]
    else:
        blocks, floor = np.arange(len(bounds)), -math.inf
    rows, columns = np.divmod(blocks, peaks.shape[1])
    tokens = columns[:, None] * BLOCK + _BLOCK_TOKENS
    scores = values.take(tokens + rows[:, None] * vocabulary, mode="clip") + shifts[rows]
    if vocabulary % BLOCK:
        scores[tokens >= vocabulary] = -math.inf
    (kept,) = (scores.ravel() >= floor).nonzero()
    found = zip(
        (-scores.take(kept)).tolist(),
        rows[kept // BLOCK].tolist(),
        tokens.take(kept).tolist(),
        strict=True,
    )
    return [
        Candidate(-loss, row, token)
        for loss, row, token in sorted(found)[:count]
        if loss < math.inf
    ]
