"""Attention over the paged KV cache.

The query heads that share a KV head, over neighbouring tokens of one sequence, are the rows of two
matrix products. The context is cut into segments at fixed positions. Each segment gets a softmax
of its own, and segments are merged from first to last, which is the online softmax. One thread may
do them all, or many threads one each: the arithmetic, and so every bit, is the same.
"""

from tilewright.backends.cpu.builder import CACHE_LINE
from tilewright.backends.cpu.frame import Frame, Sizes, Stage, Template, Tile, extents
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.kv_cache import Cache
from tilewright.backends.cpu.lines import Line, Lines
from tilewright.backends.cpu.segments import SEGMENT, Int16Segment, Pages, Segment, Softmax
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div, maximum, minimum
from tilewright.compiler.fusion import Kernel
from tilewright.ir.paged import KEYS, PAGE
from tilewright.ir.types import ITEM_BYTES, known

TILE_QUERIES = 48  # rows of the products that share one fetch of a segment
SPLIT_ROWS = 4  # per thread: up to this many tokens, the segments are shared out too


class Attention(Template):
    def __init__(self, kernel: Kernel, isa: Isa) -> None:
        super().__init__(kernel, isa)
        cache, self.queries, *_, self.table = kernel.root.operands
        self.heads, self.size, self.kv_heads = known(
            *self.queries.type.shape[1:], cache.type.shape[2]
        )
        self.group = self.heads // self.kv_heads
        self.tile_tokens = max(TILE_QUERIES // self.group, 1)
        self.segment = (Int16Segment if cache.type.dtype == "int16" else Segment)(isa, self.size)
        self.part_bytes = known(cache.type.shape[-1])[0] * ITEM_BYTES[cache.type.dtype]
        self.state_size = self.segment.state_size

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
        return self.segment.state(frame.workspace.view("float32"), slot)

    def _out(self, frame: Frame, row: Int, head: Int) -> Pointer:
        return frame.out + (row * self.heads + head) * self.size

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
        stride = self.segment.query_bytes
        queries, lengths = k.stack("int8", capacity * stride), k.stack("int64", capacity)
        states = k.stack("float32", capacity * self.state_size)
        fresh = k.stack("float32", self.segment.height * self.state_size)
        scale = self.kernel.root.attributes["scale"]

        def locate(query: Value) -> tuple[Value, Value]:
            return top + query // self.group, kv_head * self.group + query % self.group

        begin = part * SEGMENT
        # Nothing before this tile knew where its first keys are.
        first_keys = cache.page(sequence, begin, kv_head, KEYS).view("int8")
        with k.loop(0, self.part_bytes, CACHE_LINE) as offset:
            (first_keys + offset).prefetch()

        longest = k.variable(0)
        with k.loop(0, count) as query:
            line = Lines(frame).line(self.queries, locate(query))
            scaled = Line(line.width, lambda at: line.read(at) * scale, line.cuts)
            self.segment.dot.encode(k, scaled, queries + query * stride)
            lengths[query] = cache.position(locate(query)[0]) + 1
            longest.value = maximum(longest.value, lengths[query])
            self.segment.state(states, query).clear(k)

        end = split.select(minimum(begin + SEGMENT, longest.value), longest.value)
        with (
            k.loop(begin, end, SEGMENT) as start,
            k.blocks(0, count, self.segment.height) as (first, rows),
        ):
            pages = Pages(cache, sequence, kv_head, start, longest.value)
            self.segment.attend(k, pages, queries + first * stride, lengths + first, rows, fresh)
            with k.loop(first, first + rows) as query, k.when(lengths[query] > start):
                self.segment.state(states, query).merge(k, self.segment.state(fresh, query - first))

        with k.loop(0, count) as query:
            state, (row, head) = self.segment.state(states, query), locate(query)
            with k.when(split):
                kept = self._partial(frame, row, head, part).values
                with k.loop(0, self.state_size, k.lanes) as at:
                    (kept + at).store((state.values + at).load(k.lanes))
            with k.when(~split):
                state.finish(k, self._out(frame, row, head), self.size)

    def _merge_count(self, frame: Frame) -> Int:
        return self._is_split(frame).select(frame.shape(self.queries)[0], 0)

    def _merge(self, frame: Frame, tile: Tile) -> None:
        k, row = frame.k, tile.number
        length = Cache(frame).position(row) + 1
        state = self.segment.state(k.stack("float32", self.state_size), 0)
        with k.loop(0, self.heads) as head:
            state.clear(k)
            with k.loop(0, ceil_div(length, SEGMENT)) as segment:
                state.merge(k, self._partial(frame, row, head, segment))
            state.finish(k, self._out(frame, row, head), self.size)
