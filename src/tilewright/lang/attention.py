"""Attention. Heads are [rows, heads, size], and several query heads may share a KV head.

`scale` multiplies the scores, and is 1 / sqrt(size) unless given. `bias` is [heads, 2 R + 1]: entry
R + d is added to the score of a key d places after its query, and the ends serve all beyond.
Minus infinity hides a key, and a query that sees none gives zeros.
"""

import numpy as np

from tilewright.ir.graph import Node, apply, is_contiguous
from tilewright.ir.types import known
from tilewright.lang.tensor import Operand, Tensor, to_node, widened


def packed_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    *,
    scale: float | None = None,
    bias: Operand | None = None,
) -> Tensor:
    """Each row attends to the whole of its text. Texts lie end to end, from the rows `starts`."""
    operands = *map(widened, (queries, keys, values)), *_bias(bias), to_node(starts)
    return Tensor(apply("packed_attention", *operands, scale=_scale(queries, scale)))


def write_cache(
    keys: Tensor,
    values: Tensor,
    cache: Tensor,
    layer: Operand,
    positions: Tensor,
    sequences: Tensor,
    page_table: Tensor,
) -> Tensor:
    """The cache with the rows' keys and values in it.

    A cache is float32, int16 or int8, or on a GPU a 16-bit float, in the shape
    that `tilewright.ir.paged.cache_shape` gives.
    """
    place = _place(layer, positions, sequences, page_table)
    return Tensor(apply("write_cache", to_node(cache), widened(keys), widened(values), *place))


def cached_attention(
    queries: Tensor,
    cache: Tensor,
    layer: Operand,
    positions: Tensor,
    sequences: Tensor,
    page_table: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    bias: Operand | None = None,
) -> Tensor:
    """Each row attends to its sequence up to and including its position, or the last `window`."""
    place = _place(layer, positions, sequences, page_table)
    operands = _dense(to_node(cache)), widened(queries), *_bias(bias), *place
    return Tensor(apply("attention", *operands, scale=_scale(queries, scale), window=window))


def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cache: Tensor,
    layer: Operand,
    positions: Tensor,
    sequences: Tensor,
    page_table: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    bias: Operand | None = None,
) -> tuple[Tensor, Tensor]:
    """`write_cache`, then `cached_attention`. Returns the context and the updated cache."""
    place = layer, positions, sequences, page_table
    cache = write_cache(keys, values, cache, *place)
    return cached_attention(queries, cache, *place, scale=scale, window=window, bias=bias), cache


def _scale(queries: Tensor, scale: float | None) -> float:
    size = known(1, *to_node(queries).type.shape[-1:])[-1]
    return float(max(size, 1) ** -0.5 if scale is None else scale)


def _place(layer: Operand, *indices: Tensor) -> list[Node]:
    # As an array and not a literal, so that all layers share their kernels.
    layer = np.array(layer, np.int32) if isinstance(layer, int | np.integer) else layer
    return [to_node(operand) for operand in (layer, *indices)]


def _bias(bias: Operand | None) -> list[Node]:
    return [] if bias is None else [_dense(widened(bias))]


def _dense(node: Node) -> Node:
    return node if is_contiguous(node) else apply("copy", node)
