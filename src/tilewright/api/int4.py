"""The precision int4: int8's conditioning, then fewer bits for all but the touchiest matrices."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from tilewright.api.calibration import Matrices, Observed, Sample
from tilewright.api.int8 import Int8
from tilewright.api.precisions import Arrays, allocate, chunks
from tilewright.engine.logits import divergences, log_softmax
from tilewright.errors import ModelError
from tilewright.formats.int4 import MAX_DEPTH
from tilewright.formats.packed import Packed
from tilewright.lang.conditioned import rotated
from tilewright.models.base import Encoder
from tilewright.models.checkpoint import Weights
from tilewright.models.weights import Matrix, OutputMatrix, Table

SEQUENCES, LENGTH = 32, 128  # that the model writes to round by
INT8_SHARE = 0.07  # of the weights
BITS = 4.5  # about, for each weight, with that share and the multipliers
DAMPING = 0.2  # of a typical input's energy, which stands for the texts that were not seen
MOMENT_BYTES = 256 << 20  # gathered in one reading of the samples, unless one matrix needs more
CHUNK_COLUMNS = 1024  # rounding takes a Python step for each input channel, so many share it


class _Moments:
    """The second moments of one input, as its matrices see it after conditioning."""

    def __init__(self, depth: int, scales: np.ndarray, means: np.ndarray | None) -> None:
        self.sums = np.zeros((depth, depth), np.float32)
        self._conditioning = scales, 0 * scales if means is None else means
        self._energies: list[np.ndarray] = []

    def add(self, x: np.ndarray) -> None:
        from tilewright import blas  # slow to import, and needed only on the first load

        rows = rotated(x, *self._conditioning)
        self._energies.append(np.square(rows).mean(1))
        blas.gemm(rows.T, rows, self.sums, beta=1.0)

    def factor(self) -> float:
        """Turn `sums` into its factor. Returns the share of the error that compensating leaves."""
        from tilewright.api.rounding import factor

        # By the median, since first tokens can have more energy than all the others together.
        energies, diagonal = np.concat(self._energies), np.diag_indices(len(self.sums))
        damping = max(DAMPING * np.median(energies) * len(energies), 1e-4 * energies.sum(), 1e-20)
        self.sums /= damping
        self.sums[diagonal] += 1
        before = self.sums[diagonal].sum()
        return float(factor(self.sums).sum() / before)


class Int4(Int8):
    """The output layer stays in int8. The whole int8 model is made first, and is the reference."""

    has_int4 = True

    def matrix_bytes(self, stored_type: str) -> int:
        """Unless it comes quantised, it may have to be prepared beside the whole of int8."""
        in_int8 = super().matrix_bytes(stored_type)
        inner = sum(
            math.prod(self.shape(m)) for m in self.rounded if not isinstance(m, OutputMatrix)
        )
        in_int4 = round(inner * BITS / 8)
        if self.checkpoint.stored_precision():
            return in_int8 - inner + in_int4
        return in_int8 + in_int4 + MOMENT_BYTES

    def tied_tables(self, weights: Weights) -> list[Table]:
        outputs = [matrix for matrix in self.matrices if isinstance(matrix, OutputMatrix)]
        tables = [leaf for leaf in self.leaves if isinstance(leaf, Table)]
        return [
            table
            for table, output in product(tables, outputs)
            if output.tied_to == table.name
            and not (table.name in weights and output.name in weights)
            if not (weights.precision and table.name in weights)
        ]

    def add_tied_tables(self, weights: Weights, arrays: Arrays) -> None:
        """The rotation is its own inverse."""
        for table in self.tied_tables(weights):
            (output,) = (matrix for matrix in self.matrices if matrix.tied_to == table.name)
            packed, (scales, _) = self.packed(output, arrays), self._input(output, arrays)
            columns, sizes = packed.layout.columns(packed.data), arrays[f"{output.name}.scales"]
            arrays[table.name] = rows = np.empty(table.shape, np.float32)
            ones = np.ones(columns.shape[1], np.float32)
            for start in range(0, len(rows), CHUNK_COLUMNS):
                part = slice(start, min(start + CHUNK_COLUMNS, len(rows)))
                values = rotated(columns[part] * sizes[part, None], ones, 0 * ones)
                rows[part] = values[:, : len(scales)] * scales

    def prepare(self, weights: Weights, arrays: Arrays) -> None:
        for matrix in self.rounded:
            if self.shape(matrix)[-2] > MAX_DEPTH:
                raise ModelError(f"{matrix.name} has more than int4's {MAX_DEPTH:,} inputs")
        super().prepare(weights, arrays)
        model, groups = self._observed(arrays), self._groups(arrays)
        samples = model.survey(self.texts, self.progress, SEQUENCES, LENGTH)
        harms = self._probe(model, samples, groups, arrays)

        results: dict[Matrix, tuple[np.ndarray, np.ndarray]] = {}
        self.progress("Rounding", 0, len(groups))
        for done, (group, moments) in enumerate(self._moments(model, samples, groups, arrays), 1):
            harms[group] *= moments.factor()
            results |= {each: self._round(each, moments.sums, weights, arrays) for each in group}
            self.progress("Rounding", done, len(groups))

        room = INT8_SHARE * sum(map(_size, groups))
        for group in sorted(groups, key=lambda group: -harms[group] / _size(group)):
            if _size(group) <= room:
                room -= _size(group)
                continue
            for matrix in group:
                del arrays[matrix.name]
                arrays[f"{matrix.name}.int4"], arrays[f"{matrix.name}.scales"] = results[matrix]

    def _groups(self, arrays: Arrays) -> list[Matrices]:
        """The matrices of one input may share a kernel, and so have one format."""
        groups: dict[int, Matrices] = {}
        for matrix in self.rounded:
            if not isinstance(matrix, OutputMatrix):
                number = int(arrays[f"{matrix.name}.input"])
                groups[number] = (*groups.get(number, ()), matrix)
        return list(groups.values())

    def _probe(
        self, model: Observed, samples: list[Sample], groups: list[Matrices], arrays: Arrays
    ) -> dict[Matrices, float]:
        """How far the model's results move when one group at a time keeps only two bits.

        With four, the change would drown in that of the activations' rounding.
        """
        sample, harms = max(samples, key=lambda sample: len(set(sample.ids))), {}
        expected = model.read(sample)
        for done, group in enumerate(groups, 1):
            stored = [arrays[matrix.name].view(np.uint8) for matrix in group]
            kept = [values.copy() for values in stored]
            for values in stored:  # in any layout, and with or without a bias
                values[...] = values & 0xC0 | 0x20
            actual = model.read(sample)
            for values, before in zip(stored, kept, strict=True):
                values[...] = before
            if isinstance(self.family, Encoder):
                harms[group] = float(np.square(actual - expected).mean())
            else:
                harms[group] = float(divergences(*map(log_softmax, (expected, actual))).mean())
            self.progress("Probing", done, len(groups))
        return harms

    def _moments(
        self, model: Observed, samples: list[Sample], groups: list[Matrices], arrays: Arrays
    ) -> Iterator[tuple[Matrices, _Moments]]:
        """A few layers' at a time, since all of them would outweigh the model."""
        gathered: dict[Matrix, _Moments] = {}

        def listen(matrices: Matrices, x: np.ndarray) -> None:
            for matrix in gathered.keys() & matrices:
                gathered[matrix].add(x)

        model.listener, waiting = listen, list(groups)
        while waiting:
            batch, room = [], MOMENT_BYTES
            while waiting and room > 0:
                batch.append(group := waiting.pop(0))
                depth = self.shape(group[0])[-2]
                gathered[group[0]] = _Moments(depth, *self._input(group[0], arrays))
                room -= 4 * depth**2
            for sample in samples:
                model.read(sample)
            yield from ((group, gathered.pop(group[0])) for group in batch)

    def _round(
        self, matrix: Matrix, lower: np.ndarray, weights: Weights, arrays: Arrays
    ) -> tuple[np.ndarray, np.ndarray]:
        from tilewright.api.rounding import round_to_int4

        layout, (scales, _) = self.device.layout("int4"), self._input(matrix, arrays)
        data, column_scales = allocate(layout, self.shape(matrix)), []
        for start, columns in chunks(matrix, weights, layout, CHUNK_COLUMNS // layout.panel):
            values, own = round_to_int4(rotated(columns, 1 / scales, 0 * scales), lower)
            layout.arrange(values, data, start)
            column_scales.append(own)
        return data, np.concat(column_scales).reshape(arrays[f"{matrix.name}.scales"].shape)

    def packed(self, matrix: Matrix, arrays: Arrays) -> Packed:
        if (data := arrays.get(f"{matrix.name}.int4")) is None:
            return super().packed(matrix, arrays)
        return Packed(self.device.layout("int4"), self.shape(matrix), data)


def _size(group: Matrices) -> int:
    return sum(math.prod(matrix.shape) for matrix in group)
