"""A matrix times its own transpose, in half the work."""

import numpy as np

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
