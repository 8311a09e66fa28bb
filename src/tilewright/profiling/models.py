"""`tilewright profile MODEL`: a profile of each kind of step that a model takes."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilewright.api.bench import PLAIN, random_ids
from tilewright.api.model import Model
from tilewright.backends.devices import open_gpu
from tilewright.errors import InputError
from tilewright.profiling.document import Block, Heading, Report
from tilewright.profiling.profiles import Profile, provenance
from tilewright.profiling.recording import Recorder
from tilewright.profiling.timeline import save_timeline
from tilewright.progress import Progress, silent
from tilewright.tuning import machine
from tilewright.units import counted

SECONDS, MOST_RUNS = 1.0, 20  # for each kind of step
PROMPT = 256
SHARED = "Other programs took the cores meanwhile, so the bounds and the advice may be wrong."


@dataclass(repr=False)
class ModelProfile(Report):
    model: str
    precision: str | None
    parts: list[Profile]

    @property
    def title(self) -> str:
        return f"{self.model}, {self.precision or 'lossless'}, on {self.parts[0].hardware.name}"

    def blocks(self) -> Iterator[Block]:
        for part in self.parts:
            yield Heading(part.name)
            yield from part.findings()
        yield from provenance()

    def as_dict(self) -> dict[str, Any]:
        parts = [part.as_dict() for part in self.parts]
        return {"model": self.model, "precision": self.precision, "parts": parts}

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """The last calls of each part."""
        save_timeline([call for part in self.parts for call in part.calls[-8:]], path)


def profile_model(
    model: Model,
    prompt: int | None = None,
    new_tokens: int = 32,
    batch: int = 1,
    metric: str = "time",
    progress: Progress = silent,
) -> ModelProfile:
    """On random token ids, greedily and with no drafts. An encoder only reads its `prompt`."""
    steps = new_tokens if "generate" in model.abilities else 0
    prompt = min(PROMPT, model.max_context // 2) if prompt is None else prompt
    for name, count in {"prompt": prompt, "new tokens": new_tokens, "batch": batch}.items():
        if count < 1:
            raise InputError(f"the {name} must be positive, not {count}")
    if (length := prompt + steps + bool(steps)) > model.max_context:
        raise InputError(
            f"the prompt and any new tokens need {length:,} places, "
            f"but the model's context holds {model.max_context:,}"
        )
    reading, decoding = Recorder(metric), Recorder(metric)
    progress("Measuring", 0, 2)
    hardware = machine.measure(open_gpu(model.device))
    progress("Measuring", 1, 2)
    texts = f"{counted(batch, 'prompt' if steps else 'text')} of {counted(prompt, 'token')}"
    vocabulary = model.engine.vocabulary if steps else model.encoder.family.vocabulary

    def read(seed: int) -> None:
        ids = random_ids(vocabulary, batch, prompt, seed)  # new ones, or their pages are reused
        with reading:
            if steps:
                model.generate(ids, **PLAIN | {"max_new_tokens": 1})
            else:
                model.encoder(ids, first_only="embed" not in model.abilities)

    def decode(seed: int) -> None:
        with decoding:
            ids = random_ids(vocabulary, batch, prompt, -1 - seed)
            # The first sequence has to last until the last one has been read.
            count = min(
                1 + steps + batch * prompt // PROMPT * (batch > 1), model.max_context - prompt
            )
            model.generate(ids, **PLAIN | {"max_new_tokens": count})

    read(0)  # which pays for page faults
    reading = Recorder(metric)
    _repeat(read)
    parts = [replace(reading.report(), name=f"Reading {texts}")]
    if steps:
        _repeat(decode)
        calls = (heard.call.sizes for _, heard in decoding.latest())
        most = max(sizes["rows"] for sizes in calls if sizes["rows"] == sizes["outputs"])
        part = decoding.report(lambda sizes: sizes["rows"] == sizes["outputs"] == most)
        name = f"Decoding {counted(most, 'sequence')} of {counted(prompt, 'token')}"
        parts.append(replace(part, name=name))
    if not hardware.is_gpu and (hardware.was_busy or machine.is_busy()):
        for part in parts:
            part.notes.append(SHARED)
    progress("Measuring", 2, 2)
    return ModelProfile(model.name, model.precision, parts)


def _repeat(run: Callable[[int], None]) -> None:
    deadline = time.perf_counter() + SECONDS
    for number in range(1, MOST_RUNS):
        run(number)
        if time.perf_counter() > deadline:
            break
