"""Finds the indices of a line's largest values. Of equal ones, the earlier comes first."""

import math
from typing import TYPE_CHECKING

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.values import Pointer, Value, maximum, minimum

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
    """Gathers the values that beat the worst so far, and sorts them when its room is full."""
    assert isinstance(source.width, int)
    wanted = min(count + count // 2 + 4, source.width)
    size = max(1 << (wanted - 1).bit_length(), 2 * k.lanes_of("float64"))
    keys, fresh = k.stack("int64", size), k.stack("int64", k.wide)
    filled, worst = k.variable(0), k.variable(k.value(math.nan, "float32"))
    is_open = k.variable(k.value(1, "bool"))  # even to NaN, until the first sorting

    def keep_the_best() -> None:
        (keys + filled.value).clear(size - filled.value)
        k.outline(_sort, keys.view("float64"), size)
        filled.value, worst.value, is_open.value = count, _value_of(keys[count - 1]), 0

    def sift(at: Column, vector: Value) -> None:
        enters = _outranks(vector, worst.value) | is_open.value
        enters = enters if at.count is None else enters & k.mask(k.wide, at.count)
        waiting = k.variable(enters.bits())
        with k.when(~waiting.value.equals(0)):
            fresh.store(_key(vector, k.vector(range(k.wide), "int64") + at.position))
            with k.repeat() as leave_if:
                with k.when(filled.value.equals(size)):
                    keep_the_best()
                lane = k.call(
                    "llvm.cttz.i64", waiting.value, k.value(1, "bool"), returns=("int64", 1)
                )
                keys[filled.value] = fresh[lane]
                filled.value += 1
                waiting.value &= waiting.value - 1
                leave_if(waiting.value.equals(0))

    source.sweep(k, sift)
    keep_the_best()
    indices = k.stack("int32", count)
    with k.loop(0, count) as place:
        indices[place] = (~keys[place] & _LAST_INDEX).astype("int32")
    return indices


# A key is a value's rank above its index's complement. As a float64 it is positive and normal, so
# two instructions order a pair, where AVX2's integers would take three.
_LAST_INDEX, _OFFSET = 2**31 - 1, 2**62 + 2**52


def _key(value: Value, index: Value) -> Value:
    rank = value.equals(value).select(_in_order((value + 0.0).view("int32")), -(2**31))
    return (rank.astype("int64") << 31) + (_LAST_INDEX - index) + _OFFSET


def _value_of(key: Value) -> Value:
    return _in_order((key - _OFFSET >> 31).astype("int32")).view("float32")


def _in_order(bits: Value) -> Value:
    """Turns floats' bits into integers that order as they do, and back."""
    return bits ^ (bits >> 31 & _LAST_INDEX)


def _sort(k: Builder, keys: Pointer, size: int) -> None:
    """Batcher's bitonic network, largest first. Each round merges runs that go opposite ways."""
    width = k.lanes_of("float64")
    lanes = k.vector(range(width), "int64")
    for run in (1 << bit for bit in range(1, size.bit_length())):
        distance = k.variable(run // 2)
        with k.repeat() as leave_if:
            leave_if((apart := distance.value) < width)
            with k.loop(0, size // 2, width) as number:
                first = number + (number & -apart)
                high = keys + (first & run).equals(0).select(first, first + apart)
                low = keys + (first & run).equals(0).select(first + apart, first)
                a, b = high.load(width), low.load(width)
                high.store(maximum(a, b))
                low.store(minimum(a, b))
            distance.value = apart // 2
        with k.loop(0, size, width) as first:
            own, falls = (keys + first).load(width), ((lanes + first) & run).equals(0)
            for near in (1 << bit for bit in reversed(range(min(run, width).bit_length() - 1))):
                other = own.shuffle([lane ^ near for lane in range(width)])
                is_low = (lanes & near).equals(0) ^ falls
                own = is_low.select(minimum(own, other), maximum(own, other))
            (keys + first).store(own)
