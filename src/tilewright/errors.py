"""The errors that Tilewright raises on purpose. Each message is one line that names the cause."""

from collections.abc import Sequence
from importlib.util import find_spec


class TilewrightError(Exception):
    """Base class: the command line prints these without a traceback."""


class ModelError(TilewrightError):
    """A checkpoint is missing, damaged, unsupported or too large."""


class DeviceError(TilewrightError):
    """A GPU, its memory or the packages that it needs are missing."""


class RankError(TilewrightError):
    """Another process of a parallel job has failed, or does not answer."""


class InputError(TilewrightError, ValueError):
    """An argument, a prompt or a setting is not valid."""


class TextError(InputError):
    """One of a call's texts is not valid. `index` is its place among them."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)  # pickling rebuilds an error from these
        self.index, self.problem = index, problem

    def __str__(self) -> str:
        return f"text {self.index}: {self.problem}"


class ShapeError(InputError):
    """The operands of a tensor operation do not fit together."""


class Float64Error(InputError):
    """An operation was given float64, which users seldom choose: it is NumPy's default."""


class OutOfRangeError(InputError, IndexError):
    """An index lies outside the array that it selects from."""


class TruncationWarning(UserWarning):
    """Texts were cut to fit the model. `indices` lists their places in the call's input."""

    def __init__(self, message: str, indices: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.indices = list(indices)


def require_extra(
    extra: str, subject: str, *modules: str, error: type[TilewrightError] = TilewrightError
) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        names = " and ".join(filter(None, (", ".join(missing[:-1]), missing[-1])))
        raise error(
            f"{subject} needs {names}: install the {extra} extra, "
            f'with pip install ".[{extra}]" in the checkout'
        )


def require_package(subject: str, name: str) -> None:
    """For one that no extra installs, because users bring their own release."""
    if not find_spec(name):
        raise TilewrightError(f"{subject} needs {name}: install it with pip install {name}")
