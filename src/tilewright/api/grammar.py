"""Structured output: grammars in llguidance's dialect of Lark, and the tokens that they allow."""

import json
import re
from collections.abc import Collection, Mapping
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tilewright.api.grammar_trial import try_grammar
from tilewright.api.schemas import enforceable
from tilewright.api.text import Tokenizer
from tilewright.errors import InputError, require_extra
from tilewright.sizes import format_size

MAX_SCHEMA_BYTES = 256 << 10  # of a response format, or of all tools together

# Given a choice of whitespace, a small model can write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Forced text is tokenised whole, which would turn a string that spells a special token into one.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


def check_size(value: object, subject: str) -> None:
    try:
        size = len(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{subject} is not JSON: {error}") from None
    if size > MAX_SCHEMA_BYTES:
        limit = format_size(MAX_SCHEMA_BYTES)
        raise InputError(f"{subject} takes {format_size(size)}, and the limit is {limit}")


def json_rule(schema: Mapping[str, Any], is_strict: bool = True) -> str:
    """Unless it is strict, keywords that cannot be enforced are passed over, not refused."""
    options = {**_LAYOUT, "lenient": not is_strict, "coerce_one_of": not is_strict}
    return "%json " + json.dumps({**enforceable(schema, is_strict), "x-guidance": options})


def answer_rule(response_format: object) -> str | None:
    """For a `response_format` as OpenAI's API takes it. None allows any text."""
    check_size(response_format, "response_format")
    match response_format:
        case None:
            return None
        case {"type": "text", **rest} if not rest:
            return None
        case {"type": "json_object", **rest} if not rest:
            return json_rule({"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **rest}}:
            return json_rule(schema, rest.get("strict") is not False)
    raise InputError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": {...}}}'
    )


class Lexicon:
    """A model's tokens as llguidance sees them. Making one takes some tenths of a second."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        require_extra("serve", "structured output", "llguidance")
        from llguidance import LLTokenizer

        self._tokenizer, self._vocabulary, self._ends = tokenizer, vocabulary, end_tokens
        try:
            size = max(vocabulary, tokenizer.size)
            self._tokens = LLTokenizer(tokenizer.as_json(), size, sorted(end_tokens))
        except ValueError as error:
            raise InputError(f"structured output cannot use this tokenizer: {error}") from None

    @cached_property
    def markers(self) -> dict[str, int]:
        """The tokens that a grammar must name by number, since no text matches them."""
        added = self._tokenizer.added_tokens.items()
        return {text: id for id, text in added if self._tokens.is_special_token(id)}

    def pieces(self, text: str) -> list[str]:
        """`text`, cut before and after each marker."""
        present = sorted((each for each in self.markers if each in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [piece for piece in pieces if piece]

    def literal(self, text: str) -> str:
        """A rule that matches just this text."""
        markers = self.markers
        rules = [f"<[{markers[p]}]>" if p in markers else json.dumps(p) for p in self.pieces(text)]
        return " ".join(rules) or '""'

    def marker_rule(self, but: str) -> str | None:
        """Any marker that does not end the answer, such as one that begins a model's thinking."""
        ids = [id for text, id in self.markers.items() if text != but and id not in self._ends]
        return f"<[{','.join(map(str, sorted(ids)))}]>" if ids else None

    def grammar(self, lark: str, subject: str) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        if problem := try_grammar(lark):
            raise InputError(f"{subject} cannot be enforced: {problem}")
        limits = LLParserLimits(verbose_errors=False)  # which would quote the whole grammar
        matcher = LLMatcher(self._tokens, _OPTIONS + lark, log_level=0, limits=limits)
        return Matcher(matcher, self._vocabulary, subject)


class Matcher:
    """The engine's `Grammar`. Where the text may end, it allows the end tokens."""

    def __init__(self, matcher: Any, vocabulary: int, subject: str) -> None:
        self._matcher, self._vocabulary, self._subject = matcher, vocabulary, subject
        self._check()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(bool)

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def fork(self) -> Self:
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def _check(self) -> None:
        if self._matcher.is_error():
            first, *rest = self._matcher.get_error().strip().splitlines()
            cause = " ".join([first, *(line for line in rest if line.startswith("error:"))])[:300]
            cause = re.sub(r"^at \d+\(\d+\): ", "", cause)  # a place in our own grammar
            cause = cause.replace("Enable 'coerce_one_of' option", 'Give "strict": false')
            raise InputError(f"{self._subject} cannot be enforced: {cause}")
