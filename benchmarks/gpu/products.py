"""Matrix products. Weights are [N, K], as in a linear layer, for every contender."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import tilewright as tw

from ..gemm.shapes import Shape
from .cases import BFLOAT16, COPY, CUBLAS, EAGER, FLOAT8, GROUPED, INT8, LOOP, MASKED
from .timing import DEVICE, ON_GPU, Entrant, Field, check, device_seconds, replayed

# Limits on the relative error. cuBLAS may round its partial sums to bfloat16 too.
ROUNDING, QUANTIZED = 0.01, {INT8: 0.03, FLOAT8: 0.08}
CACHE_MULTIPLE = 4

# The device is named, since in the interpreter the operands are the CPU's tensors.
matmul, grouped_matmul, pack = (
    partial(function, device="cuda") for function in (tw.matmul, tw.grouped_matmul, tw.pack)
)


def normal(*shape: int, scale: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, scale)


def unwritten(*shape: int) -> Tensor:
    return torch.full(shape, math.nan, dtype=torch.bfloat16, device=DEVICE)


def operands(shape: Shape, *stack: int) -> tuple[Tensor, list[Tensor]]:
    """Rows, and so many copies of the weights that none stays in the L2 cache, even in 8 bits."""
    weights = normal(*stack, shape.n, shape.k, scale=shape.k**-0.5)
    cache = torch.cuda.get_device_properties(DEVICE).L2_cache_size if ON_GPU else 1
    count = math.ceil(CACHE_MULTIPLE * cache / weights.numel())
    return normal(shape.m, shape.k), [weights.clone().mT for _ in range(count)]


def plain(shape: Shape) -> Field:
    a, weights = operands(shape)
    expected = a.float() @ weights[0].float()

    def enter(name: str) -> Entrant:
        multiply = torch.mm if name == CUBLAS else matmul
        call = partial(multiply, a, out=unwritten(shape.m, shape.n))
        if name in QUANTIZED:
            return replayed(call, [pack(b, name) for b in weights], expected, QUANTIZED[name])
        return replayed(call, weights, expected, ROUNDING)

    return Field(enter, flops=shape.gflop * 1e9)


def fused(shape: Shape) -> Field:
    (a, weights), bias, out = operands(shape), normal(shape.n), unwritten(shape.m, shape.n)
    expected = functional.gelu(a.float() @ weights[0].float() + bias.float())
    calls: dict[str, Callable[[Tensor], Any]] = {
        BFLOAT16: partial(matmul, a, out=out, bias=bias, activation="gelu"),
        EAGER: lambda b: functional.gelu(functional.linear(a, b.mT, bias)),
    }
    return Field(lambda name: replayed(calls[name], weights, expected, ROUNDING), shape.gflop * 1e9)


def grouped(shape: Shape, experts: int) -> Field:
    """Each row goes to a random expert, so the groups differ in size, and some may be empty."""
    x, weights = operands(shape, experts)
    sizes = torch.randint(experts, (shape.m,)).bincount(minlength=experts).to(DEVICE, torch.int32)
    ends = sizes.cumsum(0, dtype=torch.int32)
    bounds = enumerate(pairwise(accumulate(sizes.tolist(), initial=0)))
    spans = {expert: slice(start, stop) for expert, (start, stop) in bounds if stop > start}
    expected = torch.cat([x[rows].float() @ weights[0][e].float() for e, rows in spans.items()])

    def loop(stack: Tensor, out: Tensor) -> Tensor:
        for expert, rows in spans.items():
            torch.mm(x[rows], stack[expert], out=out[rows])
        return out

    def masked() -> Entrant:
        capacity = int(sizes.max())
        live = torch.arange(capacity, device=DEVICE) < sizes[:, None]
        padded, out = normal(experts, capacity, shape.k), unwritten(experts, capacity, shape.n)
        padded[live] = x
        call = partial(grouped_matmul, padded, group_sizes=sizes, out=out)
        return replayed(call, weights, expected, ROUNDING, live)

    def enter(name: str) -> Entrant:
        if name == MASKED:
            return masked()
        out = unwritten(shape.m, shape.n)
        calls: dict[str, Callable[[Tensor], Any]] = {
            BFLOAT16: partial(grouped_matmul, x, group_sizes=sizes, out=out),
            LOOP: partial(loop, out=out),
            GROUPED: lambda stack: functional.grouped_mm(x, stack, offs=ends),
        }
        return replayed(calls[name], weights, expected, ROUNDING)

    return Field(enter, flops=shape.gflop * 1e9)


def ceilings(copied: int, shape: Shape) -> Field:
    """A copy's bytes count twice, since they are read and written."""
    product = plain(shape)

    def enter(name: str) -> Entrant:
        if name != COPY:
            return product.enter(name)
        source = normal(copied // 2)
        copy = partial(unwritten(copied // 2).copy_, source)
        check(copy(), source, 0)
        return Entrant(partial(device_seconds, copy, repeats=10))  # too long to need a graph

    return Field(enter, product.flops, 2 * copied)
