"""Attention over the paged KV cache.

The query heads that share a KV head, over neighbouring tokens of one sequence, are the rows of two
matrix products. The context is cut into segments at fixed positions. Each segment gets a softmax
of its own, and segments are merged from first to last, which is the online softmax. One thread may
do them all, or many threads one each: the arithmetic, and so every bit, is the same.
"""

import math
import operator
from typing import NamedTuple

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.dots import FLOAT_DOT
from tilewright.backends.cpu.elementwise import exp_of_negative
from tilewright.backends.cpu.frame import Frame, Sizes, Stage, Template, Tile, extents
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.kv_cache import Cache
from tilewright.backends.cpu.lines import Column, Line, Lines
from tilewright.backends.cpu.microkernel import Microkernel
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div, maximum, minimum, round_up
from tilewright.compiler.fusion import Kernel
from tilewright.formats import FORMATS
from tilewright.formats.packed import Layout
from tilewright.ir.paged import KEYS, PAGE, VALUES
from tilewright.ir.types import known

SEGMENT = 4 * PAGE
TILE_QUERIES = 48  # rows of the products that share one fetch of a segment
SPLIT_ROWS = 4  # per thread: up to this many tokens, the segments are shared out too


class Softmax(NamedTuple):
    """One query's state after some keys: its weighted sum of values, then its peak and total."""

    values: Pointer
    width: int

    @property
    def peak(self) -> Pointer:
        return self.values + self.width

    @property
    def total(self) -> Pointer:
        return self.values + self.width + 1

    def clear(self, k: Builder) -> None:
        with k.loop(0, self.width, k.lanes) as at:
            (self.values + at).store(k.zeros("float32"))
        self.peak[0], self.total[0] = -math.inf, 0.0

    def merge(self, k: Builder, later: "Softmax") -> None:
        old, new = self.peak[0], later.peak[0]
        rises = new > old
        decay = exp_of_negative(-abs(new - old))
        keep, add = rises.select(decay, 1.0), rises.select(1.0, decay)
        self.peak[0] = rises.select(new, old)
        self.total[0] = self.total[0].fma(keep, later.total[0] * add)
        with k.loop(0, self.width, k.lanes) as at:
            sums, more = (self.values + at).load(k.lanes), (later.values + at).load(k.lanes)
            (self.values + at).store(sums.fma(keep, more * add))

    def finish(self, k: Builder, out: Pointer, size: int) -> None:
        factor = 1 / self.total[0]

        def read(at: Column) -> Value:
            return (self.values + at.position).load(k.wide, at.count) * factor

        Line(size, read).store(out)


class Attention(Template):
    def __init__(self, kernel: Kernel, isa: Isa) -> None:
        super().__init__(kernel, isa)
        cache, self.queries, *_, self.table = kernel.root.operands
        self.heads, self.size, self.kv_heads = known(
            *self.queries.type.shape[1:], cache.type.shape[2]
        )
        self.group = self.heads // self.kv_heads
        self.tile_tokens = max(TILE_QUERIES // self.group, 1)
        self.width = round_up(self.size, isa.lanes)
        self.state_size = round_up(self.width + 2, CACHE_LINE // 4)
        format = FORMATS[cache.type.dtype]
        keys, values = (Layout(format, panel, isa.lanes, streams=1) for panel in (PAGE, self.size))
        self.score = Microkernel(isa, FLOAT_DOT, keys, SEGMENT, self.size, 4 * self.width)
        # A value's last vector may run on into the next; those lanes are never stored.
        self.weigh = Microkernel(isa, FLOAT_DOT, values, self.state_size, None, 4 * SEGMENT)

    def stages(self) -> list[Stage]:
        return [Stage(self._count, self._attend), Stage(self._merge_count, self._merge)]

    def _segments(self, sizes: Sizes) -> Int:
        count: Int = ceil_div(extents(self.table.type.shape, sizes)[1] * PAGE, SEGMENT)
        return count

    def workspace(self, sizes: Sizes, threads: int) -> Int:
        rows = minimum(extents(self.queries.type.shape, sizes)[0], SPLIT_ROWS * threads)
        size: Int = rows * self.heads * self._segments(sizes) * self.state_size * 4
        return size

    def _is_split(self, frame: Frame) -> Value:
        few = frame.threads * SPLIT_ROWS >= frame.shape(self.queries)[0]
        return few & (frame.k.value(self._segments(frame.sizes)) > 1)

    def _tiling(self, frame: Frame) -> tuple[Int, Int, Int]:
        """Tokens per tile, tiles per head, and the parts into which the context is split."""
        rows, sequences = frame.shape(self.queries)[0], frame.shape(self.table)[0]
        tokens = minimum(ceil_div(rows, maximum(sequences, 1)), self.tile_tokens)
        parts = self._is_split(frame).select(self._segments(frame.sizes), 1)
        return tokens, ceil_div(rows, tokens), parts

    def _count(self, frame: Frame) -> Int:
        _, blocks, parts = self._tiling(frame)
        return blocks * self.kv_heads * parts

    def _partial(self, frame: Frame, row: Int, head: Int, segment: Int) -> Softmax:
        slot = (row * self.heads + head) * self._segments(frame.sizes) + segment
        return Softmax(frame.workspace.view("float32") + slot * self.state_size, self.width)

    def _out(self, frame: Frame, row: Int, head: Int) -> Pointer:
        return frame.out + (row * self.heads + head) * self.size

    def _state(self, states: Pointer, query: Int) -> Softmax:
        return Softmax(states + query * self.state_size, self.width)

    def _attend(self, frame: Frame, tile: Tile) -> None:
        k = frame.k
        cache = Cache(frame)
        tokens, blocks, parts = self._tiling(frame)
        part, rest = tile.number % parts, tile.number // parts
        # Later tokens have more to read, so they go first and the small tiles fill the gaps.
        kv_head, top = rest // blocks, (blocks - 1 - rest % blocks) * tokens
        bottom = minimum(top + tokens, frame.shape(self.queries)[0])
        start, stop = k.variable(top), k.variable(top)
        with k.repeat() as leave_if:
            leave_if(start.value >= bottom)
            sequence = cache.sequence(start.value)
            with k.repeat() as end_run_if:
                stop.value += 1
                end_run_if(stop.value >= bottom)
                end_run_if(~cache.sequence(stop.value).equals(sequence))
            self._attend_run(frame, cache, sequence, start.value, stop.value, kv_head, part)
            start.value = stop.value

    def _attend_run(
        self,
        frame: Frame,
        cache: Cache,
        sequence: Value,
        top: Value,
        bottom: Value,
        kv_head: Value,
        part: Value,
    ) -> None:
        """Attend for neighbouring tokens of one sequence and the query heads of one KV head."""
        k, capacity = frame.k, self.tile_tokens * self.group
        split, count = self._is_split(frame), (bottom - top) * self.group
        queries, lengths = k.stack("float32", capacity * self.width), k.stack("int64", capacity)
        states = k.stack("float32", capacity * self.state_size)
        fresh = k.stack("float32", self.isa.rows * self.state_size)
        scale = self.kernel.root.attributes["scale"]

        def locate(query: Value) -> tuple[Value, Value]:
            return top + query // self.group, kv_head * self.group + query % self.group

        longest = k.variable(0)
        with k.loop(0, count) as query:
            line = Lines(frame).line(self.queries, locate(query))
            scaled = Line(line.width, lambda at: line.read(at) * scale, line.cuts)
            scaled.store(queries + query * self.width)
            lengths[query] = cache.position(locate(query)[0]) + 1
            longest.value = maximum(longest.value, lengths[query])
            self._state(states, query).clear(k)

        begin = part * SEGMENT
        end = split.select(minimum(begin + SEGMENT, longest.value), longest.value)
        with (
            k.loop(begin, end, SEGMENT) as start,
            k.blocks(0, count, self.isa.rows) as (first, rows),
        ):
            pages = _Pages(cache, sequence, kv_head, start, longest.value)
            self._segment(k, pages, queries + first * self.width, lengths + first, rows, fresh)
            with k.loop(first, first + rows) as query, k.when(lengths[query] > start):
                self._state(states, query).merge(k, self._state(fresh, query - first))

        with k.loop(0, count) as query:
            state, (row, head) = self._state(states, query), locate(query)
            with k.when(split):
                kept = self._partial(frame, row, head, part).values
                with k.loop(0, self.state_size, k.lanes) as at:
                    (kept + at).store((state.values + at).load(k.lanes))
            with k.when(~split):
                state.finish(k, self._out(frame, row, head), self.size)

    def _segment(
        self,
        k: Builder,
        pages: "_Pages",
        queries: Pointer,
        lengths: Pointer,
        rows: Value,
        out: Pointer,
    ) -> None:
        """The softmax of one register tile of queries over one segment."""
        scores = k.stack("float32", self.isa.rows * SEGMENT)
        visible = k.variable(0)
        with k.loop(0, rows) as row:
            visible.value = maximum(visible.value, lengths[row] - pages.start)
        keys = minimum(visible.value, SEGMENT)

        with k.loop(0, keys, PAGE) as at:
            self.score(
                k,
                count=rows,
                rows=queries,
                panel=pages.at(at, KEYS),
                out=scores + at,
                prefetch=pages.after(at, keys, KEYS),
            )
        with k.loop(0, rows) as row:
            own = minimum(lengths[row] - pages.start, SEGMENT)
            _exponentiate(k, scores + row * SEGMENT, own, keys, self._state(out, row))
        with k.blocks(0, keys, PAGE) as (at, steps):
            self.weigh(
                k,
                count=rows,
                rows=scores + at,
                panel=pages.at(at, VALUES),
                depth=steps,
                out=out,
                prefetch=pages.after(at, keys, VALUES),
                accumulate=at,
            )

    def _merge_count(self, frame: Frame) -> Int:
        return self._is_split(frame).select(frame.shape(self.queries)[0], 0)

    def _merge(self, frame: Frame, tile: Tile) -> None:
        k, row = frame.k, tile.number
        length = Cache(frame).position(row) + 1
        state = Softmax(k.stack("float32", self.state_size), self.width)
        with k.loop(0, self.heads) as head:
            state.clear(k)
            with k.loop(0, ceil_div(length, SEGMENT)) as segment:
                state.merge(k, self._partial(frame, row, head, segment))
            state.finish(k, self._out(frame, row, head), self.size)


class _Pages(NamedTuple):
    """The pages of one segment, for one KV head."""

    cache: Cache
    sequence: Value
    head: Value
    start: Value
    length: Value  # of the whole context

    def at(self, offset: Value, part: int) -> Pointer:
        return self.cache.page(self.sequence, self.start + offset, self.head, part)

    def after(self, offset: Value, keys: Value, part: int) -> Pointer:
        """What is read next: this segment's keys, then its values, then the next segment's keys."""
        k, wraps = offset.k, offset + PAGE >= keys
        ahead = wraps.select(0, offset + PAGE) if part == KEYS else offset + PAGE
        ahead = minimum(ahead, self.length - 1 - self.start)
        same, other = (self.at(ahead, each).address for each in (part, KEYS + VALUES - part))
        return k.pointer(wraps.select(other, same), "int8")


def _exponentiate(k: Builder, scores: Pointer, own: Value, keys: Value, state: Softmax) -> None:
    """Turn a row's first `own` scores into weights, and the rest of its `keys` into zeros."""
    lanes = k.wide
    stop, whole = round_up(keys, lanes), maximum(own, 0) // lanes * lanes
    with k.loop(whole, stop, lanes) as at:
        visible = k.mask(lanes, maximum(own - at, 0))
        (scores + at).store(visible.select((scores + at).load(lanes), -math.inf))

    peaks = k.variable(k.value(-math.inf, "float32").splat(lanes))
    with k.loop(0, stop, lanes) as at:
        peaks.value = maximum(peaks.value, (scores + at).load(lanes))
    peak = peaks.value.across(maximum)

    total = k.variable(k.value(0.0, "float32").splat(lanes))
    with k.loop(0, stop, lanes) as at:
        weights = exp_of_negative((scores + at).load(lanes) - peak)
        (scores + at).store(weights)
        total.value += weights
    state.peak[0], state.total[0] = peak, total.value.across(operator.add)
