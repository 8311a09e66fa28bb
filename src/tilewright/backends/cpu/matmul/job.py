"""What a caller fills in to ask for a product."""

from typing import Any, NamedTuple

from tilewright.backends.cpu.record import Record
from tilewright.backends.cpu.values import Int, Pointer, Value, item_bytes

ALGORITHMS = ("direct", "streaming", "inner", "blocked")
DIRECT, STREAMING, INNER, BLOCKED = range(1, 5)
AS_GIVEN, TRANSPOSED = 1, 2
MOST_PARTS = 64


def is_large(m: Any, n: Any, k: Any) -> Any:
    """Whether Python can afford to look for a better algorithm than the kernels'."""
    return m * n * k >= 1 << 25


class View(NamedTuple):
    """A matrix in memory. Strides are in bytes, and may be zero or negative."""

    start: Pointer
    row_stride: Int
    column_stride: Int

    def at(self, row: Int, column: Int) -> Pointer:
        offset = row * self.row_stride + column * self.column_stride
        return (self.start.view("int8") + offset).view(self.start.dtype)

    def moved(self, row: Int, column: Int) -> View:
        return self._replace(start=self.at(row, column))

    @property
    def has_dense_rows(self) -> Value:
        return self.start.k.value(self.column_stride).equals(item_bytes(self.start.dtype))

    @property
    def has_dense_columns(self) -> Value:
        return self.start.k.value(self.row_stride).equals(item_bytes(self.start.dtype))


class Matrix(Record):
    address: Value
    row_stride: Value
    column_stride: Value
    batch_strides: Value  # the address of one stride for each axis of the batch

    def view(self, dtype: str, offset: Int = 0) -> View:
        start = self.words.k.pointer(self.address + offset, dtype)
        return View(start, self.row_stride, self.column_stride)


class Settings(Record):
    """How a product is computed. The planner fills in zeros, and corrects what cannot work."""

    algorithm: Value
    orientation: Value  # TRANSPOSED computes the transposed result from the transposed operands
    threads: Value
    tile_rows: Value
    tile_columns: Value
    block_depth: Value
    group_columns: Value
    prefetch: Value  # bytes ahead
    tile_matrices: Value
    parts: Value  # of K
    cycles: Value  # that the cost model expects
    rows: Value  # this and `unroll` are compiled in, so the planner only reports them
    unroll: Value


class Job(Record):
    """c = activation(alpha * a @ b + beta * c + bias), for a [m, k] and b [k, n]."""

    status: Value  # as in every frame that the pool runs
    scratch: Value
    m: Value
    n: Value
    k: Value
    shortfall: Value  # of the batch's last matrix from that depth
    a: Matrix
    b: Matrix  # if it is packed, only the address and the batch's strides count
    c: Matrix
    bias: Matrix  # none, if its address is 0
    alpha: Value  # the bits of a float64
    beta: Value  # likewise
    axes: Value  # of the batch
    batch_sizes: Value  # an address
    # If not 0, the address of each matrix's first row in a and c, and then of the last one's end.
    groups: Value
    settings: Settings

    def matrices(self) -> Value:
        k = self.words.k
        count = k.variable(1)
        with k.loop(0, self.axes) as axis:
            count.value *= k.pointer(self.batch_sizes, "int64")[axis]
        return count.value

    def transpose(self) -> None:
        """Ask for the same result as c.T = b.T @ a.T."""
        size = Matrix.size()
        a, b, c, bias = (each.words.load(size) for each in (self.a, self.b, self.c, self.bias))
        for matrix, words in ((self.a, b), (self.b, a), (self.c, c), (self.bias, bias)):
            matrix.words.store(words.shuffle((0, 2, 1, 3)))
        self.set(m=self.n, n=self.m)
