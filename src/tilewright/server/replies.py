"""What the two routes that generate have in common: options in, and a reply whole or in chunks."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, ClassVar, NamedTuple

from starlette.responses import Response, StreamingResponse

from tilewright.api.generation import Transcript, Update
from tilewright.api.model import Model
from tilewright.engine.requests import Continuation
from tilewright.server import bodies
from tilewright.server.errors import Refusal, event, json_response
from tilewright.server.workers import Writer, Writing

Json = dict[str, Any]
GROUP = 8  # choices that share one prompt's work; more would make other requests wait for them

# A schema may take seconds to compile, which must not hold up requests that have none.
_grammar_threads = ThreadPoolExecutor(2, "grammar")
_SAME_NAMES = {
    *(
        "seed",
        "temperature",
        "top_p",
        "min_p",
        "ignore_eos",
        "response_format",
        "prompt_lookup_num_tokens",
    ),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}


def shared_options(body: bodies.Generating) -> Json:
    """For one choice. OpenAI's API samples by default."""
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    return {name: getattr(body, name) for name in _SAME_NAMES} | {
        "do_sample": True,
        "top_k": body.top_k and max(body.top_k, 0),
        "num_beams": 1,
        "num_return_sequences": 1,
        "min_new_tokens": body.min_tokens,
        "stop": stops and [stop for stop in stops if stop],
        "logit_bias": {int(token): bias for token, bias in (body.logit_bias or {}).items()},
    }


def token_text(spelling: bytes) -> str:
    """Part of a character is written as OpenAI writes it, so that no two tokens look alike."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class Part(NamedTuple):
    """Some of one prompt's choices, which run as one request of the engine's."""

    prompt: int
    first: int  # the index of its first choice, among all the reply's
    transcript: Transcript


class Reply(ABC):
    """Making one checks and tokenises a request, which is too slow for the event loop."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, body: bodies.Generating, model: Model) -> None:
        self._usage_options, self._tokenizer = body.stream_options, model.tokenizer
        self._new_tokens = self._choices = 0
        self._parts: list[Part] = []
        self._leaders: list[Continuation] = []  # one for each prompt, which usage counts once
        for index, prompt in enumerate(self.read(body, model)):
            groups = model.engine.groups(prompt.request, body.n, GROUP)
            self._leaders.append(groups[0])
            for request in groups:
                self._parts.append(Part(index, self._choices, prompt.of(request)))
                self._choices += request.width

    @abstractmethod
    def read(self, body: Any, model: Model) -> list[Transcript]:
        """Each prompt's request, for one choice."""

    @abstractmethod
    def choice(self, part: Part, update: Update) -> Json:
        """Of a whole reply. Its one update holds all of the sequence."""

    @abstractmethod
    def chunks(self, part: Part, update: Update) -> Iterator[Json]:
        """The choices to stream for an update, one in each chunk."""

    @classmethod
    async def answer(cls, body: bodies.Generating, writer: Writer, cleanup: ExitStack) -> Response:
        arrived, has_grammar = (
            time.perf_counter(),
            body.response_format or getattr(body, "tools", None),
        )
        threads = _grammar_threads if has_grammar else None
        reply = await asyncio.get_running_loop().run_in_executor(threads, cls, body, writer.model)
        job = Writing([part.transcript for part in reply._parts], body.stream, arrived)
        cleanup.enter_context(writer.running(job))
        head = {
            "id": f"{cls.id_prefix}-{secrets.token_hex(12)}",
            "object": cls.chunk_kind if body.stream else cls.whole_kind,
            "created": int(time.time()),
            "model": writer.name,
        }
        if body.stream:
            headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
            return StreamingResponse(reply._stream(job, head), 200, headers, "text/event-stream")
        for _ in reply._parts:
            await job.next_event()
        return await asyncio.to_thread(reply._whole, head)

    def _whole(self, head: Json) -> Response:
        choices: list[Json] = []
        for part in self._parts:
            for place, each in enumerate(part.transcript.result().sequences):
                update = Update(place, [each.text], len(each.token_ids), each.logprobs or [], each)
                self._count(update)
                choices.append(self.choice(part, update))
        return json_response(head | {"choices": choices, "usage": self._usage()})

    def _count(self, update: Update) -> None:
        self._new_tokens += update.tokens

    async def _stream(self, job: Writing, head: Json) -> AsyncIterator[bytes]:
        has_usage, unfinished, begun = self._usage_options.include_usage, self._choices, set()
        if has_usage:
            head["usage"] = None
        try:
            while unfinished:
                index, updates = await job.next_event()
                part = self._parts[index]
                unfinished -= sum([update.generation is not None for update in updates])
                if index not in begun and part.transcript.request.prompt_logprobs:
                    yield await asyncio.to_thread(self._events, head, part, updates)
                elif events := self._events(head, part, updates):
                    yield events
                begun.add(index)
        except Exception as error:  # the status has been sent, so clients look for this instead
            yield event(Refusal.of(error).body())
            return
        last = event(head | {"choices": [], "usage": self._usage()}) if has_usage else b""
        yield last + b"data: [DONE]\n\n"

    def _events(self, head: Json, part: Part, updates: list[Update]) -> bytes:
        events = []
        for update in updates:
            self._count(update)
            if self._usage_options.continuous_usage_stats:
                head["usage"] = self._usage()
            events += [event(head | {"choices": [each]}) for each in self.chunks(part, update)]
        return b"".join(events)

    def _usage(self) -> Json:
        prompt_tokens = sum([request.input_length for request in self._leaders])
        cached_tokens = sum([request.reused or 0 for request in self._leaders])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
