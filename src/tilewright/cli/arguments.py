"""The arguments that commands share. Their names mirror Python's."""

from typing import Annotated, Any

import typer


def _loading(help: str, metavar: str) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Loading")


def _generating(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Generating")


ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Hugging Face model name, or a folder.")
]
System = Annotated[str | None, typer.Option(help="A system message to open the chat with.")]

Precision = Annotated[str | None, _loading("int8 is faster. The default is lossless.", "NAME")]
Device = Annotated[str, _loading("Where to run the model.", "NAME")]
MaxContext = Annotated[int | None, _loading("The most tokens in one sequence.", "TOKENS")]
KvMemory = Annotated[str | None, _loading("Memory for the KV cache, such as 2GiB.", "SIZE")]

MaxNewTokens = Annotated[int | None, _generating("Stop after this many tokens.")]
DoSample = Annotated[
    bool | None, _generating("Sample, or take the likeliest token.", "--do-sample/--no-do-sample")
]
Temperature = Annotated[float | None, _generating("0 is greedy; higher is more random.")]
TopK = Annotated[int | None, _generating("Sample among this many of the likeliest tokens.")]
TopP = Annotated[float | None, _generating("Sample among the likeliest tokens with this share.")]
MinP = Annotated[float | None, _generating("Drop tokens below this share of the likeliest.")]
Seed = Annotated[int | None, _generating("Make sampling repeatable.")]
Stop = Annotated[list[str] | None, _generating("Stop before this text. Repeatable.")]
IgnoreEos = Annotated[bool, _generating("Go on past end tokens.", "--ignore-eos")]
EosTokenId = Annotated[list[int] | None, _generating("End at this token. Repeatable.")]
LogitBias = Annotated[list[str] | None, _generating("ID=BIAS: add to a logit. Repeatable.")]
RepetitionPenalty = Annotated[float | None, _generating("Above 1, repeats become less likely.")]
