"""How slow work reports on itself."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress as Bars
    from rich.progress import TaskID

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the units done so far, and the units in all, or 0 if unknown."""

LOG_SECONDS = 60  # between the lines of a long stage


def silent(stage: str, done: int, total: int) -> None:
    """Report nothing."""


class ProgressDisplay:
    """On standard error: a bar for each stage on a terminal, and a line for each in a log."""

    def __init__(self) -> None:
        self._bars: Bars | None = None
        self._tasks: dict[str, TaskID] = {}
        self._logged: dict[str, float] = {}  # when each stage last had a line

    def __call__(self, stage: str, done: int, total: int) -> None:
        if sys.stderr.isatty():
            self._draw(stage, done, total)
        elif stage not in self._logged:
            self._log(stage, "")
        elif time.monotonic() - self._logged[stage] >= LOG_SECONDS:
            self._log(stage, f" {done / total:.0%}" if total else f" {done:,}")

    def close(self) -> None:
        if self._bars is not None:
            self._bars.stop()

    def _log(self, stage: str, amount: str) -> None:
        self._logged[stage] = time.monotonic()
        print(f"{stage}...{amount}", file=sys.stderr, flush=True)

    def _draw(self, stage: str, done: int, total: int) -> None:
        if self._bars is None:
            self._bars = _new_bars()
            self._bars.start()
        if stage not in self._tasks:
            self._tasks[stage] = self._bars.add_task(stage, total=total or None, completed=done)
        self._bars.update(self._tasks[stage], completed=done, total=total or None)


def _new_bars() -> Bars:
    # Late: a start with warm caches has no progress to show, and should not pay for Rich.
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(text_format_no_percentage="{task.completed:,.0f}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
