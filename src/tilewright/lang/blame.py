"""Puts the user's own file, line and column at the head of an error in a traced function."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

_NOT_THEIRS = str(Path(__file__).parents[1]), str(Path(np.__file__).parent)


def theirs(frames: Iterable[Any]) -> list[Any]:
    return [frame for frame in frames if not frame.filename.startswith(_NOT_THEIRS)]


def blame(error: Exception) -> None:
    import traceback  # late: it would add 5 ms to every start

    frames = traceback.extract_tb(error.__traceback__)
    if (own := theirs(frames)) and len(error.args) == 1 and not hasattr(error, "is_blamed"):
        frame = own[-1]
        error.args = (f"{frame.filename}:{frame.lineno}:{(frame.colno or 0) + 1}: {error}",)
        error.is_blamed = True  # type: ignore[attr-defined]
