"""The matrices that every contender is given, and the error of its answer."""

import math
from functools import cached_property
from typing import Any, Literal

import numpy as np

from .shapes import Shape

# Dense floats; uint8 times int8; or float32 with zeros in a ("csr", "bsr") or in b ("pruned").
Kind = Literal["float32", "float64", "integers", "csr", "bsr", "pruned"]

DENSITY = 0.1
BLOCK = 16
CHECKED_ROWS = 16


class Operands:
    """Dense arrays that depend only on the arguments, so every process makes the same ones."""

    def __init__(self, shape: Shape, kind: Kind, seed: int) -> None:
        self.shape, self.kind = shape, kind
        m, n, k = shape.sizes
        self.block = math.gcd(m, k, BLOCK) if kind == "bsr" else 1
        rng = np.random.default_rng(seed)
        a: np.ndarray
        b: np.ndarray
        if kind == "integers":  # 7 bits in a: without VNNI, the peers saturate on 8
            a, b = rng.integers(0, 128, (m, k), np.uint8), rng.integers(-128, 128, (k, n), np.int8)
        else:
            dtype = np.float64 if kind == "float64" else np.float32
            a, b = rng.standard_normal((m, k), dtype), rng.standard_normal((k, n), dtype)
        if kind in ("csr", "bsr", "pruned"):
            prune(b if kind == "pruned" else a, self.block, rng)
        self.a = np.asfortranarray(a) if shape.layout[0] == "T" else a
        self.b = np.asfortranarray(b) if shape.layout[1] == "T" else b
        self._rows = np.linspace(0, m - 1, min(m, CHECKED_ROWS)).round().astype(int)

    def out(self) -> np.ndarray:
        dtype = np.int32 if self.kind == "integers" else self.a.dtype
        return np.zeros((self.shape.m, self.shape.n), dtype)

    def sparse(self) -> Any:
        """The operand with the zeros, for SciPy. Pruned weights have a row for each output."""
        from scipy import sparse

        if self.kind == "bsr":
            return sparse.bsr_array(self.a, blocksize=(self.block, self.block)).sorted_indices()
        return sparse.csr_array(self.b.T if self.kind == "pruned" else self.a)

    def error(self, result: np.ndarray) -> float:
        """Against float64, in relative norm, over evenly spread rows."""
        if result.shape != (self.shape.m, self.shape.n):
            raise ValueError(f"the result's shape is {result.shape}")
        return self._distance(result[self._rows])

    def float16_error(self) -> float:
        """What rounding the inputs to float16 costs, with exact arithmetic after that."""
        a, b = self.a[self._rows].astype(np.float16), self.b.astype(np.float16)
        return self._distance(product(a, b))

    def _distance(self, rows: np.ndarray) -> float:
        return norm(rows - self._reference) / self._scale

    @cached_property
    def _reference(self) -> np.ndarray:
        return product(self.a[self._rows], self.b)

    @cached_property
    def _scale(self) -> float:
        """A result of a few values can be small by chance, so its expected norm is the floor."""
        expected = norm(self.a[self._rows]) * norm(self.b) / math.sqrt(self.shape.k)
        return max(norm(self._reference), expected) or 1.0


def prune(matrix: np.ndarray, block: int, rng: np.random.Generator) -> None:
    dropped = rng.random([size // block for size in matrix.shape], np.float32) >= DENSITY
    matrix[dropped.repeat(block, 0).repeat(block, 1)] = 0


# These two avoid BLAS, whose threads would go on spinning beside those of the contender.
def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("mk,kn->mn", a.astype(np.float64), b.astype(np.float64)))


def norm(matrix: np.ndarray) -> float:
    return math.sqrt(np.square(matrix, dtype=np.float64).sum())
