"""The search and the predictor, on problems that exist only as a table of times."""

import math
from functools import partial

import numpy as np
import pytest
from fake_stopwatch import FakeStopwatch, favouring

from tilewright.compiler.records import Records
from tilewright.errors import InputError, TilewrightError
from tilewright.progress import silent
from tilewright.tuning import session
from tilewright.tuning.problem import Candidate, Problem, Stage
from tilewright.tuning.timing import Comparison, Stopwatch, compare

MACHINE = "toy", "portable", 1


class Toy(Problem):
    stages = (
        Stage({"route": (0, 1, 2), "depth": range(-3, 4), "width": range(-3, 4)}),
        Stage({"unroll": range(3)}, compile_seconds=2),
    )
    workloads = (1,)

    def __init__(self, watch, size=1, is_wrong=lambda settings: False):
        self.watch, self.is_wrong, self.size = watch, is_wrong, size
        self.name, self.records = str(size), Records("toy")
        self.features, self.cost = [math.log2(size) / 3], size

    def settings(self, point):
        return {name: point.get(name, 0) for name in ("route", "depth", "width", "unroll")}

    def candidate(self, settings):
        self.watch.time += 2 * bool(settings.get("unroll"))
        self.watch.size = self.size
        return Candidate(settings, [None], lambda: not self.is_wrong(settings))


def tune(watch, seconds=30, sizes=(1,), progress=silent, **options):
    problems = {str(size): partial(Toy, watch, size, **options) for size in sizes}
    return session.tune(problems, seconds, progress, MACHINE)


def bowl(settings):
    depth, width = settings.get("depth", 0) - 2, settings.get("width", 0) + 2
    return (1 + 0.05 * (depth**2 + width**2)) * favouring(route=2, unroll=1)(settings)


def test_it_finds_an_optimum_that_is_several_steps_from_the_default(clock):
    (outcome,) = tune(clock(bowl, noise=0.005), seconds=40).outcomes
    best = {"route": 2, "depth": 2, "width": -2, "unroll": 1}
    assert outcome.settings == best == Records("toy").read()["1"]
    assert outcome.speedup == pytest.approx(bowl({}) / bowl(best), rel=0.02)


@pytest.mark.parametrize("seconds", [0.05, 1, 9, 30])
def test_it_keeps_to_its_budget_with_compiling(clock, seconds):
    watch, reports = clock(bowl), []
    outcomes = tune(watch, seconds, (1, 2), lambda *report: reports.append(report)).outcomes
    assert watch.time <= max(seconds, watch.sample)
    assert {each.status for each in outcomes} == {"improved" if seconds > 3 else "out of time"}
    done = [report[1] for report in reports]
    assert done == sorted(done) and done[-1] == reports[-1][2]


@pytest.mark.parametrize("seed", range(5))
def test_the_luckiest_of_equal_candidates_is_not_recorded(clock, seed):
    (outcome,) = tune(clock(lambda _: 1e-3, noise=0.1, seed=seed), seconds=12).outcomes
    assert (outcome.status, outcome.speedup) == ("default kept", 1)
    assert Records("toy").read() == {"1": {}}


def test_a_fast_but_wrong_candidate_loses_to_a_right_one(clock):
    watch = clock(lambda settings: {1: 0.5, 2: 0.8}.get(settings.get("route"), 1.0))
    with pytest.warns(UserWarning, match="1 is wrong with {'route': 1"):
        (outcome,) = tune(watch, is_wrong=lambda settings: settings.get("route") == 1).outcomes
    assert outcome.settings["route"] == 2


def test_a_wrong_default_is_an_error(clock):
    with pytest.raises(TilewrightError, match="default kernel's result for 1 is wrong"):
        tune(clock(bowl), is_wrong=lambda settings: True)


def test_an_earlier_winner_survives_a_short_search_but_not_a_lost_rerun(clock):
    tune(clock(bowl))
    best = Records("toy").read()
    for seconds in 1, 8:
        tune(clock(bowl), seconds)
        assert Records("toy").read() == best
    tune(clock(lambda _: 1e-3), 8)
    assert Records("toy").read() == {"1": {}}


def test_reruns_alternate():
    watch = FakeStopwatch(lambda _: 1.0)
    compare(watch, Candidate("a", [None], None), Candidate("b", [None], None), pairs=4)
    assert "".join(watch.measured) == "abbaabba"


@pytest.mark.parametrize(
    ("speedups", "is_win"),
    [
        ([[1.05]] * 7, True),
        ([[1.05]] * 6, False),  # too few to rule out luck
        ([[1.005]] * 25, False),
        ([[1.05]] * 20 + [[0.3]] * 5, True),  # another process took the core
        ([[1.3]] * 15 + [[0.9]] * 10, False),
        ([[1.5, 0.95]] * 25, False),  # prompts may not gain at the cost of decoding
    ],
)
def test_what_counts_as_a_win(speedups, is_win):
    assert Comparison(np.array(speedups), np.ones_like(speedups)).is_win == is_win


@pytest.mark.parametrize("each", [1e-6, 1e-3, 1.0])
def test_the_stopwatch_leaves_out_a_slow_first_call(each):
    watch, calls = Stopwatch(), []
    watch.now = lambda: each * len(calls) + 1e-3 * bool(calls)
    (seconds,) = watch.measure(Candidate({}, [lambda: calls.append(None)], None))
    assert seconds == pytest.approx(each, rel=0.01)
    assert watch.now() < max(0.01, 1.1 * each)


def test_the_predictor_learns_what_the_cost_model_misses(clock):
    def seconds(settings):
        return watch.size**1.2 * favouring(route=1 if watch.size < 100 else 2)(settings)

    watch = clock(seconds, noise=0.005)
    sizes = 1, 4096, 4, 1024, 16, 256, 2, 2048
    errors = tune(watch, 60, sizes).held_out
    assert errors.shapes == 8 and 0 < errors.median_time_error < 0.25
    assert errors.settings_tried >= 4 and errors.median_speedup == pytest.approx(1.25, rel=0.02)

    before = watch.time
    small, large = session.predict(
        {str(s): partial(Toy, watch, s) for s in (8, 512)}, MACHINE
    ).outcomes
    assert (small.settings["route"], large.settings["route"]) == (1, 2)
    assert large.predicted_seconds == pytest.approx(0.8e-3 * 512**1.2, rel=0.15)
    assert watch.time == before and "8" not in Records("toy").read()


def test_a_shape_is_not_predicted_from_its_own_record(clock):
    watch = clock(lambda _: watch.size * (10 if watch.size == 8 else 1))
    errors = tune(watch, 20, (1, 2, 4, 8)).held_out
    assert errors.worst_time_error >= 0.89
    (again,) = tune(watch, 5, [8]).outcomes
    assert (again.predicted_seconds, again.seconds) == pytest.approx((8, 80))


def test_predicting_needs_records():
    with pytest.raises(InputError, match="first tune 3 shapes"):
        session.predict({"1": partial(Toy, None)}, MACHINE)
