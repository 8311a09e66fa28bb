"""What a sparse product's code is compiled for, and what it learns only when it runs.

Every product is `out[batch, rows, columns] = sparse @ dense[batch, depth, columns]`. The sparse
matrix is a sequence of lines, each a list of blocks. If its lines are rows, as in CSR, a line
gathers rows of `dense` into its own sums. If they are columns, as in CSC, a line scatters its own
rows of `dense` over the sums. Either way a line *holds* a few rows and *indexes* the others.
"""

from typing import NamedTuple

from tilewright.backends.activation import Activation
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.job import View
from tilewright.backends.cpu.record import Record
from tilewright.backends.cpu.values import Pointer, Value, item_bytes

BAD_INDEX, BAD_START, NO_MEMORY = range(1, 4)  # values of the status
PANEL_VECTORS = 4  # on Zen 3, 15% faster than eight: more of the panel stays in L1


class Variant(NamedTuple):
    """All that is compiled in: types and the storage format, but no size of an operand."""

    isa: Isa
    scatters: bool
    block: tuple[int, int]  # rows held, rows indexed
    index_type: str
    value_type: str
    dense_type: str
    out_type: str
    has_bias: bool
    activation: Activation | None

    @property
    def sum_type(self) -> str:
        return "float64" if self.out_type == "float64" else "float32"

    @property
    def lanes(self) -> int:
        return self.isa.lanes * 4 // item_bytes(self.sum_type)

    @property
    def tile_vectors(self) -> int:
        """The size of a register tile. The other half of the registers carry its operands."""
        return self.isa.registers // 2

    @property
    def widths(self) -> list[int]:
        """Of the panels that have a kernel. A tile grows tall first, which saves reads from L2."""
        vectors = min(max(self.tile_vectors // self.block[0], 2), PANEL_VECTORS)
        return [1 << power for power in range((vectors * self.lanes).bit_length())]


class BatchStrides(Record):
    """In bytes."""

    batch: Value
    row: Value
    column: Value

    def view(self, start: Pointer, batch: Value) -> View:
        first = (start.view("int8") + batch * self.batch).view(start.dtype)
        return View(first, self.row, self.column)


class SparseJob(Record):
    """What is the same in every call on operands of one shape."""

    lines: Value
    capacity: Value  # blocks that the arrays have room for
    indexed: Value  # every index is below this
    batches: Value
    columns: Value
    dense: BatchStrides
    out: BatchStrides  # its rows or its columns are dense
    bias: BatchStrides
    width: Value  # of a whole panel of columns
    parts: Value  # runs of lines, into which each panel's work is cut
    chunk: Value  # lines whose rows are held at once
    in_place: Value  # whether lines gather from `dense` where it lies
    held_offset: Value  # in bytes, within a slot
    slot_bytes: Value
    slots: Value  # of scratch memory: one for each tile, or else for each thread
    options: Value  # for the pool


class Call(Record):
    """The frame of one call: its status, and addresses."""

    status: Value
    scratch: Value
    starts: Value
    indices: Value
    values: Value
    dense: Value
    out: Value
    bias: Value
