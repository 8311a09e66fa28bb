"""`tilewright generate`."""

import dataclasses
import json
import sys
from typing import Annotated, Any

import typer

from tilewright.cli import arguments as arg
from tilewright.cli.loading import generation_options, load_model
from tilewright.cli.output import report_speed, show
from tilewright.errors import InputError


@arg.taking(arg.GENERATING, arg.LOADING, arg.KV_CACHE)
def generate(
    model: arg.ModelName,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The text, or - to read standard input.")
    ],
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")
    ] = False,
    system: arg.System = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object with the text and its figures.")
    ] = False,
    **shared: Any,
) -> None:
    """Answer one prompt, through the model's chat template if it has one."""
    options = generation_options(shared)
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw skips")
    if prompt == "-":
        prompt = sys.stdin.read()
    if not prompt:
        raise InputError("the prompt is empty")

    loaded = load_model(model, shared)
    if system is not None and not loaded.has_chat_template:
        raise InputError(f"--system needs a chat template, and {model} has none")
    if raw or not loaded.has_chat_template:
        stream = loaded.stream(prompt, **options)
    else:
        opening = [] if system is None else [{"role": "system", "content": system}]
        messages = [*opening, {"role": "user", "content": prompt}]
        stream = loaded.chat(messages, stream=True, **options)

    with stream:
        if not as_json:
            show(stream, [])
        generation = stream.result()
    if as_json:
        rate = {"tokens_per_second": generation.tokens_per_second}
        print(json.dumps(dataclasses.asdict(generation) | rate), flush=True)
    report_speed(generation, loaded.max_context)
