"""Arrays that are dense with their axes in another order, as a transpose and pandas' tables are.

A program takes such an array as it lies, and permutes it for itself. NumPy's copy of it would take
up to forty times as long as a kernel that reads it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

FEWEST_ELEMENTS = 1 << 16  # for which another program is worth compiling

Order = tuple[int, ...]


def stored_order(array: Any) -> Order | None:
    """Its axes from the outermost in. None if it is to be taken as it is."""
    if type(array) is not np.ndarray or array.size < FEWEST_ELEMENTS or array.flags.c_contiguous:
        return None
    order = tuple(sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True))
    return order if array.transpose(order).flags.c_contiguous else None


def inverse(order: Sequence[int]) -> Order:
    """The permutation that undoes this one."""
    return tuple(map(order.index, range(len(order))))
