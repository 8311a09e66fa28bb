"""Which tokens run in the next step, and in which pages. No tensor is touched here."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.engine import drafts, prefixes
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
    published: int = 0  # full pages that have been offered for reuse
    history: bytes = prefixes.START  # of the page after those
    copies: list[Copy] = field(default_factory=list)  # of a prefix that ends within a page


class Scheduler:
    """Continuous batching, oldest request first.

    A request is admitted only once all older ones have had their tokens, so only the youngest can
    be part-way through its prompt, and a long prompt never holds up a running decode. When pages
    run out, the youngest gives its own back and is recomputed later. The oldest thus advances in
    every step, provided that it fits the pool alone, and nobody starves.

    The branches of a request advance together. They share its source's pages and whatever full
    pages they have in common; a page that is still being written belongs to one sequence.

    A newcomer shares the full pages that hold the beginning of its tokens, and copies what matches
    of one more. Up to `prefix_pages` are kept for that after their requests have ended.

    A pipeline has up to `depth` steps under way, each with its share of the requests. A request
    that awaits logits from one is `away`, and sits the others out. Steps run in order on every
    stage, so a page can be shared or given out again as soon as its step is planned.

    `submit` may be called from any thread; the other methods from one thread at a time.
    """

    def __init__(
        self,
        page_count: int,
        page_size: int,
        max_step_tokens: int,
        prefix_pages: int = 0,
        depth: int = 1,
    ) -> None:
        self.depth, self.away = depth, set[Request]()
        self.under_way: deque[Callable[[], None]] = deque()  # each ends a step
        self.pool = PagePool(page_count, prefix_pages)
        self.preemptions = 0
        self._page_size = page_size
        self._max_step_tokens = max_step_tokens
        self._waiting: deque[Request] = deque()
        self._running: list[_Running] = []

    @property
    def running(self) -> int:
        return len(self._running)

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def schedule(self) -> list[Chunk]:
        """Plan a step. Its tokens count as cached from here on, so the caller must run it."""
        self.retire()
        chunks: list[Chunk] = []
        planned: list[_Running] = []
        rows = encoded = seen = 0
        share = -(-min(len(self._running) + len(self._waiting), MAX_RUNNING) // self.depth)
        while (
            rows < self._max_step_tokens
            and len(chunks) < share
            and (seen < len(self._running) or self._admit(encoded))
        ):
            running, seen = self._running[seen], seen + 1
            if running.request in self.away:
                continue
            if (chunk := self._plan(running, self._max_step_tokens - rows)) is None:
                break
            chunks.append(chunk)
            planned.append(running)
            rows += len(chunk.tokens) * len(chunk.tokens[0])
            encoded += 0 if chunk.start else len(chunk.request.source)
        if rows < min(drafts.MAX_ROWS, self._max_step_tokens):
            self._add_drafts(planned, chunks, rows)
        return chunks

    def retire(self) -> None:
        """Take back the pages of requests that have finished. Not during a step."""
        unfinished = []
        for running in self._running:
            if running.request.finished:
                self._release(running)
            else:
                self._publish(running)
                unfinished.append(running)
        self._running = unfinished

    def _admit(self, encoded: int) -> bool:
        """Start the oldest waiting request, if there is room."""
        while self._waiting and self._waiting[0].finished:
            self._waiting.popleft()
        if not self._waiting or self._waiting[0] in self.away:
            return False
        request = self._waiting[0]
        if encoded and encoded + len(request.source) > MAX_SOURCE_TOKENS:
            return False
        sequences = sum([running.request.width for running in self._running])
        if sequences and sequences + request.width > MAX_RUNNING:
            return False
        running = _Running(request)
        self._reuse(running)
        shared = len(request.tokens) // self._page_size
        own = request.width * (self._pages_for(request.length) - shared)
        needed = self._pages_for(len(request.source)) + shared + own - running.published
        # With no spare page for each running sequence, the newcomer would soon be preempted.
        if needed + sequences > self.pool.free:
            self.pool.release(running.tables[0])
            return False
        running.source_pages = [
            self.pool.allocate() for _ in range(self._pages_for(len(request.source)))
        ]
        self._reuse_part(running)
        if request.reused is None:
            request.reused = running.cached
        self._running.append(running)
        self._waiting.popleft()
        return True

    def _reuse(self, running: _Running) -> None:
        """Share the full pages that begin a newcomer's tokens."""
        while len(tokens := self._unpublished(running)) == self._page_size:
            page, same = self.pool.prefixes.closest(running.history, tokens)
            if same < self._page_size:
                break
            self.pool.retain([page])
            running.tables[0].append(page)
            running.history = prefixes.extended(running.history, tokens)
            running.published += 1
        running.cached = running.published * self._page_size

    def _reuse_part(self, running: _Running) -> None:
        """Copy what matches of the next page. A step makes its copies in order, before it writes
        anything else, so it does no harm if that page is given out again for the same step.
        """
        page, same = self.pool.prefixes.closest(running.history, self._unpublished(running))
        if same:
            running.tables[0].append(own := self.pool.allocate())
            running.copies = [Copy(page, own, 0, same)] if own != page else []
            running.cached += same

    def _unpublished(self, running: _Running) -> list[int]:
        """The next page's tokens, up to the first whose logits are still wanted."""
        request, start = running.request, running.published * self._page_size
        if request.source or not self.pool.most_idle:  # a decoder's keys depend on its source
            return []
        return request.tokens[start : min(start + self._page_size, request.wanted_from)]

    def _publish(self, running: _Running, is_last: bool = False) -> None:
        """Offer the pages that will not be written again for reuse. Not during a step."""
        least = 1 if is_last else self._page_size
        while (filled := running.cached - running.published * self._page_size) >= least:
            if len(tokens := self._unpublished(running)[:filled]) < least:
                break
            self.pool.prefixes.add(running.history, tokens, running.tables[0][running.published])
            running.history = prefixes.extended(running.history, tokens)
            running.published += 1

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
        copies, running.copies = running.copies, []
        copies += [Copy(page, table[last], same, filled) for page, table, same in forks]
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
                common = prefixes.common_length(old[donor].tokens, old[parent].tokens)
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
                self.preemptions += 1
                if youngest is running:
                    return False
        return True

    def _add_drafts(self, planned: list[_Running], chunks: list[Chunk], rows: int) -> None:
        """Lengthen decoding chunks by guesses that are likely to pay. They preempt nobody."""
        offers = []
        for index, running in enumerate(planned):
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
            running, tokens = planned[index], chunks[index].tokens
            slots = (len(running.tables[0]) + self.pool.free) * self._page_size
            draft = drafter.draft(min(length, slots - running.cached))
            running.cached += len(draft)
            self._reserve(running, self._pages_for(running.cached))
            tokens[0] = [*tokens[0], *draft]

    def _release(self, running: _Running) -> None:
        self._publish(running, is_last=True)
        for table in (running.source_pages, *running.tables):
            self.pool.release(table)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
