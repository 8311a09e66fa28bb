"""Attention's inner part: one register tile of queries against one segment of the context."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.dots import FLOAT_DOT, DotStep
from tilewright.backends.cpu.elementwise import exp_of_negative
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.kv_cache import scales_of
from tilewright.backends.cpu.lines import Column, Line
from tilewright.backends.cpu.microkernel import Microkernel, Panels, Rows, Sequences, Strip
from tilewright.backends.cpu.values import Int, Pointer, Value, maximum, minimum, round_up
from tilewright.compiler.strides import unravel
from tilewright.formats import FLOAT32, Format
from tilewright.formats.packed import Layout
from tilewright.ir.attention import LOWEST_PEAK
from tilewright.ir.paged import INT16_NORM, KEYS, PAGE, SCALED_TYPES, VALUES
from tilewright.ir.types import ITEM_BYTES

SEGMENT = 4 * PAGE
SEQUENCES = 4  # that are prefetched side by side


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

    def merge(self, k: Builder, later: Softmax) -> None:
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
        factor = self.total[0].equals(0).select(0.0, 1 / self.total[0])

        def read(at: Column) -> Value:
            return (self.values + at.position).load(k.wide, at.count) * factor

        Line(size, read).store(out)


class Upcoming(NamedTuple):
    """The pages that a thread reads next, for one KV head.

    A core gets far more from memory in several rising sequences than in one. So these pages are
    dealt to a few, and each turn takes one piece of every sequence: a product's worth in all.
    """

    pages: Pointer  # to their addresses
    keys: Value  # that are in use
    part_bytes: int  # of one page's keys, or its values
    size: int  # of a head
    dtype: str

    @property
    def page_count(self) -> Value:
        """Of those that are full."""
        return self.keys // PAGE

    @property
    def piece_bytes(self) -> int:
        return self.part_bytes // SEQUENCES

    def start_turn(self, number: Value, addresses: Pointer) -> None:
        """Store where its pieces are. One past the last turn is the last again."""
        turns = 2 * self.page_count
        for sequence in range(SEQUENCES):
            flat = sequence * turns + minimum(number, turns - 1)
            page, piece = unravel(flat, [self.page_count, 2 * SEQUENCES])
            addresses[sequence] = start = self.pages[page] + piece * self.piece_bytes
            # Scales make a piece longer than a product fetches, and a gap would end the sequence.
            number.k.pointer(start - CACHE_LINE, "int8").prefetch()

    def load(self, first: Int) -> None:
        """The turns from this one on, which no product hides, and any page that is not full."""
        k = self.pages.k
        with k.when((2 * self.page_count > first) | (self.keys % PAGE > 0)):
            k.outline(_load, self, k.value(first))


def _load(k: Builder, upcoming: Upcoming, first: Value) -> Value:
    """Prefetches in such a burst would be dropped. The result only keeps the loads alive."""
    addresses, seen = k.stack("int64", SEQUENCES), k.variable(0)

    def touch(address: Value) -> None:
        seen.value |= k.pointer(address, "int8")[0].astype("int64")

    with k.loop(first, 2 * upcoming.page_count) as number:
        upcoming.start_turn(number, addresses)
        with k.loop(0, upcoming.piece_bytes, CACHE_LINE) as offset:
            for sequence in range(SEQUENCES):
                touch(addresses[sequence] + offset)
    with k.when((used := upcoming.keys % PAGE) > 0):
        values, item = upcoming.pages[upcoming.page_count], ITEM_BYTES[upcoming.dtype]
        run = 2 if upcoming.dtype in SCALED_TYPES else 1
        # Both parts are this long, but the keys are in use only at the start of each row.
        whole, keys = PAGE * upcoming.size * item, values + upcoming.part_bytes
        with k.loop(0, used * upcoming.size * item, CACHE_LINE) as offset:
            touch(values + offset)
        with (
            k.loop(0, whole, PAGE * run * item) as row,
            k.loop(0, used * run * item, CACHE_LINE) as offset,
        ):
            touch(keys + row + offset)
        for scales in range(whole, upcoming.part_bytes, CACHE_LINE):
            touch(values + scales)
            touch(keys + scales)
    return seen.value


class Pages(NamedTuple):
    """The pages of one segment, for one KV head."""

    find: Callable[[Value, int], Pointer]  # the keys or the values around a position
    start: Value
    upcoming: Upcoming

    def at(self, offset: Value, part: int) -> Pointer:
        return self.find(self.start + offset, part)

    def ahead(self, offset: Value, keys: Value, part: int) -> Sequences:
        """What to prefetch during that part's product: what is upcoming, or else the next part."""
        k, upcoming, addresses = offset.k, self.upcoming, offset.k.stack("int64", SEQUENCES)
        with k.either(upcoming.page_count > 0) as (far, near):
            with far:
                done = keys // PAGE if part == VALUES else 0  # a part of a page makes no whole turn
                upcoming.start_turn(done + offset // PAGE, addresses)
            with near:
                wraps = offset + PAGE >= keys
                same = self.at(wraps.select(0, offset + PAGE), part).address
                start = wraps.select(self.at(k.value(0), KEYS + VALUES - part).address, same)
                for sequence in range(SEQUENCES):
                    addresses[sequence] = start + sequence * upcoming.piece_bytes
        return Sequences(addresses, SEQUENCES)


class Segment:
    """Scores, softmax and weighted sum, in float32."""

    exp_degree = 6

    def __init__(
        self, isa: Isa, size: int, dot: DotStep = FLOAT_DOT, format: Format = FLOAT32
    ) -> None:
        self.size, self.dot = size, dot
        self.width = round_up(size, isa.lanes)
        self.state_size = round_up(self.width + 2, CACHE_LINE // 4)
        self.query_bytes = round_up(dot.row_bytes(size), CACHE_LINE)
        self._weight_bytes = round_up(dot.row_bytes(SEGMENT), CACHE_LINE)
        keys, values = (dot.layout(Layout(format, panel, isa.lanes, 1)) for panel in (PAGE, size))
        # A value's last vector may run on into the next; those lanes are never stored.
        self._score, self._weigh = (Microkernel(isa, dot, layout) for layout in (keys, values))
        self.height = self._score.height

    def state(self, states: Pointer, index: Int) -> Softmax:
        return Softmax(states + index * self.state_size, self.width)

    def attend(
        self,
        k: Builder,
        pages: Pages,
        queries: Pointer,
        lengths: Pointer,
        rows: Value,
        adjust: Callable[[Value, Pointer, Value], None],
        out: Pointer,
    ) -> None:
        """Leave a state in `out` for each of `rows` queries, which see `lengths` keys in all.

        `adjust(row, scores, count)` may change a row's scores, in whole vectors, first.
        """
        scores = k.stack("float32", self.height * SEGMENT)
        visible = k.variable(0)
        with k.loop(0, rows) as row:
            visible.value = maximum(visible.value, lengths[row] - pages.start)
        keys = minimum(visible.value, SEGMENT)

        with k.loop(0, keys, PAGE) as at:
            page = Panels(pages.at(at, KEYS).view("int8"), self._score.layout.strides(0, 0))
            operands = Rows(queries, self.query_bytes), page, Rows(scores + at, 4 * SEGMENT)
            ahead = pages.ahead(at, keys, KEYS)
            columns = minimum(round_up(keys - at, k.wide), PAGE)
            self._score(k, Strip(*operands, rows, columns, self.size, ahead))
            self._finish_scores(k, scores + at, queries, rows, pages, at)
        with k.loop(0, rows) as row:
            own = minimum(lengths[row] - pages.start, SEGMENT)
            adjust(row, scores + row * SEGMENT, own)
            self.state(out, row).peak[0] = peak_of(scores + row * SEGMENT, own)
        # In a loop of its own, a short row's chain of dependent steps overlaps with the next's.
        with k.loop(0, rows) as row:
            own = minimum(lengths[row] - pages.start, SEGMENT)
            exponentiate(scores + row * SEGMENT, own, keys, self.state(out, row), self.exp_degree)
        self._sum_values(k, pages, scores, rows, keys, out)
        pages.upcoming.load(keys // PAGE * 2)

    def _finish_scores(
        self, k: Builder, sums: Pointer, queries: Pointer, rows: Value, pages: Pages, at: Value
    ) -> None:
        """Turn one page's sums into scores. In float32 they already are."""

    def _sum_values(
        self, k: Builder, pages: Pages, weights: Pointer, rows: Value, keys: Value, out: Pointer
    ) -> None:
        with k.blocks(0, round_up(keys, self.dot.depth), PAGE) as (at, depth):
            page = Panels(pages.at(at, VALUES).view("int8"), self._weigh.layout.strides(0, 0))
            operands = Rows(weights + at, self._weight_bytes), page, Rows(out, 4 * self.state_size)
            ahead = pages.ahead(at, keys, VALUES)
            self._weigh(k, Strip(*operands, rows, self.size, depth, ahead, accumulate=at))


class Int16Segment(Segment):
    """Both products in int16, on a cache of integers with a scale for each key and each value."""

    exp_degree = 4

    def __init__(self, isa: Isa, size: int, dtype: str) -> None:
        self._int16 = isa.int16_dot
        super().__init__(isa, size, self._int16, Format(dtype))

    def _finish_scores(
        self, k: Builder, sums: Pointer, queries: Pointer, rows: Value, pages: Pages, at: Value
    ) -> None:
        scales = scales_of(pages.at(at, KEYS), self.size)
        for line in range(0, PAGE, CACHE_LINE // 4):  # which `_sum_values` reads first
            (scales_of(pages.at(at, VALUES), self.size) + line).prefetch()
        with k.loop(0, rows) as row:
            finish = self.dot.finisher(queries + row * self.query_bytes)
            for column in range(0, PAGE, k.wide):
                place = sums + row * SEGMENT + column
                place.store(
                    finish(place.view("int32").load(k.wide)) * (scales + column).load(k.wide)
                )

    def _sum_values(
        self, k: Builder, pages: Pages, weights: Pointer, rows: Value, keys: Value, out: Pointer
    ) -> None:
        """The values' scales move into the weights. Those sum to INT16_NORM: nothing overflows."""
        stop, stride = round_up(keys, k.wide), self._weight_bytes
        scales, encoded = k.stack("float32", SEGMENT), k.stack("int8", self.height * stride)
        with k.blocks(0, keys, PAGE) as (at, count):
            source = scales_of(pages.at(at, VALUES), self.size)
            for column in range(
                0, PAGE, k.wide
            ):  # past the last key lies whatever was there before
                (scales + at + column).store((source + column).load(k.wide, count - column))

        with k.loop(0, rows) as row:

            def weight(at: Column) -> Value:
                own = weights + row * SEGMENT + at.position
                return own.load(k.wide) * (scales + at.position).load(k.wide)

            total = k.variable(k.value(0.0, "float32").splat(k.wide))
            with k.loop(0, stop, k.wide) as at:
                total.value += weight(Column(at))
            scale = total.value.across(operator.add) / INT16_NORM
            self._int16.quantize(k, Line(stop, weight), scale, encoded + row * stride)

        super()._sum_values(k, pages, encoded.view("int16"), rows, keys, out)
        with k.loop(0, rows) as row, k.loop(0, self.width, k.lanes) as at:
            sums = self.state(out, row).values + at
            sums.store(self.dot.finisher(encoded + row * stride)(sums.view("int32").load(k.lanes)))


def _sweep_scores(
    scores: Pointer, own: Value, keys: Value, body: Callable[[Pointer, Value], None]
) -> None:
    """Call `body(place, vector)` for a row's `keys` scores. Those past its `own` are -infinity."""
    k, lanes = scores.k, scores.k.wide
    whole = maximum(own, 0) & -lanes
    with k.loop(0, whole, lanes) as at:
        body(scores + at, (scores + at).load(lanes))
    with k.loop(whole, keys, lanes) as at:
        body(scores + at, k.mask(lanes, own - at).select((scores + at).load(lanes), -math.inf))


def peak_of(scores: Pointer, own: Value) -> Value:
    k = scores.k
    peaks = k.variable(k.value(LOWEST_PEAK, "float32").splat(k.wide))

    def compare(_: Pointer, vector: Value) -> None:
        peaks.value = maximum(peaks.value, vector)

    _sweep_scores(scores, own, own, compare)
    return peaks.value.across(maximum)


def exponentiate(scores: Pointer, own: Value, keys: Value, state: Softmax, degree: int) -> None:
    """Turn a row's first `own` scores into weights, and the rest of its `keys` into zeros."""
    k, peak = scores.k, state.peak[0]
    total = k.variable(k.value(0.0, "float32").splat(k.wide))

    def weigh(place: Pointer, vector: Value) -> None:
        weights = exp_of_negative(vector - peak, degree)
        place.store(weights)
        total.value += weights

    _sweep_scores(scores, own, keys, weigh)
    state.total[0] = total.value.across(operator.add)
