"""`tilewright probe`, `profile` and `plan`. They import late, so that --help needs no compiler."""

import json
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.cli import arguments as arg
from tilewright.cli.arguments import flag, option
from tilewright.cli.loading import load_model
from tilewright.progress import ProgressDisplay

if TYPE_CHECKING:
    from tilewright.profiling.document import Report

_HTML = option("--html", Path, "FILE", "Also write a report with charts here.")


@arg.command(
    option("--device", str, "NAME", "cpu leaves GPUs out; cuda:N chooses one."),
    option("--disk", Path, "FOLDER", "Also time reads of a scratch file in this folder."),
    flag("--network", "Also time TCP and UDP on loopback."),
    arg.JSON,
    _HTML,
)
def probe(
    device: str | None, disk: Path | None, network: bool, as_json: bool, html: Path | None
) -> None:
    """Measure this machine: peaks, caches, memory and threads. Takes about 30 s."""
    from tilewright.profiling.probe import probe

    _check_outputs(html)
    with closing(ProgressDisplay()) as progress:
        report = probe(device, disk, network, progress)
    _show(report, as_json, html)


@arg.command(
    arg.MODEL,
    option("--prompt-tokens", int, "N", "In each prompt. The default is 256."),
    option("--new-tokens", int, "N", "Steps of decoding.", default=32),
    option("--batch", int, "N", "Sequences at once.", default=1),
    option(
        "--metric", str, "NAME", "To sort by, such as flops_per_byte or roofline.", default="time"
    ),
    option("--timeline", Path, "FILE", "Also write a trace for Perfetto here."),
    arg.JSON,
    _HTML,
    *arg.LOADING,
    *arg.KV_PRECISION,
)
def profile(
    model: str,
    prompt_tokens: int | None,
    new_tokens: int,
    batch: int,
    metric: str,
    timeline: Path | None,
    as_json: bool,
    html: Path | None,
    **shared: Any,
) -> None:
    """Show where a model's time goes, kernel by kernel, and what would be faster."""
    from tilewright.profiling.kernels import checked_metric
    from tilewright.profiling.models import profile_model

    checked_metric(metric)
    _check_outputs(html, timeline)
    loaded = load_model(model, shared | {"prefix_memory": 0})
    with closing(ProgressDisplay()) as progress:
        report = profile_model(loaded, prompt_tokens, new_tokens, batch, metric, progress)
    _show(report, as_json, html)
    if timeline:
        report.save_timeline(timeline)


@arg.command(
    arg.MODEL,
    option("--precision", list[str], "NAME", "Repeatable. Default: lossless, int8 and int4."),
    option("--batch", list[int], "N", "Repeatable. Default: 1 and 16."),
    option(
        "--context", list[int], "TOKENS", "In each sequence. Repeatable. Default: 256 and 4096."
    ),
    option(
        "--device", list[str], "NAME", "This machine's cpu or cuda, or such as H100. Repeatable."
    ),
    option(
        "--goal",
        float,
        "RATE",
        "Rank the devices that reach so many tokens a second. "
        "The defaults are then batch 1 and context 256.",
    ),
    arg.JSON,
    _HTML,
    *arg.KV_PRECISION,
)
def plan(model: str, goal: float | None, as_json: bool, html: Path | None, **shared: Any) -> None:
    """Say where a model fits and how fast it would run. It needs only config.json."""
    from tilewright.profiling.planning import plan

    _check_outputs(html)
    precisions, batches, contexts, devices = (
        shared[name] or () for name in ("precision", "batch", "context", "device")
    )
    with closing(ProgressDisplay()) as progress:
        report = plan(
            model, precisions, batches, contexts, devices, goal, shared["kv_precision"], progress
        )
    _show(report, as_json, html)


def _check_outputs(html: Path | None, *others: Path | None) -> None:
    from tilewright.profiling.document import check_writable, require_charts

    if html:
        require_charts()
    for path in filter(None, (html, *others)):
        check_writable(path)


def _show(report: Report, as_json: bool, html: Path | None) -> None:
    try:
        print(json.dumps(report.as_dict()) if as_json else report, flush=True)
    finally:  # even if the reader has gone, as `head` does
        if html:
            report.save_html(html)
