"""The gpu command: its options, and the run that they describe."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from threading import Timer
from time import monotonic

from ..gemm.command import positive
from ..processes import Worker, spawn
from ..results import Run
from . import results, tables
from .cases import BANDWIDTH, DEEPGEMM, FULL, ROWS, TINY, Case
from .results import Outcome

NO_MEASUREMENT = (
    "NOT A MEASUREMENT: toy shapes, to test the harness. cuBLAS, CUDA graphs and torch.compile "
    "need a GPU; without one, PyTorch's CPU kernels stand in for the peers."
)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=ROWS)
    add("--rounds", type=positive, default=5)
    add("--budget", type=positive, default=360, metavar="SECONDS", help="skip what would overrun")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--save", action="store_true", help="keep the figures, and rewrite the tables in the docs")
    add("--tiny", action="store_true", help="test the harness on toy shapes, even with no GPU")


class Contest(ExitStack):
    """Keeps one worker until something fails, since a fault on the device outlasts its case."""

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.rounds, self.deadline = args.rounds, monotonic() + args.budget
        self._command = [sys.executable, "-m", "benchmarks.gpu.worker", *["tiny"] * args.tiny]
        self._worker: Worker | None = None

    def worker(self) -> Worker:
        if not self._worker:
            # With no cache, packed weights stay in memory. They are used once, and take 25 GB.
            child = self.enter_context(spawn(self._command, TILEWRIGHT_CACHE=os.devnull))
            self._worker = Worker(child)
        return self._worker

    def measure(self, case: Case) -> Outcome:
        if monotonic() + case.reserve > self.deadline:
            return Outcome()
        try:
            outcome = self._ask(case)
        except OSError as error:
            late = "the time budget ran out before the case had ended"
            reason = late if monotonic() >= self.deadline else str(error)
            outcome = Outcome(failures=dict.fromkeys(case.contenders, reason))
        if outcome.failures:
            self._worker = None
            try:
                self.close()
            except OSError as error:  # it crashed, and this has its last words
                print(error, file=sys.stderr)
        return outcome

    def _ask(self, case: Case) -> Outcome:
        worker = self.worker()
        seconds = self.deadline - monotonic()
        timer = Timer(seconds, worker.child.kill)
        timer.start()
        try:
            with tempfile.TemporaryDirectory() as folder:
                request = {"title": case.title, "folder": folder, "rounds": self.rounds}
                return Outcome(**worker.ask("measure", **request, seconds=seconds))
        finally:
            timer.cancel()


def measure(args: argparse.Namespace) -> bool:
    """Print and save each case as it ends, then print the table. Returns whether none failed."""
    cases = [case for case in (TINY if args.tiny else FULL) if case.row in ("ceilings", *args.rows)]
    saved, outcomes = results.read(args.gpu_results) if args.save else {}, dict[str, Outcome]()
    with Contest(args) as contest:
        if not (device := contest.worker().ask("device")) and not args.tiny:
            raise SystemExit("PyTorch finds no GPU: --tiny tests the harness without one")
        run = Run.now(len(os.sched_getaffinity(0)), ("torch", "triton", "transformers"))
        run = replace(run, processor=device or "Triton's interpreter")
        run.require_same_machine((old.run for old in saved.values() if old.run), "--gpu-results")
        for case in cases:
            start = monotonic()
            outcomes[case.title] = outcome = replace(contest.measure(case), run=run)
            for name, reason in outcome.failures.items():
                print(f"{case.title}: {name} FAILED: {reason}", flush=True)
            timed = "; ".join(outcome.samples) or "nothing"
            print(f"{case.title}: timed {timed} in {monotonic() - start:.0f} s", flush=True)
            is_whole = outcome.samples.keys() >= set(case.contenders)
            add_limits(case, outcome, tables.bandwidth(outcomes))
            # What is missing here does not replace figures that were saved before.
            if args.save and (is_whole or (outcome.samples and case.title not in saved)):
                saved[case.title] = replace(outcome, failures=dict.fromkeys(outcome.failures, ""))
                results.write(args.gpu_results, saved)
    heading = NO_MEASUREMENT if args.tiny else tables.machine(outcomes)
    print("", heading, "", tables.summary(outcomes, cases), sep="\n")
    return not any(outcome.failures for outcome in outcomes.values())


def add_limits(case: Case, outcome: Outcome, bandwidth: float | None) -> None:
    """Add the times of the rivals that are only a rate."""
    if case.published and outcome.flops:
        outcome.samples[DEEPGEMM] = [outcome.flops / case.published]
    if bandwidth and outcome.bytes and any(goal.rival == BANDWIDTH for goal in case.goals):
        outcome.samples[BANDWIDTH] = [outcome.bytes / bandwidth]
