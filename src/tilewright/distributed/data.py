"""Batches that depend only on their number, so that any count of ranks can take them up."""

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from numbers import Integral

import numpy as np

from tilewright.distributed.world import rank, world_size
from tilewright.errors import InputError

Source = np.ndarray | str | os.PathLike[str]


def batches(
    *sources: Source, size: int, start: int = 0, stop: int | None = None, seed: int | None = 0
) -> Iterator[tuple[np.ndarray, ...]]:
    """This rank's share of each batch of `size` samples, from the batch `start` until `stop`.

    A source is an array or a .npy file, with a sample in each row. Each pass takes every sample
    once, shuffled unless `seed` is None. The next share is read while this one is in use.
    """
    arrays = list(map(_opened, sources))
    lengths = {len(array) if array.ndim else 0 for array in arrays}
    if len(lengths) != 1 or not (count := min(lengths)):
        raise InputError(f"batches: the sources need one length above 0, not {sorted(lengths)}")
    for name, value in {"size": size, "start": start, "stop": stop or 0, "seed": seed or 0}.items():
        if not isinstance(value, Integral) or value < 0:
            raise InputError(f"batches: {name} is {value!r}, but must be a whole number from 0 up")
    if size < world_size():
        raise InputError(
            f"batches: the size is {size!r}, but each of {world_size()} ranks needs one"
        )

    @lru_cache(2)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed or 0, epoch]).permutation(count)

    def read(number: int) -> tuple[np.ndarray, ...]:
        first, last = (number * size + size * each // world_size() for each in (rank(), rank() + 1))
        epochs, rows = np.divmod(np.arange(first, last), count)
        if seed is not None:
            for epoch in range(first // count, (last - 1) // count + 1):
                rows[epochs == epoch] = order(epoch)[rows[epochs == epoch]]
        return tuple(np.asarray(array[rows]) for array in arrays)

    def ahead(numbers: Iterator[int]) -> Iterator[tuple[np.ndarray, ...]]:
        with ThreadPoolExecutor(1) as reader:
            reads = itertools.chain((reader.submit(read, number) for number in numbers), [None])
            yield from (each.result() for each, _ in itertools.pairwise(reads) if each)

    return ahead(itertools.count(start) if stop is None else iter(range(start, stop)))


def _opened(source: Source) -> np.ndarray:
    if not isinstance(source, str | os.PathLike):
        return np.asarray(source)
    try:
        return np.lib.format.open_memmap(os.path.expanduser(source), "r")
    except ValueError as error:
        raise InputError(f"batches: {source} is no .npy file of numbers: {error}") from None
