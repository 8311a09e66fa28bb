"""The precision int8."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.api.calibration import Input, Matrices, Observed
from tilewright.api.precisions import Arrays, Precision, check_finite, chunks
from tilewright.formats.int8 import DEPTH_MULTIPLE
from tilewright.hardware.memory import hollow
from tilewright.lang.conditioned import Conditioned, channel_scales, quantize
from tilewright.models.base import Encoder
from tilewright.models.checkpoint import Weights
from tilewright.models.weights import ExactMatrix, Matrix, OutputMatrix


class Int8(Precision):
    """Conditioned int8.

    Calibration runs on a first quantisation that is only rotated, which is close enough for
    statistics, so the model never has to fit in memory at the checkpoint's precision.
    """

    dtype, calibrates = "int8", True

    @property
    def needs_finer_copy(self) -> bool:
        return isinstance(self.family, Encoder) and not self.family.label_count

    def shape(self, matrix: Matrix) -> tuple[int, ...]:
        *stack, depth, count = matrix.operand_shape
        return *stack, depth + -depth % DEPTH_MULTIPLE, count

    def prepare(self, weights: Weights, arrays: Arrays) -> None:
        for matrix in self.matrices:
            if isinstance(matrix, ExactMatrix):
                self.pack(matrix, weights, arrays)
                continue
            depth = matrix.shape[1]
            arrays[matrix.name] = self.allocate(self.device.layout(self.dtype), self.shape(matrix))
            self._share_input(arrays, [matrix], depth, np.ones(depth, np.float32))
        weight_squares = self._quantize(weights, arrays, "Measuring")

        inputs = self._measure_inputs(arrays)
        for name in [name for name in arrays if name.startswith("input")]:
            del arrays[name]
        for number, (matrices, seen) in enumerate(inputs.items()):
            squares = seen.squares / seen.weight
            if isinstance(matrices[0], OutputMatrix) or isinstance(self.family, Encoder):
                means = seen.sums / seen.weight
                arrays[f"input{number}.means"] = means.astype(np.float32)
                squares = squares - means**2
            scales = channel_scales(squares, np.sum([weight_squares[m] for m in matrices], 0))
            self._share_input(arrays, matrices, number, scales)
        self._quantize(weights, arrays, "Quantising")

    def outline(self, stored_type: str) -> Arrays:
        arrays = super().outline(stored_type)
        for matrix in self.rounded:
            depth = matrix.shape[1]
            self._share_input(arrays, [matrix], depth, hollow((depth,), "float32"))
        return arrays

    def _observed(self, arrays: Arrays) -> Observed:
        values, cache = self.values(arrays), self.usual_cache_type("int8")
        return Observed(self.family, self.parameters, values, self.device, self.tokenizer, cache)

    def _measure_inputs(self, arrays: Arrays) -> dict[Matrices, Input]:
        """A generator's first token has huge activations, and all its output depends on them.

        An encoder's errors are averaged over its tokens instead, so there each row counts the same.
        """
        evens_rows = isinstance(self.family, Encoder)
        inputs: dict[Matrices, Input] = defaultdict(lambda: Input(evens_rows))
        model = self._observed(arrays)
        model.listener = lambda matrices, x: inputs[matrices].add(x)
        model.survey(self.texts, self.progress)
        return inputs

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
        for matrix in self.each_matrix(stage, self.rounded):
            scales, means = self._input(matrix, arrays)
            results = []
            for start, columns in chunks(matrix, weights, layout):
                values, *others = quantize(columns, scales, 0 * scales if means is None else means)
                layout.arrange(values, arrays[matrix.name], start)
                results.append(others)
            column_scales, biases, squares = zip(*results, strict=True)
            weight_squares[matrix] = np.sum(squares, axis=0)
            check_finite(matrix, weight_squares[matrix])
            *stack, _, count = matrix.operand_shape
            arrays[f"{matrix.name}.scales"] = np.concat(column_scales).reshape(*stack, count)
            if means is not None:
                arrays[f"{matrix.name}.bias"] = np.concat(biases).reshape(*stack, count)
        return weight_squares

    def _matrix(self, matrix: Matrix, arrays: Arrays) -> Any:
        if isinstance(matrix, ExactMatrix):
            return super()._matrix(matrix, arrays)
        name = matrix.name
        return Conditioned(
            self.packed(matrix, arrays),
            arrays[f"{name}.scales"],
            *self._input(matrix, arrays),
            arrays.get(f"{name}.bias"),
        )
