"""The tuned command: how far the untuned default is from what `tw.tune` finds."""

import argparse
import os
import tempfile
import time

from ..tables import rate, table
from .command import positive, shape
from .shapes import random_shapes
from .tables import VERDICTS

NEAR, TARGET = 1.1, 0.9  # the default's time over the tuned one; the share of shapes that are near


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shapes", nargs="+", type=shape, metavar="MxNxK[:NT]", help="in place of random ones")
    add("--random", type=positive, default=20, metavar="COUNT")
    add("--seed", type=int, default=0, help="of the random shapes")
    add("--seconds", type=float, default=180, help="for all shapes together")
    add("--dtype", default="float32")
    add("--precision")
    add("--packed", action="store_true")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)))


def measure(args: argparse.Namespace) -> None:
    """Print each shape as it ends, then the tables. No record is read, and none is left behind."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE"] = cache
        import tilewright as tw
        from tilewright.progress import silent

        shapes, rows, speedups = args.shapes or random_shapes(args.random, args.seed), [], []
        kind = {"dtype": args.dtype, "precision": args.precision, "packed": args.packed}
        deadline = time.perf_counter() + args.seconds
        for done, each in enumerate(sorted(shapes, key=lambda each: each.gflop)):
            seconds = max(deadline - time.perf_counter(), 1) / (len(shapes) - done)
            tuning = tw.tune(str(each), **kind, seconds=seconds, progress=silent)
            (outcome,) = tuning.outcomes
            print(outcome, flush=True)
            if outcome.default and outcome.default_seconds and outcome.seconds:
                print("  default:", *(f"{name}={v}" for name, v in outcome.default.items()))
                rates = (rate(each.gflop / s) for s in (outcome.default_seconds, outcome.seconds))
                rows.append([str(each), outcome.changes, *rates, f"{outcome.speedup:.2f}x"])
                speedups.append(outcome.speedup)

    # A shape that ran out of time has shown nothing, so it does not count as near.
    near = sum(speedup <= NEAR for speedup in speedups)
    header = ["M x N x K", "tuned settings", "default, GFLOP/s", "tuned, GFLOP/s", "gain"]
    verdict = [
        f"shapes whose default is within {NEAR - 1:.0%} of the tuned result",
        f"{near} of {len(shapes)}",
        f"{TARGET:.0%}",
        VERDICTS[near >= TARGET * len(shapes)],
    ]
    summary = table(["figure", "measured", "target", "met"], [verdict], labels=4)
    print("", table(header, rows), summary, tuning.predictor_report, sep="\n\n")
