"""The library's kernels, and which instruction set's object holds each of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.backends.cpu import scratch
from tilewright.backends.cpu.builder import Builder, Module
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul import driver, packing
from tilewright.backends.cpu.matmul.arithmetic import Arithmetic
from tilewright.backends.cpu.matmul.job import Job
from tilewright.backends.cpu.matmul.recipe import BYTES, PRECISIONS, Recipe, choose_arithmetic
from tilewright.backends.cpu.values import Pointer, Value

HANDLE_BYTES = scratch.ALIGNMENT  # that `Pack` leaves free before the matrix


@dataclass(frozen=True)
class Kernel:
    """`(pool, job)`, which returns 1 if there is no memory for the job."""

    a: str
    b: str
    is_packed: bool = False
    precision: str | None = None

    def arithmetic(self, isa: Isa) -> Arithmetic:
        return choose_arithmetic(isa, self.a, self.b, self.precision, self.is_packed)

    def symbol(self, isa: Isa) -> str:
        """Profilers and debuggers show it."""
        parts = type(self).__name__.lower(), self.a, "packed" * self.is_packed, self.b
        return "_".join(filter(None, (*parts, self.precision, isa.name)))

    def emit(self, k: Builder, pool: Pointer, words: Pointer) -> Value:
        raise NotImplementedError


class Multiply(Kernel):
    def emit(self, k: Builder, pool: Pointer, words: Pointer) -> Value:
        arithmetic, b = self.arithmetic(k.isa), None if self.is_packed else self.b
        recipe = Recipe(k.isa, arithmetic, self.a, b, arithmetic.result)
        return driver.multiply(k, recipe, pool, words)


class Pack(Kernel):
    """Lays out the job's b in new memory, and makes that the job's c."""

    def emit(self, k: Builder, pool: Pointer, words: Pointer) -> Value:
        job, arithmetic = Job(words), self.arithmetic(k.isa)
        size = k.value(packing.packed_bytes(arithmetic, job.k, job.n))
        block = scratch.allocate(k, HANDLE_BYTES + size)
        k.return_if(block.equals(0), 1)
        job.c.set(address=block + HANDLE_BYTES)
        job.c.view("int8").start.clear(size)  # kernels read the padding too
        failed = driver.pack(k, arithmetic, self.b, pool, words)
        with k.when(failed > 0):
            k.call("free", block)
        return failed


# In the order of the header's `tilewright_precision`.
WEIGHT_PRECISIONS = (None, *PRECISIONS)
PACK_FLOATS = [Pack("float32", "float32", True, each) for each in WEIGHT_PRECISIONS]
MULTIPLY_FLOATS = [Multiply("float32", "float32", True, each) for each in WEIGHT_PRECISIONS]
PACK_BYTES = Pack("int8", "int8", True)
KERNELS = (
    *(Multiply(dtype, dtype) for dtype in ("float32", "float64")),
    *(Multiply(a, "int8", is_packed) for a in BYTES for is_packed in (False, True)),
    *MULTIPLY_FLOATS,
    *PACK_FLOATS,
    PACK_BYTES,
)


def owner(kernel: Kernel, isa: Isa, isas: Sequence[Isa]) -> Isa:
    """The least of `isas`, which come best first, whose code for the kernel serves `isa` as well.

    An extension for one type, such as BF16, does nothing for the kernels of the others.
    """

    def shape(each: Isa) -> object:
        return kernel.arithmetic(each), each.lanes, each.registers, each.rows, each.l2_bytes

    usable = (each for each in reversed(isas) if set(each.features) <= set(isa.features))
    return next(each for each in usable if shape(each) == shape(isa))


def emit_kernels(isas: Sequence[Isa], module: Module) -> None:
    for kernel in KERNELS:
        if owner(kernel, module.isa, isas) == module.isa:
            module.define(kernel.symbol(module.isa), "int64* int64*", kernel.emit)
