"""/v1/completions."""

from collections.abc import Iterator, Sequence

from tilewright.api.generation import Transcript, Update
from tilewright.api.model import Model
from tilewright.api.text import Detokenizer
from tilewright.engine.logits import Logprob
from tilewright.server import bodies
from tilewright.server.errors import Refusal
from tilewright.server.replies import Json, Part, Reply, shared_options, token_text

MAX_ECHOED_LOGPROBS = 1 << 21  # of all a request's choices, alternatives included


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def read(self, body: bodies.Completion, model: Model) -> list[Transcript]:
        self._body = body
        self._prompts = bodies.batch(body.prompt, "prompt", bodies.MAX_SEQUENCES // body.n)
        options = shared_options(body) | {
            "max_new_tokens": max(body.max_tokens, 1),  # with 0, that token is left out
            "logprobs": body.logprobs,
            "prompt_logprobs": body.logprobs if body.echo else None,
        }
        transcripts = model.transcripts(self._prompts, options, len(self._prompts) > 1)
        if body.echo and body.logprobs is not None:
            count = (
                sum(each.request.input_length for each in transcripts)
                * body.n
                * (body.logprobs + 1)
            )
            if count > MAX_ECHOED_LOGPROBS:
                message = f"echo would give {count:,} log-probabilities"
                raise Refusal(400, f"{message}, and the limit is {MAX_ECHOED_LOGPROBS:,}", "echo")
        self._rulers: dict[int, _Ruler] = {}  # of the choices that have begun
        return transcripts

    def choice(self, part: Part, update: Update) -> Json:
        index = part.first + update.sequence
        text, logprobs, generation = "".join(update.pieces), update.logprobs, update.generation
        reason = generation.finish_reason if generation else None
        if not self._body.max_tokens:
            text, logprobs, reason = "", [], "length"
        table: dict[str, list[object]] = {
            name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        if index not in self._rulers:
            text = self._begin(part, index, table) + text
        self._add(table, logprobs, self._rulers[index])
        has_table = self._body.logprobs is not None
        return {
            "index": index,
            "text": text,
            "logprobs": table if has_table else None,
            "finish_reason": reason,
        }

    def chunks(self, part: Part, update: Update) -> Iterator[Json]:
        choice = self.choice(part, update)
        if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
            yield choice

    def _count(self, update: Update) -> None:
        if self._body.max_tokens:
            super()._count(update)

    def _begin(self, part: Part, index: int, table: Json) -> str:
        """Start a choice, and return what it echoes. Offsets count from the prompt's start."""
        request, tokenizer = part.transcript.request, self._tokenizer
        prompt, ids = self._prompts[part.prompt], request.tokens[: request.prompt_length]
        is_needed = self._body.echo or self._body.logprobs is not None
        text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt) if is_needed else ""
        if request.sampling.prompt_logprobs is not None:
            spelled = [id for id, name in tokenizer.added_tokens.items() if name in text]
            ruler = _Ruler(Detokenizer(tokenizer.showing(spelled), []), 0)
            first = self._name(ids[0]), None, None, ruler.push(ids[0])  # nothing predicts it
            for column, value in zip(table.values(), first, strict=True):
                column.append(value)
            self._add(table, request.prompt_logprobs, ruler)
        self._rulers[index] = _Ruler(Detokenizer(tokenizer, ids), len(text))
        return text if self._body.echo else ""

    def _add(self, table: Json, entries: Sequence[Logprob], ruler: _Ruler) -> None:
        for entry in entries:
            top = entry.top | {entry.token_id: entry.logprob}
            table["tokens"].append(self._name(entry.token_id))
            table["token_logprobs"].append(entry.logprob)
            table["top_logprobs"].append({self._name(id): value for id, value in top.items()})
            table["text_offset"].append(ruler.push(entry.token_id))

    def _name(self, token: int) -> str:
        return token_text(self._tokenizer.token_bytes(token))


class _Ruler:
    """Tells at which character each token begins."""

    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer, self._length = detokenizer, start

    def push(self, token: int) -> int:
        start = self._length
        self._length += len(self._detokenizer.push(token))
        return start
