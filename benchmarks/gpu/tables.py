"""GPU results as Markdown."""

from collections.abc import Sequence

from ..gemm.tables import VERDICTS
from ..tables import rate, table
from .cases import COPY, CUBLAS, FULL, Case, Goal
from .results import Outcome


def bandwidth(outcomes: dict[str, Outcome]) -> float | None:
    ceilings = outcomes.get("ceilings", Outcome())
    return ceilings.bytes / seconds if (seconds := ceilings.seconds(COPY)) else None


def machine(outcomes: dict[str, Outcome]) -> str:
    if not (runs := [outcome.run for outcome in outcomes.values() if outcome.run]):
        return "**Nothing has been measured on a GPU yet.** The table has only the targets."
    run = max(runs, key=lambda run: run.date)
    dates = " and ".join(sorted({run.date[:10] for run in runs}))
    lines = [f"{run.processor} with {run.threads} cores, measured on {dates}."]
    if copied := bandwidth(outcomes):
        lines.append(f"A device copy moves {copied / 1e9:,.0f} GB/s, read and written.")
    if (ceilings := outcomes.get("ceilings")) and (seconds := ceilings.seconds(CUBLAS)):
        lines.append(f"cuBLAS reaches {ceilings.flops / seconds / 1e12:,.0f} TFLOP/s in bfloat16.")
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    return "\n".join([*lines, f"Versions: {versions}."])


def figure(case: Case, outcome: Outcome, name: str) -> str:
    if not (seconds := outcome.seconds(name)):
        return "**failed**" if name in outcome.failures else "skipped"
    values = {
        "TFLOP/s": outcome.flops / seconds / 1e12,
        "tokens/s": 1 / seconds,
        "µs": seconds * 1e6,
    }
    return f"{rate(values[case.unit])} {case.unit}"


def line(case: Case, goal: Goal, outcome: Outcome | None) -> list[str]:
    labels = [case.title, goal.ours, goal.rival, f"{goal.ratio:g}x"]
    if outcome is None:
        return [*labels, "unmeasured", "", "", "", ""]
    ours, theirs = outcome.seconds(goal.ours), outcome.seconds(goal.rival)
    verdict = ["", ""]
    if ours and theirs:
        verdict = [f"**{theirs / ours:.2f}x**", VERDICTS[theirs / ours >= goal.ratio]]
    python = rate(outcome.python[goal.ours] * 1e6) if goal.ours in outcome.python else ""
    figures = (figure(case, outcome, name) for name in (goal.ours, goal.rival))
    return [*labels, *verdict, *figures, python]


def summary(outcomes: dict[str, Outcome], cases: Sequence[Case] = FULL) -> str:
    body = [
        line(case, goal, outcomes.get(case.title))
        for case in cases
        if case.row != "ceilings"
        for goal in case.goals
    ]
    header = "work", "ours", "against", "target", "measured", "met", "Tilewright", "rival"
    return table([*header, "Python, µs a call"], body, labels=3)


def render(outcomes: dict[str, Outcome]) -> dict[str, str]:
    return {f"gpu-{part.__name__}": part(outcomes) for part in (machine, summary)}
