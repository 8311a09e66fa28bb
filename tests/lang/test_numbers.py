"""Types and values at the edges, against NumPy and PyTorch."""

import importlib

import numpy as np
import pytest
import torch
from support import normal

import tilewright as tw


def assert_as_numpy(function, *arrays, strict=True):
    found = tw.jit(lambda *tensors: function(tw, *tensors))(*arrays)
    with np.errstate(all="ignore"):
        for actual, expected in zip(found, function(np, *arrays), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=strict)


def test_any_byte_but_zero_is_true(backend):
    def uses(xp, a, b):
        moved = xp.concat([a.T[0], xp.where(a, b, a)[1]])
        numbers = xp.sum(a), xp.astype(a, "float32"), xp.sum(moved), xp.cumsum(b, 1), a * 3
        return *numbers, a & b, a ^ b, ~a, a == b, xp.any(a, 0), xp.max(b, 0), xp.argmax(b, 1)

    stored = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 128, 255]), (2, 5, 37))
    found = tw.jit(lambda *x: uses(tw, *x))(*stored.view(bool))
    for actual, expected in zip(found, uses(np, *(stored > 0)), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_integers_of_two_types_stay_exact(device):
    def uses(xp, wide, usual, narrow):
        joined = xp.concat([usual, wide]), xp.stack([usual, narrow]), xp.concat([usual, wide > 0])
        mixed = wide + narrow, xp.maximum(usual, narrow), xp.where(wide > 0, usual, narrow)
        return *joined, *mixed, xp.cumsum(usual), xp.repeat(wide, 2), xp.fmod(wide, usual - 7)

    wide, usual = np.int64([2**40 + 1, -(2**62) - 3, 5, -5]), np.int32([2**30 + 1] * 3 + [10])
    assert_as_numpy(uses, wide, usual, np.uint8([200, 0, 255, 1]))
    assert tw.jit(tw.sum)(np.full(100_001, 255, np.uint8)) == 25_500_255


def test_the_sign_of_fmod_is_the_dividends(device):
    a, b = np.meshgrid(*[np.int32([-(2**31), -7, -3, -1, 0, 1, 3, 7, 2**31 - 1])] * 2)
    assert_as_numpy(lambda xp, a, b: [xp.fmod(a, b)], a, b)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_integers_are_scattered_exactly(dtype, axis, device):
    table, places = np.full((3, 3), 2**24 + 1, dtype), np.array([2, 0, 2])
    expected, values = table.copy(), np.arange(9, dtype=dtype).reshape(3, 3) + 2**25
    np.add.at(expected, (slice(None),) * axis + (places,), values)
    actual = tw.jit(tw.scatter_add)(table, places, values, axis)
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_whole_powers_are_exact_where_float32_holds_them(device):
    power = tw.jit(tw.pow)
    for base, exponents in ((2, range(-126, 128)), (10, range(11)), (-3, range(16)), (0.5, [-99])):
        actual = power(np.float32([base]), np.int32(exponents))
        np.testing.assert_array_equal(actual, [float(base) ** each for each in exponents])
    x, p = np.meshgrid(np.geomspace(1e-3, 1e3, 301, dtype="f"), np.arange(-140, 140, dtype="f"))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(power(x, p), (x ** p.astype("d")).astype("f"), 2e-5, 2e-38)


def test_special_powers(device):
    special = np.float32([0, -0.0, 1, -1, 0.3, -0.3, 2, -2, 3, -3, np.inf, -np.inf, np.nan])
    x, p = np.meshgrid(special, special)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(tw.jit(tw.pow)(x, p), x**p, 1e-6)


def test_pythons_integers_and_lists_are_operands():
    def uses(xp, x):
        alone = x + xp.asarray(1), xp.add(2**24 + 1, 2), xp.stack([x[0], 3]), xp.sum([[1, 2]], 1)
        return *alone, xp.take(x, [1, 0]), xp.add(x, [3, 4]), xp.asarray([x[1], x[0]])

    assert_as_numpy(uses, np.int32([2**24 + 1, 5]))
    assert tw.reduce(3, lambda i: 2**24 + 1) == 3 * (2**24 + 1)
    assert tw.mean([1.0, 2.0]) == 1.5


def test_what_would_wrap_or_vanish_is_refused():
    with pytest.raises(tw.InputError, match="does not fit in int32"):
        tw.arange(0, 2**32, 2**30)
    with pytest.raises(tw.ShapeError, match="does not have one element"):
        tw.squeeze(np.zeros((0, 2), "f"), 1)


def test_an_error_outside_jit_starts_with_its_operation():
    with pytest.raises(tw.ShapeError, match=r"^add: shapes"):
        tw.add(normal(3), normal(2))


@pytest.mark.parametrize("shape", [(5, 4), (5, 1, 5), (1, 3, 5, 4)])
def test_rope_refuses_other_layouts(shape):
    with pytest.raises(tw.ShapeError, match="rope: x is"):
        tw.rope(normal(*shape), normal(5, 2), normal(5, 2))


def test_texts_may_start_at_running_sums():
    heads, attend = [normal(3, 1, 8)] * 3, tw.jit(tw.packed_attention)
    summed = tw.jit(lambda n, *x: tw.packed_attention(*x, tw.cumsum(n) - n))
    np.testing.assert_array_equal(
        summed(np.int32([1, 2]), *heads), attend(*heads, np.int32([0, 1]))
    )
    with pytest.raises(IndexError):
        attend(*heads, np.int64([0, 2**32 + 1]))


def test_numbers_where_a_tensor_is_usual_and_the_reverse():
    x = np.float32([1, 2, 3])
    assert not tw.grad(lambda x: 0)(x).any()
    assert tw.jit(lambda x, ddof: tw.var(x, ddof=ddof))(x, 1.0) == 1
    assert tw.sqrt(10**20) == 1e10


def test_bytes_make_zeros_and_triangles():
    x = np.full((2, 2), 200, np.uint8)
    assert_as_numpy(lambda xp, x: [xp.zeros_like(x), xp.ones_like(x)], x)
    np.testing.assert_array_equal(tw.tril(x), np.tril(x))


def test_the_gradient_of_a_maximum_finds_nan():
    assert tw.grad(tw.max)(np.float32([1, np.nan])).tolist() == [0, 1]


@pytest.mark.parametrize("axis", [None, (0, 2), 1])
@pytest.mark.parametrize("name", ["max", "min"])
def test_ties_share_a_gradient_equally(name, axis):
    x = torch.tensor(np.sign(normal(3, 4, 5)), requires_grad=True)
    getattr(torch, f"a{name}")(x, () if axis is None else axis).sum().backward()
    actual = tw.grad(lambda x: tw.sum(getattr(tw, name)(x, axis)))(x.detach().numpy())
    np.testing.assert_allclose(actual, x.grad, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:Degrees of freedom")
def test_nan_bounds_and_too_few_values():
    def uses(xp, x):
        return xp.clip(x, np.nan, 1), xp.clip(x[0], 0, x[1]), xp.var(x[0], ddof=3), +x[0] * len(x)

    assert_as_numpy(uses, np.float32([[-1, 3], [np.nan, 2]]))


def test_the_two_zeros_are_different_settings():
    x = np.ones(3, "f")
    assert [tw.divide(x, zero)[0] for zero in (0.0, -0.0, 0.0)] == [np.inf, -np.inf, np.inf]


def test_numpys_integers_count_and_name_axes():
    x, one = normal(2, 3), np.int64(1)
    np.testing.assert_array_equal(tw.repeat(x, one + 1, one), x.repeat(2, 1))
    np.testing.assert_array_equal(tw.reshape(x, (one, 6 * one)), x.reshape(1, 6))
    np.testing.assert_array_equal(tw.transpose(x, np.argsort([1, 0])), x.T)


def test_a_mask_is_not_dropped():
    masked = np.ma.array(np.float32([1, 1e9, 3]), mask=[0, 1, 0])
    tw.sum(masked.data)  # its shortcut must not take the masked one
    for call in lambda: tw.sum(masked), lambda: tw.jit(lambda x: x + masked)(masked.data):
        with pytest.raises(tw.InputError, match="masked array"):
            call()


@pytest.mark.parametrize("shapes", [{}, {"x": ["m"], "a": ["m", "n"]}])
def test_a_subscript_that_keeps_an_array_as_it_is(shapes):
    def loops(x, a):
        return (
            tw.parallel_for(x.shape, lambda i: x[i] * 2),
            tw.reduce(x.shape, lambda i: x[i] * x[i]),
            tw.parallel_for(a.shape, lambda i, j: a[i, j] + x[i]),
            tw.grad(lambda x: tw.reduce(x.shape, lambda i: x[i] * x[i]))(x),
        )

    x, a = normal(3), normal(3, 4)
    expected = 2 * x, x @ x, a + x[:, None], 2 * x
    for actual, wanted in zip(tw.jit(loops, shapes=shapes)(x, a), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6)
    with pytest.raises(tw.ShapeError, match="single elements"):
        tw.jit(lambda x: tw.parallel_for(3, lambda i: x[i] + x))(x)


def test_lists_as_operands_beside_arrays_as_options():
    assert tw.asarray([np.ones(2), np.zeros(2)]).dtype == np.float64
    for shape in ([2, 3], [3, 2]):
        values = list(range(6))
        np.testing.assert_array_equal(
            tw.reshape(values, np.array(shape)), np.reshape(values, shape)
        )
    assert tw.take(normal(3, 2), []).shape == (0, 2)


def test_numpys_scalars_are_options():
    heads, starts = normal(5, 2, 8), np.int32([0, 3])
    found, expected = (
        tw.packed_attention(heads, heads, heads, starts, scale=scale, causal=causal)
        for scale, causal in ((np.float32(0.5), np.True_), (0.5, True))
    )
    np.testing.assert_array_equal(found, expected)
    for seed in (-1, 2**31 + 5):
        np.testing.assert_array_equal(*(tw.dropout(heads, 0.5, s) for s in (seed, np.int64(seed))))


def test_narrow_integers_are_indices():
    x, labels = normal(4, 200), np.uint8([199, 0, 156, 3])  # 156 is -100 in a byte
    np.testing.assert_array_equal(tw.take(x, labels, 1), x[:, labels])
    assert tw.cross_entropy(x, labels) == tw.cross_entropy(x, labels.astype(int))


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 8), (2, 7, 8), (2, 7, 4)],
        [(1, 8), (7, 8), (7, 11)],
        [(3, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)],
        [(1, 5, 8), (3, 7, 8), (3, 7, 9)],
    ],
)
def test_attention_takes_the_shapes_that_pytorchs_does(shapes):
    heads = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    tensors = [torch.tensor(x, requires_grad=True) for x in heads]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors)
    np.testing.assert_allclose(tw.attention(*heads), expected.detach(), atol=1e-5, strict=True)
    gradients = tw.grad(lambda heads: tw.sum(tw.attention(*heads) ** 2))(heads)
    for pair in zip(gradients, torch.autograd.grad((expected**2).sum(), tensors), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4)
    with pytest.raises(tw.ShapeError, match=r"as wide as queries.*\(3, 8\), \(7, 4\), \(7, 4\)"):
        tw.attention(normal(3, 8), normal(7, 4), normal(7, 4))


def test_tensors_have_numpys_methods():
    def uses(_, x):
        shaped = x.reshape(-1, 4), x.reshape((4, 6)), x.transpose(1, 0, 2), x.transpose(), x.ravel()
        reduced = x.sum(), x.mean(axis=1, keepdims=True), x.max(0), x.argmin(-1), (x > 3).any(1)
        return *shaped, *reduced, x.astype("int32"), x.clip(2, 5) * x.size, x.swapaxes(0, 2)

    assert_as_numpy(uses, np.arange(24, dtype="f").reshape(2, 3, 4), strict=False)
    with pytest.raises(AttributeError, match=r"use tw\.exp"):
        tw.jit(lambda x: x.exp())(normal(2))


def test_a_python_integer_has_a_gradient_of_zero():
    assert tw.grad(lambda a, b: a * b["n"], argnums=(0, 1))(2.0, {"n": 7}) == (7, {"n": 0})


def test_an_argument_in_float64_is_named():
    with pytest.raises(tw.InputError, match=r"not float64.*\(x came as float64\)$"):
        tw.jit(lambda w, x: x @ w, shapes={"x": ["m", 3]})(normal(3, 1), np.ones((4, 3)))


def test_a_module_outside_jit_gets_arrays():
    layer, x = tw.nn.Linear(2, 3), normal(4, 2)
    np.testing.assert_allclose(layer(x), x @ layer.weight + layer.bias, atol=1e-6, strict=True)
    assert importlib.import_module("tilewright.nn") is tw.nn
    assert importlib.import_module("tilewright.optim") is tw.optim


def test_nested_lists_may_hold_tensors():
    assert tw.jit(lambda rows: tw.sum(rows, 0) @ [1, 10])([[1.0, 2.0], [3.0, 4.0]]) == 64
