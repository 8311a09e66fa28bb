"""The sizes and layouts of the products."""

import math
import random
import re
from dataclasses import dataclass
from typing import Self

LARGEST = 3000  # of a random size
FEW_ROWS = range(2, 17)
LAYOUTS = "NN", "NT", "NN", "TN", "NN", "TT"


@dataclass(frozen=True)
class Shape:
    """(m, k) times (k, n). As in BLAS, the layout has a T for each transposed operand."""

    m: int
    n: int
    k: int
    layout: str = "NN"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)(?::([NT]{2}))?", text)):
            raise ValueError(f"a shape is MxNxK or, say, MxNxK:NT, not {text!r}")
        return cls(int(found[1]), int(found[2]), int(found[3]), found[4] or "NN")

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + ("" if self.layout == "NN" else f":{self.layout}")

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def gflop(self) -> float:
        return 2e-9 * math.prod(self.sizes)


STANDARD = (
    *(Shape(size, size, size) for size in (16, 64, 256, 1024, 4096)),
    *(Shape(rows, 3072, 768) for rows in (1, 4, 16, 128)),
)


def random_shapes(count: int, seed: int, smallest: int = 1) -> list[Shape]:
    """Log-uniform sizes. Half are transposed, every third is all odd, every fifth has few rows."""
    rng = random.Random(seed)
    shapes = []
    for index in range(count):
        m, n, k = (round(smallest * (LARGEST / smallest) ** rng.random()) for _ in range(3))
        if index % 3 == 1:
            m, n, k = m | 1, n | 1, k | 1
        if index % 5 == 0 and smallest <= FEW_ROWS.start:
            m = rng.choice(FEW_ROWS)
        shapes.append(Shape(m, n, k, LAYOUTS[index % len(LAYOUTS)]))
    return shapes
