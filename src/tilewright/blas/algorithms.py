"""Algorithms that build a product out of smaller ones, and compete with the kernels for it."""

from abc import ABC, abstractmethod

import numpy as np

from tilewright.backends.cpu.matmul.job import ALGORITHMS
from tilewright.blas import kernels
from tilewright.errors import InputError


class Algorithm(ABC):
    """It is offered products of two plain matrices, both float32 or both float64."""

    name: str
    is_accurate = True  # if not, it is a candidate only under `algorithm="fast"`

    @abstractmethod
    def cycles(self, a: np.ndarray, b: np.ndarray) -> float | None:
        """The expected cost, to compare with `plan(a, b).cycles`. None if it does not apply."""

    @abstractmethod
    def multiply(self, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        """Overwrite `out`, which overlaps neither operand. `gemm` always runs on the kernels."""


registered: dict[str, Algorithm] = {}


def register_algorithm(algorithm: Algorithm) -> None:
    """Add a candidate to every later `matmul`, in place of any of the same name."""
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"register_algorithm takes an instance of Algorithm, not {algorithm!r}")
    if algorithm.name in ("fast", *ALGORITHMS):
        raise InputError(f"the name {algorithm.name!r} is taken")
    registered[algorithm.name] = algorithm
    kernels.forget_shortcuts()


def candidates(choice: str | None) -> list[Algorithm]:
    names = ("fast", *ALGORITHMS, *registered)
    if choice is not None and choice not in names:
        raise InputError(
            f"algorithm is {choice!r}, but must be None, {', '.join(map(repr, names))}"
        )
    return [
        algorithm
        for name, algorithm in registered.items()
        if choice in ("fast", name) or (choice is None and algorithm.is_accurate)
    ]
