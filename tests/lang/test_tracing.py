import functools
import sys
import weakref
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pytest
from support import normal

import tilewright as tw
from tilewright.backends.cpu import executable
from tilewright.lang import tracing


@pytest.fixture
def compilations(monkeypatch):
    """Grows by one for each program that is compiled or loaded."""
    seen, library = [], executable.Library
    monkeypatch.setattr(executable, "Library", lambda *a: seen.append(a) or library(*a))
    return seen


def dense(x: tw.Tensor["m", "n"], w: tw.Tensor["n", "k"]) -> tw.Tensor["m", "k"]:
    return x @ w | tw.relu


def test_named_sizes_change_without_compiling(device, compilations):
    layer = tw.jit(dense)
    for m, n, k in [(3, 4, 5), (1, 1, 1), (130, 77, 200), (0, 4, 3), (16, 0, 16), (5, 3, 0)]:
        x, w = normal(m, n), normal(n, k)
        np.testing.assert_allclose(layer(x, w), np.maximum(x @ w, 0), atol=1e-4, strict=True)
    assert len(compilations) == (device == "cpu")


def test_a_size_whose_value_is_used_is_compiled_in(compilations):
    @tw.jit
    def scale(x: tw.Tensor["m", "n"]):
        return x if x.shape[1] == 1 else tw.mean(x, 0) * x.shape[1] ** 2

    for m, n in [(2, 3), (9, 3), (4, 1)]:
        x = normal(m, n)
        np.testing.assert_allclose(scale(x), x if n == 1 else x.mean(0) * n**2, atol=1e-5)
    assert len(compilations) == 2


def test_postponed_annotations_are_read(compilations):
    def double(x: 'tw.Tensor["m", ...]', unused: "NotImported" = None):
        return x * 2

    compiled = tw.jit(double)
    assert [compiled(np.ones((m, 2), "f")).sum() for m in (1, 5)] == [4, 20]
    assert len(compilations) == 1


def test_inspect_prints_the_plan(capsys):
    two_layers = tw.jit(lambda x, w: tw.jit(dense)(tw.jit(dense)(x, w), w))
    report = two_layers.inspect(normal(32, 16), normal(16, 16))
    assert report.kernel_count == 2
    assert report.peak_bytes >= 32 * 16 * 4
    assert (
        "t1 = gemm(t0, w): float32[32, 16] returned\n    matmul maximum" in capsys.readouterr().out
    )


def test_nested_arguments_and_results(compilations):
    class Pair(NamedTuple):
        a: np.ndarray
        b: np.ndarray

    @tw.jit
    def mix(pair, *, factor=1.0, negate=False):
        return {"sum": [(pair.a + pair.b) * (-factor if negate else factor)], "label": "mixed"}

    pair = Pair(np.ones(3, "f"), np.arange(3, dtype="f"))
    assert mix(pair, factor=2.0)["sum"][0].tolist() == [2, 4, 6]
    assert mix(pair)["label"] == "mixed"
    assert len(compilations) == 1
    assert mix(pair, negate=True)["sum"][0].tolist() == [-1, -2, -3]


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T])
def test_changes_to_captured_weights_are_seen(device, view):
    x, w = normal(3, 8), normal(8, 8)
    layer = tw.jit(lambda x: x @ view(w))
    before = layer(x)
    w *= 2
    np.testing.assert_array_equal(layer(x), 2 * before)


def test_inputs_may_have_any_strides_and_overlap(device):
    x = normal(20, 20)
    np.testing.assert_array_equal(
        tw.jit(lambda a, b: a - b)(x[::-2].T, x[:, 5:15]), x[::-2].T - x[:, 5:15]
    )


def test_results_share_no_memory():
    x = normal(4)
    results = tw.jit(lambda x: (x, x[1:], x * 2, x * 2))(x)
    assert not any(np.shares_memory(a, b) for i, a in enumerate(results) for b in (x, *results[:i]))


def test_a_call_is_never_taken_for_an_earlier_one_that_differs():
    def function(x, w=None, scale=2, *, shift=0):
        terms = w.values() if isinstance(w, dict) else [] if w is None else [w]
        return sum(((number + 2) * each for number, each in enumerate(terms)), x * scale + shift)

    compiled, (x, y) = tw.jit(function), normal(2, 4, 4)
    calls = [
        *(((each,), {}) for each in (x, x.T, x[:3], x[0], x.reshape(2, 8))),
        ((x, y), {}), ((x, None, y), {}), ((x, None, 3), {}), ((x, None, 4), {}),
        ((x, y, 0.5), {}), ((x, y, 0.25), {}), ((x,), {"scale": 5}), ((x,), {"shift": 5}),
        ((x,), {"w": y, "shift": x}), ((x,), {"shift": y, "w": x}), ((x, {"shift": 5}), {}),
        ((x, {"a": x, "b": y}), {}), ((x, {"b": y, "a": x}), {}),
        ((np.arange(16, dtype="i").reshape(4, 4),), {}),
    ]  # fmt: skip
    for args, kwargs in [each for other in calls for each in (calls[0], other, other)] * 2:
        np.testing.assert_allclose(compiled(*args, **kwargs), function(*args, **kwargs), atol=1e-5)


def test_a_change_to_a_default_is_seen():
    x, axes, extra = normal(3, 3), [0], {}
    total = tw.jit(lambda x, axes=(axes,): tw.sum(x, axes[0][0]))
    shifted = tw.jit(lambda x, *rest, extra=extra: x + extra.get("bias", 0))
    total(x), shifted(x)
    axes[0], extra["bias"] = 1, x
    np.testing.assert_allclose(total(x), x.sum(1), atol=1e-6)
    np.testing.assert_array_equal(shifted(x), x + x)


def test_repeated_calls_keep_no_reference_and_report_each_fault():
    table, ids = normal(4, 3), np.zeros(2, "i")
    gather = tw.jit(lambda table, ids: (table[ids], table * 2))
    gather(table, ids)
    before = [sys.getrefcount(each) for each in (table, ids)]
    for _ in range(3):
        results = list(map(weakref.ref, gather(table, ids)))
        assert [each() for each in results] == [None, None]
        with pytest.raises(IndexError, match="past the end"):
            gather(table, ids + 4)
    assert [sys.getrefcount(each) for each in (table, ids)] == before


def test_a_donation_that_is_unsafe_is_refused():
    buffer = normal(10)
    add = tw.jit(lambda x, y: x + y, donate="x")
    add(buffer[:5], buffer[5:])
    with pytest.raises(tw.InputError, match="x is donated, so it cannot overlap"):
        add(buffer[:5], buffer[3:8])
    with pytest.raises(tw.InputError, match="contiguous and writable"):
        add(buffer[::2], normal(5))
    with pytest.raises(tw.InputError, match="cannot overlap"):
        tw.jit(lambda x: x + buffer, donate="x")(buffer)


@pytest.mark.parametrize("index", [-1, 10, 2**40])
def test_an_index_outside_its_table_raises(device, index):
    lookup = tw.jit(lambda table, ids: table[ids] @ normal(4, 4))
    with pytest.raises(IndexError, match="take: an index"):
        lookup(normal(10, 4), np.array([0, 1, 2, index]))
    assert lookup(normal(10, 4), np.array([0, 1, 2, 9])).shape == (4, 4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x @ normal(5, 2), r"matmul: inner sizes differ: a is \(3, 4\), b is \(5, 2\)"),
        (lambda x: x + normal(5), r"add: shapes \(3, 4\) and \(5,\) do not broadcast"),
        (lambda x: tw.reshape(x, (5, -1)), r"reshape: \(3, 4\) does not fit"),
        (lambda x: tw.sum(x, axis=2), "sum: the axis 2 does not suit"),
        (lambda x: x[3], "index 3 is outside an axis of size 3"),
        (lambda x: x + np.ones(4), "not float64; convert with tw.astype"),
        (lambda x: x if x > 0 else -x, r"test_tracing.py:\d+:\d+: .* `if`.* tw.where"),
        (lambda x: tw.matmul(x, x.T, activation="relu"), "takes no options"),
        (lambda x: np.sort(x), r"test_tracing.py:\d+:\d+: np.sort cannot be traced: write"),
        (lambda x: np.stack([x]), "use tw.stack"),
        (lambda x: x.T @ x.T, r"test_tracing.py:\d+:20: matmul: .* transpose"),
        (lambda x: x[x > 0], "choose by a mask with tw.where"),
        (lambda x: tw.conv(x[None], normal(3, 5, 2)), r"\[batch, \*space, channels\]"),
        (lambda x: tw.max_pool(x[None], 4), "a window of 4 does not fit"),
        (lambda x: tw.max_pool(x[None], 2, 0), "stride is 0"),
        (lambda x: tw.einsum("ij,ij", x, x.T), "einsum, in i"),
        (lambda x: tw.attention(x, x, x, mask=x), "attention: shapes"),
        (lambda x: tw.parallel_for((3, 4), lambda i, j: x[i + 1, j]), "index 3 is outside"),
        (lambda x: tw.parallel_for(3, lambda i: x[i]), "one index for each axis"),
        (lambda x: tw.parallel_for(3, lambda i: tw.sum(x[i, 0] * x[0, :3])), "single elements"),
        (lambda x: tw.parallel_for((3, 4), lambda i, j: x[i, j] * x[0]), "single elements"),
        (lambda x: tw.parallel_for(3, lambda i: tw.softmax(x[i, 0])), "single elements"),
        (lambda x: tw.attention(x, x, x, mask=np.ones(3, int)), "use mask != 0"),
        (lambda x: tw.custom_gradient(lambda y: y)(x), "and a function for its gradient"),
        (lambda x: tw.grad(tw.exp)(x), "not one float; use tw.sum"),
        (lambda x: tw.cross_entropy(x, x), "needs an integer for each line"),
        (lambda x: np.asarray(x), "has no value"),
        (lambda x: tw.concat([x, x[:, :2]]), r"concat: \(3, 4\), \(3, 2\) differ off the axis 0"),
        (lambda x: x[True], "an index is an integer"),
        (lambda x: tw.take(x, 1.7), "take: takes int32 or int64"),
        (lambda x: tw.astype(x, "int32") + 2**40, "does not fit in int32"),
        (lambda x: tw.hadamard(tw.sum(x)), "hadamard: takes a last axis"),
        (lambda x: {x}, "returns tensors in tuples, lists or dicts, not set"),
        (lambda x: tw.jit(dense)(x[None], x), r"dense: x is \(1, 3, 4\)"),
    ],
)
def test_errors_name_the_cause(function, message):
    with pytest.raises(tw.InputError, match=message):
        tw.jit(function, shapes={"x": ["m", "n"]})(normal(3, 4))


def test_the_result_is_checked():
    def wrong(x: tw.Tensor["m", "n"]) -> tw.Tensor["m", "n"]:
        return x.T

    with pytest.raises(tw.ShapeError, match=r"the result is \(4, 3\), but must be \(m, n\)"):
        tw.jit(wrong)(normal(3, 4))


def repeated(step, count):
    return lambda xp, x: functools.reduce(lambda y, _: step(xp, y), range(count), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: x / x.shape[0] * np.sqrt(x.shape[1], dtype="f"),
        lambda xp, x: xp.minimum(xp.astype(x, "int32"), np.int64(2**32)) + np.int64(2**40),
        lambda xp, x: xp.sum(x).T[None] + 1,
        lambda xp, x: xp.reshape(x[[2, 0]] ** 3, -1),
        lambda xp, x: x @ x[0],
        repeated(lambda xp, y: xp.concat([y, y], axis=-1), 12),
        repeated(lambda xp, y: y + xp.concat([y], axis=-1), 24),
        repeated(lambda xp, y: y[::-1], 1100),
    ],
)
def test_corners_agree_with_numpy(device, function):
    x = normal(3, 4) * 5
    result = tw.jit(lambda x: function(tw, x), shapes={"x": ["m", "n"]})(x)
    np.testing.assert_allclose(result, function(np, x), rtol=1e-6, strict=True)


def test_many_wide_rotations_fit_on_the_stack():
    x = normal(1, 131072)
    rotate = repeated(lambda xp, y: xp.hadamard(y), 40)
    np.testing.assert_allclose(tw.jit(lambda x: rotate(tw, x))(x), x, atol=1e-4)


def test_arguments_are_checked():
    with pytest.raises(tw.ShapeError, match=r"dense: w is \(5, 2\), but must be \(n, k\), n = 4"):
        tw.jit(dense)(normal(3, 4), normal(5, 2))
    with pytest.raises(tw.ShapeError, match=r"dense: x is \(3,\)"):
        tw.jit(dense)(normal(3), normal(5, 2))
    with pytest.raises(tw.InputError, match="complex64 is not one of"):
        tw.jit(tw.exp)(np.ones(2, "complex64"))


def test_outside_jit_functions_run_at_once_and_new_sizes_compile_nothing(compilations):
    for shape in (3, 5), (40, 2):
        x = normal(*shape)
        np.testing.assert_allclose(x | tw.softmax, np.exp(x) / np.exp(x).sum(1)[:, None], rtol=1e-5)
    assert len(compilations) <= 1
    assert tw.clip(x, max=0.25).max() == 0.25 and tw.argmax(x) == x.argmax()
    with pytest.raises(tw.ShapeError, match=r"\(40, 2\) and \(3,\)"):
        tw.maximum(x, normal(3))


def test_a_loop_outside_jit_sees_what_its_body_closes_over_now():
    def body(i):
        return tw.take(values, 2 - i)

    for values in (np.float32([1, 2, 3]), np.float32([4, 5, 6])):
        np.testing.assert_array_equal(tw.parallel_for(3, body), values[::-1])


def test_numpys_ufuncs_name_the_line_and_matmul_is_traced():
    with pytest.raises(TypeError, match=r"test_tracing.py:\d+:\d+: .* use tw's"):
        tw.jit(lambda x: np.exp(x))(normal(3))
    x = np.uint8([[200, 1], [2, 3]])
    assert tw.jit(lambda x: tw.matmul(x, x))(x).tolist() == (x.astype(int) @ x).tolist()
    large = np.int64([[2**62 + 1, 2**62 + 2, -(2**63), 2**62 + 2]])
    assert (tw.argmax(large), tw.argmin(-large[:, :2])) == (1, 1)


def test_a_hidden_key_may_hold_nan(device):
    q = normal(3, 1)
    k = np.float32([[1], [np.nan]])
    v = np.float32([[5], [6]])
    seen = np.arange(2) < 1
    assert tw.jit(lambda *x: tw.attention(*x, mask=seen))(q, k, v).tolist() == [[5]] * 3


def test_argmax_and_argmin_do_not_hide_nan():
    x = np.float32([[1, np.inf, np.nan, -np.inf, np.nan], [3, 9, 1, 9, 1]])
    found = tw.jit(lambda x: (tw.argmax(x, 1), tw.argmin(x, 1)))(x)
    np.testing.assert_array_equal(found, (x.argmax(1), x.argmin(1)))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_argmax_tells_all_integers_apart(device, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.random.default_rng(0).choice([least, least + 1, most - 1, most], (9, 77)).astype(dtype)
    x[0], x[1, :-1] = least, most - 1
    found = tw.jit(lambda x: (tw.argmax(x, 1), tw.argmin(x, 1)))(x)
    np.testing.assert_array_equal(found, (x.argmax(1), x.argmin(1)))


def test_crops_of_many_widths_do_not_each_compile(compilations):
    function = tw.jit(lambda x: x + 1)
    for width in range(300, 310):
        x = normal(256, width)[:, :256]
        np.testing.assert_array_equal(function(x), x + 1)
    assert len(compilations) == tracing.MOST_GAPPED + 1


def test_narrow_groups_are_unrolled_only_for_a_few_terms():
    x, function = normal(1, 9, 9, 32), tw.jit(lambda x, w: tw.conv(x, w, groups=8))
    assert len(function.plan(x, normal(7, 7, 4, 32)).kernels) <= 3
    assert not function(x[..., :0], normal(3, 3, 0, 8)).any()


def test_a_repeated_call_tells_views_of_one_shape_apart():
    whole, double = normal(600, 600), tw.jit(lambda x: x * 2)
    square = whole[:300, :300]
    views = square, square.T, square.copy(), square.copy().T, whole[::2, 7:307], square[::-1]
    for first, second in permutations(views, 2):
        for x in (first, first, second):
            np.testing.assert_array_equal(double(x), x * 2)


CUTS = {
    "columns": lambda x: x[..., 5:206],
    "rows": lambda x: x[:, ::2],
    "both, transposed": lambda x: x[1:, 3:, :201].transpose(2, 0, 1),
    "one of many": lambda x: x.reshape(1, -1, 300)[:, :, 100:],
    "overlapping": lambda x: np.lib.stride_tricks.sliding_window_view(
        x[0, :9], 99, 1, writeable=True
    ),
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_a_large_argument_with_gaps_is_read_where_it_lies(cut):
    whole = np.full((4, 160, 300), np.nan, "f")
    x = cut(whole)
    x[...] = normal(*x.shape)
    w = normal(x.shape[-1], 3)
    function = tw.jit(
        lambda x: [x, tw.sum(x), tw.max(x, 1), tw.softmax(x), x @ w, tw.reshape(x, -1)]
    )
    assert [len(each.type.shape) for each in function.plan(x).graph.inputs] == [1]
    for _ in range(2):
        for actual, expected in zip(function(x), function(x.copy()), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-5, 1e-4, equal_nan=False)
    named = tw.jit(lambda x: x * 2, shapes={"x": ("n", ...)})
    np.testing.assert_array_equal(named(x), x * 2)
