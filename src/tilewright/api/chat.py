"""Messages to prompt text, through the checkpoint's chat template."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.errors import InputError, ModelError
from tilewright.models.checkpoint import read_json

Message = Mapping[str, Any]
"""A "role", its "content", and whatever else the template reads."""


class ChatTemplate:
    """A Jinja template, with the special tokens that it may name."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation as text, ending where the assistant's answer begins."""
        from tilewright.api.sandbox import render  # late: plain generation needs no Jinja

        _check_messages(messages)
        return render(
            self._source,
            **self._special_tokens,
            messages=list(messages),
            tools=None,
            documents=None,
            add_generation_prompt=True,
        )


def read_chat_template(folder: Path) -> ChatTemplate | None:
    """The template of a checkpoint, from whichever of the three usual files has it."""
    config = read_json(folder / "tokenizer_config.json", optional=True)
    source: Any
    if (path := folder / "chat_template.jinja").is_file():
        try:
            source = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise ModelError(f"cannot read {path}: {error}") from None
    else:
        source = (config | read_json(folder / "chat_template.json", optional=True)).get(
            "chat_template"
        )
    if isinstance(source, list):  # several templates, by name
        named = [entry for entry in source if isinstance(entry, dict)]
        source = {entry.get("name"): entry.get("template") for entry in named}.get("default")
    if not source:
        return None
    if not isinstance(source, str):
        raise ModelError(f"the chat template in {folder} is damaged: it is not a string")

    tokens = _special_tokens(config)
    legacy = _special_tokens(read_json(folder / "special_tokens_map.json", optional=True))
    # As in transformers, the older file wins only where the config is in the older format too.
    newer = "added_tokens_decoder" in config
    return ChatTemplate(source, legacy | tokens if newer else tokens | legacy)


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _check_messages(messages: object) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    for index, message in enumerate(messages):
        for key in ("role", "content"):
            if not isinstance(message, Mapping) or not isinstance(message.get(key), str):
                raise InputError(f"message {index} must be a dict with a string under {key!r}")
