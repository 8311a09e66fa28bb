"""How slow work reports on itself."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the units done so far, and the units in all."""


def silent(stage: str, done: int, total: int) -> None:
    """Report nothing."""
