"""What a number format provides, and what it may ask of a back end."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import numpy as np


class Vector(Protocol):
    """The part of a back end's vector type that decoders are written against."""

    def astype(self, dtype: str) -> Self: ...
    def view(self, dtype: str) -> Self: ...
    def __and__(self, other: int) -> Self: ...
    def __lshift__(self, other: int) -> Self: ...


Load = Callable[[str, int], Any]
"""`load(dtype, i)` reads the i-th vector of that type from one row of a panel."""


class Format:
    """How the values of a weight matrix are stored. By default, as plain numbers of one type."""

    spare_registers = 0  # that decoding needs beside its result

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def __repr__(self) -> str:
        return self.dtype

    def column_order(self, panel: int, lanes: int) -> np.ndarray:
        """Which column each slot in a row of a panel holds."""
        return np.arange(panel)

    def decode(self, load: Load, vector: int) -> Vector:
        """One float32 vector of neighbouring columns."""
        stored: Vector = load(self.dtype, vector)
        return stored.astype("float32")
