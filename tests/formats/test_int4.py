"""The format, its rounding, and its kernels on every instruction set, against float64."""

import numpy as np
import pytest
from support import normal, relative_error

import tilewright as tw
from tilewright.api.rounding import factor, round_to_int4
from tilewright.formats import INT4, INT16, NATIVE_BFLOAT16
from tilewright.formats.int4 import GROUP, MAX_DEPTH, MAX_MULTIPLIER
from tilewright.formats.packed import Packed

ROWS = {"x": ["m", ...]}


def packed(isa, format, stored, depth):
    layout = isa.layout(format)
    data = np.zeros(layout.shape(depth, len(stored)), format.dtype)
    layout.arrange(stored, data)
    return Packed(layout, (depth, len(stored)), data)


def random_int4(isa, depth, count):
    rng = np.random.default_rng(0)
    codes = rng.integers(-8, 8, (count, depth))
    multipliers = rng.integers(-MAX_MULTIPLIER, MAX_MULTIPLIER + 1, (count, depth // GROUP))
    values = (codes * multipliers.repeat(GROUP, 1)).T
    return packed(isa, INT4, INT4.join(codes, multipliers), depth), values


@pytest.mark.parametrize("depth", [64, 576, 1024, 1088, 2560])
def test_packing_keeps_every_value(isa, depth):
    matrix, values = random_int4(isa, depth, 77)
    np.testing.assert_array_equal(matrix.unpack(), values)


@pytest.mark.parametrize("isa", ["portable", "avx2", "avxvnni", "avx512", "neon"], indirect=True)
def test_int4_products_of_whole_numbers_are_exact_in_any_company(isa):
    matrix, values = random_int4(isa, 1088, 77)
    x = np.random.default_rng(1).integers(-127, 128, (40, 1088)).astype("f")
    x[:, 0] = 127  # which makes each row's scale 1
    multiply = tw.jit(lambda x: x @ matrix, shapes=ROWS)
    for count in (1, 2, 3, 4, 5, 6, 7, 40):
        np.testing.assert_array_equal(multiply(x[:count]), (x[:count] @ values).astype("f"))
    x[2, 7] = np.nan
    assert np.isfinite(multiply(x[:4])).all(1).tolist() == [True, True, False, True]


def test_the_largest_int4_sums_do_not_wrap(isa):
    codes = np.repeat([[-8], [7], [-8]], MAX_DEPTH, 1)
    multipliers = np.repeat([[1], [1], [-1]], MAX_DEPTH // GROUP, 1) * MAX_MULTIPLIER
    matrix = packed(isa, INT4, INT4.join(codes, multipliers), MAX_DEPTH)
    x = np.repeat(np.float32([[127], [-127]]), MAX_DEPTH, 1)
    np.testing.assert_allclose(tw.jit(lambda x: x @ matrix)(x), x @ matrix.unpack().astype(float))


def test_int16_is_close_and_its_largest_sums_do_not_wrap(isa):
    columns = np.concat([normal(38, 1030), np.ones((1, 1030), "f"), np.eye(1, 1030, dtype="f")])
    values, scales = INT16.quantize(np, columns)
    matrix, x = packed(isa, INT16, values, 1030), columns[::-1].copy()
    actual = tw.jit(lambda x: x @ matrix * scales[:, 0])(x)
    norms = np.linalg.norm(columns, axis=1)
    assert (
        np.abs(actual - x.astype(float) @ columns.T) < 1e-3 * np.outer(norms[::-1], norms)
    ).all()


@pytest.mark.parametrize("isa", ["avx512bf16"], indirect=True)
def test_native_bfloat16_rounds_both_sides(isa):
    columns, x = normal(70, 134).astype("bfloat16"), normal(9, 134)
    matrix = packed(isa, NATIVE_BFLOAT16, columns, 134)
    expected = x.astype("bfloat16").astype(float) @ columns.T.astype(float)
    assert relative_error(tw.jit(lambda x: x @ matrix)(x), expected) < 1e-6


def correlated(count, depth):
    return normal(count, 40) @ normal(40, depth) + normal(count, depth, seed=1)


def test_the_factor_is_choleskys():
    x = correlated(500, 192)
    moments = x.T @ x
    expected = np.linalg.cholesky(moments.astype(float))
    np.testing.assert_allclose(factor(moments), expected.diagonal() ** 2, rtol=1e-3)
    lower = np.tril(expected / expected.diagonal(), -1)
    np.testing.assert_allclose(np.tril(moments, -1), lower, atol=1e-3)


def test_compensating_beats_nearest_rounding_on_inputs_that_it_has_not_seen(isa):
    x, columns = correlated(1500, 192), normal(50, 192)
    columns[3], columns[4, :64] = 0, 0

    def error(moments):
        factor(moments)
        stored, scales = round_to_int4(columns, moments)
        rounded = packed(isa, INT4, stored, 192).unpack() * scales
        return relative_error(x[1000:] @ rounded, x[1000:] @ columns.T)

    nearest = error(np.eye(192, dtype="f"))
    assert nearest < 0.105  # the best uniform grid of 16 leaves 0.107 of a Gaussian
    assert error(x[:1000].T @ x[:1000]) < 0.6 * nearest
