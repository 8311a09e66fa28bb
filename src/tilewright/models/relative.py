"""The attention bias of T5 and MPNet: a learned number for each head and bucket of distances."""

import math

import numpy as np

from tilewright import lang as tw
from tilewright.lang import Tensor


def distance_buckets(count: int, reach: int, both_ways: bool) -> np.ndarray:
    """The bucket of a key at each distance from -reach to reach after its query.

    Half of a side's buckets hold one distance each, and the rest grow geometrically up to `reach`.
    """
    distances = np.arange(-reach, reach + 1)
    side = count // 2 if both_ways else count
    lengths, exact = np.abs(distances) if both_ways else np.maximum(-distances, 0), side // 2
    # In float32, as in transformers: some distances lie on the very edge of a bucket.
    ratios = np.maximum(lengths, exact).astype(np.float32) / exact
    steps = np.log(ratios, dtype=np.float64).astype(np.float32) / math.log(reach / exact)
    far = np.minimum(exact + (steps * (side - exact)).astype(int), side - 1)
    buckets = np.where(lengths < exact, lengths, far) + both_ways * side * (distances > 0)
    return np.asarray(buckets, np.int32)


def relative_bias(table: np.ndarray, buckets: np.ndarray) -> Tensor:
    """What attention takes as `bias`, from a table of [buckets, heads]."""
    return tw.take(table, buckets).T
