"""The four BLAS routines, against NumPy and against the reference BLAS's own testers."""

import platform
import re
from pathlib import Path

import numpy as np
import pytest
from c_library import run
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import arranged, assert_product, depths, sizes, values, wide
from support import require_tool

TESTERS = Path(f"/usr/lib/{platform.machine()}-linux-gnu/blas")  # Debian's libblas-test
ROW_MAJOR, COLUMN_MAJOR = 101, 102
CODES = {"n": 111, "t": 112, "c": 113}
routines = pytest.mark.parametrize(
    ("letter", "dtype"), [("s", np.float32), ("d", np.float64)], ids=["s", "d"]
)


def padded(matrix, is_column_major):
    """The same values in lines with gaps between them, and the leading dimension."""
    lines = arranged(matrix.T if is_column_major else matrix, "padded")
    return lines.T if is_column_major else lines, lines.shape[1] + 3


def gemm(library, letter, interface, options, alpha, a, b, beta, c):
    (m, k), n, by_columns = a.shape, b.shape[1], interface != ROW_MAJOR
    (a, lda), (b, ldb), (c, ldc) = (
        padded(matrix, by_columns == (option in "Nn"))
        for matrix, option in zip((a, b, c), (*options, "n"), strict=True)
    )
    if interface == "fortran":
        m, n, k, lda, ldb, ldc = (np.array(each, np.int32) for each in (m, n, k, lda, ldb, ldc))
        alpha, beta = np.array(alpha, c.dtype), np.array(beta, c.dtype)
        routine, first = f"{letter}gemm_", [option.encode() for option in options]
    else:
        routine = f"cblas_{letter}gemm"
        first = [interface, *(CODES[option.lower()] for option in options)]
    getattr(library, routine)(*first, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)
    result = c.copy()
    c[...] = 77
    assert (c.base == 77).all(), "the gaps were written"
    return result


@routines
def test_any_shape_order_and_factors(library, letter, dtype):
    factors = st.sampled_from([0.0, 1.0, -1.5])

    @settings(max_examples=120)
    @given(
        st.tuples(sizes, sizes, depths),
        st.sampled_from(["fortran", ROW_MAJOR, COLUMN_MAJOR]),
        st.text("NTCntc", min_size=2, max_size=2),
        st.tuples(factors, factors),
    )
    def check(shape, interface, options, scales):
        (m, n, k), (alpha, beta) = shape, scales
        a, b, c = values((m, k), dtype), values((k, n), dtype, 1), values((m, n), dtype, 2)
        result = gemm(library, letter, interface, options, alpha, a, b, beta, c)
        assert_product(result, a, b, beta * wide(c), alpha)

    check()


@routines
def test_terms_with_a_factor_of_zero_are_left_out(library, letter, dtype):
    def product(*arguments):
        return gemm(library, letter, ROW_MAJOR, "nn", *arguments)

    a, b, c = values((17, 5), dtype), values((5, 33), dtype), values((17, 33), dtype)
    assert_product(product(2, a, b, 0, c * np.nan), a, b, factor=2)
    np.testing.assert_array_equal(product(0, a * np.nan, b, 2, c), 2 * c)
    np.testing.assert_array_equal(product(0, a * np.nan, b, 0, c * np.nan), 0)
    np.testing.assert_array_equal(product(np.inf, a[:, :0], b[:0], 2, c), 2 * c)


@routines
def test_quick_returns_touch_no_memory(library, letter, dtype):
    routine, start = getattr(library, f"cblas_{letter}gemm"), (COLUMN_MAJOR, 111, 111)
    for m, n, k, alpha, beta in [
        (0, 4, 4, 1, 0),
        (4, 0, 4, 1, 0),
        (4, 4, 0, 1, 1),
        (4, 4, 4, 0, 1),
    ]:
        routine(*start, m, n, k, alpha, None, 4, None, 4, beta, None, 4)
    c = np.ones((4, 4), dtype)
    routine(*start, 4, 4, 4, 0, None, 4, None, 4, 3, c, 4)
    np.testing.assert_array_equal(c, 3)


def test_offsets_beyond_32_bits(library):
    stride = 1 << 30
    whole = np.zeros(2 * stride + 8, np.float32)  # its pages are never touched
    a = np.lib.stride_tricks.as_strided(whole, (3, 8), (4 * stride, 4))
    a[...], b, c = values((3, 8), "f"), values((8, 5), "f"), np.empty((3, 5), "f")
    library.cblas_sgemm(ROW_MAJOR, 111, 111, 3, 5, 8, 1, a, stride, b, 5, 0, c, 5)
    assert_product(c, a, b)


@pytest.mark.parametrize("isa", ["", "portable"], ids=["best", "portable"])
@pytest.mark.parametrize("letter", "sd")
@pytest.mark.parametrize(
    ("tester", "script", "symbol", "verdicts"),
    [
        ("xblat3{}", "{}blat3.in", "{}gemm_", ["TESTS OF ERROR-EXITS", "COMPUTATIONAL TESTS"]),
        (
            "x{}cblat3",
            "{}in3",
            "cblas_{}gemm",
            ["TESTS OF ERROR-EXITS", "COLUMN-MAJOR", "ROW-MAJOR"],
        ),
    ],
    ids=["fortran", "cblas"],
)
def test_the_reference_testers_pass(
    exported, tmp_path, isa, letter, tester, script, symbol, verdicts
):
    tester = require_tool(str(TESTERS / tester.format(letter)))
    script = (TESTERS / script.format(letter)).read_text()
    script = script.replace("0 1 2 3 5 9 ", "0 1 2 7 17 35 ")  # wider than a register tile
    done = run(
        tester,
        stdin=re.sub(r"(?<!gemm)(?<!GEMM)\b +T PUT", lambda m: m[0].replace("T P", "F P"), script),
        cwd=tmp_path,
        LD_LIBRARY_PATH=f"{exported.path.parent}:{TESTERS}",  # LD_PRELOAD cannot hold a space
        LD_PRELOAD=exported.path.name,
        LD_DEBUG="bindings",
        TILEWRIGHT_ISA=isa,
    )
    # The testers exit with 0 whatever they find, and would pass just as well without us.
    report = done.stdout + "".join(path.read_text() for path in tmp_path.glob("*.out"))
    for verdict in verdicts:
        assert re.search(rf"{letter}gemm +PASSED THE {verdict}", report, re.IGNORECASE), report
    assert "***" not in report
    bound = rf"file {tester} .* to {re.escape(str(exported.path))} .*`{symbol.format(letter)}'"
    assert re.search(bound, done.stderr)


# What tests/interop/clib/programs/illegal.c reports for each of its calls.
POSITIONS = [1, 2, 3, 4, 5, 6, 9, 11, 14, 4, 9, 1, 2, 3, 4, 5, 6, 9, 11, 14, 5, 11]


def test_a_program_s_cblas_xerbla_learns_the_position(exported, tmp_path):
    lines = run(exported.build("illegal.c", tmp_path, "-DC_HANDLER", "-DHANDLER")).stdout
    assert lines.splitlines() == [
        *(f"cblas_xerbla cblas_dgemm {position}" for position in POSITIONS),
        "xerbla_ 'SGEMM ' 2",
    ]


def test_xerbla_alone_hears_of_cblas_too(exported, tmp_path):
    lines = run(exported.build("illegal.c", tmp_path, "-DHANDLER")).stdout.splitlines()
    assert lines[:-1] == [f"xerbla_ 'cblas_dgemm' {position}" for position in POSITIONS]


def test_without_a_handler_the_program_ends(exported, tmp_path):
    done = run(exported.build("illegal.c", tmp_path), status=255)
    assert done.stderr == "tilewright: parameter 1 to cblas_dgemm has an illegal value\n"
