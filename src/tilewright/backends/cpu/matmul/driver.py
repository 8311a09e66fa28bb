"""The library's two operations, from a filled-in job to the thread pool."""

from collections.abc import Callable
from typing import Any

from tilewright.backends.cpu import walker
from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.matmul import inner, packing, parts, planner
from tilewright.backends.cpu.matmul.arithmetic import Arithmetic
from tilewright.backends.cpu.matmul.job import INNER, Job, Matrix
from tilewright.backends.cpu.matmul.packing import Block
from tilewright.backends.cpu.matmul.parts import Parts
from tilewright.backends.cpu.matmul.recipe import Recipe
from tilewright.backends.cpu.matmul.tile import Buffers, LibraryNest, Operands
from tilewright.backends.cpu.nest import Span
from tilewright.backends.cpu.scratch import borrowed
from tilewright.backends.cpu.values import (
    Int,
    Pointer,
    Value,
    ceil_div,
    item_bytes,
    minimum,
)

PACK_COLUMNS = 256  # in a tile
SERIAL_PACK = 1 << 16  # values that are not worth sharing between threads


def prepare(k: Builder, recipe: Recipe, pool: Pointer, words: Pointer, spare: Pointer) -> None:
    """Simplify a job that is not empty, and plan it. `spare` has room for its `Parts`."""
    job = Job(words)
    job.set(k=job.alpha.view("float64").equals(0).select(0, job.k))
    job.set(alpha=job.k.equals(0).select(0, job.alpha))  # an empty sum is 0, even times infinity
    _merge_batch_into_rows(k, job)
    if parts.can_cut(recipe):
        parts.cut(k, recipe, job, Parts(spare))
    else:
        job.settings.set(parts=1)
    # The stride of an axis of one element is never used, so it may as well be the dense one.
    sides = (
        (job.a, recipe.a, job.m, job.k),
        (job.b, recipe.b, job.k, job.n),
        (job.c, recipe.c, job.m, job.n),
    )
    for matrix, dtype, rows, columns in sides:
        size = item_bytes(dtype or "int8")
        matrix.set(
            row_stride=((rows > 1) | ~job.groups.equals(0)).select(matrix.row_stride, size),
            column_stride=(columns > 1).select(matrix.column_stride, size),
        )
    k.outline(planner.plan, recipe, words, pool[walker.THREAD_COUNT])


def multiply(k: Builder, recipe: Recipe, pool: Pointer, words: Pointer) -> Value:
    """Compute a job, which is changed. Returns 1 if there is no memory for it."""
    job = Job(words)
    k.return_if(job.m.equals(0) | job.n.equals(0) | job.matrices().equals(0))
    cut, settings = Parts(k.stack("int64", Parts.size())), job.settings
    k.outline(prepare, recipe, pool, words, cut.words)
    tiles = ceil_div(job.m, settings.tile_rows) * ceil_div(job.n, settings.tile_columns)
    tiles *= ceil_div(job.matrices(), settings.tile_matrices)
    work = _multiply_tile, tiles, settings.threads > 1, Buffers.offsets(k, recipe, job)[-1]
    if not parts.can_cut(recipe):
        return _run(k, pool, job, recipe, *work)
    is_cut, failed = settings.parts > 1, k.variable(1)
    size = is_cut.select(cut.count * cut.c_stride, 0)
    with borrowed(k, pool + walker.SPARE_ARENAS, walker.APART, size) as sums:
        job.c.set(address=is_cut.select(sums, job.c.address))
        failed.value = _run(k, pool, job, recipe, *work)
        with k.when(is_cut & failed.value.equals(0)):
            k.outline(parts.add_up, recipe, cut.words, sums)
    return failed.value


def pack(k: Builder, arithmetic: Arithmetic, dtype: str, pool: Pointer, words: Pointer) -> Value:
    """Lay out the job's b at the address of its c. Returns 1 if there is no memory for that."""
    job = Job(words)
    depth = packing.packed_depth(arithmetic, job.k)
    tiles = ceil_div(job.k, depth) * ceil_div(job.n, PACK_COLUMNS)
    scratch, shared = packing.staging_bytes(arithmetic, depth), job.k * job.n > SERIAL_PACK
    return _run(k, pool, job, (arithmetic, dtype), _pack_tile, tiles, shared, scratch)


def _run(
    k: Builder,
    pool: Pointer,
    job: Job,
    fixed: object,
    body: Callable[[Builder, Any, Job, Value, Pointer], None],
    tiles: Value,
    shared: Value,
    scratch_bytes: Int,
) -> Value:
    """Call `body(k, fixed, job, tile, scratch)` for each tile, with the thread's own scratch."""

    def count(k: Builder, words: Pointer, sizes: Pointer) -> Value:
        return sizes[0]

    def tile(
        k: Builder, words: Pointer, sizes: Pointer, number: Value, thread: Value, _: Value
    ) -> None:
        job = Job(words)
        body(k, fixed, job, number, k.pointer(job.scratch + thread * sizes[1], "int8"))

    sizes = k.stack("int64", 2)
    sizes[0], sizes[1] = tiles, scratch_bytes
    stage = (
        k.module.shared("job count", walker.COUNT_PARAMETERS, count),
        k.module.shared((body, fixed), walker.TILE_PARAMETERS, tile),
    )
    shared &= tiles > 1
    arena = Job.index("scratch"), shared.select(pool[walker.THREAD_COUNT], 1) * scratch_bytes
    options = shared.select(0, walker.ALONE)
    return walker.run_steps(k, pool, [stage], sizes, job.words, *arena, options)


def _batch_stride(matrix: Matrix, axis: Value) -> Value:
    return matrix.words.k.pointer(matrix.batch_strides, "int64")[axis]


def _merge_batch_into_rows(k: Builder, job: Job) -> None:
    """A stack of matrices against one b is one tall matrix, where the strides allow."""
    with k.repeat() as leave_if:
        leave_if(job.axes.equals(0) | ~job.groups.equals(0))
        last, m = job.axes - 1, job.m
        size, movers = k.pointer(job.batch_sizes, "int64")[last], (job.a, job.c, job.bias)
        fits = [_batch_stride(each, last).equals(m * each.row_stride) for each in movers]
        is_tall = _batch_stride(job.b, last).equals(0) & (m.equals(1) | fits[0] & fits[1] & fits[2])
        leave_if(~(is_tall | size.equals(1)))
        for each in movers:
            each.set(row_stride=m.equals(1).select(_batch_stride(each, last), each.row_stride))
        job.set(m=m * size, axes=last)


def _multiply_tile(k: Builder, recipe: Recipe, job: Job, number: Value, scratch: Pointer) -> None:
    settings = job.settings
    across, down = ceil_div(job.n, settings.tile_columns), ceil_div(job.m, settings.tile_rows)
    left = number % across * settings.tile_columns
    top = number // across % down * settings.tile_rows
    first = number // (across * down) * settings.tile_matrices
    columns = Span(0, minimum(settings.tile_columns, job.n - left))
    tallest = settings.algorithm.equals(INNER).select(inner.STRIP, recipe.microkernel().height)
    matrices = job.matrices()
    with k.loop(first, minimum(first + settings.tile_matrices, matrices)) as index:
        start, stop = k.variable(top), k.variable(job.m)
        with k.when(~job.groups.equals(0)):
            bounds = k.pointer(job.groups, "int64") + index
            start.value, stop.value = bounds[0] + top, bounds[1]
        rows = minimum(settings.tile_rows, stop.value - start.value)
        with k.when(rows > 0):
            a, b, c, bias = _operands(k, recipe, job, index)
            b = b if recipe.b is None else b.moved(0, left)
            c, bias = c.moved(start.value, left), bias.moved(start.value, left)
            operands = Operands(a.moved(start.value, 0), b, c, bias)
            # Seven rows are better as four and three than as six and one.
            height = (rows < 8 * tallest).select(packing.even_blocks(rows, tallest, 1), tallest)
            blocking = height, settings.group_columns, settings.block_depth, settings.prefetch
            nest = LibraryNest(k, recipe, job, operands, left, scratch)
            depth = job.k - index.equals(matrices - 1).select(job.shortfall, 0)
            nest.run(Span(0, rows), columns, depth, *blocking)


def _operands(k: Builder, recipe: Recipe, job: Job, index: Value) -> Operands:
    matrices = job.a, job.b, job.c, job.bias
    offsets, rest = [k.variable(0) for _ in matrices], k.variable(index)
    with k.loop(0, job.axes) as from_end:
        axis = job.axes - 1 - from_end
        size = k.pointer(job.batch_sizes, "int64")[axis]
        for offset, matrix in zip(offsets, matrices, strict=True):
            offset.value += rest.value % size * _batch_stride(matrix, axis)
        rest.value //= size
    dtypes = recipe.a, recipe.b or "int8", recipe.c, recipe.final
    parts = zip(matrices, dtypes, offsets, strict=True)
    return Operands(*(matrix.view(dtype, offset.value) for matrix, dtype, offset in parts))


def _pack_tile(
    k: Builder, fixed: tuple[Arithmetic, str], job: Job, number: Value, scratch: Pointer
) -> None:
    arithmetic, dtype = fixed
    each, across = packing.packed_depth(arithmetic, job.k), ceil_div(job.n, PACK_COLUMNS)
    block = Block.of(arithmetic, each, job.n)
    index, left = number // across, number % across * PACK_COLUMNS
    start = job.c.view("int8", index * block.total_bytes).start
    source = job.b.view(dtype).moved(index * each, left)
    sizes = minimum(each, job.k - index * each), minimum(PACK_COLUMNS, job.n - left)
    panels, terms = block.parts(arithmetic, start, left)
    packing.encode_columns(k, arithmetic, source, *sizes, panels, terms, scratch)
