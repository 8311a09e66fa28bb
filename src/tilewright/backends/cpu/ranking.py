"""Finds the indices of a line's largest values. Of equal ones, the earlier comes first."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.values import Int, Pointer, Value, minimum
from tilewright.ir.ops import lowest

if TYPE_CHECKING:
    from tilewright.backends.cpu.lines import Column, Line


def _outranks(new: Value, old: Value) -> Value:
    """Any number outranks NaN."""
    return ~(new <= old) & new.equals(new)


def _outranks_but_nan(new: Value, old: Value) -> Value:
    return ~(new <= old) & old.equals(old)


def largest(k: Builder, source: Line, dtype: str, is_nan_first: bool) -> Value:
    """The index of the first of the largest, with no branch. Each lane finds its own first."""
    outranks, least = (_outranks_but_nan, lowest(dtype)) if is_nan_first else (_outranks, math.nan)
    lanes = k.vector(range(k.wide), "int32")
    best, places = k.variable(k.value(least, dtype).splat(k.wide)), k.variable(lanes * 0)

    def compare(at: Column, vector: Value) -> None:
        wins = outranks(vector, best.value)
        if at.count is not None:
            wins &= k.mask(k.wide, at.count)
        best.value = wins.select(vector, best.value)
        places.value = wins.select(k.value(at.position).astype("int32"), places.value)

    source.sweep(k, compare)
    peak = best.value.across(lambda a, b: outranks(b, a).select(b, a))
    is_beaten = outranks(peak.splat(k.wide), best.value)
    return is_beaten.select(_INT32_MAX, places.value + lanes).across(minimum)


class _Kept(NamedTuple):
    """The candidates, in the line's order. A rank is an int32 that orders as the value does."""

    ranks: Pointer
    places: Pointer
    filled: Pointer  # how many there are
    least: Pointer  # a rank that enough of them reach
    block: int  # ranks that are compared at once


_NO_RANK, _NAN_RANK = -(2**31), 1 - 2**31  # padding, and then NaN, are below minus infinity
_INT32_MAX = 2**31 - 1
RUN = 160  # values that are sorted by counting, whose cost grows with their square


def top(k: Builder, source: Line, count: int) -> Pointer:
    """Gathers the values that beat the worst so far, and thins them out when its room is full."""
    assert isinstance(source.width, int)
    block = min(max(1 << (count - 1).bit_length(), 8), 32)
    room = min(4 * count + 32, source.width)
    size = room + k.wide + block  # the last vector may overrun the room, and a block follows it
    lanes = k.vector(range(k.wide), "int32")
    ranks, places, indices = (k.stack("int32", size) for _ in range(3))
    kept = _Kept(ranks, places, k.stack("int64", 1), k.stack("int64", 1), block)
    fresh, filled = k.stack("int32", k.wide), k.variable(0)
    worst = k.variable(k.value(math.nan, "float32"))

    def thin_out() -> None:
        kept.filled[0] = filled.value
        k.outline(_thin_out, kept, count)
        filled.value = kept.filled[0]
        worst.value = _in_order(kept.least[0].astype("int32")).view("float32")

    def sift(at: Column, vector: Value) -> None:
        def ranked() -> Value:
            return vector.equals(vector).select(_in_order((vector + 0.0).view("int32")), _NAN_RANK)

        first = k.value(at.position).astype("int32")
        enters = _outranks(vector, worst.value)
        enters = enters if at.count is None else enters & k.mask(k.wide, at.count)
        with k.either(k.value(at.position) < room) as (is_early, is_late):
            with is_early:
                (kept.ranks + filled.value).store(ranked())
                (kept.places + filled.value).store(lanes + first)
                filled.value += k.wide if at.count is None else at.count
            with is_late, k.when(enters.any()):
                with k.when(filled.value >= room):
                    thin_out()
                fresh.store(ranked())
                with _each_lane(enters) as lane:
                    kept.ranks[filled.value] = fresh[lane]
                    kept.places[filled.value] = first + lane.astype("int32")
                    filled.value += 1

    source.sweep(k, sift)
    if source.width > block:
        thin_out()
    kept.filled[0] = filled.value
    k.outline(_sort, kept, indices, size if count > 2 * RUN else 0)
    return indices


def _in_order(bits: Value) -> Value:
    """Turns floats' bits into integers that order as they do, and back."""
    return bits ^ (bits >> 31 & _INT32_MAX)


@contextmanager
def _each_lane(mask: Value) -> Iterator[Value]:
    k = mask.k
    waiting = k.variable(mask.bits())
    with k.repeat() as leave_if:
        leave_if(waiting.value.equals(0))
        yield k.call("llvm.cttz.i64", waiting.value, k.value(1, "bool"), returns=("int64", 1))
        waiting.value &= waiting.value - 1


def _end_with_no_rank(kept: _Kept) -> Value:
    """So that whole blocks can be read. Returns how many are kept."""
    filled = kept.filled[0]
    (kept.ranks + filled).store(filled.k.value(_NO_RANK, "int32").splat(kept.block))
    return filled


def _thin_out(k: Builder, kept: _Kept, count: int) -> None:
    """Keeps the best `count`, and a few more if that ends the bisection sooner."""
    filled, most = _end_with_no_rank(kept), max(count + count // 16, kept.block)
    low, reaching_low = k.variable(_NAN_RANK), k.variable(filled)
    high, reaching_high = k.variable(_INT32_MAX), k.variable(0)
    with k.repeat() as leave_if:
        leave_if((reaching_low.value <= most) | (high.value - low.value < 2))
        middle = low.value + high.value >> 1
        tally = k.variable(k.value(0, "int32").splat(kept.block))
        with k.loop(0, filled, kept.block) as first:
            is_above = (kept.ranks + first).load(kept.block) > (middle - 1).astype("int32")
            tally.value -= is_above.cast("sext", "int32")
        reaching = tally.value.across(operator.add).astype("int64")
        is_enough = reaching >= count
        low.value = is_enough.select(middle, low.value)
        high.value = is_enough.select(high.value, middle)
        reaching_low.value = is_enough.select(reaching, reaching_low.value)
        reaching_high.value = is_enough.select(reaching_high.value, reaching)

    least, taken = low.value.astype("int32"), k.variable(0)
    spare = k.variable(most - reaching_high.value)  # for those that tie with the least
    with (
        k.loop(0, filled, kept.block) as first,
        _each_lane((kept.ranks + first).load(kept.block) >= least) as lane,
    ):
        rank = kept.ranks[first + lane]
        kept.ranks[taken.value], kept.places[taken.value] = rank, kept.places[first + lane]
        spare.value -= rank.equals(least).select(1, 0)
        taken.value += (rank.equals(least) & (spare.value < 0)).select(0, 1)
    kept.filled[0], kept.least[0] = taken.value, low.value


def _sort(k: Builder, kept: _Kept, indices: Pointer, room: int) -> None:
    """With `room` for them all, runs are sorted and then merged."""
    filled = _end_with_no_rank(kept)
    if not room:
        with _placed(kept, k.value(0), filled) as (source, place):
            indices[place] = kept.places[source]
        return
    # A key has the rank, and then the index inverted, so that no two are equal.
    keys, spare = (k.variable(k.stack("int64", room).address) for _ in range(2))
    with k.blocks(0, filled, RUN) as (top, length), _placed(kept, top, top + length) as (old, new):
        rank, index = (each[old].astype("int64") for each in (kept.ranks, kept.places))
        k.pointer(keys.value, "int64")[new] = rank << 32 | _INT32_MAX - index
    width = k.variable(RUN)
    with k.repeat() as leave_if:
        runs, merged = (k.pointer(each.value, "int64") for each in (keys, spare))
        leave_if(width.value >= filled)
        with k.blocks(0, filled, 2 * width.value) as (top, length):
            _merge(runs + top, minimum(width.value, length), length, merged + top)
        keys.value, spare.value, width.value = merged.address, runs.address, 2 * width.value
    with k.loop(0, filled) as place:
        indices[place] = _INT32_MAX - k.pointer(keys.value, "int64")[place].astype("int32")


def _merge(keys: Pointer, middle: Value, length: Value, out: Pointer) -> None:
    """Two falling runs into one, with no branch. It may read one key past them."""
    k = keys.k
    left, right = k.variable(0), k.variable(middle)
    with k.loop(0, length) as place:
        a, b = keys[left.value], keys[right.value]
        is_left = (left.value < middle) & ((right.value >= length) | (a > b))
        out[place] = is_left.select(a, b)
        left.value += is_left.astype("int64")
        right.value += (~is_left).astype("int64")


@contextmanager
def _placed(kept: _Kept, top: Value, end: Value) -> Iterator[tuple[Value, Value]]:
    """Each of a run, and its place in order: the count of those before it needs no shuffle."""
    k = top.k
    lanes, counts = k.vector(range(kept.block), "int32"), k.stack("int32", kept.block)
    with k.blocks(top, end, kept.block) as (first, length):
        own, ahead = (kept.ranks + first).load(kept.block), k.variable(lanes * 0)

        def count(start: Int, stop: Int, wins_ties: Callable[[Value], Value | int]) -> None:
            with k.loop(start, stop) as other:
                ahead.value -= (own - wins_ties(other) < kept.ranks[other]).cast("sext", "int32")

        def is_earlier(other: Value) -> Value:
            return (lanes > (other - first).astype("int32")).cast("zext", "int32")

        count(top, first, lambda other: 1)
        count(first, first + length, is_earlier)
        count(first + length, end, lambda other: 0)
        counts.store(ahead.value)
        with k.loop(0, length) as lane:
            yield first + lane, top + counts[lane].astype("int64")
