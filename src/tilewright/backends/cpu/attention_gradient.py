"""The gradients of attention's queries, keys and values, in memory linear in a text's length.

A tile has one text and one KV head. For a block of queries at a time, it computes their weights
over all keys again, and then four more products. The keys' and values' gradients are summed
transposed, so that only the block's few rows need transposing, and never the weights.
"""

import operator
from itertools import accumulate
from typing import NamedTuple

from tilewright.backends.cpu.frame import Frame, Sizes, Stage, Tile
from tilewright.backends.cpu.general_gemm import float_microkernel
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.lines import Line, memory_line
from tilewright.backends.cpu.matmul.job import View
from tilewright.backends.cpu.matmul.staging import Target, stage
from tilewright.backends.cpu.microkernel import Panels, Rows, Strip
from tilewright.backends.cpu.nest import Span
from tilewright.backends.cpu.packed_attention import WholeTexts
from tilewright.backends.cpu.segments import Softmax, exponentiate, peak_of
from tilewright.backends.cpu.values import Int, Pointer, Value, minimum, round_up
from tilewright.compiler.fusion import Kernel
from tilewright.formats.packed import Strides

BLOCK = 48  # queries
KEYS = 256  # that a product goes through at once, so that they stay in the caches
_PADDING = 64  # of every row, to whole vectors and panels


class Buffers(NamedTuple):
    """A thread's memory. Those named `_t` are transposed."""

    keys: Rows
    keys_t: Rows
    values_t: Rows
    d_keys_t: Rows
    d_values_t: Rows
    weights: Rows
    d_scores: Rows
    queries: Rows
    d_results: Rows
    d_queries: Rows
    queries_t: Rows
    d_results_t: Rows


class AttentionGradient(WholeTexts):
    def __init__(self, kernel: Kernel, isa: Isa) -> None:
        self.d_result, *operands = kernel.root.operands
        super().__init__(kernel, isa, operands)
        self.microkernel = float_microkernel(isa)
        self.wanted = {node.attributes["of"]: node for node in kernel.writes}

    def stages(self) -> list[Stage]:
        return [Stage(lambda frame: self.texts(frame) * self.kv_heads, self._emit)]

    def _shapes(self, sizes: Sizes) -> list[tuple[Int, Int]]:
        """Each buffer's rows, and their bytes: an odd number of cache lines."""
        length, size = self.longest(sizes), self.size
        shapes = [(length, size), *[(size, length)] * 4, *[(BLOCK, length)] * 2]
        shapes += [*[(BLOCK, size)] * 3, *[(size, BLOCK)] * 2]
        return [(rows, 4 * round_up(columns, _PADDING) + 64) for rows, columns in shapes]

    def workspace(self, sizes: Sizes, threads: int) -> Int:
        return threads * sum(rows * stride for rows, stride in self._shapes(sizes))

    def _emit(self, frame: Frame, tile: Tile) -> None:
        k, shapes, size = frame.k, self._shapes(frame.sizes), self.size
        starts = accumulate((rows * stride for rows, stride in shapes), initial=0)
        memory = frame.workspace + tile.thread * self.workspace(frame.sizes, 1)
        pairs = zip(starts, shapes, strict=False)
        b = Buffers(*(Rows((memory + at).view("float32"), stride) for at, (_, stride) in pairs))
        kv_head = tile.number % self.kv_heads
        queries, keys = self.spans(frame, tile.number // self.kv_heads)

        for node, transposed in ((self.values, b.values_t), (self.keys, b.keys_t)):
            with k.loop(0, keys.length) as key:
                self.head(frame, node, keys.start + key, kv_head).store(b.keys.at(key))
            _transpose(b.keys, keys.length, size, transposed)
        with k.loop(0, size) as channel:
            for sums in (b.d_keys_t, b.d_values_t):
                sums.at(channel).clear(round_up(keys.length, k.wide))
        with (
            k.loop(kv_head * self.group, (kv_head + 1) * self.group) as head,
            k.blocks(0, queries.length, BLOCK) as (position, count),
        ):
            self._block(frame, b, Span(queries.start + position, count), head, position, keys)
        for number, sums in ((1, b.d_keys_t), (2, b.d_values_t)):
            if number in self.wanted:
                start = frame.outs[self.wanted[number]]
                _transpose(sums, size, keys.length, b.keys)
                with k.loop(0, keys.length) as key:
                    out = start + ((keys.start + key) * self.kv_heads + kv_head) * size
                    memory_line(b.keys.at(key), size).store(out)

    def _block(
        self, frame: Frame, b: Buffers, rows: Span, head: Value, position: Value, keys: Span
    ) -> None:
        k = frame.k
        size = self.size
        count = rows.length
        scale = self.kernel.root.attributes["scale"]
        with k.loop(0, count) as row:
            line = self.head(frame, self.queries, rows.start + row, head)
            Line(size, lambda at: line.read(at) * scale).store(b.queries.at(row))
            self.head(frame, self.d_result, rows.start + row, head).store(b.d_results.at(row))
        _transpose(b.queries, count, size, b.queries_t)
        _transpose(b.d_results, count, size, b.d_results_t)
        end = self.seen(position + count - 1, keys)
        first = minimum(self.first_seen(position + 1), end) // k.wide * k.wide
        with k.blocks(first, end, KEYS) as (at, width):
            for left, right, out in (
                (b.queries, b.keys_t, b.weights),
                (b.d_results, b.values_t, b.d_scores),
            ):
                self._product(left, right.moved(0, at), out.moved(0, at), count, width, size, 0)
        with k.loop(0, count) as row:
            weights, own = b.weights.at(row, first), self.seen(position + row, keys) - first
            self.adjust(frame, weights, Span(first, own), rows.start + row, head, position + row)
            _soften(weights, b.d_scores.at(row, first), own, end - first)
            b.d_queries.at(row).clear(round_up(size, k.lanes))
        with k.blocks(first, end, KEYS) as (at, width):
            d_scores, shares = b.d_scores.moved(0, at), b.weights.moved(0, at)
            self._product(d_scores, b.keys.moved(at), b.d_queries, count, size, width, 1)
            self._product(b.queries_t, d_scores, b.d_keys_t.moved(0, at), size, width, count, 1)
            self._product(b.d_results_t, shares, b.d_values_t.moved(0, at), size, width, count, 1)
        if node := self.wanted.get(0):
            with k.loop(0, count) as row:
                sums = memory_line(b.d_queries.at(row), size)
                target = frame.outs[node] + ((rows.start + row) * self.heads + head) * size
                Line(size, lambda at: sums.read(at) * scale).store(target)

    def _product(self, a: Rows, b: Rows, out: Rows, *sizes: Int) -> None:
        """`sizes` are the rows, the columns, the depth, and whether to add to `out`."""
        k, tile = a.start.k, self.microkernel
        a, b, out = (each._replace(stride=k.value(each.stride)) for each in (a, b, out))
        rows, columns, depth, accumulate = map(k.value, sizes)
        panels = Panels(b.start.view("int8"), Strides(0, 4 * tile.layout.panel, b.stride))
        with k.blocks(0, rows, tile.height) as (top, height):
            tile(
                k,
                Strip(a.moved(top), panels, out.moved(top), height, columns, depth, 0, accumulate),
            )


def _transpose(source: Rows, rows: Int, columns: Int, target: Rows) -> None:
    k = source.start.k
    view = View(source.start, k.value(4), k.value(source.stride))
    stage(view, columns, rows, Target(target.start, k.value(target.stride)))


def _soften(scores: Pointer, changes: Pointer, own: Value, keys: Value) -> None:
    """A row's scores become weights, and the weights' gradients become those of the scores."""
    k = scores.k
    state = Softmax(k.stack("float32", 2), 0)
    state.peak[0] = peak_of(scores, own)
    exponentiate(scores, own, keys, state, 6)
    factor = state.total[0].equals(0).select(0.0, 1 / state.total[0])
    mean = k.variable(k.value(0.0, "float32").splat(k.wide))
    with k.loop(0, keys, k.wide) as at:
        weights = (scores + at).load(k.wide) * factor
        change = k.mask(k.wide, own - at).select((changes + at).load(k.wide), 0.0)
        (scores + at).store(weights)
        (changes + at).store(change)
        mean.value = weights.fma(change, mean.value)
    total = mean.value.across(operator.add)
    with k.loop(0, keys, k.wide) as at:
        (changes + at).store(((changes + at).load(k.wide) - total) * (scores + at).load(k.wide))
