"""One step: pack the scheduled chunks, call the model once, and hand out the logits."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tilewright.engine.sampling import Floats
from tilewright.engine.scheduler import Chunk
from tilewright.errors import TilewrightError
from tilewright.models.batch import Batch

Forward = Callable[[Batch[NDArray[np.int32]]], Floats]
"""Caches the keys and values of a batch, and returns new logits, [outputs, vocabulary]."""


def run_step(forward: Forward, chunks: list[Chunk], page_size: int) -> None:
    logits = forward(pack(chunks, page_size))
    row = 0
    for chunk in chunks:
        request, count = chunk.request, _output_count(chunk)
        if count:
            try:
                request.accept(logits[row : row + count])
            except TilewrightError as error:
                # It is raised in its owner's thread; the traceback would pin this thread's frames.
                request.error = error.with_traceback(None)
            request.report()
            row += count


def pack(chunks: list[Chunk], page_size: int) -> Batch[NDArray[np.int32]]:
    width = -(-max([chunk.end for chunk in chunks]) // page_size)
    tokens: list[int] = []
    positions: list[int] = []
    sequences: list[int] = []
    outputs: list[int] = []
    page_table = []
    for index, chunk in enumerate(chunks):
        request, start, end, pages = chunk
        tokens += request.tokens[start:end]
        positions += range(start, end)
        sequences += [index] * (end - start)
        outputs += range(len(tokens) - _output_count(chunk), len(tokens))
        page_table.append(pages[:width] + [0] * (width - len(pages)))
    return Batch(
        np.array(tokens, np.int32),
        np.array(positions, np.int32),
        np.array(sequences, np.int32),
        np.array(page_table, np.int32),
        np.array(outputs, np.int32),
    )


def _output_count(chunk: Chunk) -> int:
    """How many of the chunk's last rows need logits."""
    return max(0, chunk.end - chunk.request.wanted_from)
