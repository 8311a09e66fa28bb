"""Chooses the tiles of a product: by tuning's records, or else by a count of waves."""

from functools import cache, lru_cache
from typing import NamedTuple

from tilewright.backends.gpu.launch import ceil_div, power_of_two
from tilewright.backends.gpu.targets import Target
from tilewright.compiler.records import Records, Settings
from tilewright.formats.float8 import BLOCK
from tilewright.formats.int4 import GROUP

FEW_ROWS = 16
"""The least that the matrix units take. Up to here, reading the weights is all that counts."""

# Results go through shared memory, for wide stores: all at once, or so many of 16 bits.
_REORDERED = 128 * 128
_SHAPES = [(128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (32, 64), (32, 32)]


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


class Work(NamedTuple):
    """All that the choice depends on."""

    kind: str  # what the matrix units multiply
    a_bytes: int  # of one value
    b_bytes: int
    out_bytes: int
    is_float8: bool  # whether B is
    is_by_rows: bool  # whether B lies as [K, N]
    rows: int  # in a typical group, rounded up to a power of two
    columns: int
    depth: int
    groups: int = 1
    products: int = 1  # that share A and a kernel
    is_int4: bool = False  # whether B is

    @property
    def name(self) -> str:
        weights = "float8" if self.is_float8 else f"{4 if self.is_int4 else 8 * self.b_bytes}-bit"
        counts = f"{self.groups} of " * (self.groups > 1) + "twin " * (self.products > 1)
        shape = f"{self.rows}x{self.columns}x{self.depth}:N{'N' if self.is_by_rows else 'T'}"
        return f"{self.kind}, {weights} weights, {8 * self.out_bytes}-bit result, {counts}{shape}"

    def stage_bytes(self, rows: int, columns: int, depth: int) -> int:
        return depth * (rows * self.a_bytes + self.products * columns * self.b_bytes)


def records(target: Target) -> Records:
    """Fields of `Tiles`, by `Work.name`."""
    return Records(f"{target.name} {target.arch}", "gpu gemm")


@cache
def _tuned(target: Target) -> dict[str, Settings]:
    return records(target).read()


def reread_records() -> None:
    _tuned.cache_clear()


def choose_tiles(work: Work, target: Target) -> Tiles:
    tuned = _tuned(target)
    settings = tuned and tuned.get(work.name)
    return Tiles(**settings) if settings else default_tiles(work, target)


@lru_cache(1024)
def default_tiles(work: Work, target: Target) -> Tiles:
    if work.rows <= FEW_ROWS:
        # Narrow panels give every unit a stream of its own, with no second pass to join sums.
        share = work.groups * work.columns // target.units
        rows, columns = FEW_ROWS, min(max(power_of_two(share * 2 // 3), 16), 64)
        depth = (16 << 10) // (columns * work.b_bytes * work.products)
        is_widened = work.kind == "float32" and min(work.a_bytes, work.b_bytes) < 4  # in registers
        depth = min(depth, 32 if is_widened else 1024 // work.a_bytes)
    else:
        shapes = [shape for shape in _SHAPES if _fits(work, target, *shape)] or _SHAPES[-1:]
        rows, columns = min(shapes, key=lambda shape: _cost(work, target, *shape))
        depth = _depth(work)
    sums = rows * columns * work.products * _words_per_sum(work)
    warps = 8 if sums > 64 * 4 * target.warp_size else 4
    tiles = fitted(work, target, Tiles(rows, columns, depth, warps, target.stages))
    if work.rows > FEW_ROWS or work.groups * ceil_div(work.columns, columns) <= target.units:
        return tiles
    # A unit must hold two programs, or the last few would stream their weights alone.
    buffers = (target.shared_bytes // 2 - 1024) // work.stage_bytes(*tiles[:3])
    return tiles._replace(stages=min(tiles.stages, max(buffers + 1, 3)))


def fitted(work: Work, target: Target, wanted: Tiles) -> Tiles:
    """The nearest tiles that the kernel and the target's shared memory allow."""
    rows, columns, depth = (max(size, 16) for size in wanted[:3])
    depth = max(min(depth, power_of_two(work.depth)), 32 // min(work.a_bytes, work.b_bytes), 16)
    if work.is_float8:  # a step has one scale of B
        columns, depth = min(columns, BLOCK), BLOCK
    if work.is_int4:  # whole groups, and no more than decode in registers
        depth = max(min(depth, 8192 // (columns * work.products)), GROUP)
    stages = min(wanted.stages, stages_that_fit(work, target, rows, columns, depth))
    return Tiles(rows, columns, depth, max(wanted.warps, 1), max(stages, 1))


def stages_that_fit(work: Work, target: Target, rows: int, columns: int, depth: int) -> int:
    free = target.shared_bytes - 1024
    if target.has_tma:  # the next tile's loads are under way while this one is stored
        results = rows * columns if work.out_bytes > 2 else min(rows * columns, _REORDERED)
        free -= results * work.out_bytes
        if work.is_by_rows and work.b_bytes != 2:  # only 16-bit tiles can be read transposed
            free -= columns * depth * work.b_bytes
    return free // work.stage_bytes(rows, columns, depth) + (not target.has_tma)


def _depth(work: Work) -> int:
    """Lines of 128 bytes. Float32 has no matrix units, and holds a whole step in registers."""
    return (64 if work.kind == "float32" else 128) // max(work.a_bytes, work.b_bytes)


def _words_per_sum(work: Work) -> int:
    """Float8 sums each block apart from the total. Wide or decoded operands need room too."""
    return {"float64": 8, "float32": 4, "float8": 2}.get(
        work.kind, 4 if work.is_float8 else 1 + work.is_int4
    )


def _fits(work: Work, target: Target, rows: int, columns: int) -> bool:
    stages = stages_that_fit(work, target, rows, columns, BLOCK if work.is_float8 else _depth(work))
    words = rows * columns * work.products * _words_per_sum(work)
    return stages >= min(target.stages, 3) and words <= target.sums


def _cost(work: Work, target: Target, rows: int, columns: int) -> float:
    """Waves of tiles, each as long as its arithmetic plus the loads that it does not hide."""
    tiles = work.groups * ceil_div(work.rows, rows) * ceil_div(work.columns, columns)
    columns *= work.products
    return ceil_div(tiles, target.units) * (rows * columns + 48 * (rows + columns))
