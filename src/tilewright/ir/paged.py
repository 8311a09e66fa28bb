"""The two operations on a paged KV cache.

A cache is [pages, layers, KV heads, 2, PAGE * head size]. Of the last two parts, the first holds
values as [PAGE, head size] and the second keys as [head size, PAGE], so each is already the right
operand of its matrix product. In a cache of integers, neighbours along each product's inner axis
are stored in pairs, and a part ends with a float32 scale for each token.

Both operations end with the same four operands, which say where each row belongs: the layer, the
positions, the sequences and the page table.
"""

from typing import Any

import numpy as np

from tilewright.errors import InputError, OutOfRangeError, ShapeError
from tilewright.ir.attention import attend, check_queries
from tilewright.ir.types import HALF_TYPES, ITEM_BYTES, Type, known, same_shape, show

PAGE = 64
VALUES, KEYS = 0, 1
SCALED_TYPES = ("int16", "int8")
CACHE_TYPES = ("float32", *SCALED_TYPES, *HALF_TYPES)  # the last two only on a GPU
INT16_NORM = 32000  # of each key and value; rounding leaves it within int16


def cache_shape(
    pages: int, layers: int, kv_heads: int, head_size: int, dtype: str = "float32"
) -> tuple[int, ...]:
    scale_items = 4 // ITEM_BYTES[dtype] if dtype in SCALED_TYPES else 0
    return pages, layers, kv_heads, 2, PAGE * (head_size + scale_items)


def _check(name: str, cache: Type, heads: Type, *place: Type) -> tuple[int, int]:
    """Check what both operations share, and return the counts of heads and of KV heads."""
    layer, positions, sequences, table = place
    dtypes = {operand.dtype for operand in place}
    if heads.dtype != "float32" or cache.dtype not in CACHE_TYPES or dtypes != {"int32"}:
        raise InputError(
            f"{name}: takes float32 heads, a float, int16 or int8 cache, int32 indices, "
            f"not {heads.dtype}, {cache.dtype} and {', '.join(sorted(dtypes))}"
        )
    if not (
        (len(heads.shape), len(cache.shape), len(table.shape), layer.shape) == (3, 5, 2, ())
        and same_shape(positions.shape, heads.shape[:1])
        and same_shape(sequences.shape, heads.shape[:1])
        and known(*cache.shape[3:])
        == cache_shape(1, 1, 1, known(heads.shape[2])[0], cache.dtype)[3:]
        and not (cache.dtype in SCALED_TYPES and known(heads.shape[2])[0] % 2)
        and 0 not in (*heads.shape[1:], cache.shape[2])
    ):
        raise ShapeError(
            f"{name}: these do not fit: heads {show(heads.shape)} must be [rows, heads, size], "
            f"positions {show(positions.shape)} and sequences {show(sequences.shape)} [rows], "
            f"the page table {show(table.shape)} [sequences, pages], the layer one integer, "
            f"and the cache {show(cache.shape)} as tilewright.ir.paged.cache_shape gives"
        )
    count, kv_count = known(heads.shape[1], cache.shape[2])
    return count, kv_count


def infer_write(cache: Type, keys: Type, values: Type, *place: Type) -> Type:
    for heads in (keys, values):
        count, kv_count = _check("write_cache", cache, heads, *place)
        if count != kv_count:
            raise ShapeError(f"write_cache: got {count} heads for a cache of {kv_count}")
        check_queries("write_cache", heads, kv_count)
    return cache


def infer_attention(
    cache: Type, queries: Type, *rest: Type, scale: float, window: int | None
) -> Type:
    _, kv_count = _check("attention", cache, queries, *rest[-4:])
    check_queries("attention", queries, kv_count, *rest[:-4])
    if window is not None and not (type(window) is int and 0 < window < 2**31):
        raise InputError(f"attention: the window must be a positive integer, not {window!r}")
    return queries


def _at(array: np.ndarray, index: int) -> np.ndarray:
    if not 0 <= index < len(array):
        raise OutOfRangeError(f"index {index} is outside the KV cache or its page table")
    return np.asarray(array[index])


def _addresses(size: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Where each element of [PAGE, head size] lies in a page's values, and in its keys."""
    run = 2 if dtype.kind == "i" else 1
    token, channel = np.ogrid[:PAGE, :size]
    return (
        (token // run * size + channel) * run + token % run,
        (channel // run * PAGE + token) * run + channel % run,
    )


def _scales(stored: np.ndarray) -> np.ndarray:
    return stored[..., -4 * PAGE // stored.itemsize :].view(np.float32)


def _read(cache: np.ndarray, layer: int, page: int, size: int) -> list[np.ndarray]:
    """One page's values and keys, both [KV heads, PAGE, head size]."""
    stored = _at(_at(cache, page), layer)
    scales = _scales(stored) if cache.dtype.kind == "i" else np.ones((1, 2, 1))
    return [
        stored[:, part, addresses].astype(float) * scales[:, part, :, None]
        for part, addresses in enumerate(_addresses(size, cache.dtype))
    ]


def write(
    cache: np.ndarray, keys: np.ndarray, values: np.ndarray, *place: np.ndarray
) -> np.ndarray:
    """Store each row's keys and values."""
    layer, positions, sequences, table = place
    cache, addresses = cache.copy(), _addresses(keys.shape[-1], cache.dtype)
    for row, position in enumerate(positions):
        page = _at(_at(table, sequences[row]), position // PAGE)
        stored, slot = _at(_at(cache, int(page)), int(layer)), position % PAGE
        for part, heads in ((KEYS, keys[row]), (VALUES, values[row])):
            if cache.dtype.kind == "i":
                norms, peaks = np.linalg.norm(heads, axis=-1), np.abs(heads).max(-1)
                scales = np.maximum(
                    norms / INT16_NORM if cache.itemsize == 2 else peaks / 127, 1e-18
                )
                _scales(stored)[:, part, slot], heads = scales, np.rint(heads / scales[:, None])
            stored[:, part, addresses[part][slot]] = heads
    return cache


def attention(
    cache: np.ndarray, queries: np.ndarray, *rest: np.ndarray, scale: float, window: int | None
) -> np.ndarray:
    """Each row attends to its sequence's last `window` positions, up to and including its own."""
    *bias, layer, positions, sequences, table = rest
    result = np.empty(queries.shape)
    for row, position in enumerate(positions):
        pages = _at(table, sequences[row])
        _at(pages, position // PAGE)
        used = pages[: position // PAGE + 1]
        stored = [_read(cache, int(layer), page, queries.shape[-1]) for page in used]
        seen = np.arange(position + 1)[-(window or 0) :]
        values, keys = np.concat(stored, axis=2)[:, :, seen]
        result[row] = attend(queries[row], keys, values, seen - position, scale, *bias)
    return result


def copy_slots(source: Any, target: Any, size: int, start: int, stop: int) -> None:
    """From one page of a cache with heads of `size` to another, in every layer.

    The cache may be a GPU's tensor.
    """
    run = 2 if str(source.dtype).removeprefix("torch.") in SCALED_TYPES else 1
    if items := source.shape[-1] // PAGE - size:  # of each scale
        scales = slice(PAGE * size + start * items, PAGE * size + stop * items)
        target[..., scales] = source[..., scales]
    old, new = (
        page[:, :, KEYS, : PAGE * size].reshape(*page.shape[:2], -1, PAGE * run)
        for page in (source, target)
    )
    new[..., start * run : stop * run] = old[..., start * run : stop * run]
    old, new = (
        page[:, :, VALUES, : PAGE * size].reshape(*page.shape[:2], -1, size, run)
        for page in (source, target)
    )
    for member in range(run):
        runs = slice((start + run - 1 - member) // run, (stop + run - 1 - member) // run)
        new[:, :, runs, :, member] = old[:, :, runs, :, member]
