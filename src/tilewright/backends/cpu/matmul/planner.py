"""Picks the algorithm, the orientation, the tiles, the blocking and the threads for a job."""

import math

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.matmul import costs
from tilewright.backends.cpu.matmul.job import (
    AS_GIVEN,
    BLOCKED,
    DIRECT,
    INNER,
    STREAMING,
    TRANSPOSED,
    Job,
)
from tilewright.backends.cpu.matmul.packing import even_blocks, packed_depth
from tilewright.backends.cpu.matmul.recipe import Recipe
from tilewright.backends.cpu.matmul.tile import Route
from tilewright.backends.cpu.values import (
    Int,
    Pointer,
    Value,
    ceil_div,
    maximum,
    minimum,
    round_up,
)

SHARING = 5000  # cycles to hand work to other threads and see it finished
TILE = 300  # cycles to start one
STRAGGLING = 0.06  # the part of a tile by which the last thread ends late
MAX_TILE = 1536  # rows, or columns whose sums lie in scratch memory
FEW_SUMS = 1 << 15  # stay in L2, so a tile of few rows may be wider than that
MAX_GROUP = 4096  # columns
MAX_SETTING = 1 << 20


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
    with k.when(best.value >= costs.NEVER):  # the algorithm that was asked for cannot run
        settings.set(algorithm=0)
        best.value = k.outline(_best_algorithm, recipe, words)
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
    job, best = Job(words), k.variable(costs.NEVER)
    b, wanted = job.b.view(recipe.b or "int8"), job.settings.algorithm
    possible = {DIRECT: b.has_dense_rows, STREAMING: b.has_dense_rows, INNER: b.has_dense_columns}
    for algorithm in _algorithms(recipe):
        with k.when(possible.get(algorithm, True)):
            cycles = k.outline(costs.cycles, recipe, words, algorithm, job.m, job.n)
            is_allowed = wanted.equals(0) | wanted.equals(algorithm)
            best.value = is_allowed.select(minimum(best.value, cycles * 8 + algorithm), best.value)
    return best.value


def _split(k: Builder, recipe: Recipe, job: Job, serial: Value, threads: Value) -> None:
    """Cut the result into tiles. More of them balance better, but each prepares its operands."""
    settings, (m, n), matrices = job.settings, (job.m, job.n), job.matrices()
    busy = _busy_matrices(k, job)
    height, panel = recipe.microkernel().height, recipe.arithmetic.layout.panel
    most_columns = Route.of(k, recipe, job).sums_in_c.select(n, maximum(MAX_TILE, FEW_SUMS // m))
    fewest_down, fewest_across = ceil_div(m, MAX_TILE), ceil_div(n, most_columns)
    total = serial.astype("float64") * busy.astype("float64")
    useful = maximum((total / SHARING).astype("int64"), 1)
    threads = (settings.threads > 0).select(threads, minimum(threads, useful))
    rows = k.variable(round_up(ceil_div(m, fewest_down), height))
    columns, each = k.variable(ceil_div(n, fewest_across)), k.variable(matrices)
    best = k.variable((threads > 1).select(math.inf, total))

    def consider(down: Value, across: Value, tiles_wanted: Value) -> None:
        tile_rows = round_up(ceil_div(m, maximum(down, fewest_down)), height)
        tile_columns = round_up(ceil_div(n, maximum(across, fewest_across)), panel)
        together = job.groups.equals(0).select(maximum(matrices // tiles_wanted, 1), 1)
        tiles = ceil_div(m, tile_rows) * ceil_div(n, tile_columns) * ceil_div(busy, together)
        one = k.variable(0)
        for algorithm in _algorithms(recipe):
            with k.when(settings.algorithm.equals(algorithm)):
                sizes = minimum(tile_rows, m), minimum(tile_columns, n)
                one.value = k.outline(costs.cycles, recipe, job.words, algorithm, *sizes)
        waves = ceil_div(tiles, threads).astype("float64") + STRAGGLING
        cycles = waves * (one.value.astype("float64") * together.astype("float64") + TILE)
        with k.when(cycles < best.value):
            best.value, rows.value, columns.value = cycles, tile_rows, tile_columns
            each.value = together

    with k.when(threads > 1), k.loop(0, 3) as finer:
        tiles_wanted = threads << finer + finer // 2  # 1, 2 and 8 for each thread
        parts, down = ceil_div(tiles_wanted, busy), k.variable(1)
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


def _busy_matrices(k: Builder, job: Job) -> Value:
    """Groups count as the tallest ones that would hold all their rows: most may be empty."""
    count = k.variable(job.matrices())
    with k.when(~job.groups.equals(0)):
        count.value = ceil_div(k.pointer(job.groups, "int64")[count.value], job.m)
    busy: Value = count.value
    return busy


def _block(k: Builder, recipe: Recipe, job: Job) -> None:
    settings, arithmetic = job.settings, recipe.arithmetic
    most, group = k.variable(0), k.variable(0)
    for algorithm in _algorithms(recipe):
        with k.when(settings.algorithm.equals(algorithm)):
            most.value = _wanted(settings.block_depth, costs.block_depth(recipe, job, algorithm))
            group.value = costs.group_bytes(recipe, algorithm)
    if not arithmetic.is_plain:
        most.value = minimum(most.value, arithmetic.max_depth)
    depth = even_blocks(job.k, most.value, arithmetic.depth_multiple)
    if recipe.b is None:
        depth = packed_depth(arithmetic, job.k)
    else:  # whole vectors, and whole turns of the microkernel
        depth = (job.k > depth).select(round_up(depth, minimum(most.value, 16)), depth)
        depth = round_up(depth, arithmetic.depth_multiple)
    fitting = 8 * group.value // (depth * arithmetic.layout.format.bits)
    if recipe.reads_b_in_place:  # while it is packed, a group shares L2 with its source
        narrow = minimum(fitting, maximum(fitting // 4, 4 * arithmetic.layout.panel))
        fitting = settings.algorithm.equals(BLOCKED).select(narrow, fitting)
        # Reading b in place gains from L1 only with many strips, and rows that do not crowd it.
        is_few = (job.m <= 2 * recipe.microkernel().height) | (most.value <= costs.L1_WAYS)
        fitting = ((settings.algorithm < INNER) & is_few).select(MAX_GROUP, fitting)
    columns = _wanted(settings.group_columns, maximum(minimum(fitting, MAX_GROUP), 1))
    settings.set(
        block_depth=depth,
        group_columns=even_blocks(settings.tile_columns, columns, arithmetic.layout.panel),
        prefetch=_wanted(settings.prefetch, CACHE_LINE * minimum(job.m - 1, 4)),
    )
