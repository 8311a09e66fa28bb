"""A right operand that is laid out once on a GPU."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tilewright.backends.cpu.matmul.recipe import BYTES
from tilewright.backends.gpu import library
from tilewright.backends.gpu.device import Device, type_name
from tilewright.backends.gpu.encoding import Matrix, aligned
from tilewright.blas.gpu.operands import check_precision, operand
from tilewright.blas.right_operand import RightOperand
from tilewright.errors import DeviceError, InputError, ShapeError


@dataclass(frozen=True, eq=False, repr=False)
class DeviceMatrix(RightOperand):
    """A snapshot of a matrix, or of a stack of them, on a GPU. It can only be a right operand."""

    gpu: Device
    shape: tuple[int, ...]
    dtype: np.dtype  # of the matrix that was packed
    precision: str | None
    matrix: Matrix | None
    sparse: Any = None  # in place of `matrix`: cuSPARSELt's form of the transpose

    is_cpu = False

    @property
    def device(self) -> str:
        return self.gpu.name

    @cached_property
    def nbytes(self) -> int:
        parts = (self.matrix.values, self.matrix.scales) if self.matrix else [self.sparse.packed]
        return sum(part.untyped_storage().nbytes() for part in parts if part is not None)

    def __repr__(self) -> str:
        return f"DeviceMatrix({self.shape}, {self.dtype}, precision={self.precision!r})"


def pack(gpu: Device, b: Any, precision: Any, sparse: bool) -> DeviceMatrix:
    check_precision("pack", precision)
    with torch.no_grad(), gpu.active():
        b = operand(gpu, "pack: b", b)
        if b.ndim < 2:
            raise ShapeError(
                f"pack: b is {tuple(b.shape)}, but must be a matrix or a stack of them"
            )
        described = gpu, tuple(b.shape), np.dtype(type_name(b))
        if sparse:
            return DeviceMatrix(*described, None, None, _compress(b, precision))
        precision = None if type_name(b) in BYTES else precision  # bytes lose nothing
        stack = b.reshape(math.prod(b.shape[:-2]), *b.shape[-2:])
        matrix, launches = library.encode_weights(stack, precision, gpu.target, gpu.empty)
        for launch in launches:
            launch.run()
        if not launches:
            matrix = Matrix.of(aligned(gpu.empty, matrix.shape, type_name(b)).copy_(matrix.values))
    return DeviceMatrix(*described, precision, matrix)


def _compress(b: torch.Tensor, precision: str | None) -> Any:
    if precision or b.ndim != 2 or type_name(b) not in ("float16", "bfloat16"):
        raise InputError("pack: on a GPU, a sparse b is one float16 or bfloat16 matrix")
    if b.shape[0] % 16 or b.shape[1] % 16 or not b.numel():
        raise ShapeError(f"pack: a sparse b's sizes must be multiples of 16, not {tuple(b.shape)}")
    if ((b != 0).unflatten(0, (-1, 4)).sum(1) > 2).any():
        raise InputError("pack: on a GPU, a sparse b has two zeros in each four values along K")
    if not torch.backends.cusparselt.is_available():
        raise DeviceError("pack: 2:4 sparsity needs cuSPARSELt, which this PyTorch lacks")
    return torch.sparse.SparseSemiStructuredTensorCUSPARSELT.from_dense(b.T.contiguous())
