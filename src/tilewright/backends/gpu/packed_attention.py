"""Attention within whole texts, packed end to end or in a batch, and its gradient.

A program takes a block of rows, whatever texts they belong to, through all the keys of those texts.
So short texts share a block, and no length needs to be known on the host. For the gradient it
goes through them again, and adds its share of the keys' and values' gradients atomically.
"""

from typing import Any

import triton
import triton.language as tl

from tilewright.backends.faults import BAD_START
from tilewright.backends.gpu import numbers, softmax
from tilewright.backends.gpu.frame import Frame
from tilewright.backends.gpu.launch import Launch, ceil_div
from tilewright.backends.gpu.lines import GIVEN_COLUMNS, ROW, Lines
from tilewright.backends.gpu.scatter import clearing
from tilewright.backends.gpu.source import Expr
from tilewright.backends.gpu.targets import Target
from tilewright.compiler.fusion import Kernel
from tilewright.ir.attention import bias_and_starts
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


@triton.jit
def _own_text(context, FIRST: tl.constexpr, row, texts, rows):
    """Bisect for the last text that starts at or before each row. Gives its span of rows."""
    text, span = row * 0, texts
    while span > 1:
        middle = text + span // 2
        text = tl.where(_start(context, FIRST, middle, texts, rows) <= row, middle, text)
        span -= span // 2
    first = tl.maximum(_start(context, FIRST, text, texts, rows), 0)
    return first, tl.minimum(_start(context, FIRST, text + 1, texts, rows), rows)


@triton.jit
def _keys_and_values(
    context, line, exists, channel, inside,
    READ_KEYS: tl.constexpr, READ_VALUES: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    keys = READ_KEYS(context, line, exists, channel, inside)
    values = READ_VALUES(context, line, exists, channel, inside)
    # A weight of zero would still spread a NaN to other texts, so it moves to its key.
    rounded = numbers.convert(numbers.convert(values, DOT), tl.float32)
    is_finite = numbers.truth(tl.abs(rounded) < float("inf"))
    keys = tl.where(exists & inside, tl.where(is_finite, keys, float("nan")), 0)
    values = tl.where(exists & inside & is_finite, values, 0)
    return numbers.convert(keys, DOT), numbers.convert(values, DOT)


@triton.jit
def _times(a, b):
    return numbers.dot(a, b, tl.full((a.shape[0], b.shape[1]), 0, tl.float32), False)


# Triton 3.6 crashes on a loop that it can prove dead, as the bisection would be with one text.
@triton.jit(do_not_specialize=["rows", "texts"])
def packed_attention(
    context, bias, reach, scale, window, rows, texts, key_count, d_queries, d_keys, d_values,
    READ_QUERIES: tl.constexpr, READ_KEYS: tl.constexpr, READ_VALUES: tl.constexpr,
    READ_MASK: tl.constexpr, READ_GRADIENT: tl.constexpr,
    FIRST: tl.constexpr, DOT: tl.constexpr, IS_CAUSAL: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Without FIRST, the texts have equal shares of the rows, and `key_count` keys each."""
    rows, texts, head = numbers.size(rows), numbers.size(texts), tl.program_id(1)
    row = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    live = row < rows
    if FIRST is None:
        origin, position = row // (rows // texts) * key_count, row % (rows // texts)
        stop = origin + key_count
    else:
        if head == 0:
            _check_starts(context, FIRST, texts, rows, QUERIES)
        origin, stop = _own_text(context, FIRST, row, texts, rows)
        position = row - origin
    first = origin if window is None else origin + tl.maximum(position - window + 1, 0)
    stop = tl.where(live, tl.minimum(stop, origin + position + 1) if IS_CAUSAL else stop, 0)
    begin, end = tl.min(tl.where(live, first, 0x7FFFFFFF)), tl.max(stop)

    channel = tl.arange(0, CHANNELS)[None, :].to(tl.int64)
    inside, line = channel < SIZE, tl.where(live, row, 0).to(tl.int64) * HEADS + head
    queries = READ_QUERIES(context, line, live, channel, inside)
    queries = numbers.convert(tl.where(live & inside, queries, 0), DOT)
    sums, peak, total = softmax.begin(QUERIES, CHANNELS)
    for again in tl.static_range(1 + (READ_GRADIENT is not None)):
        if again:
            gradient = tl.where(
                live & inside, READ_GRADIENT(context, line, live, channel, inside), 0
            )
            total = tl.where(total == 0, 1, total)
            mean = tl.sum(gradient * sums, 1, keep_dims=True) / total
            sums = tl.zeros((QUERIES, CHANNELS), tl.float32)
        for passed in range(0, end - begin, KEYS):  # from `begin`, Triton would not vectorise loads
            key = begin + passed + tl.arange(0, KEYS)
            exists = key[:, None] < end
            key_line = tl.where(exists, key[:, None], begin).to(tl.int64) * KV_HEADS
            key_line += head // (HEADS // KV_HEADS)
            keys, values = _keys_and_values(
                context, key_line, exists, channel, inside, READ_KEYS, READ_VALUES, DOT
            )
            sees = (key[None, :] >= first) & (key[None, :] < stop)
            scores = softmax.score(
                queries, keys.T, sees, scale, bias, reach, head, key[None, :] - row
            )
            if READ_MASK is not None:
                mask = READ_MASK(context, line, live, (key[None, :] - origin).to(tl.int64), sees)
                is_hidden = ~sees | numbers.truth(mask == float("-inf"))  # even a NaN
                scores = tl.where(is_hidden, float("-inf"), scores + mask)
            if again:
                weights = softmax.weight(scores, peak) / total
                changes = weights * (_times(gradient, values.T) - mean) * scale
                sums = numbers.dot(changes, keys, sums, False)
                place = key_line * SIZE + channel
                if d_keys is not None:
                    tl.atomic_add(
                        d_keys + place, _times(changes.T, queries), exists & inside, "relaxed"
                    )
                if d_values is not None:
                    tl.atomic_add(
                        d_values + place, _times(weights.T, gradient), exists & inside, "relaxed"
                    )
            else:
                sums, peak, total = softmax.attend(sums, peak, total, scores, values)
    if READ_GRADIENT is None:
        softmax.finish(context[1] + line * SIZE + channel, sums, total, live & inside)
    elif d_queries is not None:
        tl.store(d_queries + line * SIZE + channel, sums, live & inside)


def launches(frame: Frame) -> list[Launch]:
    kernel, sizes, options = frame.kernel, frame.sizes, frame.kernel.root.attributes
    is_gradient = kernel.root.op == "attention_gradient"
    queries, keys, _, *rest = kernel.root.operands[is_gradient:]
    bias, starts = bias_and_starts(len(queries.type.shape), rest)
    *outer, heads, size = queries.type.shape
    (heads, size), dtype = known(heads, size), "float32" if is_gradient else frame.attention_type
    blocks = _blocks(frame.target, size, dtype)
    counts = sizes.exact(tuple(outer)), sizes.exact([*starts, queries][0].type.shape[:1])
    wanted = {n.attributes["of"]: frame.buffers[n] for n in kernel.writes} if is_gradient else {}

    def reader(operand: int, rows: int) -> Any:
        return frame.generated(softmax.head_reader, is_gradient + operand, rows)

    launch = Launch(
        packed_attention, (ceil_div(sizes.bound(tuple(outer)), blocks.queries), heads),
        frame.context(), *softmax.bias_arguments(frame, *bias), options["scale"], options["window"],
        *counts, None if starts else sizes.bound(keys.type.shape[1:2]), *map(wanted.get, range(3)),
        READ_QUERIES=reader(0, blocks.queries),
        READ_KEYS=reader(1, blocks.keys), READ_VALUES=reader(2, blocks.keys),
        READ_MASK=frame.generated(_mask) if bias and not starts else None,
        READ_GRADIENT=reader(-1, blocks.queries) if is_gradient else None,
        FIRST=frame.generated(_first_row) if starts else None,
        DOT=getattr(tl, dtype), IS_CAUSAL=options["causal"],
        HEADS=heads, KV_HEADS=keys.type.shape[-2], SIZE=size, **blocks.named(),
    )  # fmt: skip
    return [*(clearing(out) for of, out in wanted.items() if of), launch]


def _blocks(target: Target, size: int, dtype: str) -> softmax.Blocks:
    """Keys and values come as float32, whatever they are multiplied in, so they take more room."""
    blocks = softmax.choose_blocks(target, 32 if dtype == "float32" else 64, size, dtype)
    blocks = blocks._replace(keys=min(blocks.keys, 32), stages=min(blocks.stages, 2))
    if dtype == "float32" and target.backend == "cuda":
        # With no matrix unit, a thread holds whole lines for each of its scores, or spills them.
        return blocks._replace(keys=32 if blocks.channels <= 64 else 16, warps=8)
    return blocks


def _mask(kernel: Kernel) -> Any:
    lines, (*_, queries, _, _, mask) = Lines(kernel, 1), kernel.root.operands
    value = lines.line(mask, lines.row_index(queries)).read(GIVEN_COLUMNS)
    return lines.function("mask", "row, live, column, inside", value)


def _first_row(kernel: Kernel) -> Any:
    lines = Lines(kernel, 1)
    first = lines.element(kernel.root.operands[-1], (ROW,), Expr("live"))
    return lines.function("first_row", "row, live", first)
