"""Shares a time budget among problems, and records what the search of each one finds."""

from collections.abc import Callable, Mapping

import numpy as np

from tilewright.compiler.records import Records
from tilewright.errors import InputError
from tilewright.progress import Progress
from tilewright.tuning import predictor
from tilewright.tuning.predictor import FEWEST_SHAPES, KEPT_TRIALS, Observation
from tilewright.tuning.problem import Machine, Point, Problem
from tilewright.tuning.results import Outcome, Tuning, shown
from tilewright.tuning.sampler import quiet_optuna
from tilewright.tuning.search import Search
from tilewright.tuning.timing import Stopwatch, overall

Problems = Mapping[str, Callable[[], Problem]]
"""By name, all of one kind. Each is made in its turn, because its operands may be large."""


def tune(problems: Problems, seconds: float, progress: Progress, machine: Machine) -> Tuning:
    """Time that one problem does not use goes to the next."""
    watch, outcomes, history = Stopwatch(), [], None
    end, total = watch.now() + seconds, round(1000 * seconds)

    def tick() -> None:
        progress("Tuning", total - round(1000 * max(end - watch.now(), 0)), total)

    with quiet_optuna():
        for done, (name, make) in enumerate(problems.items()):
            tick()
            if watch.now() >= end:
                outcomes.append(Outcome(name, "out of time"))
                continue
            problem = make()  # the first one compiles for all, so all pay for it
            deadline = watch.now() + (end - watch.now()) / (len(problems) - done)
            outcomes.append(_tune(Search(problem, watch, deadline, tick)))
            history = _history(problem)
            del problem  # before the next one's operands are made
    progress("Tuning", total, total)
    return _report(outcomes, history, machine)


def predict(problems: Problems, machine: Machine) -> Tuning:
    """Nothing is timed or recorded."""
    outcomes, history = [], None
    for make in problems.values():
        problem = make()
        history = _history(problem)
        seconds, point = _prediction(problem, list(_read(history).values()))
        if seconds is None:
            raise InputError(f"tune: to predict, first tune {FEWEST_SHAPES} shapes of this kind")
        settings = shown(problem.settings({})), shown(problem.settings(point))
        outcomes.append(Outcome(problem.name, "predicted", *settings, predicted_seconds=seconds))
    return _report(outcomes, history, machine)


def _tune(search: Search) -> Outcome:
    problem = search.problem
    others = _read(_history(problem))
    earlier, holder = others.pop(problem.name, None), None
    # An earlier winner has to win again, but is not lost to a short or unlucky search.
    if earlier and earlier.point and not (holder := search.suggest(earlier.point)):
        return Outcome(problem.name, "out of time")
    predicted_seconds, predicted = _prediction(problem, list(others.values()))
    guess = search.suggest(predicted)
    guess_speedup = search.assess(guess) if guess else None
    search.explore()
    if len(search.trials) == 1:
        return Outcome(problem.name, "out of time")

    winner = search.decide(holder)
    point, settings = (winner.trial.point, winner.trial.candidate.settings) if winner else ({}, {})
    speedups = winner.rerun.speedups.tolist() if winner else [1.0] * len(problem.workloads)
    default_seconds = float(np.median(overall(search.baselines))) / problem.products
    speedup = float(overall(speedups))
    seconds = default_seconds / speedup
    # The first trials are the default and its neighbours, which tell the knobs' effects apart.
    trials = [(trial.point, trial.speedup) for trial in search.trials.values()]
    kept = [*trials[:KEPT_TRIALS], (point, speedup)]
    seen = Observation(problem.features, problem.cost, seconds, point, kept, guess_speedup)
    problem.save(settings)
    _history(problem).put(problem.name, seen)
    return Outcome(
        problem.name,
        "improved" if winner else "default kept",
        default=shown(problem.settings({})),
        settings=shown(problem.settings(point)),
        default_seconds=default_seconds,
        seconds=seconds,
        speedup_by_rows=dict(zip(problem.workloads, speedups, strict=True)),
        trials=len(trials) - 1,
        predicted_seconds=predicted_seconds,
    )


def _prediction(problem: Problem, seen: list[Observation]) -> tuple[float | None, Point]:
    if len(seen) < FEWEST_SHAPES:
        return None, {}
    knobs = {name: knob for stage in problem.stages for name, knob in stage.knobs.items()}
    seconds = predictor.predict_seconds(seen, problem.features, problem.cost)
    return seconds, predictor.predict_point(seen, problem.features, knobs)


def _history(problem: Problem) -> Records:
    return problem.records.companion("observations")


def _read(history: Records) -> dict[str, Observation]:
    return {name: Observation(*fields) for name, fields in history.read().items()}


def _report(outcomes: list[Outcome], history: Records | None, machine: Machine) -> Tuning:
    errors = predictor.held_out(list(_read(history).values())) if history else None
    return Tuning(*machine, outcomes, errors)
