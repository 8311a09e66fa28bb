"""`python -m benchmarks serve`."""

import argparse
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from ..engines import load_tilewright
from ..home import MODELS, SMOLLM
from ..processes import Entrant
from ..results import LLAMA_CPP, Run
from . import loads, overload, servers, tables

ROWS = "mixed", "streaming", "repeated", "embedding", "overload"
Samples = Iterator[tuple[str, float]]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=SMOLLM, default=["smollm2-135m"])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=600, help="of overload")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--save", action="store_true", help="keep the figures, then report")


def _own(model: str) -> Any:
    return load_tilewright(MODELS / model, "int8")


def _in_turn(contenders: list[Any], turn: int) -> list[Any]:
    return contenders[:: -1 if turn % 2 else 1]


def _mixed(model: str, args: argparse.Namespace) -> Samples:
    with ExitStack() as stack:
        entrant = Entrant("llama.cpp", model, "int8", args.threads)
        context = loads.LONGEST_PROMPT + loads.LONGEST_ANSWER + 256
        contenders = {"tilewright": stack.enter_context(servers.tilewright([model]))}
        for flash in ("on", "off"):
            peer = servers.llama(entrant, loads.CLIENTS, context, flash)
            contenders[f"llama.cpp, flash attention {flash}"] = stack.enter_context(peer)
        for turn in range(args.rounds):
            for method in loads.METHODS:
                for name in _in_turn(list(contenders), turn):
                    with contenders[name].awake() as port:
                        figures = loads.mixed(port, model, method, turn)
                    yield from ((f"{method}/{kind}/{name}", x) for kind, x in figures.items())


def _streaming(model: str, args: argparse.Namespace) -> Samples:
    loaded = _own(model)
    with servers.tilewright([model]) as server:
        for turn in range(3 * args.rounds):
            for count in (1, loads.CLIENTS):
                for side in _in_turn(["server", "python"], turn):
                    if side == "python":
                        yield (
                            f"{count}/python",
                            loads.streaming_in_process(loaded, model, count, turn),
                        )
                        continue
                    with server.awake() as port:
                        yield f"{count}/server", loads.streaming(port, model, count, turn)


def _repeated(model: str, args: argparse.Namespace) -> Samples:
    with servers.tilewright([model]) as server, server.awake() as port:
        for turn in range(3 * args.rounds):
            yield from zip(("first", "again"), loads.repeated(port, model, turn), strict=True)


def _embedding(model: str, args: argparse.Namespace) -> Samples:
    loaded = _own(model)
    with servers.tilewright([model]) as server:
        for turn in range(3 * args.rounds):
            for side in _in_turn(["server", "python"], turn):
                if side == "python":
                    yield side, loads.embedding_in_process(loaded)
                    continue
                with server.awake() as port:
                    yield side, loads.embedding(port)


def _figures(row: str, model: str, args: argparse.Namespace) -> dict[str, Any]:
    if row == "overload":
        return overload.measure(model, _own(model), _own("minilm"), args.seconds)
    samples = {
        "mixed": _mixed,
        "streaming": _streaming,
        "repeated": _repeated,
        "embedding": _embedding,
    }
    figures = defaultdict(list)
    for name, value in samples[row](model, args):
        figures[name].append(float(f"{value:.4g}"))
    return figures


def measure(args: argparse.Namespace) -> None:
    warnings.filterwarnings("ignore", "cut ")
    run, new = Run.now(args.threads, ["tilewright", "uvicorn", LLAMA_CPP]), {}
    for row in args.rows:
        for model in ["minilm"] if row == "embedding" else args.models:
            new[f"{row} {model}"] = {"run": asdict(run), "figures": _figures(row, model, args)}
    print(*filter(None, tables.render(new).values()), sep="\n\n")
    if args.save:
        rows = tables.read() | new
        run.require_same_machine((Run(**row["run"]) for row in rows.values()), "no --save")
        lines = (f'"{name}": {json.dumps(row)}' for name, row in rows.items())
        tables.FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
