"""The server's results as Markdown tables."""

import json
from collections.abc import Iterator
from statistics import median
from typing import Any

from ..home import CHECKOUT, TITLES
from ..tables import rate, table
from .loads import CLIENTS, EMBEDDING_CLIENTS, METHODS

FILE = CHECKOUT / "benchmarks/serving/results.json"
Results = dict[str, Any]


def read() -> Results:
    return dict(json.loads(FILE.read_text())) if FILE.exists() else {}


def _rows(results: Results, row: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for model, title in TITLES.items():
        if entry := results.get(f"{row} {model}"):
            yield title, entry["figures"]


def _against_llama(results: Results) -> str:
    body = []
    for title, figures in _rows(results, "mixed"):
        for method in METHODS:
            cells = [title, method]
            for kind, best, show in (("rate", max, rate), ("first token", min, "{:.2f}".format)):
                own = median(figures[f"{method}/{kind}/tilewright"])
                peer = best(median(v) for k, v in figures.items() if f"{method}/{kind}/llama" in k)
                cells += [show(own), show(peer), f"**{own / peer:.2f}x**"]
            body.append(cells)
    header = ["model", f"{CLIENTS} clients", "tokens/s", "llama.cpp", "ratio (target 3x)"]
    return table([*header, "99% first token, s", "llama.cpp", "ratio (target 0.5x)"], body)


def _against_python(results: Results) -> str:
    def cells(figures: dict[str, Any], prefix: str, target: float) -> list[str]:
        own, direct = (median(figures[prefix + side]) for side in ("server", "python"))
        return [rate(own), rate(direct), f"**{own / direct:.0%}**", f"{target:.0%}"]

    body = [
        [title, f"{count} streaming, tokens/s", *cells(figures, f"{count}/", 0.85)]
        for title, figures in _rows(results, "streaming")
        for count in (1, CLIENTS)
    ]
    for title, figures in _rows(results, "embedding"):
        work = f"{EMBEDDING_CLIENTS} with one text each, texts/s"
        body.append([title, work, *cells(figures, "", 0.7)])
    return table(["model", "clients", "server", "in process", "share", "target"], body)


def _repeated(results: Results) -> str:
    body = []
    for title, figures in _rows(results, "repeated"):
        first, again = (1000 * median(figures[name]) for name in ("first", "again"))
        ratio = f"**{first / again:.0f}x**"
        body.append([title, f"{first:,.0f}", f"{again:,.0f}", ratio, "10x"])
    return table(["model", "first token, ms", "with the prompt cached", "ratio", "target"], body, 1)


def _overload(results: Results) -> str:
    body = []
    for title, figures in _rows(results, "overload"):
        counts = dict(figures["counts"])
        named = [counts.pop(name, 0) for name in ("200", "embedded", "429", "hung up", "wrong")]
        numbers = figures["seconds"], *named, sum(counts.values()), figures["preemptions"]
        resident = figures["resident"]
        memory = f"{resident[0]}, {resident[len(resident) // 2]}, {resident[-1]}"
        body.append([title, *(f"{n:,.0f}" for n in (*numbers, figures["pages"])), memory])
    header = ["model", "seconds", "answered", "embedded", "429", "hung up", "wrong", "other status"]
    return table([*header, "preemptions", "pages left in use", "MiB early, midway, last"], body, 1)


def render(results: Results) -> dict[str, str]:
    return {
        "serve-mixed": _against_llama(results),
        "serve-overhead": _against_python(results),
        "serve-prefix": _repeated(results),
        "serve-overload": _overload(results),
    }
