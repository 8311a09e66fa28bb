"""`tilewright quantize`."""

import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from tilewright.cli import arguments as arg
from tilewright.cli.arguments import option
from tilewright.cli.loading import given
from tilewright.cli.output import notify
from tilewright.progress import ProgressDisplay


@arg.command(
    arg.MODEL,
    option("--precision", str, "NAME", "int16, bfloat16, float16, int8 or int4.", required=True),
    option("--out", Path, "DIR", "A new or empty folder.", required=True),
    *(each for each in arg.LOADING if each.name == "calibration"),
)
def quantize(model: str, precision: str, out: Path, **shared: Any) -> None:
    """Write a model in a lower precision, as a folder that opens on any processor."""
    from tilewright.api.saving import quantize  # late, so that --help needs no compiler

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it tidies up
    with closing(ProgressDisplay()) as progress:
        summary = quantize(model, precision, out, progress, **given(shared, arg.LOADING))
    notify(f"[wrote {out}: {summary}]")
