"""The fields that each route takes. Any other is refused by name, unless it changes nothing."""

import codecs
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from tilewright.server.errors import Refusal

MAX_CHOICES = 128  # of one prompt
MAX_SEQUENCES = 1024  # prompts times choices
MAX_TEXTS = 2048
MAX_ALTERNATIVES = 20
MAX_STOPS, MAX_STOP_LENGTH = 32, 1000

_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Body(_Strict):
    ignored: ClassVar[frozenset[str]] = frozenset({"user"})
    neutral: ClassVar[Mapping[str, object]] = {}  # fields that we lack, and their idle values

    model: str | None = None

    @classmethod
    def parse(cls, body: bytearray) -> Self:
        try:
            fields = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"the body is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise Refusal(400, "the body must be a JSON object")
        given = {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.ignored and value != cls.neutral.get(name)
        }
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error, given) from None


def _refusal(error: ValidationError, given: Any) -> Refusal:
    problems = error.errors(include_url=False, include_input=False)
    # Of a union's members, the one that says most is the one whose type fitted.
    field = [each for each in problems if each["loc"][0] == problems[0]["loc"][0]]
    problem = max(field, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    first, *rest = problem["loc"]
    name, value = str(first), given.get(first)
    for part in rest:  # less the names of those members
        if isinstance(value, dict | list) and (isinstance(part, int) or part in value):
            name += f"[{part}]" if isinstance(part, int) else f".{part}"
            value = value[part]  # type: ignore[index]
    name = name[:200]
    if problem["type"] == "extra_forbidden":
        return Refusal(400, f"{name} is not supported", name, "unsupported_parameter")
    if problem["type"] == "missing":
        return Refusal(400, f"{name} is required", name, "missing_required_parameter")
    return Refusal(400, f"{name} is {reprlib.repr(value)}: {problem['msg']}", name, "invalid_value")


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # in every chunk
    include_obfuscation: bool | None = None  # padding, which changes no result


class Generating(Body):
    ignored = Body.ignored | {
        *("metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: dict[str, Any] | None = None
    # These are not OpenAI's, but other servers have made them usual.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    ignore_eos: bool | None = None
    prompt_lookup_num_tokens: int | None = None


class Chat(Generating):
    neutral: ClassVar = {"modalities": ["text"], "verbosity": "medium", "functions": []}

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False


class Completion(Generating):
    neutral: ClassVar = {"suffix": "", "best_of": 1}

    prompt: str | list[Any]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: _Alternatives | None = None


class Embedding(Body):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None
    prompt_name: str | None = None
    truncate: bool = False


class Rerank(Body):
    ignored = Body.ignored | {"priority"}
    neutral: ClassVar = {"rank_fields": ["text"], "max_chunks_per_doc": 1}

    query: str
    documents: Annotated[list[Any], Field(min_length=1, max_length=MAX_TEXTS)]
    top_n: _Count | None = None
    return_documents: bool = False
    raw_scores: bool = False
    truncate: bool = True


def batch(value: str | list[Any], name: str, most: int) -> list[Any]:
    """One text or list of token ids, or several, as a list."""
    items = [value] if isinstance(value, str) or (value and type(value[0]) is int) else value
    if not 1 <= len(items) <= most:
        raise Refusal(400, f"{name} has {len(items):,} entries, but must have 1 to {most:,}", name)
    return items
