"""Which pages of the KV cache are in use."""

import heapq
from collections.abc import Iterable


class PagePool:
    """Reference-counted page numbers.

    The lowest free page goes out first. KV memory becomes resident only when it is touched, so
    this keeps resident memory at the most pages that were ever in use together.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._references: list[int] = []  # grows to the highest page handed out so far
        self._returned: list[int] = []  # a heap

    @property
    def in_use(self) -> int:
        return len(self._references) - len(self._returned)

    @property
    def free(self) -> int:
        return self._count - self.in_use

    def allocate(self) -> int:
        """Take the lowest free page, with one reference."""
        if self._returned:
            page = heapq.heappop(self._returned)
            self._references[page] = 1
            return page
        assert len(self._references) < self._count, "no page is free"
        self._references.append(1)
        return len(self._references) - 1

    def retain(self, pages: Iterable[int]) -> None:
        """Add a reference to each page, for a sequence that shares it."""
        for page in pages:
            assert self._references[page], f"page {page} is free"
            self._references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        """Drop a reference to each page. The last one frees it."""
        for page in pages:
            assert self._references[page], f"page {page} is free"
            self._references[page] -= 1
            if not self._references[page]:
                heapq.heappush(self._returned, page)
