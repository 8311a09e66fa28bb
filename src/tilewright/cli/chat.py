"""`tilewright chat`."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tilewright.cli import arguments as arg
from tilewright.cli.bulk import COMMANDS
from tilewright.cli.loading import follow_if_later_rank, generation_options, load_model
from tilewright.cli.output import (
    notify,
    report_error,
    report_speed,
    show,
    show_alternatives,
)
from tilewright.errors import InputError
from tilewright.units import counted

if TYPE_CHECKING:
    from tilewright.api.conversation import Conversation
    from tilewright.api.model import Model
    from tilewright.api.options import Options


@arg.command(arg.MODEL, arg.SYSTEM, *arg.GENERATING, *arg.LOADING, *arg.KV_CACHE, *arg.RANKS)
def chat(model: str, system: str | None, **shared: Any) -> None:
    """Talk with a model, one line a message. Ctrl-C stops an answer and Ctrl-D leaves."""
    from tilewright.api.conversation import Conversation

    options = generation_options(shared)
    if unshown := options.keys() & {"logprobs", "prompt_logprobs"}:
        flag = min(unshown).replace("_", "-")
        raise InputError(f"--{flag} needs `tilewright generate`, with --json or --input")
    follow_if_later_rank(model, shared)
    loaded = load_model(model, shared)
    if "generate" in loaded.abilities and not loaded.has_chat_template:
        raise InputError(f"{model} has no chat template: use `tilewright generate` instead")
    loaded.require("chat", among=COMMANDS)
    conversation = Conversation(loaded, system, shared["max_new_tokens"])

    interactive = sys.stdin.isatty()
    for line in _typed_lines() if interactive else sys.stdin:
        if not (question := line.strip()):
            continue
        try:
            _answer(loaded, conversation, question, options)
        except KeyboardInterrupt:
            if not interactive:
                raise
            notify("[interrupted]")
        except InputError as error:
            if not interactive:
                raise
            report_error(str(error))


def _typed_lines() -> Iterator[str]:
    if importlib.util.find_spec("readline"):  # not in every build of Python
        importlib.import_module("readline")  # gives `input` line editing and history
    notify("Ctrl-C stops an answer. Ctrl-D leaves.")
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # `input` would write its prompt among the redirected answers
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except KeyboardInterrupt:  # drops the line, as a shell does
            notify("")
        except EOFError:
            notify("")
            return


def _answer(model: Model, conversation: Conversation, question: str, options: Options) -> None:
    from tilewright.api.text import check_unicode

    check_unicode(question, "the message")
    if dropped := conversation.make_room(question):
        notify(f"[the context is full: dropped {counted(dropped, 'old turn')}]")
    shown: list[str] = []
    with model.chat(conversation.messages(question), stream=True, **options) as stream:
        try:
            show(stream, shown)
        finally:  # the model should know what the user saw of an interrupted answer
            conversation.record(question, "".join(shown))
        show_alternatives(stream.result())
        report_speed(stream.result(), model)
