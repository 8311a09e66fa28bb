"""The results of the entry points beyond BLAS: the header's `tilewright_status`."""

from enum import IntEnum

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.values import Value
from tilewright.interop.clib import libc


class Status(IntEnum):
    OK = 0
    NULL_POINTER = 1
    BAD_SIZE = 2
    BAD_STRIDE = 3
    BAD_OPTION = 4
    WRONG_WEIGHTS = 5
    TOO_DEEP = 6
    NO_MEMORY = 7


_MESSAGES = {
    Status.OK: "success",
    Status.NULL_POINTER: "a required pointer is null",
    Status.BAD_SIZE: "a size is negative",
    Status.BAD_STRIDE: "a leading dimension is smaller than the row or column that it spans",
    Status.BAD_OPTION: "an order, a precision or a thread count is out of range",
    Status.WRONG_WEIGHTS: "the weights were packed for another type of product",
    Status.TOO_DEEP: "k is so large that a sum could pass int32",
    Status.NO_MEMORY: "out of memory",
}


def describe(k: Builder, status: Value) -> Value:
    return libc.text_at(k, status, [_MESSAGES[each] for each in Status], "unknown status")


def refuse(k: Builder, status: Status, condition: Value) -> None:
    k.return_if(condition, status.value)
