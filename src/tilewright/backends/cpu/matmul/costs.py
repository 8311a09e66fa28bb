"""The cost model: the cycles that one core needs for a tile, by each algorithm.

Costs only have to rank the candidates, so a few constants will do. They were set on Zen 3.
"""

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.matmul import inner
from tilewright.backends.cpu.matmul.job import BLOCKED, DIRECT, INNER, STREAMING, Job, View
from tilewright.backends.cpu.matmul.recipe import Recipe
from tilewright.backends.cpu.matmul.tile import Route
from tilewright.backends.cpu.values import (
    Int,
    Operand,
    Pointer,
    Value,
    ceil_div,
    item_bytes,
    maximum,
    minimum,
)

L1_BYTES, L1_WAYS = 32 << 10, 8
L3_BYTES = 32 << 20
INNER_BYTES = 16 << 10  # of a row in one block
NEVER = 1 << 62

FAR_BYTES_PER_CYCLE = 12  # from beyond L2
LATENCY = 4  # of a dot step: a tile with few sums cannot go faster
CALL = 60  # to start a strip
STORE = 1.5  # to add a vector of sums to those in memory
RESTART = 40  # of the hardware's prefetching, on each piece of a row
CONTENDED = 120  # for a row of the result in which two threads meet
# For a vector of an operand that is copied: from dense rows, from dense columns, from neither.
COPY, TRANSPOSE, GATHER = 3.0, 4.5, 12.0


def block_depth(recipe: Recipe, job: Job, algorithm: int) -> Int:
    if algorithm == STREAMING:
        # Rows of b to read side by side. Many spare the sums, but memory cannot stream as many
        # as L3 can, and they may crowd one cache set.
        is_huge = job.k * job.n * item_bytes(recipe.b or "int8") > L3_BYTES
        depth: Int = (is_huge & (job.m <= 8)).select(16, 32)
        for apart in (2, 1):  # rows, after which the same set comes round again
            offset = (apart * job.b.row_stride + CACHE_LINE // 2) & (L1_BYTES // L1_WAYS - 1)
            is_crowded = (offset < CACHE_LINE) & (abs(job.b.row_stride) > CACHE_LINE)
            depth = is_crowded.select(apart * L1_WAYS, depth)
        return depth
    if algorithm == INNER:
        return INNER_BYTES // item_bytes(recipe.arithmetic.result)
    if algorithm == DIRECT:  # as many rows of b as stay in L1, within reason
        fitting = 3 * L1_BYTES // 4 // maximum(abs(job.b.row_stride), 1)
        rows: Int = minimum(maximum(fitting, 128), recipe.arithmetic.max_depth)
        return rows
    return recipe.arithmetic.max_depth


def group_bytes(recipe: Recipe, algorithm: int) -> int:
    """Of the panels that all of a tile's strips read before any reads more."""
    if algorithm in (STREAMING, INNER):
        return L1_BYTES // 2 if algorithm == STREAMING else 2 * L1_BYTES
    return recipe.isa.l2_bytes // (2 if recipe.b else 4)  # a packed group's successor comes in too


def cycles(k: Builder, recipe: Recipe, words: Pointer, algorithm: int, m: Value, n: Value) -> Value:
    """To compute m rows by n columns of the job's result."""
    tile = _Tile(k, recipe, Job(words), algorithm, m, n)
    total = tile.with_right_operand(tile.products()) + tile.restarts()
    total += tile.left_operand() + tile.result()
    bounded: Value = minimum(total, NEVER / 16)
    return bounded.astype("int64")


def _real(number: Value) -> Value:
    return number.astype("float64")


def _when(condition: Value, cost: Operand, otherwise: Operand = 0.0) -> Value:
    return condition.select(condition.k.value(cost, "float64"), otherwise)


def _copy(source: View, rows: Value, columns: Value, lanes: int) -> Value:
    """What `stage` takes. Columns that do not fill a vector are gathered."""
    whole, rest = _real(columns // lanes), _real(columns % lanes) / lanes
    strided = whole * _when(source.has_dense_columns, TRANSPOSE, GATHER) + rest * GATHER
    return rows * _when(source.has_dense_rows, _real(ceil_div(columns, lanes)) * COPY, strided)


class _Tile:
    def __init__(
        self, k: Builder, recipe: Recipe, job: Job, algorithm: int, m: Value, n: Value
    ) -> None:
        self.recipe, self.job, self.algorithm, self.m, self.n = recipe, job, algorithm, m, n
        self.arithmetic, self.lanes = recipe.arithmetic, recipe.arithmetic.layout.lanes
        self.route, self.b = Route.of(k, recipe, job, algorithm), job.b.view(recipe.b or "int8")
        self.rows, self.depth, self.vectors = map(_real, (m, job.k, ceil_div(n, self.lanes)))
        self.blocks = _real(ceil_div(job.k, block_depth(recipe, job, algorithm)))
        bits = 8 * item_bytes(recipe.b) if recipe.b else self.arithmetic.layout.format.bits
        self.column_bytes = self.depth * (bits / 8)
        self.b_is_far = _real(job.n) * self.column_bytes > recipe.isa.l2_bytes

    def products(self) -> Value:
        """In the register tiles, if the operands are at hand."""
        recipe, dot, rows, n = self.recipe, self.arithmetic.dot, self.rows, self.n
        if self.algorithm == INNER:
            strips = _real(ceil_div(self.m, inner.height(recipe.isa)))
            step = maximum(rows * (inner.WIDTH * dot.cycles * 1.1), strips * LATENCY)
            steps, folding = _real(ceil_div(self.job.k, self.lanes)), rows * 8 + strips * 12
            work = _real(ceil_div(n, inner.WIDTH)) * (steps * step + folding * self.blocks)
        else:
            microkernel = recipe.microkernel()
            strips = _real(ceil_div(self.m, microkernel.height))
            tiles = _real(ceil_div(n, self.lanes * microkernel.width(2)))
            step = maximum(rows * self.vectors * dot.cycles, strips * tiles * LATENCY)
            stores = rows * (self.vectors * STORE + _when(n % self.lanes > 0, 3.0))
            work = self.depth / dot.depth * step + stores * self.blocks
        groups = _real(n) * self.column_bytes / group_bytes(recipe, self.algorithm)
        total: Value = work + strips * (self.blocks + groups) * CALL
        return total

    def with_right_operand(self, work: Value) -> Value:
        """Packing b takes time of its own. Reading it in place mostly overlaps the products."""
        recipe, l2_bytes = self.recipe, self.recipe.isa.l2_bytes
        fetch = _real(self.n) * self.column_bytes / FAR_BYTES_PER_CYCLE
        fetch = _when(self.b_is_far, fetch)
        if self.algorithm == BLOCKED and recipe.b:
            vectors = self.vectors * self.depth
            copying: Value = (
                maximum(_copy(self.b, self.depth, self.n, self.lanes), fetch) + fetch / 3
            )
            return work + copying + vectors * self.arithmetic.encode_cycles
        total: Value = maximum(work, fetch) + minimum(work, fetch) / 5
        if self.algorithm == DIRECT:  # each strip walks down b, which is slow unless it is compact
            height = minimum(self.job.k, block_depth(recipe, self.job, DIRECT))
            span = _real(height) * _real(abs(self.job.b.row_stride))
            is_short = height <= block_depth(recipe, self.job, STREAMING) * 3 // 2
            is_short &= self.m <= 8 * recipe.microkernel().height  # more strips repay packing
            is_near = (span <= L1_BYTES) | is_short | (span <= l2_bytes / 2) & self.m.equals(1)
            return total * _when(is_near, 1.0, _when(span <= l2_bytes / 2, 1.3, 2.0))
        if self.algorithm in (STREAMING, INNER):  # these revisit the sums, or the rows
            kept = self.rows * (_real(self.n) if self.algorithm == STREAMING else self.depth)
            return total * _when(kept * item_bytes(self.arithmetic.result) > l2_bytes, 1.3, 1.0)
        return total

    def restarts(self) -> Operand:
        """Of the hardware's prefetching, where the tile takes only pieces of b's rows."""
        is_cut = (self.n < self.job.n) & self.b.has_dense_rows
        return _when(self.b_is_far & is_cut, self.depth * RESTART) if self.recipe.b else 0.0

    def left_operand(self) -> Value:
        recipe, a = self.recipe, self.job.a.view(self.recipe.a)
        each = self.depth / self.lanes * self.arithmetic.encode_cycles + self.blocks * 4
        encoding = _copy(a, self.rows, self.job.k, self.lanes) + self.rows * each
        row_bytes = self.depth * item_bytes(recipe.a)
        restarts = (self.blocks - 1) * RESTART
        is_far = _real(self.job.m) * row_bytes > recipe.isa.l2_bytes
        fetch = _when(is_far, self.rows * (row_bytes / FAR_BYTES_PER_CYCLE / 3 + restarts))
        return _when(~self.route.a_in_place, encoding) + fetch

    def result(self) -> Value:
        job, is_dense = self.job, self.job.c.view(self.recipe.c).has_dense_rows
        copying = _when(~self.route.sums_in_c, self.vectors * _when(is_dense, 2.0, 2 * GATHER) + 10)
        visits = _when(self.route.sums_in_c, self.blocks, 1.0)
        meetings = _when(
            is_dense, _when(self.n < job.n, self.rows), _when(self.m < job.m, _real(self.n))
        )
        return self.rows * copying + meetings * visits * CONTENDED
