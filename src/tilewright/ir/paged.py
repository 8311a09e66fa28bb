"""The two operations on a paged KV cache.

A cache is [pages, layers, KV heads, 2, PAGE * head size]. Of the last two parts, the first holds
values as [PAGE, head size] and the second keys as [head size, PAGE], so each is already the right
operand of its matrix product. Both operations end with the same four operands, which say where each
row belongs: the layer, the positions, the sequences and the page table.
"""

import numpy as np

from tilewright.errors import InputError, OutOfRangeError, ShapeError
from tilewright.ir.types import Type, known, same_shape, show

PAGE = 64
MAX_HEAD_SIZE, MAX_HEADS = 1024, 256  # a tile of queries lives on the stack
VALUES, KEYS = 0, 1
CACHE_TYPES = ("float32", "float16")


def cache_shape(pages: int, layers: int, kv_heads: int, head_size: int) -> tuple[int, ...]:
    return pages, layers, kv_heads, 2, PAGE * head_size


def _check(name: str, cache: Type, heads: Type, *place: Type) -> tuple[int, int]:
    """Check what both operations share, and return the counts of heads and of KV heads."""
    layer, positions, sequences, table = place
    dtypes = {operand.dtype for operand in place}
    if heads.dtype != "float32" or cache.dtype not in CACHE_TYPES or dtypes != {"int32"}:
        raise InputError(
            f"{name}: takes float32 heads, a float32 or float16 cache, int32 indices, "
            f"not {heads.dtype}, {cache.dtype} and {', '.join(sorted(dtypes))}"
        )
    if not (
        (len(heads.shape), len(cache.shape), len(table.shape), layer.shape) == (3, 5, 2, ())
        and same_shape(positions.shape, heads.shape[:1])
        and same_shape(sequences.shape, heads.shape[:1])
        and known(*cache.shape[3:]) == (2, PAGE * known(heads.shape[2])[0])
        and 0 not in (*heads.shape[1:], cache.shape[2])
    ):
        shapes = ", ".join(show(operand.shape) for operand in (cache, heads, *place))
        raise ShapeError(f"{name}: the cache, the heads and their indices do not fit: {shapes}")
    count, kv_count = known(heads.shape[1], cache.shape[2])
    if count > MAX_HEADS or known(heads.shape[2])[0] > MAX_HEAD_SIZE:
        raise ShapeError(f"{name}: the limit is {MAX_HEADS} heads of size {MAX_HEAD_SIZE}")
    return count, kv_count


def infer_write(cache: Type, keys: Type, values: Type, *place: Type) -> Type:
    for heads in (keys, values):
        count, kv_count = _check("write_cache", cache, heads, *place)
        if count != kv_count:
            raise ShapeError(f"write_cache: got {count} heads for a cache of {kv_count}")
    return cache


def infer_attention(cache: Type, queries: Type, *place: Type, scale: float) -> Type:
    count, kv_count = _check("attention", cache, queries, *place)
    if count % kv_count:
        raise ShapeError(f"attention: {count} heads cannot share {kv_count} KV heads evenly")
    return queries


def _at(array: np.ndarray, index: int) -> np.ndarray:
    if not 0 <= index < len(array):
        raise OutOfRangeError(f"index {index} is outside the KV cache or its page table")
    return np.asarray(array[index])


def _page(cache: np.ndarray, layer: int, page: int) -> tuple[np.ndarray, np.ndarray]:
    """Views of one page's keys and values, both [KV heads, PAGE, head size]."""
    stored = _at(_at(cache, page), layer)
    keys = stored[:, KEYS].reshape(len(stored), -1, PAGE).transpose(0, 2, 1)
    return keys, stored[:, VALUES].reshape(len(stored), PAGE, -1)


def write(
    cache: np.ndarray, keys: np.ndarray, values: np.ndarray, *place: np.ndarray
) -> np.ndarray:
    """Store each row's keys and values. What the cache's type cannot hold saturates."""
    layer, positions, sequences, table = place
    cache, largest = cache.copy(), float(np.finfo(cache.dtype).max)
    for row, position in enumerate(positions):
        page = _at(_at(table, sequences[row]), position // PAGE)
        for stored, new in zip(_page(cache, int(layer), int(page)), (keys, values), strict=True):
            stored[:, position % PAGE] = new[row].clip(-largest, largest)
    return cache


def attention(
    cache: np.ndarray, queries: np.ndarray, *place: np.ndarray, scale: float
) -> np.ndarray:
    """Each row attends to its own sequence, up to and including its own position."""
    layer, positions, sequences, table = place
    result = np.empty(queries.shape)
    for row, position in enumerate(positions):
        pages = _at(table, sequences[row])
        _at(pages, position // PAGE)
        stored = [_page(cache, int(layer), page) for page in pages[: position // PAGE + 1]]
        keys, values = np.concat(stored, axis=2)[:, :, : position + 1].astype(float)
        scores = queries[row].reshape(len(keys), -1, keys.shape[-1]) @ keys.mT * scale
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        context = weights @ values / weights.sum(-1, keepdims=True)
        result[row] = context.reshape(queries.shape[1:])
    return result
