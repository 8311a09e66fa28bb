"""The rate of the register tile in each type, on operands that stay in L1."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.dots import FloatDot
from tilewright.backends.cpu.isa import choose_isa
from tilewright.backends.cpu.microkernel import Microkernel, Panels, Rows, Share, Strip
from tilewright.backends.cpu.pool import Pool, shared_pool
from tilewright.backends.cpu.targets.amx import TileDot, TileMicrokernel
from tilewright.backends.cpu.values import Pointer, round_up
from tilewright.formats import FLOAT32, INT8, INT16, NATIVE_BFLOAT16, Format
from tilewright.formats.packed import Layout
from tilewright.hardware.memory import lazy_zeros
from tilewright.tuning.probes.loops import Loop, Tile

ROW_BYTES = 512
CALLS = 200  # of the microkernel, per tile


def kinds() -> list[str]:
    """The types that this processor multiplies in."""
    native = ["bfloat16"] if choose_isa().bfloat16_dot else []
    return ["float64", "float32", *native, "int16", "int8", *_tile_dots()]


def _tile_dots() -> dict[str, TileDot]:
    isa = choose_isa()
    return {dot.kind: dot for dot in (isa.bfloat16_dot, isa.byte_dot) if isinstance(dot, TileDot)}


def rate(
    kind: str, budget: float, pool: Pool | None = None, pick: Callable[[list[float]], float] = min
) -> float:
    """Operations a second, by default in the best run. A multiplication and an addition are two."""
    multiply, tiles = _microkernel(kind), 32 * (pool or shared_pool()).threads
    layout, height = multiply.layout, multiply.height
    depth = 8 * ROW_BYTES // layout.format.bits

    def body(k: Builder, memory: Pointer, tile: Tile) -> None:
        rows = Rows(memory, round_up(multiply.dot.row_bytes(depth), CACHE_LINE))
        panels = Panels(memory + 2 * ROW_BYTES * height, layout.strides(depth, layout.panel))
        out = Rows(k.stack("int64", height * layout.panel), 8 * layout.panel)
        with k.loop(0, CALLS):
            multiply(k, Strip(rows, panels, out, height, layout.panel, depth, Share(panels.start)))

    memory: np.ndarray = lazy_zeros(1 << 20)
    memory[::4096] = 0  # each page its own
    seconds = Loop(layout, body).seconds(memory, tiles, budget=budget, pool=pool, pick=pick)
    return float(2 * tiles * CALLS * height * layout.panel * depth / seconds)


def _microkernel(kind: str) -> Microkernel:
    isa = choose_isa()
    if tiles := _tile_dots().get(kind):
        plain = Layout(Format(tiles.vector_step.kind), isa.panel, isa.lanes, streams=1)
        return TileMicrokernel(isa, tiles, tiles.layout(plain))
    format = {"int16": INT16, "int8": INT8, "bfloat16": NATIVE_BFLOAT16}.get(kind, FLOAT32)
    dot, layout = isa.dot(format), Layout(format, isa.panel, isa.lanes, streams=1)
    if kind == "float64":
        halved = {"panel": isa.panel // 2, "lanes": isa.lanes // 2}
        dot, layout = FloatDot(kind), replace(layout, format=Format(kind), **halved)
    return Microkernel(isa, dot, dot.layout(layout))
