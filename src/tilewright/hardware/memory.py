"""Memory that costs nothing until it is touched."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

HUGE_PAGE = 2 << 20
_LIBC = ctypes.CDLL(None)


def aligned_zeros(nbytes: int) -> np.ndarray:
    """Bytes that start on a cache line."""
    whole = np.zeros(nbytes + 64, np.uint8)
    return whole[-whole.__array_interface__["data"][0] % 64 :][:nbytes]


def lazy_zeros(nbytes: int, huge_pages: bool = True) -> np.ndarray:
    """Page-aligned zero bytes, private to this process after a fork, unmapped with their last view.

    Huge pages spare the TLB, but one touch then costs 2 MiB: turn them off for sparse use.
    """
    huge = huge_pages and nbytes >= HUGE_PAGE
    alignment = HUGE_PAGE if huge else mmap.PAGESIZE
    mapping = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_NORESERVE)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel built without huge pages refuses either advice
            mapping.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.__array_interface__["data"][0] % alignment
    return whole[start : start + nbytes]


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    """For another library's new memory. Faulting it in by small pages can outlast its kernel."""
    if sys.platform == "linux" and nbytes >= 2 * HUGE_PAGE:
        start = address + -address % mmap.PAGESIZE
        length = ctypes.c_size_t(address + nbytes - start)
        _LIBC.madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)


def hollow(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Read-only zeros that take no memory, to trace a function with."""
    return np.broadcast_to(np.zeros((), dtype), shape)
