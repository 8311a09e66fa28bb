"""Products at a lower precision, and what packing promises."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import BFLOAT16, arranged, arrangements, assert_product, depths, sizes, values, wide
from support import relative_error

import tilewright as tw

# Relative to the product of a row's and a column's norm, over the root of K: a typical result.
TYPICAL_ERRORS = {"int16": 2.9e-4, "int8": 1.6e-2}
packings = pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])


def product(a, b, precision, is_packed):
    return (
        tw.matmul(a, tw.pack(b, precision)) if is_packed else tw.matmul(a, b, precision=precision)
    )


@packings
@pytest.mark.parametrize("precision", ["bfloat16", "int16", "int8"])
def test_any_shape_and_strides(library_isa, precision, is_packed):
    @settings(max_examples=30)
    @given(sizes, sizes, depths, st.tuples(arrangements, arrangements))
    def check(m, n, k, how):
        a, b = arranged(values((m, k), "f"), how[0]), arranged(values((k, n), "f", 1), how[1])
        result = product(a, b, precision, is_packed)
        assert result.dtype == np.float32
        if precision == "bfloat16":
            assert_product(result, a.astype(BFLOAT16), b.astype(BFLOAT16))
            return
        norms = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
        # Errors add up at random, unless all of a column's values are the same.
        spread = 1 if how[1] == "broadcast" else np.sqrt(max(k, 1))
        assert (
            abs(result - wide(a) @ wide(b)) <= 6 * TYPICAL_ERRORS[precision] * norms / spread
        ).all()

    check()


@packings
@pytest.mark.parametrize("depth", [256, 768, 769, 4096])
def test_int16_is_as_accurate_as_float16_inputs(depth, is_packed):
    a, b = values((64, depth), "f"), values((depth, 64), "f")
    expected = wide(a) @ wide(b)
    halves = relative_error(wide(a.astype("e")) @ wide(b.astype("e")), expected)
    assert relative_error(product(a, b, "int16", is_packed), expected) <= halves


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_no_input_overflows_the_integer_sums(library_isa, precision):
    """Each row meets itself, which is the largest sum that its norm allows."""
    hadamard = np.eye(12)
    for _ in range(6):
        hadamard = np.kron(hadamard, [[1, 1], [1, -1]])
    strided = (np.arange(768) % 48 < 2) @ hadamard
    rows = [
        np.ones(768),
        np.eye(768)[5],
        hadamard[1],
        hadamard.sum(0),
        strided,
        np.sign(values((768,), "f")),
    ]
    a = np.array([*rows, *np.negative(rows)], "f")
    norms = np.linalg.norm(a, axis=1)
    error = abs(product(a, a.T, precision, True) - wide(a) @ a.T) / np.outer(norms, norms)
    # A flat row's values all round the same way, by up to half a step on either side.
    flat_value = {"int16": 46000 / np.sqrt(768), "int8": 155 / np.sqrt(16)}[precision]
    assert error.max() < 1 / flat_value


@packings
@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_rows_and_columns_of_any_magnitude(precision, is_packed):
    a, b = values((5, 200), "f"), values((200, 5), "f")
    scales = np.array([1e-30, 1e-17, 1, 1e17, 1e30], "f")
    extremes = (1e-19, np.float32(1e-19)), (5e36, np.float32(1e-30))
    for left, right in ((scales, 1), (1, scales), (1e-30, np.float32(1e30)), *extremes):
        scaled = a * np.reshape(left, (-1, 1)).astype("f"), b * right
        result = wide(product(*scaled, precision, is_packed)) / np.reshape(left, (-1, 1)) / right
        assert abs(result - a @ b).max() < 4 * TYPICAL_ERRORS[precision] * np.sqrt(200)


@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_is_not_finite_is_not_hidden(precision, poison):
    a, b = values((6, 100), "f"), values((100, 40), "f")
    a[2, 99], b[0, 7], a[4] = poison, poison, 0
    result = product(a, b, precision, False)
    assert (~np.isfinite(result) == (np.arange(6)[:, None] == 2) | (np.arange(40) == 7)).all()
    assert not np.delete(result[4], 7).any()


def test_outliers_do_not_drown_the_small_channels_in_int8():
    a, b = values((32, 768), "f"), values((768, 64), "f")
    a[:, [5, 400]] *= 100
    b[[5, 400]] = 0  # so that the result is all the small channels' work
    step = abs(a).max(axis=1, keepdims=True) / 127
    unrotated = relative_error(np.round(a / step) * step @ b, a @ b)
    assert relative_error(product(a, b, "int8", True), a @ b) < min(0.08, unrotated / 2)


@pytest.mark.parametrize("precision", [None, "int16", "int8"])
def test_a_rows_bits_do_not_depend_on_its_company(precision):
    a, w = values((150, 1300), "f"), tw.pack(values((1300, 333), "f"), precision)
    together = a @ w
    for rows in (slice(0, 1), slice(7, 9), slice(100, 111)):
        np.testing.assert_array_equal(a[rows] @ w, together[rows])
    np.testing.assert_array_equal(tw.matmul(a, w, np.empty((150, 333), "f", "F")), together)


def test_packing_takes_a_snapshot_in_the_matrixs_own_type(device):
    a, b = values((3, 512), "f"), values((512, 256), BFLOAT16)
    w, before = tw.pack(b), b.copy()
    b[...] = 0
    assert (w.shape, w.dtype) == (b.shape, b.dtype)
    assert b.nbytes <= w.nbytes <= b.nbytes + 3 * 5184  # three gaps between streams
    assert_product(tw.matmul(a, w), a, before)
