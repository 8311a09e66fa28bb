"""What generating returns, whole or piece by piece."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from tilewright.api.text import Detokenizer, StopFilter
from tilewright.api.tools import CallFilter, ToolCall
from tilewright.engine.engine import Engine
from tilewright.engine.logits import Logprob
from tilewright.engine.requests import Continuation, FinishReason
from tilewright.errors import InputError


@dataclass(frozen=True)
class Generation:
    """The continuation of one prompt."""

    text: str  # without special tokens, the end token or the stop string
    token_ids: list[int]  # every new token, up to and including the one that ended it
    finish_reason: FinishReason
    prompt_tokens: int
    first_token_seconds: float = field(default=0.0, compare=False, repr=False)
    seconds: float = field(default=0.0, compare=False, repr=False)
    logprobs: list[Logprob] | None = field(default=None, repr=False)  # one for each new token
    score: float | None = None  # from beam search
    alternatives: list[Generation] = field(default_factory=list, repr=False)
    prompt_logprobs: list[Logprob] | None = field(default=None, repr=False)  # from its second on
    tool_calls: list[ToolCall] = field(default_factory=list, repr=False)
    cached_tokens: int = field(default=0, compare=False, repr=False)  # of the prompt

    @property
    def sequences(self) -> list[Generation]:
        """All `num_return_sequences` continuations: this one, then its alternatives."""
        return [self, *self.alternatives]

    @property
    def tokens_per_second(self) -> float | None:
        """The rate of decoding after the first token. None if there was only one."""
        decoding = self.seconds - self.first_token_seconds
        return (len(self.token_ids) - 1) / decoding if decoding > 0 else None


class Update(NamedTuple):
    """What one of a request's sequences has gained."""

    sequence: int
    pieces: list[str]  # of text that has become final
    tokens: int
    logprobs: Sequence[Logprob]
    generation: Generation | None  # if it ended here


class Reader:
    """Turns one sequence's new tokens into text, up to the first stop string or tool call."""

    def __init__(
        self, detokenizer: Detokenizer, stops: StopFilter, calls: CallFilter | None = None
    ) -> None:
        self._detokenizer, self._filter, self._calls = detokenizer, stops, calls

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._calls.calls if self._calls and not self.stopped else []

    @property
    def stopped(self) -> bool:
        return self._filter.stopped

    def push(self, token: int, reason: FinishReason | None = None) -> str:
        """The text that `token` makes final. With a `reason`, the sequence ends there."""
        text = "" if reason == "stop" else self._detokenizer.push(token)
        if reason:
            text += self._detokenizer.rest()
        if self._calls:
            text = self._calls.push(text, is_last=reason is not None)
        text = self._filter.push(text)
        return text + self._filter.held if reason else text

    def fork(self) -> Self:
        calls = self._calls and self._calls.fork()
        return type(self)(copy(self._detokenizer), copy(self._filter), calls)

    def after(self, token: int) -> Self | None:
        """For beam search: a reader that has read `token` too, or None if it stopped there."""
        other = self.fork()
        other.push(token)
        return None if other.stopped else other


class _Sequence:
    """Reads a completion's new tokens, and ends it at a stop string.

    A draft, or other threads' steps, can take it past a stop string before it is read. Tokens are
    read one at a time and those extra ones are left out, so the result is always the same.
    """

    def __init__(self, request: Continuation, index: int, reader: Reader | None) -> None:
        self.generation: Generation | None = None
        self._request, self._index, self._reader = request, index, reader
        self._completion = completion = request.completions[index]
        self._length = completion.prompt_length
        self._pieces: list[str] = []
        self._first_token_seconds = 0.0

    def read(self, seconds: float) -> Update:
        completion, reader, already_read = self._completion, self._reader, len(self._pieces)
        start = self._length - completion.prompt_length
        while self.generation is None and self._length < len(completion.tokens):
            if self._length == completion.prompt_length:
                self._first_token_seconds = seconds
            self._length += 1
            reason = completion.finish_reason(self._length)
            if reader and (piece := reader.push(completion.tokens[self._length - 1], reason)):
                self._pieces.append(piece)
            if reason := "stop" if reader and reader.stopped else reason:
                completion.cancel()
                self.generation = self._result(reason, seconds)
        end, pieces = self._length - completion.prompt_length, self._pieces[already_read:]
        logprobs = completion.logprobs[start:end]
        return Update(self._index, pieces, end - start, logprobs, self.generation)

    def _result(self, reason: FinishReason, seconds: float) -> Generation:
        request, completion = self._request, self._completion
        is_scored = request.sampling.prompt_logprobs is not None
        tokens = completion.tokens[completion.prompt_length : self._length]
        return Generation(
            "".join(self._pieces),
            tokens,
            reason,
            request.input_length,
            self._first_token_seconds,
            seconds,
            None if completion.sampling.logprobs is None else completion.logprobs[: len(tokens)],
            completion.score,
            prompt_logprobs=request.prompt_logprobs if is_scored else None,
            tool_calls=self._reader.tool_calls if self._reader else [],
            cached_tokens=request.reused or 0,
        )


class Transcript:
    """Reads all the sequences of a request. Without a `reader`, they have no text."""

    def __init__(self, request: Continuation, reader: Reader | None) -> None:
        self.request = request
        self.generation: Generation | None = None
        self._reader = reader
        self._sequences: list[_Sequence] = []

    def read(self, seconds: float) -> list[Update]:
        """What has happened since the last call. `seconds` is the time so far."""
        sequences = self._sequences = self._sequences or [
            _Sequence(self.request, index, self._reader and self._reader.fork())
            for index in range(len(self.request.completions))
        ]
        if self.generation or not sequences:
            return []
        updates = [sequence.read(seconds) for sequence in sequences]
        generations = [sequence.generation for sequence in sequences if sequence.generation]
        if len(generations) == len(sequences):
            self.request.cancel()
            self.generation = replace(generations[0], alternatives=generations[1:])
        return [update for update in updates if update.tokens]

    def of(self, request: Continuation) -> Self:
        """Another request for the same prompt, to be read in the same way."""
        return type(self)(request, self._reader)

    def result(self) -> Generation:
        assert self.generation is not None, "the request has not finished"
        return self.generation


def transcribe(engine: Engine, transcripts: Sequence[Transcript]) -> Generator[str]:
    """Run the transcripts' requests to their end, yielding their first sequences' text."""
    started = time.perf_counter()
    with closing(engine.run([transcript.request for transcript in transcripts])) as changes:
        for index in changes:
            transcript = transcripts[index]
            error = transcript.request.error  # taken first, so all tokens before it get read
            updates = transcript.read(time.perf_counter() - started)
            if transcript.generation and len(transcripts) == 1:
                changes.close()  # frees the pages now, whether or not the reader asks again
            if updates and updates[0].sequence == 0:
                yield from updates[0].pieces
            if error and transcript.generation is None:
                raise error


class Stream(Iterator[str]):
    """The text of one generation, piece by piece. Closing or dropping it stops the work."""

    def __init__(self, engine: Engine, transcript: Transcript) -> None:
        self._transcript = transcript
        self._pieces = transcribe(engine, [transcript])

    @property
    def generation(self) -> Generation | None:
        """The whole result, once the stream has reached its end."""
        return self._transcript.generation

    def __next__(self) -> str:
        return next(self._pieces)

    def result(self) -> Generation:
        """Run to the end, skipping any text not yet read, and return the whole result."""
        for _ in self:
            pass
        if self.generation is None:
            raise InputError("the stream was closed before its end")
        return self.generation

    def close(self) -> None:
        """Stop the work. Any thread may call this."""
        self._transcript.request.cancel()
        with suppress(ValueError):  # another thread is reading, and will find the request cancelled
            self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
