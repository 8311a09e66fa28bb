"""/v1/chat/completions."""

import secrets
import string
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from tilewright.api.chat import joined_parts
from tilewright.api.generation import Generation, Transcript, Update
from tilewright.api.model import Model
from tilewright.errors import InputError
from tilewright.server import bodies
from tilewright.server.errors import Refusal
from tilewright.server.replies import Json, Part, Reply, shared_options, token_text

_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def read(self, body: bodies.Chat, model: Model) -> list[Transcript]:
        if body.top_logprobs and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        options = shared_options(body) | {
            "max_new_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "chat_template_kwargs": body.chat_template_kwargs,
            "continue_final_message": body.continue_final_message,
        }
        messages = [_message(each, f"messages[{n}]") for n, each in enumerate(body.messages)]
        self._begun: set[int] = set()
        return [model.chat_transcript(messages, options)]

    def choice(self, part: Part, update: Update) -> Json:
        generation = update.generation
        assert generation is not None
        message: Json = {"role": "assistant", "content": generation.text, "refusal": None}
        if generation.tool_calls:
            message |= {"content": generation.text or None, "tool_calls": _calls(generation)}
        return {
            "index": part.first + update.sequence,
            "message": message,
            "logprobs": self._logprobs(part, update),
            "finish_reason": _finish_reason(generation),
        }

    def chunks(self, part: Part, update: Update) -> Iterator[Json]:
        index = part.first + update.sequence

        def chunk(delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
            return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

        if index not in self._begun:
            self._begun.add(index)
            yield chunk({"role": "assistant", "content": ""})
        if update.pieces or update.logprobs:
            yield chunk({"content": "".join(update.pieces)}, self._logprobs(part, update))
        if update.generation:
            for place, call in enumerate(_calls(update.generation)):
                yield chunk({"tool_calls": [{"index": place, **call}]})
            yield chunk({}, reason=_finish_reason(update.generation))

    def _logprobs(self, part: Part, update: Update) -> Json | None:
        def token(id: int, logprob: float) -> Json:
            spelling = self._tokenizer.token_bytes(id)
            return {"token": token_text(spelling), "logprob": logprob, "bytes": list(spelling)}

        sampling = part.transcript.request.sampling
        if sampling.logprobs is None:
            return None
        content = [
            token(entry.token_id, entry.logprob)
            | {"top_logprobs": [token(*pair) for pair in entry.top.items()]}
            for entry in update.logprobs
            if entry.token_id not in sampling.end_tokens
        ]
        return {"content": content, "refusal": None}


def _finish_reason(generation: Generation) -> str:
    is_call = generation.tool_calls and generation.finish_reason == "stop"
    return "tool_calls" if is_call else generation.finish_reason


def _calls(generation: Generation) -> list[Json]:
    def new_id() -> str:  # Mistral's templates take back no other kind
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    return [
        {"id": new_id(), "type": "function", "function": vars(call)}
        for call in generation.tool_calls
    ]


def _message(message: Json, name: str) -> Json:
    """As chat templates take it."""
    result = {key: value for key, value in message.items() if value not in (None, [])}
    for key in result.keys() & {"audio", "function_call"}:
        raise Refusal(400, f"{name}.{key} is not supported", f"{name}.{key}")
    if not isinstance(role := result.get("role"), str) or role not in _ROLES:
        raise Refusal(400, f"{name}.role must be one of {', '.join(_ROLES)}", f"{name}.role")
    result["role"] = _ROLES[role]
    content = result.get("content", result.get("refusal", "") if role == "assistant" else None)
    if isinstance(content, list):
        try:
            content = joined_parts(content, f"{name}.content")
        except InputError as error:
            raise Refusal(400, str(error), f"{name}.content") from None
    if not isinstance(content, str):
        raise Refusal(400, f"{name}.content must be a string or a list of parts", f"{name}.content")
    result["content"] = content
    if "tool_calls" in result:
        calls = result["tool_calls"] if isinstance(result["tool_calls"], list) else [None]
        result["tool_calls"] = [_call(c, f"{name}.tool_calls[{n}]") for n, c in enumerate(calls)]
    return result


def _call(call: Any, name: str) -> Json:
    match call:
        case {"function": {"name": str(function), "arguments": str(text)}}:
            try:
                arguments = from_json(text or "{}")
            except ValueError as error:
                raise Refusal(400, f"the arguments of {name} are not JSON: {error}", name) from None
            return {**call, "function": {"name": function, "arguments": arguments}}
    raise Refusal(400, f"{name} must have a function, with its name and arguments as strings", name)
