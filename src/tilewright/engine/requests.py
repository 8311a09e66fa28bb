"""The kinds of work that the engine does on a sequence of tokens.

A request holds results only. Its pages and its progress through the cache belong to the
scheduler, so a request can start again on a new scheduler at any moment.
"""

import os
from abc import ABC, abstractmethod
from collections import deque
from typing import Literal

import numpy as np

from tilewright.engine.sampling import Floats, Sampling, choose
from tilewright.errors import TilewrightError

FinishReason = Literal["stop", "length"]


class Request(ABC):
    """Tokens to run through the model, and a use for the logits."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.cancelled = False
        self.error: TilewrightError | None = None
        self._inbox: deque[int] | None = None
        self._label = 0

    @property
    @abstractmethod
    def complete(self) -> bool:
        """Whether every result is in."""

    @property
    @abstractmethod
    def wanted_from(self) -> int:
        """The first position whose logits are still wanted."""

    @abstractmethod
    def accept(self, logits: Floats) -> None:
        """Take the logits of one or more positions, starting at `wanted_from`."""

    @property
    def finished(self) -> bool:
        return self.cancelled or self.error is not None or self.complete

    def cancel(self) -> None:
        """Do no more work on this request."""
        self.cancelled = True
        self.report()

    def report_to(self, inbox: deque[int], label: int) -> None:
        """Have `label` put in `inbox` whenever this request changes."""
        self._inbox, self._label = inbox, label

    def report(self) -> None:
        if self._inbox is not None:
            self._inbox.append(self._label)


class Completion(Request):
    """Extends a prompt, a token at a time, to an end token or to `max_length` tokens in all."""

    def __init__(self, prompt: list[int], sampling: Sampling, max_length: int) -> None:
        super().__init__(list(prompt))
        self.prompt_length = len(prompt)
        self.sampling = sampling
        self.max_length = max_length
        self._seed = int.from_bytes(os.urandom(8)) if sampling.seed is None else sampling.seed

    def finish_reason(self, length: int) -> FinishReason | None:
        """Why the sequence ends after its first `length` tokens, if it does.

        This is derived rather than stored, so appending a token is the only change of state and
        an interrupt cannot leave it half made.
        """
        if length > self.prompt_length and self.tokens[length - 1] in self.sampling.end_tokens:
            return "stop"
        return "length" if length >= self.max_length else None

    @property
    def complete(self) -> bool:
        return self.finish_reason(len(self.tokens)) is not None

    @property
    def wanted_from(self) -> int:
        return len(self.tokens) - 1

    def accept(self, logits: Floats) -> None:
        self.tokens.append(choose(logits[0], self.tokens, self.sampling, self._seed))


class Scoring(Request):
    """Collects the logits of every position."""

    def __init__(self, tokens: list[int], vocabulary: int) -> None:
        super().__init__(tokens)
        self.logits = np.empty((len(tokens), vocabulary), np.float32)
        self._filled = 0

    @property
    def complete(self) -> bool:
        return self._filled == len(self.tokens)

    @property
    def wanted_from(self) -> int:
        return self._filled

    def accept(self, logits: Floats) -> None:
        self.logits[self._filled : self._filled + len(logits)] = logits
        self._filled += len(logits)
