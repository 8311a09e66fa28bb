"""Floats. All but one kind are widened to float32 inside the kernel, which loses nothing."""

import ml_dtypes  # noqa: F401  Registers the name "bfloat16" with NumPy.
import numpy as np

from tilewright.formats.base import Format, Load, Vector


class BFloat16(Format):
    """Two columns share a 32-bit word, so that widening is one shift or one mask."""

    spare_registers, fewest_vectors = 1, 2

    def column_order(self, panel: int, lanes: int) -> np.ndarray:
        return np.arange(panel).reshape(-1, 2, lanes).transpose(0, 2, 1).ravel()

    def decode(self, load: Load, vector: int) -> Vector:
        words: Vector = load("int32", vector // 2)
        return (words & -0x10000 if vector % 2 else words << 16).view("float32")


class NativeBFloat16(Format):
    """For a processor's own bfloat16 products, which round the activations too."""

    def __repr__(self) -> str:
        return "native bfloat16"


NATIVE_BFLOAT16 = NativeBFloat16("bfloat16")
FLOAT32 = Format("float32")
FLOAT16 = Format("float16")
BFLOAT16 = BFloat16("bfloat16")
