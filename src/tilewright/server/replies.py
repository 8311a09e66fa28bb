"""What the two routes that generate have in common: options in, and a reply whole or in chunks."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from typing import Any, ClassVar

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from tilewright.api.generation import Transcript, Update
from tilewright.api.model import Model
from tilewright.engine.sampling import GREEDY_TEMPERATURE
from tilewright.server import bodies
from tilewright.server.errors import Refusal, json_response
from tilewright.server.workers import Writer, Writing

Json = dict[str, Any]
_SAME_NAMES = {
    *("seed", "top_p", "min_p", "ignore_eos", "response_format", "prompt_lookup_num_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}


def shared_options(body: bodies.Generating) -> Json:
    """OpenAI's API samples by default, and lets several choices all be greedy."""
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    return {name: getattr(body, name) for name in _SAME_NAMES} | {
        "do_sample": True,
        "temperature": GREEDY_TEMPERATURE if body.temperature == 0 else body.temperature,
        "top_k": body.top_k and max(body.top_k, 0),
        "num_beams": 1,
        "num_return_sequences": body.n,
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


class Reply(ABC):
    """Making one checks and tokenises a request, which is too slow for the event loop."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    transcripts: list[Transcript]

    def __init__(self, body: bodies.Generating, model: Model) -> None:
        self._usage_options, self._n = body.stream_options, body.n
        self._tokenizer = model.tokenizer
        self._new_tokens = 0

    @abstractmethod
    def choice(self, transcript: Transcript, index: int, update: Update) -> Json:
        """Of a whole reply. Its one update holds all of the sequence."""

    @abstractmethod
    def chunks(self, transcript: Transcript, index: int, update: Update) -> Iterator[Json]:
        """The choices to stream for an update, one in each chunk."""

    @classmethod
    async def answer(cls, body: bodies.Generating, writer: Writer, cleanup: ExitStack) -> Response:
        arrived = time.perf_counter()
        reply = await asyncio.to_thread(cls, body, writer.model)
        job = Writing(reply.transcripts, body.stream)
        job.arrived = arrived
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
        for _ in reply.transcripts:
            await job.next_event()
        return await asyncio.to_thread(reply._whole, head)

    def _whole(self, head: Json) -> Response:
        choices: list[Json] = []
        for transcript in self.transcripts:
            for place, each in enumerate(transcript.result().sequences):
                update = Update(place, [each.text], len(each.token_ids), each.logprobs or [], each)
                self._count(update)
                choices.append(self.choice(transcript, len(choices), update))
        return json_response(head | {"choices": choices, "usage": self._usage()})

    def _count(self, update: Update) -> None:
        self._new_tokens += update.tokens

    async def _stream(self, job: Writing, head: Json) -> AsyncIterator[bytes]:
        options, unfinished = self._usage_options, len(self.transcripts) * self._n
        if options.include_usage:
            head["usage"] = None
        try:
            while unfinished:
                prompt, updates = await job.next_event()
                transcript, events = self.transcripts[prompt], []
                for update in updates:
                    unfinished -= update.generation is not None
                    self._count(update)
                    if options.continuous_usage_stats:
                        head["usage"] = self._usage()
                    choices = self.chunks(transcript, prompt * self._n + update.sequence, update)
                    events += [_event(head | {"choices": [choice]}) for choice in choices]
                if events:
                    yield b"".join(events)
        except Exception as error:  # the status has been sent, so clients look for this instead
            yield _event(Refusal.of(error).body())
            return
        last = (
            _event(head | {"choices": [], "usage": self._usage()}) if options.include_usage else b""
        )
        yield last + b"data: [DONE]\n\n"

    def _usage(self) -> Json:
        requests = [transcript.request for transcript in self.transcripts]
        prompt_tokens = sum([request.input_length for request in requests])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum([r.reused or 0 for r in requests])},
        }


def _event(data: Json) -> bytes:
    # Some clients split lines at U+2028 and its kin, which only an escape gets past them.
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True, inf_nan_mode="null")
