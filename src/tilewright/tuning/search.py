"""Searches one problem's settings until a deadline, and puts the best to the test."""

import math
import statistics
import warnings
from collections.abc import Callable
from typing import NamedTuple

from tilewright.compiler.records import Settings
from tilewright.errors import TilewrightError
from tilewright.tuning.problem import Candidate, Point, Problem, Stage
from tilewright.tuning.sampler import proposals
from tilewright.tuning.timing import (
    FEWEST_PAIRS,
    MARGIN,
    MOST_PAIRS,
    Comparison,
    Stopwatch,
    compare,
    overall,
)

FINALISTS, HEAT_PAIRS = 5, 5
FINALS_SHARE = 0.3  # of the time, at most
WRONG = 1e-3  # the speedup that a wrong result counts as
PATIENCE = 40  # proposals in a row that bring nothing new, after which a stage is spent


class Trial(NamedTuple):
    point: Point
    candidate: Candidate
    speedup: float


class Winner(NamedTuple):
    trial: Trial
    rerun: Comparison


class Search:
    def __init__(
        self, problem: Problem, watch: Stopwatch, deadline: float, tick: Callable[[], None]
    ) -> None:
        self.problem, self.watch, self.deadline, self.tick = problem, watch, deadline, tick
        self.default = problem.candidate({})
        started = watch.now()
        if not self.default.is_correct():
            raise TilewrightError(f"tune: the default kernel's result for {problem.name} is wrong")
        self._check_seconds = watch.now() - started
        self.baselines: list[list[float]] = []  # the default's times
        self._measure_default()
        self.trials = {_frozen(problem.settings({})): Trial({}, self.default, 1.0)}

        pair, left = 2 * self._sample_seconds, deadline - watch.now()
        ample = (FINALISTS * HEAT_PAIRS + MOST_PAIRS) * pair
        finals = max(min(ample, FINALS_SHARE * left), (FEWEST_PAIRS + 1) * pair)
        self._search_ends = deadline - finals - 2 * self._check_seconds

    def _measure_default(self) -> None:
        started = self.watch.now()
        self.baselines.append(self.watch.measure(self.default))
        self._measured_at = self.watch.now()
        self._sample_seconds = self._measured_at - started

    def suggest(self, point: Point) -> Trial | None:
        """Try a point that is known from elsewhere, if there is time."""
        stages = [stage for stage in self.problem.stages if stage.knobs.keys() & point.keys()]
        seconds = self._sample_seconds + sum(stage.compile_seconds for stage in stages)
        return self._try(point) if self.watch.now() + seconds < self._search_ends else None

    def explore(self) -> None:
        stages = self.problem.stages
        for number, stage in enumerate(stages):
            share = stage.weight / sum(later.weight for later in stages[number:])
            now = self.watch.now()
            self._explore(stage, now + share * (self._search_ends - now))

    def _explore(self, stage: Stage, stop: float) -> None:
        points = proposals(stage.knobs, self._ranked()[0].point)
        point, repeats = next(points), 0
        longest = self._sample_seconds + stage.compile_seconds  # that a trial may take
        while repeats < PATIENCE and (started := self.watch.now()) + longest < stop:
            known = len(self.trials)
            point = points.send(-math.log(self._try(point).speedup))
            repeats = repeats + 1 if len(self.trials) == known else 0
            longest = max(longest, self.watch.now() - started)

    def _try(self, point: Point) -> Trial:
        settings = self.problem.settings(point)
        if (key := _frozen(settings)) not in self.trials:
            candidate = self.problem.candidate(settings)
            # The machine's speed drifts, so each trial is set against recent times of the default.
            if self.watch.now() - self._measured_at > 4 * self._sample_seconds:
                self._measure_default()
            baseline = statistics.median(overall(self.baselines[-3:]))
            speedup = float(baseline / overall(self.watch.measure(candidate)))
            # Checking may take longer than timing, so it waits until a candidate takes the lead.
            if speedup > self._ranked()[0].speedup and not self._passes(candidate):
                speedup = WRONG
            self.trials[key] = Trial(point, candidate, speedup)
        self.tick()
        return self.trials[key]

    def _passes(self, candidate: Candidate) -> bool:
        if not (is_correct := candidate.is_correct()):
            name, settings = self.problem.name, candidate.settings
            warnings.warn(f"tune: {name} is wrong with {settings}", stacklevel=1)
        return is_correct

    def _ranked(self) -> list[Trial]:
        return sorted(self.trials.values(), key=lambda trial: -trial.speedup)

    @property
    def _pairs_left(self) -> int:
        return int((self.deadline - self.watch.now()) / (2 * self._sample_seconds))

    def _rerun(self, trial: Trial, pairs: int) -> Comparison:
        comparison = compare(self.watch, self.default, trial.candidate, pairs)
        self.baselines += comparison.default.tolist()
        self.tick()
        return comparison

    def assess(self, trial: Trial) -> float | None:
        """A closer look at a trial's speedup, if it is not the default and there is ample time."""
        if trial.candidate is self.default or self._pairs_left < 5 * HEAT_PAIRS:
            return None
        return self._rerun(trial, HEAT_PAIRS).speedup

    def decide(self, holder: Trial | None = None) -> Winner | None:
        """The best of many noisy trials was lucky too, so only fresh timings can show a gain."""
        finalists = [trial for trial in self._ranked() if trial.speedup > MARGIN][:FINALISTS]
        if holder and holder not in finalists:
            finalists.append(holder)
        spare = (self._pairs_left - FEWEST_PAIRS) // 2
        if 1 < len(finalists) <= spare:
            pairs = min(spare // len(finalists), HEAT_PAIRS)
            finalists.sort(key=lambda trial: -self._rerun(trial, pairs).speedup)
        leader = next((trial for trial in finalists if self._passes(trial.candidate)), None)
        # If a lucky newcomer fails, the earlier winner still gets its own rerun.
        has_second = holder and holder is not leader and self._passes(holder.candidate)
        for trial in filter(None, (leader, holder if has_second else None)):
            rerun = self._rerun(trial, min(max(self._pairs_left, FEWEST_PAIRS), MOST_PAIRS))
            if rerun.is_win:
                return Winner(trial, rerun)
        return None


def _frozen(settings: Settings) -> frozenset[tuple[str, int]]:
    return frozenset(settings.items())
