"""Measures what each matrix is multiplied by, on text that the model writes itself."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright import lang as tw
from tilewright.api.runner import Runner
from tilewright.engine.sampling import Sampling
from tilewright.ir.paged import PAGE
from tilewright.lang import Tensor, trees
from tilewright.models.base import Decoder
from tilewright.models.batch import Batch
from tilewright.models.weights import Matrix, Weight
from tilewright.progress import Progress

SEQUENCES = 16
LENGTH = PAGE


@dataclass(frozen=True)
class Input:
    """The statistics of one value, by channel, and the matrices that it meets."""

    matrices: list[Matrix]
    means: np.ndarray
    mean_squares: np.ndarray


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


def calibrate(
    decoder: Decoder,
    parameters: Any,
    values: dict[Weight, Any],
    cache_type: str,
    first_token: object,
    progress: Progress,
) -> list[Input]:
    """Sample from the model. Every token counts: the first of a sequence has huge activations."""
    readers: dict[Any, list[Matrix]] = {}

    def watch(weight: Weight) -> Any:
        return (
            _Watched(weight, values[weight], readers)
            if isinstance(weight, Matrix)
            else values[weight]
        )

    def forward(batch: Batch[Tensor], cache: Tensor) -> tuple[Any, Tensor]:
        readers.clear()
        logits, cache = decoder.forward(trees.replace(parameters, Weight, watch), batch, cache)
        return (logits, [tw.astype(Tensor(node), "float32") for node in readers]), cache

    runner = Runner(decoder, forward, cache_type, SEQUENCES)
    length = max(min(LENGTH, decoder.context), 2)
    totals: dict[int, np.ndarray] = {}
    rows = 0

    def observe(batch: Batch[np.ndarray]) -> Any:
        nonlocal rows
        logits, inputs = runner(batch)
        for index, x in enumerate(inputs):
            moments = np.stack([x.sum(0, dtype=float), np.square(x).sum(0, dtype=float)])
            totals[index] = totals.get(index, 0) + moments
        rows += len(batch.tokens)
        progress("Calibrating", rows, SEQUENCES * (length - 1))
        return logits

    # Half start as documents do; random tokens lead the others into other topics and scripts.
    starts = np.random.default_rng(0).integers(decoder.vocabulary, size=SEQUENCES)
    if isinstance(first_token, int) and 0 <= first_token < decoder.vocabulary:
        starts[::2] = first_token
    samplings = [Sampling(temperature=1.0, seed=seed) for seed in range(SEQUENCES)]
    runner.engine(length, observe).complete(starts[:, None].tolist(), samplings)
    return [
        Input(matrices, *totals[index] / rows) for index, matrices in enumerate(readers.values())
    ]
