"""Attention. Heads are [rows, heads, size], and several query heads may share a KV head.

`scale` multiplies the scores, and is 1 / sqrt(size) unless given. `bias` is [heads, 2 R + 1]: entry
R + d is added to the score of a key d places after its query, and the ends serve all beyond.
Minus infinity hides a key, and a query that sees none gives zeros.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright import lang as tw
from tilewright.errors import InputError, ShapeError
from tilewright.ir.attention import LOWEST_PEAK, MAX_HEAD_SIZE, MAX_HEADS, bias_and_starts
from tilewright.ir.graph import Node, apply, is_contiguous
from tilewright.ir.types import broadcast, known, same_shape, show
from tilewright.lang import reductions
from tilewright.lang.eager import eager
from tilewright.lang.functions import asarray, clip, exp, maximum, real, stop_gradient, where
from tilewright.lang.shapes import along, arange, broadcast_to, pad, permute_dims, reshape
from tilewright.lang.tensor import Operand, Tensor, sizes_of, to_node, widened
from tilewright.lang.views import broadcast_node

FEW_QUERIES, MANY_KEYS = 8, 64  # for each head of keys


def _options(
    queries: Tensor, scale: float | None, causal: bool, window: int | None
) -> dict[str, Any]:
    window = int(window) if isinstance(window, np.integer) else window
    if window is not None and not (causal and type(window) is int and 0 < window < 2**31):
        raise InputError(f"attention: a window is a positive integer, with causal=True: {window!r}")
    return {"scale": _scale(queries, scale), "causal": bool(causal), "window": window}


@eager
def attention(
    queries: Operand,
    keys: Operand,
    values: Operand,
    *,
    mask: Operand | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | Tensor | None = None,
) -> Tensor:
    """On [rows, size], [batch, rows, size] or [batch, heads, rows, size].

    `mask` broadcasts to the scores. It is added to them, or if boolean is true where a key is seen.
    With `causal`, query i sees keys up to i: all of them, or the last `window`.
    """
    heads = [real(x) for x in (queries, keys, values)]
    rank = heads[0].ndim
    if isinstance(scale, Tensor):
        heads[0], scale = heads[0] * scale, 1.0
    if not all(2 <= x.ndim == rank <= 4 for x in heads):
        shapes = ", ".join(show(x.node.type.shape) for x in heads)
        raise ShapeError(f"attention: takes tensors that all have 2, 3 or 4 axes, not {shapes}")
    if mask is not None:
        mask = asarray(mask)
        if mask.ndim > rank:
            raise ShapeError(f"attention: the mask has more axes than the scores' {rank}")
        if mask.dtype.kind in "iu":
            raise InputError("attention: a mask is of floats to add, or of booleans: use mask != 0")
        mask = where(mask, 0.0, -math.inf) if mask.dtype == bool else real(mask)
        heads.append(mask[(None,) * (rank - mask.ndim)])
    added = {2: (None, None), 3: (slice(None), None), 4: ()}[rank]
    given = ", ".join(show(x.node.type.shape) for x in heads[:3])
    options = _options(heads[0], scale, causal, window)
    q, k, v, *masks = (x[added] for x in heads)
    operands = [permute_dims(x, (0, 2, 1, 3)).node for x in (*_alike(q, k, v, given), *masks)]
    result = Tensor(apply("packed_attention", *operands, **options))
    if not causal and _has_few_queries(*operands[:2]):
        result = _of_few_queries(*map(Tensor, operands), **options)
    if not same_shape(result.node.type.shape[3:], v.node.type.shape[3:]):
        result = result[..., : v.shape[3]]
    if rank == 4:
        return permute_dims(result, (0, 2, 1, 3))
    return reshape(result, (*result.shape[3 - rank : 2], result.shape[3]))


def _alike(q: Tensor, k: Tensor, v: Tensor, given: str) -> list[Tensor]:
    """With one batch size and one width, as the kernel takes them. Zeros add nothing to a sum."""
    queries, keys, values = (x.node.type.shape for x in (q, k, v))
    if not (same_shape(queries[3:], keys[3:]) and same_shape(keys[1:3], values[1:3])):
        raise ShapeError(
            f"attention: keys are as wide as queries, and as many as values, but they are {given}"
        )
    (batch,) = sizes_of(
        reduce(partial(broadcast, "attention"), (queries[:1], keys[:1], values[:1]))
    )
    heads = [broadcast_to(x, (batch, *x.shape[1:])) for x in (q, k, v)]
    if same_shape(keys[3:], values[3:]):
        return heads
    width = max(known(keys[3], values[3]))
    return [pad(x, [(0, 0)] * 3 + [(0, width - x.shape[3])]) for x in heads]


def _has_few_queries(q: Node, k: Node) -> bool:
    (_, queries, heads, _), (_, keys, shared, _) = q.type.shape, k.type.shape
    if isinstance(queries, str) or queries < 2:
        return queries == 1
    heads, shared = known(heads, shared)
    return queries * heads <= FEW_QUERIES * shared and (isinstance(keys, str) or keys >= MANY_KEYS)


def _of_few_queries(q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, **options: Any) -> Tensor:
    """Laying the keys out for the tiled kernel would take several times as long as two products.

    The queries of all the heads that share their keys become rows.
    """

    (_, queries, heads, _), shared = q.shape, k.shape[2]
    each = heads // shared

    def regrouped(x: Tensor, *sizes: int, shape: Any) -> Tensor:
        return reshape(
            permute_dims(reshape(x, (x.shape[0], *sizes, x.shape[3])), (0, 1, 3, 2, 4)), shape
        )

    def as_rows(x: Tensor) -> Tensor:
        if x.shape[1:3] == (1, 1):
            return x
        x = broadcast_to(x, (x.shape[0], queries, heads, x.shape[3]))
        return regrouped(
            x, queries, shared, each, shape=(x.shape[0], queries * each, shared, x.shape[3])
        )

    with tw.mixed_precision(None):
        result = spelled_out(as_rows(q), k, v, *map(as_rows, mask), **options)
    return regrouped(result, queries, each, shared, shape=q.shape)


def recognized(weights: Tensor, values: Tensor) -> list[Tensor]:
    """`weights @ values` as the tiled kernel, if it spells attention out."""
    rule = weights.node.attributes.get("rule")
    if not (rule and rule.name == "softmax" and min(weights.ndim, values.ndim) >= 2):
        return []
    for masked, mask, sees_any in _unmasked(*rule.inputs):
        scores, factors = _unscaled(masked)
        if not _are_scores(scores, weights, values):
            continue
        queries, keys = (real(Tensor(node)) for node in scores.operands)
        queries = queries if sees_any is None else where(sees_any, queries, 0)
        batch = broadcast("matmul", weights.node.type.shape[:-2], values.node.type.shape[:-2])
        if len(batch) > 2 or (
            len(batch) == 2 and known(batch[1])[0] not in range(1, MAX_HEADS + 1)
        ):
            return []
        q, k, v = (
            Tensor(broadcast_node(x.node, batch + x.node.type.shape[-2:]))
            for x in (math.prod(factors, start=queries), keys.mT, real(values))
        )
        return [attention(q, k, v, mask=mask, scale=1.0)]
    return []


def _unscaled(scores: Node) -> tuple[Node, list[Tensor]]:
    """What is left without the single numbers that multiply or divide it, and those as factors."""
    factors = []
    while scores.op in ("multiply", "divide") and scores.type.shape:
        rest, number = scores.operands
        if scores.op == "multiply" and number.type.shape:
            rest, number = number, rest
        if number.type.shape:
            break
        factors.append(Tensor(number) if scores.op == "multiply" else 1 / Tensor(number))
        scores = rest
    return scores, factors


def _unmasked(scores: Node) -> Iterator[tuple[Node, Tensor | None, Tensor | None]]:
    """The ways to read them as other scores and a mask, and the queries that count, if not all."""
    if scores.op == "add":
        a, b = scores.operands
        yield from ((a, Tensor(b), None), (b, Tensor(a), None))
    elif scores.op == "where" and scores.operands[0].type.shape:
        condition, a, b = scores.operands
        for seen, hidden, mask in ((a, b, Tensor(condition)), (b, a, ~Tensor(condition))):
            fill = hidden.attributes["value"] if hidden.op == "scalar" else 0
            if fill == -math.inf:
                yield seen, mask, None
            elif fill <= -1e9:  # a row of only that weighs all keys alike, as a query of zeros does
                sees_any = reductions.any(mask, -1, keepdims=True)
                yield seen, mask | ~sees_any, sees_any
    else:
        yield scores, None, None


def _are_scores(node: Node, weights: Tensor, values: Tensor) -> bool:
    if node.op != "matmul" or len(node.operands) > 2 or node.operands[1].type.layout:
        return False
    batch, (queries, keys) = node.attributes.get("batch", 0), node.operands
    return (
        node.attributes.get("depth", 1) == 1
        and batch in (0, len(node.type.shape) - 2)
        and node.type.shape == weights.node.type.shape
        and values.node.type.shape[-2:] == (keys.type.shape[-1], queries.type.shape[-1])
        and 0 < known(queries.type.shape[-1])[0] <= MAX_HEAD_SIZE
    )


def spelled_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *rest: Tensor,
    scale: float,
    causal: bool,
    window: int | None,
    on_weights: Callable[[Tensor], Tensor] = lambda weights: weights,
) -> Tensor:
    """The operation on whole texts with its scores in memory, for dropout and rarer gradients."""
    bias, starts = bias_and_starts(q.ndim, rest)
    heads = q.shape[-2]

    def by_head(x: Tensor) -> Tensor:
        shared = broadcast_to(x[..., None, :], (*x.shape[:-1], heads // x.shape[-2], x.shape[-1]))
        return permute_dims(reshape(shared, (*x.shape[:-2], *q.shape[-2:])), order)

    order = (1, 0, 2) if starts else (0, 2, 1, 3)
    scores = by_head(q) @ by_head(k).mT * scale
    distances = along(scores, -1) - along(scores, -2)
    for each in bias:
        if starts:
            reach = each.shape[1] // 2
            scores += each[:, clip(distances, -reach, reach) + reach]
        else:
            added = permute_dims(each, order)
            scores = where(added == -math.inf, -math.inf, scores + added)  # even a NaN
    for each in starts:
        texts = reductions.sum(real(arange(q.shape[0])[:, None] >= each), -1)
        scores = where(texts[:, None] == texts, scores, -math.inf)
    if causal:
        scores = where((distances <= 0) & (distances > -(window or 2**31)), scores, -math.inf)
    peaks = maximum(reductions.max(scores, -1, True), LOWEST_PEAK)
    weights = exp(scores - stop_gradient(peaks))
    totals = reductions.sum(weights, -1, True)
    return permute_dims(on_weights(weights / where(totals == 0, 1, totals)) @ by_head(v), order)


@eager
def packed_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    *,
    scale: float | None = None,
    bias: Operand | None = None,
    causal: bool = False,
    window: int | None = None,
) -> Tensor:
    """Each row attends within its text. Texts lie end to end, from the rows `starts`."""
    operands = *map(widened, (queries, keys, values)), *_bias(bias), _narrowed(starts)
    if len(operands[0].type.shape) != 3:
        raise ShapeError(f"packed_attention: heads are [rows, heads, size], not {operands[0].type}")
    return Tensor(apply("packed_attention", *operands, **_options(queries, scale, causal, window)))


@eager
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


@eager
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


@eager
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
    return list(map(_narrowed, (layer, *indices)))


def _narrowed(indices: Operand) -> Node:
    """What does not fit in int32 stays out of range, and is refused when the kernel runs."""
    if (node := to_node(indices)).type.dtype != "int64":
        return node
    return tw.astype(tw.clip(Tensor(node), -1, 2**31 - 1), "int32").node


def _bias(bias: Operand | None) -> list[Node]:
    return [] if bias is None else [_dense(widened(bias))]


def _dense(node: Node) -> Node:
    return node if is_contiguous(node) else apply("copy", node)
