"""Each target beside its measurement."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import geometric_mean

from .results import FLOAT16, Record
from .shapes import FEW_ROWS, STANDARD
from .suites import PEAK_ROWS, Match, Suite

TITLES = {"tw": "Tilewright dense", "numpy": "NumPy", "torch": "PyTorch", "scipy": "SciPy"}
TITLES |= {"onednn": "oneDNN", "ort": "ONNX Runtime"}


@dataclass(frozen=True)
class Finding:
    work: str
    figure: str
    measured: str
    target: str = ""
    met: bool | None = None


def findings(name: str, suite: Suite, record: Record) -> Iterator[Finding]:
    for match in suite.matches:
        yield from ratios(match, record)
        if suite.peak_share:
            yield from peak_shares(match, record, suite.peak_share)
        if suite.errors:
            yield from errors(match, record, FLOAT16 if suite.float16 else match.rivals[0])
    if failed := [who for outcome in record.outcomes for who in outcome.failures]:
        who = ", ".join(dict.fromkeys(failed))
        yield Finding(name, "failed or wrong, and left out", f"{len(failed)} ({who})", "0", False)


def ratios(match: Match, record: Record) -> Iterator[Finding]:
    def at_least(figure: str, value: float, target: float | None, note: str = "") -> Finding:
        if target is None:
            return Finding(match.title, figure, f"{value:.2f}x{note}")
        return Finding(match.title, figure, f"{value:.2f}x{note}", f"{target:g}x", value >= target)

    found = {o.shape: ratio for o in record.outcomes if (ratio := o.ratio(match))}
    if not found:
        return
    rivals = ", ".join(dict.fromkeys(TITLES[name.split("-")[0]] for name in match.rivals))
    worst = min(found, key=found.__getitem__)
    under = sum(ratio < match.worst for ratio in found.values())
    note = f" at {worst}" + (f"; {under} of {len(found)} under" if len(found) > 1 else "")
    yield at_least(f"worst against {rivals}", found[worst], match.worst, note)
    if match.few_rows and (few := [shape for shape in found if shape.m in FEW_ROWS]):
        worst = min(few, key=found.__getitem__)
        under = sum(found[shape] < match.few_rows for shape in few)
        note = f" at {worst}; {under} of {len(few)} under"
        yield at_least("worst with 2 to 16 rows", found[worst], match.few_rows, note)
    if len(found) > 1:
        yield at_least("geometric mean", geometric_mean(found.values()), match.mean)


def peak_shares(match: Match, record: Record, target: float) -> Iterator[Finding]:
    """A random shape may have many rows and almost no work, so the standard ones go first."""
    shares = {
        outcome.shape: outcome.rates[match.ours] / record.peak
        for outcome in record.outcomes
        if record.peak and outcome.shape.m >= PEAK_ROWS and match.ours in outcome.rates
    }
    for title, standard in ("standard", True), ("other", False):
        if group := [shape for shape in shares if (shape in STANDARD) == standard]:
            worst, best = (pick(group, key=shares.__getitem__) for pick in (min, max))
            figure = f"of the FMA peak, {title} shapes of {PEAK_ROWS} rows and up"
            measured = f"{shares[worst]:.0%} at {worst}; best {shares[best]:.0%}"
            yield Finding(match.title, figure, measured, f"{target:.0%}", shares[worst] >= target)


def errors(match: Match, record: Record, other: str) -> Iterator[Finding]:
    """Our error beside another, on the shape where it compares worst."""
    found = [o.errors for o in record.outcomes if match.ours in o.errors and o.errors.get(other)]
    if not found:
        return
    worst = max(found, key=lambda errors: errors[match.ours] / errors[other])
    ours, theirs = worst[match.ours], worst[other]
    if other == FLOAT16:
        target = f"{theirs:.2e} (float16 inputs)"
        yield Finding(match.title, "worst relative error", f"{ours:.2e}", target, ours <= theirs)
    else:
        yield Finding(match.title, "relative error", f"{ours:.2e}; by default {theirs:.2e}")
