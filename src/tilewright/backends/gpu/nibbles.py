"""A row or two times int4 weights, with no matrix unit.

Decoding the weights to floats takes longer than reading them. So, as on the CPU, the row is rounded
to bytes, and one instruction multiplies four of those by four codes.
"""

from typing import Any

import triton
import triton.language as tl

from tilewright.backends.gpu import numbers
from tilewright.backends.gpu.encoding import Allocate, Matrix, scale_for
from tilewright.backends.gpu.launch import Launch, ceil_div
from tilewright.backends.gpu.map_kernel import Rows, Tile, open_lines, over_lines
from tilewright.formats import int4

MOST_ROWS = 2  # each reads the weights for itself, the later ones from L2
PIECE = 32  # the values in a thread's load of 16 bytes
LINES, WARPS = 8, 2  # of a program, which has a load under way for each line
_PIECE, _GROUP, _RUN, _ZERO = map(tl.constexpr, (PIECE, int4.GROUP, int4.RUN, int4.ZERO))
_HALVES = tl.constexpr(0x0F0F0F0F)


@triton.jit(do_not_specialize=["rows"])
def scale_pieces(
    context, values, scales, offsets, rows, width,
    START: tl.constexpr, READ: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A line's bytes are those that meet the weights' low halves, and then the others."""
    row, live, line = open_lines(context, START, rows, ROWS)
    count: tl.constexpr = COLUMNS // _PIECE
    for start in range(tl.program_id(1) * COLUMNS, width, tl.num_programs(1) * COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :].to(tl.int64)
        inside = column < width
        x = tl.where(live & inside, READ(context, line, column, inside), 0)
        x = numbers.convert(x, tl.float32).reshape(ROWS, count, _PIECE)
        scale = scale_for(numbers.largest(tl.abs(x), 2), tl.int8)
        codes = numbers.convert(numbers.round_to_even(x * (1 / scale)), tl.int8)
        place = column // 4 % 2 * (width // 2) + column // _RUN * 4 + column % 4
        tl.store(values + row * width + place, codes.reshape(ROWS, COLUMNS), live & inside)
        piece = start // _PIECE + tl.arange(0, count)[None, :]
        place, wanted = row * (width // _PIECE) + piece, live & (piece < width // _PIECE)
        tl.store(scales + place, scale.reshape(ROWS, count), wanted)
        tl.store(offsets + place, tl.sum(codes.to(tl.int32), 2) * _ZERO, wanted)


@triton.jit
def _add_products(sums, a, b):
    """Of the four signed bytes in each word."""
    if numbers.INTERPRETED:
        for byte in tl.static_range(4):
            sums += (a << 8 * byte >> 24) * (b << 8 * byte >> 24)
        return sums
    instruction: tl.constexpr = "dp4a.s32.s32 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(instruction, "=r,r,r,r", [a, b, sums], tl.int32, True, 1)


@triton.jit
def _multiply(totals, lines, piece, word, low, high, offset, scale, DEPTH: tl.constexpr):
    """Adds to [pieces, columns, 1]. Past the depth, the scale is zero."""
    codes = tl.load(lines.to(tl.pointer_type(tl.int32)) + word)
    multiplier = tl.load(lines + DEPTH // 2 + piece // (_GROUP // _PIECE))
    sums = _add_products(_add_products(0, codes & _HALVES, low), codes >> 4 & _HALVES, high)
    product = (tl.sum(sums, 2, keep_dims=True) - offset) * multiplier
    return tl.fma(product.to(tl.float32), scale, totals)


@triton.jit
def multiply_nibbles(
    context, values, scales, offsets, b, twin, stride, rows, columns,
    FINISH: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
):  # fmt: skip
    """A program takes one of at most ROWS rows, through a few columns."""
    row, left = tl.program_id(0) % ROWS, tl.program_id(0) // ROWS * COLUMNS
    column = left + tl.arange(0, COLUMNS).to(tl.int64)
    starts = tl.minimum(column, columns - 1) * stride

    count: tl.constexpr = DEPTH // _PIECE
    words = values.to(tl.pointer_type(tl.int32)) + row * (DEPTH // 4)
    # With the pieces first, Triton deals them to the threads alike in all loads.
    sums = tl.zeros((PIECES, COLUMNS, 1), tl.float32)
    twin_sums, starts = sums, starts[None, :, None]
    for first in range(0, count, PIECES):
        wanted = first + tl.arange(0, PIECES)[:, None, None]
        piece = tl.minimum(wanted, count - 1)
        word = piece * 4 + tl.arange(0, 4)[None, None, :]
        low, high = tl.load(words + word), tl.load(words + DEPTH // _RUN + word)
        offset = tl.load(offsets + row * count + piece)
        scale = tl.load(scales + row * count + piece, wanted < count, 0)
        row_parts = piece, word, low, high, offset, scale
        sums = _multiply(sums, b + starts, *row_parts, DEPTH)
        if twin is not None:
            twin_sums = _multiply(twin_sums, twin + starts, *row_parts, DEPTH)

    results = tl.sum(sums, 0).reshape(1, COLUMNS)
    twin_results = tl.sum(twin_sums, 0).reshape(1, COLUMNS)
    row = tl.full((1, 1), 0, tl.int64) + row
    live, column = row < numbers.size(rows), column[None, :]
    FINISH(
        context,
        row * 0,
        tl.where(live, row, 0),
        live,
        column,
        column < columns,
        results,
        twin_results,
    )


def launches(
    rows: Rows, tile: Tile, bs: list[Matrix], finish: Any, context: Any, allocate: Allocate
) -> list[Launch]:
    _, columns, depth = bs[0].shape
    pieces = rows.most, depth // PIECE
    left = (
        allocate((rows.most, depth), "int8"), allocate(pieces, "float32"), allocate(pieces, "int32")
    )  # fmt: skip
    width = LINES // len(bs)
    product = Launch(
        multiply_nibbles, (rows.most * ceil_div(columns, width),), context, *left,
        bs[0].values, bs[1].values if bs[1:] else None, bs[0].strides[1], rows.number, columns,
        FINISH=finish, DEPTH=depth, ROWS=rows.most, COLUMNS=width,
        PIECES=32 * WARPS, num_warps=WARPS,
    )  # fmt: skip
    return [over_lines(scale_pieces, rows, tile, *left), product]
