"""Attention over the paged KV cache, and the part that all attention kernels share.

The query heads that share a KV head, over neighbouring tokens of one sequence, are the rows of two
matrix products. The context is cut into segments at fixed positions. Each segment gets a softmax
of its own, and segments are merged from first to last, which is the online softmax. One thread may
do them all, or many threads one each: the arithmetic, and so every bit, is the same.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tilewright.backends.cpu.frame import Frame, Sizes, Stage, Template, Tile
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.kv_cache import Cache
from tilewright.backends.cpu.lines import Column, Line, Lines
from tilewright.backends.cpu.nest import Span
from tilewright.backends.cpu.segments import (
    SEGMENT,
    Int16Segment,
    Pages,
    Segment,
    Softmax,
    Upcoming,
)
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div, maximum, minimum, round_up
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.strides import extents, unravel
from tilewright.ir.graph import Node
from tilewright.ir.paged import PAGE, SCALED_TYPES, VALUES, cache_shape
from tilewright.ir.types import ITEM_BYTES, known

TILE_QUERIES = 48  # rows of the products that share one fetch of a segment
SPLIT_ROWS = 4  # per thread: up to this many tokens, the segments are shared out too
RUN_TILES = 3  # per thread: from this many on, each prefetches for the next


class Run(NamedTuple):
    """Neighbouring tokens of one sequence, and the query heads of one KV head."""

    top: Value
    bottom: Value
    kv_head: Value
    page: Callable[[Value, int], Pointer]  # the keys or the values around a position
    place: Callable[[Value], tuple[Value, Value]]  # a row's position, and where its keys end
    begin: Int = 0  # the segments to attend to
    end: Int = 1 << 31
    # Given a segment's end and the context's, it stores the next pages, and counts their keys.
    following: Callable[[Value, Value, Pointer], Value] | None = None


class Attending(Template):
    """Takes a run of queries through the segments of its context."""

    def __init__(
        self, kernel: Kernel, isa: Isa, queries: Node, kv_heads: int, dtype: str, *bias: Node
    ) -> None:
        super().__init__(kernel, isa)
        self.queries, self.kv_heads, self.bias = queries, kv_heads, bias
        self.window: int | None = kernel.root.attributes.get("window")
        self.heads, self.size = known(*queries.type.shape[-2:])
        self.group = self.heads // kv_heads
        self.tile_tokens = max(TILE_QUERIES // self.group, 1)
        self.segment = (
            Int16Segment(isa, self.size, dtype)
            if dtype in SCALED_TYPES
            else Segment(isa, self.size)
        )
        self.part_bytes = cache_shape(1, 1, 1, self.size, dtype)[-1] * ITEM_BYTES[dtype]
        self.state_size, self._dtype = self.segment.state_size, dtype

    def upcoming(self, pages: Pointer, keys: Value) -> Upcoming:
        return Upcoming(pages, keys, self.part_bytes, self.size, self._dtype)

    def first_seen(self, length: Value) -> Int:
        """The first key in the window of a query whose keys end at `length`."""
        return maximum(length - self.window, 0) if self.window else 0

    def finish(self, frame: Frame, state: Softmax, row: Int, head: Int) -> None:
        state.finish(frame.k, frame.out + (row * self.heads + head) * self.size, self.size)

    def head(self, frame: Frame, node: Node, row: Int, head: Int) -> Line:
        """Rows are counted through all texts."""
        return Lines(frame).line(node, (*unravel(row, frame.shape(node)[:-2]), head))

    def adjust(
        self, frame: Frame, scores: Pointer, keys: Span, row: Value, head: Value, position: Value
    ) -> None:
        """Add any bias or mask to a query's scores for some keys, in whole vectors."""
        k, count = frame.k, frame.k.value(keys.length)
        for table in self.bias:
            if len(table.type.shape) == 2:
                width = known(*table.type.shape)[1]
                _add_bias(scores, count, frame.memory(table).at(head), width, keys.start - position)
                continue
            index = *unravel(row, frame.shape(self.queries)[:-2]), head
            mask = Lines(frame).line(table, index)
            with k.loop(0, count, k.wide) as at:
                added = mask.read(Column(keys.start + at, minimum(count - at, k.wide)))
                total = (scores + at).load(k.wide) + added
                (scores + at).store(added.equals(-math.inf).select(-math.inf, total))  # even a NaN
        if self.window:
            _hide(scores, minimum(self.first_seen(position + 1) - keys.start, count))

    def attend(
        self, frame: Frame, run: Run, finish: Callable[[Softmax, Value, Value], None]
    ) -> None:
        """Call `finish(state, row, head)` for each query of a run of at most `tile_tokens`."""
        k, segment, capacity = frame.k, self.segment, self.tile_tokens * self.group
        count, stride = (run.bottom - run.top) * self.group, segment.query_bytes
        queries, lengths = k.stack("int8", capacity * stride), k.stack("int64", capacity)
        states = k.stack("float32", capacity * self.state_size)
        fresh = k.stack("float32", segment.height * self.state_size)
        scale = self.kernel.root.attributes["scale"]

        def locate(query: Value) -> tuple[Value, Value]:
            return run.top + query // self.group, run.kv_head * self.group + query % self.group

        earliest, longest = k.variable(run.end), k.variable(0)
        with k.loop(0, count) as query:
            line = self.head(frame, self.queries, *locate(query))
            scaled = Line(line.width, lambda at: line.read(at) * scale, line.cuts)
            segment.dot.encode(k, scaled, queries + query * stride)
            lengths[query] = run.place(locate(query)[0])[1]
            earliest.value = minimum(earliest.value, self.first_seen(lengths[query]))
            longest.value = maximum(longest.value, lengths[query])

        begin = maximum(earliest.value // SEGMENT * SEGMENT, run.begin)
        with (
            k.loop(begin, minimum(longest.value, run.end), SEGMENT) as start,
            k.blocks(0, count, segment.height) as (first, rows),
        ):

            def adjust(row: Value, scores: Pointer, keys: Value) -> None:
                token, head = locate(first + row)
                if self.bias or self.window:
                    self.adjust(frame, scores, Span(start, keys), token, head, run.place(token)[0])

            # Merging into an empty state would change no bit, so the first segment is not merged.
            is_first, own = start.equals(begin), segment.state(states, first).values
            out = k.pointer(is_first.select(own.address, fresh.address), "float32")
            later, later_keys = k.stack("int64", SEGMENT // PAGE), k.variable(0)
            if run.following:
                with k.when(first + rows >= count):  # the last pass over this segment
                    later_keys.value = run.following(start + SEGMENT, longest.value, later)
            # A whole segment's products hide the fetching of as many pages, full or not.
            hides_all, keys = longest.value - start >= SEGMENT, later_keys.value
            upcoming = self.upcoming(later, hides_all.select(round_up(keys, PAGE), keys))
            pages = Pages(run.page, start, upcoming)
            segment.attend(k, pages, queries + first * stride, lengths + first, rows, adjust, out)
            with k.loop(first, first + rows) as query:
                state, length = segment.state(states, query), lengths[query]
                sees = (length > start) & (start + SEGMENT > self.first_seen(length))
                with k.when(is_first & ~sees):
                    state.clear(k)
                with k.when(~is_first & sees):
                    state.merge(k, segment.state(fresh, query - first))

        with k.loop(0, count) as query:
            with k.when(longest.value.equals(0)):  # a text of no keys
                segment.state(states, query).clear(k)
            finish(segment.state(states, query), *locate(query))


def _add_bias(scores: Pointer, count: Value, table: Pointer, width: int, distance: Value) -> None:
    """The first of `count` keys lies `distance` after the query."""
    k = scores.k
    with k.loop(0, count, k.wide) as at:
        entry = distance + at + width // 2
        entries = k.vector(range(k.wide), "int32") + entry.astype("int32")
        before, after = entries < 0, entries >= width
        near = (table + entry).load_where(~(before | after))
        bias = before.select(table[0], after.select(table[width - 1], near))
        (scores + at).store((scores + at).load(k.wide) + bias)


def _hide(scores: Pointer, count: Value) -> None:
    k = scores.k
    with k.loop(0, count, k.wide) as at:
        (scores + at).store(
            k.mask(k.wide, count - at).select(-math.inf, (scores + at).load(k.wide))
        )


def _find_pages(
    cache: Cache, pages: Pointer, sequence: Value, kv_head: Value, start: Value, length: Value
) -> Value:
    """Store the addresses of a segment's pages, as far as the context goes, and count its keys."""
    count: Value = minimum(length - start, SEGMENT)
    with pages.k.loop(0, ceil_div(count, PAGE)) as page:  # each begins with its values
        pages[page] = cache.page(sequence, start + page * PAGE, kv_head, VALUES).address
    return count


class Attention(Attending):
    def __init__(self, kernel: Kernel, isa: Isa) -> None:
        cache, queries, *bias, _, _, _, self.table = kernel.root.operands
        (kv_heads,) = known(cache.type.shape[2])
        super().__init__(kernel, isa, queries, kv_heads, cache.type.dtype, *bias)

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

    def _place(self, frame: Frame, block: Value) -> tuple[Value, Value]:
        """The KV head and the first row of a block of queries."""
        tokens, blocks, _ = self._tiling(frame)
        # Later tokens have more to read, so they go first and the small tiles fill the gaps.
        return block // blocks, (blocks - 1 - block % blocks) * tokens

    def _partial(self, frame: Frame, row: Int, head: Int, segment: Int) -> Softmax:
        slot = (row * self.heads + head) * self._segments(frame.sizes) + segment
        return self.segment.state(frame.workspace.view("float32"), slot)

    def _attend(self, frame: Frame, tile: Tile) -> None:
        k = frame.k
        cache = Cache(frame)
        tokens, _, parts = self._tiling(frame)
        part, (kv_head, top) = tile.number % parts, self._place(frame, tile.number // parts)
        bottom = minimum(top + tokens, frame.shape(self.queries)[0])
        start, stop = k.variable(top), k.variable(top)
        with k.repeat() as leave_if:
            leave_if(start.value >= bottom)
            sequence = cache.sequence(start.value)
            is_wanted = k.variable(~self._is_split(frame))
            with k.repeat() as end_run_if:
                first_seen = self.first_seen(cache.position(stop.value) + 1)
                is_wanted.value |= (part + 1) * SEGMENT > first_seen
                stop.value += 1
                end_run_if(stop.value >= bottom)
                end_run_if(~cache.sequence(stop.value).equals(sequence))
            with k.when(is_wanted.value):  # a part before every window is not merged
                self._attend_run(frame, cache, sequence, start.value, stop.value, kv_head, tile)
            start.value = stop.value

    def _attend_run(
        self,
        frame: Frame,
        cache: Cache,
        sequence: Value,
        top: Value,
        bottom: Value,
        kv_head: Value,
        tile: Tile,
    ) -> None:
        k, split, parts = frame.k, self._is_split(frame), self._tiling(frame)[2]
        part = tile.number % parts
        begin = part * SEGMENT

        def page(position: Value, which: int) -> Pointer:
            return cache.page(sequence, position, kv_head, which)

        def place(row: Value) -> tuple[Value, Value]:
            position = cache.position(row)
            return position, position + 1

        def finish(state: Softmax, row: Value, head: Value) -> None:
            with k.when(split):
                kept = self._partial(frame, row, head, part).values
                with k.loop(0, self.state_size, k.lanes) as at:
                    (kept + at).store((state.values + at).load(k.lanes))
            with k.when(~split):
                self.finish(frame, state, row, head)

        def following(start: Value, length: Value, pages: Pointer) -> Value:
            """In this context, or else in the next block's."""
            head, row = self._place(frame, tile.number // parts + 1)
            other_length = cache.position(row) + 1
            other = cache.sequence(row), head, self._first_segment(other_length), other_length
            is_own, count = start < length, k.variable(0)
            with k.when(is_own.select(has_runs | ~split, has_runs & (head < self.kv_heads))):
                chosen = map(is_own.select, (sequence, kv_head, start, length), other, strict=True)
                count.value = _find_pages(cache, pages, *chosen)
            return count.value

        # With few tiles for each thread, the next one is probably another's.
        has_runs = self._count(frame) >= RUN_TILES * frame.threads
        length, pages = cache.position(top) + 1, k.stack("int64", SEGMENT // PAGE)
        start = maximum(self._first_segment(length), begin)
        with k.when((tile.is_first | ~has_runs) & (start < length)):  # nothing has prefetched it
            count = _find_pages(cache, pages, sequence, kv_head, start, length)
            self.upcoming(pages, count).load(0)
        end = split.select(begin + SEGMENT, cache.width * PAGE)
        self.attend(frame, Run(top, bottom, kv_head, page, place, begin, end, following), finish)

    def _first_segment(self, length: Value) -> Value:
        """Where it starts, for a query whose keys end at `length`."""
        return length.k.value(self.first_seen(length) // SEGMENT * SEGMENT)

    def _merge_count(self, frame: Frame) -> Int:
        return self._is_split(frame).select(frame.shape(self.queries)[0], 0)

    def _merge(self, frame: Frame, tile: Tile) -> None:
        k, row = frame.k, tile.number
        length = Cache(frame).position(row) + 1
        state = self.segment.state(k.stack("float32", self.state_size), 0)
        with k.loop(0, self.heads) as head:
            state.clear(k)
            with k.loop(self.first_seen(length) // SEGMENT, ceil_div(length, SEGMENT)) as segment:
                state.merge(k, self._partial(frame, row, head, segment))
            self.finish(frame, state, row, head)
