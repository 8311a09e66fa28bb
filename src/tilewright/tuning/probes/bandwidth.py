"""Bandwidth against the size of the working set."""

from collections.abc import Callable
from functools import cache, partial
from statistics import median

import numpy as np

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.isa import choose_isa
from tilewright.backends.cpu.pool import Pool, shared_pool
from tilewright.backends.cpu.values import Pointer
from tilewright.hardware.description import Stair, smoothed
from tilewright.tuning.probes.loops import Loop, Tile, keep

TILE_BYTES, SMALLEST = 4 << 20, 8 << 10  # the second for each thread
# Sequences read side by side in each thread, and how far ahead software prefetches them, if at all.
# Which is fastest depends on the processor, and on the level.
READS, UPDATES = ((4, 0), (1, 2048), (4, 512), (8, 0), (8, 512)), ((4, 0), (1, 0))


def staircase(memory: np.ndarray, seconds: float) -> tuple[Stair, ...]:
    """Each size is twice the last."""
    least = SMALLEST << (shared_pool().threads - 1).bit_length()
    sizes = [size for n in range(48) if (size := least << n) <= len(memory)][::-1]
    # Main memory matters most and varies most, so it has a third of the time.
    budgets = [seconds / 3, *[seconds * 2 / 3 / len(sizes)] * (len(sizes) - 1)]
    pairs = list(zip(sizes, budgets, strict=True))
    reads = [rate(memory[:size], budget * 0.7) for size, budget in pairs]
    updates = [rate(memory[:size], budget * 0.3, writes=True) for size, budget in pairs]
    return smoothed(sizes, reads, updates)


def rate(
    memory: np.ndarray, budget: float, writes: bool = False, pool: Pool | None = None
) -> float:
    """Bytes a second, in the best run of any pattern."""
    size, patterns = _patterns(memory, writes, pool)
    return size / min(seconds(budget=budget / len(patterns)) for seconds in patterns)


def usual_rate(memory: np.ndarray, budget: float) -> float:
    """In the median run of the best pattern. Other machines on one host make it much the lower."""
    size, patterns = _patterns(memory, False, None)
    best = min(patterns, key=lambda seconds: seconds(budget=0))
    return size / best(budget=budget, pick=median)


def _patterns(
    memory: np.ndarray, writes: bool, pool: Pool | None
) -> tuple[int, list[Callable[..., float]]]:
    """The bytes of one run, and a way to time each pattern."""
    threads, patterns = (pool or shared_pool()).threads, UPDATES if writes else READS
    span = min(len(memory) // threads // 512 * 512, TILE_BYTES)
    if is_private := span < TILE_BYTES:  # each thread keeps to its own part, in its own caches
        tiles, sweeps = 8 * threads, TILE_BYTES // span
    else:
        tiles, sweeps = len(memory) // span, 1
    loops = (_sweeping(choose_isa().name, *pattern, writes) for pattern in patterns)
    return tiles * span * sweeps, [
        partial(loop.seconds, memory, tiles, span, sweeps, is_private, pool=pool) for loop in loops
    ]


@cache
def _sweeping(isa_name: str, streams: int, ahead: int, writes: bool) -> Loop:
    def body(k: Builder, memory: Pointer, tile: Tile) -> None:
        span, sweeps, is_private = (tile.arguments[n] for n in range(3))
        start, length = (
            memory + (is_private > 0).select(tile.thread, tile.number) * span,
            span // streams,
        )
        words = CACHE_LINE // 4
        totals = [k.variable(k.value(0, "int32").splat(words)) for _ in range(min(streams, 4))]
        with k.loop(0, sweeps), k.loop(0, length, CACHE_LINE) as offset:
            for stream in range(streams):
                line = (start + stream * length + offset).view("int32")
                if ahead:
                    (line + ahead // 4).prefetch()
                if writes:
                    line.store(line.load(words) + 1)
                else:
                    totals[stream % len(totals)].value ^= line.load(words)
        for total in totals:
            keep(k, memory, total.value)

    return Loop(("sweep", streams, ahead, writes), body)
