"""Which tokens run in the next step, and in which pages. No tensor is touched here."""

import operator
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from typing import NamedTuple

from tilewright.engine import drafts
from tilewright.engine.pages import PagePool
from tilewright.engine.requests import Branch, Request

MAX_RUNNING = 64
"""Sequences in one step, counting every beam. Each one costs KV pages and a row of logits, so
their number is capped. A request that is wider than this runs alone."""

MAX_SOURCE_TOKENS = 1024
"""Encoded before one step, so running decodes wait little. A longer source goes by itself."""


class Copy(NamedTuple):
    """Slots from `start` up to `stop` that go from one page to another."""

    source: int
    target: int
    start: int
    stop: int


class Chunk(NamedTuple):
    """One request's share of a step: for each of its sequences, tokens from `start` on."""

    request: Request
    start: int
    tokens: list[Sequence[int]]  # past the request's length, they are a draft
    tables: list[list[int]]
    source_pages: list[int]  # to be filled first, if `start` is 0
    copies: list[Copy]  # to be made before anything else is written

    @property
    def end(self) -> int:
        return self.start + len(self.tokens[0])


@dataclass(slots=True)
class _Running:
    request: Request
    source_pages: list[int] = field(default_factory=list)
    tables: list[list[int]] = field(default_factory=lambda: [[]])  # the pages of each sequence
    branches: Sequence[Branch] = ()  # those that the tables belong to
    cached: int = 0  # tokens of each sequence whose keys and values are in the pages
    drafter: drafts.Drafter | None = None


class Scheduler:
    """Continuous batching, oldest request first.

    A request is admitted only once all older ones have had their tokens, so only the youngest can
    be part-way through its prompt, and a long prompt never holds up a running decode. When pages
    run out, the youngest gives its own back and is recomputed later. The oldest thus advances in
    every step, provided that it fits the pool alone, and nobody starves.

    The branches of a request advance together. They share its source's pages and whatever full
    pages they have in common; a page that is still being written belongs to one sequence.

    `submit` may be called from any thread; the other methods from one thread at a time.
    """

    def __init__(self, page_count: int, page_size: int, max_step_tokens: int) -> None:
        self.pool = PagePool(page_count)
        self._page_size = page_size
        self._max_step_tokens = max_step_tokens
        self._waiting: deque[Request] = deque()
        self._running: list[_Running] = []

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def schedule(self) -> list[Chunk]:
        """Plan a step. Its tokens count as cached from here on, so the caller must run it."""
        self.retire()
        chunks: list[Chunk] = []
        rows = encoded = 0
        while rows < self._max_step_tokens and (
            len(chunks) < len(self._running) or self._admit(encoded)
        ):
            chunk = self._plan(self._running[len(chunks)], self._max_step_tokens - rows)
            if chunk is None:
                break
            chunks.append(chunk)
            rows += len(chunk.tokens) * len(chunk.tokens[0])
            encoded += 0 if chunk.start else len(chunk.request.source)
        if rows < min(drafts.MAX_ROWS, self._max_step_tokens):
            self._add_drafts(chunks, rows)
        return chunks

    def retire(self) -> None:
        """Take back the pages of requests that have finished. Not during a step."""
        unfinished = []
        for running in self._running:
            if running.request.finished:
                self._release(running)
            else:
                unfinished.append(running)
        self._running = unfinished

    def _admit(self, encoded: int) -> bool:
        """Start the oldest waiting request, if there is room."""
        while self._waiting and self._waiting[0].finished:
            self._waiting.popleft()
        if not self._waiting:
            return False
        request = self._waiting[0]
        if encoded and encoded + len(request.source) > MAX_SOURCE_TOKENS:
            return False
        sequences = sum([running.request.width for running in self._running])
        if sequences and sequences + request.width > MAX_RUNNING:
            return False
        shared = len(request.tokens) // self._page_size
        own = request.width * (self._pages_for(request.length) - shared)
        # With no spare page for each running sequence, the newcomer would soon be preempted.
        if self._pages_for(len(request.source)) + shared + own + sequences > self.pool.free:
            return False
        source_pages = [self.pool.allocate() for _ in range(self._pages_for(len(request.source)))]
        self._running.append(_Running(self._waiting.popleft(), source_pages))
        return True

    def _plan(self, running: _Running, budget: int) -> Chunk | None:
        """A request's next tokens, with pages for them. None if it had to be preempted itself."""
        request = running.request
        start = running.cached = min(running.cached, request.wanted_from)  # less any wrong draft
        trunk, branches = len(request.tokens), request.branches
        tokens: list[Sequence[int]]
        if start < trunk:
            forks, length = [], trunk
            tokens = [request.tokens[start : start + budget]]
        else:
            forks = [] if branches is running.branches else self._fork(running, branches)
            length = request.length
            part = slice(start - trunk, start - trunk + max(1, budget // len(branches)))
            tokens = [branch.tokens[part] for branch in branches]
        if not self._reserve(running, self._pages_for(length)):
            return None
        running.cached += len(tokens[0])
        last, filled = divmod(start, self._page_size)
        copies = [Copy(page, table[last], same, filled) for page, table, same in forks]
        return Chunk(request, start, tokens, running.tables, running.source_pages, copies)

    def _fork(
        self, running: _Running, branches: Sequence[Branch]
    ) -> list[tuple[int, list[int], int]]:
        """Give each branch the history of its parent. The first child takes the parent's table.

        Returns the unfinished pages to copy, each with the table that needs the copy and the slot
        from which it does. Taking over the page of a branch that died leaves few slots to copy.
        """
        old, tables = running.branches, running.tables
        parents = [branch.parent for branch in branches] if old else [0] * len(branches)
        full, filled = divmod(running.cached, self._page_size)
        unclaimed = set(parents)
        dead = [index for index in range(len(tables)) if index not in unclaimed]
        running.branches, running.tables, forks = branches, [], []
        for parent in parents:
            if parent in unclaimed:
                unclaimed.remove(parent)
                running.tables.append(tables[parent])
                continue
            table, same = tables[parent][:full], 0
            self.pool.retain(table)
            if filled and dead:
                donor = dead.pop()
                table.append(tables[donor].pop())
                self.pool.release(tables[donor])
                common = _common_length(old[donor].tokens, old[parent].tokens)
                same = max(0, len(running.request.tokens) + common - full * self._page_size)
            if same < filled:
                forks.append((tables[parent][full], table, same))
            running.tables.append(table)
        for index in dead:
            self.pool.release(tables[index])
        return forks

    def _reserve(self, running: _Running, pages: int) -> bool:
        """Bring each of a request's tables up to `pages`. False if it was preempted itself."""
        for table in running.tables:
            while len(table) < pages:
                if self.pool.free:
                    table.append(self.pool.allocate())
                    continue
                youngest = self._running.pop()
                self._release(youngest)
                self._waiting.appendleft(youngest.request)
                if youngest is running:
                    return False
        return True

    def _add_drafts(self, chunks: list[Chunk], rows: int) -> None:
        """Lengthen decoding chunks by guesses that are likely to pay. They preempt nobody."""
        offers = []
        for index, running in enumerate(self._running[: len(chunks)]):
            request = running.request
            if running.cached == len(request.tokens) and (room := request.draft_room):
                running.drafter = running.drafter or drafts.Drafter(request.source, request.tokens)
                if chances := running.drafter.chances(request.tokens, room):
                    offers.append((index, running.drafter, chances))
        if not offers:
            return
        room = self._max_step_tokens - rows
        lengths = drafts.draft_lengths([chances for _, _, chances in offers], rows, room)
        for (index, drafter, _), length in zip(offers, lengths, strict=True):
            running, tokens = self._running[index], chunks[index].tokens
            slots = (len(running.tables[0]) + self.pool.free) * self._page_size
            draft = drafter.draft(min(length, slots - running.cached))
            running.cached += len(draft)
            self._reserve(running, self._pages_for(running.cached))
            tokens[0] = [*tokens[0], *draft]

    def _release(self, running: _Running) -> None:
        for table in (running.source_pages, *running.tables):
            self.pool.release(table)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(compress(count(), map(operator.ne, first, second)), len(first))
