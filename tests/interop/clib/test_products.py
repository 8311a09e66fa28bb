"""The entry points beyond BLAS, through ctypes."""

import ctypes
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import arranged, assert_product, depths, sizes, values

import tilewright as tw
from tilewright.interop.clib.status import Status

ROW_MAJOR, COLUMN_MAJOR = 101, 102
bytes_ = pytest.mark.parametrize(("name", "dtype"), [("u8s8", np.uint8), ("s8s8", np.int8)])


def rows(matrix):
    return arranged(matrix, "padded"), matrix.shape[1] + 3


def right(b, by_columns=False):
    return (*rows(b.T), COLUMN_MAJOR) if by_columns else (*rows(b), ROW_MAJOR)


@contextmanager
def packed(library, b, *precision, by_columns=False):
    handle = ctypes.c_void_p()
    pack = library.tilewright_pack_f32 if precision else library.tilewright_pack_s8
    assert pack(*b.shape, *right(b, by_columns), *precision, ctypes.byref(handle)) == Status.OK
    yield handle
    library.tilewright_free(handle)


def result_of(function, *arguments, shape, dtype):
    c, ldc = rows(np.full(shape, 77, dtype))
    assert function(*arguments, c, ldc) == Status.OK
    result, c[...] = c.copy(), 77
    assert (c.base == 77).all(), "the gaps were written"
    return result


@pytest.mark.parametrize("precision", [None, "bfloat16", "int16", "int8"])
def test_packed_floats(exported, library, precision):
    code = exported.constant((precision or "lossless").upper())
    error = {"bfloat16": 2.4e-3, "int16": 2.9e-4, "int8": 1.6e-2}.get(precision)

    @settings(max_examples=40)
    @given(sizes, sizes, depths, st.booleans(), st.booleans())
    def check(m, n, k, by_columns, has_bias):
        a, b, bias = values((m, k), "f"), values((k, n), "f", 1), values((n,), "f") * has_bias
        with packed(library, b, code, by_columns=by_columns) as weights:
            arguments = m, *rows(a), weights, bias if has_bias else None
            c = result_of(library.tilewright_matmul_packed_f32, *arguments, shape=(m, n), dtype="f")
        if precision is None:
            assert_product(c, a, b, bias)
            return
        norms = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
        assert (abs(c - (a @ b + bias)) <= 6 * error * norms / np.sqrt(max(k, 1)) + 1e-6).all()

    check()


@pytest.mark.parametrize("precision", [None, "bfloat16", "int16", "int8"])
def test_packed_products_have_the_bits_of_python_s(exported, library, monkeypatch, precision):
    monkeypatch.setenv("TILEWRIGHT_ISA", library.tilewright_isa().decode())
    a, b = values((37, 900), "f"), values((900, 70), "f")
    with packed(library, b, exported.constant((precision or "lossless").upper())) as weights:
        arguments = 37, *rows(a), weights, None
        c = result_of(library.tilewright_matmul_packed_f32, *arguments, shape=(37, 70), dtype="f")
    np.testing.assert_array_equal(c, tw.matmul(a, tw.pack(b, precision)))


def exact_products(library, name, a, b, by_columns=False):
    (m, k), n = a.shape, b.shape[1]
    plain, fast = (getattr(library, f"tilewright_matmul_{how}{name}") for how in ("", "packed_"))
    yield result_of(plain, m, n, k, *rows(a), *right(b, by_columns), shape=(m, n), dtype="i4")
    with packed(library, b, by_columns=by_columns) as weights:
        yield result_of(fast, m, *rows(a), weights, shape=(m, n), dtype="i4")


@bytes_
def test_exact_products(library, name, dtype):
    @settings(max_examples=40)
    @given(sizes, sizes, depths, st.booleans())
    def check(m, n, k, by_columns):
        a, b = values((m, k), dtype), values((k, n), np.int8, 1)
        for c in exact_products(library, name, a, b, by_columns):
            assert_product(c, a, b)

    check()


@pytest.mark.parametrize(
    ("name", "extreme", "deepest"),
    [("u8s8", np.uint8(255), 65_793), ("s8s8", np.int8(-128), 131_071)],
)
def test_the_deepest_sum_is_exact_and_a_deeper_one_is_refused(library, name, extreme, deepest):
    k, c = deepest + 1, np.zeros(1, np.int32)
    a, b = np.full((1, k), extreme), np.full((k, 1), -128, np.int8)
    for result in exact_products(library, name, a[:, 1:], b[1:]):
        assert result == int(extreme) * -128 * deepest
    plain, handle = getattr(library, f"tilewright_matmul_{name}"), ctypes.c_void_p()
    assert plain(1, 1, k, a, k, b, 1, ROW_MAJOR, c, 1) == Status.TOO_DEEP
    status = library.tilewright_pack_s8(k, 1, b, 1, ROW_MAJOR, ctypes.byref(handle))
    status = status or library.tilewright_matmul_packed_u8s8(1, a, k, handle, c, 1)
    assert (status, c[0]) == (Status.TOO_DEEP, 0)
    library.tilewright_free(handle)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        *(({name: -1}, Status.BAD_SIZE) for name in "mnk"),
        *(({name: None}, Status.NULL_POINTER) for name in "abc"),
        *((change, Status.BAD_STRIDE) for change in ({"lda": 3}, {"ldb": 2}, {"ldc": 2})),
        ({"order": COLUMN_MAJOR}, Status.BAD_STRIDE),
        ({"order": 0}, Status.BAD_OPTION),
        ({"m": 0, "a": None, "c": None}, Status.OK),
    ],
    ids=str,
)
def test_bad_arguments_to_a_product(library, change, status):
    a, b, c = np.ones((2, 4), np.int8), np.ones((4, 3), np.int8), np.zeros((2, 3), np.int32)
    good = {"m": 2, "n": 3, "k": 4, "a": a, "lda": 4, "b": b, "ldb": 3, "order": ROW_MAJOR}
    assert library.tilewright_matmul_s8s8(*(good | {"c": c, "ldc": 3} | change).values()) == status
    assert not c.any()


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"k": -1}, Status.BAD_SIZE),
        ({"b": None}, Status.NULL_POINTER),
        ({"ldb": 2}, Status.BAD_STRIDE),
        *(({"precision": code}, Status.BAD_OPTION) for code in (-1, 4)),
        *(({"k": k, "n": k, "ldb": k}, Status.NO_MEMORY) for k in (1 << 23, 1 << 32, 1 << 62)),
    ],
    ids=str,
)
def test_a_failed_pack_gives_a_null_handle(library, change, status):
    good = {"k": 4, "n": 3, "b": np.ones((4, 3), "f"), "ldb": 3, "order": ROW_MAJOR, "precision": 0}
    handle = ctypes.c_void_p(1)
    assert library.tilewright_pack_f32(*(good | change).values(), ctypes.byref(handle)) == status
    assert handle.value is None
    library.tilewright_free(handle)
    assert library.tilewright_pack_f32(*good.values(), None) == Status.NULL_POINTER


def test_weights_serve_only_their_own_kind_of_product(library):
    x = np.ones((1, 1), "f")
    floats, integers = library.tilewright_matmul_packed_f32, library.tilewright_matmul_packed_u8s8
    with packed(library, x, 3) as quantised, packed(library, x.astype(np.int8)) as exact:
        assert floats(1, x, 1, exact, None, x, 1) == Status.WRONG_WEIGHTS
        assert integers(1, x, 1, quantised, x, 1) == Status.WRONG_WEIGHTS
    assert floats(1, x, 1, None, None, x, 1) == Status.NULL_POINTER


def test_statuses_match_the_header_and_have_names(exported, library):
    assert [exported.constant(status.name) for status in Status] == list(Status)
    names = [library.tilewright_status_string(code) for code in range(len(Status) + 1)]
    assert len(set(names)) == len(names)
    assert library.tilewright_status_string(Status.NO_MEMORY) == b"out of memory"
    assert library.tilewright_status_string(-1) == names[-1] == b"unknown status"
    assert library.tilewright_version().decode() == tw.__version__
