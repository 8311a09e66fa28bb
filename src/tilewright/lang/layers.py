"""Activations and norms. They are written in the language, and fusion does the rest."""

import math

from tilewright.errors import InputError
from tilewright.lang import functions as tw
from tilewright.lang.tensor import Operand, Tensor, elementwise, widened


def relu(x: Operand) -> Tensor:
    return tw.maximum(x, 0)


def sigmoid(x: Operand) -> Tensor:
    return 1 / (1 + tw.exp(-Tensor(widened(x))))


def silu(x: Operand) -> Tensor:
    x = Tensor(widened(x))
    return x / (1 + tw.exp(-x))


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """Exact, or with `approximate="tanh"` in the form that GPT-2 and Gemma were trained with."""
    x = Tensor(widened(x))
    if approximate == "tanh":  # as 1 + tanh(u) is 2 sigmoid(2 u), which never cancels
        slope = -2 * math.sqrt(2 / math.pi)
        return x / (1 + tw.exp(x * (x * x * (0.044715 * slope) + slope)))
    if approximate != "none":
        raise InputError(f'gelu: approximate is "none" or "tanh", not {approximate!r}')
    return x * elementwise("normal_cdf", x)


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
