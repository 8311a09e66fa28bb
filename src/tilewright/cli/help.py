"""Each command's --help: its options in sections, and then examples."""

import gc
from collections import defaultdict
from importlib import import_module

import click

from tilewright import collector

_DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# By command: what to type after it.
EXAMPLES = {
    "tilewright": [f'generate {_DECODER} "Why is the sky blue?"', "generate --help"],
    "tilewright generate": [
        f'{_DECODER} "Why is the sky blue?" --precision int8',
        f"{_DECODER} --input prompts.txt --out answers.jsonl",
    ],
    "tilewright chat": [f'{_DECODER} --precision int8 --system "Be brief."'],
    "tilewright serve": [f"{_DECODER} --precision int8 --port 8000"],
    "tilewright embed": [f"{_ENCODER} texts.txt --out vectors.npy"],
    "tilewright classify": [f"{_CLASSIFIER} texts.txt"],
    "tilewright eval": [f"{_DECODER} --text texts.txt --precision int8"],
    "tilewright quantize": [f"{_DECODER} --precision int8 --out smol-int8"],
    "tilewright bench": [f"{_DECODER} --precision int8"],
    "tilewright probe": ["--device cpu", "--disk . --html machine.html"],
    "tilewright profile": [f"{_DECODER} --precision int8 --timeline trace.json"],
    "tilewright plan": [_DECODER, f"{_DECODER} --device H100 --batch 32 --context 2048"],
    "tilewright tune": ["128x3072x768 8x768x3072:NT --seconds 30", f"{_DECODER} --precision int8"],
    "tilewright run": ["examples/dense.tw"],
    "tilewright cache": ["list", "clear"],
    "tilewright cache list": ["", "--json"],
    "tilewright cache clear": [""],
    "tilewright cache fill": [f"{_DECODER} --precision int8"],
    "tilewright export": ["blas --out tilewright-blas"],
    "tilewright export blas": ["--out tilewright-blas"],
}


class Option(click.Option):
    section = "Options"


class Command(click.Command):
    def invoke(self, ctx: click.Context) -> object:
        try:
            if any(each.name == "model" and each.required for each in self.params):
                with collector.paused():
                    import_module("tilewright.api.load")
                    gc.freeze()  # no later collection needs to look at these
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for each in self.get_params(ctx):
            if isinstance(each, click.Option) and (row := each.get_help_record(ctx)):
                sections[getattr(each, "section", Option.section)].append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Long lines stay whole, so that they can be pasted."""
        formatter.write("\nExamples:\n")
        for arguments in EXAMPLES[ctx.command_path]:
            formatter.write(f"  {ctx.command_path} {arguments}".rstrip() + "\n")


class Group(click.Group, Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args or ["--help"])

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """In their own order, and with nothing cut."""
        with formatter.section("Commands"):
            formatter.write_dl([(name, each.help or "") for name, each in self.commands.items()])
