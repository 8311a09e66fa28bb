"""An algorithm from outside the package: `a @ a.T` is symmetric, so half of it can be copied."""

import numpy as np

import tilewright as tw
from tilewright.blas import Algorithm, plan, register_algorithm

BAND = 256  # rows
COPY_CYCLES = 3  # for an element that is mirrored
CALL_CYCLES = 20_000  # of Python, for each band


class Gram(Algorithm):
    name = "gram"

    def cycles(self, a, b):
        if a.T.__array_interface__ != b.__array_interface__:
            return None
        bands = range(0, len(a), BAND)
        products = sum(plan(a[top : top + BAND], b[:, top:]).cycles for top in bands)
        return products + len(a) ** 2 / 2 * COPY_CYCLES + len(bands) * CALL_CYCLES

    def multiply(self, a, b, out):
        for top in range(0, len(a), BAND):
            band = slice(top, top + BAND)
            tw.gemm(a[band], b[:, top:], out[band, top:])
            out[band.stop :, band] = out[band, band.stop :].T


if __name__ == "__main__":
    register_algorithm(Gram())
    a = np.random.default_rng(0).standard_normal((2000, 2000), np.float32)
    print("largest difference from NumPy:", abs(tw.matmul(a, a.T) - a @ a.T).max())
