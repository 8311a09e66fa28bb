"""A model's weights, of which each rank reads only its own columns and experts."""

import hashlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilewright import store
from tilewright.api import portable
from tilewright.api.precisions import CHUNK_VALUES, Arrays, Precision, common_type
from tilewright.api.preparing import cache_keys, cache_label, plain_arrays, stored_form
from tilewright.formats.packed import Layout, Packed
from tilewright.hardware.memory import lazy_zeros
from tilewright.models.checkpoint import Weights
from tilewright.models.weights import ExactMatrix, Matrix, OutputMatrix


class _Source(NamedTuple):
    parts: portable.Parts
    weights: Weights


class Shards:
    def __init__(self) -> None:
        self._sources: dict[int, _Source] = {}  # by the identity of what stands in for each
        self._stand_ins: list[np.ndarray] = []
        self._digest = hashlib.sha256()

    @property
    def digest(self) -> str:
        """Ranks that opened other checkpoints, or calibrated otherwise, differ in it."""
        return self._digest.hexdigest()

    def outline(self, precision: Precision, weights: Weights) -> Arrays:
        """As `prepared`, but the large matrices are never filled, and so take no memory."""
        arrays = plain_arrays(precision, weights)

        def defer(matrix: Matrix, layout: Layout, parts: portable.Parts, data: np.ndarray) -> None:
            if isinstance(matrix, OutputMatrix) and precision.tied_tables(weights):
                portable.fill(matrix, layout, parts, data)  # the embedding is made from it
            self._sources[id(data)] = _Source(parts, weights)
            self._stand_ins.append(data)
            self._digest.update(np.array(parts[0][0][0]).tobytes())

        for matrix in (matrix for matrix in precision.matrices if not precision.rounds(matrix)):
            if isinstance(matrix, ExactMatrix):
                precision.pack(matrix, weights, arrays)
                continue
            tensors = matrix.tensors(weights)
            layout = precision.layout(matrix, common_type(tensors).name)
            arrays[matrix.name] = data = precision.allocate(layout, matrix.operand_shape)
            defer(matrix, layout, [[tensor] for tensor in tensors], data)
        if precision.rounded:
            portable.unpack(precision, rounded(precision, weights), arrays, defer)
        precision.add_tied_tables(weights, arrays)
        for array in (arrays[name] for name in sorted(arrays) if arrays[name].ndim == 1):
            self._digest.update(array.tobytes())
        return arrays

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Packed) and id(value.data) in self._sources

    def read(
        self, matrix: Packed, columns: np.ndarray | None, experts: np.ndarray | None
    ) -> Packed:
        (*stack, depth, count), layout = matrix.shape, matrix.layout
        source = self._sources[id(matrix.data)]
        columns = np.arange(count) if columns is None else columns
        groups = np.arange(*stack or [1]) if experts is None else experts
        shape = (*[len(groups)] * len(stack), depth, len(columns))
        stored, dtype = layout.stack_shape(*shape), matrix.data.dtype
        data = lazy_zeros(math.prod(stored) * dtype.itemsize).view(dtype).reshape(stored)
        step = max(CHUNK_VALUES // (depth * layout.panel), 1) * layout.panel
        for slot, group in enumerate(groups):
            for start in range(0, len(columns), step):
                values = _rows(source.parts, group * count + columns[start : start + step])
                first = slot * layout.span(len(columns)) + start
                layout.arrange(values.astype(dtype, copy=False), data, first)
                source.weights.release()
        return Packed(layout, shape, data)


def _rows(parts: portable.Parts, rows: np.ndarray) -> np.ndarray:
    """Some rows, in order, of tensors that are stacked."""
    found, first = [], 0
    for tensors in parts:
        if len(own := rows[(rows >= first) & (rows < first + len(tensors[0]))] - first):
            found.append(np.concat([tensor[own] for tensor in tensors], axis=1))
        first += len(tensors[0])
    return np.concat(found)


def rounded(precision: Precision, weights: Weights) -> Mapping[str, np.ndarray]:
    """From a quantised folder, or from the cache, into which the whole model is quantised once."""
    if weights.precision and not precision.is_copy:
        return weights.as_stored()
    key, _ = cache_keys(precision, weights)
    if (stored := store.read(key)) is None:
        stored = stored_form(precision, weights)
        about = cache_label(precision, packed=False)
        stored = (store.write(key, stored, about) and store.read(key)) or stored
    return stored
