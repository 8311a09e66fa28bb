"""How PyTorch's two thousand operations become the hundred in our table."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tilewright.interop.pytorch.lowering.table import row_name
from tilewright.lang.orders import inverse

aten = torch.ops.aten
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward

# Core ATen keeps these whole. In pieces they fuse with their neighbours.
_FURTHER = [
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten.native_batch_norm,
    aten.native_group_norm,
    aten._adaptive_avg_pool2d,
    aten.linalg_vector_norm,
]

# Our gradients of these two read only the operands. As operations that say so, they spare the
# forward pass from saving more, and PyTorch can still run them where we cannot.


def _attention_backward(
    g: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    is_causal: bool,
    mask: torch.Tensor | None,
    scale: float | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    saved = _ATTENTION(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)
    return _ATTENTION_BACKWARD(g, q, k, v, *saved, 0.0, is_causal, attn_mask=mask, scale=scale)  # type: ignore[no-any-return]


def _max_pool2d_backward(
    g: torch.Tensor,
    x: torch.Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    is_ceiled: bool,
) -> torch.Tensor:
    operands = x, size, stride, padding, dilation, is_ceiled
    places = aten.max_pool2d_with_indices(*operands)[1]
    return aten.max_pool2d_with_indices_backward(g, *operands, places)  # type: ignore[no-any-return]


def _registered(function: Callable[..., Any]) -> Any:
    name = f"tilewright::{function.__name__.lstrip('_')}"
    operation = torch.library.custom_op(name, function, mutates_args=())
    operation.register_fake(function)
    return operation


attention_backward = _registered(_attention_backward)
max_pool2d_backward = _registered(_max_pool2d_backward)


def _without_saved(*args: Any, attn_mask: Any = None, scale: float | None = None) -> Any:
    *operands, _, _, dropout, is_causal = args
    return NotImplemented if dropout else attention_backward(*operands, is_causal, attn_mask, scale)


def _dropout(x: torch.Tensor, rate: float, is_training: bool | None) -> Any:
    """PyTorch draws the mask, as in eager mode. That needs none of our results."""
    if not x.is_cpu or is_training is False or not 0 < rate < 1:
        return NotImplemented
    order = list(x.dim_order())  # eager mode draws in the order of memory
    drawn = aten.bernoulli.p(x.new_empty([x.shape[a] for a in order], dtype=torch.bool), 1 - rate)
    mask = drawn.permute(inverse(order))
    return x * mask * (1 / (1 - rate)), mask


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    known = {**core_aten_decompositions(), **get_decompositions(_FURTHER)}
    # Taken apart, it would draw other numbers than in eager mode.
    kept = {op for op in known if row_name(op) or torch.Tag.nondeterministic_seeded in op.tags}
    own: dict[Any, Callable[..., Any]] = {
        _ATTENTION_BACKWARD.default: _without_saved,
        aten.max_pool2d_with_indices_backward.default: lambda *args: max_pool2d_backward(
            *args[:-1]
        ),
        aten.native_dropout.default: _dropout,
    }
    return {op: rule for op, rule in known.items() if op not in kept} | own
