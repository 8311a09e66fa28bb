"""Runs a compiled program on the memory of PyTorch's tensors."""

import ctypes
import math
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from tilewright.backends.cpu.executable import Executable
from tilewright.backends.cpu.pool import Pool, other_pool, shared_pool
from tilewright.errors import InputError
from tilewright.hardware.memory import ask_for_huge_pages
from tilewright.ir.types import ITEM_BYTES
from tilewright.lang.orders import Order, by_stride, inverse

DTYPES = {name: getattr(torch, name) for name in ITEM_BYTES}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
PLAIN = {torch.Tensor, torch.nn.Parameter}
CPU = torch.device("cpu")

_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_team = [ctypes.cast(_PARALLEL, ctypes.c_void_p).value] if _PARALLEL else []
os.register_at_fork(after_in_child=_team.clear)  # comparing process ids would take 3 us a call


def _pool() -> Pool:
    """PyTorch's threads spin for milliseconds after their work, so our kernels run on those.

    OpenMP would rebuild its team for another count, and has lost it after a fork.
    """
    own = shared_pool()
    can_borrow = _team and torch.get_num_threads() == own.threads
    return other_pool(own.threads, _team[0]) if can_borrow else own


def device_name(device: torch.device) -> str | None:
    """As `jit` takes it."""
    return None if device.type == "cpu" else str(device)


def memory_order(tensor: torch.Tensor) -> Order | None:
    """Its axes from the outermost in. None if that is their own order, or if it has gaps."""
    if tensor.is_contiguous():
        return None
    order = by_stride(tensor.stride())
    return order if tensor.permute(order).is_contiguous() else None


def dense(tensor: torch.Tensor, order: Order | None) -> torch.Tensor:
    """With its axes in that order. It is copied only if it has gaps, or is a lazy negation."""
    return (tensor if order is None else tensor.permute(order)).contiguous().resolve_neg()


def _from_memory(tensor: torch.Tensor, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    stored = tensor.view([shape[axis] for axis in order])
    return stored.permute(inverse(order)).detach()


@lru_cache(4096)
def _layout(shape: tuple[int, ...], order: Order | None, dtype: str) -> tuple[tuple[int, ...], int]:
    """A result's strides, and its bytes."""
    model = torch.empty_permuted(shape, order or tuple(range(len(shape))), device="meta")
    return model.stride(), math.prod(shape) * ITEM_BYTES[dtype]


def run(
    executable: Any,
    sizes: dict[str, int],
    operands: Sequence[torch.Tensor],
    results: Sequence[tuple[tuple[int, ...], str]],
    orders: Sequence[Order] | None = None,
) -> list[torch.Tensor]:
    """On dense tensors of the program's types. The results are no views, and lie in `orders`."""
    if not isinstance(executable, Executable):
        place = executable.device.place
        if any(x.device != place and x.ndim for x in operands):
            raise InputError(f"the function runs on {place}, so its tensors must be there")
        made = executable([x.detach().to(place) for x in operands], sizes)
        pairs = zip(
            made, results, orders or [tuple(range(len(shape))) for shape, _ in results], strict=True
        )
        return [_from_memory(x, shape, order) for x, (shape, _), order in pairs]
    addresses = [x.data_ptr() for x in operands]
    if not all(addresses) and any(x.numel() and not x.data_ptr() for x in operands):
        raise InputError(
            "a tensor has no memory: its storage was freed, or it is only a placeholder"
        )
    made = []
    for number, (shape, dtype) in enumerate(results):
        strides, size = _layout(shape, orders[number] if orders else None, dtype)
        made.append(torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device=CPU))
        addresses.append(made[-1].data_ptr())
        ask_for_huge_pages(addresses[-1], size)
    executable.run_at(addresses, sizes, _pool())
    return made
