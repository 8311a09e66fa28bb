"""Text to token ids, and token ids back to text as they arrive."""

import os
import re
import sys
from collections.abc import Collection, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from tokenizers import decoders, models, normalizers

from tilewright.api import vocabulary
from tilewright.api.framing import Frame
from tilewright.engine.engine import ContextError
from tilewright.errors import InputError

MAX_CHARACTERS = 1 << 19  # the most that is read of a text that may be cut
_CUT_WORD_TOKENS = 128  # how many of an excerpt's last tokens may differ from the whole text's
_REPLACEMENT = "\ufffd"  # what bytes decode to when they are not, or not yet, a character
_CHARACTER_BYTES = 4  # the most in UTF-8, and so the most tokens that one character spans
_MAX_PENDING = 32
_FIRST_PROCESS = os.getpid()
# What clean_up_tokenization_spaces removes the spaces from, in transformers' order.
_LOOSE = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as letters from U+0100 on.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_SPELLED_BYTES = dict(enumerate(_UNPRINTABLE, 0x100))
_MAYBE_LOOSE = re.compile(r"(?: [n'vr]{0,2})*\Z")


class Excerpt(NamedTuple):
    ids: list[int]  # without special tokens
    is_whole: bool


class Tokenizer:
    """A checkpoint's tokenizer. It never changes, so threads and forks can share it."""

    def __init__(self, path: Path, lower_case: bool = False) -> None:
        self.settings = vocabulary.read_settings(path.parent)
        self._tokenizer = tokenizer = vocabulary.read_tokenizer(path, self.settings)
        side = (tokenizer.truncation or {}).get("direction")
        self._cuts_left = self.settings.get("truncation_side", side) == "left"
        # Settings left over from training would silently cut or pad prompts.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if lower_case:
            steps = [normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        added = tokenizer.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {id: token.content for id, token in added.items()}
        self._special = {token for token, details in added.items() if details.special}
        # BPE keeps a text's own spaces, and so transformers does not tidy its output.
        self.tidies_spaces = bool(
            self.settings.get("clean_up_tokenization_spaces")
        ) and not isinstance(tokenizer.model, models.BPE)

    @classmethod
    def find(cls, folder: Path, lower_case: bool = False) -> Self | None:
        """The tokenizer of a checkpoint, if it has one."""
        path = vocabulary.find_file(folder)
        return None if path is None else cls(path, lower_case)

    def encode(
        self, text: str, *, max_context: int = sys.maxsize, add_special_tokens: bool = True
    ) -> list[int]:
        """The ids of `text`. A text far past `max_context` is refused without reading it all."""
        size = 16 * max_context + 1024
        while True:
            head = text[:size]
            check_unicode(head, "the prompt")
            ids: list[int] = self._tokenizer.encode(head, add_special_tokens=add_special_tokens).ids
            if size >= len(text):
                return ids
            if len(ids) > 2 * max_context:  # the margin covers the word that was cut
                raise ContextError(
                    f"the prompt has over {len(ids)} tokens, but the context holds {max_context}"
                )
            size *= 2

    def encode_whole(self, texts: Sequence[str], max_length: int) -> list[list[int]]:
        """The ids of each text, cut to `max_length`, special tokens included."""
        frame = self.frames[1]
        excerpts = self.excerpts(texts, max_length)
        return [frame.ids(frame.cut([excerpt.ids], max_length)) for excerpt in excerpts]

    def excerpts(self, texts: Sequence[str], tokens: int) -> list[Excerpt]:
        """Each text's ids, or enough of them to cut it to `tokens`."""
        size = min(8 * tokens + 1024, MAX_CHARACTERS)
        clipped = [self.clip(text, size) for text in texts]
        # The library's own threads do not survive a fork.
        if os.getpid() == _FIRST_PROCESS:
            encodings = self._tokenizer.encode_batch_fast(clipped, add_special_tokens=False)
        else:
            encodings = [self._tokenizer.encode(text, add_special_tokens=False) for text in clipped]
        excerpts = []
        for text, encoding in zip(texts, encodings, strict=True):
            ids, read = encoding.ids, size
            while read < min(len(text), MAX_CHARACTERS) and len(ids) < tokens + _CUT_WORD_TOKENS:
                read = min(4 * read, MAX_CHARACTERS)
                ids = self._tokenizer.encode(self.clip(text, read), add_special_tokens=False).ids
            excerpts.append(Excerpt(ids, read >= len(text)))
        return excerpts

    def clip(self, text: str, characters: int) -> str:
        """The end of `text` that truncation keeps."""
        return text[-characters:] if self._cuts_left else text[:characters]

    @cached_property
    def frames(self) -> dict[int, Frame]:
        """For one text and for two."""
        word = f"a {self._tokenizer.id_to_token(0)}"  # a text that cannot encode to nothing
        return {n: Frame(self._tokenizer.encode(*[word] * n), self._cuts_left) for n in (1, 2)}

    def decode(self, ids: list[int]) -> str:
        """Special tokens included: see `has_text`."""
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        piece = self._tokenizer.id_to_token(token) or ""
        if token in self.added_tokens:
            return piece.encode()
        if isinstance(self._tokenizer.decoder, decoders.ByteLevel):
            return piece.translate(_SPELLED_BYTES).encode("latin-1", "replace")
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self.decode([token, token]).removeprefix(self.decode([token])).encode()

    def showing(self, tokens: Collection[int]) -> Self:
        """A tokenizer for which these special tokens have text."""
        other = copy(self)
        other._special = self._special.difference(tokens)
        return other

    def special_tokens_in(self, texts: Collection[str]) -> list[int]:
        return [id for text in texts for id in self._special if self.added_tokens[id] in text]

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def as_json(self) -> str:
        return str(self._tokenizer.to_str())

    def has_text(self, token: int) -> bool:
        """False for special tokens, and for the rows with which models pad their vocabulary."""
        return token not in self._special and self._tokenizer.id_to_token(token) is not None


def check_unicode(text: str, subject: str) -> None:
    """Refuse a lone surrogate, which the library would call a TypeError."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{subject} is not valid Unicode at character {error.start}") from None


class Detokenizer:
    """Decodes a token at a time, in linear time, and gives out only whole characters.

    A token's text depends on what precedes it: SentencePiece drops a leading space at the start
    of a text. So new tokens are decoded behind the last few, whose text is then cut off.
    """

    def __init__(self, tokenizer: Tokenizer, preceding: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        self._untidied = ""  # text whose spaces the next tokens may remove
        self._follow([])
        tail = [token for token in preceding[-_MAX_PENDING:] if tokenizer.has_text(token)]
        for count in range(1, _CHARACTER_BYTES + 1):
            if _REPLACEMENT not in tokenizer.decode(tail[-count:]):
                self._follow(tail[-count:])
                break

    def push(self, token: int) -> str:
        """The text that `token` completes."""
        text = self._characters(token)
        if not self._tokenizer.tidies_spaces:
            return text
        text = self._untidied + text
        settled = _MAYBE_LOOSE.sub("", text, count=1)
        self._untidied = text[len(settled) :]
        return _tidy(settled)

    def rest(self) -> str:
        """The text of the tokens held back, for when no more will come."""
        text = self._decode(self._pending)
        return _tidy(self._untidied + text) if self._tokenizer.tidies_spaces else text

    def _characters(self, token: int) -> str:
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

    def _follow(self, tokens: list[int]) -> None:
        self._context, self._context_text = tokens, self._tokenizer.decode(tokens)

    def _decode(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(self._context + tokens)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # With byte fallback, one invalid byte spoils the whole run of bytes, context included.
        return self._tokenizer.decode(tokens)


def _tidy(text: str) -> str:
    for loose in _LOOSE:
        text = text.replace(loose, loose.strip())
    return text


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
