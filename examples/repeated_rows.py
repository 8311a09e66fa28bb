"""An algorithm from outside the package: a row that is broadcast needs multiplying only once."""

import numpy as np

import tilewright as tw
from tilewright.blas import Algorithm, plan, register_algorithm

COPIED_BYTES_PER_CYCLE = 4


class RepeatedRows(Algorithm):
    name = "repeated"

    def applies(self, a, b):
        return a.strides[0] == 0

    def cycles(self, a, b):
        return plan(a[:1], b).cycles + len(a) * b[0].nbytes / COPIED_BYTES_PER_CYCLE

    def multiply(self, a, b, out):
        out[1:] = tw.gemm(a[:1], b, out[:1])


if __name__ == "__main__":
    register_algorithm(RepeatedRows())
    b = np.random.default_rng(0).standard_normal((2000, 2000), np.float32)
    a = np.broadcast_to(b[0], b.shape)
    print("largest difference from NumPy:", abs(tw.matmul(a, b) - b[0] @ b).max())
