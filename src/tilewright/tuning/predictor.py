"""Predicts the time and the best settings of a shape from what tuning found for others."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.tuning.problem import Knob, Point

FEWEST_SHAPES = 3  # to learn from
NEIGHBOURS = 12  # shapes whose trials are looked at
KEPT_TRIALS = 32  # of each shape
SMALLEST_GAIN = 0.02
NOISE = 0.1  # the variance of a timing, beside that of the differences between shapes


class Observation(NamedTuple):
    """What one search found. See `Problem` for the first two."""

    features: Sequence[float]
    cost: float
    seconds: float  # at the best settings
    point: Point  # those settings
    trials: Sequence[tuple[Point, float]]  # with their speedups
    predicted_speedup: float | None  # measured, of the settings predicted before it was tuned


class HeldOut(NamedTuple):
    """How well the predictor does on shapes that it has not seen."""

    shapes: int
    median_time_error: float  # 0.1 is 10% too long or too short
    worst_time_error: float
    settings_tried: int  # shapes for which it proposed settings other than the default
    median_speedup: float | None  # of those settings, over the default
    worst_speedup: float | None


def _regress(known: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The mean of a Gaussian process, which falls to zero far from all that is known."""

    def similarity(points: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(-np.linalg.norm(points[:, None] - known, axis=-1) / 2))

    weights = _solve(similarity(known) + NOISE * np.eye(len(known)), values)
    return np.asarray(np.sum(similarity(wanted) * weights, axis=1))


def _solve(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    """By conjugate gradients. LAPACK's threads would spin on, and spoil the timings that follow."""
    solution, residual, direction = np.zeros_like(values), values, values
    while (error := np.sum(residual**2)) > 1e-10:
        image = np.sum(matrix * direction, axis=1)
        step = error / np.sum(direction * image)
        solution, residual = solution + step * direction, residual - step * image
        direction = residual + np.sum(residual**2) / error * direction
    return solution


def predict_seconds(seen: Sequence[Observation], features: Sequence[float], cost: float) -> float:
    """The cost model's estimate, corrected by how far off it was for similar shapes."""
    rates = np.log([each.seconds / each.cost for each in seen])
    known, usual = np.array([each.features for each in seen]), np.median(rates)
    return cost * math.exp(usual + _regress(known, rates - usual, np.array([features]))[0])


def predict_point(
    seen: Sequence[Observation], features: Sequence[float], knobs: Mapping[str, Knob]
) -> Point:
    """Of the points that won on similar shapes, the one from which most is expected here."""

    def place(shape: Sequence[float], point: Point) -> list[float]:
        coordinates = list(shape)
        for name, knob in knobs.items():
            value = point.get(name, 0)
            coordinates += [value / 2] if isinstance(knob, range) else [value == v for v in knob]
        return coordinates

    near = sorted(seen, key=lambda each: math.dist(each.features, features))[:NEIGHBOURS]
    trials = [(place(each.features, p), speedup) for each in near for p, speedup in each.trials]
    known, speedups = map(np.array, zip(*trials, strict=True))
    points = [{}, *(each.point for each in near)]
    # How bad a bad point is says little about its neighbours.
    gains = np.log(np.maximum(speedups, 0.7))
    expected = _regress(known, gains, np.array([place(features, p) for p in points]))
    best = int(expected.argmax())
    return points[best] if expected[best] > max(expected[0], 0) + SMALLEST_GAIN else {}


def held_out(seen: Sequence[Observation]) -> HeldOut | None:
    """Each shape's time is predicted from the others. Settings were, before it was searched."""
    if len(seen) <= FEWEST_SHAPES:
        return None
    errors = []
    for index, each in enumerate(seen):
        seconds = predict_seconds([*seen[:index], *seen[index + 1 :]], each.features, each.cost)
        errors.append(abs(seconds / each.seconds - 1))
    tried = [each.predicted_speedup for each in seen if each.predicted_speedup]
    speedups = (float(np.median(tried)), min(tried)) if tried else (None, None)
    return HeldOut(len(seen), float(np.median(errors)), max(errors), len(tried), *speedups)
