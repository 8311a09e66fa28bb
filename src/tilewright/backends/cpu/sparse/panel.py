"""A tile of a sparse product: one panel of dense columns against one run of lines."""

from tilewright.backends.cpu.activation import activate
from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.matmul.job import View
from tilewright.backends.cpu.matmul.staging import Target, stage
from tilewright.backends.cpu.sparse.job import Call, SparseJob, Variant
from tilewright.backends.cpu.sparse.lines import LineLoops
from tilewright.backends.cpu.values import (
    Int,
    Pointer,
    Value,
    ceil_div,
    item_bytes,
    maximum,
    minimum,
)

LINE_COST = 8  # of starting a line and storing its sums, in blocks


class PanelTile:
    """A few neighbouring columns of the dense operand and of the result."""

    def __init__(
        self, k: Builder, variant: Variant, call: Call, job: SparseJob, number: Value
    ) -> None:
        self.k, self.variant, self.call, self.job, self.number = k, variant, call, job, number
        panels = ceil_div(job.columns, job.width)
        batch, start = number // panels, number % panels * job.width
        self.count = minimum(job.columns - start, job.width)
        # The last panel takes the narrowest kernel that covers it, of those that take any stride.
        self.width = job.width
        for width in variant.widths[:0:-1]:
            self.width = (self.count <= width).select(minimum(job.width, width), self.width)
        # In place it has no padding to run into, so it backs up over columns that it won't store.
        self.overlap = job.in_place * (self.width - self.count)
        self.indexed_rows = job.indexed * variant.block[1]
        self.dense, self.out, self.bias = (
            strides.view(k.pointer(address, dtype), batch).moved(0, start)
            for strides, address, dtype in (
                (job.dense, call.dense, variant.dense_type),
                (job.out, call.out, variant.out_type),
                (job.bias, call.bias, variant.sum_type),
            )
        )

    def gather(self, part: Value, slot: Value, is_first: Value) -> None:
        """Each thread keeps the dense panel in its own cache, and finishes a chunk at a time."""
        k, job, height = self.k, self.job, self.variant.block[0]
        staged_panel, staged, sums = self._slot(slot)
        in_place = job.in_place > 0
        with k.when(~in_place & ((is_first > 0) | ~staged_panel[0].equals(self.number))):
            self._stage(0, self.indexed_rows, staged)
            staged_panel[0] = self.number
        start = in_place.select(self.dense.at(0, -self.overlap).address, staged.address)
        stride = in_place.select(self.dense.row_stride, self._view(staged).row_stride)
        dense = self._view(staged)._replace(start=k.pointer(start, sums.dtype), row_stride=stride)
        with k.blocks(self._first_line(part), self._first_line(part + 1), job.chunk) as (line, n):
            self._begin(line * height, n * height, sums)
            self._multiply(line, n, sums, dense)
            self._finish(line * height, n * height, sums)

    def scatter(self, part: Value, slot: Value) -> None:
        """A panel that is cut into parts has a set of sums for each, which `merge` adds up."""
        k, job, height = self.k, self.job, self.variant.block[0]
        is_whole = job.parts.equals(1)
        _, sums, dense = self._slot(slot)
        self._begin(0, self.indexed_rows, sums, with_bias=part.equals(0))
        with k.blocks(self._first_line(part), self._first_line(part + 1), job.chunk) as (line, n):
            self._stage(line * height, n * height, dense)
            self._multiply(line, n, dense, self._view(sums))
        with k.when(is_whole):
            self._finish(0, self.indexed_rows, sums)

    def merge(self) -> None:
        k, lanes, first = self.k, self.variant.lanes, self.number * self.job.parts
        _, sums, _ = self._slot(first)
        with k.loop(1, self.job.parts) as part:
            _, more, _ = self._slot(first + part)
            with k.loop(0, self.indexed_rows * self.width, lanes) as at:
                (sums + at).store((sums + at).load(lanes) + (more + at).load(lanes))
        self._finish(0, self.indexed_rows, sums)

    def _slot(self, number: Value) -> tuple[Pointer, Pointer, Pointer]:
        """Scratch memory: one word, the indexed rows and the held rows, each in whole vectors."""
        k, dtype = self.k, self.variant.sum_type
        start = self.call.scratch + number * self.job.slot_bytes
        indexed, held = start + CACHE_LINE, start + self.job.held_offset
        return k.pointer(start, "int64"), k.pointer(indexed, dtype), k.pointer(held, dtype)

    def _first_line(self, part: Value) -> Value:
        """Found by bisection, so that parts have equal work.

        Whatever the starts hold, a bisection's result never falls as its target rises, so the
        parts always cover each line once.
        """
        k, job = self.k, self.job
        starts = k.pointer(self.call.starts, self.variant.index_type)

        def work_before(line: Value) -> Value:
            blocks: Value = minimum(maximum(starts[line].astype("int64"), 0), job.capacity)
            return blocks + line * LINE_COST

        target = work_before(job.lines) * part // job.parts
        low = k.variable(part.equals(job.parts).select(job.lines, 0))
        high = k.variable(part.equals(0).select(0, job.lines))
        with k.repeat() as leave_if:
            leave_if(low.value >= high.value)
            middle = (low.value + high.value) >> 1
            is_early = work_before(middle) < target
            low.value = is_early.select(middle + 1, low.value)
            high.value = is_early.select(high.value, middle)
        return low.value

    def _multiply(self, first: Value, count: Value, held: Pointer, indexed: View) -> None:
        arguments = self.call.words, self.job.words, first, count, held, indexed
        for width in self.variant.widths:
            with self.k.when(self.width.equals(width)):
                self.k.outline(_lines, self.variant, width, *arguments)

    def _stage(self, row: Int, rows: Value, panel: Pointer) -> None:
        with self.k.when(self.count < self.width):  # stale denormals in the padding would be slow
            panel.clear(rows * self.width)
        self.k.outline(_copy, self.dense.moved(row, 0), self._view(panel), rows, self.count)

    def _begin(self, row: Int, rows: Value, sums: Pointer, with_bias: Value | bool = True) -> None:
        sums.clear(rows * self.width)
        if self.variant.has_bias:
            with self.k.when(with_bias):
                self.k.outline(_copy, self.bias.moved(row, 0), self._view(sums), rows, self.count)

    def _finish(self, row: Int, rows: Value, sums: Pointer) -> None:
        if activation := self.variant.activation:
            lanes = self.variant.lanes
            with self.k.loop(0, rows * self.width, lanes) as at:
                (sums + at).store(activate(activation, (sums + at).load(lanes)))
        self.k.outline(_copy, self._view(sums), self.out.moved(row, 0), rows, self.count)

    def _view(self, panel: Pointer) -> View:
        item = item_bytes(panel.dtype)
        return View(panel + self.overlap, self.width * item, item)


def _lines(
    k: Builder,
    variant: Variant,
    width: int,
    call: Pointer,
    job: Pointer,
    first: Value,
    count: Value,
    held: Pointer,
    indexed: View,
) -> None:
    LineLoops(k, variant, width, Call(call), SparseJob(job), indexed).emit(first, count, held)


def _copy(k: Builder, source: View, target: View, rows: Value, columns: Value) -> None:
    """`stage`, for a target that has no padding, and whose rows or columns are dense."""

    def is_flat(view: View) -> Value:
        return view.has_dense_rows & (columns * view.column_stride).equals(view.row_stride)

    def turned(view: View) -> View:
        strides = view.row_stride, view.column_stride
        return View(view.start, turn.select(*strides[::-1]), turn.select(*strides))

    # Rows are made dense, and as long as they can be.
    turn = ~target.has_dense_rows | (columns.equals(1) & target.has_dense_columns)
    flat = is_flat(source) & is_flat(target)
    height = flat.select(1, turn.select(columns, rows))
    length = flat.select(rows * columns, turn.select(rows, columns))
    source, target = turned(source), turned(target)
    whole = length - length % k.lanes_of(target.start.dtype)
    with k.when(whole > 0):
        stage(source, height, whole, Target(target.start, target.row_stride))
    with k.when(whole < length), k.loop(0, height) as row, k.loop(whole, length) as column:
        target.at(row, column).store(source.at(row, column).load().astype(target.start.dtype))
