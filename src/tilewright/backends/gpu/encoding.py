"""Rounds the lines of a product's operand to the type that the matrix units multiply.

| type | scales |
|---|---|
| float32, bfloat16 | none |
| float16 | a power of two for each line, since activations can pass 65,504 |
| int8 | one for each line |
| float8 | one for each 128 values of a line; in weights, for each 128 x 128 |
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.backends.gpu import numbers
from tilewright.backends.gpu.launch import Launch, ceil_div, warps_for
from tilewright.backends.gpu.map_kernel import (
    Rows,
    Tile,
    matrix_rows,
    open_lines,
    over_lines,
    store_lines,
    tile_for,
)
from tilewright.backends.gpu.targets import Target
from tilewright.formats.float8 import BLOCK

Allocate = Callable[[tuple[int, ...], str], torch.Tensor]
LINE_SCALED = ("float16", "int8")
_BLOCK = tl.constexpr(BLOCK)
_LEAST_SCALE = tl.constexpr(2.0**-120)


class Matrix(NamedTuple):
    """An operand as [groups, lines, depth]: the rows of A, or the columns of B."""

    values: torch.Tensor  # starts at the first element
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    scales: torch.Tensor | None = None  # [groups, lines or blocks of them, blocks of the depth]
    is_float8: bool = False
    is_int4: bool = False  # then a line is its bytes of codes, and then its multipliers
    gather: Any = None  # `gather(context, group, line, step, mask)`, if strides cannot describe it

    @classmethod
    def of(
        cls, values: torch.Tensor, scales: torch.Tensor | None = None, is_float8: bool = False
    ) -> Matrix:
        return cls(values, tuple(values.shape), values.stride(), scales, is_float8)


def storage_type(kind: str, target: Target) -> str:
    return (target.float8 or "uint8") if kind == "float8" else kind


@triton.jit
def scale_for(peak, dtype: tl.constexpr):
    if dtype == tl.float16:
        scale = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) / 16384
    else:
        scale = peak / (127.0 if dtype == tl.int8 else numbers.FLOAT8_MAX)
    return tl.maximum(scale, _LEAST_SCALE, tl.PropagateNan.ALL)


@triton.jit
def _store_scaled(out, x, scale, mask):
    x *= 1 / scale
    if out.dtype.element_ty == tl.int8:
        x = numbers.round_to_even(x)
    tl.store(out, numbers.convert(x, out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def scale_lines(
    context, out, stride, scales, rows, width,
    START: tl.constexpr, READ: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    IS_WHOLE: tl.constexpr,
):  # fmt: skip
    row, live, line = open_lines(context, START, rows, ROWS)
    out, width = out + row * stride, numbers.size(width)
    first, peak = tl.arange(0, COLUMNS)[None, :].to(tl.int64), tl.zeros((ROWS, 1), tl.float32)
    if IS_WHOLE:  # the line stays in registers, so it is computed once
        x = READ(context, line, first, first < width)
        peak = numbers.reduce(peak, tl.abs(x), first < width, 1, "max")
        scale = scale_for(peak, out.dtype.element_ty)
        _store_scaled(out + first, x, scale, live & (first < width))
    else:
        for start in range(0, width, COLUMNS):
            inside = start + first < width
            x = READ(context, line, start + first, inside)
            peak = numbers.reduce(peak, tl.abs(x), inside, 1, "max")
        scale = scale_for(peak, out.dtype.element_ty)
        for start in range(0, width, COLUMNS):
            inside = start + first < width
            x = READ(context, line, start + first, inside)
            _store_scaled(out + start + first, x, scale, live & inside)
    tl.store(scales + row, scale, live)


@triton.jit(do_not_specialize=["rows"])
def scale_blocks(
    context, out, stride, scales, block_stride, rows, width,
    START: tl.constexpr, READ: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SHARES_ROWS: tl.constexpr,
):  # fmt: skip
    row, live, line = open_lines(context, START, rows, ROWS)
    out, width = out + row * stride, numbers.size(width)
    count: tl.constexpr = COLUMNS // _BLOCK
    for start in range(tl.program_id(1) * COLUMNS, width, tl.num_programs(1) * COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :].to(tl.int64)
        inside = column < width
        x = tl.where(live & inside, READ(context, line, column, inside), 0)
        x = tl.reshape(x, (ROWS, count, _BLOCK))
        peak = numbers.largest(tl.abs(x), 2)
        block = start // _BLOCK + tl.arange(0, count)[None, :]
        place, wanted = scales + block * block_stride, block * _BLOCK < width
        if SHARES_ROWS:
            scale = scale_for(numbers.largest(peak, 0), tl.uint8)
            tl.store(place + tl.program_id(0), tl.reshape(scale, (1, count)), wanted)
        else:
            scale = scale_for(peak, tl.uint8)
            tl.store(place + row, tl.reshape(scale, (ROWS, count)), live & wanted)
        codes = numbers.to_float8(
            tl.reshape(x * (1 / scale), (ROWS, COLUMNS)), out.dtype.element_ty
        )
        tl.store(out + column, codes, live & inside)


def encode(
    rows: Rows, tile: Tile, kind: str, target: Target, allocate: Allocate
) -> tuple[Matrix, Launch]:
    """Lines as one group of a left operand, or as weights of any type but float8."""
    values = aligned(allocate, (1, rows.most, rows.widest), storage_type(kind, target))
    place = values, values.stride(1)
    if kind == "float8":
        # The scales of one block lie together, as the product reads them.
        scales = allocate((1, ceil_div(rows.widest, BLOCK), rows.most), "float32").mT
        tile = tile._replace(columns=max(tile.columns, BLOCK))
        launch = over_lines(scale_blocks, rows, tile, *place, scales, rows.most, SHARES_ROWS=False)
        return Matrix.of(values, scales, is_float8=True), launch
    if kind in LINE_SCALED:
        scales = allocate((1, rows.most, 1), "float32")
        is_whole = rows.widest <= tile.columns
        launch = over_lines(scale_lines, rows, tile, *place, scales, IS_WHOLE=is_whole)
        return Matrix.of(values, scales), launch
    return Matrix.of(values), over_lines(store_lines, rows, tile, *place)


def encode_tensor(
    tensor: torch.Tensor, kind: str, target: Target, allocate: Allocate, is_weights: bool = False
) -> tuple[Matrix, list[Launch]]:
    """From [groups, lines, depth] with any strides."""
    groups, lines, depth = tensor.shape
    if kind == "float8" and is_weights:
        return _float8_weights(tensor, target, allocate)
    tile = tile_for(target, groups * lines, depth, depth * (kind in LINE_SCALED))
    if tensor.stride(2) != 1:  # neighbouring lines lie together, so read many at once
        tile = Tile(32, BLOCK, 1, warps_for(32 * BLOCK, target))
    flat, launch = encode(matrix_rows(tensor), tile, kind, target, allocate)
    values = flat.values[0].unflatten(0, (groups, lines))
    scales = None if flat.scales is None else flat.scales[0].unflatten(0, (groups, lines))
    return Matrix.of(values, scales, flat.is_float8), [launch]


def _float8_weights(
    tensor: torch.Tensor, target: Target, allocate: Allocate
) -> tuple[Matrix, list[Launch]]:
    groups, lines, depth = tensor.shape
    values = aligned(allocate, (groups, lines, depth), storage_type("float8", target))
    down, across = ceil_div(lines, BLOCK), ceil_div(depth, BLOCK)
    scales = allocate((groups, across, down), "float32").mT
    tile = Tile(BLOCK, BLOCK, min(across, 1024), warps_for(BLOCK * BLOCK, target))
    launches = [
        over_lines(
            scale_blocks, matrix_rows(matrix[None]), tile, out, out.stride(0), own, down,
            SHARES_ROWS=True,
        )
        for matrix, out, own in zip(tensor, values, scales, strict=True)
    ]  # fmt: skip
    return Matrix.of(values, scales, is_float8=True), launches


def aligned(allocate: Allocate, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    """With lines that start on 16 bytes, as wide loads and the copy engine need."""
    *outer, depth = shape
    return allocate((*outer, depth + -depth % 16), dtype)[..., :depth]
