"""The orthonormal Walsh-Hadamard transform, in blocks of 64, along a line or down columns."""

from tilewright.backends.cpu.values import Int, Operand, Pointer, Value
from tilewright.ir.ops import HADAMARD_BLOCK

_NORMALIZE = HADAMARD_BLOCK**-0.5


def rotate_line(source: Pointer, target: Pointer, width: Int, factor: Operand = 1.0) -> None:
    k, factor = source.k, factor * _NORMALIZE
    with k.loop(0, width, HADAMARD_BLOCK) as block:
        offsets = [block + offset for offset in range(0, HADAMARD_BLOCK, k.lanes)]
        scaled = ((source + offset).load(k.lanes) * factor for offset in offsets)
        vectors = _between([*map(_within, scaled)])
        for offset, vector in zip(offsets, vectors, strict=True):
            (target + offset).store(vector)


def rotate_columns(matrix: Pointer, depth: Int, columns: int) -> None:
    """Of a contiguous [depth, columns] matrix, in place: two rounds, each of eight rows at once."""
    k = matrix.k
    with k.loop(0, depth, HADAMARD_BLOCK) as block:
        for apart, step, factor in ((1, 8, _NORMALIZE), (8, 1, 1.0)):
            with k.loop(block, block + 8 * step, step) as first, k.loop(0, columns, k.lanes) as at:
                places = [matrix + (first * columns + at) + i * apart * columns for i in range(8)]
                vectors = _between([place.load(k.lanes) * factor for place in places])
                for place, vector in zip(places, vectors, strict=True):
                    place.store(vector)


def _within(vector: Value) -> Value:
    lanes = range(vector.lanes)
    for distance in (1 << bit for bit in range(len(lanes).bit_length() - 1)):
        signs = vector.k.vector((-1.0 if lane & distance else 1.0 for lane in lanes), "float32")
        vector = vector.fma(signs, vector.shuffle([lane ^ distance for lane in lanes]))
    return vector


def _between(vectors: list[Value]) -> list[Value]:
    for distance in (1 << bit for bit in range(len(vectors).bit_length() - 1)):
        vectors = [
            vectors[i ^ distance] - vector if i & distance else vector + vectors[i ^ distance]
            for i, vector in enumerate(vectors)
        ]
    return vectors
