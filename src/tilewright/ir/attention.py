"""Attention's definition, and the operation on packed whole texts that needs no cache.

A bias is [heads, 2 R + 1]. Entry R + d is added to the score of a key d places after its query,
and the first and last entries serve all greater distances. Minus infinity hides a key, and a query
that sees none gives zeros.
"""

from itertools import pairwise

import numpy as np

from tilewright.errors import InputError, OutOfRangeError, ShapeError
from tilewright.ir.types import Type, known, same_shape, same_size, show

MAX_HEAD_SIZE, MAX_HEADS = 1024, 256  # a tile of queries lives on the stack
LOWEST_PEAK = float(np.finfo(np.float32).min)  # finite, so that hidden keys weigh 0 and not NaN
BAD_STARTS = "packed_attention: starts must begin at 0, never fall, and stay within the rows"


def check_queries(name: str, queries: Type, kv_heads: int, *bias: Type) -> None:
    heads, size = known(*queries.shape[1:])
    if heads > MAX_HEADS or size > MAX_HEAD_SIZE:
        raise ShapeError(f"{name}: the limit is {MAX_HEADS} heads of size {MAX_HEAD_SIZE}")
    if heads % kv_heads:
        raise ShapeError(f"{name}: {heads} heads cannot share {kv_heads} KV heads evenly")
    for table in bias:
        shape = known(*table.shape)
        if table.dtype != "float32" or shape[:-1] != (heads,) or shape[-1] % 2 == 0:
            raise ShapeError(f"{name}: a bias is float32[{heads}, an odd number], not {table}")


def infer_packed(queries: Type, keys: Type, values: Type, *rest: Type, scale: float) -> Type:
    name, (*bias, starts) = "packed_attention", rest
    if {queries.dtype, keys.dtype, values.dtype} != {"float32"} or starts.dtype != "int32":
        raise InputError(f"{name}: takes float32 heads and int32 starts")
    if not (
        (len(queries.shape), len(keys.shape), len(starts.shape)) == (3, 3, 1)
        and same_shape(keys.shape, values.shape)
        and same_size(queries.shape[0], keys.shape[0])
        and same_size(queries.shape[2], keys.shape[2])
        and 0 not in known(*queries.shape[1:], *keys.shape[1:])
    ):
        shapes = ", ".join(show(each.shape) for each in (queries, keys, values, starts))
        raise ShapeError(f"{name}: the queries, keys, values and starts do not fit: {shapes}")
    check_queries(name, queries, known(keys.shape[1])[0], *bias)
    return queries


def attend(
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    distances: np.ndarray,
    scale: float,
    *bias: np.ndarray,
) -> np.ndarray:
    """One row's [heads, size] against [KV heads, keys, size], which lie `distances` after it."""
    scores = query.astype(float).reshape(len(keys), -1, keys.shape[-1]) @ keys.mT * scale
    for table in bias:
        reach = table.shape[1] // 2
        scores += table[:, distances.clip(-reach, reach) + reach].reshape(scores.shape)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=LOWEST_PEAK))
    totals = weights.sum(-1, keepdims=True)
    return np.reshape(weights @ values / np.where(totals == 0, 1, totals), query.shape)


def packed(
    queries: np.ndarray, keys: np.ndarray, values: np.ndarray, *rest: np.ndarray, scale: float
) -> np.ndarray:
    """Each row attends to the whole of its own text."""
    *bias, starts = rest
    bounds, result = np.append(starts, len(queries)), np.empty(queries.shape)
    if len(queries) and (bounds[0] or (np.diff(bounds) < 0).any()):
        raise OutOfRangeError(BAD_STARTS)
    for start, stop in pairwise(bounds):
        text = [heads[start:stop].swapaxes(0, 1) for heads in (keys, values)]
        for row in range(start, stop):
            distances = np.arange(start, stop) - row
            result[row] = attend(queries[row], text[0], text[1], distances, scale, *bias)
    return result
