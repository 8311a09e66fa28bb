"""Messages to prompt text, through the checkpoint's chat template."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.api.vocabulary import read_settings
from tilewright.errors import InputError, ModelError
from tilewright.models.checkpoint import read_json
from tilewright.models.hub import TOOL_TEMPLATE

Message = Mapping[str, Any]
"""A "role", its "content", and whatever else the template reads."""
_END_MARK = "TILEWRIGHT_ENDS_HERE"


class ChatTemplate:
    """A Jinja template, with the special tokens that it may name."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], tool_source: str | None = None
    ) -> None:
        self._source, self._tool_source = source, tool_source or source
        self._special_tokens = special_tokens

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """The conversation as text, ending where the assistant's answer begins."""
        from tilewright.api.sandbox import render  # late: plain generation needs no Jinja

        messages = checked_messages(messages)
        has_calls = any(message.get("tool_calls") for message in messages)
        source = self._tool_source if tools or has_calls else self._source
        if has_calls and "tool_calls" not in source:
            raise InputError("the messages have tool_calls, which this chat template would drop")
        own = {
            **self._special_tokens,
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
        if not isinstance(variables or {}, Mapping):
            raise InputError("chat_template_kwargs must be a dict")
        for name in variables or ():
            if name in own or not isinstance(name, str):
                raise InputError(f"chat_template_kwargs cannot set {name!r}")
        return render(source, **{"documents": None, **(variables or {}), **own})

    def render_unfinished(self, messages: Sequence[Message], tools: Any, variables: Any) -> str:
        """Likewise, but ending with the last message's text, trimmed if the template trims it."""
        *earlier, last = checked_messages(messages)
        marked = [*earlier, {**last, "content": f"{last['content']}{_END_MARK} "}]
        whole = self.render(marked, tools, variables, add_generation_prompt=False)
        text, mark, rest = whole.rpartition(_END_MARK)
        if not mark:
            raise InputError("continue_final_message: this chat template drops the last message")
        return text if rest.startswith(" ") else text.rstrip()


def read_chat_template(folder: Path) -> ChatTemplate | None:
    """The template of a checkpoint, from whichever of the three usual files has it."""
    config = read_settings(folder)
    source: Any = _read_template(folder / "chat_template.jinja")
    tool_source = _read_template(folder / TOOL_TEMPLATE)
    if source is None:
        source = (config | read_json(folder / "chat_template.json", optional=True)).get(
            "chat_template"
        )
    if isinstance(source, list):  # several templates, by name
        named = {e.get("name"): e.get("template") for e in source if isinstance(e, dict)}
        source, tool_source = named.get("default"), named.get("tool_use")
    if not source:
        return None
    if not isinstance(source, str) or not isinstance(tool_source, str | None):
        raise ModelError(f"the chat template in {folder} is damaged: it is not a string")
    return ChatTemplate(source, _special_tokens(config), tool_source)


def _read_template(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig") if path.is_file() else None
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def checked_messages(messages: object) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    checked = []
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and message.get("tool_calls"):
            message = {**message, "content": message.get("content") or ""}
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list):
            message = {**message, "content": joined_parts(parts, f"messages[{index}].content")}
        for key in ("role", "content"):
            if not isinstance(message, Mapping) or not isinstance(message.get(key), str):
                raise InputError(f"message {index} must be a dict with a string under {key!r}")
        checked.append(message)
    return checked


def joined_parts(parts: list[Any], name: str) -> str:
    """Content as OpenAI's clients may give it."""
    return "\n".join(_text(part, f"{name}[{number}]") for number, part in enumerate(parts))


def _text(part: Any, name: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InputError(f"{name} is {kind[:50]}, and only text is supported")
    raise InputError(f'{name} must be {{"type": "text", "text": ...}}')
