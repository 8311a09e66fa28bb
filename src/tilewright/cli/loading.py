"""From a command's parsed arguments to a model and its generation options."""

import json
import os
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, cast

from tilewright.cli.arguments import GENERATING, KV_CACHE, LOADING, RANKS, Group
from tilewright.errors import InputError
from tilewright.progress import ProgressDisplay

if TYPE_CHECKING:
    from tilewright.api.model import Model
    from tilewright.api.options import Options


_EARLY_STOPPING = {"true": True, "false": False, "never": "never"}


def load_model(name: str, shared: Mapping[str, Any], **more: Any) -> Model:
    from tilewright.api.load import load  # late, so that --help needs no compiler

    settings = given(shared, LOADING + KV_CACHE + RANKS)
    with closing(ProgressDisplay()) as progress:
        return load(name, progress=progress, **settings, **more)


def follow_if_later_rank(name: str, shared: Mapping[str, Any]) -> None:
    """Under torchrun, only the first rank reads, writes and listens. The others end in here."""
    if given(shared, RANKS) and os.environ.get("RANK", "0") != "0":
        load_model(name, shared)


def generation_options(shared: Mapping[str, Any]) -> Options:
    """The arguments that are generation options, checked now rather than after a long download."""
    from tilewright.api.options import Options, resolve

    options = given(shared, GENERATING)
    if "logit_bias" in options:
        options["logit_bias"] = dict(map(_parse_bias, options["logit_bias"]))
    if "response_format" in options:
        try:
            options["response_format"] = json.loads(options["response_format"])
        except ValueError as error:
            raise InputError(f"--response-format is not JSON: {error}") from None
    if "early_stopping" in options:
        options["early_stopping"] = _EARLY_STOPPING[options["early_stopping"]]
    resolve(options, defaults={})
    return cast(Options, options)


def given(shared: Mapping[str, Any], group: Group) -> dict[str, Any]:
    return {each.name: shared[each.name] for each in group if shared.get(each.name) is not None}


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise InputError(f"--logit-bias takes ID=BIAS, such as 42=-5, not {text!r}") from None
