"""A number format from outside the package: four bits that index a table of 16 levels."""

from statistics import NormalDist

import numpy as np

import tilewright as tw
from tilewright.blas import Format

# Levels that a normal distribution uses equally often, stretched to reach into its tails.
LEVELS = [1.6 * NormalDist().inv_cdf((i + 0.5) / 16) for i in range(16)]


class Lookup4(Format):
    values_per_item = 2  # in each byte
    fewest_vectors = 2  # because two vectors of columns share their bytes
    spare_registers = 3
    scale_depth = 256  # values along K that share a scale

    def __init__(self) -> None:
        super().__init__("uint8")

    def quantize(self, xp, columns):
        scales = xp.sqrt(xp.mean(columns * columns, axis=1, keepdims=True)) + 1e-30
        boundaries = xp.add(LEVELS[1:], LEVELS[:-1]) / 2
        return xp.searchsorted(boundaries, columns / scales), scales

    def column_order(self, panel, lanes):
        """A byte's low half belongs to one vector, and its high half to the next."""
        return np.arange(panel).reshape(-1, 2, lanes).transpose(0, 2, 1).ravel()

    def decode(self, load, vector):
        """This runs once, while the kernel is generated: its operations emit instructions."""
        pairs = load("uint8", vector // 2).astype("int32")
        return (pairs >> 4 if vector % 2 else pairs).lookup(LEVELS)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, np.float32) for shape in [(8, 1024), (1024, 512)])
    packed = tw.pack(w, precision=Lookup4())
    error = np.linalg.norm(x @ packed - x @ w) / np.linalg.norm(x @ w)
    print(f"{8 * packed.nbytes / w.size:.2f} bits for each weight, relative error {error:.3f}")
