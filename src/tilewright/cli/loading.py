"""From a command's parsed arguments to a model and its generation options."""

from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, cast

from tilewright.errors import InputError
from tilewright.progress import ProgressDisplay

if TYPE_CHECKING:
    from tilewright.api.model import Model
    from tilewright.api.options import Options


def load_model(arguments: Mapping[str, Any]) -> "Model":
    from tilewright.api.load import load  # late, so that --help needs no compiler

    kv_memory = arguments["kv_memory"]
    with closing(ProgressDisplay()) as progress:
        return load(
            arguments["model"],
            precision=arguments["precision"],
            device=arguments["device"],
            max_context=arguments["max_context"],
            kv_memory=int(kv_memory) if kv_memory and kv_memory.isdecimal() else kv_memory,
            progress=progress,
        )


def generation_options(arguments: Mapping[str, Any]) -> "Options":
    """The arguments that are generation options, checked now rather than after a long download."""
    from tilewright.api.options import Options, resolve

    # A repeatable option that was never given is an empty sequence, and means the default.
    options = {
        name: arguments[name] for name in Options.__annotations__ if arguments[name] not in ((), [])
    }
    if options.get("logit_bias"):
        options["logit_bias"] = dict(map(_parse_bias, options["logit_bias"]))
    resolve(options, defaults={})
    return cast(Options, options)


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise InputError(f"--logit-bias takes ID=BIAS, such as 42=-5, not {text!r}") from None
