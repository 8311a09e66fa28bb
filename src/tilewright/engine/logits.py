"""Log-probabilities and the best few tokens, without a pass over the vocabulary in NumPy."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from tilewright import lang
from tilewright.errors import ModelError
from tilewright.lang import Tensor, jit

Floats = NDArray[np.float32]

BLOCK = 128
"""The best n tokens lie in the n blocks with the highest peaks, so only those are searched."""

Candidate = tuple[float, int, int]
"""A score, a row and a token."""


@dataclass(frozen=True)
class Logprob:
    """One token under the model's own distribution, before any option has changed it."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position, best first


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

    def __init__(
        self,
        values: Floats | Callable[[], Floats],
        picks: Mapping[int, int] | None = None,
        wait: Callable[[], object] = lambda: None,
    ) -> None:
        """A device gives a function that fetches them, and by row the tokens that it has chosen.

        A pipeline gives them before they exist, with a way to `wait` for its step's end.
        """
        self._values, self.picks, self.wait = values, picks or {}, wait
        self._survey: tuple[Floats, list[float]] | None = None

    @property
    def values(self) -> Floats:
        if callable(self._values):
            self._values = self._values()
        return self._values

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
        found = islice(ranked(self.values[rows], peaks, [-normalizer]), count)
        return {token: score for score, _, token in found}

    def logprob(self, row: int, token: int) -> float:
        return float(self.values[row, token]) - self.survey(slice(row, row + 1))[1][0]

    def entry(self, row: int, token: int, alternatives: int) -> Logprob:
        return Logprob(token, self.logprob(row, token), self.likeliest(row, alternatives))


def log_softmax(values: Floats) -> Floats:
    _, normalizers = Logits(values).survey(slice(None))
    return values - np.array(normalizers, np.float32)[:, None]


@jit(shapes={"expected": ["rows", ...], "actual": ["rows", ...]})
def divergences(expected: Tensor, actual: Tensor) -> Tensor:
    """Each row's KL divergence, from log-probabilities.

    The added terms sum to zero, and cancel the rounding of the normalisers, which would otherwise
    be larger than a small divergence.
    """
    p, q = lang.exp(expected), lang.exp(actual)
    return lang.sum(p * (expected - actual) - (p - q), -1)


def ranked(values: Floats, peaks: Floats, offsets: list[float]) -> Iterator[Candidate]:
    """Every finite sum of a value and its row's offset, highest first, found only when asked for.

    A peak may be too high, so tokens can be banned after the `peaks` were taken.
    """
    bounds = peaks + np.array(offsets)[:, None]
    opened: dict[int, Floats] = {}  # blocks, less the values already given
    while (bound := bounds.item(index := int(bounds.argmax()))) > -math.inf:
        row, column = divmod(index, peaks.shape[1])
        if index not in opened:
            opened[index] = values[row, column * BLOCK : (column + 1) * BLOCK].copy()
        block = opened[index]
        place = int(block.argmax())
        if block.item(place) + offsets[row] == bound:
            yield bound, row, column * BLOCK + place
            block[place] = -math.inf
            place = int(block.argmax())
        bounds[row, column] = block.item(place) + offsets[row]
