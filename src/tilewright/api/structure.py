"""From a request's `response_format` and tools to a grammar, and a way to read the reply."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from tilewright.api.chat import ChatTemplate
from tilewright.api.grammar import Lexicon, Matcher, answer_rule
from tilewright.api.text import Tokenizer
from tilewright.api.tools import CallFilter, CallFormat, Toolbox
from tilewright.errors import InputError


class Structure(NamedTuple):
    grammar: Matcher | None
    tokenizer: Tokenizer  # which shows the special tokens that calls are made of
    calls: CallFilter | None = None


class Structures:
    """Keeps what one model's requests have in common, which is slow to work out."""

    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate | None, vocabulary: int
    ) -> None:
        @lru_cache(maxsize=4)
        def lexicon(ends: frozenset[int]) -> Lexicon:
            if not ends:
                raise InputError("response_format and tools need an end token, and no ignore_eos")
            return Lexicon(tokenizer, vocabulary, ends)

        @lru_cache(maxsize=4)
        def call_format(ends: frozenset[int]) -> CallFormat | None:
            endings = [tokenizer.token_bytes(end).decode(errors="replace") for end in ends]
            return CallFormat.learn(template, lexicon(ends), endings) if template else None

        self._tokenizer, self._lexicon, self._call_format = tokenizer, lexicon, call_format

    def of(
        self, response_format: object, toolbox: Toolbox | None, end_tokens: Collection[int]
    ) -> Structure:
        ends = frozenset(end_tokens)
        answer = answer_rule(response_format)
        if toolbox is None:
            grammar = answer and self._lexicon(ends).grammar(f"start: {answer}", "response_format")
            return Structure(grammar or None, self._tokenizer)
        lexicon, form = self._lexicon(ends), self._call_format(ends)
        if form is None:
            raise InputError(
                "tools are not supported: this model's chat template does not write "
                "tool calls with JSON arguments"
            )
        subject = "tools with response_format" if answer else "tools"
        grammar = lexicon.grammar(toolbox.lark(form, lexicon, answer), subject)
        spelling = "".join(filter(None, form))
        shown = {id for text, id in lexicon.markers.items() if text in spelling}
        return Structure(grammar, self._tokenizer.showing(shown), CallFilter(form, toolbox.names))
