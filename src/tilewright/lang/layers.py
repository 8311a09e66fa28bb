"""Activations, norms and attention. Most are written in the language, and fusion does the rest."""

import math

import numpy as np

from tilewright.ir.graph import apply
from tilewright.ir.types import known
from tilewright.lang import functions as tw
from tilewright.lang.tensor import Operand, Tensor, to_node, widened


def relu(x: Operand) -> Tensor:
    return tw.maximum(x, 0)


def sigmoid(x: Operand) -> Tensor:
    return 1 / (1 + tw.exp(-Tensor(widened(x))))


def silu(x: Operand) -> Tensor:
    x = Tensor(widened(x))
    return x / (1 + tw.exp(-x))


def gelu(x: Operand) -> Tensor:
    x = Tensor(widened(x))
    return 0.5 * x * (1 + tw.erf(x * math.sqrt(0.5)))


def softmax(x: Operand, axis: int = -1) -> Tensor:
    weights = tw.exp(x - tw.max(x, axis, keepdims=True))
    return weights / tw.sum(weights, axis, keepdims=True)


def rms_norm(x: Operand, weight: Operand, eps: float = 1e-6) -> Tensor:
    x = Tensor(widened(x))
    return x * (1 / tw.sqrt(tw.mean(x * x, -1, keepdims=True) + eps)) * weight


def layer_norm(x: Operand, weight: Operand, bias: Operand, eps: float = 1e-5) -> Tensor:
    return rms_norm(x - tw.mean(x, -1, keepdims=True), weight, eps) + bias


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each head's halves as pairs. x is [rows, heads, size]; cos is [rows, size / 2]."""
    half = x.shape[-1] // 2
    low, high, cos, sin = x[..., :half], x[..., half:], cos[:, None], sin[:, None]
    return tw.concat([low * cos - high * sin, high * cos + low * sin], axis=-1)


def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cache: Tensor,
    layer: Operand,
    positions: Tensor,
    sequences: Tensor,
    page_table: Tensor,
) -> tuple[Tensor, Tensor]:
    """Store the rows' keys and values in a paged cache, then attend causally over it.

    The cache is float32 or int16, in the shape that `tilewright.ir.paged.cache_shape` gives.
    Returns the context, shaped like `queries`, and the updated cache.
    """
    # As an array and not a literal, so that all layers share their kernels.
    layer = np.array(layer, np.int32) if isinstance(layer, int | np.integer) else layer
    place = [to_node(operand) for operand in (layer, positions, sequences, page_table)]
    updated = apply("write_cache", to_node(cache), widened(keys), widened(values), *place)
    (size,) = known(*to_node(queries).type.shape[-1:])
    return Tensor(apply("attention", updated, widened(queries), *place, scale=size**-0.5)), Tensor(
        updated
    )
