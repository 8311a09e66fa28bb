"""From a checkpoint's tensors to the arrays that kernels read, for precisions that need no text."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tilewright.api.devices import Device
from tilewright.api.text import Tokenizer
from tilewright.errors import InputError, ModelError
from tilewright.formats import FLOAT8, INT16, Format
from tilewright.formats.float8 import BLOCK, BlockScaled
from tilewright.formats.packed import Layout, Packed
from tilewright.hardware.memory import hollow, lazy_zeros
from tilewright.ir.paged import SCALED_TYPES
from tilewright.ir.types import HALF_TYPES
from tilewright.lang import trees
from tilewright.lang.conditioned import Conditioned
from tilewright.models.base import Family, Generator
from tilewright.models.checkpoint import Checkpoint, Weights
from tilewright.models.weights import ExactMatrix, Matrix, Table, Weight
from tilewright.progress import Progress

if TYPE_CHECKING:
    from tilewright.api.on_gpu import Gpu

Arrays = dict[str, np.ndarray]
Quantize = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
CHUNK_VALUES = 1 << 20  # converted at a time, which bounds the memory that preparing takes


class Precision:
    """Prepares one model's weights."""

    dtype: str | None = None  # of the matrices that it rounds
    calibrates = has_int4 = False
    is_copy = False  # beside another precision's, and so never what a quantised folder holds

    def __init__(
        self,
        checkpoint: Checkpoint,
        family: Family,
        tokenizer: Tokenizer | None,
        device: Device,
        progress: Progress,
        texts: list[list[int]] | None = None,
        kv_precision: str | None = None,
    ) -> None:
        self.checkpoint, self.family, self.progress = checkpoint, family, progress
        self.tokenizer, self.device, self.texts = tokenizer, device, texts  # to calibrate on
        self.kv_precision = checked_kv_precision(kv_precision)
        self.parameters = family.parameters()
        self.leaves: list[Weight] = []
        trees.flatten(self.parameters, lambda item: isinstance(item, Weight), self.leaves)
        self.matrices = [leaf for leaf in self.leaves if isinstance(leaf, Matrix)]

    @property
    def needs_finer_copy(self) -> bool:
        """Whether the shortest texts need one: see `FinerWhenShort`."""
        return False

    def finer_copy(self) -> Precision:
        """A GPU would multiply int16 as float16, which is not fine enough."""
        kind = Int16 if self.device.name == "cpu" else Lossless
        copy = kind(self.checkpoint, self.family, None, self.device, self.progress)
        copy.is_copy = True
        return copy

    @property
    def rounded(self) -> list[Matrix]:
        return [matrix for matrix in self.matrices if self.rounds(matrix)]

    def rounds(self, matrix: Matrix) -> bool:
        return self.dtype is not None and not isinstance(matrix, ExactMatrix)

    def cache_type(self, stored_type: str) -> str:
        if self.kv_precision and self._has_odd_heads:
            raise InputError("kv_precision needs attention heads of an even size")
        return self.kv_precision or self.usual_cache_type(self.dtype or stored_type)

    def usual_cache_type(self, weights_type: str) -> str:
        usual = self.device.cache_type(weights_type)
        return "float32" if usual in SCALED_TYPES and self._has_odd_heads else usual

    @property
    def _has_odd_heads(self) -> bool:
        """A cache of integers holds pairs."""
        return isinstance(self.family, Generator) and self.family.head_size % 2 == 1

    def matrix_bytes(self, stored_type: str) -> int:
        """The size of the packed matrices, given the type of the checkpoint's values."""
        exact = [matrix for matrix in self.matrices if not self.rounds(matrix)]
        rounded = sum(math.prod(self.shape(matrix)) for matrix in self.rounded)
        exact_bytes = np.dtype(stored_type).itemsize * sum(math.prod(m.shape) for m in exact)
        copy_bytes = self.finer_copy().matrix_bytes(stored_type) if self.needs_finer_copy else 0
        return rounded * np.dtype(self.dtype).itemsize + exact_bytes + copy_bytes

    def shape(self, matrix: Matrix) -> tuple[int, ...]:
        """Of a matrix that it rounds."""
        return matrix.operand_shape

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """For an array of which the model has many, or that is as large as its vocabulary."""
        return np.ndarray(shape, dtype, self._memory(math.prod(shape) * np.dtype(dtype).itemsize))

    def kept(self, values: np.ndarray) -> np.ndarray:
        """A copy in such memory."""
        copy = self.zeros(values.shape, values.dtype)
        copy[...] = values
        return copy

    def _memory(self, nbytes: int) -> np.ndarray:
        return lazy_zeros(nbytes, huge_pages=False)

    def allocate(self, layout: Layout, operand_shape: tuple[int, ...]) -> np.ndarray:
        return self.zeros(layout.stack_shape(*operand_shape), layout.format.dtype)

    def prepare(self, weights: Weights, arrays: Arrays) -> None:
        """Add the arrays of all matrices."""
        for matrix in self.each_matrix("Packing", self.matrices):
            self.pack(matrix, weights, arrays)

    def outline(self, stored_type: str) -> Arrays:
        """Arrays like the prepared ones, which hold nothing. A model can be traced with them."""
        arrays: Arrays = {}
        for leaf in self.leaves:
            if not isinstance(leaf, Matrix):
                dtype = stored_type if isinstance(leaf, Table) else "float32"
                arrays[leaf.name] = hollow(leaf.shape, dtype)
            elif self.rounds(leaf):
                layout = self.layout(leaf, str(self.dtype))
                arrays[leaf.name] = hollow(
                    layout.stack_shape(*self.shape(leaf)), layout.format.dtype
                )
                if np.dtype(self.dtype).kind == "i":
                    *stack, _, count = leaf.operand_shape
                    arrays[f"{leaf.name}.scales"] = hollow((*stack, count), "float32")
            else:
                shape = self.layout(leaf, stored_type).stack_shape(*leaf.operand_shape)
                arrays[leaf.name] = hollow(shape, stored_type)
        return arrays

    def pack(self, matrix: Matrix, weights: Weights, arrays: Arrays) -> None:
        own = common_type(matrix.tensors(weights)).name
        dtype = self.dtype if self.dtype and self.rounds(matrix) else own
        layout = self.layout(matrix, dtype)
        arrays[matrix.name] = data = self.allocate(layout, matrix.operand_shape)
        for start, columns in chunks(matrix, weights, layout):
            if dtype != own:
                with np.errstate(over="ignore"):
                    columns = columns.astype(dtype)
                if not np.isfinite(columns).all():
                    raise ModelError(f"{matrix.name} has values that {dtype} cannot hold")
            layout.arrange(columns, data, start)

    def pack_scaled(
        self, matrix: Matrix, weights: Weights, arrays: Arrays, quantize: Quantize, panels: int = 1
    ) -> np.ndarray:
        """`quantize` is given a multiple of so many `panels`. Returns all its scales."""
        layout, scales = self.layout(matrix, str(self.dtype)), []
        arrays[matrix.name] = data = self.allocate(layout, matrix.operand_shape)
        for start, columns in chunks(matrix, weights, layout, panels):
            with np.errstate(invalid="ignore", over="ignore"):
                values, own_scales = quantize(columns)
            check_finite(matrix, own_scales)
            layout.arrange(values, data, start)
            scales.append(own_scales)
        return np.concat(scales)

    def _matrix(self, matrix: Matrix, arrays: Arrays) -> Any:
        """What the model multiplies by."""
        return self.packed(matrix, arrays)

    def packed(self, matrix: Matrix, arrays: Arrays) -> Packed:
        data = arrays[matrix.name]
        shape = self.shape(matrix) if self.rounds(matrix) else matrix.operand_shape
        return Packed(self.layout(matrix, data.dtype.name), shape, data)

    def layout(self, matrix: Matrix, dtype: str) -> Layout:
        return self.device.layout(dtype, self.rounds(matrix) and _pairs_up(matrix))

    def tied_tables(self, weights: Weights) -> list[Table]:
        """Those that it takes from the rounded output matrix, and so need not be stored."""
        return []

    def add_tied_tables(self, weights: Weights, arrays: Arrays) -> None:
        return

    def values(self, arrays: Arrays) -> dict[Weight, Any]:
        return {
            leaf: self._matrix(leaf, arrays) if isinstance(leaf, Matrix) else arrays[leaf.name]
            for leaf in self.leaves
        }

    def tree(self, arrays: Arrays) -> Any:
        """The parameters, with values in place of names."""
        return trees.replace(self.parameters, Weight, self.values(arrays).__getitem__)

    def each_matrix(self, stage: str, matrices: list[Matrix]) -> Iterator[Matrix]:
        done, total = 0, sum(math.prod(matrix.shape) for matrix in matrices)
        for matrix in matrices:
            self.progress(stage, done, total)
            yield matrix
            done += math.prod(matrix.shape)
        self.progress(stage, total, total)


def checked_kv_precision(name: object) -> str | None:
    if (name := name.lower() if isinstance(name, str) else name) not in (None, "int8"):
        raise InputError(f"kv_precision is {name!r}, but must be int8 or None")
    return name


def stated_type(checkpoint: Checkpoint, otherwise: str) -> str:
    """Of its values, going by its config."""
    stated = checkpoint.config.get("dtype", checkpoint.config.get("torch_dtype"))
    return str(stated if stated in ("float32", *HALF_TYPES) else otherwise)


def common_type(parts: list[np.ndarray]) -> np.dtype:
    return parts[0].dtype if len({part.dtype for part in parts}) == 1 else np.dtype(np.float32)


def chunks(
    matrix: Matrix, weights: Weights, layout: Layout, multiple: int = 1
) -> Iterator[tuple[int, np.ndarray]]:
    """The stacked tensors in runs of whole panels, each with its first column in the layout."""
    parts, (*stack, depth, count) = matrix.tensors(weights), matrix.operand_shape
    unit = multiple * layout.panel
    step = max(CHUNK_VALUES // (depth * unit), 1) * unit
    dtype = common_type(parts)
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


class Lossless(Precision):
    """The checkpoint's own values, only rearranged."""


class BFloat16(Precision):
    dtype = "bfloat16"


class Float16(Precision):
    dtype = "float16"


class Float8(Precision):
    """Weights and activations have a scale for each block, so it needs no calibration."""

    dtype = FLOAT8.dtype

    def pack(self, matrix: Matrix, weights: Weights, arrays: Arrays) -> None:
        if not self.rounds(matrix):
            return super().pack(matrix, weights, arrays)
        scales = self.pack_scaled(
            matrix, weights, arrays, cast("Gpu", self.device).to_float8, BLOCK
        )
        shape = math.prod(matrix.operand_shape[:-2]), -1, scales.shape[1]
        arrays[f"{matrix.name}.scales"] = scales.reshape(shape)
        return None

    def _matrix(self, matrix: Matrix, arrays: Arrays) -> Any:
        packed, scales = super()._matrix(matrix, arrays), arrays.get(f"{matrix.name}.scales")
        return packed if scales is None else BlockScaled(**vars(packed), scales=scales)


class ScaledByColumn(Precision):
    """Its format quantises each whole column by itself, so it needs no calibration."""

    format: Format

    def pack(self, matrix: Matrix, weights: Weights, arrays: Arrays) -> None:
        if not self.rounds(matrix):
            return super().pack(matrix, weights, arrays)
        scales = self.pack_scaled(
            matrix, weights, arrays, lambda each: self.format.quantize(np, each.astype(np.float32))
        )
        arrays[f"{matrix.name}.scales"] = scales.reshape(*matrix.operand_shape[:-2], -1)
        return None

    def layout(self, matrix: Matrix, dtype: str) -> Layout:
        return super().layout(matrix, repr(self.format) if self.rounds(matrix) else dtype)

    def _matrix(self, matrix: Matrix, arrays: Arrays) -> Any:
        packed, scales = super()._matrix(matrix, arrays), arrays.get(f"{matrix.name}.scales")
        return packed if scales is None else Conditioned(packed, scales)


class Int16(ScaledByColumn):
    """So fine that it needs no conditioning."""

    format, dtype = INT16, "int16"

    def rounds(self, matrix: Matrix) -> bool:
        return super().rounds(matrix) and _pairs_up(matrix)


def coded(own: Format) -> type[Precision]:
    """For one of `formats.CODED`."""
    assert own.dtype in ("int8", "int16") and own.values_per_item == 1, "an integer for each value"

    class Coded(ScaledByColumn):
        format, dtype = own, own.dtype

        def usual_cache_type(self, weights_type: str) -> str:
            return "float32"  # as its products are

    Coded.__name__ = repr(own)  # which the cache knows it by
    return Coded


def _pairs_up(matrix: Matrix) -> bool:
    """Sixteen-bit instructions take two values along K at a time."""
    return matrix.operand_shape[-2] % 2 == 0


def check_finite(matrix: Matrix, summary: np.ndarray) -> None:
    if not np.isfinite(summary).all():
        raise ModelError(f"{matrix.name} holds NaN or infinity: the checkpoint is damaged")
