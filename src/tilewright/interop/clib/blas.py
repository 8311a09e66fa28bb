"""`sgemm_`, `dgemm_` and their CBLAS forms, with the checks of the reference BLAS."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.values import Pointer, Value, maximum
from tilewright.interop.clib import libc
from tilewright.interop.clib.kernels import Multiply
from tilewright.interop.clib.operands import (
    COLUMN_MAJOR,
    ROW_MAJOR,
    Operand,
    factor,
    first_that_holds,
    new_job,
)
from tilewright.interop.clib.runtime import Entry, Runtime

NO_TRANSPOSE, TRANSPOSE, CONJUGATE_TRANSPOSE = 111, 112, 113
_LETTERS = {"n": NO_TRANSPOSE, "t": TRANSPOSE, "c": CONJUGATE_TRANSPOSE}
_LOWER_CASE = 0x20
_EXIT_STATUS = 255  # as from the reference's cblas_xerbla


class Call(NamedTuple):
    """GEMM's arguments for column-major matrices, or the position of each in a routine."""

    trans_a: Any
    trans_b: Any
    m: Any
    n: Any
    k: Any
    alpha: Any
    a: Any
    lda: Any
    b: Any
    ldb: Any
    beta: Any
    c: Any
    ldc: Any

    def transposed(self) -> Call:
        """Row-major matrices are the column-major ones of c.T = b.T @ a.T."""
        pairs = ("trans_a", "trans_b"), ("m", "n"), ("a", "b"), ("lda", "ldb")
        swapped = {new: getattr(self, old) for pair in pairs for new, old in (pair, pair[::-1])}
        return self._replace(**swapped)


_FORTRAN_POSITIONS, _CBLAS_POSITIONS = Call(*range(1, 14)), Call(*range(2, 15))


def entries(runtime: Runtime) -> dict[str, Entry]:
    table = {}
    for letter, dtype in (("s", "float32"), ("d", "float64")):
        matrices = f"{dtype} int64 int32 int64 int32 {dtype} int64 int32"
        table[f"cblas_{letter}gemm"] = Entry(
            "int32 " * 6 + matrices, partial(_cblas, runtime, f"cblas_{letter}gemm")
        )
        matrices = f"{dtype}* int64 int32* int64 int32* {dtype}* int64 int32*"
        table[f"{letter}gemm_"] = Entry(
            "int8* " * 2 + "int32* " * 3 + matrices, partial(_fortran, runtime, f"{letter}gemm")
        )
    return table


def _fortran(runtime: Runtime, routine: str, k: Builder, *arguments: Pointer | Value) -> None:
    """All but the matrices come by reference. The strings' hidden lengths are not needed."""
    call = _widened(*(each.load() if isinstance(each, Pointer) else each for each in arguments))

    def option(letter: Value) -> Value:
        return first_that_holds(
            k, {code: (letter | _LOWER_CASE).equals(ord(each)) for each, code in _LETTERS.items()}
        )

    call = call._replace(trans_a=option(call.trans_a), trans_b=option(call.trans_b))
    checks = _bad_options(call, _FORTRAN_POSITIONS) | _bad_sizes(call, _FORTRAN_POSITIONS)
    _check(k, checks, partial(_xerbla, k, routine.upper().ljust(6)))
    _multiply(k, runtime, routine, call)


def _cblas(runtime: Runtime, routine: str, k: Builder, order: Value, *arguments: Value) -> None:
    call, report = _widened(*arguments), partial(_cblas_xerbla, k, routine)
    is_row_major = order.equals(ROW_MAJOR)
    bad_order = {1: ~(is_row_major | order.equals(COLUMN_MAJOR))}
    _check(k, bad_order | _bad_options(call, _CBLAS_POSITIONS), report)
    call, positions = (
        Call._make(map(is_row_major.select, each.transposed(), each, strict=True))
        for each in (call, _CBLAS_POSITIONS)
    )
    _check(k, _bad_sizes(call, positions), report)
    _multiply(k, runtime, routine, call)


def _widened(*arguments: Value) -> Call:
    return Call._make(each if each.is_float else each.astype("int64") for each in arguments)


def _bad_options(call: Call, positions: Call) -> dict[Any, Value]:
    pairs = (positions.trans_a, call.trans_a), (positions.trans_b, call.trans_b)
    return {at: (code < NO_TRANSPOSE) | (code > CONJUGATE_TRANSPOSE) for at, code in pairs}


def _bad_sizes(call: Call, positions: Call) -> dict[Any, Value]:
    """In the order in which the reference looks."""
    b, a, c = _operands(call)
    return {
        positions.m: call.m < 0,
        positions.n: call.n < 0,
        positions.k: call.k < 0,
        positions.lda: call.lda < maximum(a.line_length, 1),
        positions.ldb: call.ldb < maximum(b.line_length, 1),
        positions.ldc: call.ldc < maximum(c.line_length, 1),
    }


def _operands(call: Call) -> tuple[Operand, Operand, Operand]:
    """Of c.T = b.T @ a.T, whose result has the dense rows that kernels prefer."""
    dtype = call.alpha.dtype
    return (
        Operand(dtype, call.b, call.n, call.k, call.ldb, call.trans_b > NO_TRANSPOSE),
        Operand(dtype, call.a, call.k, call.m, call.lda, call.trans_a > NO_TRANSPOSE),
        Operand(dtype, call.c, call.n, call.m, call.ldc),
    )


def _multiply(k: Builder, runtime: Runtime, routine: str, call: Call) -> None:
    adds_nothing = call.alpha.equals(0) | call.k.equals(0)
    k.return_if(call.m.equals(0) | call.n.equals(0) | adds_nothing & call.beta.equals(1))
    job = new_job(k, *_operands(call))
    # An empty sum is left out too, even if alpha is infinite.
    job.set(alpha=factor(adds_nothing.select(0, call.alpha)), beta=factor(call.beta))
    with k.when(runtime.run(k, job, Multiply(call.alpha.dtype, call.alpha.dtype))):
        libc.complain(k, f"{routine} ran out of memory")
        libc.call(k, "abort")  # BLAS has no way to say that c is wrong


def _check(k: Builder, failures: Mapping[Any, Value], report: Callable[[Value], None]) -> None:
    position = first_that_holds(k, failures)
    with k.when(position > 0):
        report(position)
    k.return_if(position > 0)


# The handlers are looked for and not defined, so that preloading the library does not take them
# away from the rest of another BLAS.


def _cblas_xerbla(k: Builder, routine: str, position: Value) -> None:
    with k.either(libc.has_function(k, "cblas_xerbla", 3)) as (found, missing):
        with found:
            # While the reference's flag is set, handlers swap the numbers of a's and b's sizes.
            swaps = libc.optional_variable(k, "RowMajorStrg", "int32")
            with k.when(~swaps.address.equals(0)):
                swaps[0] = 0
            libc.call(k, "cblas_xerbla", position, routine, "")
        with missing:
            _xerbla(k, routine, position)


def _xerbla(k: Builder, routine: str, position: Value) -> None:
    with k.either(libc.has_function(k, "xerbla_", 3)) as (found, missing):
        with found:
            info = k.stack("int32", 1)
            info[0] = position.astype("int32")
            libc.call(k, "xerbla_", routine, info, len(routine))
        with missing:
            libc.complain(k, f"parameter %ld to {routine.strip()} has an illegal value", position)
            libc.call(k, "exit", _EXIT_STATUS)
