"""The GEMM template for `tw.matmul`: any strides, with factors, a bias and an activation."""

import struct
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.backends.activation import Activation
from tilewright.backends.gpu import numbers
from tilewright.backends.gpu.device import type_name
from tilewright.backends.gpu.elementwise import ELEMENTWISE
from tilewright.backends.gpu.encoding import LINE_SCALED, Allocate, Matrix, encode_tensor
from tilewright.backends.gpu.fused_gemm import arithmetic
from tilewright.backends.gpu.gemm import Product, multiply
from tilewright.backends.gpu.launch import Launch
from tilewright.backends.gpu.source import Source, define
from tilewright.backends.gpu.targets import Target
from tilewright.backends.gpu.tiles import FEW_ROWS, Tiles
from tilewright.ir.types import HALF_TYPES, common_float


@triton.jit
def _place(start, strides, group, row, column):
    return start + (group * strides[0] + row * strides[1]) + column * strides[2]


@triton.jit
def _factor(bits, dtype: tl.constexpr):
    """Triton would pass a float as float32."""
    return (bits + tl.full((), 0, tl.int64)).to(tl.float64, bitcast=True).to(dtype)


@triton.jit
def before_activation(context, group, row, live, column, inside, sums):
    if context[0].dtype.element_ty == tl.float64:
        sums = sums.to(tl.float64)
    if context[8] is not None:
        sums *= _factor(context[8], sums.dtype)
    if context[9] is not None:
        old = tl.load(_place(context[0], context[1:4], group, row, column), live & inside, 0)
        sums += _factor(context[9], sums.dtype) * numbers.convert(old, sums.dtype)
    if context[4] is not None:
        if context[6] is None:  # all rows have the same
            bias = tl.load(context[4] + group * context[5] + column * context[7], inside, 0)
        else:
            bias = tl.load(_place(context[4], context[5:8], group, row, column), inside, 0)
        sums += numbers.convert(bias, sums.dtype)
    return sums


@triton.jit
def store(context, group, row, live, column, inside, values):
    values = numbers.convert(values, context[0].dtype.element_ty)
    tl.store(_place(context[0], context[1:4], group, row, column), values, live & inside)


@lru_cache(256)
def _finisher(activation: Activation | None, products: int) -> Any:
    source, where = Source(), "context, group, row, live, column, inside"
    total = " + ".join(["sums", "twin_sums"][:products])
    values = [sums := source.let(f"before_activation({where}, {total})")]
    if activation:
        values.clear()
        for op, detail in activation.steps:
            if op == "scalar":
                values.append(source.let(f"tl.full((), {Source.number(detail)}, {sums}.dtype)"))
            else:
                operands = [values[number] for number in detail] or [sums]
                values.append(source.let(ELEMENTWISE.get(op, "{0}").format(*operands)))
    source.do(f"store({where}, {values[-1]})")
    scope = {"before_activation": before_activation, "store": store}
    return define("finish", f"{where}, sums, twin_sums", source.take(), **scope)


def encode_weights(
    b: torch.Tensor, precision: str | None, target: Target, allocate: Allocate
) -> tuple[Matrix, list[Launch]]:
    """From [groups, K, N]. Values that the precision leaves as they are stay where they lie."""
    if precision in (None, "tf32", type_name(b)):
        return Matrix.of(b.mT), []
    assert precision
    return encode_tensor(b.mT, precision, target, allocate, is_weights=True)


def prepare(
    a: torch.Tensor,
    b: Matrix,
    out: torch.Tensor,
    precision: str | None,
    target: Target,
    allocate: Allocate,
    group_sizes: torch.Tensor | None = None,
    is_masked: bool = False,
) -> tuple[Product, list[Launch]]:
    """For [groups, M, K], and weights that are encoded for this precision."""
    rows, a_type = a.shape[1], type_name(a)
    is_ragged = group_sizes is not None and not is_masked
    has_few_rows = rows <= FEW_ROWS * (b.shape[0] if is_ragged else 1)
    if precision in (None, "tf32"):
        kind, is_ready = common_float(a_type, type_name(b.values)) or "int8", True
        kind = "tf32" if precision and kind in ("float32", "float64") else kind
        if kind == "float64":  # Triton 3.6 cannot widen anything narrower than float32 to it
            a, b = a.double(), Matrix.of(b.values.double())
    else:
        assert precision
        kind = arithmetic(precision, has_few_rows, target)
        kind = a_type if kind != precision and a_type in HALF_TYPES else kind
        is_ready = a_type == kind or (has_few_rows and kind not in LINE_SCALED)
    left, launches = (Matrix.of(a), []) if is_ready else encode_tensor(a, kind, target, allocate)
    return Product(kind, left, [b], rows, out.itemsize, group_sizes, is_masked), launches


def launch(
    product: Product,
    target: Target,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: Activation | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    tiles: Tiles | None = None,
) -> Launch:
    """`out = activation(alpha * product + beta * out + bias)`, all as [groups, M, N]."""
    group, row, column = (None,) * 3 if bias is None else bias.stride()
    factors = [None if x == plain else _bits(x) for x, plain in ((alpha, 1), (beta, 0))]
    context = out, *out.stride(), bias, group, row or None, column, *factors
    return multiply(product, target, _finisher(activation, len(product.bs)), context, tiles)


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])
