"""GEMM results as progress lines and Markdown tables."""

from ..tables import rate, table
from .results import FLOAT16, Outcome, Record
from .shapes import STANDARD
from .suites import SUITES, Suite
from .summary import findings

COLUMNS = {
    "float32": ("plain-float32", 0),
    "float64": ("plain-float64", 0),
    "packed float32": ("packed", 0),
    "int8, float32 input": ("int8", 0),
    "int8, exact": ("int8", 1),
    "packed int16": ("int16", 1),
}
VERDICTS = {True: "yes", False: "**no**", None: ""}


def line(suite: Suite, outcome: Outcome) -> str:
    parts = [f"{outcome.shape!s:<17}"]
    parts += [f"{name} {value:6.4g}" for name, value in outcome.rates.items()]
    parts += [f"{ratio:5.2f}x" for match in suite.matches if (ratio := outcome.ratio(match))]
    shown = [name for name in outcome.errors if name.startswith(("tw", FLOAT16))]
    parts += [f"{name} error {outcome.errors[name]:.2e}" for name in shown]
    parts += [f"{name} FAILED: {reason}" for name, reason in outcome.failures.items()]
    return "  ".join(parts)


def machine(records: dict[str, Record]) -> str:
    if not records:
        return ""
    run = max((record.run for record in records.values()), key=lambda run: run.date)
    dates = " and ".join(sorted({record.run.date[:10] for record in records.values()}))
    lines = [f"{run.threads} threads of {run.processor}, measured on {dates}."]
    lines += [f"FMA peak: {r.peak:,.0f} GFLOP/s in float32." for r in records.values() if r.peak]
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    return "\n".join([*lines, f"Versions: {versions}."])


def summary(records: dict[str, Record]) -> str:
    body: list[list[str]] = []
    previous = ""
    for name, suite in SUITES.items():
        for found in findings(name, suite, records[name]) if name in records else ():
            work, previous = "" if found.work == previous else found.work, found.work
            body.append([work, found.figure, found.measured, found.target, VERDICTS[found.met]])
    return table(["work", "figure", "measured", "target", "met"], body, labels=5)


def shapes(records: dict[str, Record]) -> str:
    """Our rate and the fastest peer's on the standard shapes."""
    columns = {}
    for title, (name, index) in COLUMNS.items():
        if name in records:
            match = SUITES[name].matches[index]
            pairs = {
                o.shape: (o.rates.get(match.ours), o.fastest(match.rivals))
                for o in records[name].outcomes
            }
            columns[title] = {
                shape: " / ".join(rate(value) if value else "-" for value in pair)
                for shape, pair in pairs.items()
            }
    body = [[str(s), *(cells.get(s, "") for cells in columns.values())] for s in STANDARD]
    text = table(["M x N x K", *columns], [row for row in body if any(row[1:])], labels=1)
    return text and f"{text}\n\nEach cell is Tilewright / the fastest peer, in GFLOP/s or GOP/s."


def render(records: dict[str, Record]) -> dict[str, str]:
    return {f"gemm-{part.__name__}": part(records) for part in (machine, summary, shapes)}
