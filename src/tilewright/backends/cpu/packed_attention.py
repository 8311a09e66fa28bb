"""Attention within whole texts that are packed end to end, with no cache.

A tile lays one text's keys and values out as pages in its thread's own memory, where they stay in
the core's caches, and then attends as the paged kernel does.
"""

from functools import partial

from tilewright.backends.cpu.attention import Attending, Run
from tilewright.backends.cpu.builder import CACHE_LINE
from tilewright.backends.cpu.frame import Frame, Sizes, Stage, Tile
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.kv_cache import store_head
from tilewright.backends.cpu.lines import Lines
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div, maximum, minimum
from tilewright.backends.faults import BAD_START
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.strides import extents
from tilewright.ir.ops import Kind
from tilewright.ir.paged import KEYS, PAGE, VALUES
from tilewright.ir.types import known

THREAD_TILES = 2  # with fewer texts and heads than this for each thread, tiles share a text


class PackedAttention(Attending):
    def __init__(self, kernel: Kernel, isa: Isa) -> None:
        queries, self.keys, self.values, *bias, self.starts = kernel.root.operands
        super().__init__(kernel, isa, queries, known(self.keys.type.shape[1])[0], "float32", *bias)

    def stages(self) -> list[Stage]:
        return [Stage(self._count, self._emit)]

    def _thread_bytes(self, sizes: Sizes) -> Int:
        pages: Int = ceil_div(extents(self.queries.type.shape, sizes)[0], PAGE)
        return pages * 2 * self.part_bytes

    def workspace(self, sizes: Sizes, threads: int) -> Int:
        return threads * self._thread_bytes(sizes)

    def _parts(self, frame: Frame) -> Int:
        heads = maximum(frame.shape(self.starts)[0], 1) * self.kv_heads
        parts: Int = ceil_div(frame.threads * THREAD_TILES, heads)
        return parts

    def _count(self, frame: Frame) -> Int:
        (texts,) = frame.shape(self.starts)
        frame.check_index(frame.k.value(0), texts, BAD_START)
        return texts * self.kv_heads * self._parts(frame)

    def _bounds(self, frame: Frame, text: Value) -> tuple[Value, Value]:
        """A text's first row and its length. With every text checked, each row is in just one."""
        (texts,), rows = frame.shape(self.starts), frame.shape(self.queries)[0]
        starts = frame.memory(self.starts)
        first = frame.check_index(starts.at(text).load(), (text > 0).select(rows, 0) + 1, BAD_START)
        following = starts.at(minimum(text + 1, texts - 1)).load().astype("int64")
        stop = (text + 1 < texts).select(following, rows)
        return first, frame.check_index(stop - first, rows - first + 1, BAD_START)

    def _prefetch(self, frame: Frame, row: Value, kv_head: Value) -> None:
        """A head is a short piece of each row, often in another core's cache."""
        root = self.kernel.root
        for node in (self.queries, self.keys, self.values, root):
            if node is root or node.kind is Kind.VIEW:
                memory = frame.contiguous(frame.out, root) if node is root else frame.memory(node)
                heads = 1 if node in (self.keys, self.values) else self.group
                start = memory.at(row, kv_head * heads).view("int8")
                with frame.k.loop(0, 4 * heads * self.size, CACHE_LINE) as offset:
                    (start + offset).prefetch(to_write=node is root)

    def _emit(self, frame: Frame, tile: Tile) -> None:
        k, parts = frame.k, self._parts(frame)
        part, rest = tile.number % parts, tile.number // parts
        kv_head, (first, length) = rest % self.kv_heads, self._bounds(frame, rest // self.kv_heads)
        share = ceil_div(length, parts * self.segment.height) * self.segment.height
        k.return_if(part * share >= length)
        memory = frame.workspace + tile.thread * self._thread_bytes(frame.sizes)

        def page(position: Value, which: int) -> Pointer:
            return (memory + (position // PAGE * 2 + which) * self.part_bytes).view("float32")

        with k.loop(0, length) as position:
            self._prefetch(frame, first + position, kv_head + 1)
            for which, node in ((KEYS, self.keys), (VALUES, self.values)):
                line = Lines(frame).line(node, (first + position, kv_head))
                store_head(line, page(position, which), position % PAGE, which)

        start, stop = first + part * share, first + minimum((part + 1) * share, length)
        with k.blocks(start, stop, self.tile_tokens) as (top, count):
            run = Run(top, top + count, kv_head, page, lambda row: (row - first, length))
            self.attend(frame, run, partial(self.finish, frame))
