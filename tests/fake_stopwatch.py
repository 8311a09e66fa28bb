"""A clock for the tuner that moves only when something is measured."""

import numpy as np

from tilewright.tuning.timing import Stopwatch


class FakeStopwatch(Stopwatch):
    """`seconds(settings)` is what a run takes. The default's settings are empty."""

    def __init__(self, seconds, noise=0.0, sample=0.1, seed=0):
        self.seconds, self.noise, self.sample = seconds, noise, sample
        self.time, self.measured, self._rng = 0.0, [], np.random.default_rng(seed)

    def now(self):
        return self.time

    def measure(self, candidate):
        self.time += self.sample
        self.measured.append(candidate.settings)
        noise = np.exp(self.noise * self._rng.standard_normal(len(candidate.runs)))
        return (self.seconds(candidate.settings) * noise).tolist()


def favouring(**wanted):
    """Each of these settings that a candidate has saves a fifth of the time."""
    return lambda settings: 1e-3 * 0.8 ** len(wanted.items() & settings.items())
