"""The special tokens around one text or a pair, and cutting texts to fit between them.

The tokenizers library does both, but by a setting that all threads share.
"""

from collections.abc import Sequence
from typing import Any


class Frame:
    """Learnt from an example: a `tokenizers.Encoding` of one text or of a pair."""

    def __init__(self, example: Any, cuts_left: bool) -> None:
        self._cuts_left = cuts_left
        self._special: list[list[int]] = [[]]  # before, between and after the texts
        self._special_types: list[list[int]] = [[]]
        self._text_types: list[int] = []
        previous = None
        for id, type, text in zip(example.ids, example.type_ids, example.sequence_ids, strict=True):
            if text is None:
                self._special[-1].append(id)
                self._special_types[-1].append(type)
            elif text != previous:
                self._special.append([])
                self._special_types.append([])
                self._text_types.append(type)
            previous = text
        self.size = sum(map(len, self._special))

    def cut(self, texts: Sequence[list[int]], limit: int) -> list[list[int]]:
        """Of a pair, the longer text loses tokens first, and keeps the odd one."""
        room = limit - self.size
        shares = [room]
        if len(texts) == 2:
            first, second = map(len, texts)
            short = min(first, second, room // 2)
            shares = [room - short, short] if first > second else [short, room - short]
        return [
            ids[max(len(ids) - share, 0) :] if self._cuts_left else ids[:share]
            for ids, share in zip(texts, shares, strict=True)
        ]

    def ids(self, texts: Sequence[list[int]]) -> list[int]:
        return _interleave(self._special, texts)

    def inner(self, ids: list[int]) -> list[int] | None:
        """One text without its special tokens, or None if it lacks them."""
        text = ids[len(self._special[0]) : len(ids) - len(self._special[-1])]
        return text if self.ids([text]) == ids else None

    def types(self, texts: Sequence[list[int]]) -> list[int]:
        runs = [[type] * len(ids) for type, ids in zip(self._text_types, texts, strict=True)]
        return _interleave(self._special_types, runs)


def _interleave(special: Sequence[list[int]], texts: Sequence[list[int]]) -> list[int]:
    result = special[0]
    for text, after in zip(texts, special[1:], strict=True):
        result = result + text + after
    return result
