"""What generating returns, whole or piece by piece."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Self

from tilewright.api.text import Detokenizer, StopFilter
from tilewright.engine.engine import Engine
from tilewright.engine.requests import Completion, FinishReason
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

    @property
    def tokens_per_second(self) -> float | None:
        """The rate of decoding after the first token. None if there was only one."""
        decoding = self.seconds - self.first_token_seconds
        return (len(self.token_ids) - 1) / decoding if decoding > 0 else None


class Transcript:
    """Reads a request's new tokens as text, and ends the request at a stop string.

    Other threads' steps can take the request past a stop string before it is read. Tokens are
    read one at a time and those extra ones are left out, so the result is always the same.
    """

    def __init__(
        self, request: Completion, detokenizer: Detokenizer | None, stops: Sequence[str]
    ) -> None:
        self.request = request
        self.generation: Generation | None = None
        self._detokenizer = detokenizer
        self._filter = StopFilter(stops)
        self._length = request.prompt_length
        self._pieces: list[str] = []
        self._first_token_seconds = 0.0

    def read(self, seconds: float) -> str:
        """The text that has become final since the last call. `seconds` is the time so far."""
        request, already_read = self.request, len(self._pieces)
        while self.generation is None and self._length < len(request.tokens):
            if self._length == request.prompt_length:
                self._first_token_seconds = seconds
            self._length += 1
            if reason := self._read_token():
                request.cancel()
                self.generation = Generation(
                    "".join(self._pieces),
                    request.tokens[request.prompt_length : self._length],
                    reason,
                    request.prompt_length,
                    self._first_token_seconds,
                    seconds,
                )
        return "".join(self._pieces[already_read:])

    def result(self) -> Generation:
        assert self.generation is not None, "the request has not finished"
        return self.generation

    def _read_token(self) -> FinishReason | None:
        reason = self.request.finish_reason(self._length)
        if self._detokenizer is None:
            return reason
        token = self.request.tokens[self._length - 1]
        text = "" if reason == "stop" else self._detokenizer.push(token)
        if reason is None:
            self._pieces.append(self._filter.push(text))
        else:
            self._pieces += (self._filter.push(text + self._detokenizer.rest()), self._filter.held)
        return "stop" if self._filter.stopped else reason


def transcribe(engine: Engine, transcripts: Sequence[Transcript]) -> Generator[str, None, None]:
    """Run the transcripts' requests to their end, yielding their text as it becomes final."""
    started = time.perf_counter()
    with closing(engine.run([transcript.request for transcript in transcripts])) as changes:
        for index in changes:
            transcript = transcripts[index]
            error = transcript.request.error  # taken first, so all tokens before it get read
            if piece := transcript.read(time.perf_counter() - started):
                yield piece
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
        piece = next(self._pieces)
        if self.generation is not None:
            self.close()  # frees the pages now, whether or not the reader asks again
        return piece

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
