"""Finding a token's place in the paged KV cache, and writing it. `ir/paged.py` has the layout."""

import math
from typing import Any

import triton
import triton.language as tl

from tilewright.backends.faults import BAD_PAGE
from tilewright.backends.gpu import numbers
from tilewright.backends.gpu.frame import Frame
from tilewright.backends.gpu.launch import Launch, ceil_div, power_of_two, warps_for
from tilewright.backends.gpu.lines import LIVE, ROW, Lines
from tilewright.backends.gpu.softmax import head_reader
from tilewright.backends.gpu.source import Expr
from tilewright.compiler.fusion import Kernel
from tilewright.ir import paged
from tilewright.ir.types import known

PAGE, KEY_PART, VALUE_PART = map(tl.constexpr, (paged.PAGE, paged.KEYS, paged.VALUES))
_INT16_NORM = tl.constexpr(paged.INT16_NORM)


def locator(kernel: Kernel) -> Any:
    """`locate(context, row, live)` gives each row's position and sequence, and their validity."""
    lines, (*_, positions, sequences, table) = Lines(kernel, 1), kernel.root.operands
    count, width = lines.shape(table)
    position, has_page = lines.checked(
        lines.element(positions, (ROW,)), width * paged.PAGE, BAD_PAGE
    )
    sequence, exists = lines.checked(lines.element(sequences, (ROW,)), count, BAD_PAGE)
    narrowed = [f"{value}.to(tl.int32)" for value in (position, sequence)]
    return lines.function("locate", "row, live", *narrowed, f"live & {has_page} & {exists}")


def pager(kernel: Kernel) -> Any:
    """`page(context, sequence, number, live)` gives where its layer starts, and its validity."""
    lines, (cache, *_, layer, _, _, table) = Lines(kernel, 1), kernel.root.operands
    pages, layers, *part = lines.shape(cache)
    stored = lines.element(table, (Expr("sequence.to(tl.int64)"), Expr("number")), LIVE)
    page, has_page = lines.checked(stored, pages, BAD_PAGE)
    depth, has_layer = lines.checked(lines.element(layer, ()), layers, BAD_PAGE)
    start, is_valid = (page * layers + depth) * math.prod(part), f"live & {has_page} & {has_layer}"
    return lines.function("page", "sequence, number, live", start, is_valid)


@triton.jit
def places(cache, kv_head, slot, channel, WHICH: tl.constexpr, SIZE: tl.constexpr):
    """In a page's layer: the addresses of a head's keys or values, and of integers' scales."""
    item: tl.constexpr = cache.dtype.element_ty
    run: tl.constexpr = 2 if item.is_int() else 1
    scale_items: tl.constexpr = 32 // item.primitive_bitwidth if item.is_int() else 0
    part = cache + (2 * kv_head + WHICH) * (PAGE * (SIZE + scale_items))
    if WHICH == KEY_PART:
        offset = (channel // run * PAGE + slot) * run + channel % run
    else:
        offset = (slot // run * SIZE + channel) * run + slot % run
    return part + offset, (part + PAGE * SIZE).to(tl.pointer_type(tl.float32)) + slot


@triton.jit
def read(
    cache, kv_head, first, has_page, exists,
    WHICH: tl.constexpr, SIZE: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """From the slot `first`: keys as [CHANNELS, KEYS], or values as [KEYS, CHANNELS].

    A slot that does not exist may hold an earlier sequence's NaN, so it gives zeros.
    """
    if WHICH == KEY_PART:
        slot, channel = first + tl.arange(0, KEYS)[None, :], tl.arange(0, CHANNELS)[:, None]
    else:
        slot, channel = first + tl.arange(0, KEYS)[:, None], tl.arange(0, CHANNELS)[None, :]
    addresses, scales = places(cache, kv_head, slot, channel, WHICH, SIZE)
    if cache.dtype.element_ty.is_int():
        start, _ = places(cache, kv_head, 0, 0, WHICH, SIZE)
        size = tl.where(has_page, SIZE, 0)
        if WHICH == KEY_PART:
            codes = _unpaired(start + 2 * first, PAGE, size, KEYS, CHANNELS, KEYS)
        else:
            codes = _unpaired(start + first * SIZE, SIZE, KEYS, size, KEYS, CHANNELS)
        heads = codes.to(tl.float32) * tl.load(scales, exists, 0)
    else:
        heads = tl.load(addresses, exists & (channel < SIZE), 0)
    return heads


@triton.jit
def _unpaired(
    start, STRIDE: tl.constexpr, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Of a matrix whose rows are interleaved in twos. In the order of memory, loads are wide."""
    row, at = 2 * tl.arange(0, ROWS // 2)[:, None], tl.arange(0, 2 * COLUMNS)[None, :]
    pairs = tl.load(start + row * STRIDE + at, (row < rows) & (at < 2 * columns), 0)
    return pairs.reshape(ROWS // 2, COLUMNS, 2).permute(0, 2, 1).reshape(ROWS, COLUMNS)


@triton.jit
def _write(cache, kv_head, slot, channel, heads, live, WHICH: tl.constexpr, SIZE: tl.constexpr):
    addresses, scales = places(cache, kv_head, slot, channel, WHICH, SIZE)
    if cache.dtype.element_ty.is_int():
        heads = tl.where(live & (channel < SIZE), heads, 0)
        if cache.dtype.element_ty == tl.int8:
            scale = numbers.largest(tl.abs(heads), 1) / 127
        else:
            scale = tl.sqrt(tl.sum(heads * heads, 1, keep_dims=True)) / _INT16_NORM
        scale = tl.maximum(scale, 1e-18, tl.PropagateNan.ALL)
        tl.store(scales, scale, live)
        heads = numbers.round_to_even(heads / scale)
    tl.store(addresses, numbers.convert(heads, cache.dtype.element_ty), live & (channel < SIZE))


@triton.jit(do_not_specialize=["rows"])
def write_cache(
    context, rows,
    READ_KEYS: tl.constexpr, READ_VALUES: tl.constexpr, LOCATE: tl.constexpr, FIND: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    row, kv_head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    live = row < numbers.size(rows)
    row, channel = tl.where(live, row, 0).to(tl.int64), tl.arange(0, CHANNELS)[None, :]
    line, inside = row * KV_HEADS + kv_head, channel < SIZE
    keys = READ_KEYS(context, line, live, channel.to(tl.int64), inside)
    values = READ_VALUES(context, line, live, channel.to(tl.int64), inside)
    position, sequence, is_placed = LOCATE(context, row, live)
    start, is_placed = FIND(context, sequence, position // PAGE, is_placed)
    page, slot = context[1] + start, position % PAGE
    _write(page, kv_head, slot, channel, keys, is_placed, KEY_PART, SIZE)
    _write(page, kv_head, slot, channel, values, is_placed, VALUE_PART, SIZE)


def launches(frame: Frame) -> list[Launch]:
    tokens, *head_shape = frame.kernel.root.operands[1].type.shape
    (kv_heads, size), rows = known(*head_shape), frame.sizes.bound((tokens,))
    channels = power_of_two(size)
    height = max(min(2048 // channels, 16), 1)
    launch = Launch(
        write_cache, (ceil_div(rows, height), kv_heads), frame.context(),
        frame.sizes.exact((tokens,)),
        READ_KEYS=frame.generated(head_reader, 1, height),
        READ_VALUES=frame.generated(head_reader, 2, height),
        LOCATE=frame.generated(locator), FIND=frame.generated(pager),
        KV_HEADS=kv_heads, SIZE=size, ROWS=height, CHANNELS=channels,
        num_warps=warps_for(height * channels, frame.target),
    )  # fmt: skip
    return [launch]
