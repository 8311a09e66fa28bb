"""Measures what each matrix is multiplied by: on the user's text, or on what the model writes."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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

Matrices = tuple[Matrix, ...]
Listener = Callable[[Matrices, np.ndarray], None]
"""Is given the matrices that share an input, and some rows of it."""


def page_count(family: Generator) -> int:
    """The KV pages that calibration uses. A source text has its own."""
    return SEQUENCES * (1 + isinstance(family, EncoderDecoder))


@dataclass
class Input:
    """The statistics of one value, by channel."""

    evens_rows: bool  # whether each row counts the same, however large its values
    weight: float = 0.0
    sums: Any = 0.0
    squares: Any = 0.0

    def add(self, x: np.ndarray) -> None:
        x = x.astype(float)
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


class Sample(NamedTuple):
    ids: list[int]
    decoder_ids: list[int] | None = None


class Observed:
    """A model whose functions also return their matrices' inputs, for its `listener`."""

    def __init__(
        self,
        family: Family,
        parameters: Any,
        values: dict[Weight, Any],
        device: Device,
        tokenizer: Tokenizer | None,
        cache_type: str,
    ) -> None:
        self.listener: Listener = lambda matrices, x: None
        self._family, self._device, self._tokenizer = family, device, tokenizer
        self._readers: dict[Any, list[Matrix]] = {}
        self._after_step: Callable[[], None] = lambda: None

        def watch(weight: Weight) -> Any:
            if isinstance(weight, Matrix) and not isinstance(weight, ExactMatrix):
                return _Watched(weight, values[weight], self._readers)
            return values[weight]

        weights = trees.replace(parameters, Weight, watch)
        if isinstance(family, Encoder):
            self._encoder = EncoderRunner(family, weights, device, self._jit)
        else:
            assert isinstance(family, Generator)
            cache = cache_type, page_count(family)
            self._runner = Runner(family, weights, *cache, device, self._jit)

    def read(self, sample: Sample) -> np.ndarray:
        """The logits after each token, or an encoder's result for each."""
        if isinstance(self._family, Encoder):
            return self._encoder([sample.ids])
        return self._runner.engine(self._family.context).logits(*sample)

    def survey(
        self,
        texts: Sequence[list[int]] | None,
        progress: Progress,
        count: int = SEQUENCES,
        length: int | None = None,
    ) -> list[Sample]:
        """Go through the user's texts; or without any, write `count` of its own of that length."""
        family, tokenizer = self._family, self._tokenizer
        if isinstance(family, Encoder) and texts is None:
            longest = min(4 * LENGTH, family.context)
            texts = _tokenized((*SAMPLE_TEXTS, *FRAGMENTS), family, tokenizer, longest)
        if texts is not None and not isinstance(family, EncoderDecoder):
            for done, ids in enumerate(texts, 1):
                self.read(Sample(ids))
                progress("Calibrating", done, len(texts))
            return list(map(Sample, texts))

        assert isinstance(family, Generator)
        length = max(min(length or LENGTH, family.context), 2)
        if isinstance(family, EncoderDecoder):
            prompts = texts or _tokenized(SAMPLE_TEXTS, family, tokenizer, length - 1)
            prompts = [ids[:length] for ids in prompts]
        else:
            prompts = _openings(family, tokenizer, count)
            indented = _tokenized(INDENTED, family, tokenizer, length - 1) if tokenizer else []
            prompts[: 2 * len(indented) : 2] = indented
        # The pages hold only so many at a time.
        steps = length * -(-len(prompts) * -(-length // PAGE) // SEQUENCES)
        taken = itertools.count(1)
        self._after_step = lambda: progress("Calibrating", min(next(taken), steps), steps)
        samplings = [Sampling(temperature=1.0, seed=seed) for seed in range(len(prompts))]
        written = self._runner.engine(length).complete(prompts, samplings)
        self._after_step = lambda: None
        progress("Calibrating", steps, steps)
        if isinstance(family, EncoderDecoder):
            return [
                Sample(ids, [family.start_token, *new])
                for ids, new in zip(prompts, written, strict=True)
            ]
        return [Sample(ids + new) for ids, new in zip(prompts, written, strict=True)]

    def _jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        groups: list[Matrices] = []

        @functools.wraps(function)
        def revealing(*tensors: Tensor) -> Any:
            self._readers.clear()
            result = function(*tensors)
            groups[:] = map(tuple, self._readers.values())
            return result, [tw.astype(Tensor(node), "float32") for node in self._readers]

        compiled = self._device.compile(revealing, **options)

        def call(*arrays: np.ndarray) -> Any:
            result, seen = compiled(*arrays)
            for matrices, x in zip(groups, seen, strict=True):
                self.listener(matrices, x.reshape(-1, x.shape[-1]))
            self._after_step()
            return result

        return call


def _openings(family: Generator, tokenizer: Tokenizer | None, count: int) -> list[list[int]]:
    """Half start as documents do; random tokens lead the others into other topics and scripts."""
    starts = np.random.default_rng(0).integers(family.vocabulary, size=count).tolist()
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
