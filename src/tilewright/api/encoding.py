"""The methods of a model that reads whole texts."""

import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from types import EllipsisType
from typing import Any, NamedTuple, Self

import numpy as np

from tilewright.api.loaded import Loaded
from tilewright.api.options import is_integer
from tilewright.api.pooling import Pooling, Rows, normalized
from tilewright.api.reading import Item, Reader, Step, ordered
from tilewright.api.runner import EncoderRunner
from tilewright.api.scoring import Labels, Prediction, ranking_function
from tilewright.api.sentence_files import Prompts, SentenceFiles
from tilewright.api.text import Tokenizer
from tilewright.errors import InputError, TruncationWarning
from tilewright.models.base import Encoder
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.config import Config

type Pair = Mapping[str, str] | Sequence[str]


class EncoderSettings(NamedTuple):
    """What a checkpoint's small files say about text. They are read before any slow work."""

    tokenizer: Tokenizer | None
    max_length: int
    prompts: Prompts
    pooling: Pooling | None
    labels: Labels | None
    ranking: Callable[[Rows], Rows] | None
    unused_head: str | None  # of another task, such as TokenClassification

    @classmethod
    def read(cls, checkpoint: Checkpoint, family: Encoder) -> Self:
        config, count = checkpoint.config, family.label_count
        # A head of several labels only classifies, and there sentence-transformers has no say.
        files = SentenceFiles() if count > 1 else SentenceFiles.read(checkpoint, count == 1)
        lower_case = files.transformer.flag("do_lower_case", False)
        tokenizer = Tokenizer.find(checkpoint.folder, lower_case)
        limits = Config(tokenizer.settings if tokenizer else {}, "tokenizer_config.json")
        length = files.max_length() or limits.integer("model_max_length", family.context)
        head = re.search(r"For([A-Z]\w+)", str(config.get("architectures")))
        return cls(
            tokenizer,
            min(length, family.context),
            files.prompts(() if count else ("query", "document")),
            None if count else Pooling(checkpoint, files, family.width),
            Labels(config, count) if count else None,
            ranking_function(config, files.model) if count == 1 else None,
            head[1] if head and not count else None,
        )


class Work(NamedTuple):
    """One call's texts, for whoever runs the `encoder`: alone, or joined with other calls'."""

    steps: Iterator[Step]  # tokenised as they are taken
    first_only: bool
    finish: Callable[[Rows, Step], Rows]  # from the encoder's result to a row for each text
    width: int
    cut: list[int] | None  # the texts that have been cut; None refuses those instead


class Encoding(Loaded):
    """An encoder with its tokenizer.

    A text over `max_context` is cut, with a `TruncationWarning`; `truncate=False` refuses it.
    """

    encoder: EncoderRunner
    _settings: EncoderSettings
    _reader: Reader | None = None

    @classmethod
    def encoding(
        cls,
        name: str,
        settings: EncoderSettings,
        runner: EncoderRunner,
        precision: str | None,
        weight_bytes: int = 0,
        max_context: int | None = None,
    ) -> Self:
        parts = {"embed": settings.pooling, "rerank": settings.ranking, "classify": settings.labels}
        abilities = [ability for ability, part in parts.items() if part is not None]
        limit = int(max_context or settings.max_length)
        model = cls(name, precision, limit, weight_bytes, abilities)
        model.encoder, model._settings = runner, settings
        if head := settings.unused_head:
            reason = f"its head is for {head}, and only SequenceClassification heads are run"
            model._reasons = dict.fromkeys(("classify", "rerank"), reason)
        if settings.tokenizer is not None:
            model._reader = Reader(
                settings.tokenizer, runner.family, limit, runner.device.encoder_step_tokens
            )
        return model

    def embed(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = True,
        *,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> Rows:
        """The embeddings of sentence-transformers, [texts, width]; or one vector for a str."""
        is_lone = isinstance(texts, str)
        work = self.embedding_work(
            [texts] if is_lone else texts,
            prompt_name,
            prompt,
            truncate,
            normalize_embeddings=normalize_embeddings,
            truncate_dim=truncate_dim,
        )
        result = self._run(work)
        self._report(work.cut, len(result))
        return result[0] if is_lone else result

    def embedding_work(
        self,
        texts: Iterable[object],
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = True,
        *,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        are_ids: bool = False,
    ) -> Work:
        reader = self._reader_for("embed")
        pooling = self._settings.pooling
        assert pooling is not None
        prompt = self._prompt(reader, prompt_name, prompt)
        if are_ids and prompt:
            raise InputError("a prompt cannot be put before token ids: send the text")
        skipped = reader.prompt_length(prompt) if prompt and not pooling.includes_prompt else 0
        first_only = pooling.needs_first_only(skipped)
        _check_count("truncate_dim", truncate_dim)
        width = min(pooling.width, truncate_dim or pooling.truncate_dim or pooling.width)

        def finish(states: Rows, step: Step) -> Rows:
            lengths = [1 if first_only else len(text) for text in step.ids]
            vectors = pooling(states, lengths, skipped)[:, :width]
            return normalized(vectors) if normalize_embeddings else vectors

        texts, cut = ordered(texts, "texts"), list[int]() if truncate else None
        steps = (
            reader.steps_of_ids(texts, cut) if are_ids else reader.steps(zip(texts), prompt, cut)
        )
        return Work(steps, first_only, finish, width, cut)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = True,
    ) -> Rows:
        """CrossEncoder's score of each document, in the documents' order. Higher is better."""
        work = self.ranking_work(query, documents, prompt_name, prompt, truncate)
        logits, ranking = self._run(work), self._settings.ranking
        assert ranking is not None
        self._report(work.cut, len(logits))
        return ranking(logits).reshape(-1)

    def ranking_work(
        self,
        query: str,
        documents: Iterable[object],
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = True,
    ) -> Work:
        """Its results are logits."""
        reader = self._reader_for("rerank")
        query = reader.checked(query, "the query")
        pairs = ((query, document) for document in ordered(documents, "documents"))
        cut: list[int] | None = [] if truncate else None
        steps = reader.steps(pairs, self._prompt(reader, prompt_name, prompt), cut)
        return Work(steps, True, lambda logits, _: logits, 1, cut)

    def classify(
        self,
        texts: str | Mapping[str, str] | Iterable[str | Pair],
        top_k: int | EllipsisType | None = ...,
        truncate: bool = True,
        *,
        function_to_apply: str | None = None,
    ) -> list[Any]:
        """What transformers' pipeline gives: for each text, a dict of its best label and score.

        With `top_k`, each text has instead a list of that many, best first; None is all of them.
        A pair is `(text, text_pair)` or a dict with those keys. A lone text gives its own list.
        """
        reader = self._reader_for("classify")
        labels = self._settings.labels
        assert labels is not None
        count = 1 if top_k is ... else top_k
        _check_count("top_k", count)
        function = labels.function(function_to_apply)
        is_lone = isinstance(texts, str | Mapping)
        items = map(_text_or_pair, [texts] if is_lone else ordered(texts, "texts"))
        cut: list[int] | None = [] if truncate else None
        results: list[list[Prediction]] = []
        for step in reader.steps(items, "", cut):
            results += labels.best(function(self.encoder(*step, first_only=True)), count)
        self._report(cut, len(results))
        return list(chain(*results)) if is_lone or top_k is ... else results

    def describe_cuts(self, cut: list[int], total: int) -> str:
        places = ", ".join(map(str, cut[:5])) + ", ..." * (len(cut) > 5)
        return f"cut {len(cut)} of {total} texts to {self.max_context} tokens (index {places})"

    def _run(self, work: Work) -> Rows:
        """The rows grow in place: concatenating would hold them twice."""
        blocks = (work.finish(self.encoder(*step, work.first_only), step) for step in work.steps)
        return np.fromiter(chain.from_iterable(blocks), np.dtype((np.float32, (work.width,))))

    def _reader_for(self, ability: str) -> Reader:
        self.require(ability)
        if self._reader is None:
            raise self._no_tokenizer(f"which {ability} needs")
        return self._reader

    def _prompt(self, reader: Reader, name: str | None, prompt: str | None) -> str:
        return reader.checked(self._settings.prompts.choose(name, prompt), "the prompt")

    def _report(self, cut: list[int] | None, total: int) -> None:
        if not cut:
            return
        # Unlike `warn`, this keeps no registry, which would hide a later call's equal message.
        caller = sys._getframe(1)
        caller = caller.f_back or caller
        warnings.warn_explicit(
            TruncationWarning(self.describe_cuts(cut, total), cut),
            TruncationWarning,
            caller.f_code.co_filename,
            caller.f_lineno,
            caller.f_globals.get("__name__", "<string>"),
        )


def _check_count(name: str, count: Any) -> None:
    if count is not None and not (is_integer(count) and count > 0):
        raise InputError(f"{name} is {count!r}, but must be a positive integer or None")


def _text_or_pair(entry: Any) -> Item:
    """Anything else is passed on as one text, for the reader to refuse by its index."""
    if isinstance(entry, Mapping) and set(entry) in ({"text"}, {"text", "text_pair"}):
        entry = entry["text"], entry.get("text_pair")
    if isinstance(entry, np.ndarray):
        entry = entry.tolist()
    if not isinstance(entry, list | tuple) or len(entry) != 2:
        return (entry,)
    # The pipeline takes a pair whose second text is missing or empty as one text.
    return (entry[0],) if entry[1] is None or entry[1] == "" else tuple(entry)
