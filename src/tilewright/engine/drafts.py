"""Guessing the next tokens by looking up the last few in the text so far.

A step reads all the weights however few rows it has, so checking a guess costs little. No result
depends on anything here: only the speed does.
"""

from collections.abc import Sequence

NGRAM = 3  # the longest that is indexed
LONG_MATCH = 16  # from here on, a longer match is no more likely to go on
# How often a match goes on, by the bits in its length: 0, 1, 2-3, 4-7, 8-15 and more tokens.
FIRST_RATES = (0.0, 0.22, 0.5, 0.8, 0.92, 0.95)
LEARNING_RATE = 0.08
LEAST_CHANCE = 0.25  # below this, the gain is too small to risk on a model with dearer rows

# What a further row adds to a step, as a share of a step of one row (SmolLM2-135M on Zen 3).
CHEAP_ROWS, CHEAP_ROW_COST, ROW_COST = 3, 0.12, 0.22
MAX_ROWS = 16
"""A step of this many rows is bound by arithmetic, so even a right guess saves next to nothing."""


class Drafter:
    """Follows an earlier place in one sequence's text that ends as the text now ends.

    It scores its guess at every token, whether or not that guess was checked in a step. So it
    learns at no cost when drafts have stopped missing.
    """

    def __init__(self, source: Sequence[int], tokens: Sequence[int]) -> None:
        text = self._text = [*source, *tokens[:-1]]
        self._source_length = len(source)
        self._places: dict[tuple[int, ...], int] = {}  # where each n-gram last ended
        for size in range(1, NGRAM + 1):
            ngrams = zip(*[text[start:] for start in range(size)], strict=False)
            self._places.update(zip(ngrams, range(size, len(text) + 1), strict=True))
        self._place = self._matched = 0
        self._rates = list(FIRST_RATES)

    def chances(self, tokens: Sequence[int], limit: int) -> list[float]:
        """For each length of draft to follow `tokens`, the chance that all of it is right."""
        for token in tokens[len(self._text) - self._source_length :]:
            self._read(token)
        chances, chance = [], 1.0
        for matched in range(self._matched, self._matched + limit):
            chance *= self._rates[_kind(matched)]
            if chance < LEAST_CHANCE:
                break
            chances.append(chance)
        return chances

    def draft(self, count: int) -> list[int]:
        """Past the end of the text, the draft copies itself."""
        period = self._text[self._place : self._place + count]
        return [period[index % len(period)] for index in range(count)]

    def _read(self, token: int) -> None:
        text = self._text
        if self._matched:
            hit, kind = text[self._place] == token, _kind(self._matched)
            self._rates[kind] += LEARNING_RATE * (hit - self._rates[kind])
            self._place, self._matched = self._place + 1, self._matched + 1 if hit else 0
        text.append(token)
        for size in range(min(NGRAM, len(text)), 0, -1):
            ngram = tuple(text[-size:])
            if size > self._matched and (place := self._places.get(ngram)):
                matched = size
                while matched < min(place, LONG_MATCH) and text[place + ~matched] == text[~matched]:
                    matched += 1
                self._place, self._matched = place, matched
            self._places[ngram] = len(text)


def _kind(matched: int) -> int:
    return min(matched, LONG_MATCH).bit_length()


def draft_lengths(chances: Sequence[Sequence[float]], rows: int, room: int) -> list[int]:
    """How much of each draft to add to a step of `rows` rows, for the most tokens a second."""
    lengths = [0] * len(chances)
    offers = [(chance, index) for index, each in enumerate(chances) for chance in each]
    tokens = float(rows)
    cost = 1 + sum(map(_row_cost, range(1, rows)))
    for row, (chance, index) in enumerate(sorted(offers, reverse=True)[:room], rows):
        if chance / _row_cost(row) <= tokens / cost:
            break
        tokens, cost = tokens + chance, cost + _row_cost(row)
        lengths[index] += 1
    return lengths


def _row_cost(row: int) -> float:
    return CHEAP_ROW_COST if row < CHEAP_ROWS else ROW_COST
