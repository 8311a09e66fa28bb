"""`python -m benchmarks threads`: the same work on 1, 2, 4 and more threads. Needs no network."""

import argparse
import math
import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from tilewright.units import duration

from .. import random_models
from ..processes import Worker, spawn, take_turns
from ..results import Run, save_rows
from ..tables import table
from .scaled import CONFIG, PEER, WORKS

FILE = Path(__file__).with_name("threads.json")
TURN_SECONDS = 0.05


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--save", action="store_true", help="keep the figures, then report")


def measure(args: argparse.Namespace) -> None:
    # The most come first, since they prepare the model for all.
    counts = sorted({args.threads, *(1 << n for n in range(args.threads.bit_length()))})[::-1]
    results, run = {}, asdict(Run.now(args.threads, ("tilewright", "torch")))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        random_models.write(CONFIG, folder)

        def start(engine: str, threads: int) -> Worker:
            command = [sys.executable, "-m", "benchmarks.growth.scaled", engine, folder]
            return Worker(stack.enter_context(spawn(command, TILEWRIGHT_NUM_THREADS=str(threads))))

        workers = {str(count): start("tilewright", count) for count in counts}
        workers[PEER] = start(PEER, args.threads)
        for name in args.rows:
            ready = {key: each for key, each in workers.items() if each.ask("prepare", name=name)}
            calls = math.ceil(TURN_SECONDS / ready["1"].ask("seconds", calls=2))
            samples: dict[str, list[float]] = {}
            for number in range(args.rounds):
                take_turns(ready, number, samples, calls)
            results[name] = {"seconds": samples, "run": run}
            if args.save:
                save_rows(FILE, results)
    print(render(results)["threads"])


def render(results: dict[str, Any]) -> dict[str, str]:
    if not results:
        return {"threads": "No run has been saved."}
    first = next(iter(results.values()))
    run, counts = first["run"], sorted(filter(str.isdigit, first["seconds"]), key=int)
    body = []
    for name, result in results.items():
        seconds = {key: median(each) for key, each in result["seconds"].items()}
        gains = [f"{seconds['1'] / seconds[count]:.1f}x" for count in counts[1:]]
        lead = f"**{seconds[PEER] / seconds[counts[-1]]:.2f}x**" if PEER in seconds else ""
        times = (duration(seconds[count]) for count in ("1", counts[-1]))
        body.append([WORKS[name].title, *times, *gains, lead])
    header = ["work", "on 1", f"on {counts[-1]}", *(f"gain on {n}" for n in counts[1:])]
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    machine = f"{run['processor']}, measured on {run['date'][:10]} with {versions}."
    return {"threads": f"{machine}\n\n{table([*header, 'against PyTorch'], body, labels=1)}"}
