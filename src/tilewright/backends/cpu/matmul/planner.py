"""The cost model: picks the algorithm, the orientation, the blocking and the threads for a job.

Costs are cycles of one core. They only have to rank the candidates, so few constants will do.
"""

import math

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.matmul import inner
from tilewright.backends.cpu.matmul.job import (
    AS_GIVEN,
    BLOCKED,
    DIRECT,
    INNER,
    STREAMING,
    TRANSPOSED,
    Job,
    View,
)
from tilewright.backends.cpu.matmul.packing import even_blocks, packed_depth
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
    round_up,
)

L1_BYTES = 32 << 10
FAR_BYTES_PER_CYCLE = 12  # from beyond L2
LATENCY = 4  # of a dot step: a tile with few sums cannot go faster
CALL, TILE = 60, 300  # to start a strip, and a tile
# For a vector of an operand that is copied: from dense rows, from dense columns, from neither.
COPY, TRANSPOSE, GATHER = 1.5, 3.0, 12.0
RESTART = 30
CONTENDED = 10  # for a cache line of the result that two threads may share
SHARING = 3000  # to hand work to other threads and see it finished
STRAGGLING = 0.06  # the part of a tile by which the last thread ends late

STREAMING_DEPTH = 32  # rows of b that are read side by side, if they do not crowd one cache set
L1_WAYS = 8
INNER_BYTES = 16 << 10  # of a row in one block
MAX_TILE = 1536  # rows, or columns whose sums lie in scratch memory
MAX_GROUP = 1024  # columns
PREFETCH = 256  # bytes
MAX_SETTING = 1 << 20
NEVER = 1 << 62


def plan(k: Builder, recipe: Recipe, words: Pointer, threads: Value) -> None:
    """Complete a job's settings, and transpose the job if they say so."""
    job = Job(words)
    settings, orientation = job.settings, k.variable(AS_GIVEN)
    best = k.variable(k.outline(_best_algorithm, recipe, words))
    if recipe.a == recipe.b:
        with k.when(job.groups.equals(0) & ~settings.orientation.equals(AS_GIVEN)):
            job.transpose()
            other = k.outline(_best_algorithm, recipe, words)
            is_better = (other < best.value) | settings.orientation.equals(TRANSPOSED)
            with k.either(is_better) as (keep, undo):
                with keep:
                    best.value, orientation.value = other, TRANSPOSED
                with undo:
                    job.transpose()
    settings.set(orientation=orientation.value, algorithm=best.value % 8)
    _split(k, recipe, job, best.value // 8, minimum(_wanted(settings.threads, threads), threads))
    _block(k, recipe, job)
    settings.set(
        rows=recipe.microkernel().height, unroll=recipe.unroll or recipe.arithmetic.dot.unroll
    )


def _wanted(setting: Value, default: Int) -> Value:
    return (setting > 0).select(minimum(setting, MAX_SETTING), default)


def _algorithms(recipe: Recipe) -> list[int]:
    return [DIRECT, STREAMING, INNER, BLOCKED] if recipe.reads_b_in_place else [BLOCKED]


def _best_algorithm(k: Builder, recipe: Recipe, words: Pointer) -> Value:
    """Its cycles on one thread, times 8, plus its number."""
    job, best = Job(words), k.variable(NEVER + BLOCKED)
    b, wanted = job.b.view(recipe.b or "int8"), job.settings.algorithm
    possible = {DIRECT: b.has_dense_rows, STREAMING: b.has_dense_rows, INNER: b.has_dense_columns}
    for algorithm in _algorithms(recipe):
        with k.when(possible.get(algorithm, True)):
            cycles = k.outline(_cycles, recipe, words, algorithm, job.m, job.n)
            is_allowed = wanted.equals(0) | wanted.equals(algorithm)
            best.value = is_allowed.select(minimum(best.value, cycles * 8 + algorithm), best.value)
    return best.value


def _split(k: Builder, recipe: Recipe, job: Job, serial: Value, threads: Value) -> None:
    """Cut the result into tiles. More of them balance better, but each prepares its operands."""
    settings, (m, n), matrices = job.settings, (job.m, job.n), job.matrices()
    height, panel = recipe.microkernel().height, recipe.arithmetic.layout.panel
    most_columns = Route.of(k, recipe, job).sums_in_c.select(n, MAX_TILE)
    fewest_down, fewest_across = ceil_div(m, MAX_TILE), ceil_div(n, most_columns)
    total = serial.astype("float64") * matrices.astype("float64")
    useful = maximum((total / SHARING).astype("int64"), 1)
    threads = (settings.threads > 0).select(threads, minimum(threads, useful))
    rows = k.variable(round_up(ceil_div(m, fewest_down), height))
    columns, each = k.variable(ceil_div(n, fewest_across)), k.variable(matrices)
    best = k.variable((threads > 1).select(math.inf, total))

    def consider(down: Value, across: Value, tiles_wanted: Value) -> None:
        tile_rows = round_up(ceil_div(m, maximum(down, fewest_down)), height)
        tile_columns = round_up(ceil_div(n, maximum(across, fewest_across)), panel)
        together = job.groups.equals(0).select(maximum(matrices // tiles_wanted, 1), 1)
        tiles = ceil_div(m, tile_rows) * ceil_div(n, tile_columns) * ceil_div(matrices, together)
        one = k.variable(0)
        for algorithm in _algorithms(recipe):
            with k.when(settings.algorithm.equals(algorithm)):
                sizes = minimum(tile_rows, m), minimum(tile_columns, n)
                one.value = k.outline(_cycles, recipe, job.words, algorithm, *sizes)
        waves = ceil_div(tiles, threads).astype("float64") + STRAGGLING
        cycles = waves * (one.value.astype("float64") * together.astype("float64") + TILE)
        with k.when(cycles < best.value):
            best.value, rows.value, columns.value = cycles, tile_rows, tile_columns
            each.value = together

    with k.when(threads > 1), k.loop(0, 3) as finer:
        tiles_wanted = threads << finer + finer // 2  # 1, 2 and 8 for each thread
        parts, down = ceil_div(tiles_wanted, matrices), k.variable(1)
        with k.repeat() as leave_if:
            consider(down.value, ceil_div(parts, down.value), tiles_wanted)
            leave_if(down.value >= parts)
            down.value = minimum(2 * down.value, parts)
    settings.set(
        threads=threads,
        tile_rows=minimum(_wanted(settings.tile_rows, rows.value), m),
        tile_columns=round_up(minimum(_wanted(settings.tile_columns, columns.value), n), panel),
        tile_matrices=each.value,
        cycles=best.value.astype("int64") + (threads > 1).select(SHARING, 0),
    )


def _block(k: Builder, recipe: Recipe, job: Job) -> None:
    settings, arithmetic = job.settings, recipe.arithmetic
    most, group = k.variable(0), k.variable(0)
    for algorithm in _algorithms(recipe):
        with k.when(settings.algorithm.equals(algorithm)):
            most.value = _wanted(settings.block_depth, _block_depth(recipe, job, algorithm))
            group.value = _group_bytes(recipe, algorithm)
    if not arithmetic.is_plain:
        most.value = minimum(most.value, arithmetic.max_depth)
    depth = even_blocks(job.k, most.value, arithmetic.depth_multiple)
    if recipe.b is None:
        depth = packed_depth(arithmetic, job.k)
    else:  # whole vectors, and whole turns of the microkernel
        depth = (job.k > depth).select(round_up(depth, minimum(most.value, 16)), depth)
        depth = round_up(depth, arithmetic.depth_multiple)
    fitting = 8 * group.value // (depth * arithmetic.layout.format.bits)
    columns = _wanted(settings.group_columns, maximum(minimum(fitting, MAX_GROUP), 1))
    settings.set(
        block_depth=depth,
        group_columns=even_blocks(settings.tile_columns, columns, arithmetic.layout.panel),
        prefetch=_wanted(settings.prefetch, PREFETCH),
    )


def _block_depth(recipe: Recipe, job: Job, algorithm: int) -> Int:
    if algorithm == STREAMING:
        depth: Int = STREAMING_DEPTH
        for apart in (2, 1):  # rows, after which the same set comes round again
            repeats = (apart * job.b.row_stride + 32) & L1_BYTES // L1_WAYS - 1 < CACHE_LINE
            depth = repeats.select(apart * L1_WAYS, depth)
        return depth
    if algorithm == INNER:
        return INNER_BYTES // item_bytes(recipe.arithmetic.result)
    return recipe.arithmetic.max_depth


def _group_bytes(recipe: Recipe, algorithm: int) -> int:
    """Of the panels that all of a tile's strips read before any reads more."""
    if algorithm in (STREAMING, INNER):
        return L1_BYTES // 2 if algorithm == STREAMING else 2 * L1_BYTES
    return recipe.isa.l2_bytes // (2 if recipe.b else 4)  # the next group is on its way in


def _cycles(
    k: Builder, recipe: Recipe, words: Pointer, algorithm: int, m: Value, n: Value
) -> Value:
    """To compute m rows by n columns of the job's result on one thread."""
    job, arithmetic, microkernel = Job(words), recipe.arithmetic, recipe.microkernel()
    route, dot, lanes = Route.of(k, recipe, job), arithmetic.dot, arithmetic.layout.lanes
    a, b, c = job.a.view(recipe.a), job.b.view(recipe.b or "int8"), job.c.view(recipe.c)

    def real(number: Value) -> Value:
        return number.astype("float64")

    def when(condition: Value, cost: Operand, otherwise: Operand = 0.0) -> Value:
        return condition.select(k.value(cost, "float64"), otherwise)

    def copy(source: View) -> Value:
        strided = when(source.has_dense_columns, TRANSPOSE, GATHER)
        return when(source.has_dense_rows, COPY, strided)

    rows, depth, vectors = real(m), real(job.k), real(ceil_div(n, lanes))
    blocks = real(ceil_div(job.k, _block_depth(recipe, job, algorithm)))
    b_bytes = (
        real(n) * depth * (item_bytes(recipe.b) if recipe.b else arithmetic.layout.format.bits / 8)
    )
    fetch = when(b_bytes > recipe.isa.l2_bytes / 2, b_bytes / FAR_BYTES_PER_CYCLE)
    is_cut = n < job.n
    if recipe.b:  # hardware prefetchers start anew on each piece of a row
        fetch += when((fetch > 0) & is_cut & b.has_dense_rows, depth * RESTART)
    if algorithm == INNER:
        strips, tiles = real(ceil_div(m, inner.height(recipe.isa))), real(ceil_div(n, inner.WIDTH))
        step = maximum(rows * (inner.WIDTH * dot.cycles * 1.1), strips * LATENCY)
        work = tiles * (real(ceil_div(job.k, lanes)) * step + (rows * 8 + strips * 12) * blocks)
    else:
        strips = real(ceil_div(m, microkernel.height))
        tiles = real(ceil_div(n, lanes * microkernel.width(2)))
        step = maximum(rows * vectors * dot.cycles, strips * tiles * LATENCY)
        ragged = when(n % lanes > 0, rows * 3)
        work = depth / dot.depth * step + (rows * vectors * 0.8 + ragged) * blocks
    work += strips * (blocks + b_bytes / _group_bytes(recipe, algorithm)) * CALL
    if algorithm == DIRECT:  # every strip walks down b, which is slow unless b lies close together
        span = minimum(depth, arithmetic.max_depth) * real(abs(k.value(b.row_stride)))
        work *= when(span <= L1_BYTES, 1.0, when(span <= recipe.isa.l2_bytes / 2, 1.1, 3.0))
    if algorithm == BLOCKED and recipe.b:
        work += maximum(vectors * depth * copy(b), fetch) + fetch / 3
        work += vectors * depth * arithmetic.encode_cycles
    else:
        work = maximum(work, fetch) + minimum(work, fetch) / 5
    if algorithm in (STREAMING, INNER):  # these expect the rows' side to stay in L2
        kept = rows * (real(n) if algorithm == STREAMING else depth) * item_bytes(dot.sum_type)
        work *= when(kept > recipe.isa.l2_bytes, 1.3, 1.0)
    encode = rows * (depth / lanes * (copy(a) + arithmetic.encode_cycles) + blocks * 4)
    work += when(~route.a_in_place, encode)
    # Rows that are read in place come from far away once for each tile.
    a_bytes = rows * depth * item_bytes(recipe.a)
    work += when(a_bytes > recipe.isa.l2_bytes / 2, a_bytes / FAR_BYTES_PER_CYCLE / 3)
    work += when(is_cut, rows * CONTENDED * when(route.sums_in_c, blocks, 1.0))
    work += when(~route.sums_in_c, rows * (vectors * when(c.has_dense_rows, 2.0, GATHER) + 10))
    cycles: Value = minimum(work, NEVER / 16).astype("int64")
    return cycles
