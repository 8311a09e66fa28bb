"""Which tokens run in the next step, and in which pages. No tensor is touched here."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.engine.pages import PagePool
from tilewright.engine.requests import Request

MAX_RUNNING = 64
"""Sequences in one step. Each one costs KV pages and a row of logits, so their number is capped."""


class Chunk(NamedTuple):
    """One request's share of a step: its tokens from `start` up to `end`."""

    request: Request
    start: int
    end: int
    pages: list[int]


@dataclass(slots=True)
class _Running:
    request: Request
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # tokens whose keys and values are in the pages


class Scheduler:
    """Continuous batching, oldest request first.

    A request is admitted only once all older ones have had their tokens, so only the youngest can
    be part-way through its prompt, and a long prompt never holds up a running decode. When pages
    run out, the youngest gives its own back and is recomputed later. The oldest thus advances in
    every step, provided that it fits the pool alone, and nobody starves.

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
        budget = self._max_step_tokens
        while budget and (len(chunks) < len(self._running) or self._admit()):
            sequence = self._running[len(chunks)]
            if not self._reserve(sequence):
                break
            start = sequence.cached
            sequence.cached = min(len(sequence.request.tokens), start + budget)
            budget -= sequence.cached - start
            chunks.append(Chunk(sequence.request, start, sequence.cached, sequence.pages))
        return chunks

    def retire(self) -> None:
        """Take back the pages of requests that have finished. Not during a step."""
        running = []
        for sequence in self._running:
            if sequence.request.finished:
                self.pool.release(sequence.pages)
            else:
                running.append(sequence)
        self._running = running

    def _admit(self) -> bool:
        """Start the oldest waiting request, if there is room."""
        while self._waiting and self._waiting[0].finished:
            self._waiting.popleft()
        if not self._waiting or len(self._running) == MAX_RUNNING:
            return False
        # With no spare page for each running sequence, the newcomer would soon be preempted.
        if self._pages_for(self._waiting[0]) + len(self._running) > self.pool.free:
            return False
        self._running.append(_Running(self._waiting.popleft()))
        return True

    def _reserve(self, sequence: _Running) -> bool:
        """Find pages for all of a sequence's tokens. False if it had to be preempted itself."""
        while len(sequence.pages) < self._pages_for(sequence.request):
            if self.pool.free:
                sequence.pages.append(self.pool.allocate())
                continue
            youngest = self._running.pop()
            self.pool.release(youngest.pages)
            self._waiting.appendleft(youngest.request)
            if youngest is sequence:
                return False
        return True

    def _pages_for(self, request: Request) -> int:
        return -(-len(request.tokens) // self._page_size)
