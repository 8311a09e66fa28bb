"""Rows through a model that writes text. Each row starts as soon as the batch has room for it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from itertools import chain, count
from typing import Any

from tilewright.api.bulk.results import Result, Task
from tilewright.api.bulk.rows import Row
from tilewright.api.generation import Generation, Transcript
from tilewright.api.model import Model
from tilewright.api.options import Options
from tilewright.api.prompting import Prompting
from tilewright.engine.engine import Engine
from tilewright.engine.requests import Request
from tilewright.errors import InputError, ModelError

FIELDS = ("prompt", "messages", "text")
# How far reading may run ahead of a slow row. The results wait in memory for their turn.
WINDOW_ROWS, WINDOW_BYTES = 16_384, 64 << 20


def generating(model: Model, prompting: Prompting, options: Options) -> Task:
    model.require("generate")
    prompting.check(model)

    def begin(prompt: Any, tools: Any = None) -> Transcript:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            raise InputError("a row takes one prompt, not a list of them: give each its own line")
        if messages := prompting.messages(model, prompt):
            return model.chat_transcript(messages, {**options, "tools": tools})
        if tools:
            raise InputError("tools need a text or messages, and the chat template")
        return model.transcripts([prompt], options)[0]

    begin([0])  # a mistake in the options is not the fault of each row
    with suppress(InputError):  # nor is a chat template that fails on the plainest of chats
        begin("Hello")
    return Task(
        "generate", {**options, **prompting._asdict()}, partial(_results, model.engine, begin)
    )


def _results(
    engine: Engine, begin: Callable[[Any, Any], Transcript], rows: Iterator[Row]
) -> Iterator[list[Result]]:
    for first in rows:  # more than once only if the window fills
        window = _Window(begin)
        with closing(engine.run(window.requests(chain([first], rows)))) as changes:
            for index in changes:
                window.read(index)
                if ready := window.take_ready():
                    yield ready
        if ready := window.take_ready():
            yield ready


class _Window:
    """The rows that have been read but not written. Those still running have no fields."""

    def __init__(self, begin: Callable[[Any, Any], Transcript]) -> None:
        self._begin = begin
        self._results: deque[Result] = deque()
        self._running: dict[int, tuple[Result, Transcript]] = {}  # by the engine's index

    def requests(self, rows: Iterator[Row]) -> Iterator[Request]:
        indices = count()
        for row in rows:
            self._results.append(result := Result.of(row))
            if not result.fields:
                try:
                    transcript = self._begin(row.value, row.tools)
                except (InputError, ModelError) as error:  # its data can break the template
                    result.fields["error"] = str(error)
                else:
                    self._running[next(indices)] = result, transcript
                    yield transcript.request
            if self._is_full():
                return

    def read(self, index: int) -> None:
        if index not in self._running:
            return
        result, transcript = self._running[index]
        error = transcript.request.error  # taken first, so all tokens before it get read
        transcript.read(seconds=0)
        if transcript.generation:
            result.fields.update(_fields(transcript.generation))
        elif error:
            result.fields["error"] = str(error)
        if result.fields:
            del self._running[index]

    def take_ready(self) -> list[Result]:
        ready = []
        while self._results and self._results[0].fields:
            ready.append(self._results.popleft())
        return ready

    def _is_full(self) -> bool:
        results = self._results
        size = results[-1].row.end.size - results[0].row.end.size if results else 0
        return len(results) >= WINDOW_ROWS or size >= WINDOW_BYTES


def _fields(generation: Generation) -> dict[str, Any]:
    """Without the times, so that two runs write the same bytes."""
    fields = {
        "text": generation.text,
        "finish_reason": generation.finish_reason,
        "prompt_tokens": generation.prompt_tokens,
        "token_ids": generation.token_ids,
        "tool_calls": [*map(asdict, generation.tool_calls)] or None,
        "score": generation.score,
        "logprobs": [*map(asdict, generation.logprobs or [])] or None,
        "prompt_logprobs": [*map(asdict, generation.prompt_logprobs or [])] or None,
        "alternatives": [*map(_fields, generation.alternatives)] or None,
    }
    return {name: value for name, value in fields.items() if value is not None}
