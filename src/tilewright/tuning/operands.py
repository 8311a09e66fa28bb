"""The tuner's own matrices, and the check of a result against NumPy in float64."""

import math

import numpy as np

DISTINCT_ROWS, DISTINCT_COLUMNS = 16, 32
# What rounding to each type may do to an element, as a part of `Operands.typical`.
ROUNDING = {"float16": 8e-3, "bfloat16": 6e-2, "int16": 4e-3, "int8": 0.2}


def draw(a_type: str, b_type: str, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """A few rows of a and columns of b. Uniform values have no outliers to loosen the check."""
    rng = np.random.default_rng(0)

    def lines(dtype: str, count: int) -> np.ndarray:
        if np.dtype(dtype).kind in "iu":
            limits = np.iinfo(dtype)
            return rng.integers(limits.min, limits.max + 1, (count, depth)).astype(dtype)
        return rng.uniform(-1, 1, (count, depth)).astype(dtype)

    return lines(a_type, DISTINCT_ROWS), lines(b_type, DISTINCT_COLUMNS)


class Operands:
    """Random picks among a few rows and columns, so that every element has a cheap reference."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, m: int, n: int) -> None:
        rng = np.random.default_rng(0)
        self._rows, self._row_picks = rows, rng.integers(len(rows), size=m)
        self._columns, self._column_picks = columns, rng.integers(len(columns), size=n)
        left, right = rows.astype(np.float64), columns.astype(np.float64)
        # Not through BLAS, whose threads would go on spinning while ours are timed.
        self._products = np.einsum("mk,nk->mn", left, right)[:, self._column_picks]
        self._depth = rows.shape[1]
        self.typical = math.sqrt(np.mean(left**2) * np.mean(right**2) * self._depth)

    def a(self) -> np.ndarray:
        """[M, K]"""
        return np.take(self._rows, self._row_picks, axis=0)

    def columns(self) -> np.ndarray:
        """[N, K]"""
        return np.take(self._columns, self._column_picks, axis=0)

    def matches(self, result: np.ndarray, *roundings: str | None) -> bool:
        """Whether these are the product's first rows, allowing for rounding to the named types."""
        bound = 0.0
        if result.dtype.kind != "i":
            epsilon = np.finfo(np.float64 if result.dtype == np.float64 else np.float32).eps
            bound = 8 * float(epsilon) * (4 + math.sqrt(self._depth))
            bound += sum(ROUNDING.get(name or "", 0) for name in (*roundings, result.dtype.name))
        errors = result.astype(np.float64) - self._products[self._row_picks[: len(result)]]
        return bool(np.abs(errors).max() <= bound * self.typical)
