"""Attention's definition, and the operation on whole texts that needs no cache.

A bias is [heads, 2 R + 1]. Entry R + d is added to the score of a key d places after its query,
and the first and last entries serve all greater distances. Minus infinity hides a key, and a query
that sees none gives zeros.

Whole texts come in one of two forms. Heads of [rows, heads, size] are followed by any bias, and
then by the row where each text starts. Heads of [texts, rows, heads, size] may have more or fewer
keys than queries. Any mask follows, to be added: [texts, queries, heads, keys], which broadcasts.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tilewright.errors import InputError, OutOfRangeError, ShapeError
from tilewright.ir.types import Type, broadcast, known, same_shape, same_size, show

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


def bias_and_starts[T](rank: int, rest: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    """From the operands that follow heads of this rank. Each is one operand or none."""
    return (rest[:-1], rest[-1:]) if rank == 3 else (rest, ())


def _infer_batched(queries: Type, keys: Type, values: Type, *mask: Type) -> Type:
    (texts, rows, heads, size), (_, length, kv_heads, _) = queries.shape, keys.shape
    if {each.dtype for each in (queries, keys, values, *mask)} != {"float32"}:
        raise InputError("attention: takes float32")
    if not (
        same_shape(keys.shape, values.shape)
        and same_shape(keys.shape[::3], (texts, size))
        and 0 not in known(heads, kv_heads, size)
    ):
        shapes = ", ".join(show(each.shape) for each in (queries, keys, values))
        raise ShapeError(f"attention: as [batch, rows, heads, size], these do not fit: {shapes}")
    scores = texts, rows, heads, length
    for each in mask:
        if not same_shape(broadcast("attention", each.shape, scores), scores):
            as_given = show((texts, heads, rows, length))
            raise ShapeError(f"attention: the mask is larger than the scores, {as_given}")
    check_queries("attention", queries._replace(shape=queries.shape[1:]), known(kv_heads)[0])
    return queries


def infer_gradient(result: Type, *operands: Type, of: int, **options: Any) -> Type:
    """From the gradient of attention's result, that of its queries, keys or values."""
    assert result == infer_packed(*operands, **options)
    return operands[of]


def infer_packed(queries: Type, keys: Type, values: Type, *rest: Type, **options: Any) -> Type:
    if len(queries.shape) == len(keys.shape) == 4:
        return _infer_batched(queries, keys, values, *rest)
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
    return np.reshape(_softmax(scores) @ values, query.shape)


def _softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=LOWEST_PEAK))
    totals = weights.sum(-1, keepdims=True)
    return np.asarray(weights / np.where(totals == 0, 1, totals))


def _texts(
    queries: np.ndarray,
    keys: np.ndarray,
    rest: Sequence[np.ndarray],
    scale: float,
    causal: bool,
    window: int | None,
) -> Iterator[tuple[Any, np.ndarray]]:
    """Each text's index, and its weights as [queries, heads, keys]."""
    bias, starts = bias_and_starts(queries.ndim, rest)
    texts: Sequence[Any] = range(len(queries))
    if starts:
        bounds = np.array([*starts[0], len(queries)])
        if len(queries) and (bounds[0] or (np.diff(bounds) < 0).any()):
            raise OutOfRangeError(BAD_STARTS)
        texts = [slice(*pair) for pair in pairwise(bounds)]
    for text in texts:
        shared = keys[text].repeat(queries.shape[-2] // keys.shape[-2], 1)
        scores = np.einsum("qhc,khc->qhk", queries[text].astype(float), shared) * scale
        distances = np.arange(len(shared)) - np.arange(len(scores))[:, None]
        for each in bias:
            if starts:
                reach = each.shape[1] // 2
                scores += each[:, distances.clip(-reach, reach) + reach].swapaxes(0, 1)
            else:
                scores += each[text % len(each)]
        if causal:
            is_hidden = (distances > 0) | (distances <= -(window or np.inf))
            scores = np.where(is_hidden[:, None], -np.inf, scores)
        yield text, _softmax(scores)


def gradient(result: np.ndarray, *operands: np.ndarray, of: int, **options: Any) -> np.ndarray:
    queries, keys, values, *rest = operands
    out, group = np.empty(operands[of].shape), queries.shape[-2] // keys.shape[-2]
    for text, weights in _texts(queries, keys, rest, **options):
        g, k, v = result[text].astype(float), *(x[text].repeat(group, 1) for x in (keys, values))
        changes = np.einsum("qhc,khc->qhk", g, v)
        scores = weights * (changes - (weights * changes).sum(-1, keepdims=True)) * options["scale"]
        if of == 0:
            out[text] = np.einsum("qhk,khc->qhc", scores, k)
        else:
            each = np.einsum("qhk,qhc->khc", *((scores, queries[text]), (weights, g))[of - 1])
            out[text] = each.reshape(*keys[text].shape[:2], group, keys.shape[-1]).sum(2)
    return out


def packed(
    queries: np.ndarray, keys: np.ndarray, values: np.ndarray, *rest: np.ndarray, **options: Any
) -> np.ndarray:
    """Each row attends to its own text: if `causal`, to the last `window` keys up to its own."""
    result, group = np.empty(queries.shape), queries.shape[-2] // keys.shape[-2]
    for text, weights in _texts(queries, keys, rest, **options):
        result[text] = np.einsum("qhk,khc->qhc", weights, values[text].repeat(group, 1))
    return result
