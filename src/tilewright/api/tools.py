"""Tool calls: how a chat template spells them, a grammar for that, and reading them back.

No model's format is listed here. The template is shown made-up calls, and what it writes around
their names and arguments is the format.
"""

import json
import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tilewright.api.chat import ChatTemplate
from tilewright.api.grammar import Lexicon, check_size, json_rule
from tilewright.api.text import StopFilter
from tilewright.engine.prefixes import common_length
from tilewright.errors import InputError, TilewrightError

Tool = Mapping[str, Any]
"""As in OpenAI's API: {"type": "function", "function": {"name": ..., "parameters": ...}}."""

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_SILENT_KEYS = {"type", "properties", "required", "title", "description"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object, or its beginning if the tokens ran out


class CallFormat(NamedTuple):
    """Calls are: opening, name, middle, arguments, then between and another name, or closing."""

    opening: str
    middle: str
    between: str | None  # None if the template takes one call at a time
    closing: str
    trigger: str  # the beginning of `opening`, which tells a call from an answer

    @property
    def is_bare(self) -> bool:
        """Whether calls are plain JSON, which counts as one only at the very start."""
        return self.trigger == "{"

    @classmethod
    def learn(cls, template: ChatTemplate, lexicon: Lexicon, ends: Sequence[str]) -> Self | None:
        """None if the template drops tools, or writes their arguments as anything but JSON."""
        name, arguments, answer = "probe_tool", {"probe_key": "probe_value"}, "PROBE_ANSWER"
        properties = {"probe_key": {"type": "string", "description": "A key."}}
        parameters = {"type": "object", "properties": properties}
        function = {"name": name, "description": "A probe.", "parameters": parameters}
        call = {"id": "a1b2c3d4e", "type": "function"}
        call_message = call | {"function": {"name": name, "arguments": arguments}}

        def render(**reply: Any) -> str:
            messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", **reply}]
            return template.render(
                messages, [{"type": "function", "function": function}], {}, False
            )

        def parts(calls: int) -> list[str]:
            """What lies around the names and arguments. Nothing, if the template refuses."""
            try:
                head = render(content=answer).partition(answer)[0]
                text = render(tool_calls=[call_message] * calls)
            except TilewrightError:
                return []
            text = text[common_length(head, text) :] if name in head else ""
            call_text = f"{name}(.*?)" + r'\{\s*"probe_key":\s*"probe_value"\s*\}'
            ending = "|".join(map(re.escape, ends))
            found = re.match(f"(.*?){call_text}" * calls + f"(.*?)(?:{ending}|$)", text, re.DOTALL)
            return list(found.groups()) if found else []

        one, two = parts(1), parts(2)
        if not one or not (opening := one[0].lstrip()) or name in "".join(one):
            return None
        first = lexicon.pieces(opening)[0]
        trigger = (
            "{" if first[0] == "{" else first if first in lexicon.markers else first.split()[0]
        )
        is_regular = two and [two[0], two[1], two[3], two[4]] == [one[0], one[1], one[1], one[2]]
        return cls(opening, one[1], two[2] if is_regular else None, one[2].rstrip(), trigger)


class Toolbox:
    """The tools of one request, and which of them the model may or must call."""

    def __init__(self, tools: object, choice: object, is_parallel: bool) -> None:
        check_size(tools, "tools")
        if not isinstance(tools, list | tuple):
            raise InputError("tools must be a list")
        self._functions: dict[str, Mapping[str, Any]] = {}
        for index, tool in enumerate(tools):
            name = _name(tool, f"tools[{index}]")
            if name in self._functions:
                raise InputError(f"tools has two functions named {name}")
            schema = tool["function"].get("parameters") or {}
            if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
                raise InputError(f"the parameters of {name} must be the JSON schema of an object")
            self._functions[name] = tool["function"]

        self._is_parallel, self.names = is_parallel, list(self._functions)
        match choice:
            case None | "auto" | "required":
                self._is_required = choice == "required"
            case "none":
                self._is_required, self.names = False, []
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
                self._is_required = mode == "required"
                self.names = [_name(tool, "each of allowed_tools") for tool in allowed]
            case {"type": "function"}:
                self._is_required, self._is_parallel = True, False
                self.names = [_name(choice, "tool_choice")]
            case _:
                raise InputError(
                    'tool_choice must be "none", "auto", "required", a function or allowed_tools'
                )
        for name in set(self.names) - set(self._functions):
            raise InputError(f"tool_choice names {name}, which is not among the tools")
        if self._is_required and not self.names:
            raise InputError("tool_choice requires a call, but there are no tools")

    def lark(self, form: CallFormat, lexicon: Lexicon, answer: str | None) -> str:
        """The grammar of a reply. `answer` is the rule for one with no calls, if it has any."""
        literal, trigger = lexicon.literal, form.trigger
        rules, calls = {}, None
        if self.names:
            for index, name in enumerate(self.names):
                function = self._functions[name]
                schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
                is_bare = schema.get("properties") == {} and not schema.get("required")
                if is_bare and schema.keys() <= _SILENT_KEYS:
                    schema["additionalProperties"] = False  # or the model could make some up
                rules[f"arguments_{index}"] = json_rule(schema, bool(function.get("strict")))
            rules["call"] = " | ".join(
                f"{literal(name + form.middle)} arguments_{index}"
                for index, name in enumerate(self.names)
            )
            more = f"({literal(form.between)} call)*" if form.between and self._is_parallel else ""
            rest = literal(form.opening.removeprefix(trigger))
            rules["after_trigger"] = f"{rest} call {more} {literal(form.closing)}"
            calls = f"{literal(trigger)} after_trigger"

        if self._is_required:
            starts = [calls]
        elif answer:
            if form.is_bare and calls:
                raise InputError(
                    "this model's tool calls are plain JSON, and cannot be told from an answer in "
                    'a response_format: set tool_choice to "none" or "required"'
                )
            rules["answer"], starts = answer, ["answer", calls]
        elif form.is_bare:
            starts = [r"/[^{](?s:.*)/?", calls]
        else:
            rules["ANY"] = "/(?s:.*)/"
            rules["TEXT"] = f"/(?s:.+)/ & ~(ANY {json.dumps(trigger)} ANY)"
            marker = lexicon.marker_rule(but=trigger)
            rules["lead"] = f"(TEXT? {marker})*" if marker else '""'
            starts = ["lead TEXT?", calls and f"lead TEXT? {calls}"]
            if calls and trigger not in lexicon.markers:  # the lexer does not go back to split text
                rules["through_trigger[lazy]"] = f"ANY {json.dumps(trigger)}"
                starts[1] = "lead through_trigger after_trigger"
        rules["start"] = " | ".join(filter(None, starts))
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _name(tool: object, subject: str) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} if _NAME.fullmatch(name):
            return name
    raise InputError(
        f'{subject} must be {{"type": "function", "function": {{"name": ...}}}}, '
        "with a name of letters, digits, _, - and ."
    )


class CallFilter:
    """Passes a reply's text on up to its calls, and reads those when it has ended."""

    def __init__(self, form: CallFormat, names: Sequence[str]) -> None:
        self.calls: list[ToolCall] = []
        self._form, self._names = form, names
        self._finder = StopFilter([form.trigger])
        self._written = ""  # from the trigger on

    def push(self, text: str, is_last: bool) -> str:
        finder = self._finder
        if self._written:
            self._written, text = self._written + text, ""
        else:
            if self._form.is_bare and text[:1] not in ("", "{"):
                finder = self._finder = StopFilter([])
            unread, text = finder.held + text, finder.push(text)
            self._written = unread[len(text) :] if finder.stopped else ""
        if not is_last:
            return text
        self.calls = self._read()
        heads = (self._form.opening + name + self._form.middle for name in self._names)
        is_call = self.calls or any(head.startswith(self._written) for head in heads)
        return text + finder.held + ("" if is_call else self._written)

    def fork(self) -> Self:
        other = copy(self)
        other._finder = copy(self._finder)
        return other

    def _read(self) -> list[ToolCall]:
        text, form = self._written, self._form
        calls, place, lead = [], 0, form.opening
        while name := next(
            (n for n in self._names if text.startswith(lead + n + form.middle, place)), None
        ):
            start = place + len(lead + name + form.middle)
            try:
                place = json.JSONDecoder(parse_int=str).raw_decode(text, start)[1]
            except ValueError, RecursionError:
                place = len(text)
            calls.append(ToolCall(name, text[start:place]))
            lead = form.between or ""
        return calls
