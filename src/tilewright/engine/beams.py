"""Beam search, with the sequences and scores of transformers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol, Self

import numpy as np

from tilewright.engine import rules
from tilewright.engine.logits import Candidate, Floats, Logits, Logprob, block_peaks, ranked
from tilewright.engine.requests import Branch, Completion, Continuation
from tilewright.engine.sampling import Sampling, distribution, top_k, uniform
from tilewright.errors import ModelError


class Stopper(Protocol):
    """Ends a sequence for a reason that token ids alone do not show, such as a stop string."""

    def after(self, token: int) -> Self | None:
        """The stopper of a sequence that is one token longer, or None if that token ends it."""


@dataclass(slots=True)
class _Beam(Branch):
    score: float  # the sum of its log-probabilities; once it has ended, over its length penalty
    history: rules.History | None
    stopper: Stopper | None
    logprobs: tuple[Logprob, ...]


class BeamSearch(Continuation):
    """Keeps the `num_beams` likeliest sequences going, and as many of the best that have ended."""

    branches: Sequence[_Beam]

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        max_length: int,
        source: Sequence[int] = (),
        stopper: Stopper | None = None,
    ) -> None:
        super().__init__(prompt, sampling, max_length, source)
        self.width = sampling.num_beams
        self._stopper = stopper
        # With this many for each beam, enough go on even if every end token is among them.
        self._candidates_each = max(2, 1 + len(sampling.end_tokens))
        self._ended: list[_Beam] = []
        self._completions: list[Completion] = []

    @property
    def completions(self) -> Sequence[Completion]:
        return self._completions

    @property
    def complete(self) -> bool:
        return bool(self._completions)

    def advance(self, logits: Logits, rows: slice, draft: Sequence[int]) -> None:
        sampling, beams = self.sampling, self.branches or [self._root()]
        count = len(beams[0].tokens) + 1
        is_last = self.prompt_length + count >= self.max_length
        tops = []
        if sampling.logprobs is not None:  # before the bans overwrite any logits
            tops = [
                logits.likeliest(row, sampling.logprobs) for row in range(rows.start, rows.stop)
            ]

        # If this step was cut short before, it finds its own results again.
        ended = [beam for beam in self._ended if len(beam.tokens) < count]
        going: list[_Beam] = []
        for rank, (score, parent, token) in enumerate(self._candidates(beams, logits, rows)):
            beam = beams[parent]
            child = _Beam((*beam.tokens, token), parent, score, None, None, beam.logprobs)
            if tops:
                logprob = logits.logprob(rows.start + parent, token)
                child.logprobs += (Logprob(token, logprob, tops[parent]),)
            ends = is_last or token in sampling.end_tokens
            if beam.stopper and not ends:
                child.stopper = beam.stopper.after(token)
                ends = child.stopper is None
            if not ends:
                child.history = beam.history and beam.history.after(token)
                going.append(child)
                if len(going) == self.width:
                    break
            elif rank < self.width:
                child.score /= count**sampling.length_penalty
                ended.append(child)
        self._ended = sorted(ended, key=lambda beam: -beam.score)[: self.width]

        if going and self._may_improve(going[0].score, count):
            self.branches = going
        elif self._ended:
            returned = self._ended[: sampling.num_return_sequences]
            self._completions = [self._completion(beam) for beam in returned]
            self.branches = ()
        else:
            raise ModelError(f"the options rule out every token at position {self.length}")

    def _root(self) -> _Beam:
        needs_history = rules.has_rules(self.sampling)
        history = rules.History(self.sampling, self.tokens) if needs_history else None
        return _Beam((), 0, 0.0, history, self._stopper, ())

    def _candidates(
        self, beams: Sequence[_Beam], logits: Logits, rows: slice
    ) -> Iterable[Candidate]:
        """The continuations to consider, best first. Rules apply to log-probabilities here."""
        sampling, scores = self.sampling, logits.values[rows]
        peaks, normalizers = logits.survey(rows)
        histories = [beam.history for beam in beams if beam.history]
        if rules.has_adjustments(sampling):
            scores = scores - np.array(normalizers, np.float32)[:, None]
            for row, history in enumerate(histories):
                rules.adjust(scores[row], history)
            peaks, normalizers = block_peaks(scores), [0.0] * len(beams)
            if not peaks.max() < np.inf:
                raise ModelError(f"the options make a score overflow at position {self.length}")
        for row, history in enumerate(histories):
            rules.ban(scores[row], history)
        if not sampling.greedy:
            return self._draw(beams, scores, normalizers)
        offsets = [beam.score - shift for beam, shift in zip(beams, normalizers, strict=True)]
        return islice(ranked(scores, peaks, offsets), self._candidates_each * self.width)

    def _draw(
        self, beams: Sequence[_Beam], scores: Floats, normalizers: list[float]
    ) -> list[Candidate]:
        """Sample the candidates without replacement: each gets Gumbel noise, and the best win."""
        sampling, count = self.sampling, self._candidates_each * self.width
        noise = np.random.default_rng(int(uniform(self._seed, self.length) * 2**48))
        drawn: list[tuple[float, Candidate]] = []
        for row, (beam, values) in enumerate(zip(beams, scores, strict=True)):
            if values.max() == -np.inf:
                continue
            allowed = np.zeros(len(values), bool)
            allowed[distribution(values, sampling)[0]] = True
            allowed[top_k(values, min(self._candidates_each, len(values)))] = True
            tokens = np.flatnonzero(allowed & (values > -np.inf))
            logprobs = values[tokens].astype(np.float64) - normalizers[row]
            totals = beam.score + logprobs / sampling.temperature
            keys = totals + noise.gumbel(size=len(tokens))
            for index in keys.argpartition(-min(count, len(keys)))[-count:]:
                drawn.append((keys[index], (float(totals[index]), row, int(tokens[index]))))
        return sorted([candidate for _, candidate in sorted(drawn)[-count:]], reverse=True)

    def _may_improve(self, score: float, count: int) -> bool:
        """Whether to go on with a beam of `count` new tokens, given those that have ended."""
        sampling = self.sampling
        if len(self._ended) < self.width:
            return True
        if sampling.early_stopping is True:
            return False
        if sampling.early_stopping == "never" and sampling.length_penalty > 0:
            count = self.max_length - self.prompt_length
        return bool(score / count**sampling.length_penalty > self._ended[-1].score)

    def _completion(self, beam: _Beam) -> Completion:
        completion = Completion(self.tokens, self.sampling, self.max_length, self.source)
        completion.tokens += beam.tokens
        completion.logprobs += beam.logprobs
        completion.score = beam.score
        return completion
