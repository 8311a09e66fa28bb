import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from support import normal, run_python

import tilewright as tw
from tilewright.backends.cpu.sparse import product
from tilewright.blas import sparse
from tilewright.blas.kernels import traced
from tilewright.blas.sparse import is_sparse, pack_sparse, sparse_matmul
from tilewright.errors import InputError, OutOfRangeError, ShapeError
from tilewright.hardware.memory import lazy_zeros

BFLOAT16 = ml_dtypes.bfloat16
SILU = traced(tw.silu)
SIZES = st.sampled_from([0, 1, 2, 3, 4, 7, 8, 13, 16, 31, 33, 70, 131])


@pytest.fixture(autouse=True)
def fresh_plans():
    """A plan keeps the instruction set that it was made for."""
    sparse.forget()
    yield
    sparse.forget()


def multiply(a, b, out=None, bias=None, activation=None):
    return sparse_matmul(a, b, out, bias, activation)


def pruned(rows, columns, block=(1, 1), density=0.2, seed=0):
    kept = np.random.default_rng(seed).random((rows // block[0], columns // block[1])) < density
    return normal(rows, columns, seed=seed) * np.kron(kept, np.ones(block, np.float32))


def jumbled(rows, columns, block, density, seed):
    """A matrix of so many blocks, whose indices are unsorted and repeat."""
    rng = np.random.default_rng(seed)
    starts = np.cumsum([0, *rng.integers(0, 2 * density * columns + 1, rows)], dtype=np.int32)
    indices = rng.integers(0, max(columns, 1), starts[-1], np.int32)
    arrays = normal(len(indices), *block, seed=seed), indices, starts
    matrix = sp.bsr_array(arrays, (rows * block[0], columns * block[1]), blocksize=block)
    return (
        sp.csr_array((arrays[0].ravel(), *arrays[1:]), matrix.shape) if block == (1, 1) else matrix
    )


LAYOUTS = {
    "plain": lambda x: x,
    "transposed": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "gaps": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "padded": lambda x: np.concatenate([x, x], axis=-1)[..., : x.shape[-1]],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
}


def wide(x):
    """In float64, and the sum of the magnitudes that went into each element."""
    if not sp.issparse(x):
        return np.asarray(x, float), np.abs(np.asarray(x, float))
    x = x.tocoo()
    values, magnitudes = np.zeros(x.shape), np.zeros(x.shape)
    np.add.at(values, x.coords, x.data.astype(float))
    np.add.at(magnitudes, x.coords, np.abs(x.data.astype(float)))
    return values, magnitudes


def assert_product(actual, a, b, bias=0.0, is_silu=False):
    (a, a_size), (b, b_size) = wide(a), wide(b)
    expected = a @ b + np.asarray(bias, float)
    if is_silu:  # whose slope is at most 1.1
        expected = expected * np.exp(-np.logaddexp(0, -expected))
    assert actual.shape == np.shape(expected)
    epsilon = np.finfo(np.float64 if actual.dtype == np.float64 else np.float32).eps
    sums = (np.sqrt(a.shape[-1]) + 8) * epsilon * (a_size @ b_size + np.abs(bias))
    rounding = float(ml_dtypes.finfo(actual.dtype).eps) * (np.abs(expected) + 2.0**-14)
    assert np.all(np.abs(actual.astype(float) - expected) <= sums + rounding)


@st.composite
def problems(draw, block):
    """Operands, with the sparse one on either side."""
    seed, density = draw(st.integers(0, 99)), draw(st.sampled_from([0.5, 0.1, 0]))
    matrix = jumbled(draw(SIZES), draw(SIZES), block, density, seed)
    on_left, other = draw(st.booleans()), draw(SIZES)
    depth = matrix.shape[on_left]
    shape = (depth, other) if on_left else (other, depth)
    shape = draw(st.sampled_from([shape, shape, (depth,), (3, *shape), (2, 1, 2, *shape)]))
    dense = LAYOUTS[draw(st.sampled_from(sorted(LAYOUTS)))](normal(*shape, seed=seed))
    return (matrix, dense) if on_left else (dense, matrix)


@pytest.mark.parametrize("block", [(1, 1), (5, 6)])
@settings(max_examples=100)
@given(data=st.data())
def test_products_on_every_instruction_set(isa, block, data):
    a, b = data.draw(problems(block))
    assert_product(multiply(a, b), a, b)


@pytest.mark.parametrize("block", [(2, 2), (1, 4), (8, 1), (10, 4), (32, 32)])
@settings(max_examples=15)
@given(data=st.data())
def test_shapes_of_block(block, data):
    rows, columns, other = data.draw(st.tuples(*[st.integers(1, 12)] * 2, SIZES))
    matrix = jumbled(rows, columns, block, 0.4, other)
    a, b = normal(other, matrix.shape[0]), normal(matrix.shape[1], other)
    for x, y in ((matrix, b), (a, matrix), (matrix, b.sum(axis=1)), (a.sum(axis=0), matrix)):
        assert_product(multiply(x, y), x, y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=60)
@given(operands=problems((1, 1)), axes=st.integers(0, 2))
def test_bias_and_activation(dtype, operands, axes):
    a, b = (x if is_sparse(x) else x.astype(dtype) for x in operands)
    shape = np.shape(wide(a)[0] @ wide(b)[0])
    bias = normal(*shape[len(shape) - min(axes, len(shape)) :])
    assert_product(multiply(a, b, None, np.asarray(bias), SILU), a, b, bias, is_silu=True)


@pytest.mark.parametrize("columns", [1, 3, 16, 45, 300])
@pytest.mark.parametrize("density", [0.002, 0.3])
def test_products_that_threads_share(columns, density):
    weights = pruned(2000, 900, density=density)
    weights[:40] = normal(40, 900)  # so that equal parts are not equal numbers of lines
    b = normal(900, columns)
    for matrix in (sp.csr_array(weights), sp.csc_array(weights)):
        bias = normal(columns)
        assert_product(multiply(matrix, b, None, bias, SILU), weights, b, bias, is_silu=True)
        bias = normal(2000)
        result = multiply(b.T.copy(), matrix.T, None, bias, SILU)
        assert_product(result, b.T, weights.T, bias, is_silu=True)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dia", "lil", "dok"])
@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix])
def test_scipy_formats(form, kind):
    matrix, x = kind(pruned(20, 30)).asformat(form), normal(30, 20)
    assert is_sparse(matrix) and not is_sparse(x)
    assert_product(multiply(matrix, x), matrix, x)
    assert_product(multiply(x, matrix), x, matrix)
    assert_product(multiply(x, pack_sparse(matrix)), x, matrix)


@pytest.mark.parametrize("kind", [sp.csr_array, sp.coo_array])
def test_sparse_vectors(kind):
    vector, x = kind(pruned(1, 30)[0]), normal(30, 30)
    for a, b in ((vector, x), (x, vector), (vector, x[0])):
        assert_product(multiply(a, b), a, b)


@pytest.mark.parametrize(
    ("values", "dense", "result"),
    [
        (np.float64, np.float32, np.float64),
        (np.float32, ">f4", np.float32),
        (np.int8, np.float16, np.float16),
        (np.int64, BFLOAT16, np.float64),
        (np.uint16, np.float32, np.float32),
        (np.bool_, np.float32, np.float32),
    ],
)
def test_types_are_promoted(values, dense, result):
    matrix = sp.csr_array(np.abs(9 * pruned(40, 90)).astype(values))
    x = normal(90, 21).astype(dense)
    actual = multiply(matrix, x)
    assert actual.dtype == result
    assert_product(actual, matrix, x)


def test_wide_and_untidy_index_arrays():
    matrix, x = jumbled(30, 70, (1, 1), 0.3, 0), normal(70, 9)
    expected = multiply(matrix, x)
    matrix.indices = LAYOUTS["gaps"](matrix.indices.astype(np.int64))
    matrix.data = LAYOUTS["reversed"](matrix.data)
    np.testing.assert_array_equal(multiply(matrix, x), expected)


def test_offsets_beyond_32_bits():
    rows = 1 << 28
    x = lazy_zeros(rows * 16 * 4, huge_pages=False).view(np.float32).reshape(rows, 16)
    x[-1] = np.arange(16)
    indices = np.array([rows - 1], np.int32), np.array([0, 1], np.int32)
    matrix = sp.csr_array((np.float32([2]), *indices), (1, rows))
    np.testing.assert_array_equal(multiply(matrix, x), 2 * x[-1:])


def test_only_stored_entries_meet_infinities_and_denormals_survive():
    matrix = sp.csr_array(np.float32([[0, 1, 0]] * 9))
    x = np.float32([np.inf, 1e-42, np.nan])
    np.testing.assert_array_equal(multiply(matrix, x), np.float32([1e-42] * 9))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, BFLOAT16])
@settings(max_examples=25)
@given(m=SIZES, k=SIZES, n=SIZES, layout=st.sampled_from(sorted(LAYOUTS)))
def test_pruned_weights(dtype, m, k, n, layout):
    a, b = normal(m, k).astype(dtype), LAYOUTS[layout](pruned(k, n).astype(dtype))
    packed = pack_sparse(b)
    assert (packed.shape, packed.dtype) == (b.shape, b.dtype)
    assert packed.nbytes == np.count_nonzero(b) * (4 + b.itemsize) + 4 * (n + 1)
    actual = multiply(a, packed)
    assert actual.dtype == dtype
    assert_product(actual, a, b)


@pytest.mark.parametrize(
    "kind", [np.array, sp.csc_array, lambda b: sp.bsr_array(b, blocksize=(6, 5))]
)
def test_a_packed_matrix_is_a_snapshot(kind):
    a, b = normal(5, 24), pruned(24, 40, (6, 5))
    source = kind(b)
    packed = pack_sparse(source)
    (source.data if is_sparse(source) else source)[...] = 0
    assert_product(multiply(a, pickle.loads(pickle.dumps(packed))), a, b)
    with pytest.raises(AttributeError):
        packed.shape = (1, 1)


@pytest.mark.parametrize("layout", ["plain", "transposed", "gaps"])
def test_out(layout):
    matrix, x = sp.csr_array(pruned(50, 50)), normal(50, 21)
    memory = np.full((52, 21), 7, np.float32)
    out = LAYOUTS[layout](memory)[1:-1]
    assert multiply(matrix, x, out) is out
    assert_product(out, matrix, x)
    assert (memory[[0, -1]] == 7).all()


def test_out_may_overlap_any_input():
    matrix, x = sp.csr_array(normal(300, 300)), normal(300, 300)
    expected = multiply(matrix, x, None, x[0], SILU)
    own = x.copy()
    np.testing.assert_array_equal(multiply(matrix, own, own, own[0], SILU), expected)
    out = matrix.data.reshape(300, 300)
    np.testing.assert_array_equal(multiply(matrix, x, out, x[0], SILU), expected)


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("indices", 3, 300, "outside its shape"),
        ("indices", -1, -1, "negative"),
        ("indices", 1000, 2**31 - 1, "outside its shape"),
        ("indptr", 0, 1, "indptr"),
        ("indptr", 30, -5, "indptr"),
        ("indptr", 25, 0, "indptr"),
        ("indptr", -1, 0, "indptr"),
        ("indptr", -1, 2**31 - 1, "indptr"),
        ("indptr", slice(-1), None, "do not fit its shape"),
        ("indices", slice(-1), None, "indptr"),
        ("data", slice(-1), None, "indptr"),
    ],
)
@pytest.mark.parametrize("block", [(1, 1), (5, 6)])
def test_corrupt_matrices_are_refused(block, name, place, value, message):
    matrix = jumbled(60, 300, block, 0.3, 0)
    if value is None:
        setattr(matrix, name, getattr(matrix, name)[place])
    else:
        getattr(matrix, name)[place] = value
    for other in (1, 100):
        with pytest.raises(InputError, match=f"^matmul: .*{message}"):
            multiply(matrix, normal(matrix.shape[1], other))
        with pytest.raises(InputError, match=f"^matmul: .*{message}"):
            multiply(normal(other, matrix.shape[0]), matrix)
    with pytest.raises(InputError, match=f"^pack: .*{message}"):
        pack_sparse(matrix)


def test_corrupt_coordinates_are_refused():
    matrix = sp.coo_array(pruned(9, 9))
    matrix.row[0] = 1 << 30
    with pytest.raises(OutOfRangeError, match="outside its shape"):
        multiply(matrix, normal(9))


def test_errors_name_the_cause():
    matrix, x = sp.csr_array(pruned(3, 4)), normal(4, 2)
    frozen = np.broadcast_to(np.float32(0), (3, 2))
    for error, message, arguments in [
        (ShapeError, r"inner sizes differ: a is \(3, 4\), b is \(5, 2\)", (matrix, normal(5, 2))),
        (ShapeError, "scalar", (matrix, np.array(1.0))),
        (ShapeError, "at most two axes", (sp.coo_array(normal(2, 3, 4)), x)),
        (InputError, "both operands are sparse", (matrix, matrix.T)),
        (InputError, "not float32 and int32", (matrix, x.astype(np.int32))),
        (InputError, "not complex64 and float32", (matrix * 1j, x)),
        (ShapeError, r"out is \(2, 3\)", (matrix, x, normal(2, 3))),
        (InputError, "out has the type int8", (matrix, x, np.zeros((3, 2), np.int8))),
        (InputError, "out is read-only", (matrix, x, frozen)),
        (ShapeError, r"bias is \(3,\)", (matrix, x, None, normal(3))),
        (InputError, "complex", (matrix, x, None, normal(2) * 1j)),
    ]:
        with pytest.raises(error, match=f"^matmul: .*{message}"):
            multiply(*arguments)
    with pytest.raises(ShapeError, match="must be a matrix"):
        pack_sparse(normal(3))
    with pytest.raises(InputError, match="must be floats"):
        pack_sparse(np.eye(3, dtype=np.int8))


def test_a_new_shape_compiles_nothing():
    multiply(sp.csr_array(pruned(5, 5)), normal(5))
    loaded = product._library.cache_info().misses
    for m, k, n in ((900, 700, 200), (3, 50_000, 2), (64, 64, 1)):
        multiply(sp.csr_array(pruned(m, k)), normal(k, n))
        multiply(normal(n, k), pack_sparse(pruned(k, m)))
    assert product._library.cache_info().misses == loaded


def test_concurrent_callers():
    matrix = sp.csr_array(pruned(400, 400))
    calls = [(matrix, normal(400, n)) for n in (1, 40)] + [(normal(n, 400), matrix) for n in (1, 9)]
    expected = [multiply(*call) for call in calls]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda call: multiply(*call), calls * 50))
    for actual, wanted in zip(results, expected * 50, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_many_threads_and_no_need_of_scipy():
    source = """
        import sys
        import numpy as np
        from support import normal, relative_error
        from tilewright.blas.sparse import pack_sparse, sparse_matmul

        a, b = normal(40, 900), np.triu(normal(900, 900))
        for x, y in ((a, pack_sparse(b)), (pack_sparse(b), a.T)):
            expected = a @ b if x is a else b @ a.T
            assert relative_error(sparse_matmul(x, y, None, None, None), expected) < 1e-5
        print("scipy" in sys.modules)
    """
    assert run_python(source, TILEWRIGHT_NUM_THREADS=5) == "False"


def test_scratch_memory_follows_the_work_and_not_the_thread_count():
    script = """
        import resource, numpy as np, scipy.sparse as sp, tilewright as tw
        a = sp.eye_array(1_000_000, 100, format="csc", dtype="f")
        resource.setrlimit(resource.RLIMIT_AS, (6 << 30, resource.RLIM_INFINITY))
        print(tw.matmul(a, np.ones((100, 32), "f")).sum())
    """
    assert run_python(script, TILEWRIGHT_NUM_THREADS=128) == "3200.0"
