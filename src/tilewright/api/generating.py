"""The methods of a model that writes text."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from tilewright.api.chat import ChatTemplate, Message, read_chat_template
from tilewright.api.generation import Generation, Reader, Stream, Transcript, transcribe
from tilewright.api.loaded import Loaded
from tilewright.api.options import Options, is_integer, read_defaults, resolve
from tilewright.api.text import Detokenizer, StopFilter, Tokenizer
from tilewright.engine.engine import Engine
from tilewright.engine.sampling import Sampling
from tilewright.errors import InputError

Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer[Any]]
_MISTAKES: dict[type, str] = {
    dict: "; messages go to chat",
    str: "; only generate takes several prompts",
}


class TextSettings(NamedTuple):
    """What a checkpoint's small files say about text. They are read before any slow work."""

    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    defaults: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(Tokenizer.find(folder), read_chat_template(folder), read_defaults(folder))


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
        self.require("generate")
        settings = self._resolve(options)
        if not _is_batch(prompt):
            return self._finish([self._transcript(self._ids(prompt), *settings)])[0]
        transcripts = []
        for index, one in enumerate(prompt):
            try:
                transcripts.append(self._transcript(self._ids(one), *settings))
            except InputError as error:
                raise type(error)(f"prompt {index}: {error}") from None
        return self._finish(transcripts)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Continue one prompt, yielding the text as it comes."""
        self.require("stream")
        settings = self._resolve(options)
        return Stream(self.engine, self._transcript(self._ids(prompt), *settings))

    @overload
    def chat(
        self,
        messages: Sequence[Message],
        stream: Literal[False] = False,
        **options: Unpack[Options],
    ) -> Generation: ...
    @overload
    def chat(
        self, messages: Sequence[Message], stream: Literal[True], **options: Unpack[Options]
    ) -> Stream: ...
    def chat(
        self, messages: Sequence[Message], stream: bool = False, **options: Unpack[Options]
    ) -> Generation | Stream:
        """Write the assistant's next message."""
        self._require_template()
        settings = self._resolve(options)
        transcript = self._transcript(self.chat_prompt(messages), *settings, new_text=True)
        return Stream(self.engine, transcript) if stream else self._finish([transcript])[0]

    def chat_prompt(self, messages: Sequence[Message]) -> list[int]:
        """The token ids that `chat` continues."""
        template = self._require_template()
        # The template writes its own special tokens; the tokenizer's would be a second BOS.
        return self._encode(template.render(messages), add_special_tokens=False)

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

    def transcript(
        self, prompt: Prompt, messages: Sequence[Message] | None, options: Options
    ) -> Transcript:
        """For callers that run `engine` themselves: the request of `chat`, or else `generate`."""
        self.require("generate")
        ids = self._ids(prompt) if messages is None else self.chat_prompt(messages)
        return self._transcript(ids, *self._resolve(options), new_text=messages is not None)

    def _require_template(self) -> ChatTemplate:
        if self._template is None and "generate" in self.abilities:
            raise InputError(f"{self.name} has no chat template: use generate instead")
        self.require("chat")
        assert self._template is not None
        return self._template

    def _resolve(self, options: Mapping[str, Any]) -> tuple[Sampling, Sequence[str]]:
        sampling, stops = resolve(options, self._defaults)
        if options.get("eos_token_id") is not None:
            self.engine.check_ids(list(sampling.end_tokens), "eos_token_id")
        if stops and self._tokenizer is None:
            raise self._no_tokenizer("which stop strings need")
        return sampling, stops

    def _ids(self, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            # A decoder has nothing to continue, but special tokens alone make a source text.
            is_empty = not prompt and self.engine.start_token is None
            return [] if is_empty else self._encode(prompt, add_special_tokens=True)
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, list | tuple | range):
            raise InputError(f"a prompt is a str or a list of token ids, not {type(ids).__name__}")
        for token in ids:
            if type(token) is not int and not is_integer(token):  # the first test is much faster
                hint = _MISTAKES.get(type(token), "")
                raise InputError(f"token ids are integers, not {type(token).__name__}{hint}")
        return list(map(int, ids))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._tokenizer is None:
            raise self._no_tokenizer("so it takes only token ids")
        return self._tokenizer.encode(
            text, max_context=self.max_context, add_special_tokens=add_special_tokens
        )

    def _transcript(
        self, ids: list[int], sampling: Sampling, stops: Sequence[str], new_text: bool = False
    ) -> Transcript:
        """With `new_text`, the output is decoded as a text of its own, not the prompt's sequel."""
        reader = None
        if self._tokenizer is not None:
            is_sequel = not new_text and self.engine.start_token is None
            reader = Reader(
                Detokenizer(self._tokenizer, ids if is_sequel else []), StopFilter(stops)
            )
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
