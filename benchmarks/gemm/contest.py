"""Times the contenders on one shape, in turns."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median

from ..processes import Worker, spawn
from .contenders import CONTENDERS
from .results import FLOAT16, Outcome
from .shapes import Shape
from .suites import Suite


class Contest(ExitStack):
    """Starts each library's process when it is first needed, and ends them all on exit."""

    def __init__(self, rounds: int, seed: int) -> None:
        super().__init__()
        self.rounds, self.seed = rounds, seed
        self._workers: dict[str, Worker] = {}

    def measure(self, suite: Suite, names: Sequence[str], shape: Shape) -> Outcome:
        workers = {name: self._worker(CONTENDERS[name].library) for name in names}
        for worker in dict.fromkeys(workers.values()):
            worker.ask("begin", shape=str(shape), kind=suite.kind, seed=self.seed)
        outcome = Outcome(shape)
        replies = {name: [workers[name].ask("prepare", name=name)] for name in names}
        for number in range(self.rounds):
            for name in names[:: -1 if number % 2 else 1]:
                if "failure" not in replies[name][-1]:
                    replies[name].append(workers[name].ask("time", name=name))
        for name, answers in replies.items():
            if failure := answers[-1].get("failure"):
                outcome.failures[name] = failure
                continue
            seconds = median(answer["seconds"] for answer in answers[1:])
            outcome.rates[name] = rounded(shape.gflop / seconds)
            if suite.errors:
                outcome.errors[name] = rounded(max(answer["error"] for answer in answers))
        if suite.float16:
            outcome.errors[FLOAT16] = rounded(workers[names[0]].ask("float16_error"))
        return outcome

    def _worker(self, library: str) -> Worker:
        if library not in self._workers:
            child = self.enter_context(spawn([sys.executable, "-m", "benchmarks.gemm.worker"]))
            self._workers[library] = Worker(child)
        return self._workers[library]


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
