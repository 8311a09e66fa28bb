"""Strassen's algorithm in Winograd's form: seven half-sized products in place of eight.

Its error is small beside the largest elements of the operands, not beside each element's own terms.
"""

from functools import lru_cache

import numpy as np

from tilewright.backends.cpu.isa import choose_isa
from tilewright.backends.cpu.sums import SignedSums, Signs
from tilewright.blas.algorithms import Algorithm
from tilewright.blas.planning import plan
from tilewright.blas.products import gemm

SMALLEST_HALF = 768  # below this the kernels lose more than a level gains
SUM_BYTES_PER_CYCLE = 12  # of all threads together: sums are bound by memory

PLUS, MINUS = ((1, 1),), ((1, -1),)
# Four products are made in the result's own quadrants, and then spread over the last three.
SPREAD = (1, 1, 0, 1), (1, 1, 1, 0), (1, 1, 1, 1)
UNSPREAD = (-1, 1, 1, -1), (0, -1, 0, 1), (0, 0, -1, 1)

_compiled = lru_cache(None)(SignedSums)


class Strassen(Algorithm):
    name, is_accurate = "strassen", False

    def applies(self, a: np.ndarray, b: np.ndarray) -> bool:
        return _can_halve(a, b)

    def cycles(self, a: np.ndarray, b: np.ndarray) -> float:
        return _cost(a, b)

    def multiply(self, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        result = out if _is_dense(out) else np.empty(out.shape, out.dtype)
        a, b = (x if _is_dense(x) else np.ascontiguousarray(x) for x in (a, b))
        _halve(a, b, result, beta=0)
        if result is not out:
            out[...] = result


def _is_dense(matrix: np.ndarray) -> bool:
    return matrix.itemsize in matrix.strides


def _can_halve(a: np.ndarray, b: np.ndarray) -> bool:
    return all(size >= 2 * SMALLEST_HALF for size in a.shape + b.shape)


def _quadrants(matrix: np.ndarray) -> list[np.ndarray]:
    """Row by row. An odd last row or column is in none of them."""
    rows, columns = (size // 2 for size in matrix.shape)
    return [matrix[i : i + rows, j : j + columns] for i in (0, rows) for j in (0, columns)]


def _cost(a: np.ndarray, b: np.ndarray) -> float:
    """Of one level here, and the best choice below."""
    x, y = _quadrants(a)[0], _quadrants(b)[0]
    each = min(plan(x, y).cycles, _cost(x, y) if _can_halve(x, y) else np.inf)
    moved = 12 * (x.nbytes + y.nbytes) + 10 * len(x) * y[0].nbytes
    return float(7 * each + moved / SUM_BYTES_PER_CYCLE)


def _multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray, beta: int) -> None:
    if _can_halve(a, b) and _cost(a, b) < plan(a, b).cycles:
        _halve(a, b, c, beta)
    else:
        gemm(a, b, c, beta=beta)


def _halve(a: np.ndarray, b: np.ndarray, c: np.ndarray, beta: int) -> None:
    """c = a @ b + beta * c, for a beta of 0 or 1, with one temporary quadrant for each operand."""
    isa = choose_isa()

    def add(signs: Signs, terms: list[np.ndarray], *results: np.ndarray) -> None:
        _compiled(isa, c.dtype.name, signs)(terms, results)

    (a11, a12, a21, a22), (b11, b12, b21, b22) = _quadrants(a), _quadrants(b)
    c11, c12, c21, c22 = quadrants = _quadrants(c)
    s, t = (np.empty(x.shape, x.dtype, "C" if x[0].flags.contiguous else "F") for x in (a11, b11))
    if beta:  # so that spreading restores what was there
        add(UNSPREAD, quadrants, c12, c21, c22)
    _multiply(a11, b11, c11, beta)
    add(MINUS, [a11, a21], s)
    add(MINUS, [b22, b12], t)
    _multiply(s, t, c21, beta)
    add(PLUS, [a21, a22], s)
    add(MINUS, [b12, b11], t)
    _multiply(s, t, c22, beta)
    add(MINUS, [s, a11], s)
    add(MINUS, [b22, t], t)
    _multiply(s, t, c12, beta)
    add(SPREAD, quadrants, c12, c21, c22)
    add(MINUS, [a12, s], s)
    _multiply(s, b22, c12, 1)
    add(MINUS, [b21, t], t)
    _multiply(a22, t, c21, 1)
    _multiply(a12, b21, c11, 1)

    m, k, n = (size - size % 2 for size in (*a.shape, b.shape[1]))
    if k < len(b):
        gemm(a[:m, k:], b[k:, :n], c[:m, :n], beta=1)
    gemm(a[m:], b, c[m:], beta=beta)
    gemm(a[:m], b[:, n:], c[:m, n:], beta=beta)
