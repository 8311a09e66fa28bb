"""`python -m benchmarks parallel`: the contenders take turns, each stopped while another runs."""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import random_models
from ..gpu.cases import LLAMA_1B
from ..home import MODELS
from ..processes import Worker, limit_threads, spawn, take_turns
from ..results import Run, save_rows
from . import tables
from .work import INFERENCE, TRAINING

FILE = Path(__file__).with_name("results.json")
WORKER = sys.executable, "-m", "benchmarks.parallel.worker"
ROUND_SECONDS = 2


def add_options(parser: argparse.ArgumentParser) -> None:
    names = [*TRAINING, *INFERENCE]
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--save", action="store_true", help="keep the figures, then report")


class Ranks:
    """Workers that are asked together. "apart" is two that never exchange anything."""

    def __init__(self, stack: ExitStack, name: str, kind: str) -> None:
        job = {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "1" if kind in ("one", "apart") else "2"}
        job["TILEWRIGHT_RANKS_FILE"] = f"{stack.enter_context(tempfile.TemporaryDirectory())}/ranks"
        ranks = {"one": "0", "apart": "00"}.get(kind, "01")
        children = [stack.enter_context(spawn([*WORKER, name, kind], RANK=r, **job)) for r in ranks]
        self._threads = stack.enter_context(ThreadPoolExecutor(2))
        self._workers = list(self._threads.map(Worker, children))

    def ask(self, request: str, **arguments: object) -> Any:
        answers = list(self._threads.map(lambda w: w.ask(request, **arguments), self._workers))
        return max(answers) if request == "seconds" else answers[0]


def _rounds(workers: dict[str, Any], rounds: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {}
    take_turns(workers, 0, {}, 1)
    calls = max(round(ROUND_SECONDS / next(iter(workers.values())).ask("seconds", calls=1)), 1)
    for number in range(rounds):
        take_turns(workers, number, samples, calls)
    return samples


def _training(name: str, rounds: int) -> dict[str, Any]:
    with ExitStack() as stack:
        workers = {kind: Ranks(stack, name, kind) for kind in TRAINING[name].contenders}
        return {
            "seconds": _rounds(workers, rounds),
            "times": workers["apart"].ask("times"),
            "link": workers["data_parallel"].ask("link"),
        }


def _inference(name: str, rounds: int) -> dict[str, Any]:
    if INFERENCE[name].model == "llama-1b" and not (MODELS / "llama-1b/hf/config.json").exists():
        random_models.write(LLAMA_1B, MODELS / "llama-1b/hf")
    with ExitStack() as stack:
        workers = {
            kind: Worker(
                stack.enter_context(spawn([*WORKER, name, ranks], TILEWRIGHT_NUM_THREADS=n))
            )
            for kind, (ranks, n) in {"1": "11", "2": "21", "threads": "12"}.items()
        }
        seconds = _rounds(workers, rounds)
        memory = {ranks: worker.ask("memory") for ranks, worker in workers.items()}
    return {"seconds": seconds, "memory": memory}


def measure(args: argparse.Namespace) -> None:
    limit_threads(1)
    results = {}
    for name in args.rows:
        result = (_training if name in TRAINING else _inference)(name, args.rounds)
        print(name, result, file=sys.stderr)
        results[name] = result | {"run": asdict(Run.now(1, ("tilewright", "torch")))}
        if args.save:
            save_rows(FILE, results)
    print(*tables.render(results).values(), sep="\n\n")
