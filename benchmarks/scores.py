"""What a timed run's outputs are worth, so that no rate stands without its accuracy."""

import hashlib
import json
from dataclasses import replace
from typing import Any

import numpy as np

from . import processes, texts
from .home import HOME, MODELS
from .processes import Entrant
from .rows import Answer, Embedding, Translation, Workload

COPIED_RUN = 4  # tokens


def score(entrant: Entrant, work: Workload, outputs: Any) -> float | None:
    match work:
        case Embedding():
            return worst_cosine(np.array(outputs), np.array(reference(entrant, work)))
        case Translation():
            pairs = zip(outputs, reference(entrant, work), strict=True)
            return float(np.mean([ours == theirs for ours, theirs in pairs]))
        case Answer():
            return copied(*outputs)
    return None


def reference(entrant: Entrant, work: Embedding | Translation) -> Any:
    """The outputs of transformers in float32. They are slow to make, so they are kept."""
    inputs = json.dumps(texts.inputs(MODELS / entrant.model, work))
    key = hashlib.sha256(inputs.encode()).hexdigest()[:16]
    path = HOME / "quality" / f"{entrant.model}-{key}.json"
    if not path.exists():
        engine = "sentence-transformers" if isinstance(work, Embedding) else "transformers"
        with processes.start(replace(entrant, engine=engine, precision="lossless")) as worker:
            outputs = worker.rates(work)["outputs"]
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(outputs))
    return json.loads(path.read_text())


def worst_cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())


def copied(prompt: list[int], answer: list[int]) -> float:
    """The share of the answer's runs of four tokens that are also in the prompt."""

    def runs(ids: list[int]) -> list[tuple[int, ...]]:
        return [tuple(ids[at : at + COPIED_RUN]) for at in range(len(ids) - COPIED_RUN + 1)]

    known = set(runs(prompt))
    return float(np.mean([run in known for run in runs(answer)]))
