"""Signed sums of whole matrices, on all threads, in one pass over memory."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tilewright.backends.cpu.builder import Builder, Module
from tilewright.backends.cpu.frame import FIRST_SIZE
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.microkernel import Rows
from tilewright.backends.cpu.native import Library
from tilewright.backends.cpu.pool import STAGE, address, shared_pool
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div, minimum
from tilewright.backends.cpu.walker import COUNT_PARAMETERS, TILE_PARAMETERS

Signs = tuple[tuple[int, ...], ...]
"""For each result, the factor of each term: 1, 0 or -1."""

TILE_ROWS = 16


class SignedSums:
    def __init__(self, isa: Isa, dtype: str, signs: Signs) -> None:
        self._dtype, self._signs = dtype, signs
        self._library = Library(("sums", dtype, signs), isa, STAGE, self._emit)

    def __call__(self, terms: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> None:
        """All have one shape, and all dense rows or all dense columns. A term may be a result."""
        arrays = [*terms, *results]
        if any(array.strides[1] != array.itemsize for array in arrays):
            arrays = [array.T for array in arrays]
        shape, dtype = arrays[0].shape, np.dtype(self._dtype)
        assert all(
            (a.shape, a.dtype, a.strides[1]) == (shape, dtype, dtype.itemsize) for a in arrays
        )
        places = np.array([(address(array), array.strides[0]) for array in arrays])
        shared_pool().run_stage(self._library, places, *shape)

    def _emit(self, module: Module) -> None:
        def count(k: Builder, frame: Pointer, _: Pointer) -> Int:
            tiles: Int = ceil_div(frame[FIRST_SIZE], TILE_ROWS)
            return tiles

        module.define("count", COUNT_PARAMETERS, count)
        module.define("tile", TILE_PARAMETERS, self._tile)

    def _tile(self, k: Builder, frame: Pointer, places: Pointer, tile: Value, *_: Value) -> None:
        rows, columns = frame[FIRST_SIZE], frame[FIRST_SIZE + 1]
        lanes, count = k.lanes_of(self._dtype), len(self._signs[0])
        matrices = [
            Rows(k.pointer(places[2 * i], self._dtype), places[2 * i + 1])
            for i in range(count + len(self._signs))
        ]
        with k.loop(tile * TILE_ROWS, minimum((tile + 1) * TILE_ROWS, rows)) as row:
            lines = [matrix.at(row) for matrix in matrices]

            def add(at: Int, mask: Int | None) -> None:
                terms = [(line + at).load(lanes, mask) for line in lines[:count]]
                for signs, line in zip(self._signs, lines[count:], strict=True):
                    signed = (x * sign for x, sign in zip(terms, signs, strict=True) if sign)
                    (line + at).store(reduce(operator.add, signed), mask)

            k.sweep(0, columns, lanes, add)
