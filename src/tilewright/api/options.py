"""Generation options: the caller's, laid over the checkpoint's defaults, and checked."""

import difflib
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypedDict

from tilewright.engine.rules import NAMED_BANS
from tilewright.engine.sampling import Sampling
from tilewright.errors import InputError, ModelError
from tilewright.models.checkpoint import read_json
from tilewright.models.hub import GENERATION_CONFIG

DRAFT_TOKENS = 16  # the default of prompt_lookup_num_tokens
MAX_SEQUENCES = 256  # of one prompt: they all run in one step, with a row of logits each
MAX_LOGPROBS = 1000
MAX_NGRAM = 1000
MAX_LENGTH_PENALTY = 20  # any length to this power is a finite number


class Options(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `chat`. None means the checkpoint's default."""

    max_new_tokens: int | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    eos_token_id: int | Sequence[int] | None
    logit_bias: Mapping[int, float] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram_size: int | None
    min_new_tokens: int | None
    suppress_tokens: Sequence[int] | None
    min_length: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    response_format: Mapping[str, Any] | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    num_return_sequences: int | None
    prompt_lookup_num_tokens: int | None


class ChatOptions(Options, total=False):
    """The keywords of `chat`. They have the names and meanings of OpenAI's API, or of vLLM's."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    """Whether `value` is a number that stays finite in float32."""
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and bool(-1e38 < value < 1e38)


def _is_bias(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        is_integer(token) and (_is_number(bias) or bias == -math.inf)
        for token, bias in value.items()
    )


def plain(value: Any) -> Any:
    """An array, a tensor or one of NumPy's scalars as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _several(value: Any) -> list[Any]:
    """An option that takes one value or several, as a list."""
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


_Rule = tuple[str, Callable[[Any], bool]]


def _integers(least: int, most: float = math.inf) -> _Rule:
    span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
    return f"an integer {span}", lambda v: is_integer(v) and least <= v <= most


_RULES: dict[str, _Rule] = {
    "max_new_tokens": _integers(1),
    "do_sample": ("True or False", lambda v: isinstance(v, bool)),
    "temperature": ("a finite number of 0 or more", lambda v: _is_number(v) and v >= 0),
    "top_k": _integers(0),
    "top_p": ("a number from 0 to 1", lambda v: _is_number(v) and 0 <= v <= 1),
    "min_p": ("a number from 0 to 1", lambda v: _is_number(v) and 0 <= v <= 1),
    "seed": ("an integer", is_integer),
    "stop": (
        "a non-empty string or a list of them",
        lambda v: all(isinstance(stop, str) and stop for stop in _several(v)),
    ),
    "ignore_eos": ("True or False", lambda v: isinstance(v, bool)),
    "eos_token_id": ("a token id or a list of them", lambda v: all(map(is_integer, _several(v)))),
    "logit_bias": ("a dict from token ids to finite numbers or -inf", _is_bias),
    # Logits divided by less could pass float32.
    "repetition_penalty": ("a finite number from 1e-30 up", lambda v: _is_number(v) and v >= 1e-30),
    "presence_penalty": ("a finite number", _is_number),
    "frequency_penalty": ("a finite number", _is_number),
    "no_repeat_ngram_size": _integers(0, MAX_NGRAM),
    "min_new_tokens": _integers(0),
    "min_length": _integers(0),
    "logprobs": _integers(0, MAX_LOGPROBS),
    "prompt_logprobs": _integers(0, MAX_LOGPROBS),
    "response_format": ("a dict, as in OpenAI's API", lambda v: isinstance(v, Mapping)),
    "num_beams": _integers(1, MAX_SEQUENCES),
    "length_penalty": (
        f"a number from -{MAX_LENGTH_PENALTY} to {MAX_LENGTH_PENALTY}",
        lambda v: _is_number(v) and abs(v) <= MAX_LENGTH_PENALTY,
    ),
    "early_stopping": (
        'True, False or "never"',
        lambda v: isinstance(v, bool | str) and v in (True, False, "never"),
    ),
    "num_return_sequences": _integers(1, MAX_SEQUENCES),
    "prompt_lookup_num_tokens": _integers(0),
    **{name: values for name, (values, _) in NAMED_BANS.items()},
}

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_HINTS = {
    "add_generation_prompt": "chat takes continue_final_message",
    "attention_mask": "padding would be read as text, so pass the texts, or ids with no padding",
    "max_length": "use max_new_tokens",
    "pad_token_id": "prompts are never padded, so leave it out",
    "stop_strings": "use stop",
}

# Settings of transformers that we do not implement, each with the value that turns it off.
_UNSUPPORTED_FILTERS: dict[str, object] = {  # these matter only when sampling
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": 1,
    "typical_p": 1,
}
_UNSUPPORTED_SEARCH: dict[str, object] = {  # and these only with beams
    "num_beam_groups": 1,
    "renormalize_logits": False,
}
_UNSUPPORTED: dict[str, object] = {
    **_UNSUPPORTED_FILTERS,
    **_UNSUPPORTED_SEARCH,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": [],
    "force_words_ids": [],
    "forced_bos_token_id": [],
    "forced_eos_token_id": [],
    "guidance_scale": 1,
    "max_time": math.inf,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "token_healing": False,
    "watermarking_config": {},
}


def read_defaults(folder: Path) -> dict[str, Any]:
    """The generation settings of a checkpoint, under our names."""
    for path in (folder / GENERATION_CONFIG, folder / "config.json"):
        if path.is_file():
            config = read_json(path)
            if isinstance(inner := config.get("text_config"), dict):
                config = inner | {name: each for name, each in config.items() if each is not None}
            config["stop"] = config.get("stop_strings")
            config["seed"] = None  # in a checkpoint, this is left over from training
            return {name: config[name] for name in config.keys() & (_RULES | _UNSUPPORTED)}
    return {}


def resolve(
    options: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[Sampling, tuple[str, ...]]:
    """The engine's settings and the stop strings for one call."""
    for name in options:
        if name not in _RULES and name not in _UNSUPPORTED:
            close = difflib.get_close_matches(name, _RULES, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(_RULES)}"
            raise InputError(f"unknown generation option {name!r}: {_HINTS.get(name, hint)}")
    given = {name: plain(value) for name, value in options.items() if value is not None}
    chosen = {name: value for name, value in defaults.items() if value is not None}

    if not given.get("do_sample", chosen.get("do_sample")):
        # A greedy checkpoint's sampling settings were never in effect, so they are no defaults.
        for name in (*_SAMPLING, *_UNSUPPORTED_FILTERS):
            chosen.pop(name, None)
        chosen["do_sample"] = not given.keys().isdisjoint(_SAMPLING)
    if "min_length" in given:
        chosen.pop("min_new_tokens", None)  # which would overrule it
    chosen |= given
    samples = chosen["do_sample"] and chosen.get("temperature") != 0

    idle = set() if samples else set(_UNSUPPORTED_FILTERS)
    if not is_integer(beams := chosen.get("num_beams")) or beams == 1:
        idle |= _UNSUPPORTED_SEARCH.keys()
    for name, value in chosen.items():
        if name not in idle:
            _check(name, value, from_checkpoint=name not in given)

    end_tokens = [] if chosen.get("ignore_eos") else _several(chosen.get("eos_token_id", []))
    sampling = Sampling(
        max_new_tokens=int(chosen["max_new_tokens"]) if "max_new_tokens" in chosen else None,
        temperature=float(chosen.get("temperature", 1)) if samples else 0.0,
        top_k=int(chosen.get("top_k", 0)),
        top_p=float(chosen.get("top_p", 1)),
        min_p=float(chosen.get("min_p", 0)),
        seed=int(chosen["seed"]) if "seed" in chosen else None,
        end_tokens=frozenset(map(int, end_tokens)),
        logit_bias={int(k): float(v) for k, v in chosen.get("logit_bias", {}).items()},
        repetition_penalty=float(chosen.get("repetition_penalty", 1)),
        presence_penalty=float(chosen.get("presence_penalty", 0)),
        frequency_penalty=float(chosen.get("frequency_penalty", 0)),
        no_repeat_ngram_size=int(chosen.get("no_repeat_ngram_size", 0)),
        min_new_tokens=int(chosen.get("min_new_tokens", 0)),
        min_length=0 if "min_new_tokens" in chosen else int(chosen.get("min_length", 0)),
        logprobs=int(chosen["logprobs"]) if "logprobs" in chosen else None,
        prompt_logprobs=int(chosen["prompt_logprobs"]) if "prompt_logprobs" in chosen else None,
        bans={name: chosen[name] for name in NAMED_BANS if chosen.get(name)},
        num_beams=int(chosen.get("num_beams", 1)),
        length_penalty=float(chosen.get("length_penalty", 1)),
        early_stopping=chosen.get("early_stopping", False),
        num_return_sequences=_returned(chosen, samples, "num_return_sequences" in given),
        prompt_lookup_num_tokens=int(chosen.get("prompt_lookup_num_tokens", DRAFT_TOKENS)),
    )
    is_endless = sampling.early_stopping == "never" and sampling.length_penalty > 0
    if is_endless and sampling.num_beams > 1 and sampling.max_new_tokens is None:
        raise InputError(
            'early_stopping="never" needs max_new_tokens: '
            "a longer beam might always win, so the search would fill the whole context"
        )
    return sampling, tuple(_several(chosen.get("stop", [])))


def _returned(chosen: Mapping[str, Any], samples: bool, is_given: bool) -> int:
    """How many sequences to return. A checkpoint's number gives way to the caller's method."""
    count, beams = int(chosen.get("num_return_sequences", 1)), int(chosen.get("num_beams", 1))
    if count <= beams or (samples and beams == 1):
        return count
    if is_given:
        remedy = f"num_beams={count} or more" + " or sampling" * (beams == 1)
        raise InputError(f"num_return_sequences={count} needs {remedy}")
    return beams


def _check(name: str, value: object, from_checkpoint: bool) -> None:
    if name in _RULES:
        expected, accepts = _RULES[name]
        if accepts(value):
            return
        problem = f"{name} must be {expected}, not {reprlib.repr(value)}"
    elif value == _UNSUPPORTED[name]:
        return
    else:
        problem = f"{name}={reprlib.repr(value)} is not supported"
        if from_checkpoint:
            problem += f"; remove it there, or from Python pass {name}={_UNSUPPORTED[name]}"
    if from_checkpoint:
        raise ModelError(f"in the checkpoint's generation config, {problem}")
    raise InputError(problem)
