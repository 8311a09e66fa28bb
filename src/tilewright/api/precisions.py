"""From a checkpoint's tensors to the arrays that kernels read, for each precision."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tilewright import store
from tilewright.api.calibration import calibrate
from tilewright.api.devices import Device
from tilewright.api.text import Tokenizer
from tilewright.errors import ModelError
from tilewright.formats import FLOAT8
from tilewright.formats.float8 import BLOCK, BlockScaled
from tilewright.formats.int8 import DEPTH_MULTIPLE
from tilewright.formats.packed import Layout, Packed
from tilewright.hardware.memory import lazy_zeros
from tilewright.lang import trees
from tilewright.lang.conditioned import Conditioned, channel_scales, quantize
from tilewright.models.base import Encoder, Family
from tilewright.models.checkpoint import Checkpoint, Weights
from tilewright.models.weights import ExactMatrix, Matrix, OutputMatrix, Table, Vector, Weight
from tilewright.progress import Progress

if TYPE_CHECKING:
    from tilewright.api.on_gpu import Gpu

Arrays = dict[str, np.ndarray]
CHUNK_VALUES = 1 << 20  # converted at a time, which bounds the memory that preparing takes


class Precision:
    """Prepares one model's weights, or finds them in the cache."""

    dtype: str | None = None  # of the matrices that it rounds

    def __init__(
        self,
        checkpoint: Checkpoint,
        family: Family,
        tokenizer: Tokenizer | None,
        device: Device,
        progress: Progress,
    ) -> None:
        self.checkpoint, self.family, self.progress = checkpoint, family, progress
        self.tokenizer, self.device = tokenizer, device
        self.parameters = family.parameters()
        self.leaves: list[Weight] = []
        trees.flatten(self.parameters, lambda item: isinstance(item, Weight), self.leaves)
        self.matrices = [leaf for leaf in self.leaves if isinstance(leaf, Matrix)]

    @property
    def needs_exact_copy(self) -> bool:
        """Whether the shortest texts need lossless weights too: see `ExactWhenShort`."""
        return False

    @property
    def _rounded(self) -> list[Matrix]:
        return [matrix for matrix in self.matrices if self._rounds(matrix)]

    def _rounds(self, matrix: Matrix) -> bool:
        return self.dtype is not None and not isinstance(matrix, ExactMatrix)

    def cache_type(self, stored_type: str) -> str:
        return self.device.cache_type(self.dtype or stored_type)

    def matrix_bytes(self, stored_type: str) -> int:
        """The size of the packed matrices, given the type of the checkpoint's values."""
        exact = [m for m in self.matrices if self.needs_exact_copy or not self._rounds(m)]
        rounded = sum(math.prod(self._shape(matrix)) for matrix in self._rounded)
        exact_bytes = np.dtype(stored_type).itemsize * sum(math.prod(m.shape) for m in exact)
        return rounded * np.dtype(self.dtype).itemsize + exact_bytes

    def _shape(self, matrix: Matrix) -> tuple[int, ...]:
        """Of a matrix that it rounds."""
        return matrix.operand_shape

    def _prepare(self, weights: Weights, arrays: Arrays) -> None:
        """Add the arrays of all matrices."""
        for matrix in self._each_matrix("Packing", self.matrices):
            self._pack(matrix, weights, arrays)

    def _pack(self, matrix: Matrix, weights: Weights, arrays: Arrays) -> None:
        own = _common_type(matrix.tensors(weights)).name
        dtype = self.dtype if self.dtype and self._rounds(matrix) else own
        layout = self.device.layout(dtype)
        arrays[matrix.name] = data = _allocate(layout, matrix.operand_shape)
        for start, columns in _chunks(matrix, weights, layout):
            if dtype != own:
                with np.errstate(over="ignore"):
                    columns = columns.astype(dtype)
                if not np.isfinite(columns).all():
                    raise ModelError(f"{matrix.name} has values that {dtype} cannot hold")
            layout.arrange(columns, data, start)

    def _matrix(self, matrix: Matrix, arrays: Arrays) -> Any:
        """What the model multiplies by."""
        data = arrays[matrix.name]
        return Packed(self.device.layout(data.dtype.name), matrix.operand_shape, data)

    def load(self, weights: Weights) -> tuple[Any, int]:
        """The parameter tree with values in place of names, and the bytes that they take."""
        # Every name and shape is checked before any slow work starts.
        tensors = {leaf: leaf.tensors(weights) for leaf in self.leaves}
        self._warn_of_unused(weights)
        key = store.key(
            type(self).__name__,
            store.source_digest(),
            self.device.key,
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


def _chunks(
    matrix: Matrix, weights: Weights, layout: Layout, multiple: int = 1
) -> Iterator[tuple[int, np.ndarray]]:
    """The stacked tensors in runs of whole panels, each with its first column in the layout."""
    parts, (*stack, depth, count) = matrix.tensors(weights), matrix.operand_shape
    unit = multiple * layout.panel
    step = max(CHUNK_VALUES // (depth * unit), 1) * unit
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


class BFloat16(Precision):
    dtype = "bfloat16"


class Float16(Precision):
    dtype = "float16"


class Float8(Precision):
    """Weights and activations have a scale for each block, so it needs no calibration."""

    dtype = FLOAT8.dtype

    def _pack(self, matrix: Matrix, weights: Weights, arrays: Arrays) -> None:
        if not self._rounds(matrix):
            return super()._pack(matrix, weights, arrays)
        layout, scales = self.device.layout(self.dtype), []
        arrays[matrix.name] = data = _allocate(layout, matrix.operand_shape)
        for start, columns in _chunks(matrix, weights, layout, BLOCK):
            values, own_scales = cast("Gpu", self.device).to_float8(columns)
            _check_finite(matrix, own_scales)
            layout.arrange(values, data, start)
            scales.append(own_scales)
        shape = math.prod(matrix.operand_shape[:-2]), -1, scales[0].shape[1]
        arrays[f"{matrix.name}.scales"] = np.concat(scales).reshape(shape)
        return None

    def _matrix(self, matrix: Matrix, arrays: Arrays) -> Any:
        packed, scales = super()._matrix(matrix, arrays), arrays.get(f"{matrix.name}.scales")
        return packed if scales is None else BlockScaled(**vars(packed), scales=scales)


class Int8(Precision):
    """Conditioned int8.

    Calibration runs on a first quantisation that is only rotated, which is close enough for
    statistics, so the model never has to fit in memory at the checkpoint's precision.
    """

    dtype = "int8"

    @property
    def needs_exact_copy(self) -> bool:
        return isinstance(self.family, Encoder) and not self.family.label_count

    def _shape(self, matrix: Matrix) -> tuple[int, ...]:
        *stack, depth, count = matrix.operand_shape
        return *stack, depth + -depth % DEPTH_MULTIPLE, count

    def _prepare(self, weights: Weights, arrays: Arrays) -> None:
        for matrix in self.matrices:
            if isinstance(matrix, ExactMatrix):
                self._pack(matrix, weights, arrays)
                continue
            depth = matrix.shape[1]
            arrays[matrix.name] = _allocate(self.device.layout(self.dtype), self._shape(matrix))
            self._share_input(arrays, [matrix], depth, np.ones(depth, np.float32))
        weight_squares = self._quantize(weights, arrays, "Measuring")

        inputs = calibrate(
            self.family,
            self.parameters,
            self._values(arrays),
            self.device,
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
        layout, weight_squares = self.device.layout(self.dtype), {}
        for matrix in self._each_matrix(stage, self._rounded):
            scales, means = self._input(matrix, arrays)
            results = []
            for start, columns in _chunks(matrix, weights, layout):
                values, *others = quantize(columns, scales, 0 * scales if means is None else means)
                layout.arrange(values, arrays[matrix.name], start)
                results.append(others)
            column_scales, biases, squares = zip(*results, strict=True)
            weight_squares[matrix] = np.sum(squares, axis=0)
            _check_finite(matrix, weight_squares[matrix])
            *stack, _, count = matrix.operand_shape
            arrays[f"{matrix.name}.scales"] = np.concat(column_scales).reshape(*stack, count)
            if means is not None:
                arrays[f"{matrix.name}.bias"] = np.concat(biases).reshape(*stack, count)
        return weight_squares

    def _matrix(self, matrix: Matrix, arrays: Arrays) -> Any:
        if isinstance(matrix, ExactMatrix):
            return super()._matrix(matrix, arrays)
        name = matrix.name
        values = Packed(self.device.layout(self.dtype), self._shape(matrix), arrays[name])
        return Conditioned(
            values,
            arrays[f"{name}.scales"],
            *self._input(matrix, arrays),
            arrays.get(f"{name}.bias"),
        )


def _check_finite(matrix: Matrix, summary: np.ndarray) -> None:
    if not np.isfinite(summary).all():
        raise ModelError(f"{matrix.name} holds NaN or infinity: the checkpoint is damaged")


PRECISIONS: dict[str | None, type[Precision]] = {
    None: Lossless,
    "bfloat16": BFloat16,
    "float16": Float16,
    "float8": Float8,
    "int8": Int8,
}
