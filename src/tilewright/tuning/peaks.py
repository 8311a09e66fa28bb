"""This machine's limits, measured with generated kernels on the pool's own threads."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.backends.cpu.builder import CACHE_LINE, Builder, Module
from tilewright.backends.cpu.dots import FLOAT_DOT, DotStep
from tilewright.backends.cpu.frame import FIRST_SIZE
from tilewright.backends.cpu.isa import Isa, choose_isa
from tilewright.backends.cpu.microkernel import Microkernel, Panels, Rows, Share, Strip
from tilewright.backends.cpu.native import Library
from tilewright.backends.cpu.pool import STAGE, shared_pool
from tilewright.backends.cpu.values import Pointer, Value, round_up
from tilewright.formats import FLOAT32, INT8, Format
from tilewright.formats.packed import Layout
from tilewright.hardware.memory import lazy_zeros
from tilewright.ir.types import ITEM_BYTES

ROW_BYTES = 512  # the operands of one register tile stay in L1
CALLS = 200  # of the microkernel, per tile
STREAM_BYTES = 1 << 30  # far more than any cache
TILE_BYTES = 4 << 20
# Sequences read side by side in each thread, and how far ahead software prefetches them, if at all.
# Which is fastest depends on the processor.
PATTERNS = ((1, 2048), (4, 0), (4, 512), (8, 0), (8, 512))

Body = Callable[[Builder, Pointer, Value], None]


@dataclass(frozen=True)
class Peaks:
    """Per second, with all threads. The rates are the register tile's, on operands in L1."""

    float32_flops: float
    int16_ops: float
    int8_ops: float
    memory_bandwidth: float  # bytes read


def measure(seconds: float = 2.0) -> Peaks:
    """The best of as many runs as fit in about `seconds`."""
    isa, tiles = choose_isa(), 32 * shared_pool().threads
    memory = lazy_zeros(STREAM_BYTES)
    memory[::4096] = 1  # untouched pages would all be the system's one page of zeros

    def rate(dot: DotStep, format: Format) -> float:
        depth = ROW_BYTES // ITEM_BYTES[format.dtype]
        layout = dot.layout(Layout(format, isa.panel, isa.lanes, streams=1))
        tile = Microkernel(isa, dot, layout)
        work = 2 * tiles * CALLS * tile.height * layout.panel * depth
        return work / _best_time(isa, _multiply(tile, depth), tiles, memory, seconds / 6)

    reads = [
        _best_time(
            isa, _read(*pattern), STREAM_BYTES // TILE_BYTES, memory, seconds / 2 / len(PATTERNS)
        )
        for pattern in PATTERNS
    ]
    rates = rate(FLOAT_DOT, FLOAT32), rate(isa.int16_dot, Format("int16")), rate(isa.int8_dot, INT8)
    return Peaks(*rates, STREAM_BYTES / min(reads))


def _multiply(multiply: Microkernel, depth: int) -> tuple[object, Body]:
    layout, height = multiply.layout, multiply.height

    def body(k: Builder, memory: Pointer, tile: Value) -> None:
        rows = Rows(memory, round_up(multiply.dot.row_bytes(depth), CACHE_LINE))
        panels = Panels(memory + 4096, layout.strides(depth, layout.panel))
        out = Rows(k.stack("int32", height * layout.panel), 4 * layout.panel)
        with k.loop(0, CALLS):
            multiply(k, Strip(rows, panels, out, height, layout.panel, depth, Share(panels.start)))

    return layout, body


def _read(streams: int, ahead: int) -> tuple[object, Body]:
    def body(k: Builder, memory: Pointer, tile: Value) -> None:
        total, length = k.variable(k.zeros("int32")), TILE_BYTES // streams
        with k.loop(0, length, CACHE_LINE) as offset:
            for stream in range(streams):
                line = memory + tile * TILE_BYTES + stream * length + offset
                if ahead:
                    (line + ahead).prefetch()
                total.value ^= line.view("int32").load(k.lanes)
        # The sum must be used, or the loads would be removed.
        with k.when(total.value.across(Value.__xor__).equals(-1)):
            memory[0] = 1

    return (streams, ahead), body


def _best_time(
    isa: Isa, kernel: tuple[object, Body], tiles: int, memory: np.ndarray, seconds: float
) -> float:
    identity, body = kernel

    def emit(module: Module) -> None:
        module.define("count", "int64* int8*", lambda k, frame, data: frame[FIRST_SIZE])
        module.define(
            "tile",
            "int64* int8* int64 int64 int64",
            lambda k, _, data, tile, *__: body(k, data, tile),
        )

    library = Library(("peak", identity), isa, STAGE, emit)
    best, deadline = np.inf, time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or best == np.inf:
        shared_pool().run_stage(library, memory, tiles)
        best = min(best, time.perf_counter() - start)
    return best
