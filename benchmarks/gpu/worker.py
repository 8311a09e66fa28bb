"""Measures cases in a process of its own, which can be replaced after a fault on the device."""

import gc
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from ..worker import Requests, serve
from .cases import FULL, TINY, Case
from .results import Outcome
from .timing import ON_GPU, Entrant, Field

IS_TINY = sys.argv[1:] == ["tiny"]


def set_up(case: Case, folder: Path) -> Field:
    if case.kind in ("decode", "encode"):
        from . import models  # late, so that the products do not wait for transformers

        return getattr(models, case.kind)(folder, **case.settings)
    from . import products

    return getattr(products, case.kind)(**case.settings)


@contextmanager
def blamed(outcome: Outcome, *names: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        outcome.failures |= dict.fromkeys(names, traceback.format_exc())


def contest(case: Case, folder: Path, rounds: int, deadline: float) -> Outcome:
    outcome, entrants = Outcome(), dict[str, Entrant]()
    with blamed(outcome, *case.contenders):
        field = set_up(case, folder)
    if outcome.failures:
        return outcome
    outcome.flops, outcome.bytes = field.flops, field.bytes
    for name in case.contenders:
        if monotonic() + case.reserve <= deadline:
            with blamed(outcome, name):
                entrants[name] = field.enter(name)
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    for number in range(rounds):
        for name in list(entrants)[:: -1 if number % 2 else 1]:
            if name not in outcome.failures:
                with blamed(outcome, name):
                    samples[name].append(entrants[name].turn())
    outcome.samples = {name: each for name, each in samples.items() if name not in outcome.failures}
    outcome.python = {name: each.python for name, each in entrants.items() if each.python}
    return outcome


def measure(title: str, folder: str, rounds: int, seconds: float) -> dict[str, Any]:
    (case,) = (case for case in (TINY if IS_TINY else FULL) if case.title == title)
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    with torch.no_grad():
        return asdict(contest(case, Path(folder), rounds, monotonic() + seconds))


def load() -> Requests:
    os.environ["TRITON_INTERPRET"] = "0" if ON_GPU else "1"  # before Triton is first imported
    name = torch.cuda.get_device_name if ON_GPU else lambda: None
    return {"device": name, "measure": measure}


if __name__ == "__main__":
    serve(load)
