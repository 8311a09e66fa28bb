"""`python -m benchmarks bridges`: the engines take turns, each stopped while another runs."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from ..processes import Worker, spawn, take_turns
from ..results import Run, save_rows
from ..tables import rate, table
from .work import FRAMEWORKS, MODELS, ROWS, STEPS

FILE = Path(__file__).with_name("results.json")
WORKER = sys.executable, "-m", "benchmarks.bridges.worker"
ENGINES = {"tilewright": "Tilewright", "eager": "eager", "inductor": "Inductor", "frozen": "frozen"}
ROUND_SECONDS = 1.5


def add_options(parser: argparse.ArgumentParser) -> None:
    names = [*ROWS, *FRAMEWORKS]
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    engines = [*ENGINES | STEPS]
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--save", action="store_true", help="keep the figures, then report")


def _contest(name: str, args: argparse.Namespace) -> dict[str, Any]:
    workers, first, usual, samples = {}, {}, [], dict[str, list[float]]()
    with ExitStack() as stack:
        for engine in (engine for engine in ROWS[name].engines if engine in args.engines):
            empty = stack.enter_context(tempfile.TemporaryDirectory())
            caches = dict.fromkeys(("TILEWRIGHT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), empty)
            workers[engine] = Worker(stack.enter_context(spawn([*WORKER, name, engine], **caches)))
            first[engine] = workers[engine].ask("seconds", calls=1)
            usual.append(workers[engine].ask("seconds", calls=1))
        calls = max(round(ROUND_SECONDS / max(usual)), 1)
        for number in range(args.rounds):
            take_turns(workers, number, samples, calls)
        checks = {e: workers[e].ask("check") for e in workers if e != "inductor"}
    return {"seconds": samples, "first": first, "checks": checks}


def measure(args: argparse.Namespace) -> None:
    results = {}
    for name in args.rows:
        if name in FRAMEWORKS:
            with spawn(WORKER) as child:
                result = {"added": Worker(child).ask("overheads", framework=name)}
        else:
            result = _contest(name, args)
        print(name, result, file=sys.stderr)
        results[name] = result | {"run": asdict(Run.now(args.threads, ("tilewright", "torch")))}
        if args.save:
            save_rows(FILE, results)
    print(*render(results).values(), sep="\n\n")


def _steps(result: dict[str, Any]) -> str:
    seconds = {step: median(each) for step, each in result.get("seconds", {}).items()}
    body = [
        [
            title,
            rate(1e3 * seconds[step]),
            f"**{seconds['eager'] / seconds[step]:.2f}x**" if "eager" in seconds else "",
            f"{abs(result['checks'][step]['kl']):.0e}" * (step != "eager"),
        ]
        for step, title in STEPS.items()
        if step in seconds
    ]
    return table(["step", "milliseconds", "gain", "KL from eager"], body, labels=1)


def render(results: dict[str, Any]) -> dict[str, str]:
    results = dict(results)
    steps = _steps(results.pop("migrating", {}))
    speed, costs, gains = [], [], []
    for name in (name for name in ROWS if "tilewright" in results.get(name, {}).get("seconds", ())):
        result, title = results[name], ROWS[name].title
        seconds = {engine: median(each) for engine, each in result["seconds"].items()}
        own, check = seconds["tilewright"], result["checks"]["tilewright"]
        peers = [
            f"{rate(1e3 * seconds[e])} (**{seconds[e] / own:.2f}x**)" if e in seconds else ""
            for e in ("eager", "inductor")
        ]
        frozen = rate(1e3 * seconds["frozen"]) if "frozen" in seconds else ""
        speed.append([title, rate(1e3 * own), *peers, frozen])
        if name in MODELS and len(seconds) == len(ENGINES):
            gains.append([seconds["eager"] / own, seconds["inductor"] / own])
        ours, theirs = (
            result["first"].get(e, 0) - seconds.get(e, 0) for e in ("tilewright", "inductor")
        )
        compiling = f"{ours:.1f}", f"{theirs:.1f} (**{theirs / ours:.1f}x**)" if theirs else ""
        exactness = f"{check['share']:.1%}", str(check["fallbacks"]), f"{check['error']:.0e}"
        costs.append([title, *compiling, *exactness])
    if len(gains) == len(MODELS):
        means = (f"**{geometric_mean(each):.2f}x**" for each in zip(*gains, strict=True))
        speed.insert(len(MODELS), ["geometric mean of these (targets: 1.5x, 1x)", "", *means, ""])
    added = [
        [f"{title}, {mode}", f"{1e6 * seconds:.0f}"]
        for name, title in FRAMEWORKS.items()
        for mode, seconds in results.get(name, {}).get("added", {}).items()
    ]
    header = ["", "compiling, s", "Inductor, s", "time in our kernels", "fallbacks", "error"]
    return {
        "migrating": steps,
        "compiled": table(["milliseconds", *ENGINES.values()], speed, labels=1),
        "compiled-costs": table(header, costs, labels=1),
        "bridges": table(["bridge", "added to a call, microseconds"], added, labels=1),
    }
