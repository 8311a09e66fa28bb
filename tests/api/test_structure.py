"""Grammars, on fake models that write noise or recite. jsonschema judges what comes out."""

import calendar
import datetime
import json
import re
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import toolboxes
from fake_model import SMOL_END, scrambled, smol_model, smol_tokenizer
from toolboxes import TOOLS, WEATHER

from tilewright.api.bulk import generating as bulk
from tilewright.api.bulk.rows import Input
from tilewright.api.prompting import Prompting
from tilewright.api.schemas import enforceable
from tilewright.api.tools import ToolCall
from tilewright.errors import InputError

ASK = [{"role": "user", "content": "Hello"}]
VOCABULARY = 49216  # padded, as real models are
SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["naïve", "🦙", None]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"},
        "trips": {"type": "array", "items": {"$ref": "#/$defs/trip"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["mood", "code", "trips"],
    "additionalProperties": False,
    "$defs": {"trip": WEATHER},
}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def tool_taking(schema):
    return {"type": "function", "function": {"name": "tool", "parameters": schema}}


@pytest.fixture(scope="module")
def noisy():
    return smol_model(vocabulary=VOCABULARY, page_count=256, max_context=512)[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.5, "seed": 0, "num_return_sequences": 3},
        {"num_beams": 2, "num_return_sequences": 2, "repetition_penalty": 1.3},
    ],
)
def test_noise_follows_the_schema_and_ends(noisy, options):
    for each in noisy.chat(ASK, response_format=schema_format(SCHEMA), **options).sequences:
        assert each.finish_reason == "stop"
        jsonschema.validate(json.loads(each.text), SCHEMA)


@pytest.mark.parametrize("text", ["<|im_end|>", "<filename>"])
def test_a_string_that_spells_a_special_token_stays_text(noisy, text):
    assert json.loads(noisy.chat(ASK, response_format=schema_format({"const": text})).text) == text


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 2**53 + 1, "exclusiveMaximum": 2**53 + 99},
        {"minimum": -(2**63), "maximum": 2**63 - 1},
    ],
)
def test_bounds_that_float64_cannot_hold_are_kept(noisy, bounds):
    schema, zero = {"type": "integer", **bounds}, smol_tokenizer().token_to_id("0")
    for slope in (-10, 10):  # the lowest digits, and then the highest
        bias = {zero + digit: 100 + slope * digit for digit in range(10)}
        text = noisy.chat(ASK, response_format=schema_format(schema), logit_bias=bias).text
        jsonschema.validate(json.loads(text), schema)


def allows(model, schema, value):
    chat = model.chat_transcript(ASK, {"response_format": schema_format(schema)})
    grammar = chat.request.sampling.grammar.fork()
    for token in smol_tokenizer().encode(json.dumps(value)).ids:
        if not grammar.allowed()[token]:
            return False
        grammar.push(token)
    return True


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


UUID = "a204a8d6-21d0-4151-94a1-d1293162d5f9"


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (datetime.date, ["0000-01-01", "0001-01-01", "1000-12-31"]),
        (datetime.time, ["10:30:59Z", "10:30:60Z"]),
        (datetime.datetime, ["2024-01-01T10:30:60Z", "2024-02-29T23:59:59.5+01:00"]),
        (pydantic.UUID4, [UUID, UUID.replace("-4", "-1"), UUID.replace("-9", "-0")]),
        (pydantic.SecretStr, ["any text", 1]),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], [{"kind": "dog"}, {}]),
    ],
)
def test_what_is_allowed_is_what_pydantic_takes(noisy, kind, values):
    adapter = pydantic.TypeAdapter(kind)
    for value in values:
        if allows(noisy, adapter.json_schema(), value):
            adapter.validate_json(json.dumps(value))
        else:
            with pytest.raises(pydantic.ValidationError):
                adapter.validate_json(json.dumps(value))


def test_a_format_that_is_not_strict_passes_over_what_cannot_be_enforced(noisy):
    form = schema_format({"oneOf": [{"type": "boolean"}, {"enum": [True, None]}]})
    with pytest.raises(InputError, match='Give "strict": false'):
        noisy.chat(ASK, response_format=form)
    form["json_schema"]["strict"] = False
    assert noisy.chat(ASK, response_format=form).text in ("true", "false", "null")


@pytest.mark.parametrize(("format", "time"), [("date", ""), ("date-time", "T10:00:00Z")])
@pytest.mark.parametrize("day", ["2023-02-28", "2023-02-29", "2024-02-29"])
def test_only_leap_years_have_a_leap_day(noisy, format, time, day):
    schema = {"type": "string", "format": format, "pattern": f"^{day[:9]}"}
    assert allows(noisy, schema, day + time) == (day != "2023-02-29")


def test_leap_days_follow_the_calendar():
    ((pattern,),) = map(dict.values, enforceable({"format": "date"}, True)["allOf"])
    for year in range(1, 10_000):
        assert bool(re.match(pattern, f"{year:04}-02-29")) == calendar.isleap(year)
    assert all(re.match(pattern, f"2023-{month:02}-28") for month in range(1, 13))


def test_names_and_values_are_not_taken_for_keywords(noisy):
    properties = {
        "enum": {"type": "integer", "minimum": 2**60, "maximum": 2**60 + 9999},
        "format": {"const": {"format": "date", "minProperties": 2}},
    }
    schema = {**SCHEMA, "properties": properties, "required": [*properties]}
    text = noisy.chat(ASK, response_format=schema_format(schema)).text
    jsonschema.validate(json.loads(text), schema)


def test_a_grammar_binds_only_its_own_request(noisy):
    free = noisy.generate("a", max_new_tokens=9)
    first, second = noisy.generate(["a", "b"], response_format=schema_format(WEATHER))
    assert first == noisy.generate("a", response_format=schema_format(WEATHER)) != second
    assert free == noisy.generate("a", max_new_tokens=9, response_format={"type": "text"})
    assert (
        noisy.generate("a", max_new_tokens=2, response_format={"type": "json_object"}).text[0]
        == "{"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": {"type": "xml"}}, "response_format must be"),
        ({"response_format": {"type": "json_object", "schema": WEATHER}}, "must be"),
        ({"response_format": schema_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": schema_format({"$ref": "#/nowhere"})}, "cannot be enforced"),
        ({"response_format": schema_format({"enum": []})}, "cannot be enforced"),
        ({"response_format": schema_format({"const": "x" * 300_000})}, "limit is 256.0 KiB"),
        ({"response_format": schema_format({"const": {1}})}, "is not JSON"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "no ignore_eos"),
        ({"response_format": {"type": "json_object"}, "min_new_tokens": 5}, "no minimum length"),
        ({"response_format": {"type": "text", "json_schema": {}}}, "must be"),
        ({"response_format": schema_format({"enum": [2**53 + 1]})}, "write it as a string"),
        ({"response_format": schema_format({"type": "integer", "minimum": 2**64})}, "64 bits"),
        ({"response_format": schema_format({"pattern": "(?=a)"})}, "look-around"),
        ({"response_format": schema_format({"minProperties": 2})}, "minProperties"),
        ({"tools": [tool_taking({"type": "array"})]}, "schema of an object"),
        ({"tools": TOOLS}, "tools are not supported"),
        ({"tools": TOOLS * 2}, "two functions named weather"),
        ({"tools": [{"type": "custom"}]}, r"tools\[0\] must be"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "not among the tools"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
    ],
)
def test_what_cannot_be_done_is_refused(noisy, options, message):
    with pytest.raises(InputError, match=message):
        noisy.chat(ASK, **options)


def test_calls_that_the_template_would_drop_are_refused(noisy):
    with pytest.raises(InputError, match="would drop"):
        noisy.chat([*ASK, {"role": "assistant", "tool_calls": [TOOLS[1]]}])


def chain(length):
    links = {f"{n}": {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length}": {}}}


def test_a_schema_can_neither_crash_nor_hang_the_process(noisy):
    patterns = {"allOf": [{"type": "string", "pattern": f"{n}"} for n in range(300)]}
    for schema, cause in ((chain(3000), "nested too deeply"), (patterns, "over 2 seconds")):
        with pytest.raises(InputError, match=cause):
            noisy.generate("a", response_format=schema_format(schema))
    assert noisy.generate("a", max_new_tokens=3, response_format=schema_format(chain(200))).text


class Caller:
    """A model that would like to write `wish`, and writes noise once it is forced off that."""

    def __init__(self, folder, style):
        self.style, self.wish = style, ""
        self._tokenizer, self._noise = toolboxes.save(folder, style), scrambled(VOCABULARY)
        self.model, _ = smol_model(self._rule, folder, VOCABULARY, page_count=256, max_context=999)

    def _rule(self, history):
        logits, written = self._noise(history), history[self._start :]
        wish = [*self._tokenizer.encode(self.wish).ids, SMOL_END]
        logits[SMOL_END] = 20
        if written == wish[: len(written)]:
            logits[wish[len(written)]] = 30
        return logits

    def spell(self, *calls):
        made = [{"function": {"name": name, "arguments": value}} for name, value in calls]
        ids = self.model.chat_prompt([{"role": "assistant", "tool_calls": made}])
        text = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text.removeprefix("<|im_start|>assistant\n").partition("<|im_end|>")[0]

    def reply(self, wish, **options):
        self.wish, self._start = wish, len(self.model.chat_prompt(ASK, TOOLS))
        stream = self.model.chat(ASK, stream=True, tools=TOOLS, **options)
        assert "".join(stream) == stream.result().text
        return stream.result()


@pytest.fixture(scope="module", params=toolboxes.CALLS)
def caller(request, tmp_path_factory):
    return Caller(tmp_path_factory.mktemp("tools"), request.param)


def test_a_model_may_answer_or_call(caller):
    plain = caller.reply("It is <b>{mild}</b> in Tromsø. <tool")
    assert (plain.text, plain.tool_calls) == (caller.wish, [])
    lead = {"bare": "", "tags as tokens": "<think>Hm. "}.get(caller.style, "Let me see. ")
    called = caller.reply(
        lead + caller.spell(("weather", {"city": "Tromsø}", "days": 2})), stop="}"
    )
    assert (called.text, called.finish_reason) == (lead, "stop")
    assert called.tool_calls == [ToolCall("weather", '{"city": "Tromsø}", "days": 2}')]


def test_a_files_rows_bring_their_own_tools(caller, tmp_path):
    expected = caller.reply(caller.spell(("weather_now", {})))
    rows = [{"messages": ASK, "tools": TOOLS}, {"prompt": [5], "tools": TOOLS}]
    (path := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = bulk.generating(caller.model, Prompting(), {"max_new_tokens": 99})
    with path.open("rb") as file:
        blocks = task.results(Input(file, path.name, bulk.FIELDS).rows)
        called, refused = (row.fields for block in blocks for row in block)
    assert called["tool_calls"] == [{"name": "weather_now", "arguments": "{}"}]
    assert called["token_ids"] == expected.token_ids and "tools need" in refused["error"]


def test_a_tool_with_empty_properties_gets_no_arguments(caller):
    parameters = {"type": "object", "properties": {}}
    tools = [{"type": "function", "function": {"name": "now", "parameters": parameters}}]
    caller.wish = caller.spell(("now", {"city": "Oslo"}))
    caller._start = len(caller.model.chat_prompt(ASK, tools))
    (call,) = caller.model.chat(ASK, tools=tools, parallel_tool_calls=False).tool_calls
    assert json.loads(call.arguments) == {}


def test_several_calls(caller):
    if caller.style != "bare":
        calls = ("weather_now", {}), ("weather", {"city": "Oslo", "days": 1})
        made = caller.reply(caller.spell(*calls)).tool_calls
        assert [(call.name, json.loads(call.arguments)) for call in made] == list(calls)
        assert caller.reply(caller.wish, parallel_tool_calls=False).tool_calls == made[:1]
    cut = caller.reply(caller.spell(("weather", {"city": "a b c d e f", "days": 1})))
    cut = caller.reply(
        caller.wish, max_new_tokens=cut.token_ids.index(smol_tokenizer().token_to_id("Ġb")) + 1
    )
    assert (cut.finish_reason, cut.tool_calls) == ("length", [ToolCall("weather", '{"city": "a b')])


@pytest.mark.parametrize(
    ("wish", "choice", "names"),
    [
        ("No.", "required", {"weather", "weather_now"}),
        ("No.", TOOLS[0], {"weather"}),
        (("weather_now", {}), TOOLS[0], {"weather"}),
        (("weather", {"city": 5}), "auto", {"weather"}),
        (("unknown", {}), "auto", {"weather", "weather_now"}),
        (
            ("weather", {}),
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}},
            {"weather_now"},
        ),
    ],
)
def test_the_choice_and_the_schemas_are_enforced(caller, wish, choice, names):
    reply = caller.reply(wish if isinstance(wish, str) else caller.spell(wish), tool_choice=choice)
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish_reason) == ("", "stop") and call.name in names
    jsonschema.validate(
        json.loads(call.arguments), WEATHER if call.name == "weather" else {"const": {}}
    )


def test_none_forbids_calls_and_a_format_binds_only_the_answer(caller):
    call = caller.spell(("weather_now", {}))
    refused = caller.reply(call, tool_choice="none")
    assert not refused.tool_calls and "weather_now" not in refused.text
    numbers = {"response_format": schema_format({"enum": [1, {"name": 2}]})}
    if caller.style == "bare":
        with pytest.raises(InputError, match="cannot be told from an answer"):
            caller.reply(call, **numbers)
        numbers["tool_choice"] = "none"
    else:
        assert caller.reply(call, **numbers).tool_calls == [ToolCall("weather_now", "{}")]
    assert caller.reply('{"name": 2}', **numbers).text == '{"name": 2}'
    assert json.loads(caller.reply("No.", **numbers).text) in (1, {"name": 2})


def test_a_call_cut_before_its_name_is_no_text(caller):
    length = {"tags as text": 7, "special tokens": 1}.get(caller.style, 3)
    cut = caller.reply(caller.spell(("weather_now", {})), max_new_tokens=length)
    assert (cut.text, cut.tool_calls, cut.finish_reason) == ("", [], "length")


def test_a_lax_tool_may_have_keywords_that_cannot_be_enforced(caller):
    properties = {"pattern": {"type": "string", "pattern": "^(?!a)"}, "b": {"uniqueItems": True}}
    properties |= {each: {"pattern": each} for each in (r"\bfoo", r"(a)\1", "[^]")}
    properties["float"] = {"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}
    tools = [tool_taking({"properties": properties, "minProperties": 2})]
    assert caller.model.chat_transcript(ASK, {"tools": tools}).request.sampling.grammar


def test_template_variables_reach_the_template(caller):
    ids = caller.model.chat_prompt(ASK, chat_template_kwargs={"opening": "Well,"})
    assert caller.model.tokenizer.decode(ids).endswith("assistant\nWell,")


def test_a_tokens_bytes_join_into_its_text(noisy):
    text = "".join(map(chr, range(32, 300))) + "\n\t 世界 🦙<|im_end|>"
    ids = noisy.tokenizer.encode(text, max_context=999, add_special_tokens=False)
    assert b"".join(map(noisy.tokenizer.token_bytes, ids)) == text.encode()
    assert noisy.tokenizer.token_bytes(VOCABULARY - 1) == b""
