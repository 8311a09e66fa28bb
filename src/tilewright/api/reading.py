"""From a caller's texts to steps of token ids, without holding more than a few at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain, islice, starmap
from typing import Any, NamedTuple

from tilewright.api.text import MAX_CHARACTERS, Excerpt, Tokenizer, check_unicode
from tilewright.errors import InputError, TextError
from tilewright.models.base import Encoder

_TOKENIZED_TOGETHER = 64
_NOT_LISTS = (str, bytes, Mapping, Set)
Item = tuple[object, ...]  # one text or a pair, not yet checked


class Step(NamedTuple):
    ids: list[list[int]]
    types: list[list[int]] | None

    @property
    def tokens(self) -> int:
        return sum(map(len, self.ids))

    @classmethod
    def joined(cls, steps: Sequence[Step]) -> Step:
        types = [each for step in steps for each in step.types or [[0] * len(t) for t in step.ids]]
        return cls([ids for step in steps for ids in step.ids], types)


class Reader:
    def __init__(self, tokenizer: Tokenizer, family: Encoder, limit: int, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._tokenizer, self._vocabulary, self._limit = tokenizer, family.vocabulary, limit
        self._frames = tokenizer.frames
        most_texts = 2 if family.label_count else 1
        frame = self._frames[most_texts]
        if limit <= frame.size:
            raise InputError(f"max_context is {limit}, but special tokens alone take {frame.size}")
        self._has_types = (
            family.token_types > 1
            and "token_type_ids" in tokenizer.settings.get("model_input_names", ())
            and any(frame.types([[0]] * most_texts))
        )

    def steps(self, items: Iterable[Item], prompt: str, cut: list[int] | None) -> Iterator[Step]:
        """Whole texts, in order. One too long is cut and noted in `cut`, or refused without it."""
        return self._packed(self._framed(self._excerpts(items, prompt), cut))

    def steps_of_ids(self, texts: Iterable[object], cut: list[int] | None) -> Iterator[Step]:
        """The same, for texts that the caller has tokenised, special tokens included."""
        return self._packed(self._framed(starmap(self._unframed, enumerate(texts)), cut))

    def _unframed(self, index: int, ids: object) -> list[Excerpt]:
        if not isinstance(ids, list) or not all(type(id) is int and id >= 0 for id in ids):
            raise TextError(index, "it is not a list of token ids")
        frame = self._frames[1]
        if (inner := frame.inner(ids)) is None:  # another tokenizer's would give a wrong vector
            raise TextError(
                index,
                f"its ids are not this model's, which start and end with {frame.ids([[]])}: "
                "send the text",
            )
        return [Excerpt(inner, True)]

    def _packed(self, texts: Iterable[tuple[list[int], list[int] | None]]) -> Iterator[Step]:
        ids: list[list[int]] = []
        types: list[list[int]] = []
        size = 0
        for tokens, own_types in texts:
            if ids and size + len(tokens) > self._step_tokens:
                yield Step(ids, types or None)
                ids, types, size = [], [], 0
            ids.append(tokens)
            if own_types:
                types.append(own_types)
            size += len(tokens)
        if ids:
            yield Step(ids, types or None)

    def _framed(
        self, items: Iterable[list[Excerpt]], cut: list[int] | None
    ) -> Iterator[tuple[list[int], list[int] | None]]:
        for index, excerpts in enumerate(items):
            frame = self._frames[len(excerpts)]
            texts = [excerpt.ids for excerpt in excerpts]
            length = frame.size + sum(map(len, texts))
            is_whole = excerpts[0].is_whole and excerpts[-1].is_whole
            if length > self._limit or not is_whole:
                if cut is None:
                    raise TextError(index, self._excess(length, is_whole))
                cut.append(index)
                texts = frame.cut(texts, self._limit)
            tokens = frame.ids(texts)
            if not tokens or max(tokens) >= self._vocabulary:
                problem = f"token {max(tokens)}, which the model lacks" if tokens else "no tokens"
                raise TextError(index, f"it has {problem}")
            yield tokens, frame.types(texts) if self._has_types else None

    def prompt_length(self, prompt: str) -> int:
        """The tokens that a prompt puts before each text, opening special tokens included."""
        ids = self._tokenizer.encode_whole([prompt], self._limit)[0]
        return len(ids) - (bool(ids) and not self._tokenizer.has_text(ids[-1]))

    def checked(self, text: object, subject: str) -> str:
        """As much of `text` as could be read, and a character more to show that it goes on."""
        if not isinstance(text, str):
            raise InputError(f"{subject} must be a str, not {type(text).__name__}")
        text = self._tokenizer.clip(text, MAX_CHARACTERS + 1)
        check_unicode(text, subject)
        return text

    def _excerpts(self, items: Iterable[Item], prompt: str) -> Iterator[list[Excerpt]]:
        prompted = (self._prompted(index, item, prompt) for index, item in enumerate(items))
        while group := list(islice(prompted, _TOKENIZED_TOGETHER)):
            flat = iter(self._tokenizer.excerpts(list(chain(*group)), self._limit))
            for texts in group:
                excerpts = list(islice(flat, len(texts)))
                if len(texts) == 2 and all(len(e.ids) > self._limit for e in excerpts):
                    # Which of the two is longer decides how they are cut.
                    excerpts = self._tokenizer.excerpts(texts, MAX_CHARACTERS)
                yield excerpts

    def _prompted(self, index: int, item: Item, prompt: str) -> list[str]:
        try:
            texts = [self.checked(text, "it") for text in item]
        except InputError as error:
            raise TextError(index, str(error)) from None
        texts[0] = prompt + texts[0]
        return texts

    def _excess(self, length: int, is_whole: bool) -> str:
        if length <= self._limit:
            return f"it has over {MAX_CHARACTERS:,} characters, which is the most that is read"
        return (
            f"it has {'' if is_whole else 'over '}{length} tokens, but the limit is {self._limit}"
        )


def ordered(texts: Any, name: str) -> Iterable[Any]:
    """Refuse what cannot be iterated, or would yield something other than its texts in order."""
    is_misleading = isinstance(texts, _NOT_LISTS) or hasattr(texts, "columns")
    if not is_misleading:
        try:
            return iter(texts)  # type: ignore[no-any-return]
        except TypeError:
            pass
    raise InputError(f"{name} must be a list of texts, not {type(texts).__name__}")
