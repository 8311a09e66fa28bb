"""Text to token ids, and token ids back to text as they arrive."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from tilewright.engine.engine import ContextError
from tilewright.errors import InputError, ModelError
from tilewright.models.checkpoint import read_bytes, read_json

_REPLACEMENT = "\ufffd"  # what bytes decode to when they are not, or not yet, a character
_CHARACTER_BYTES = 4  # the most in UTF-8, and so the most tokens that one character spans
_MAX_PENDING = 32


class Tokenizer:
    """A checkpoint's tokenizer.json."""

    def __init__(self, path: Path) -> None:
        content = read_bytes(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        except Exception as error:  # the library raises nothing more specific
            raise ModelError(f"{path} is damaged: {error}") from None
        self._follow_config(read_json(path.with_name("tokenizer_config.json"), optional=True))
        # Settings left over from training would silently cut or pad prompts.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token for token, details in added.items() if details.special}

    def _follow_config(self, config: Mapping[str, Any]) -> None:
        """For SentencePiece Llamas, transformers overrules tokenizer.json on where spaces go."""
        is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
        if is_llama and getattr(self._tokenizer.model, "byte_fallback", False):
            scheme = "always" if config.get("legacy") else "first"
            self._tokenizer.normalizer = None
            self._tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
                prepend_scheme="never" if config.get("add_prefix_space") is False else scheme,
                split=False,
            )

    def encode(self, text: str, *, max_context: int, add_special_tokens: bool) -> list[int]:
        """The ids of `text`. A text far past `max_context` is refused without reading it all."""
        size = 16 * max_context + 1024
        while True:
            head = text[:size]
            try:
                head.encode()
            except UnicodeEncodeError as error:
                raise InputError(
                    f"the prompt is not valid Unicode at character {error.start}"
                ) from None
            ids: list[int] = self._tokenizer.encode(head, add_special_tokens=add_special_tokens).ids
            if size >= len(text):
                return ids
            if len(ids) > 2 * max_context:  # the margin covers the word that was cut
                raise ContextError(
                    f"the prompt has over {len(ids)} tokens, but the context holds {max_context}"
                )
            size *= 2

    def decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids)
        return text

    def has_text(self, token: int) -> bool:
        """False for special tokens, and for the rows with which models pad their vocabulary."""
        return token not in self._special and self._tokenizer.id_to_token(token) is not None


class Detokenizer:
    """Decodes a token at a time, in linear time, and gives out only whole characters.

    A token's text depends on what precedes it: SentencePiece drops a leading space at the start
    of a text. So new tokens are decoded behind the last few, whose text is then cut off.
    """

    def __init__(self, tokenizer: Tokenizer, preceding: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        self._follow([])
        tail = [token for token in preceding[-_MAX_PENDING:] if tokenizer.has_text(token)]
        for count in range(1, _CHARACTER_BYTES + 1):
            if _REPLACEMENT not in tokenizer.decode(tail[-count:]):
                self._follow(tail[-count:])
                break

    def push(self, token: int) -> str:
        """The text that `token` completes."""
        if not self._tokenizer.has_text(token):
            return ""
        self._pending = [*self._pending, token]  # a new list, which no shallow copy shares
        text = self._decode(self._pending)
        if not text.endswith(_REPLACEMENT):
            self._follow(self._pending)
            self._pending = []
            return text
        if len(self._pending) >= _MAX_PENDING and text.endswith(_REPLACEMENT * _CHARACTER_BYTES):
            # A long run of invalid bytes. Only the last few can still become a character.
            invalid = self._pending[:-_CHARACTER_BYTES]
            self._pending = self._pending[-_CHARACTER_BYTES:]
            text = self._decode(invalid)
            self._follow([])
            return text
        return ""

    def rest(self) -> str:
        """The text of the tokens held back, for when no more will come."""
        return self._decode(self._pending)

    def _follow(self, tokens: list[int]) -> None:
        self._context, self._context_text = tokens, self._tokenizer.decode(tokens)

    def _decode(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(self._context + tokens)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # With byte fallback, one invalid byte spoils the whole run of bytes, context included.
        return self._tokenizer.decode(tokens)


class StopFilter:
    """Passes text on up to the first stop string, holding back whatever could begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self.held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.held + text
        if matches := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.held, self.stopped = "", True
            return text[: min(matches)]
        safe = max(0, len(text) - self._longest + 1)
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self.held = text[safe:]
        return text[:safe]
