"""Which pages hold the keys and values of which beginnings of a text."""

import hashlib
import operator
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress, count
from typing import NamedTuple

START = b""
"""The `history` of a text's first page."""


class _Entry(NamedTuple):
    tokens: tuple[int, ...]
    page: int


class PrefixIndex:
    """Pages by their own tokens and their history: a digest of all the tokens before them.

    Entries do not point at each other, so any of them can go at any time.
    """

    def __init__(self) -> None:
        self._following: dict[bytes, list[_Entry]] = {}  # sorted, so the best match is adjacent
        self._places: dict[int, tuple[bytes, _Entry]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._places

    def add(self, history: bytes, tokens: Sequence[int], page: int) -> None:
        """Nothing happens if some page has these tokens already."""
        if self.closest(history, tokens)[1] < len(tokens):
            entries, entry = self._following.setdefault(history, []), _Entry(tuple(tokens), page)
            entries.insert(bisect_left(entries, entry), entry)
            self._places[page] = history, entry

    def remove(self, page: int) -> None:
        history, entry = self._places.pop(page)
        entries = self._following[history]
        del entries[bisect_left(entries, entry)]
        if not entries:
            del self._following[history]

    def closest(self, history: bytes, tokens: Sequence[int]) -> tuple[int, int]:
        """The page that starts with the most of `tokens`, and how many that is: perhaps none."""
        entries = self._following.get(history, [])
        place = bisect_left(entries, (tuple(tokens),))
        neighbours = entries[max(place - 1, 0) : place + 1]
        matches = [(entry.page, common_length(entry.tokens, tokens)) for entry in neighbours]
        return max(matches, key=operator.itemgetter(1), default=(0, 0))


def extended(history: bytes, tokens: Sequence[int]) -> bytes:
    """The history of the page after a full one."""
    return hashlib.blake2b(history + array("q", tokens).tobytes(), digest_size=16).digest()


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = compress(count(), map(operator.ne, first, second, strict=False))
    return next(differences, min(len(first), len(second)))
