"""Attention within whole texts that are packed end to end.

A program takes a block of rows, whatever texts they belong to, through all the keys of those texts.
So short texts share a block, and no length needs to be known on the host.
"""

from typing import Any

import triton
import triton.language as tl

from tilewright.backends.faults import BAD_START
from tilewright.backends.gpu import numbers, softmax
from tilewright.backends.gpu.frame import Frame
from tilewright.backends.gpu.launch import Launch, ceil_div
from tilewright.backends.gpu.lines import ROW, Lines
from tilewright.backends.gpu.source import Expr
from tilewright.compiler.fusion import Kernel
from tilewright.ir.types import known

_BAD_START = tl.constexpr(BAD_START)


@triton.jit
def _start(context, FIRST: tl.constexpr, text, texts, rows):
    """The first row of a text. After the last text come no more rows."""
    return tl.where(text < texts, FIRST(context, text.to(tl.int64), text < texts), rows)


@triton.jit
def _check_starts(context, FIRST: tl.constexpr, texts, rows, COUNT: tl.constexpr):
    for top in range(tl.program_id(0) * COUNT, texts + 1, tl.num_programs(0) * COUNT):
        text = top + tl.arange(0, COUNT)[:, None]
        own = _start(context, FIRST, text, texts, rows)
        earlier = _start(context, FIRST, tl.maximum(text - 1, 0), texts, rows)
        is_bad = (text <= tl.where(rows > 0, texts, -1)) & tl.where(
            text == 0, own != 0, own < earlier
        )
        tl.store(context[0] + text * 0, _BAD_START, is_bad)


# Triton 3.6 crashes on a loop that it can prove dead, as the bisection would be with one text.
@triton.jit(do_not_specialize=["rows", "texts"])
def packed_attention(
    context, bias, reach, scale, rows, texts,
    READ_QUERIES: tl.constexpr, READ_KEYS: tl.constexpr, READ_VALUES: tl.constexpr,
    FIRST: tl.constexpr, DOT: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    rows, texts, head = numbers.size(rows), numbers.size(texts), tl.program_id(1)
    if head == 0:
        _check_starts(context, FIRST, texts, rows, QUERIES)
    row = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    live = row < rows

    # Bisect for the last text that starts at or before each row.
    text, span = row * 0, texts
    while span > 1:
        middle = text + span // 2
        text = tl.where(_start(context, FIRST, middle, texts, rows) <= row, middle, text)
        span -= span // 2
    first = tl.maximum(_start(context, FIRST, text, texts, rows), 0)
    stop = tl.where(live, tl.minimum(_start(context, FIRST, text + 1, texts, rows), rows), 0)
    begin, end = tl.min(tl.where(live, first, rows)), tl.max(stop)

    channel = tl.arange(0, CHANNELS)[None, :].to(tl.int64)
    inside, line = channel < SIZE, tl.where(live, row, 0).to(tl.int64) * HEADS + head
    queries = READ_QUERIES(context, line, live, channel, inside)
    queries = numbers.convert(tl.where(live & inside, queries, 0), DOT)
    sums, peak, total = softmax.begin(QUERIES, CHANNELS)
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        exists = key[:, None] < end
        key_line = tl.where(exists, key[:, None], begin).to(tl.int64) * KV_HEADS
        key_line += head // (HEADS // KV_HEADS)
        keys = READ_KEYS(context, key_line, exists, channel, inside)
        values = READ_VALUES(context, key_line, exists, channel, inside)
        # A weight of zero would still spread a NaN to other texts, so it moves to its key.
        rounded = numbers.convert(numbers.convert(values, DOT), tl.float32)
        is_finite = tl.abs(rounded) < float("inf")
        keys = tl.where(exists & inside, tl.where(is_finite, keys, float("nan")), 0)
        values = tl.where(exists & inside & is_finite, values, 0)
        keys, values = numbers.convert(keys, DOT), numbers.convert(values, DOT)
        sees = (key[None, :] >= first) & (key[None, :] < stop)
        sums, peak, total = softmax.attend(
            sums, peak, total, queries, keys.T, values, sees, scale,
            bias, reach, head, key[None, :] - row,
        )  # fmt: skip
    softmax.finish(context[1] + line * SIZE + channel, sums, total, live & inside)


def launches(frame: Frame) -> list[Launch]:
    root, sizes, dtype = frame.kernel.root, frame.sizes, frame.attention_type
    queries, keys, _, *bias, starts = root.operands
    (heads, size), rows = known(*queries.type.shape[1:]), sizes.bound(root.type.shape[:1])
    # Keys and values come as float32, whatever they are multiplied in, so they take more room.
    blocks = softmax.choose_blocks(frame.target, 64, size, dtype)
    blocks = blocks._replace(keys=min(blocks.keys, 32), stages=min(blocks.stages, 2))
    counts = sizes.exact(root.type.shape[:1]), sizes.exact(starts.type.shape)
    launch = Launch(
        packed_attention, (ceil_div(rows, blocks.queries), heads), frame.context(),
        *softmax.bias_arguments(frame, *bias), root.attributes["scale"], *counts,
        READ_QUERIES=frame.generated(softmax.head_reader, 0, blocks.queries),
        READ_KEYS=frame.generated(softmax.head_reader, 1, blocks.keys),
        READ_VALUES=frame.generated(softmax.head_reader, 2, blocks.keys),
        FIRST=frame.generated(_first_row), DOT=getattr(tl, dtype),
        HEADS=heads, KV_HEADS=keys.type.shape[1], SIZE=size, **blocks.named(),
    )  # fmt: skip
    return [launch]


def _first_row(kernel: Kernel) -> Any:
    lines = Lines(kernel, 1)
    first = lines.element(kernel.root.operands[-1], (ROW,), Expr("live"))
    return lines.function("first_row", "row, live", first)
