"""From matrices as C passes them to a job."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.matmul.job import Job, Matrix
from tilewright.backends.cpu.values import Int, Value, choose, item_bytes

ROW_MAJOR, COLUMN_MAJOR = 101, 102  # as in CBLAS


class Operand(NamedTuple):
    """Dense lines that start `stride` elements apart. They are rows, unless it is transposed."""

    dtype: str
    address: Value
    rows: Value
    columns: Value
    stride: Int
    is_transposed: Value | bool = False

    @property
    def line_length(self) -> Value:
        length: Value = choose(self.is_transposed, self.rows, self.columns)
        return length

    def describe(self, matrix: Matrix) -> None:
        item = item_bytes(self.dtype)
        matrix.set(
            address=self.address,
            row_stride=choose(self.is_transposed, item, self.stride * item),
            column_stride=choose(self.is_transposed, self.stride * item, item),
        )


def new_job(k: Builder, a: Operand, b: Operand, c: Operand) -> Job:
    """c = a @ b."""
    job = Job.on_stack(k)
    for operand, matrix in ((a, job.a), (b, job.b), (c, job.c)):
        operand.describe(matrix)
    job.set(m=a.rows, k=b.rows, n=b.columns, alpha=factor(k.value(1.0, "float64")))
    return job


def factor(value: Value) -> Value:
    """Alpha or beta, as a job holds it."""
    return value.astype("float64").view("int64")


def first_that_holds(k: Builder, conditions: Mapping[Any, Value]) -> Value:
    """The key of the first condition that holds, or 0."""
    code = k.value(0)
    for key, holds in reversed(list(conditions.items())):
        code = holds.select(key, code)
    return code
