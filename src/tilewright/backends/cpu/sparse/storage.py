"""The arrays of a compressed matrix: taken from SciPy's formats, or made from a dense one."""

from typing import Any

import numpy as np

from tilewright.errors import InputError, OutOfRangeError, ShapeError

Shape = tuple[int, ...]
Compressed = tuple[bool, np.ndarray, np.ndarray, np.ndarray]
"""Whether its lines are rows, then their starts, the blocks' indices and the blocks' values.

The arrays are contiguous, and the first two are both int32 or both int64.
"""

OUTSIDE = "the sparse matrix has an index that is negative or outside its shape"
DISORDERED = "the sparse matrix's indptr does not rise from 0 to at most its number of entries"

_COMPRESSED = ("csr", "csc", "bsr")
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def of_scipy(name: str, matrix: Any, by_rows: bool) -> Compressed:
    """A compressed format is taken as it lies. `by_rows` is the way to compress another."""
    is_vector = len(matrix.shape) == 1  # which is one line, either way
    if matrix.format not in _COMPRESSED:
        if matrix.format == "coo":
            _check_coordinates(name, matrix)
        matrix = matrix.tocsr() if by_rows or is_vector else matrix.tocsc()
    starts, indices = matrix.indptr, matrix.indices
    index_type = _INT32 if starts.dtype == indices.dtype == _INT32 else _INT64
    return (
        by_rows if is_vector else matrix.format != "csc",
        np.ascontiguousarray(starts, index_type),
        np.ascontiguousarray(indices, index_type),
        np.ascontiguousarray(matrix.data),
    )


def measure(
    name: str, shape: Shape, starts: Shape, indices: Shape, values: Shape
) -> tuple[tuple[int, int], int, int, int]:
    """A block's shape, the lines, the room for blocks, and the bound on indices.

    `shape` has the axis of the lines first. The rest are the shapes of the three arrays.
    """
    block = values[1:] or (1, 1)
    is_tiled = len(block) == 2 and all(block) and not (shape[0] % block[0] or shape[1] % block[1])
    if not is_tiled or len(indices) != 1 or starts != (shape[0] // block[0] + 1,):
        raise InputError(
            f"{name}: the sparse matrix's arrays do not fit its shape: "
            f"indptr is {starts}, indices is {indices}, data is {values}"
        )
    return (block[0], block[1]), starts[0] - 1, min(indices[0], values[0]), shape[1] // block[1]


def snapshot_columns(matrix: Any) -> Compressed:
    """A read-only copy of a NumPy or SciPy matrix, by columns. Blocks stay blocks."""
    if isinstance(matrix, np.ndarray):
        columns, indices = np.nonzero(matrix.T != 0)
        starts = np.searchsorted(columns, np.arange(matrix.shape[1] + 1))
        values = matrix[indices, columns]
    else:
        by_rows, *arrays = of_scipy("pack", matrix, by_rows=False)
        _check_lines("pack", matrix.shape if by_rows else matrix.shape[::-1], *arrays)
        starts, indices, values = arrays
        if by_rows:
            transposed = matrix.T if matrix.format == "bsr" else matrix.tocsc()
            starts, indices, values = transposed.indptr, transposed.indices, transposed.data
    index_type = _INT32 if max(matrix.shape[0], len(values)) < 1 << 31 else _INT64
    copies = starts.astype(index_type), indices.astype(index_type), values.copy()
    for array in copies:
        array.flags.writeable = False
    return False, *copies


# The kernels check every number as they read it, but SciPy's conversions trust them all.


def _check_lines(
    name: str, shape: Shape, starts: np.ndarray, indices: np.ndarray, values: np.ndarray
) -> None:
    *_, capacity, bound = measure(name, shape, starts.shape, indices.shape, values.shape)
    if starts[0] != 0 or starts[-1] > capacity or (starts[1:] < starts[:-1]).any():
        raise OutOfRangeError(f"{name}: {DISORDERED}")
    _check_range(name, indices[: starts[-1]], bound)


def _check_coordinates(name: str, matrix: Any) -> None:
    if matrix.ndim > 2:
        raise ShapeError(f"{name}: a sparse operand has at most two axes, not {matrix.shape}")
    for coordinates, size in zip(matrix.coords, matrix.shape, strict=True):
        if coordinates.shape != matrix.data.shape:
            raise InputError(f"{name}: the sparse matrix's coordinates and data differ in length")
        _check_range(name, coordinates, size)


def _check_range(name: str, indices: np.ndarray, bound: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < bound:
        raise OutOfRangeError(f"{name}: {OUTSIDE}")
