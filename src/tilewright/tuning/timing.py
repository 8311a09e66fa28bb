"""Times candidates, and tells a gain from noise."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tilewright.tuning.problem import Candidate

BATCH_SECONDS = 5e-4  # of repeated calls, between two readings of the clock
LONG_SECONDS = 5e-3  # a call this long needs no warming up
FEWEST_PAIRS, MOST_PAIRS = 7, 25
MARGIN = 1.01  # less than this comes and goes with the operands' addresses


class Stopwatch:
    """All that the search learns of time comes through here."""

    def now(self) -> float:
        return time.perf_counter()

    def measure(self, candidate: Candidate) -> list[float]:
        """The seconds that each of its runs takes."""
        return [self._steady(run) for run in candidate.runs]

    def _steady(self, run: Callable[[], object]) -> float:
        first = self._each(run, 1)  # which wakes the workers and fills the caches
        if first > LONG_SECONDS:
            return first
        calls = math.ceil(BATCH_SECONDS / max(self._each(run, 1), 1e-7))
        return sorted(self._each(run, calls) for _ in range(3))[1]

    def _each(self, run: Callable[[], object], calls: int) -> float:
        start = self.now()
        for _ in range(calls):
            run()
        return (self.now() - start) / calls


def overall(values: ArrayLike) -> np.ndarray:
    """The geometric mean over workloads, which are the last axis."""
    return np.asarray(np.exp(np.log(np.asarray(values)).mean(axis=-1)))


class Comparison(NamedTuple):
    """Seconds, as [pairs, workloads]."""

    default: np.ndarray
    rival: np.ndarray

    @property
    def speedups(self) -> np.ndarray:
        """Of each workload."""
        return np.asarray(np.median(self.default / self.rival, axis=0))

    @property
    def speedup(self) -> float:
        return float(overall(self.speedups))

    @property
    def is_win(self) -> bool:
        """By a sign test at 1%, which a few disturbed timings cannot sway. No workload may lose."""
        ratios = np.sort(overall(self.default / self.rival))
        pairs = len(ratios)
        chances = np.cumsum([math.comb(pairs, losses) / 2**pairs for losses in range(pairs)])
        losses = int(np.sum(chances <= 0.01)) - 1  # the most that luck does not explain
        return bool(losses >= 0 and ratios[losses] > MARGIN and self.speedups.min() * MARGIN > 1)


def compare(watch: Stopwatch, default: Candidate, rival: Candidate, pairs: int) -> Comparison:
    """The two take turns to go first, so that neither gains from drift or from warm caches."""
    times: tuple[list[list[float]], ...] = [], []
    for pair in range(pairs):
        for side in (pair % 2, 1 - pair % 2):
            times[side].append(watch.measure((default, rival)[side]))
    return Comparison(*map(np.array, times))
