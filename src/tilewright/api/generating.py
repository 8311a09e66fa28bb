"""The methods of a model that writes text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from tilewright.api.chat import ChatTemplate, Message, read_chat_template
from tilewright.api.generation import Generation, Reader, Stream, Transcript, transcribe
from tilewright.api.loaded import Loaded
from tilewright.api.options import ChatOptions, Options, is_integer, plain, read_defaults, resolve
from tilewright.api.structure import Structure, Structures
from tilewright.api.text import Detokenizer, StopFilter, Tokenizer
from tilewright.api.tools import Tool, Toolbox
from tilewright.engine.engine import Engine
from tilewright.engine.sampling import Sampling
from tilewright.errors import InputError
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.hub import GENERATION_CONFIG

type Prompt = str | Sequence[int] | NDArray[np.integer[Any]]
_MISTAKES: dict[type, str] = {
    dict: "; messages go to chat",
    **dict.fromkeys((str, list), "; only generate takes several prompts"),
}


class TextSettings(NamedTuple):
    """What a checkpoint's small files say about text. They are read before any slow work."""

    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    defaults: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(Tokenizer.find(folder), read_chat_template(folder), read_defaults(folder))

    @classmethod
    def fetch(cls, checkpoint: Checkpoint) -> Self:
        checkpoint.fetch([GENERATION_CONFIG])  # transformers' AutoModel caches all but this
        return cls.read(checkpoint.folder)


class _Settings(NamedTuple):
    """What one call's options come to."""

    sampling: Sampling
    stops: Sequence[str]
    structure: Structure | None  # None without a tokenizer


class Generating(Loaded):
    """A language model with its tokenizer and chat template."""

    engine: Engine
    page_bytes = 0  # of each KV page in use
    _tokenizer: Tokenizer | None
    _defaults: dict[str, Any]
    _template: ChatTemplate | None = None

    @classmethod
    def generating(
        cls,
        name: str,
        text: TextSettings,
        engine: Engine,
        precision: str | None,
        weight_bytes: int = 0,
        page_bytes: int = 0,
    ) -> Self:
        abilities = ["generate", "stream", *["chat"] * (text.template is not None), "logits"]
        model = cls(name, precision, engine.max_context, weight_bytes, abilities)
        model.engine, model.page_bytes = engine, page_bytes
        model._tokenizer, model._template, model._defaults = text
        return model

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    # A str is itself a sequence of strs, so the two signatures overlap; the first one wins.
    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[Prompt] | NDArray[np.str_], **options: Unpack[Options]
    ) -> list[Generation]: ...
    def generate(self, prompt: Any, **options: Unpack[Options]) -> Generation | list[Generation]:
        """Continue a prompt, or each of a list of prompts. No chat template is applied."""
        prompt = list(prompt) if isinstance(prompt, Iterator) else prompt
        if _is_batch(prompt):
            return self._finish(self.transcripts(prompt, options, are_numbered=True))
        return self._finish(self.transcripts([prompt], options))[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Continue one prompt, yielding the text as it comes."""
        self.require("stream")
        return Stream(self.engine, self.transcripts([prompt], options)[0])

    @overload
    def chat(
        self,
        messages: Sequence[Message],
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> Generation: ...
    @overload
    def chat(
        self, messages: Sequence[Message], stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Stream: ...
    def chat(
        self, messages: Sequence[Message], stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Generation | Stream:
        """Write the assistant's next message."""
        transcript = self.chat_transcript(messages, options)
        return Stream(self.engine, transcript) if stream else self._finish([transcript])[0]

    def chat_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The token ids that `chat` continues."""
        template = self._require_template()
        render = template.render_unfinished if continue_final_message else template.render
        text = render(messages, tools, chat_template_kwargs)
        # The template writes its own special tokens; the tokenizer's would be a second BOS.
        return self._encode(text, add_special_tokens=False)

    def logits(self, token_ids: Prompt, decoder_ids: Prompt | None = None) -> NDArray[np.float32]:
        """The logits after each token, [tokens, vocabulary].

        An encoder-decoder reads `token_ids`, and gives the logits after each of `decoder_ids`,
        which begin with its start token.
        """
        self.require("logits")
        if isinstance(decoder_ids, str):
            raise InputError("decoder_ids are token ids that begin with the start token, not text")
        decoded = None if decoder_ids is None else self._ids(decoder_ids)
        return self.engine.logits(self._ids(token_ids), decoded)

    def transcripts(
        self, prompts: Sequence[Prompt], options: Mapping[str, Any], are_numbered: bool = False
    ) -> list[Transcript]:
        """The requests of `generate`, for callers that run `engine` themselves."""
        self.require("generate")
        settings, transcripts = self._resolve(options), []
        for index, prompt in enumerate(prompts):
            try:
                transcripts.append(self._transcript(self._ids(prompt), settings))
            except InputError as error:
                if not are_numbered:
                    raise
                raise type(error)(f"prompt {index}: {error}") from None
        return transcripts

    def chat_transcript(
        self, messages: Sequence[Message], options: Mapping[str, Any]
    ) -> Transcript:
        """Likewise, the request of `chat`."""
        self._require_template()
        rest = dict(options)
        tools, choice = rest.pop("tools", None), rest.pop("tool_choice", None)
        variables = rest.pop("chat_template_kwargs", None)
        continues = bool(rest.pop("continue_final_message", None))
        toolbox = Toolbox(tools or [], choice, rest.pop("parallel_tool_calls", None) is not False)
        settings = self._resolve(rest, toolbox if tools else None)
        ids = self.chat_prompt(messages, tools, variables, continues)
        return self._transcript(ids, settings, new_text=not continues)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise self._no_tokenizer("so it takes only token ids")
        return self._tokenizer

    @cached_property
    def _structures(self) -> Structures:
        return Structures(self.tokenizer, self._template, self.engine.vocabulary)

    def _require_template(self) -> ChatTemplate:
        if self._template is None and "generate" in self.abilities:
            raise InputError(f"{self.name} has no chat template: use generate instead")
        self.require("chat")
        assert self._template is not None
        return self._template

    def _resolve(self, options: Mapping[str, Any], toolbox: Toolbox | None = None) -> _Settings:
        sampling, stops = resolve(options, self._defaults)
        if options.get("eos_token_id") is not None:
            self.engine.check_ids(list(sampling.end_tokens), "eos_token_id")
        if stops and self._tokenizer is None:
            raise self._no_tokenizer("which stop strings need")
        response_format = options.get("response_format")
        if self._tokenizer is None and response_format is None:
            return _Settings(sampling, stops, None)
        structure = self._structures.of(response_format, toolbox, sampling.end_tokens)
        if structure.grammar and (sampling.min_new_tokens or sampling.min_length):
            raise InputError(
                "response_format and tools decide when to end, so take no minimum length"
            )
        # A stop string sees only tokens that have text.
        if named := structure.tokenizer.special_tokens_in(stops):
            structure = structure._replace(tokenizer=structure.tokenizer.showing(named))
        return _Settings(replace(sampling, grammar=structure.grammar), stops, structure)

    def _ids(self, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            # A decoder has nothing to continue, but special tokens alone make a source text.
            is_empty = not prompt and self.engine.start_token is None
            return [] if is_empty else self._encode(prompt, add_special_tokens=True)
        ids = plain(prompt)
        if getattr(prompt, "ndim", 0) == 2 and len(ids) == 1:  # as transformers' tokenizers give
            (ids,) = ids
        if not isinstance(ids, list | tuple | range):
            raise InputError(f"a prompt is a str or a list of token ids, not {type(ids).__name__}")
        for token in ids:
            if type(token) is not int and not is_integer(token):  # the first test is much faster
                hint = _MISTAKES.get(type(token), "")
                raise InputError(f"token ids are integers, not {type(token).__name__}{hint}")
        return list(map(int, ids))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.tokenizer.encode(
            text, max_context=self.max_context, add_special_tokens=add_special_tokens
        )

    def _transcript(
        self, ids: list[int], settings: _Settings, new_text: bool = False
    ) -> Transcript:
        """With `new_text`, the output is decoded as a text of its own, not the prompt's sequel."""
        (sampling, stops, structure), reader = settings, None
        if structure is not None:
            self.engine.check_ids(ids, "the prompt")  # before the tokenizer sees them
            is_sequel = not new_text and self.engine.start_token is None
            detokenizer = Detokenizer(structure.tokenizer, ids if is_sequel else [])
            reader = Reader(detokenizer, StopFilter(stops), structure.calls)
        return Transcript(self.engine.completion(ids, sampling, reader if stops else None), reader)

    def _finish(self, transcripts: Sequence[Transcript]) -> list[Generation]:
        with closing(transcribe(self.engine, transcripts)) as pieces:
            for _ in pieces:
                pass
        return [transcript.result() for transcript in transcripts]


def _is_batch(prompt: object) -> bool:
    """Whether this is several prompts. An empty list is: mapping over nothing gives nothing."""
    if isinstance(prompt, np.ndarray) and prompt.dtype.kind in "UTO":  # strings or objects
        prompt = prompt.tolist()
    if isinstance(prompt, list | tuple):
        return not prompt or (hasattr(prompt[0], "__len__") and not isinstance(prompt[0], dict))
    return getattr(prompt, "ndim", 0) > 1
