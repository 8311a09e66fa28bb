"""Mean KL divergence from float32, of Tilewright's precisions and of llama.cpp's Q8_0 and Q4_0.

Both are scored against one file of tokens and log-probabilities, which llama.cpp writes from its
float32 model, and by the same sum. So the tokens, the positions and the reference cannot differ.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from tilewright.engine.logits import divergences, log_softmax

from . import llama_cpp
from .engines import load_tilewright, load_tokenizer
from .home import HOME, MODELS
from .processes import Entrant
from .results import Figure
from .rows import Precision

WINDOWS, WIDTH = 8, 512
SCORED = slice(WIDTH // 2, WIDTH - 1)  # llama.cpp scores only these positions of a window
CHARACTERS = 16 * WINDOWS * WIDTH  # ample to fill the windows
LONG_WIDTH = 4096
FLOOR = -16  # the reference keeps no log-probability below this


def reference(entrant: Entrant, text: str) -> Path:
    """The float32 model's predictions on a text. They are slow to make, so they are kept."""
    text = text[:CHARACTERS]
    key = hashlib.sha256(f"{WINDOWS} {WIDTH} {text}".encode()).hexdigest()[:16]
    path = HOME / "quality" / f"{entrant.model}-{key}.logits"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        source, partial = path.with_suffix(".txt"), path.with_suffix(".partial")
        source.write_text(text)
        float32 = replace(entrant, precision="lossless")
        llama_cpp.write_reference(float32, source, WINDOWS, WIDTH, partial)
        if partial.stat().st_size < 4 * WIDTH:  # llama.cpp stops after the header, with status 0
            raise SystemExit(f"a text needs at least {2 * WIDTH} tokens")
        partial.rename(path)
    return path


def read_reference(path: Path) -> Iterator[tuple[list[int], np.ndarray]]:
    """Each window's tokens, and the log-probabilities at its scored positions."""
    with path.open("rb") as file:
        width, vocabulary, windows = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
        tokens = np.fromfile(file, np.int32, windows * width).reshape(windows, width)
        position = np.dtype(
            [("scale", "f4", 1), ("lowest", "f4", 1), ("steps", "u2", vocabulary + vocabulary % 2)]
        )
        for window in tokens:
            rows = np.fromfile(file, position, SCORED.stop - SCORED.start)
            yield window.tolist(), rows["scale"] * rows["steps"][:, :vocabulary] + rows["lowest"]


def divergence(log_p: np.ndarray, logits: np.ndarray) -> float:
    shifted = logits - logits.max(-1, keepdims=True)
    log_q = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    terms = np.exp(log_p) * (log_p - log_q)
    return float(terms.sum(where=log_p > FLOOR, dtype=np.float64) / len(terms))


def tilewright_divergence(entrant: Entrant, path: Path) -> float:
    loaded = load_tilewright(MODELS / entrant.model, entrant.precision)
    windows = read_reference(path)
    return float(np.mean([divergence(log_p, loaded.logits(ids)[SCORED]) for ids, log_p in windows]))


def llama_cpp_divergence(entrant: Entrant, path: Path) -> float:
    kept = path.with_suffix(f".{llama_cpp.TYPES[entrant.precision]}")
    if not kept.exists():
        kept.write_text(str(llama_cpp.divergence(entrant, path, WIDTH)))
    return float(kept.read_text())


def long_divergences(model: str, name: str, text: str) -> Iterator[Figure]:
    """At the end of one long window, and from our own lossless model.

    The reference's 16 bits are too few for int16.
    """
    ids = load_tokenizer(MODELS / model).encode(text[: 16 * LONG_WIDTH]).ids

    def last_logits(precision: Precision) -> np.ndarray:
        loaded = load_tilewright(MODELS / model, precision)
        return loaded.logits(ids[: min(LONG_WIDTH, loaded.max_context)])[-WIDTH:].copy()

    log_p = log_softmax(last_logits("lossless"))
    for precision in ("int16", "int8", "int8 and int8 KV"):
        kl = float(divergences(log_p, log_softmax(last_logits(precision))).mean())
        yield Figure(model, f"kl:{precision}, long {name}", "tilewright", [kl])


def measure(
    model: str, texts: dict[str, str], engines: Sequence[str], threads: int
) -> Iterator[Figure]:
    for (name, text), precision in product(texts.items(), ("int8", "int4")):
        entrant, row = Entrant("llama.cpp", model, precision, threads), f"kl:{precision}, {name}"
        path = reference(entrant, text)
        if "llama.cpp" in engines:
            yield Figure(model, row, "llama.cpp", [llama_cpp_divergence(entrant, path)])
        if "llama.cpp" in engines and precision == "int4":
            kl = llama_cpp_divergence(replace(entrant, precision="Q4_K_M"), path)
            yield Figure(model, f"kl:Q4_K_M, {name}", "llama.cpp", [kl])
        if "tilewright" in engines:
            yield Figure(model, row, "tilewright", [tilewright_divergence(entrant, path)])
    if "tilewright" in engines:
        yield from long_divergences(model, *next(iter(texts.items())))
