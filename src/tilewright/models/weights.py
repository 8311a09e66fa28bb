"""How a family names the tensors that it needs. Loading replaces each name with its values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.lang import Tensor
from tilewright.models.checkpoint import Weights


@dataclass(frozen=True, eq=False)
class Weight:
    """Tensors of a checkpoint, stacked along their first axis."""

    parts: dict[str, int]  # each tensor's name and length
    width: tuple[int, ...] = ()
    tied_to: str | None = None  # read in place of a tensor that the checkpoint leaves out

    @property
    def name(self) -> str:
        return next(iter(self.parts))

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self.parts.values()), *self.width

    def tensors(self, weights: Weights) -> list[np.ndarray]:
        return [
            weights.read(self._source(name, weights), (length, *self.width))
            for name, length in self.parts.items()
        ]

    def _source(self, name: str, weights: Weights) -> str:
        tied = self.tied_to
        return tied if tied and name not in weights and tied in weights else name


class Vector(Weight):
    """A norm's weight or a bias."""


class Table(Weight):
    """Rows that are looked up."""


class Matrix(Weight):
    """The right operand of a product, stored as PyTorch does: [outputs, inputs]."""


class OutputMatrix(Matrix):
    """The matrix that gives the logits."""


class Linear(NamedTuple):
    matrix: Any
    bias: Any = None

    def __call__(self, x: Tensor) -> Tensor:
        product: Tensor = x @ self.matrix
        return product if self.bias is None else product + self.bias


def linear(modules: dict[str, int], inputs: int, has_bias: bool) -> Linear:
    """One product for PyTorch Linear modules that share an input, from their names and widths."""
    matrix = Matrix({f"{name}.weight": width for name, width in modules.items()}, (inputs,))
    bias = Vector({f"{name}.bias": width for name, width in modules.items()})
    return Linear(matrix, bias if has_bias else None)
