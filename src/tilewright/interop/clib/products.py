"""The entry points beyond BLAS: packed weights and exact 8-bit products. See `tilewright.h`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.matmul.job import Job
from tilewright.backends.cpu.matmul.recipe import deepest_exact
from tilewright.backends.cpu.record import Record
from tilewright.backends.cpu.values import Int, Pointer, Value, item_bytes, maximum
from tilewright.interop.clib import libc
from tilewright.interop.clib.kernels import (
    HANDLE_BYTES,
    MULTIPLY_FLOATS,
    PACK_BYTES,
    PACK_FLOATS,
    Kernel,
    Multiply,
)
from tilewright.interop.clib.operands import COLUMN_MAJOR, ROW_MAJOR, Operand, new_job
from tilewright.interop.clib.runtime import Entry, Runtime
from tilewright.interop.clib.status import Status, refuse

_MOST_VALUES = 2.0**48  # more than any machine holds, and too few for a count of bytes to overflow
_PACKERS = (*PACK_FLOATS, PACK_BYTES)
_EXACT = _PACKERS.index(PACK_BYTES)


class Weights(Record):
    """What a handle points to. The packed matrix follows, at HANDLE_BYTES."""

    kind: Value  # the index of its packer, which for floats is its `tilewright_precision`
    k: Value
    n: Value

    @staticmethod
    def checked(k: Builder, handle: Pointer, is_exact: bool) -> Weights:
        refuse(k, Status.NULL_POINTER, handle.address.equals(0))
        weights = Weights(handle)
        refuse(k, Status.WRONG_WEIGHTS, weights.kind.equals(_EXACT) ^ is_exact)
        return weights

    @property
    def operand(self) -> Operand:
        return Operand("int8", self.words.address + HANDLE_BYTES, self.k, self.n, stride=0)


@dataclass(frozen=True)
class Products:
    runtime: Runtime

    def entries(self) -> dict[str, Entry]:
        size, matrix, handle = "int64", "int64 int64", "int64*"  # a matrix's address and stride
        b = f"{matrix} int32"  # and its order
        table = {
            "pack_f32": Entry(f"{size} {size} {b} int32 {handle}", self._pack_f32),
            "pack_s8": Entry(f"{size} {size} {b} {handle}", self._pack_s8),
            "free": Entry(handle, lambda k, weights: libc.call(k, "free", weights)),
            "matmul_packed_f32": Entry(
                f"{size} {matrix} {handle} int64 {matrix}", self._packed_f32
            ),
        }
        for name, dtype in (("u8s8", "uint8"), ("s8s8", "int8")):
            table[f"matmul_{name}"] = Entry(
                f"{size} {size} {size} {matrix} {b} {matrix}", partial(self._bytes, dtype)
            )
            table[f"matmul_packed_{name}"] = Entry(
                f"{size} {matrix} {handle} {matrix}", partial(self._packed_bytes, dtype)
            )
        return {f"tilewright_{name}": entry for name, entry in table.items()}

    def _pack_f32(self, k: Builder, *arguments: Any) -> None:
        depth, n, b, ldb, order, precision, out = arguments
        _clear(k, out)
        refuse(k, Status.BAD_OPTION, (precision < 0) | (precision >= len(PACK_FLOATS)))
        source = _checked(k, "float32", b, depth, n, ldb, order)
        self._pack(k, source, precision.astype("int64"), out)

    def _pack_s8(self, k: Builder, *arguments: Any) -> None:
        depth, n, b, ldb, order, out = arguments
        _clear(k, out)
        _check_depth(k, "int8", depth)  # the type of a that allows the most
        self._pack(k, _checked(k, "int8", b, depth, n, ldb, order), _EXACT, out)

    def _pack(self, k: Builder, b: Operand, kind: Int, out: Pointer) -> None:
        depth, n = (maximum(size, 1).astype("float64") for size in (b.rows, b.columns))
        refuse(k, Status.NO_MEMORY, depth * n > _MOST_VALUES)
        job = Job.on_stack(k)
        job.set(k=b.rows, n=b.columns)
        b.describe(job.b)
        self._run(k, job, *_PACKERS, which=kind)
        out[0] = job.c.address - HANDLE_BYTES
        Weights(k.pointer(out[0], "int64")).set(kind=kind, k=b.rows, n=b.columns)

    def _packed_f32(self, k: Builder, *arguments: Any) -> None:
        m, a, lda, handle, bias, c, ldc = arguments
        weights = Weights.checked(k, handle, is_exact=False)
        job = _checked_job(k, "float32", m, a, lda, weights.operand, c, ldc)
        job.bias.set(address=bias, column_stride=item_bytes("float32"))
        self._run(k, job, *MULTIPLY_FLOATS, which=weights.kind)

    def _packed_bytes(self, dtype: str, k: Builder, *arguments: Any) -> None:
        m, a, lda, handle, c, ldc = arguments
        weights = Weights.checked(k, handle, is_exact=True)
        _check_depth(k, dtype, weights.k)
        job = _checked_job(k, dtype, m, a, lda, weights.operand, c, ldc)
        self._run(k, job, Multiply(dtype, "int8", is_packed=True))

    def _bytes(self, dtype: str, k: Builder, *arguments: Any) -> None:
        m, n, depth, a, lda, b, ldb, order, c, ldc = arguments
        _check_depth(k, dtype, depth)
        right = _checked(k, "int8", b, depth, n, ldb, order)
        self._run(k, _checked_job(k, dtype, m, a, lda, right, c, ldc), Multiply(dtype, "int8"))

    def _run(self, k: Builder, job: Job, *choices: Kernel, which: Int = 0) -> None:
        refuse(k, Status.NO_MEMORY, self.runtime.run(k, job, *choices, which=which))


def _clear(k: Builder, out: Pointer) -> None:
    """After any failure the handle is null, and so safe to free."""
    refuse(k, Status.NULL_POINTER, out.address.equals(0))
    out[0] = 0


def _check_depth(k: Builder, a: str, depth: Value) -> None:
    refuse(k, Status.TOO_DEEP, depth > deepest_exact(a, "int8"))


def _checked(
    k: Builder,
    dtype: str,
    address: Value,
    rows: Value,
    columns: Value,
    stride: Value,
    order: Int = ROW_MAJOR,
) -> Operand:
    order = k.value(order, "int32")
    refuse(k, Status.BAD_OPTION, ~(order.equals(ROW_MAJOR) | order.equals(COLUMN_MAJOR)))
    operand = Operand(dtype, address, rows, columns, stride, order.equals(COLUMN_MAJOR))
    refuse(k, Status.BAD_SIZE, (rows < 0) | (columns < 0))
    refuse(k, Status.BAD_STRIDE, stride < operand.line_length)
    refuse(k, Status.NULL_POINTER, address.equals(0) & (rows > 0) & (columns > 0))
    return operand


def _checked_job(
    k: Builder, dtype: str, m: Value, a: Value, lda: Value, b: Operand, c: Value, ldc: Value
) -> Job:
    left = _checked(k, dtype, a, m, b.rows, lda)
    result = _checked(k, dtype if dtype == "float32" else "int32", c, m, b.columns, ldc)
    return new_job(k, left, b, result)
