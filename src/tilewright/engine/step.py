"""One step: pack the scheduled chunks, call the model once, and hand out the logits."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.draws import Draw
from tilewright.engine.logits import Floats, Logits
from tilewright.engine.requests import Request
from tilewright.engine.scheduler import Chunk, Scheduler
from tilewright.models.batch import Batch, Cross

type Indices = NDArray[np.int32]


class Forward(Protocol):
    """A model joined to a KV cache."""

    def __call__(self, batch: Batch[Indices], cross: Cross[Indices] | None = None, /) -> Floats:
        """Cache the keys and values of a batch, and return new logits, [outputs, vocabulary].

        Only an encoder-decoder is given `cross`.
        """

    def encode(self, batch: Batch[Indices], /) -> None:
        """Fill the pages of whole source texts with the keys and values of cross-attention."""

    def copy(self, source: int, target: int, start: int, stop: int, /) -> None:
        """Copy the slots from `start` up to `stop` of one page to another, in every layer."""


type Choose = Callable[[Batch[Indices], Cross[Indices] | None, Sequence[Draw | None]], Logits]
"""Takes the place of calling a `Forward`, on a device that also makes the rows' draws."""


class _Packer:
    """Collects sequences into a `Batch`."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.sequences: list[int] = []
        self.tables: list[list[int]] = []
        self.outputs: list[int] = []

    def add(
        self, sequences: list[Sequence[int]], start: int, tables: list[list[int]], outputs: int
    ) -> None:
        """Sequences of one length. The last `outputs` rows of each need logits."""
        length = len(sequences[0])
        for index, tokens in enumerate(sequences, len(self.tables)):
            self.tokens += tokens
            self.sequences += [index] * length
            self.outputs += range(len(self.tokens) - outputs, len(self.tokens))
        self.positions += [*range(start, start + length)] * len(sequences)
        self.tables += tables

    def batch(self, page_size: int) -> Batch[Indices]:
        return Batch(
            np.array(self.tokens, np.int32),
            np.array(self.positions, np.int32),
            np.array(self.sequences, np.int32),
            _page_table(self.tables, max(self.positions) // page_size + 1),
            np.array(self.outputs, np.int32),
        )


def run_step(forward: Forward, scheduler: Scheduler, page_size: int, choose: Choose | None) -> None:
    """Start as many steps as may be under way, and end the oldest."""
    while len(scheduler.under_way) < scheduler.depth and (chunks := scheduler.schedule()):
        scheduler.under_way.append(_start(forward, chunks, scheduler.away, page_size, choose))
    if scheduler.under_way:
        scheduler.under_way.popleft()()


def _start(
    forward: Forward, chunks: list[Chunk], away: set[Request], page_size: int, choose: Choose | None
) -> Callable[[], None]:
    sources, packer, shares = _Packer(), _Packer(), []
    for chunk in chunks:
        request, first = chunk.request, len(packer.outputs)
        for copy in chunk.copies:
            forward.copy(*copy)
        if request.source and not chunk.start:
            sources.add([request.source], 0, [chunk.source_pages], outputs=0)
        outputs = max(0, chunk.end - request.wanted_from)
        packer.add(chunk.tokens, chunk.start, chunk.tables, outputs)
        if outputs:
            draft = chunk.tokens[0][request.length - chunk.start :]
            shares.append((request, slice(first, len(packer.outputs)), draft))
    if sources.tokens:
        forward.encode(sources.batch(page_size))
    cross = [_cross(chunks)] if chunks[0].request.source else []
    if choose:
        draws = [each for r, rows, _ in shares for each in r.draws(rows.stop - rows.start)]
        logits = choose(packer.batch(page_size), cross[0] if cross else None, draws)
    else:
        logits = Logits(forward(packer.batch(page_size), *cross))

    away.update(request for request, _, _ in shares)

    def end() -> None:
        logits.wait()
        for request, rows, draft in shares:
            away.discard(request)
            try:
                request.accept(logits, rows, draft)
            except Exception as error:
                # It is raised in its owner's thread; the traceback would pin this thread's frames.
                request.error = error.with_traceback(None)
            request.report()

    return end


def _cross(chunks: list[Chunk]) -> Cross[Indices]:
    sources: list[int] = []
    lasts: list[int] = []
    for index, chunk in enumerate(chunks):
        rows = len(chunk.tokens) * len(chunk.tokens[0])
        sources += [index] * rows
        lasts += [len(chunk.request.source) - 1] * rows
    tables = [chunk.source_pages for chunk in chunks]
    page_table = _page_table(tables, max(map(len, tables)))
    return Cross(np.array(sources, np.int32), np.array(lasts, np.int32), page_table)


def _page_table(tables: list[list[int]], width: int) -> Indices:
    return np.array([table[:width] + [0] * (width - len(table)) for table in tables], np.int32)
