"""`tilewright quantize` and `tilewright cache fill`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli import arguments as arg
from tilewright.cli.loading import given
from tilewright.cli.output import notify
from tilewright.progress import ProgressDisplay

cache = typer.Typer(help="Manage the cache of machine code and prepared weights.")


@arg.taking([each for each in arg.LOADING if each.name == "calibration"])
def quantize(
    model: arg.ModelName,
    precision: Annotated[
        str, typer.Option(metavar="NAME", help="int16, bfloat16, float16, int8 or int4.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    **shared: Any,
) -> None:
    """Write a model in a lower precision, as a folder that opens on any processor."""
    from tilewright.api.saving import quantize  # late, so that --help needs no compiler

    with closing(ProgressDisplay()) as progress:
        quantize(model, precision, out, progress, **given(shared, arg.LOADING))
    notify(f"[wrote {out}]")


@cache.command()
@arg.taking(arg.LOADING, arg.KV_PRECISION)
def fill(model: arg.ModelName, **shared: Any) -> None:
    """Download, prepare and compile a model, so that it starts offline from a read-only cache."""
    from tilewright.api.saving import fill_cache

    with closing(ProgressDisplay()) as progress:
        fill_cache(model, progress, **given(shared, arg.LOADING + arg.KV_PRECISION))
