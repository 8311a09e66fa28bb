"""Aligned temporary memory, kept between calls. It is generated code, so C callers have it too."""

import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.values import Int, Pointer, Value, round_up
from tilewright.hardware.memory import HUGE_PAGE

KEPT_BYTES = 256 << 20  # a larger block is returned to the system after its call
ALIGNMENT = 128  # a block's size lies that far before what its borrower sees


def allocate(k: Builder, size: Value) -> Value:
    """The address of new memory, or 0."""
    huge, result = size >= HUGE_PAGE, k.stack("int64", 1)
    alignment = huge.select(HUGE_PAGE, ALIGNMENT)
    size = round_up(size, alignment)
    failed = k.call("posix_memalign", result, alignment, size, returns=("int32", 1)) > 0
    if sys.platform == "linux":
        with k.when(huge & ~failed):
            advice = k.value(mmap.MADV_HUGEPAGE, "int32")
            k.call("madvise", result[0], size, advice, returns=("int32", 1))
    return failed.select(0, result[0])


@contextmanager
def borrowed(k: Builder, shelf: Pointer, slots: int, size: Value) -> Iterator[Value]:
    """Yields the address of `size` bytes. The body is skipped if there is no such memory."""
    block = k.variable(0)
    with k.when(size > 0):
        block.value = k.outline(_take, shelf, slots, size)
    with k.when(size.equals(0) | ~block.value.equals(0)):
        yield block.value + ALIGNMENT
    with k.when(~block.value.equals(0)):
        k.outline(_put_back, shelf, slots, block.value)


def _take(k: Builder, shelf: Pointer, slots: int, size: Value) -> Int:
    block = k.variable(0)
    with k.loop(0, slots) as slot, k.when(block.value.equals(0)):
        block.value = (shelf + slot).atomic("xchg", 0)
    with k.when(~block.value.equals(0)):
        k.return_if(k.pointer(block.value, "int64")[0] >= size, block.value)
        k.call("free", block.value)
    fresh = allocate(k, size + ALIGNMENT)
    with k.when(~fresh.equals(0)):
        k.pointer(fresh, "int64")[0] = size
    return fresh


def _put_back(k: Builder, shelf: Pointer, slots: int, block: Value) -> None:
    with k.when(k.pointer(block, "int64")[0] <= KEPT_BYTES), k.loop(0, slots) as slot:
        k.return_if((shelf + slot).replace(k.value(0), block))
    k.call("free", block)
