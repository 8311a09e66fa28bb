"""Finds the indices of a line's largest values. Of equal ones, the earlier comes first."""

import math
from typing import TYPE_CHECKING

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.values import Pointer, Value, ceil_div, maximum, minimum

if TYPE_CHECKING:
    from tilewright.backends.cpu.lines import Column, Line


def _outranks(new: Value, old: Value) -> Value:
    """Any number outranks NaN."""
    return ~(new <= old) & new.equals(new)


def _outranks_but_nan(new: Value, old: Value) -> Value:
    return ~(new <= old) & old.equals(old)


def largest(k: Builder, source: Line, is_nan_first: bool) -> Value:
    """The index of the first of the largest, with no branch. Each lane finds its own first."""
    outranks, lowest = (_outranks_but_nan, -math.inf) if is_nan_first else (_outranks, math.nan)
    lanes = k.vector(range(k.wide), "int32")
    best, places = k.variable(k.value(lowest, "float32").splat(k.wide)), k.variable(lanes)

    def compare(at: Column, vector: Value) -> None:
        wins = outranks(vector, best.value)
        if at.count is not None:
            wins &= k.mask(k.wide, at.count)
        best.value = wins.select(vector, best.value)
        places.value = wins.select(lanes + k.value(at.position).astype("int32"), places.value)

    source.sweep(k, compare)
    peak = best.value.across(lambda a, b: outranks(b, a).select(b, a))
    return outranks(peak.splat(k.wide), best.value).select(2**31 - 1, places.value).across(minimum)


def top(k: Builder, source: Line, count: int) -> Pointer:
    """An insertion sort that keeps only the best, and moves them a vector at a time."""
    width, lanes = k.lanes, k.stack("float32", k.wide)
    # A vector lies before the first, so that each has a neighbour. Nothing outranks that one.
    room = ceil_div(count, width) * width
    values, indices = (k.stack(dtype, width + room) + width for dtype in ("float32", "int32"))
    with k.loop(-width, room, width) as slot:
        (values + slot).store((slot < 0).select(k.zeros("float32") + math.inf, math.nan))
        (indices + slot).store(k.zeros("int32"))

    def insert(new: Value, position: Value) -> None:
        """The slots from `position` on are empty."""
        first = k.variable(minimum(position, count - 1) & -width)
        number = position.astype("int32")
        with k.repeat() as leave_if:
            slots = k.vector(range(width), "int32") + first.value.astype("int32")
            places = values + first.value, indices + first.value
            olds = [place.load(width) for place in places]
            aboves = [
                (place + -width).load(width).shuffle(range(width - 1, 2 * width - 1), old)
                for place, old in zip(places, olds, strict=True)
            ]
            yields = _outranks(new, olds[0]) | (slots >= number)
            moves = _outranks(new, aboves[0]) | (slots > number)
            for place, own, old, above in zip(places, (new, number), olds, aboves, strict=True):
                place.store(moves.select(above, yields.select(own, old)))
            leave_if(~moves.lane(0))
            first.value -= width

    def sift(at: Column, vector: Value) -> None:
        """Most vectors have nothing to insert."""
        enters = _outranks(vector, values[count - 1]) | k.mask(
            k.wide, maximum(count - at.position, 0)
        )
        waiting = k.variable(
            (enters if at.count is None else enters & k.mask(k.wide, at.count)).bits()
        )
        lanes.store(vector)
        with k.repeat() as leave_if:
            leave_if(waiting.value.equals(0))
            lane = k.call("llvm.cttz.i64", waiting.value, k.value(1, "bool"), returns=("int64", 1))
            waiting.value &= waiting.value - 1
            insert(lanes[lane], lane + at.position)

    source.sweep(k, sift)
    return indices
