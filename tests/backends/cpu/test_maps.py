"""The shapes for which the map kernel has a way of its own, against NumPy."""

import tracemalloc

import numpy as np
import pytest
from support import normal, plan_of

import tilewright as tw


@pytest.mark.parametrize("shape", [(3001, 3), (9000, 1), (5, 7, 2), (1, 1), (0, 3)])
def test_short_lines_run_as_one(shape, isa):
    function = tw.jit(lambda x, y, s: (x * s + y, x < y), shapes=dict.fromkeys("xy", ("m", ...)))
    x, y = normal(*shape), normal(*shape, seed=1)
    scaled, less = function(x, y, np.float32(2))
    np.testing.assert_array_equal(scaled, x * 2 + y)
    np.testing.assert_array_equal(less, x < y)


@pytest.mark.parametrize("shape", [(1, 67, 301), (3, 600, 33), (2, 1, 40)])
def test_a_transposition_goes_by_blocks(shape, isa):
    x, y = normal(*shape), normal(*shape, seed=1).mT.copy()
    np.testing.assert_array_equal(tw.jit(lambda x, y: x.mT - y)(x, y), x.mT - y)

    copy = tw.jit(lambda x: x.mT, shapes={"x": ("b", "m", "n")})
    for each in x, y, x[:, :, :1].copy(), normal(2, 512, 9):
        np.testing.assert_array_equal(copy(each), each.mT)

    def mixed(x, integers):
        """One operand is staged, one is broadcast, and one has another type."""
        return x.mT + x[0].T, x.mT * 2 + integers.mT

    named, integers = dict.fromkeys(("x", "integers"), ("b", "m", "n")), (9 * x).astype("i")
    actual = tw.jit(mixed, shapes=named)(x, integers)
    np.testing.assert_array_equal(actual, mixed(x, integers.astype("f")))


def whole(*shape, seed=0):
    """Their sums are exact."""
    return np.rint(10 * normal(*shape, seed=seed))


@pytest.mark.parametrize("width", [3, 37, 2100])
def test_a_reduction_across_lines_misses_none(width, isa):
    function = tw.jit(lambda x: (tw.sum(x, 0), tw.max(x, 0)), shapes={"x": ["m", width]})
    for rows in 1, 3, 4, 1031, 70_001 // width:
        x = whole(rows, width)
        np.testing.assert_array_equal(function(x), [x.sum(0), x.max(0)])


@pytest.mark.parametrize("width", [3, 37])
def test_lines_that_are_reduced_side_by_side_miss_none(width, isa):
    function = tw.jit(lambda x: (tw.sum(x * x, 1), tw.max(x, 1)), shapes={"x": ["m", width]})
    for rows in 0, 1, 2, 3, 2003:
        x = whole(rows, width)
        np.testing.assert_array_equal(function(x), [(x * x).sum(1), x.max(1)])


@pytest.mark.parametrize("shape", [(7, 37), (2, 40_003)])
def test_a_matrix_times_a_vector_misses_no_element(shape, isa):
    x, y = whole(*shape), whole(shape[1])
    np.testing.assert_array_equal(tw.jit(lambda x, y: x @ y)(x, y), x @ y.astype(float))


def test_a_long_line_is_reduced_in_parts(isa):
    function = tw.jit(lambda x, y: (tw.sum(x * y) / 2, tw.max(x)), shapes={"x": ["n"], "y": ["n"]})
    for length in 1, 70, 32_769, 100_003:
        x, y = whole(length), whole(length, seed=1)
        np.testing.assert_array_equal(function(x, y), [x @ y.astype(float) / 2, x.max()])
    x[-1] = np.nan
    assert np.isnan(function(x, y)).all()
    assert function(x[:0], y[:0]) == (0, -np.inf)


@pytest.mark.parametrize("shape, axis", [((70_000,), 0), ((70_000, 2), 0), ((3, 2), 0)])
def test_sums_are_in_float64_throughout(shape, axis, isa):
    x = np.ones(shape, "f")
    x[0], x[-1] = 2.0**40, -(2.0**40)
    np.testing.assert_array_equal(tw.jit(lambda x: tw.sum(x, axis))(x), len(x) - 2)


@pytest.mark.parametrize(
    "function, reduced",
    [
        (lambda xp, x, w: xp.sum(xp.maximum(x.T * w, 0), -1), [((5, 42), 0)]),
        (lambda xp, x, w: xp.sum(x * x + 1), [((210,), 0)]),
        (lambda xp, x, w: xp.max(x.T, 0), [((30, 7), 1)]),
        (lambda xp, x, w: xp.sum(x * x[0, 0], (0, 1)), [((30, 7), 0)]),
        (lambda xp, x, w: xp.sum(x.T[::-2], (0, 2)), [((5, 6, 4), 2), ((5, 6, 1), 0)]),
        (lambda xp, x, w: xp.sum(x[:, 1:], (1, 2)), [((5, 5, 7), 2), ((5, 5, 1), 1)]),
    ],
)
def test_reductions_follow_the_order_of_memory(function, reduced, backend):
    x, w = whole(5, 6, 7), whole(5)
    compiled = tw.jit(lambda x, w: function(tw, x, w))
    roots = [kernel.root for kernel in compiled.executable(x, w).plan.kernels]
    assert reduced == [
        (root.operands[0].type.shape, root.attributes["axis"])
        for root in roots
        if root.op in ("sum", "max")
    ]
    np.testing.assert_array_equal(compiled(x, w), function(np, x, w))


@pytest.mark.parametrize("dtype", ["float32", "int8", "float64"])
def test_large_arguments_and_constants_may_lie_in_any_order(dtype):
    x = (9 * normal(41, 1, 50, 37)).astype(dtype).transpose(2, 1, 3, 0)
    named = {"y": ("a", 1, "b", "c")}
    both = tw.jit(lambda y: (tw.astype(y, "float32"), tw.astype(x, "float32")), shapes=named)
    for y in (x, x.copy(), x, np.asfortranarray(x)):
        for result in both(y):
            np.testing.assert_array_equal(result, x.astype("f"))


def test_a_transposed_array_is_not_copied():
    x, w = whole(700, 300).T, whole(400, 700).T
    function = tw.jit(lambda x: (tw.sum(x, 0), x[:2] @ w))
    function(x)
    w[5] = 1
    tracemalloc.start()
    sums, product = function(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(sums, x.sum(0))
    np.testing.assert_array_equal(product, x[:2] @ w)
    assert peak < x.nbytes / 10
    with pytest.raises(tw.InputError, match="must be contiguous"):
        tw.jit(lambda x: tw.reuse_tensor(x, x + 1), donate="x")(x)


def test_short_strides_and_padding(isa):
    def views(xp, x):
        strided = [x[:, ::step] for step in (-1, 2, 3, -4)]
        return *strided, xp.pad(x, ((1, 2), (19, 37)), constant_values=3)

    x = whole(3, 301)
    for actual, expected in zip(tw.jit(lambda x: views(tw, x))(x), views(np, x), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_elements_of_lines_are_taken_and_added_to(backend):
    def moved(x, own, shared):
        taken = tw.take_along_axis(x, own, 1), tw.take_along_axis(x, own[:, :1], 1), x[:, shared]
        return *taken, tw.scatter_add(x, shared, taken[-1], 1)

    function = tw.jit(moved, shapes={"x": ["m", "w"], "own": ["m", 19], "shared": ["n"]})
    rng = np.random.default_rng(0)
    for rows, width, count in (1, 1, 1), (300, 5, 37), (3, 70, 0), (2, 9, 3):
        x, own = whole(rows, width), rng.integers(0, width, (rows, 19))
        shared, added = rng.integers(0, width, count, np.int32), x.copy()
        np.add.at(added.T, shared, x.T[shared])
        taken = np.take_along_axis(x, own, 1)
        expected = taken, taken[:, :1], x[:, shared], added
        for actual, wanted in zip(function(x, own, shared), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)
    for bad in -1, width, 1 << 32:
        own[-1, -1] = bad
        with pytest.raises(IndexError):
            function(x, own, shared)
    with pytest.raises(IndexError):
        tw.jit(lambda x, at: tw.scatter_add(x, at, 1, 1))(x, np.array([0, width]))


def test_running_sums_are_exact(backend):
    def sums(xp, x):
        return xp.cumsum(x, 0), xp.cumsum(x, 1), xp.cumsum(x[:, ::-1, 1:], 2)

    function = tw.jit(lambda x: sums(tw, x), shapes={"x": ["m", 2, 22]})
    cases = [(function, whole(rows, 2, 22)) for rows in (0, 1, 300)]
    cases.append((tw.jit(lambda x: sums(tw, x)), whole(1, 3, 2100).astype("q") << 40))
    cases.append((tw.jit(lambda x: sums(tw, x)), whole(5, 2, 4)))
    for compiled, x in cases:
        for actual, expected in zip(compiled(x), sums(np, x), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("shape", [(20_000,), (9000, 2)])
def test_running_sums_are_in_float64_throughout(shape, device):
    x = np.ones(shape, "f")
    x[0], x[-2], x[-1] = 2.0**40, -(2.0**40), np.nan
    expected = x.cumsum(0, float).astype("f")
    np.testing.assert_array_equal(tw.jit(lambda x: tw.cumsum(x, 0))(x), expected)


@pytest.mark.parametrize(("count", "width"), [(1, 3), (3, 3), (1, 101), (3, 101), (650, 3001)])
def test_the_largest_come_first_and_nan_last(count, width, isa):
    x = np.random.default_rng(0).choice([np.nan, -np.inf, -1, 0, 2], (60, width)).astype("f")
    x[0], x[1, :-1], x[1, -1], x[2] = np.nan, np.nan, -np.inf, np.arange(width)
    values, indices = tw.jit(lambda x: tw.top_k(x, count))(x)
    np.testing.assert_array_equal(indices, np.argsort(-x, kind="stable")[:, :count])
    np.testing.assert_array_equal(values, np.take_along_axis(x, indices, 1))


@pytest.mark.parametrize("width", [3, 101])
def test_argmax_gives_the_first_nan_or_else_the_first_largest(width, backend):
    values, shares = [np.nan, np.inf, -np.inf, 2], np.array([1, 1, width, 1]) / (width + 3)
    x = np.random.default_rng(0).choice(values, (60, width), p=shares).astype("f")
    x[0], x[1] = np.nan, -np.inf
    np.testing.assert_array_equal(tw.jit(lambda x: tw.argmax(x, 1))(x), x.argmax(1))


@pytest.mark.parametrize("shape", [(0,), (3,), (40_003,), (5, 611), (611, 5)], ids=str)
def test_large_and_small_factors_cancel_as_in_a_loop(shape, device):
    axis = int(np.argmax(shape))
    x = np.resize(np.array([2.0**60, -(2.0**-60)], "f"), shape[axis])
    x = np.multiply.outer(x, np.ones(5, "f")) if len(shape) > 1 else x
    x = x.T.copy() if axis else x
    np.testing.assert_array_equal(tw.jit(lambda x: tw.prod(x, axis))(x), x.prod(axis))


def test_a_product_keeps_zeros_infinities_and_nan(device):
    x = np.ones((5, 50), "f")
    x[:, 7], x[3:, 41] = [0, -0.0, -np.inf, np.inf, np.nan], 0
    with np.errstate(invalid="ignore"):
        expected = x.prod(1)
    result = tw.jit(lambda x: tw.prod(x, 1), shapes={"x": ("m", "n")})(x)
    assert list(map(repr, result)) == list(map(repr, expected))


@pytest.mark.parametrize("shape", [(3_000_001,), (5, 100_003), (100_003, 5)])
def test_the_error_of_a_sum_of_computed_terms_does_not_grow(isa, shape):
    x, axis = 1 + normal(*shape) / 1000, int(np.argmax(shape))
    expected = (x * x).sum(axis, np.float64)
    np.testing.assert_allclose(tw.jit(lambda x: tw.sum(x * x, axis))(x), expected, rtol=2**-23)


@pytest.mark.parametrize("size", [1e-21, 1e21])
def test_pairs_of_computed_factors_may_leave_the_range(isa, size):
    x = np.ones((64, 64), "f")  # some row has its two first factors in one pair, at any width
    x[:, 0], x[np.arange(1, 33), np.arange(1, 33)], x[:, 41], x[:, 62] = (
        size,
        size,
        1 / size,
        1 / size,
    )
    expected = x[1:33].prod(1, np.float64)
    np.testing.assert_allclose(tw.jit(lambda x: tw.prod(abs(x), 1))(x[1:33]), expected, rtol=1e-6)


def test_parts_of_a_product_may_leave_the_range(device):
    rising, rows = np.arange(36_000, dtype="f"), np.repeat(np.float32([[0.5], [2]]), 200, 1)
    columns = tw.jit(lambda x: tw.prod(x, 0), shapes={"x": ("m", "n")})(rising.reshape(-1, 3)[::10])
    whole = tw.jit(lambda x: tw.prod(x), shapes={"x": ("m", ...)})
    assert columns.tolist() == [0, np.inf, np.inf]
    assert [whole(x) for x in (rising, rising.reshape(-1, 30), rows)] == [0, 0, 1]


def test_the_gradient_of_a_product_survives_zeros_and_wide_ranges():
    x = np.float32([[1e20, 1e20, 1e-20, 1e-20], [2, 0, 3, 4], [0, 0, 1, 2], [1e-30, 1e-30, 1, 1]])
    expected = [[np.delete(row, n).prod(dtype=float) for n in range(4)] for row in x]
    gradient = tw.grad(lambda x: tw.sum(tw.prod(x, 1)))(x)
    np.testing.assert_allclose(gradient, np.float32(expected), 1e-6)


@pytest.mark.parametrize("name", ["argmax", "cumsum", "expand_dims"])
def test_several_axes_are_refused_where_one_is_needed(name):
    with pytest.raises(tw.InputError, match=rf"{name}: takes one axis"):
        getattr(tw, name)(normal(2, 3), (0, 1))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("shape", [(5, 37), (2, 20_003)])
def test_integers_are_reduced_and_ranked_exactly(shape, dtype, backend):
    def results(xp, x):
        reduced = [f(x, axis) for f in (xp.sum, xp.max, xp.min) for axis in (0, 1, None)]
        return *reduced, x - xp.max(x, 1, keepdims=True), xp.floor(x), xp.sum(x > 0)

    # Each digit has few values, so that every one has ties to break.
    limits, digits = np.iinfo(dtype), np.random.default_rng(0).integers(-2, 2, (3, *shape))
    x = (digits[0] << limits.bits - 3 | (digits[1] & 3) << 23 | digits[2] & 3).astype(dtype)
    x[0, 1:3] = limits.min, limits.max
    *found, (values, places) = tw.jit(lambda x: (*results(tw, x), tw.top_k(x, 9)))(x)
    for actual, expected in zip(found, results(np, x), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(places, np.argsort(~x, kind="stable")[:, :9])
    np.testing.assert_array_equal(values, np.take_along_axis(x, places, 1), strict=True)


def test_a_long_product_does_not_drift():
    x = 1 + normal(900_000) / 4096
    np.testing.assert_allclose(tw.jit(lambda x: tw.prod(x))(x), x.prod(dtype=float), 1e-7)


def test_joining_along_an_outer_axis_transposes_nothing():
    x, y = normal(2, 3, 5, 4), normal(2, 7, 5, 4)
    assert len(plan_of(lambda x, y: tw.concat([x, y], 1), x, y).kernels) == 1
    np.testing.assert_array_equal(
        tw.jit(lambda x, y: tw.concat([x, y], 1))(x, y), np.concat([x, y], 1)
    )
    assert len(plan_of(lambda y: tw.roll(y, 2, 1), y).kernels) == 1
    np.testing.assert_array_equal(tw.jit(lambda y: tw.roll(y, 2, 1))(y), np.roll(y, 2, 1))


def test_joining_before_named_axes_is_one_copy_with_a_gradient(device):
    def joined(xp, x, y):
        return xp.concat([x, y[:, :0], y[:, ::-1] * 2, x[:, 1:]], 1), xp.stack([x, x + 1])

    shapes = {"x": ("b", 3, "n"), "y": ("b", 2, "n")}
    function = tw.jit(lambda x, y: joined(tw, x, y), shapes=shapes)
    gradient = tw.jit(tw.grad(lambda x, y: tw.sum(joined(tw, x, y)[0] ** 2)), shapes=shapes)
    for batch, width in (2, 1), (3, 1500), (0, 5), (2, 0):
        x, y = whole(batch, 3, width), whole(batch, 2, width)
        for actual, expected in zip(function(x, y), joined(np, x, y), strict=True):
            np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(gradient(x, y), x * np.float32([[2], [4], [4]]))
    rolled = tw.jit(lambda x: tw.roll(x, 1, 1), shapes={"x": shapes["x"]})
    assert [kernel.template for kernel in rolled.plan(whole(2, 3, 4)).kernels] == ["join"]


def test_a_long_chain_under_a_norm_is_computed_once():
    x, w, ones = normal(1, 6, 6, 40), normal(3, 3, 1, 40), np.ones(40, "f")
    function = tw.jit(lambda x: tw.layer_norm(tw.conv(x, w, groups=40), ones, ones))
    (kernel,) = function.plan(x).kernels
    assert len(kernel.reread) == 1
    apart = tw.layer_norm(tw.conv(x, w, groups=40), ones, ones)
    np.testing.assert_allclose(function(x), apart, atol=1e-6)


def test_a_joined_value_may_replace_its_own_part():
    def shifted(x, y):
        return tw.reuse_tensor(x, tw.concat([x[1:], y]))

    x, y = whole(4, 9000), whole(1, 9000) + 1
    expected = np.concat([x[1:], y])
    tw.jit(shifted, donate="x", shapes={"x": (4, "n"), "y": (1, "n")})(x, y)
    np.testing.assert_array_equal(x, expected)


def test_short_lines_outside_jit_leave_other_sizes_named():
    tw.fmod(normal(30_000, 3), normal(3))
    programs = [tw.fmod._compiled.executable(normal(7, n), normal(n)) for n in (5, 6)]
    assert programs[0] is programs[1]


def test_long_lines_are_joined_by_all_threads():
    x, y = normal(2, 40_001), normal(2, 30_000)
    assert plan_of(lambda x, y: tw.concat([x, y], 1), x, y).kernels[0].template == "join"
    np.testing.assert_array_equal(tw.concat([x, y[:, 1:]], 1), np.concat([x, y[:, 1:]], 1))


@pytest.mark.parametrize(("count", "width"), [(2, 7), (8, 301), (9, 301), (70, 901), (101, 101)])
def test_the_top_are_those_of_a_stable_sort(count, width, isa):
    few = [np.nan, np.inf, -np.inf, -0.0, *range(9)]
    x = np.random.default_rng(0).choice(few, (40, width)).astype("f")
    x[0], x[1], x[2], x[3, :-6] = np.arange(width), -np.arange(width), np.nan, np.nan
    x[4], x[5:9] = np.copysign(0, x[4]), normal(4, width)
    values, indices = tw.jit(lambda x: tw.top_k(x, count))(x)
    np.testing.assert_array_equal(indices, np.argsort(-x, kind="stable")[:, :count])
    np.testing.assert_array_equal(values, np.take_along_axis(x, indices, 1))


@pytest.mark.parametrize("shapes", [{}, {"x": ("m", "n")}], ids=["fixed", "named"])
def test_a_long_softmax_parks_its_weights_unless_the_result_replaces_its_input(shapes, isa):
    x = normal(3, 9001)
    expected = np.exp(x, dtype=float) / np.exp(x, dtype=float).sum(1, keepdims=True) * x
    apart = tw.jit(lambda x: tw.softmax(x) * x, shapes=shapes)
    in_place = tw.jit(lambda x: tw.reuse_tensor(x, tw.softmax(x) * x), shapes=shapes, donate="x")
    np.testing.assert_allclose(apart(x), expected, 1e-5)
    np.testing.assert_allclose(in_place(x), expected, 1e-5)


@pytest.mark.parametrize("rows", [2, 25])
def test_a_long_product_with_a_vector_does_not_drift(rows, isa):
    x, v = abs(normal(rows, 70_001)), abs(normal(70_001, seed=1))
    np.testing.assert_allclose(tw.jit(lambda x, v: x @ v)(x, v), x.astype(float) @ v, 3e-7)
