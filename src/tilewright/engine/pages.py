"""Which pages of the KV cache are in use."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from tilewright.engine.prefixes import PrefixIndex


class PagePool:
    """Reference-counted page numbers.

    A page in `prefixes` goes idle when its last user leaves. It then counts as free, but keeps its
    contents until no other page is left, or more than `most_idle` are idle.

    The lowest empty page goes out first. KV memory becomes resident only when it is touched, so
    this keeps resident memory at the most pages that were ever in use or idle together.
    """

    def __init__(self, count: int, most_idle: int = 0) -> None:
        self.count, self.most_idle = count, most_idle
        self.in_use = 0
        self.prefixes = PrefixIndex()
        self._references: list[int] = []  # grows to the highest page handed out so far
        self._returned: list[int] = []  # a heap
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def free(self) -> int:
        return self.count - self.in_use

    @property
    def idle(self) -> int:
        return len(self._idle)

    def allocate(self) -> int:
        """Take a free page, with one reference."""
        assert self.free, "no page is free"
        self.in_use += 1
        if not self._returned and len(self._references) < self.count:
            self._references.append(1)
            return len(self._references) - 1
        if not self._returned:
            self._evict()
        page = heapq.heappop(self._returned)
        self._references[page] = 1
        return page

    def retain(self, pages: Iterable[int]) -> None:
        """Add a reference to each page, for a sequence that shares it."""
        for page in pages:
            if not self._references[page]:
                del self._idle[page]
                self.in_use += 1
            self._references[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        """Drop a reference to each page of a text. The last one frees it."""
        for page in reversed(pages):  # a text's end is evicted before the beginning that it needs
            assert self._references[page], f"page {page} is free"
            self._references[page] -= 1
            if self._references[page]:
                continue
            self.in_use -= 1
            if page not in self.prefixes:
                heapq.heappush(self._returned, page)
                continue
            self._idle[page] = None
            if len(self._idle) > self.most_idle:
                self._evict()

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        self.prefixes.remove(page)
        heapq.heappush(self._returned, page)
