"""What the options do to a row of scores before a token is chosen. Each rule is one function."""

from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from tilewright.backends.draws import Change
from tilewright.engine.logits import Floats
from tilewright.engine.sampling import Sampling


class History:
    """What the rules in force need to know about a sequence, kept up a token at a time."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self.sampling = sampling
        self.grammar = sampling.grammar and sampling.grammar.fork()
        self.prompt_length = self.length = len(prompt)
        # Every token seen, and what the output is charged for it. NumPy reads arrays at once.
        self.seen = array("q", dict.fromkeys(prompt if sampling.penalizes else ()))
        self.offsets = array("d", [0]) * len(self.seen)
        self._places = {token: place for place, token in enumerate(self.seen)}
        self._counts: dict[int, int] = {}  # in the output
        self.recent: tuple[int, ...] = ()  # all of an n-gram but its last token
        self.followers: dict[tuple[int, ...], tuple[int, ...]] = {}
        if sampling.no_repeat_ngram_size:
            for token in prompt:
                self._record_ngram(token)

    def push(self, token: int) -> None:
        sampling = self.sampling
        self.length += 1
        if self.grammar:
            self.grammar.push(token)
        if sampling.penalizes:
            if (place := self._places.setdefault(token, len(self.seen))) == len(self.seen):
                self.seen.append(token)
                self.offsets.append(0)
            count = self._counts[token] = self._counts.get(token, 0) + 1
            self.offsets[place] = -(sampling.presence_penalty + sampling.frequency_penalty * count)
        if sampling.no_repeat_ngram_size:
            self._record_ngram(token)

    def after(self, token: int) -> Self:
        """A history that is one token longer. This one stays as it is."""
        other = copy(self)
        other.grammar = self.grammar and self.grammar.fork()
        other.seen, other.offsets = self.seen[:], self.offsets[:]
        other._counts = self._counts.copy()
        other._places, other.followers = self._places.copy(), self.followers.copy()
        other.push(token)
        return other

    def _record_ngram(self, token: int) -> None:
        ngram = (*self.recent, token)
        if len(ngram) == self.sampling.no_repeat_ngram_size:
            if token not in (followers := self.followers.get(self.recent, ())):
                self.followers[self.recent] = (*followers, token)
            ngram = ngram[1:]
        self.recent = ngram


def add_bias(history: History) -> Change | None:
    bias = history.sampling.logit_bias
    if not bias:
        return None
    return Change(np.fromiter(bias, np.intp), np.fromiter(bias.values(), float))


def penalize(history: History) -> Change | None:
    """Make every token of the prompt and the output less likely, once however often it occurs.

    Then charge a token once for being in the output, and again for each time that it is there.
    """
    if not history.sampling.penalizes:
        return None
    # Of copies, since an array that is being viewed cannot grow.
    tokens, offsets = np.frombuffer(history.seen[:], np.int64), np.frombuffer(history.offsets[:])
    return Change(tokens, offsets, history.sampling.repetition_penalty)


def repeated_ngrams(history: History) -> Collection[int]:
    """The tokens that would complete an n-gram for the second time."""
    return history.followers.get(history.recent, ())


def early_ends(history: History) -> Collection[int]:
    """The end tokens, while the sequence is too short."""
    sampling = history.sampling
    least = max(sampling.min_length, history.prompt_length + sampling.min_new_tokens)
    return sampling.end_tokens if history.length < least else ()


Ban = Callable[[History, Any], Collection[int]]


class Values(NamedTuple):
    """What an option may be."""

    description: str
    accepts: Callable[[Any], bool]


TOKEN_IDS = Values(
    "a list of token ids",
    lambda ids: isinstance(ids, list | tuple) and all(type(each) is int for each in ids),
)
NAMED_BANS: dict[str, tuple[Values, Ban]] = {}


def option(values: Values) -> Callable[[Ban], Ban]:
    """Make a ban a generation option, under the function's name. It is given the option's value."""
    return lambda rule: NAMED_BANS.setdefault(rule.__name__, (values, rule))[1]


@option(TOKEN_IDS)
def suppress_tokens(history: History, tokens: Collection[int]) -> Collection[int]:
    return tokens


def _banned(history: History) -> Iterator[Collection[int]]:
    yield from (rule(history) for rule in BANS)
    for name, value in history.sampling.bans.items():
        yield NAMED_BANS[name][1](history, value)


ADJUSTMENTS = (add_bias, penalize)
BANS = (repeated_ngrams, early_ends)


def has_adjustments(sampling: Sampling) -> bool:
    return sampling.penalizes or bool(sampling.logit_bias)


def has_rules(sampling: Sampling) -> bool:
    has_bans = sampling.no_repeat_ngram_size or sampling.min_length or sampling.min_new_tokens
    return bool(has_bans or sampling.bans or sampling.grammar) or has_adjustments(sampling)


def adjust(scores: Floats, history: History) -> None:
    with np.errstate(over="ignore", invalid="ignore"):  # whoever chooses reports what is not finite
        for rule in ADJUSTMENTS:
            if change := rule(history):
                values, penalty = scores[change.tokens], change.penalty
                if penalty != 1:
                    values = np.where(values < 0, values * penalty, values / penalty)
                scores[change.tokens] = values + change.offsets


def changes(history: History) -> list[Change]:
    """What `adjust` and then `ban` do, for a device to do in their place. Not for a grammar."""
    bans = Change(list(set[int]().union(*_banned(history))), -np.inf)
    return [*filter(None, (rule(history) for rule in ADJUSTMENTS)), bans]


def ban(scores: Floats, history: History) -> None:
    if history.grammar:
        np.putmask(scores, ~history.grammar.allowed(), -np.inf)
    for tokens in _banned(history):
        if tokens:
            scores[np.fromiter(tokens, np.intp, len(tokens))] = -np.inf
