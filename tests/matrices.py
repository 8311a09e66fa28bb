"""Operands in every arrangement, and the error that a product of them may have."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
ARRANGEMENTS = ("rows", "columns", "sliced", "padded", "reversed", "broadcast", "unaligned")
arrangements = st.sampled_from(ARRANGEMENTS)
sizes = st.one_of(st.integers(0, 9), st.integers(1, 70), st.integers(60, 300))
depths = st.one_of(sizes, st.integers(500, 2200))


def values(shape, dtype, seed=0):
    random, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return np.asarray(random.standard_normal(shape)).astype(dtype)


def arranged(array, how):
    """The same values in other memory, except that "broadcast" repeats the first row."""
    if not array.ndim or how == "rows":
        return array.copy()
    if how == "columns":
        return array.copy(order="F") if array.ndim < 3 else array.mT.copy().mT
    if how == "broadcast":
        return np.broadcast_to(array[:1], array.shape)
    if how == "reversed":
        return np.flip(np.flip(array).copy())
    if how == "unaligned":
        view = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)
    else:
        step = 2 if how == "sliced" else 1
        whole = np.full([size * step + 3 for size in array.shape], 77, array.dtype)
        view = whole[tuple(slice(1, 1 + size * step, step) for size in array.shape)]
    view[...] = array
    return view


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_product(actual, a, b, addend=0.0, factor=1.0):
    """Within what rounding the sums, and then the result, can do."""
    a, b = wide(a), wide(b)
    expected = factor * (a @ b) + wide(addend)
    assert np.shape(actual) == expected.shape
    if actual.dtype.kind == "i":
        np.testing.assert_array_equal(actual, expected)
        return
    result = ml_dtypes.finfo(actual.dtype)
    summing = min(float(result.eps), np.finfo(np.float32).eps)
    magnitude = abs(factor) * (abs(a) @ abs(b)) + abs(wide(addend))
    bound = (np.sqrt(a.shape[-1]) + 2) * summing * magnitude
    bound += float(result.eps) / 2 * abs(expected) + float(result.smallest_subnormal)
    error = abs(wide(actual) - expected)
    assert (error <= bound).all(), f"{np.max(error / bound):.1f} times the bound"
