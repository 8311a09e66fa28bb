"""The types of values, and the rules of shapes."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tilewright.errors import ShapeError
from tilewright.formats.packed import Layout

Size = int | str
"""A number, or the name of a size that is known only when the program runs."""
Shape = tuple[Size, ...]

ITEM_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
    "bool": 1,
}
HALF_TYPES = ("float16", "bfloat16")
NARROW_INTEGERS = ("int16", "int8", "uint8")
INDEX_TYPES = ("int32", "int64")


class Type(NamedTuple):
    shape: Shape
    dtype: str
    layout: Layout | None = None  # set for packed weights

    def __str__(self) -> str:
        kind = f"packed {self.layout.format}" if self.layout else self.dtype
        return f"{kind}[{', '.join(map(str, self.shape))}]"

    def byte_count(self, sizes: Mapping[str, int]) -> int:
        count = math.prod(resolve(self.shape, sizes))
        return self.layout.byte_count(count) if self.layout else count * ITEM_BYTES[self.dtype]


class UnknownSizeError(ShapeError):
    """An operation needs the values of named sizes. A tracer can supply them and try again."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)
        super().__init__(f"the value of the size {', '.join(sorted(self.names))} is needed")


def show(shape: Shape) -> str:
    return str(shape).replace("'", "")


def resolve(shape: Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[size] if isinstance(size, str) else size for size in shape)


def known(*sizes: Size) -> tuple[int, ...]:
    """The sizes as numbers."""
    if names := [size for size in sizes if isinstance(size, str)]:
        raise UnknownSizeError(names)
    return resolve(sizes, {})


def same_size(a: Size, b: Size) -> bool:
    """Whether two sizes are equal. Only their values can tell if a name meets anything else."""
    return a == b or len(set(known(a, b))) == 1


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b, strict=True))


def volume(shape: Shape) -> tuple[int, list[str]]:
    """The number of elements, as a coefficient and the named sizes that multiply it."""
    coefficient = math.prod(size for size in shape if isinstance(size, int))
    return coefficient, sorted(size for size in shape if isinstance(size, str))


def broadcast(name: str, a: Shape, b: Shape) -> Shape:
    if a == b or not b:
        return a
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))
    if not all(1 in pair or same_size(*pair) for pair in pairs):
        raise ShapeError(
            f"{name}: shapes {show(a)} and {show(b)} do not broadcast; "
            "they are aligned at their ends, so add an axis where one is missing, as in x[:, None]"
        )
    return tuple(y if x == 1 else x for x, y in pairs)


def split_axes(old: Shape, new: Shape) -> list[int] | None:
    """For each new axis, the old axis that it is a part of; None if a reshape merges axes."""
    sources: list[int] = []
    for axis, size in enumerate(old):
        start = len(sources)
        while volume(new[start : len(sources)]) != volume((size,)):
            if len(sources) == len(new):
                return None
            sources.append(axis)
    return sources + [len(old) - 1] * (len(new) - len(sources))


def common_float(a: str, b: str) -> str | None:
    """The narrowest float that holds both exactly, or None if both are 8-bit integers."""
    floats = {a, b} - {"int8", "uint8"}
    if len(floats) == 2:
        return "float64" if "float64" in floats else "float32"
    return floats.pop() if floats else None
