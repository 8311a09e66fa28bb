"""Attention within whole texts, packed end to end or in a batch, with no cache.

A tile lays one text's keys and values out as pages in its thread's own memory, where they stay in
the core's caches, and then attends as the paged kernel does.
"""

from collections.abc import Sequence
from functools import partial

from tilewright.backends.cpu.attention import Attending, Run
from tilewright.backends.cpu.builder import CACHE_LINE
from tilewright.backends.cpu.frame import Frame, Sizes, Stage, Tile
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.kv_cache import store_head
from tilewright.backends.cpu.nest import Span
from tilewright.backends.cpu.values import Int, Pointer, Value, ceil_div, maximum, minimum
from tilewright.backends.faults import BAD_START
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.strides import extents, unravel
from tilewright.ir.attention import bias_and_starts
from tilewright.ir.graph import Node
from tilewright.ir.ops import Kind
from tilewright.ir.paged import KEYS, PAGE, VALUES
from tilewright.ir.types import known

THREAD_TILES = 2  # with fewer texts and heads than this for each thread, tiles share a text


class WholeTexts(Attending):
    """What attention and its gradient share. `operands` start with the queries."""

    def __init__(self, kernel: Kernel, isa: Isa, operands: Sequence[Node]) -> None:
        queries, self.keys, self.values, *rest = operands
        bias, self.starts = bias_and_starts(len(queries.type.shape), rest)
        super().__init__(kernel, isa, queries, known(self.keys.type.shape[-2])[0], "float32", *bias)

    def texts(self, frame: Frame) -> Int:
        return frame.shape([*self.starts, self.queries][0])[0]

    def longest(self, sizes: Sizes) -> Int:
        """The most keys that a text can have."""
        length: Int = extents(self.keys.type.shape, sizes)[-3]
        return length

    def spans(self, frame: Frame, text: Value) -> tuple[Span, Span]:
        """Its queries and its keys. With every text checked, each row is in just one."""
        if not self.starts:
            queries, keys = (frame.k.value(frame.shape(n)[1]) for n in (self.queries, self.keys))
            return Span(text * queries, queries), Span(text * keys, keys)
        texts, rows = self.texts(frame), frame.shape(self.queries)[0]
        starts = frame.memory(*self.starts)
        first = frame.check_index(starts.at(text).load(), (text > 0).select(rows, 0) + 1, BAD_START)
        following = starts.at(minimum(text + 1, texts - 1)).load().astype("int64")
        stop = (text + 1 < texts).select(following, rows)
        own = Span(first, frame.check_index(stop - first, rows - first + 1, BAD_START))
        return own, own

    def seen(self, position: Value, keys: Span) -> Value:
        """Where a query's keys end."""
        is_causal = self.kernel.root.attributes["causal"]
        return position.k.value(minimum(position + 1, keys.length) if is_causal else keys.length)


class PackedAttention(WholeTexts):
    def __init__(self, kernel: Kernel, isa: Isa) -> None:
        super().__init__(kernel, isa, kernel.root.operands)

    def stages(self) -> list[Stage]:
        return [Stage(self._count, self._emit)]

    def _thread_bytes(self, sizes: Sizes) -> Int:
        pages: Int = ceil_div(self.longest(sizes), PAGE)
        return pages * 2 * self.part_bytes

    def workspace(self, sizes: Sizes, threads: int) -> Int:
        return threads * self._thread_bytes(sizes)

    def _parts(self, frame: Frame) -> Int:
        heads = maximum(self.texts(frame), 1) * self.kv_heads
        parts: Int = ceil_div(frame.threads * THREAD_TILES, heads)
        return parts

    def _count(self, frame: Frame) -> Int:
        texts = self.texts(frame)
        frame.check_index(frame.k.value(0), texts, BAD_START)
        return texts * self.kv_heads * self._parts(frame)

    def _prefetch(self, frame: Frame, row: Value, kv_head: Value) -> None:
        """A head is a short piece of each row, often in another core's cache."""
        root = self.kernel.root
        for node in (self.queries, self.keys, self.values, root):
            if node is root or node.kind is Kind.VIEW:
                memory = frame.contiguous(frame.out, root) if node is root else frame.memory(node)
                heads = 1 if node in (self.keys, self.values) else self.group
                start = memory.at(*unravel(row, frame.shape(node)[:-2]), kv_head * heads).view(
                    "int8"
                )
                with frame.k.loop(0, 4 * heads * self.size, CACHE_LINE) as offset:
                    (start + offset).prefetch(to_write=node is root)

    def _emit(self, frame: Frame, tile: Tile) -> None:
        k, parts = frame.k, self._parts(frame)
        part, rest = tile.number % parts, tile.number // parts
        kv_head = rest % self.kv_heads
        ((first, length), keys) = self.spans(frame, rest // self.kv_heads)
        share = ceil_div(length, parts * self.segment.height) * self.segment.height
        k.return_if(part * share >= length)
        memory = frame.workspace + tile.thread * self._thread_bytes(frame.sizes)

        def page(position: Value, which: int) -> Pointer:
            return (memory + (position // PAGE * 2 + which) * self.part_bytes).view("float32")

        with k.loop(0, keys.length) as position:
            self._prefetch(frame, keys.start + position, kv_head + 1)
            for which, node in ((KEYS, self.keys), (VALUES, self.values)):
                line = self.head(frame, node, keys.start + position, kv_head)
                store_head(line, page(position, which), position % PAGE, which)

        start, stop = first + part * share, first + minimum((part + 1) * share, length)
        with k.blocks(start, stop, self.tile_tokens) as (top, count):
            run = Run(
                top,
                top + count,
                kv_head,
                page,
                lambda row: (row - first, self.seen(row - first, keys)),
            )
            self.attend(frame, run, partial(self.finish, frame))
