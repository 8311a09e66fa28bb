"""Algorithms for two shapes of product that tiles of the result serve badly."""

import numpy as np

from tilewright.backends.cpu.pool import shared_pool
from tilewright.blas.algorithms import Algorithm
from tilewright.blas.planning import plan
from tilewright.blas.products import gemm

CALL_CYCLES = 15_000  # that Python takes over a few slices and a product


class Symmetric(Algorithm):
    """`a @ a.T` is computed up to the diagonal, in bands of columns, and then mirrored."""

    name = "symmetric"
    BAND = 128
    MIRROR_CYCLES = 2  # for an element

    def applies(self, a: np.ndarray, b: np.ndarray) -> bool:
        is_mirrored = a.shape == b.shape[::-1] and a.strides == b.strides[::-1]
        return is_mirrored and len(a) >= 4 * self.BAND and a.ctypes.data == b.ctypes.data

    def cycles(self, a: np.ndarray, b: np.ndarray) -> float:
        bands, size = len(a) / self.BAND, len(a)
        products = (bands + 1) / 2 * plan(a, b[:, : self.BAND]).cycles
        return products + bands * CALL_CYCLES + size * size / 2 * self.MIRROR_CYCLES

    def multiply(self, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        for left in range(0, len(a), self.BAND):
            band = slice(left, left + self.BAND)
            gemm(a[left:], b[:, band], out[left:, band])
            out[band, band.stop :] = out[band.stop :, band].T


class SplitDepth(Algorithm):
    """A small result of a long sum has too few tiles for the threads, so they share K instead."""

    name = "split"
    SHORTEST, WIDEST = 1 << 18, 256

    def applies(self, a: np.ndarray, b: np.ndarray) -> bool:
        # Choosing takes a quarter of a millisecond. One thread reads a dot product's bytes fastest.
        is_large = (a.nbytes + b.nbytes) * min(len(a) * b.shape[1], 2) >= 16 << 20
        return len(b) >= self.SHORTEST and max(len(a), b.shape[1]) <= self.WIDEST and is_large

    def cycles(self, a: np.ndarray, b: np.ndarray) -> float:
        return plan(*self._parts(a, b)).cycles + 3 * CALL_CYCLES

    def multiply(self, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        lefts, rights = self._parts(a, b)
        parts, _, depth = lefts.shape
        np.sum(gemm(lefts, rights, np.empty((parts, *out.shape), out.dtype)), axis=0, out=out)
        gemm(a[:, parts * depth :], b[parts * depth :], out, beta=1)

    def _parts(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both operands as batches, which leave out less of K than there are parts."""
        parts = 4 * shared_pool().threads
        depth = len(b) // parts
        lefts = a[:, : parts * depth].reshape(len(a), parts, depth).transpose(1, 0, 2)
        return lefts, b[: parts * depth].reshape(parts, depth, b.shape[1])
