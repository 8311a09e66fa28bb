"""From a checkpoint's tensors to the arrays that kernels read, for each precision."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tilewright import store
from tilewright.api.calibration import calibrate
from tilewright.api.text import Tokenizer
from tilewright.backends.cpu.isa import choose_isa
from tilewright.errors import ModelError
from tilewright.formats import FORMATS, INT8
from tilewright.formats.int8 import DEPTH_MULTIPLE
from tilewright.formats.packed import Layout, Packed
from tilewright.hardware.memory import lazy_zeros
from tilewright.lang import trees
from tilewright.lang.conditioned import Conditioned, channel_scales, quantize
from tilewright.models.base import Encoder, Family
from tilewright.models.checkpoint import Checkpoint, Weights
from tilewright.models.weights import ExactMatrix, Matrix, OutputMatrix, Table, Vector, Weight
from tilewright.progress import Progress

Arrays = dict[str, np.ndarray]
CHUNK_VALUES = 1 << 20  # converted at a time, which bounds the memory that preparing takes


class Precision(ABC):
    """Prepares one model's weights, or finds them in the cache."""

    cache_type: str

    def __init__(
        self,
        checkpoint: Checkpoint,
        family: Family,
        tokenizer: Tokenizer | None,
        progress: Progress,
    ) -> None:
        self.checkpoint, self.family, self.progress = checkpoint, family, progress
        self.tokenizer, self.isa = tokenizer, choose_isa()
        self.parameters = family.parameters()
        self.leaves: list[Weight] = []
        trees.flatten(self.parameters, lambda item: isinstance(item, Weight), self.leaves)
        self.matrices = [leaf for leaf in self.leaves if isinstance(leaf, Matrix)]

    @property
    def needs_exact_copy(self) -> bool:
        """Whether the shortest texts need lossless weights too: see `ExactWhenShort`."""
        return False

    @abstractmethod
    def matrix_bytes(self, item_bytes: int) -> int:
        """The size of the packed matrices, given the size of a value in the checkpoint."""

    @abstractmethod
    def _prepare(self, weights: Weights, arrays: Arrays) -> None:
        """Add the arrays of all matrices."""

    def _pack(self, matrix: Matrix, weights: Weights) -> np.ndarray:
        """A matrix's own values, only rearranged."""
        layout = self.isa.layout(FORMATS[_common_type(matrix.tensors(weights)).name])
        data = _allocate(layout, matrix.operand_shape)
        for start, columns in _chunks(matrix, weights, layout):
            layout.arrange(columns, data, start)
        return data

    def _matrix(self, matrix: Matrix, arrays: Arrays) -> Any:
        """What the model multiplies by."""
        data = arrays[matrix.name]
        return Packed(self.isa.layout(FORMATS[data.dtype.name]), matrix.operand_shape, data)

    def load(self, weights: Weights) -> tuple[Any, int]:
        """The parameter tree with values in place of names, and the bytes that they take."""
        # Every name and shape is checked before any slow work starts.
        tensors = {leaf: leaf.tensors(weights) for leaf in self.leaves}
        self._warn_of_unused(weights)
        key = store.key(
            type(self).__name__,
            store.source_digest(),
            self.isa.name,
            self.checkpoint.folder.resolve(),
            self.checkpoint.config.values,
            weights.fingerprint(),
        )
        arrays = store.read(key)
        if arrays is None:
            arrays = {}
            for leaf, parts in tensors.items():
                if isinstance(leaf, Table):
                    (arrays[leaf.name],) = parts
                elif isinstance(leaf, Vector):
                    arrays[leaf.name] = np.concat([part.astype(np.float32) for part in parts])
            self._prepare(weights, arrays)
            self.progress("Saving", 0, 1)
            arrays = (store.write(key, arrays) and store.read(key)) or arrays
            self.progress("Saving", 1, 1)
            weights.release()
        values = trees.replace(self.parameters, Weight, self._values(arrays).__getitem__)
        return values, sum(array.nbytes for array in arrays.values())

    def _warn_of_unused(self, weights: Weights) -> None:
        used = {name for leaf in self.leaves for name in leaf.names}
        if unused := [name for name in weights if name not in used]:
            message = f"config.json leaves {len(unused)} tensors unused, such as {unused[0]}"
            warnings.warn(f"{self.checkpoint.name}: {message}", stacklevel=4)

    def _values(self, arrays: Arrays) -> dict[Weight, Any]:
        return {
            leaf: self._matrix(leaf, arrays) if isinstance(leaf, Matrix) else arrays[leaf.name]
            for leaf in self.leaves
        }

    def _each_matrix(self, stage: str, matrices: list[Matrix]) -> Iterator[Matrix]:
        done, total = 0, sum(math.prod(matrix.shape) for matrix in matrices)
        for matrix in matrices:
            self.progress(stage, done, total)
            yield matrix
            done += math.prod(matrix.shape)
        self.progress(stage, total, total)


def _common_type(parts: list[np.ndarray]) -> np.dtype:
    return parts[0].dtype if len({part.dtype for part in parts}) == 1 else np.dtype(np.float32)


def _chunks(matrix: Matrix, weights: Weights, layout: Layout) -> Iterator[tuple[int, np.ndarray]]:
    """The stacked tensors in runs of whole panels, each with its first column in the layout."""
    parts, (*stack, depth, count) = matrix.tensors(weights), matrix.operand_shape
    step = max(CHUNK_VALUES // (depth * layout.panel), 1) * layout.panel
    dtype = _common_type(parts)
    for number, group in enumerate([[part] for part in parts] if stack else [parts]):
        offsets = np.cumsum([0, *map(len, group)])
        for start in range(0, count, step):
            pieces = [
                part[max(start - offset, 0) : max(start + step - offset, 0)]
                for part, offset in zip(group, offsets, strict=False)
            ]
            chunk = np.concat([piece.astype(dtype, copy=False) for piece in pieces])
            yield number * layout.span(count) + start, chunk
            weights.release()


def _allocate(layout: Layout, operand_shape: tuple[int, ...]) -> np.ndarray:
    shape, dtype = layout.stack_shape(*operand_shape), np.dtype(layout.format.dtype)
    return (
        lazy_zeros(math.prod(shape) * dtype.itemsize, huge_pages=False).view(dtype).reshape(shape)
    )


class Lossless(Precision):
    """The checkpoint's own values, only rearranged."""

    cache_type = "float32"

    def matrix_bytes(self, item_bytes: int) -> int:
        return item_bytes * sum(math.prod(matrix.shape) for matrix in self.matrices)

    def _prepare(self, weights: Weights, arrays: Arrays) -> None:
        for matrix in self._each_matrix("Packing", self.matrices):
            arrays[matrix.name] = self._pack(matrix, weights)


class Int8(Precision):
    """Conditioned int8.

    Calibration runs on a first quantisation that is only rotated, which is close enough for
    statistics, so the model never has to fit in memory at the checkpoint's precision.
    """

    cache_type = "int16"

    @property
    def needs_exact_copy(self) -> bool:
        return isinstance(self.family, Encoder) and not self.family.label_count

    @property
    def _rounded(self) -> list[Matrix]:
        return [matrix for matrix in self.matrices if not isinstance(matrix, ExactMatrix)]

    def matrix_bytes(self, item_bytes: int) -> int:
        exact = [m for m in self.matrices if self.needs_exact_copy or isinstance(m, ExactMatrix)]
        rounded = sum(math.prod(_padded_shape(matrix)) for matrix in self._rounded)
        return rounded + item_bytes * sum(math.prod(matrix.shape) for matrix in exact)

    def _prepare(self, weights: Weights, arrays: Arrays) -> None:
        for matrix in self.matrices:
            if isinstance(matrix, ExactMatrix):
                arrays[matrix.name] = self._pack(matrix, weights)
                continue
            depth = matrix.shape[1]
            arrays[matrix.name] = _allocate(self.isa.layout(INT8), _padded_shape(matrix))
            self._share_input(arrays, [matrix], depth, np.ones(depth, np.float32))
        weight_squares = self._quantize(weights, arrays, "Measuring")

        inputs = calibrate(
            self.family,
            self.parameters,
            self._values(arrays),
            self.cache_type,
            self.tokenizer,
            self.progress,
        )
        for name in [name for name in arrays if name.startswith("input")]:
            del arrays[name]
        for number, seen in enumerate(inputs):
            squares = seen.squares / seen.weight
            if isinstance(seen.matrices[0], OutputMatrix) or isinstance(self.family, Encoder):
                means = seen.sums / seen.weight
                arrays[f"input{number}.means"] = means.astype(np.float32)
                squares = squares - means**2
            scales = channel_scales(squares, np.sum([weight_squares[m] for m in seen.matrices], 0))
            self._share_input(arrays, seen.matrices, number, scales)
        self._quantize(weights, arrays, "Quantising")

    def _share_input(
        self, arrays: Arrays, matrices: Sequence[Matrix], number: int, scales: np.ndarray
    ) -> None:
        """Matrices with one input get the very same scales, which lets them share a kernel."""
        arrays[f"input{number}.scales"] = scales
        arrays.update({f"{matrix.name}.input": np.array(number) for matrix in matrices})

    def _input(self, matrix: Matrix, arrays: Arrays) -> tuple[np.ndarray, np.ndarray | None]:
        number = arrays[f"{matrix.name}.input"]
        return arrays[f"input{number}.scales"], arrays.get(f"input{number}.means")

    def _quantize(self, weights: Weights, arrays: Arrays, stage: str) -> dict[Matrix, np.ndarray]:
        """Quantise under the current conditioning. Returns each channel's sum of squares."""
        layout, weight_squares = self.isa.layout(INT8), {}
        for matrix in self._each_matrix(stage, self._rounded):
            scales, means = self._input(matrix, arrays)
            results = []
            for start, columns in _chunks(matrix, weights, layout):
                values, *others = quantize(columns, scales, 0 * scales if means is None else means)
                layout.arrange(values, arrays[matrix.name], start)
                results.append(others)
            column_scales, biases, squares = zip(*results, strict=True)
            weight_squares[matrix] = np.sum(squares, axis=0)
            if not np.isfinite(weight_squares[matrix]).all():
                raise ModelError(f"{matrix.name} holds NaN or infinity: the checkpoint is damaged")
            *stack, _, count = matrix.operand_shape
            arrays[f"{matrix.name}.scales"] = np.concat(column_scales).reshape(*stack, count)
            if means is not None:
                arrays[f"{matrix.name}.bias"] = np.concat(biases).reshape(*stack, count)
        return weight_squares

    def _matrix(self, matrix: Matrix, arrays: Arrays) -> Any:
        if isinstance(matrix, ExactMatrix):
            return super()._matrix(matrix, arrays)
        name = matrix.name
        values = Packed(self.isa.layout(INT8), _padded_shape(matrix), arrays[name])
        return Conditioned(
            values,
            arrays[f"{name}.scales"],
            *self._input(matrix, arrays),
            arrays.get(f"{name}.bias"),
        )


def _padded_shape(matrix: Matrix) -> tuple[int, ...]:
    *stack, depth, count = matrix.operand_shape
    return *stack, depth + -depth % DEPTH_MULTIPLE, count


PRECISIONS: dict[str | None, type[Precision]] = {None: Lossless, "int8": Int8}
