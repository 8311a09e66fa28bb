"""Measure Tilewright beside its peers and the hardware's limits."""

import argparse
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from . import quality, random_llama, speed, tables
from .gemm import command as gemm
from .gemm import results as gemm_results
from .gemm import tables as gemm_tables
from .gemm import tuned
from .home import CHECKOUT, MODELS, RANDOM, TITLES, TRAINED
from .processes import limit_threads
from .results import Figure, Results, Run
from .rows import ENGINES, ROWS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    timing = commands.add_parser("speed", help="measure rates, start-up and memory")
    scoring = commands.add_parser("quality", help="measure KL divergence from float32")
    gemm.add_options(commands.add_parser("gemm", help="measure matrix products"))
    tuned.add_options(commands.add_parser("tuned", help="compare default and tuned GEMM settings"))
    report = commands.add_parser("report", help="rewrite the tables and the chart in the docs")
    commands.add_parser("random-llama", help=f"write the model {RANDOM} (6.4 GB)")

    for command in timing, scoring, report:
        command.add_argument("--results", type=Path, default=CHECKOUT / "benchmarks/results.json")
    for command, models in (timing, TITLES), (scoring, TRAINED):
        command.add_argument("--models", nargs="+", choices=models, default=list(TRAINED))
        command.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
        command.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    timing.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    timing.add_argument("--rounds", type=int, default=3)
    scoring.add_argument("--text", nargs="+", type=Path, help="default: Python's docs and code")
    report.add_argument("--gemm-results", type=Path, default=gemm_results.FILE)
    report.add_argument("--page", type=Path, default=CHECKOUT / "docs/performance.md")
    report.add_argument("--chart", type=Path, default=CHECKOUT / "docs/performance.svg")
    return parser.parse_args()


def figures(args: argparse.Namespace, model: str) -> Iterator[Figure]:
    if args.command == "speed":
        contest = speed.Contest(model, args.engines, args.threads, args.rounds)
        return speed.measure(contest, args.rows)
    texts = {path.stem: path.read_text() for path in args.text or []} or quality.default_texts()
    return quality.measure(model, texts, args.engines, args.threads)


def measure(args: argparse.Namespace) -> None:
    """Merge new figures into the results file, saving each at once, then print the tables."""
    for model in args.models:
        if not (MODELS / model / "hf/config.json").exists():
            remedy = "the random-llama command" if model == RANDOM else "benchmarks/setup.sh"
            raise SystemExit(f"{model} is missing: run {remedy}")
    results = Results.read(args.results) if args.results.exists() else Results()
    run = Run.now(args.threads)
    results.begin(run)
    for model in args.models:
        for figure in figures(args, model):
            results.add(figure, run)
            results.write(args.results)
    print(*filter(None, tables.render(results).values()), sep="\n\n")


def report(args: argparse.Namespace) -> None:
    from . import chart

    results = Results.read(args.results)
    parts = tables.render(results) | gemm_tables.render(gemm_results.read(args.gemm_results))
    args.page.write_text(tables.rewrite(args.page.read_text(), parts))
    chart.draw(results, args.chart)


def main() -> None:
    args = parse()
    if args.command == "random-llama":
        random_llama.write(MODELS / RANDOM / "hf")
    elif args.command == "report":
        report(args)
    else:
        # A stopped worker cannot notice that we have gone, so unwind and end it.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        limit_threads(args.threads)
        {"gemm": gemm.measure, "tuned": tuned.measure}.get(args.command, measure)(args)


if __name__ == "__main__":
    main()
