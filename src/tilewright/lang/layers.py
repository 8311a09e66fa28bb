"""Activations, norms and losses. They are written in the language, and fusion does the rest.

Each has a gradient of its own, which stays finite and keeps little for the backward pass.
"""

import math
from collections.abc import Hashable
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import InputError, ShapeError
from tilewright.ir.types import INDEX_TYPES, same_shape, show
from tilewright.lang import reductions
from tilewright.lang.eager import eager
from tilewright.lang.functions import asarray, astype, exp, log, log1p, maximum, real, sqrt, where
from tilewright.lang.reductions import mean
from tilewright.lang.rules import apart, with_gradient
from tilewright.lang.shapes import along, arange, concat, repeat, reshape
from tilewright.lang.tensor import Axes, Operand, Tensor, as_indices, axes_of, elementwise


@eager
def relu(x: Operand) -> Tensor:
    return with_gradient(maximum(x, 0), [x], lambda g, y: [where(y <= 0, 0, g)])


@eager
def sigmoid(x: Operand) -> Tensor:
    x = real(x)
    return with_gradient(1 / (1 + exp(-x)), [x], lambda g, y: [g * y * (1 - y)])


@eager
def softplus(x: Operand) -> Tensor:
    x = real(x)
    return with_gradient(maximum(x, 0) + log1p(exp(-abs(x))), [x], lambda g, y: [g * sigmoid(x)])


def _gated_slope(x: Tensor, u: Tensor, slope: Tensor | int) -> Tensor:
    """Of x * sigmoid(u), where u has this slope."""
    gate = sigmoid(u)
    bend = gate * (1 - gate)
    return gate + where(bend == 0, 0, bend * x * slope)


@eager
def silu(x: Operand) -> Tensor:
    x = real(x)

    def backward(g: Tensor, y: Tensor) -> list[Tensor]:
        return [g * apart("gradient", lambda: _gated_slope(x, x, 1))]

    return with_gradient(x / (1 + exp(-x)), [x], backward, again=lambda: silu(x))


@eager
def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """Exact, or with `approximate="tanh"` in the form that GPT-2 and Gemma were trained with."""
    if approximate not in ("none", "tanh"):
        raise InputError(f'gelu: approximate is "none" or "tanh", not {approximate!r}')
    x, linear = real(x), 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear

    def slope() -> Tensor:
        if approximate == "tanh":
            return _gated_slope(x, x * (x * x * cubic + linear), x * x * (3 * cubic) + linear)
        return elementwise("normal_cdf", x) + x * exp(x * x * -0.5) * (1 / math.sqrt(math.tau))

    if approximate == "tanh":  # as 1 + tanh(u) is 2 sigmoid(2 u), which never cancels
        result = x / (1 + exp(x * (x * x * -cubic + -linear)))
    else:
        result = x * elementwise("normal_cdf", x)
    return with_gradient(
        result, [x], lambda g, y: [g * apart("gradient", slope)], again=lambda: gelu(x, approximate)
    )


@eager
def softmax(x: Operand, axis: int = -1) -> Tensor:
    x = real(x)
    weights = exp(x - reductions.max(x, axis, True))
    return with_gradient(
        weights * (1 / reductions.sum(weights, axis, True)),
        [x],
        lambda g, y: [y * (g - reductions.sum(g * y, axis, True))],
        "softmax" * (axes_of("softmax", x, axis) == [x.ndim - 1]),
    )


@eager
def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    x = real(x)
    shifted = x - reductions.max(x, axis, True)
    result = shifted - log(reductions.sum(exp(shifted), axis, True))
    return with_gradient(result, [x], lambda g, y: [g - exp(y) * reductions.sum(g, axis, True)])


def moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """The mean and the variance, with their axes kept."""
    centre = mean(x, axes, True)
    return centre, mean(apart("variance", lambda: (x - centre) * (x - centre)), axes, True)


def _normalized(
    x: Tensor, axes: Axes, weight: Operand, bias: Operand | None, eps: Operand, centres: bool
) -> Tensor:
    def statistics() -> tuple[Tensor | None, Tensor]:
        centre, variance = moments(x, axes) if centres else (None, mean(x * x, axes, True))
        return centre, 1 / sqrt(variance + eps)

    def standard(role: Hashable, centre: Tensor | None, scale: Tensor) -> Tensor:
        return apart(role, lambda: (x if centre is None else x - centre) * scale)

    def backward(g: Tensor, y: Tensor) -> list[Tensor | None]:
        # Within a line they are found again, so that the forward pass is one kernel.
        kept = apart("gradient", statistics) if axes == -1 else own
        weighted, factor = (g * weight, kept[1]) if axes == -1 else (g, kept[1] * weight)
        d_weight = g * standard("weight", *kept)
        z = standard("input", *kept)
        change = weighted - z * mean(weighted * z if axes == -1 else d_weight, axes, True)
        if centres:
            change -= mean(weighted, axes, True)
        if axes != -1:  # these sums are those of the means
            return [change * factor, *(reductions.sum(each, axes, True) for each in (d_weight, g))]
        return [change * factor, d_weight, g]

    result = standard("result", *(own := statistics())) * weight
    inputs = [x, weight, 0.0 if bias is None else bias]
    again = partial(_normalized, x, axes, weight, bias, eps, centres) if axes == -1 else None
    return with_gradient(result if bias is None else result + bias, inputs, backward, again=again)


@eager
def rms_norm(x: Operand, weight: Operand, eps: float = 1e-6) -> Tensor:
    return _normalized(real(x), -1, weight, None, eps, centres=False)


@eager
def layer_norm(x: Operand, weight: Operand, bias: Operand, eps: float = 1e-5) -> Tensor:
    return _normalized(real(x), -1, weight, bias, eps, centres=True)


@eager
def group_norm(
    x: Operand, groups: int, weight: Operand, bias: Operand, eps: float = 1e-5
) -> Tensor:
    """On [batch, ..., channels]."""
    x = real(x)
    if x.ndim < 2 or groups < 1 or x.shape[-1] % groups:
        raise ShapeError(f"group_norm: {x.node.type} has no channels that make {groups} groups")
    size = x.shape[-1] // groups

    def group_mean(x: Tensor) -> Tensor:
        """For each channel. Space goes first, since a group is only a short piece of a line."""
        means = mean(x, range(1, x.ndim - 1), True)
        grouped = mean(reshape(means, (*means.shape[:-1], groups, size)), -1)
        return repeat(grouped, size, -1)

    centre = group_mean(x)
    variance = group_mean(apart("variance", lambda: (x - centre) * (x - centre)))
    return (x - centre) * (1 / sqrt(variance + eps) * weight) + bias


@eager
def batch_norm(
    x: Operand,
    weight: Operand,
    bias: Operand,
    mean: Operand | None = None,
    variance: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Channels come last. Without a mean and a variance, it takes those of the batch."""
    x = real(x)
    if mean is not None and variance is not None:
        return (x - mean) * (weight / sqrt(real(variance) + eps)) + bias
    if (
        mean is not None
        or variance is not None
        or max(asarray(weight).ndim, asarray(bias).ndim) > 1
    ):
        raise InputError(
            "batch_norm: takes a value for each channel, and both statistics or neither"
        )
    return _normalized(x, range(x.ndim - 1), weight, bias, eps, centres=True)


term_counts: ContextVar[list[Any]] = ContextVar("term_counts")
"""While a trainer traces its loss: how many terms each mean cross-entropy has."""


@eager
def cross_entropy(
    logits: Operand,
    labels: Operand,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """From [..., classes] and integer labels. Any other label out of range raises IndexError."""
    x, labels = real(logits), Tensor(as_indices(labels))
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f'cross_entropy: reduction is "mean", "sum" or "none", not {reduction!r}')
    shape, kind = x.node.type.shape, labels.node.type
    if not (shape and same_shape(shape[:-1], kind.shape)) or kind.dtype not in INDEX_TYPES:
        raise ShapeError(f"cross_entropy: {x.node.type} needs an integer for each line, not {kind}")
    counts, classes = (labels != ignore_index)[..., None], arange(x.shape[-1])
    label = classes[:, None][where(labels == ignore_index, 0, labels)]
    smoothing = label_smoothing
    peak = reductions.max(x, -1, True)
    normalizer = log(reductions.sum(exp(apart("normalizer", lambda: x - peak)), -1, True))
    picked = reductions.sum(where(classes == label, x - peak, 0), -1, True)
    if isinstance(smoothing, Tensor) or smoothing:
        picked = picked * (1 - smoothing) + mean(x - peak, -1, True) * smoothing

    def backward(g: Tensor, y: Tensor) -> list[Tensor]:
        spread = smoothing / reductions.count(x, -1)
        target = apart("gradient", lambda: where(classes == label, 1 - smoothing, 0.0) + spread)
        return [where(counts, (softmax(x) - target) * g, 0)]

    losses = with_gradient(where(counts, normalizer - picked, 0), [x], backward)
    if reduction == "none":
        return losses[..., 0]
    total = reductions.sum(losses)
    if reduction == "sum":
        return total
    terms = reductions.sum(real(counts))
    term_counts.get([]).append(terms)
    return total / maximum(terms, 1)


def mixed(seed: Tensor, number: Operand) -> Tensor:
    """An int32 that looks unrelated to those of any other pair."""
    x = seed + number * -0x61C88647
    for _ in range(2):
        x = (x ^ elementwise("high_half", x)) * 0x45D9F3B
    return x ^ elementwise("high_half", x)


@eager
def _dropout(x: Operand, rate: float, seed: Operand) -> Tensor:
    x, bits = real(x), astype(seed, "int32")
    if not isinstance(rate, Tensor) and not 0 <= rate < 1:
        raise InputError(f"dropout: the rate is {rate}, but must be from 0 to under 1")
    bits = mixed(bits, 1)
    for axis in range(x.ndim):
        bits = mixed(bits, along(x, axis))
    return where(bits & 0xFFFFFF < rate * 2.0**24, 0, x * (1 / (1 - rate)))


def dropout(x: Operand, rate: float, seed: Any) -> Tensor:
    """Zero each element with this probability, and scale up the rest. `seed` is an integer."""
    return _dropout(x, rate, np.array(seed % 2**32) if type(seed) is int else seed)


@eager
def rope(x: Operand, cos: Operand, sin: Operand) -> Tensor:
    """Rotate each head's halves as pairs."""
    x, cos, sin = map(asarray, (x, cos, sin))
    shape, *tables = (each.node.type.shape for each in (x, cos, sin))
    half, odd = divmod(x.shape[-1], 2) if x.ndim > 2 else (0, 1)
    if odd or not all(each == (1, half) or same_shape(each, (shape[-3], half)) for each in tables):
        raise ShapeError(
            f"rope: x is {show(shape)}, cos {show(tables[0])} and sin {show(tables[1])}, but they "
            "must be [..., rows, heads, size] and twice [rows, size / 2]"
        )
    low, high, cos, sin = x[..., :half], x[..., half:], cos[:, None], sin[:, None]
    return concat([low * cos - high * sin, high * cos + low * sin], axis=-1)
