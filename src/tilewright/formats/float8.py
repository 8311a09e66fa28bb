"""Eight-bit floats (E4M3) with a scale for each square block of a matrix. GPUs quantise to it."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401  Registers the type's name with NumPy.
import numpy as np

from tilewright.formats.base import Format
from tilewright.formats.packed import Packed

BLOCK = 128
FLOAT8 = Format("float8_e4m3fn")


@dataclass(frozen=True, eq=False)
class BlockScaled(Packed):
    scales: np.ndarray  # [matrices, blocks along N, blocks along K]

    def unpack(self) -> np.ndarray:
        depth, columns = self.shape[-2:]
        scales = self.scales.repeat(BLOCK, 1).repeat(BLOCK, 2)[:, :columns, :depth]
        return np.asarray(super().unpack().astype(np.float32) * scales.mT.reshape(self.shape))
