"""Lossless products against float64, for every arrangement of memory."""

import ctypes
import math
import mmap

import numpy as np
import pytest
import scipy.special
from devices import examples
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from matrices import BFLOAT16, arranged, arrangements, assert_product, depths, sizes, values, wide
from support import relative_error

import tilewright as tw
from tilewright.backends.cpu import native
from tilewright.backends.cpu.matmul.job import ALGORITHMS, Settings
from tilewright.blas import plan
from tilewright.blas.dense import Product
from tilewright.blas.options import options

TYPES = [
    ("float32", "float32", "float32"),
    ("float64", "float64", "float64"),
    ("float16", "float16", "float16"),
    ("bfloat16", "bfloat16", "bfloat16"),
    ("int8", "int8", "int32"),
    ("uint8", "int8", "int32"),
]
MIXED = [
    ("uint8", "uint8", "int32"),
    ("int8", "uint8", "int32"),
    ("float32", "float64", "float64"),
    ("float64", "float16", "float64"),
    ("float16", "bfloat16", "float32"),
    ("float32", "int8", "float32"),
    ("uint8", "float32", "float32"),
]


def check_random_products(types, is_packed, examples):
    @settings(max_examples=examples)
    @given(sizes, sizes, depths, st.tuples(arrangements, arrangements, arrangements), st.booleans())
    def check(m, n, k, how, has_out):
        a, b = (
            arranged(values((m, k), types[0]), how[0]),
            arranged(values((k, n), types[1], 1), how[1]),
        )
        out = arranged(values((m, n), types[2]), how[2].replace("broadcast", "rows"))
        result = tw.matmul(a, tw.pack(b) if is_packed else b, out if has_out else None)
        assert result.dtype == types[2]
        assert (result is out) == has_out
        assert_product(result, a, b)

    check()


@pytest.mark.parametrize("types", TYPES, ids="-".join)
@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
def test_any_shape_and_strides(library_isa, types, is_packed):
    check_random_products(types, is_packed, 40)


@pytest.mark.gpu
@pytest.mark.parametrize("types", TYPES, ids="-".join)
@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
def test_any_shape_on_a_gpu(gpu, types, is_packed):
    check_random_products(types, is_packed, examples("cuda", 60))


@pytest.mark.parametrize("types", MIXED, ids="-".join)
def test_mixed_types_promote_as_in_numpy(device, types):
    check_random_products(types, False, examples(device, 25))


@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
def test_batches_vectors_and_biases_broadcast(device, is_packed):
    @settings(max_examples=examples(device, 150))
    @given(
        mutually_broadcastable_shapes(
            signature=np.matmul.signature, max_dims=4, min_side=0, max_side=5
        ),
        st.tuples(arrangements, arrangements, arrangements),
        st.integers(-1, 5),
    )
    def check(shapes, how, bias_rank):
        pairs = zip(shapes.input_shapes, how, strict=False)
        (a, b), shape = (arranged(values(s, "f"), h) for s, h in pairs), shapes.result_shape
        bias = None if bias_rank < 0 else arranged(values(shape[bias_rank:], "f", 2), how[2])
        right = tw.pack(b) if is_packed and b.ndim > 1 else b
        for out in (None, None, arranged(values(shape, "f"), how[2].replace("broadcast", "rows"))):
            assert_product(tw.matmul(a, right, out, bias), a, b, 0 if bias is None else bias)

    check()


def test_large_batches_are_shared_between_threads():
    for a_shape, b_shape in [((3000, 5, 7), (3000, 7, 9)), ((4, 1, 90, 200), (3, 200, 70))]:
        a, b = values(a_shape, "f"), values(b_shape, "f")
        assert_product(tw.matmul(a, b), a, b)


@pytest.mark.parametrize(
    ("dtype", "precision", "is_packed"),
    [
        ("float32", None, False),
        ("float32", None, True),
        ("float16", None, False),
        ("int8", None, False),
    ],
)
@settings(max_examples=120)
@given(
    st.tuples(sizes, sizes, depths),
    st.tuples(arrangements, arrangements),
    st.lists(
        st.integers(-1, 5) | st.integers(0, 2**62) | st.integers(0, 300),
        min_size=Settings.size(),
        max_size=Settings.size(),
    ),
)
def test_no_settings_give_a_wrong_result(dtype, precision, is_packed, shape, how, numbers):
    (m, n, k), given = shape, options()
    a, b = arranged(values((m, k), dtype), how[0]), arranged(values((k, n), dtype, 1), how[1])
    given["job"]["settings"] = np.array(tuple(numbers), Settings.dtype())
    product = Product("test", a, tw.pack(b) if is_packed else b, precision)
    out = np.empty((m, n), product.result_type)
    product.run(out, None, given)
    assert_product(out, a, b)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_can_be_asked_for(library_isa, algorithm):
    for m, n, k in [(1, 70, 33), (5, 67, 4500), (23, 129, 600), (200, 3, 41)]:
        a, b = values((m, k), "f"), values((k, n), "f")
        b = arranged(b, "columns" if algorithm == "inner" else "rows")
        assert plan(a, b, algorithm=algorithm).algorithm == algorithm
        assert_product(tw.matmul(a, b, algorithm=algorithm), a, b)


@pytest.mark.parametrize(
    ("shape", "order", "algorithm"),
    [
        ((16, 16, 16), "C", "direct"),
        ((4, 3072, 768), "C", "streaming"),
        ((4, 3072, 768), "F", "inner"),
        ((3072, 1, 768), "C", "inner"),
        ((2048, 2048, 2048), "C", "blocked"),
    ],
)
def test_the_cost_model_picks_the_algorithm_that_suits_the_shape(shape, order, algorithm):
    m, n, k = shape
    chosen = plan(np.empty((m, k), "f"), np.empty((k, n), "f", order))
    assert chosen.algorithm == algorithm


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_streaming_ignores_what_lies_before_its_columns(library_isa, dtype):
    whole, a = np.full((70, 208), np.nan, dtype), values((3, 70), dtype)
    for first in range(17):
        b = whole[:, first : first + 101]
        b[...] = values(b.shape, dtype)
        assert_product(tw.matmul(a, b, bias=b[0], algorithm="streaming"), a, b, b[0])
        whole[...] = np.nan


@pytest.mark.parametrize("rows", [3, 13])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_streaming_rows_that_share_a_cache_set(library_isa, rows, dtype):
    a, b = values((rows, 150), dtype), values((150, 2048), dtype)[:, 3:1000]
    assert_product(tw.matmul(a, b, algorithm="streaming"), a, b)


@pytest.mark.parametrize("size", [4, 16, 32])
def test_small_products_stay_on_the_callers_thread(size):
    assert plan(*np.empty((2, size, size), "f")).threads == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-14)])
@pytest.mark.parametrize(
    ("activation", "reference"),
    [
        ("relu", lambda x: np.maximum(x, 0)),
        ("gelu", lambda x: x / 2 * scipy.special.erfc(-x / math.sqrt(2))),
        (tw.silu, lambda x: x * scipy.special.expit(x)),
        (lambda x: tw.tanh(x) * 0.1 + x * x, lambda x: np.tanh(x) * 0.1 + x * x),
    ],
)
def test_bias_and_activation(device, dtype, tolerance, activation, reference):
    a, b, bias = values((37, 700), dtype) / 26, values((700, 45), dtype), values((45,), dtype)
    expected = reference(wide(a) @ wide(b) + bias)
    for order in "CF":
        out = tw.matmul(a, b, np.empty((37, 45), dtype, order), bias, activation)
        np.testing.assert_allclose(out, expected, rtol=0, atol=tolerance * abs(expected).max())


def test_a_wider_out_keeps_the_sums_precision(device):
    a, b = values((9, 300), BFLOAT16), values((300, 20), BFLOAT16)
    assert_product(tw.matmul(a, b, np.empty((9, 20), "f")), a, b)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gemm(device, dtype):
    @settings(max_examples=examples(device, 80))
    @given(
        st.tuples(sizes, sizes, depths),
        st.tuples(arrangements, arrangements, st.sampled_from(["rows", "columns", "sliced"])),
        *[st.sampled_from([0, 1, -1, 0.375])] * 2,
    )
    def check(shape, how, alpha, beta):
        m, n, k = shape
        shapes = (m, k), (k, n), (m, n)
        a, b, c = (arranged(values(s, dtype), h) for s, h in zip(shapes, how, strict=True))
        before = c.copy()
        assert tw.gemm(a, b, c, alpha, beta) is c
        assert_product(c, a, b, beta * wide(before), alpha)

    check()


@pytest.mark.parametrize("precision", [None, "int8"])
def test_gemm_leaves_out_terms_whose_factor_is_zero(device, precision):
    a, b, nans = values((17, 5), "f"), values((5, 33), "f"), np.full((17, 33), np.nan, "f")
    assert_product(tw.gemm(a, b, nans.copy(), alpha=2), a, b, factor=2)
    poisoned = tw.pack(nans[:5], precision) if precision else nans[:5]
    assert (tw.gemm(nans[:, :5], poisoned, np.ones_like(nans), alpha=0, beta=3) == 3).all()


def test_sizes_of_zero(device):
    for a, b in [((16, 0), (0, 16)), ((0, 4), (4, 3)), ((0, 2, 4), (0, 4, 3))]:
        a, b = np.ones(a, "f"), np.ones(b, "f")
        for out in (None, np.full_like(a @ b, np.nan)):
            np.testing.assert_array_equal(tw.matmul(a, b, out), a @ b, strict=True)


@pytest.mark.parametrize("library_isa", ["amx"], indirect=True, ids=["bfloat16"])
def test_float32_is_not_narrowed_for_faster_units(library_isa):
    a, b = values((512, 512), "f"), values((512, 512), "f", 1)
    assert relative_error(tw.matmul(a, b), wide(a) @ wide(b)) < 1e-6


def test_an_empty_sum_is_zero_whatever_alpha_is(device):
    assert tw.gemm(np.ones((1, 0)), np.ones((0, 1)), np.ones((1, 1)), np.inf, 2) == 2


def test_a_float64_c_or_bias_is_not_narrowed_to_the_operands_type(device):
    a, b, fine = np.ones((1, 2), "f"), np.ones((2, 2), "f"), np.array([[1 + 1e-10, 1e100]])
    assert (tw.gemm(a, b, fine.copy(), beta=1) == fine + 2).all()
    assert (tw.matmul(a, tw.pack(b), np.empty((1, 2)), bias=fine) == fine + 2).all()


def test_nan_and_infinity_reach_only_their_own_rows_and_columns(device):
    for algorithm in ALGORITHMS if device == "cpu" else [None]:
        for order in "CF":
            a, b = values((13, 45), "f"), values((45, 21), "f").copy(order)
            a[12, 44], b[44, 20], b[0, 3] = np.inf, np.nan, -np.inf
            with np.errstate(invalid="ignore"):
                expected = wide(a) @ wide(b)
            np.testing.assert_allclose(tw.matmul(a, b, algorithm=algorithm), expected, atol=1e-4)


def test_denormals_count_on_every_thread():
    tiny, large = np.full((300, 300), 2.0**-140, "f"), np.full((300, 300), 2.0**100, "f")
    tw.jit(lambda x: x * 2)(large)  # which leaves the workers flushing them
    assert (tw.matmul(tiny, large) == 300 * 2.0**-40).all()


@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize(("a", "a_type"), [(255, "uint8"), (-128, "int8")])
@pytest.mark.parametrize(("b", "b_type"), [(127, "int8"), (-128, "int8"), (255, "uint8")])
def test_extreme_bytes_do_not_saturate(library_isa, is_packed, a, a_type, b, b_type):
    if b_type == "uint8" and not library_isa.byte_dot:
        b_type, b = "int8", -127  # only byte steps treat unsigned weights differently
    for depth in (64, 33000):
        left, right = np.full((7, depth), a, a_type), np.full((depth, 40), b, b_type)
        assert (tw.matmul(left, tw.pack(right) if is_packed else right) == a * b * depth).all()


def test_sums_that_could_pass_int32_are_refused_or_widened():
    a, b = np.full((3, 70000), 255, np.uint8), np.full((70000, 5), -128, np.int8)
    tw.matmul(a[:, :9], b[:9])
    for right in (b, tw.pack(b)):
        with pytest.raises(
            tw.InputError, match="70,000 products of uint8 and int8 could pass int32"
        ):
            tw.matmul(a, right)
    with pytest.raises(tw.InputError, match="and the bias could pass int32"):
        tw.matmul(a[:, :9], b[:9], bias=np.full(5, -(2**31) + 9, np.int32))
    out = tw.matmul(a, b, np.empty((3, 5), np.int64), bias=np.arange(5))
    assert (out == -255 * 128 * 70000 + np.arange(5)).all()


def test_integer_bias_and_relu(device):
    a, b, bias = values((9, 50), "int8"), values((50, 30), "int8"), np.arange(30) * 1000
    expected = np.maximum(a.astype(int) @ b + bias, 0)
    for out in (None, np.empty((9, 30), np.int64)):
        assert (tw.matmul(a, b, out, bias, "relu") == expected).all()


@pytest.mark.parametrize("size", [8, 200])
def test_an_out_that_overlaps_an_operand_gets_numpys_result(device, size):
    def calls(matmul, m):
        half = size // 2
        yield matmul(m, m, out=m).copy()
        yield matmul(m[:half], m, out=m[::-2]).copy()
        yield matmul(m[half:, :half], m[:half, half:], out=m[half:, half:]).copy()

    start = values((size, size), "d") / math.sqrt(size)
    for ours, theirs in zip(
        calls(tw.matmul, start.copy()), calls(np.matmul, start.copy()), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-13)
    a, c = start.copy(), start.copy()
    assert_product(tw.gemm(a, a, a, beta=1), start, start, start)
    assert_product(tw.matmul(start, start, c, bias=c[0]), start, start, start[0])


def test_offsets_past_32_bits():
    memory = np.frombuffer(
        mmap.mmap(-1, (4 << 30) + 4096, flags=mmap.MAP_PRIVATE | 0x4000), np.int8
    )
    a = np.lib.stride_tricks.as_strided(memory, (5, 64), (1 << 30, 1))
    a[...] = values((5, 64), "int8")
    b = values((64, 5), "int8")
    assert_product(tw.matmul(a, b), a, b)
    assert_product(tw.matmul(b, a), b, a)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_nothing_is_touched_beyond_the_operands(library_isa, dtype):
    """Each array ends, or starts, at a page that may not be read."""

    def fenced(array, at_end):
        size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
        for offset in (0, size + mmap.PAGESIZE):
            fence = ctypes.c_void_p(memory.ctypes.data + offset)
            assert not ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0)
        start = mmap.PAGESIZE + (size - array.nbytes) * at_end
        order = "C" if array.flags.c_contiguous else "F"
        view = np.ndarray(array.shape, array.dtype, memory, start, order=order)
        view[...] = array
        return view

    for m, n, k in [(1, 1, 1), (3, 5, 7), (7, 19, 35), (13, 70, 530)]:
        for orders in ("CC", "CF", "FC", "FF"):
            a, b = values((m, k), dtype).copy(orders[0]), values((k, n), dtype).copy(orders[1])
            for at_end in (False, True):
                left, right, out = (fenced(x, at_end) for x in (a, b, tw.matmul(a, b)))
                for algorithm in ALGORITHMS:
                    assert_product(tw.matmul(left, right, out, algorithm=algorithm), a, b)
                assert_product(tw.matmul(left, tw.pack(right), out), a, b)


def test_a_new_shape_compiles_nothing(monkeypatch):
    def multiply(m, n, k):
        a, b = values((m, k), "f"), values((k, n), "f")
        for right in (b, b.T.copy().T, tw.pack(b), tw.pack(b, "int8")):
            tw.matmul(a, right), tw.matmul(a[0], right), tw.matmul(a[None], right, bias=b[0])
        tw.gemm(a, b, a @ b, 2, 3)

    multiply(2, 3, 4)
    monkeypatch.setattr(native.Library, "__init__", None)
    for shape in [(1, 1, 1), (300, 7, 2000), (5, 900, 64)]:
        multiply(*shape)


@pytest.mark.parametrize("precision", [None, "int8"])
@settings(max_examples=30)
@given(st.lists(st.just(0) | sizes, max_size=6), sizes, sizes, st.booleans())
def test_grouped_matmul(device, precision, groups, n, k, is_packed):
    x, weights = values((sum(groups), k), "f"), values((len(groups), k, n), "f")
    bias, bounds = values((len(groups), n), "f"), np.cumsum([0, *groups])
    right = tw.pack(weights, precision) if is_packed or precision else weights
    result = tw.grouped_matmul(x, right, groups, bias=bias)
    assert result.shape == (len(x), n)
    for group, rows in enumerate(map(slice, bounds, bounds[1:], strict=False)):
        if precision and device == "cuda":
            expected = wide(x[rows]) @ weights[group] + bias[group]
            assert (abs(result[rows] - expected) <= 0.1 * math.sqrt(k)).all()
        elif precision:
            alone = tw.matmul(x[rows], tw.pack(weights[group], precision), bias=bias[group])
            np.testing.assert_array_equal(result[rows], alone)
        else:
            assert_product(result[rows], x[rows], weights[group], bias[group])


@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
def test_a_repeated_grouped_product_is_checked_as_the_first_was(is_packed):
    x, weights = values((5, 9), "f"), values((3, 9, 9), "f")
    right = tw.pack(weights) if is_packed else weights
    for groups in [2, 0, 3], [0, 1, 4], [5, 0, 0]:
        own, chosen = x.copy(), np.repeat(range(3), groups)
        for out in None, np.empty_like(x), own:
            result = tw.grouped_matmul(own, right, groups, out=out)
            assert_product(result[:, None], x[:, None], weights[chosen])
    for groups, out in (
        ([2, 2, 2], None),
        ([5, 0], None),
        ([6, -1, 0], None),
        ([5, 0, 0], x[:4] + 0),
    ):
        with pytest.raises(tw.InputError):
            tw.grouped_matmul(x, right, groups, out=out)


def test_what_the_language_and_the_library_cannot_share_is_named():
    x = values((3, 3), "f")
    with pytest.raises(tw.InputError, match="no packed or sparse matrix"):
        tw.jit(lambda a: a @ tw.pack(x))(x)
    with pytest.raises(tw.ShapeError, match="must be element-wise"):
        tw.matmul(x, x, activation=tw.softmax)


@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
def test_masked_groups_use_only_their_first_rows(device, is_packed):
    x, weights, bias = values((4, 40, 33), "f"), values((4, 33, 20), "f"), values((4, 20), "f")
    groups, right = [40, 0, 17, 1], tw.pack(weights) if is_packed else weights
    x[2, 17:] = np.nan
    fresh = tw.grouped_matmul(x, right, groups, bias=bias)
    kept = tw.grouped_matmul(x, right, groups, np.full((4, 40, 20), 7, "f"), bias)
    for group, size in enumerate(groups):
        for result, rest in ((fresh, 0), (kept, 7)):
            assert_product(result[group, :size], x[group, :size], weights[group], bias[group])
            assert (result[group, size:] == rest).all()
    with pytest.raises(tw.ShapeError, match="holds 41, but a group has 40 rows"):
        tw.grouped_matmul(x, right, [41, 0, 0, 0])


def test_an_activation_sees_the_present_values_of_its_variables():
    a, function, history = values((5, 7), "f"), None, []
    activations = lambda x: function(x), lambda x: history[-1](x)
    for function in (tw.relu, tw.silu, tw.relu):
        history.append(function)
        expected = tw.matmul(a[:2], a.T, activation=function)
        for activation in activations:
            np.testing.assert_array_equal(tw.matmul(a[:2], a.T, activation=activation), expected)
