"""Jinja for chat templates: the dialect of transformers, in a sandbox, as they are not our code."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tilewright.errors import InputError, ModelError


def render(source: str, /, **variables: object) -> str:
    try:
        return _compile(source).render(variables)
    except InputError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise ModelError(f"the chat template failed: {_one_line(error)}") from None


@lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(
        source, globals={"raise_exception": _refuse, "strftime_now": _format_now}
    )


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance attribute

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {_one_line(reason)}")


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _one_line(reason: object) -> str:
    return " ".join(str(reason).split())
