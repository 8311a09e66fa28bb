"""Measure Tilewright beside its peers and the hardware's limits."""

import argparse
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from . import quality, random_models, speed, tables, texts
from .bridges import command as bridges
from .gemm import command as gemm
from .gemm import results as gemm_results
from .gemm import tables as gemm_tables
from .gemm import tuned
from .gpu import command as gpu
from .gpu import results as gpu_results
from .gpu import tables as gpu_tables
from .growth import command as growth
from .growth import threads
from .home import CHECKOUT, LARGE, MODELS, RANDOM, TITLES, TRAINED
from .parallel import command as parallel
from .parallel import tables as parallel_tables
from .processes import limit_threads
from .results import Figure, Results, Run, read_rows
from .rows import ENGINES, GROUPS, ROWS
from .serving import command as serving
from .serving import tables as serving_tables
from .survey import command as survey
from .tools import command as tools
from .training import command as training
from .training import traffic

ROW_SUITES = {
    "serve": serving,
    "train": training,
    "bridges": bridges,
    "parallel": parallel,
    "tools": tools,
    "growth": growth,
    "threads": threads,
}
CHECKED_SUITES = {"gpu": gpu, "survey": survey}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    timing = commands.add_parser("speed", help="measure rates, start-up and memory")
    scoring = commands.add_parser("quality", help="measure KL divergence from float32")
    gemm.add_options(commands.add_parser("gemm", help="measure matrix products"))
    tuned.add_options(commands.add_parser("tuned", help="compare default and tuned GEMM settings"))
    on_gpu = commands.add_parser("gpu", help="measure products and models on a GPU")
    gpu.add_options(on_gpu)
    over_http = commands.add_parser("serve", help="measure the server")
    serving.add_options(over_http)
    learning = commands.add_parser("train", help="measure training and fused chains")
    training.add_options(learning)
    plugging = commands.add_parser("bridges", help="measure torch.compile's back end and bridges")
    bridges.add_options(plugging)
    cutting = commands.add_parser("parallel", help="measure two ranks beside one")
    parallel.add_options(cutting)
    explaining = commands.add_parser("tools", help="check what profile and plan say")
    tools.add_options(explaining)
    growing = commands.add_parser("growth", help="measure jobs at ten times their usual size")
    growth.add_options(growing)
    threads.add_options(commands.add_parser("threads", help="measure on more and more threads"))
    survey.add_options(commands.add_parser("survey", help="time every feature, and sort by gap"))
    commands.add_parser("report", help="rewrite the tables and the chart in the docs")
    writing = commands.add_parser("random", help="write a checkpoint with random weights")
    writing.add_argument("model", choices=RANDOM)

    for name in ("speed", "quality", "report", *CHECKED_SUITES, *ROW_SUITES):
        command = commands.choices[name]
        command.add_argument("--results", type=Path, default=CHECKOUT / "benchmarks/results.json")
        command.add_argument("--gemm-results", type=Path, default=gemm_results.FILE)
        command.add_argument("--gpu-results", type=Path, default=gpu_results.FILE)
        command.add_argument("--page", type=Path, default=CHECKOUT / "docs/performance.md")
        command.add_argument("--chart", type=Path, default=CHECKOUT / "docs/performance.svg")
    for command, models in (timing, TITLES), (scoring, TRAINED):
        usual = [model for model in models if model != LARGE]
        command.add_argument("--models", nargs="+", choices=models, default=usual)
        command.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
        command.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
        command.add_argument("--save", action="store_true", help="keep the figures, then report")
    timing.add_argument("--rows", nargs="+", choices=[*GROUPS, *ROWS], default=list(ROWS))
    timing.add_argument("--rounds", type=int, default=3)
    scoring.add_argument("--text", nargs="+", type=Path, help="default: Python's docs and code")
    return parser.parse_args()


def figures(args: argparse.Namespace, model: str) -> Iterator[Figure]:
    if args.command == "speed":
        contest = speed.Contest(model, args.engines, args.threads, args.rounds)
        return speed.measure(contest, args.rows)
    given = {path.stem: path.read_text() for path in args.text or []}
    chosen = given or {"prose": texts.prose(), "code": texts.code()}
    return quality.measure(model, chosen, args.engines, args.threads)


def measure(args: argparse.Namespace) -> None:
    """Merge new figures into the results, saving each at once if asked, then print their rows."""
    if args.command == "speed":
        args.rows = [row for name in args.rows for row in GROUPS.get(name, [name])]
        args.models = [m for m in args.models if any(m in ROWS[row].models for row in args.rows)]
        if not args.models:
            raise SystemExit("none of these rows is for these models: see benchmarks/rows.py")
    for model in args.models:
        if not (MODELS / model / "hf/config.json").exists():
            remedy = f"python -m benchmarks random {model}"
            raise SystemExit(f"{model} is missing: run {remedy if model in RANDOM else 'setup.sh'}")
    results = Results.read(args.results) if args.results.exists() else Results()
    run = Run.now(args.threads)
    results.begin(run)
    for model in args.models:
        for figure in figures(args, model):
            results.add(figure, run)
            if args.save:
                results.write(args.results)
    print(*filter(None, tables.render(results.rows_of(run)).values()), sep="\n\n")
    if args.save:
        report(args)


def measure_and_check(args: argparse.Namespace) -> None:
    is_right = CHECKED_SUITES[args.command].measure(args)
    if args.save:
        rewrite_page(args)
    if not is_right:
        raise SystemExit("some contenders failed or gave wrong results")


def measure_and_rewrite(args: argparse.Namespace) -> None:
    ROW_SUITES[args.command].measure(args)
    if args.save:
        rewrite_page(args)


def rewrite_page(args: argparse.Namespace) -> None:
    parts = tables.render(Results.read(args.results))
    parts |= gemm_tables.render(gemm_results.read(args.gemm_results))
    parts |= gpu_tables.render(gpu_results.read(args.gpu_results))
    parts |= serving_tables.render(serving_tables.read())
    parts |= training.render(read_rows(training.FILE))
    parts |= bridges.render(read_rows(bridges.FILE))
    parts |= parallel_tables.render(read_rows(parallel.FILE))
    parts |= tools.render(read_rows(tools.FILE))
    parts |= growth.render(read_rows(growth.FILE))
    parts |= threads.render(read_rows(threads.FILE))
    parts |= survey.render(read_rows(survey.FILE))
    parts["traffic"] = traffic.render()
    for page in filter(Path.exists, (args.page, args.page.with_name("migrating.md"))):
        page.write_text(tables.rewrite(page.read_text(), parts))


def report(args: argparse.Namespace) -> None:
    from . import chart

    rewrite_page(args)
    chart.draw(results := Results.read(args.results), args.chart)
    chart.draw_headline(results, args.chart.with_name("headline.svg"))


def main() -> None:
    args = parse()
    if args.command == "random":
        random_models.write(random_models.CONFIGS[args.model], MODELS / args.model / "hf")
    elif args.command == "report":
        report(args)
    else:
        # A stopped worker cannot notice that we have gone, so unwind and end it.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if "threads" in args:
            limit_threads(args.threads)
        commands = {"gemm": gemm.measure, "tuned": tuned.measure}
        commands |= dict.fromkeys(CHECKED_SUITES, measure_and_check)
        commands |= dict.fromkeys(ROW_SUITES, measure_and_rewrite)
        commands.get(args.command, measure)(args)


if __name__ == "__main__":
    main()
