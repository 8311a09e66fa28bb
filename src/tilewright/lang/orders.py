"""Arrays that are not dense as they stand: a transpose, pandas' tables, some columns of a matrix.

A program takes such an array as it lies, and makes the view for itself. NumPy's copy of it would
take up to forty times as long as a kernel that reads it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.ir.types import Shape

FEWEST_ELEMENTS = 1 << 16  # for which another program is worth compiling

Order = tuple[int, ...]


class Stored(NamedTuple):
    order: Order  # of its axes, from the outermost in
    # If it has gaps: for each axis in that order, its step, and the elements that it spans.
    steps: tuple[int, ...] = ()
    spans: tuple[int, ...] = ()

    @property
    def has_gaps(self) -> bool:
        return bool(self.spans)

    def shape(self, given: Shape) -> Shape:
        """Of its `memory`."""
        return self.spans[:1] if self.has_gaps else tuple(given[axis] for axis in self.order)

    def memory(self, array: np.ndarray) -> np.ndarray:
        """As a dense array, which with gaps is one line from its first element to its last."""
        if self.has_gaps:
            return as_strided(array, self.spans[:1], (array.itemsize,))
        return array.transpose(self.order)


def how_stored(array: Any, with_gaps: bool = False) -> Stored | None:
    """None if it is to be taken as it is, or copied."""
    if type(array) is not np.ndarray or array.size < FEWEST_ELEMENTS or array.flags.c_contiguous:
        return None
    order = by_stride(array.strides)
    if (array := array.transpose(order)).flags.c_contiguous:
        return Stored(order)
    item = array.itemsize
    if not with_gaps or array.strides[-1] != item or any(step % item for step in array.strides):
        return None
    steps = [step // item for step in array.strides]
    reaches = [(size - 1) * step for size, step in zip(array.shape, steps, strict=True)]
    return Stored(order, (*steps,), tuple(1 + sum(reaches[axis:]) for axis in range(array.ndim)))


def by_stride(strides: Sequence[int]) -> Order:
    return tuple(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))


def inverse(order: Sequence[int]) -> Order:
    """The permutation that undoes this one."""
    return tuple(map(order.index, range(len(order))))
