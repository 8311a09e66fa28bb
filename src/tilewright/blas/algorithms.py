"""Algorithms that build a product out of smaller ones, and compete with the kernels for it."""

from abc import ABC, abstractmethod
from typing import Any, cast

import numpy as np

from tilewright.backends.cpu.matmul.job import is_large
from tilewright.blas.options import NAMED_SETTINGS
from tilewright.errors import InputError


class Algorithm(ABC):
    """It is offered the large products of two plain matrices, both float32 or both float64."""

    name: str
    is_accurate = True  # if not, it is a candidate only under `algorithm="fast"`

    @abstractmethod
    def applies(self, a: np.ndarray, b: np.ndarray) -> bool:
        """Every large product asks this, so it should take no more than a microsecond."""

    @abstractmethod
    def cycles(self, a: np.ndarray, b: np.ndarray) -> float:
        """The expected cost, to compare with `plan(a, b).cycles`."""

    @abstractmethod
    def multiply(self, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        """Overwrite `out`, which overlaps neither operand. `gemm` always runs on the kernels."""

    def run(self, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        returned = cast(Any, self).multiply(a, b, out)
        if returned is not None and returned is not out:
            raise InputError(f"the algorithm {self.name!r} returned a result, but must fill `out`")


_TYPES = np.dtype("float32"), np.dtype("float64")
registered: dict[str, Algorithm] = {}


def register_algorithm(algorithm: Algorithm) -> None:
    """Add a candidate to every later `matmul`, in place of any of the same name."""
    if not (isinstance(algorithm, Algorithm) and hasattr(algorithm, "name")):
        raise InputError(f"register_algorithm takes an Algorithm with a name, not {algorithm!r}")
    if algorithm.name in ("fast", *NAMED_SETTINGS):
        raise InputError(f"the name {algorithm.name!r} is taken")
    registered[algorithm.name] = algorithm


def check_name(choice: object) -> None:
    names = ("fast", *NAMED_SETTINGS, *registered)
    if choice is not None and choice not in names:
        choices = ", ".join(map(repr, names))
        raise InputError(f"algorithm is {choice!r}, but must be None, {choices}")


def as_matrices(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b


def candidates(a: np.ndarray, b: np.ndarray, choice: str | None) -> list[Algorithm]:
    """For arrays of any shape. One that is asked for by name is offered small products too."""
    if a.dtype != b.dtype or a.dtype not in _TYPES:
        return []
    a, b = as_matrices(a, b)
    if not (a.ndim == b.ndim == 2 and a.size and b.size and a.shape[1] == len(b)):
        return []
    if choice in registered:
        allowed = [registered[choice]]
    elif choice in NAMED_SETTINGS or not is_large(len(a), b.shape[1], len(b)):
        allowed = []
    else:
        allowed = [each for each in registered.values() if each.is_accurate or choice == "fast"]
    return [each for each in allowed if each.applies(a, b)]
