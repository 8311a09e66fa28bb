"""Plans a sparse product for its sizes, and runs it."""

import ctypes
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tilewright.backends.cpu.builder import CACHE_LINE
from tilewright.backends.cpu.native import Library
from tilewright.backends.cpu.pool import address, shared_pool
from tilewright.backends.cpu.sparse.entry import ARRAYS, ENTRY, emit_entry
from tilewright.backends.cpu.sparse.job import BAD_INDEX, BAD_START, NO_MEMORY, SparseJob, Variant
from tilewright.backends.cpu.sparse.storage import DISORDERED, OUTSIDE
from tilewright.backends.cpu.values import ceil_div, item_bytes, round_up
from tilewright.backends.cpu.walker import ALONE
from tilewright.errors import OutOfRangeError

REUSE = 4  # uses of each indexed row that repay a pass over them all: a copy, or a merge
STAGED_BYTES = 4 << 20  # a larger copy of a panel would not stay in a core's share of the caches
ALIGNMENT = 16  # of NumPy's arrays: rows no longer than this straddle no cache line
CHUNK_BYTES = 4 << 10  # of held rows, which stay in L1
CHUNK_ROWS = 32  # at least, so that transposed they are whole cache lines
TILE_WORK = 2500  # vector operations, about a microsecond, that repay sharing a tile
TILES_PER_THREAD = 4

_FAULTS = {BAD_INDEX: OUTSIDE, BAD_START: DISORDERED}
_SIGNATURE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3, *[ctypes.py_object] * len(ARRAYS))

ByteSteps = tuple[int, int, int]


class Problem(NamedTuple):
    """The first fields of a `SparseJob`. Its result is not empty."""

    lines: int
    capacity: int
    indexed: int
    batches: int
    columns: int
    dense: ByteSteps
    out: ByteSteps
    bias: ByteSteps


class SparseProduct:
    """Any number of threads may call one at once."""

    def __init__(self, variant: Variant, problem: Problem) -> None:
        pool = shared_pool()
        self._job = np.array((*problem, *_plan(variant, problem, pool.threads)), SparseJob.dtype())
        entry = _SIGNATURE(_library(variant).address(ENTRY))
        self._run = partial(entry, pool.address, address(self._job))

    def __call__(self, *arrays: np.ndarray | None) -> None:
        """Run on `ARRAYS`, which must be as the problem says, with the GIL released."""
        if status := self._run(*arrays):
            if status == NO_MEMORY:
                raise MemoryError("matmul: no memory for temporaries")
            raise OutOfRangeError(f"matmul: {_FAULTS[status]}")


@cache
def _library(variant: Variant) -> Library:
    identity, emit = ("sparse", variant[1:], object.__basicsize__), partial(emit_entry, variant)
    return Library(identity, variant.isa, [ENTRY], emit, shared_pool().imports)


def _plan(variant: Variant, problem: Problem, threads: int) -> tuple[int, ...]:
    """The other fields of a `SparseJob`."""
    height, indexed_rows = variant.block[0], problem.indexed * variant.block[1]
    entries = problem.capacity * height * variant.block[1]
    reuse = entries // max(indexed_rows, 1)
    width, in_place = _choose_panel(variant, problem, indexed_rows, reuse)
    own_rows = 0 if in_place else indexed_rows  # which a thread keeps in its slot

    panels = problem.batches * ceil_div(problem.columns, width)
    work = (entries + problem.lines * height + own_rows) * ceil_div(width, variant.lanes)
    if panels * work < 2 * TILE_WORK:
        threads = 1
    # A thread that joins a panel first copies it, and a part that scatters has its own sums.
    wanted = ceil_div(threads * (1 if variant.scatters else TILES_PER_THREAD), panels)
    affordable = wanted if in_place else reuse // (REUSE if variant.scatters else 1)
    parts = max(min(wanted, affordable, work // TILE_WORK), 1)

    row_bytes = width * item_bytes(variant.sum_type)
    chunk = ceil_div(max(CHUNK_BYTES // row_bytes, CHUNK_ROWS), height)
    held_offset = CACHE_LINE + round_up(own_rows * row_bytes, CACHE_LINE)
    slot_bytes = round_up(held_offset + chunk * height * row_bytes, 2 * CACHE_LINE)
    tiles = panels * parts
    slots = tiles if variant.scatters and parts > 1 else min(threads, tiles)
    options = ALONE if slots == 1 else 0
    return width, parts, chunk, in_place, held_offset, slot_bytes, slots, options


def _choose_panel(variant: Variant, problem: Problem, rows: int, reuse: int) -> tuple[int, bool]:
    """Its width, and whether to gather from the dense operand where it lies.

    A copy is aligned, and its rows fall in all the sets of a cache. With a stride of a large power
    of two, that doubles the speed.
    """
    item, columns = item_bytes(variant.sum_type), problem.columns
    width = min(variant.widths[-1], 1 << (columns - 1).bit_length())
    _, row_stride, column_stride = problem.dense
    step = column_stride if columns > 1 else row_stride
    if variant.scatters or variant.dense_type != variant.sum_type or step != item:
        return width, False
    is_panel = columns == width and row_stride == width * item <= ALIGNMENT
    if not is_panel and reuse >= REUSE and rows * width * item <= STAGED_BYTES:
        return width, False
    return (width if width <= columns else width // 2), True
