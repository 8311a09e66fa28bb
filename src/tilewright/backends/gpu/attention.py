"""Attention over the paged KV cache.

The query heads that share a KV head, over neighbouring tokens, are the rows of a program's tile.
Where its tokens belong to several sequences, a few programs (lanes) share those out. When
that leaves units idle, as in decoding, the context is split too, and a second kernel merges the
parts. The parts are cut on the device, so one graph serves every length.
"""

from typing import Any

import triton
import triton.language as tl

from tilewright.backends.gpu import numbers, softmax
from tilewright.backends.gpu.frame import Frame
from tilewright.backends.gpu.kv_cache import (
    KEY_PART,
    PAGE,
    VALUE_PART,
    locator,
    pager,
    read,
)
from tilewright.backends.gpu.launch import Launch, ceil_div, power_of_two
from tilewright.backends.gpu.map_kernel import choose_tile, over_lines, rows_of, store_lines
from tilewright.backends.gpu.targets import Target
from tilewright.compiler.strides import view_of
from tilewright.ir import paged
from tilewright.ir.types import ITEM_BYTES, known

MOST_LANES, MOST_PARTS = 8, 32
MOST_COMPUTED = 64 * 64  # of a program's queries: rotating more at once would spill
STAGES_AHEAD = 7  # the fewest that give two buffers, since the page table's loads take stages too
_NO_SEQUENCE = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["rows", "step", "lanes"])
def attention(
    context, cache, partial, weights, bias, reach, scale, window, rows, step, lanes,
    READ_QUERIES: tl.constexpr, LOCATE: tl.constexpr, FIND: tl.constexpr, DOT: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """A program has `step` queries, and takes every `lanes`-th of their sequences."""
    lane, kv_head = tl.program_id(0) % lanes, tl.program_id(1)
    part, parts = tl.program_id(2), tl.num_programs(2)
    own = tl.arange(0, QUERIES)[:, None]
    query = (tl.program_id(0) // lanes).to(tl.int64) * step + own
    live = (own < step) & (query // GROUP < numbers.size(rows))
    row, head = tl.where(live, query // GROUP, 0), kv_head * GROUP + query % GROUP
    position, sequence, is_placed = LOCATE(context, row, live)
    is_own = live & (sequence % lanes == lane)
    first = position * 0 if window is None else tl.maximum(position - window + 1, 0)

    channel, line = tl.arange(0, CHANNELS), row * HEADS + head
    inside = channel[None, :] < SIZE
    queries = READ_QUERIES(context, line, live, channel[None, :].to(tl.int64), inside)
    queries = numbers.convert(tl.where(live & inside, queries, 0), DOT)
    table_row = tl.min(tl.where(is_own, sequence, _NO_SEQUENCE))
    while table_row < _NO_SEQUENCE:
        is_member = is_placed & (sequence == table_row)
        end = tl.max(tl.where(is_member, position + 1, 0))
        begin = tl.min(tl.where(is_member, first, end)) // KEYS * KEYS
        share = tl.cdiv(end - begin, parts * KEYS) * KEYS
        # Each sequence starts afresh, so that one's NaN reaches no other.
        sums, peak, total = softmax.begin(QUERIES, CHANNELS)
        for start in range(begin + part * share, tl.minimum(begin + (part + 1) * share, end), KEYS):
            offset, has_page = FIND(context, table_row, start // PAGE, start < end)
            page, key = cache + offset, start + tl.arange(0, KEYS)
            block = page, kv_head, tl.multiple_of(start - start // PAGE * PAGE, KEYS), has_page
            # A mask along the keys would narrow their loads, and `sees` hides the extra ones.
            exists = tl.arange(0, KEYS)[None, :] < tl.where(has_page, PAGE, 0)
            keys = read(*block, exists, KEY_PART, SIZE, KEYS, CHANNELS)
            exists = key[:, None] < tl.where(has_page, end, 0)
            values = read(*block, exists, VALUE_PART, SIZE, KEYS, CHANNELS)
            keys, values = numbers.convert(keys, DOT), numbers.convert(values, DOT)
            sees = is_member & (key[None, :] <= position) & (key[None, :] >= first)
            distance = key[None, :] - position
            scores = softmax.score(queries, keys, sees, scale, bias, reach, head, distance)
            sums, peak, total = softmax.attend(sums, peak, total, scores, values)
        if partial is None:
            out = context[1] + line * SIZE + channel[None, :]
            softmax.finish(out, sums, total, is_member & inside)
        else:
            place = line * parts + part
            tl.store(partial + place * SIZE + channel[None, :], sums, is_member & inside)
            tl.store(weights + 2 * place, peak, is_member)
            tl.store(weights + 2 * place + 1, total, is_member)
        table_row = tl.min(tl.where(is_own & (sequence > table_row), sequence, _NO_SEQUENCE))


@triton.jit
def merge_parts(
    out, partial, weights, lines, PARTS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr
):
    line, channel = tl.program_id(0).to(tl.int64), tl.arange(0, CHANNELS)[None, :]
    if line < numbers.size(lines):
        place = line * PARTS + tl.arange(0, PARTS)[:, None]
        peak, total = tl.load(weights + 2 * place), tl.load(weights + 2 * place + 1)
        sums = tl.load(partial + place * SIZE + channel, channel < SIZE, 0)
        decay = tl.exp(peak - tl.max(peak))
        merged = tl.sum(sums * decay, 0, keep_dims=True)
        softmax.finish(out + line * SIZE + channel, merged, tl.sum(total * decay), channel < SIZE)


@triton.jit
def _read_stored(context, line, live, column, inside):
    return tl.load(context[-1] + line * context[-2] + column, live & inside, 0)


def _queries(frame: Frame, blocks: softmax.Blocks, dtype: str) -> tuple[list[Launch], Any, Any]:
    """Any launch that comes first, the context, and the reader."""
    queries = frame.kernel.root.operands[1]
    is_computed = view_of(queries, frame.sizes.bounds).base not in frame.buffers
    if not is_computed or blocks.queries * blocks.channels <= MOST_COMPUTED:
        return [], frame.context(), frame.generated(softmax.head_reader, 1, blocks.queries)
    rows = rows_of(frame, queries, tile := choose_tile(frame, queries))
    stored = frame.scratch((rows.most, rows.widest), dtype)
    storing = over_lines(store_lines, rows, tile, stored, rows.widest)
    return [storing], frame.context(rows.widest, stored), _read_stored


def _blocks(target: Target, wanted_queries: int, size: int, dtype: str) -> softmax.Blocks:
    blocks = softmax.choose_blocks(target, wanted_queries, size, dtype)
    # Decoding is bound by memory, so it fetches a block ahead where three programs then fit.
    twice = 4 * blocks.keys * blocks.channels * ITEM_BYTES[dtype]
    decodes = blocks.queries == softmax.FEWEST_QUERIES and dtype != "float32"
    fetches_ahead = decodes and blocks.stages == 3 and 3 * twice <= target.shared_bytes
    return blocks._replace(stages=STAGES_AHEAD) if fetches_ahead else blocks


def launches(frame: Frame) -> list[Launch]:
    root, sizes, target = frame.kernel.root, frame.sizes, frame.target
    cache, queries, *bias, _, _, _, table = root.operands
    heads, size, kv_heads = known(*queries.type.shape[1:], cache.type.shape[2])
    rows, group = sizes.bound(queries.type.shape[:1]), heads // kv_heads
    sequences, pages = (max(sizes.bound((size,)), 1) for size in table.type.shape)
    dtype = {"int16": "float32", "int8": "float16"}.get(cache.type.dtype, cache.type.dtype)

    # With a token for each sequence, no two tokens could share their keys.
    wanted = group * (rows if rows > sequences else 1)
    blocks = _blocks(target, wanted, size, dtype)
    step = min(wanted, blocks.queries // group * group or blocks.queries)
    lanes = min(ceil_div(step, group), sequences, MOST_LANES)
    tiles = ceil_div(rows * group, step)
    keys = min(pages * paged.PAGE, root.attributes["window"] or 2**31)
    parts = min(2 * target.units // (tiles * kv_heads), keys // (2 * blocks.keys), MOST_PARTS)
    parts = power_of_two(max(parts, 1) + 1) // 2

    partial = frame.scratch((rows * heads, parts, size), "float32") if parts > 1 else None
    weights = frame.scratch((rows * heads, parts, 2), "float32") if parts > 1 else None
    earlier, context, reader = _queries(frame, blocks, dtype)
    launch = Launch(
        attention, (tiles * lanes, kv_heads, parts), context,
        frame.buffers[view_of(cache, sizes.bounds).base], partial, weights,
        *softmax.bias_arguments(frame, *bias), root.attributes["scale"], root.attributes["window"],
        sizes.exact(queries.type.shape[:1]), step, lanes,
        READ_QUERIES=reader,
        LOCATE=frame.generated(locator), FIND=frame.generated(pager), DOT=getattr(tl, dtype),
        HEADS=heads, GROUP=group, SIZE=size, **blocks.named(),
    )  # fmt: skip
    if parts == 1:
        return [*earlier, launch]
    arguments = frame.out, partial, weights, sizes.exact(queries.type.shape[:2])
    named = {"PARTS": parts, "SIZE": size, "CHANNELS": blocks.channels}
    return [*earlier, launch, Launch(merge_parts, (rows * heads,), *arguments, **named)]
