"""Measures what each matrix is multiplied by, on sample texts or on what the model writes."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright import lang as tw
from tilewright.api.devices import Device
from tilewright.api.runner import EncoderRunner, Runner
from tilewright.api.sample_texts import FRAGMENTS, INDENTED, SAMPLE_TEXTS
from tilewright.api.text import Tokenizer
from tilewright.engine.sampling import Sampling
from tilewright.ir.paged import PAGE
from tilewright.lang import Tensor, trees
from tilewright.models.base import Encoder, EncoderDecoder, Family, Generator
from tilewright.models.weights import ExactMatrix, Matrix, Weight
from tilewright.progress import Progress

SEQUENCES = 16
LENGTH = PAGE


def page_count(family: Generator) -> int:
    """The KV pages that calibration uses. A source text has its own."""
    return SEQUENCES * (1 + isinstance(family, EncoderDecoder))


@dataclass
class Input:
    """The statistics of one value, by channel, and the matrices that it meets."""

    matrices: tuple[Matrix, ...]
    evens_rows: bool  # whether each row counts the same, however large its values
    weight: float = 0.0
    sums: Any = 0.0
    squares: Any = 0.0

    def add(self, x: np.ndarray) -> None:
        x = x.reshape(-1, x.shape[-1]).astype(float)
        energies = np.square(x).sum(1, keepdims=True)
        weights = 1 / (energies + 1e-12) if self.evens_rows else np.ones_like(energies)
        self.weight += weights.sum()
        self.sums += (weights * x).sum(0)
        self.squares += (weights * np.square(x)).sum(0)


@dataclass(frozen=True)
class _Watched:
    """Stands in for a matrix while the model is traced, and notes its left operand."""

    matrix: Matrix
    values: Any
    readers: dict[Any, list[Matrix]]

    def __rmatmul__(self, x: Tensor) -> Tensor:
        self.readers.setdefault(x.node, []).append(self.matrix)
        product: Tensor = x @ self.values
        return product

    def routed(self, x: Tensor, choices: Tensor) -> Tensor:
        self.readers.setdefault(x.node, []).append(self.matrix)
        return tw.routed_matmul(x, self.values, choices)


class _Observer:
    """Compiles functions so that they also return their matrices' inputs, and adds those up."""

    def __init__(
        self, parameters: Any, values: dict[Weight, Any], device: Device, evens_rows: bool
    ) -> None:
        self._readers: dict[Any, list[Matrix]] = {}
        self._device, self._evens_rows = device, evens_rows
        self.after_step: Callable[[], None] = lambda: None
        self.inputs: list[Input] = []

        def watch(weight: Weight) -> Any:
            if isinstance(weight, Matrix) and not isinstance(weight, ExactMatrix):
                return _Watched(weight, values[weight], self._readers)
            return values[weight]

        self.weights = trees.replace(parameters, Weight, watch)

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        inputs: list[Input] = []

        @functools.wraps(function)
        def revealing(*tensors: Tensor) -> Any:
            self._readers.clear()
            result = function(*tensors)
            if not inputs:
                inputs.extend(
                    Input(tuple(each), self._evens_rows) for each in self._readers.values()
                )
                self.inputs += inputs
            return result, [tw.astype(Tensor(node), "float32") for node in self._readers]

        compiled = self._device.compile(revealing, **options)

        def call(*arrays: np.ndarray) -> Any:
            result, seen = compiled(*arrays)
            for totals, x in zip(inputs, seen, strict=True):
                totals.add(x)
            self.after_step()
            return result

        return call


def calibrate(
    family: Family,
    parameters: Any,
    values: dict[Weight, Any],
    device: Device,
    tokenizer: Tokenizer | None,
    progress: Progress,
) -> list[Input]:
    """A generator's first token has huge activations, and all its output depends on them.

    An encoder's errors are averaged over its tokens instead, so there each row counts the same.
    """
    observer = _Observer(parameters, values, device, evens_rows=isinstance(family, Encoder))
    length = steps = max(min(LENGTH, family.context), 2)
    done = itertools.count(1)
    observer.after_step = lambda: progress("Calibrating", min(next(done), steps), steps)
    if isinstance(family, Encoder):
        encoder = EncoderRunner(family, observer.weights, device, observer.jit)
        texts = _tokenized(
            (*SAMPLE_TEXTS, *FRAGMENTS), family, tokenizer, min(4 * LENGTH, family.context)
        )
        steps = len(texts)
        for ids in texts:
            encoder([ids])
    else:
        assert isinstance(family, Generator)
        if isinstance(family, EncoderDecoder):
            prompts = _tokenized(SAMPLE_TEXTS, family, tokenizer, length - 1)
        else:
            prompts = _openings(family, tokenizer)
            indented = _tokenized(INDENTED, family, tokenizer, length - 1) if tokenizer else []
            prompts[: 2 * len(indented) : 2] = indented
        samplings = [Sampling(temperature=1.0, seed=seed) for seed in range(len(prompts))]
        cache = device.cache_type("int8"), page_count(family)
        runner = Runner(family, observer.weights, *cache, device, observer.jit)
        runner.engine(length).complete(prompts, samplings)
    progress("Calibrating", steps, steps)
    return observer.inputs


def _openings(family: Generator, tokenizer: Tokenizer | None) -> list[list[int]]:
    """Half start as documents do; random tokens lead the others into other topics and scripts."""
    starts = np.random.default_rng(0).integers(family.vocabulary, size=SEQUENCES).tolist()
    first = family.first_token
    if not (isinstance(first, int) and 0 <= first < family.vocabulary):
        return [[token] for token in starts]
    # A model whose every text opens with that token may be lost without it.
    is_needed = (
        tokenizer and family.context > 2 and tokenizer.encode_whole([""], 8)[0][:1] == [first]
    )
    opening = [first] if is_needed else []
    return [[*opening, token] if number % 2 else [first] for number, token in enumerate(starts)]


def _tokenized(
    texts: Sequence[str], family: Family, tokenizer: Tokenizer | None, length: int
) -> list[list[int]]:
    """The texts' ids; or random ones, for a model that takes only ids."""
    if tokenizer is None:
        shape = SEQUENCES, min(length, LENGTH)
        return list(np.random.default_rng(0).integers(family.vocabulary, size=shape).tolist())
    encoded = tokenizer.encode_whole(texts, length)
    return [[token % family.vocabulary for token in ids] for ids in encoded if ids]
