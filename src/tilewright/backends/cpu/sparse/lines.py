"""The inner loops: a run of sparse lines against one panel of dense columns."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from typing import NamedTuple

from llvmlite import ir

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.frame import STATUS
from tilewright.backends.cpu.matmul.job import View
from tilewright.backends.cpu.matmul.staging import LANE_BYTES
from tilewright.backends.cpu.sparse.job import BAD_INDEX, BAD_START, Call, SparseJob, Variant
from tilewright.backends.cpu.values import BITS, Int, Pointer, Value, item_bytes, minimum

CHAINS = 8  # independent sums that keep two FMA units of latency four busy
UNROLL = 8  # weights in an iteration, and at most as many columns of a block

Operands = tuple[dict[int, Value], dict[int, Value]]
"""Weights by their row in the strip, and indexed vectors by their offset in the panel."""


class Term(NamedTuple):
    """A column of a block, from the strip's first row down, and the indexed row that it meets."""

    weights: Pointer
    indexed: Pointer


class LineLoops:
    """Emits the loops for one width of panel. The register tile is a strip of held rows."""

    def __init__(
        self, k: Builder, variant: Variant, width: int, call: Call, job: SparseJob, indexed: View
    ) -> None:
        self.k, self.variant, self.width, self.call = k, variant, width, call
        self.starts = k.pointer(call.starts, variant.index_type)
        self.indices = k.pointer(call.indices, variant.index_type)
        self.values = k.pointer(call.values, variant.value_type)
        self.capacity = job.capacity
        largest = (1 << BITS[variant.index_type] - 1) - 1
        self.limit = minimum(job.indexed, largest).astype(variant.index_type)
        item = item_bytes(variant.sum_type)
        is_packed = variant.scatters or width == 1
        self.indexed = View(indexed.start, width * item if is_packed else indexed.row_stride, item)
        # With a single column, a vector runs along the block's row instead of the panel's.
        self.depth = math.gcd(variant.block[1], variant.lanes) if width == 1 else 1
        self.lanes = min(width, variant.lanes) * self.depth
        self.offsets = range(0, width, self.lanes)
        # Lone entries are bound by loads, so the weights of a few neighbours share one.
        self.bundle = LANE_BYTES // item if variant.block == (1, 1) else 1

    def emit(self, first: Value, count: Value, held: Pointer) -> None:
        k, rows = self.k, self.variant.block[0]
        height = min(rows, self.variant.tile_vectors // len(self.offsets))
        strip = self._scatter if self.variant.scatters else self._gather
        with k.loop(0, count) as line:
            start, stop = (self.starts[first + line + end].astype("int64") for end in (0, 1))
            self._fail_if((start < 0) | (stop < start) | (stop > self.capacity), BAD_START)
            own, whole = held + line * (rows * self.width), rows - rows % height
            with _steps(k, whole, height) as row:
                strip(start, stop, row, height, own + row * self.width)
            if whole < rows:
                strip(start, stop, whole, rows - whole, own + whole * self.width)

    def _gather(self, start: Value, stop: Value, row: Int, height: int, held: Pointer) -> None:
        """Add the line's terms to the held sums."""
        # A single column fills its vectors with a few short rows of a block, or a few lone entries.
        is_short = self.width == 1 and self.depth == self.variant.block[1]
        span = math.gcd(height, self.variant.lanes // self.depth) if is_short else 1
        joins = self.bundle if self.width == 1 else 1
        tile = list(product(range(0, height, span), self.offsets))
        zero = self.k.value(0, held.dtype).splat(self.lanes * span * joins)
        copies = max(CHAINS // (len(tile) * joins), 1)
        sums = [{place: self.k.variable(zero) for place in tile} for _ in range(copies)]

        def add(terms: list[Term]) -> None:
            operands = self._joined(terms) if joins > 1 else self._operands(terms, height, span)
            for serial, (weights, dense) in enumerate(operands):
                for (i, offset), total in sums[serial % copies].items():
                    vector = _tiled(dense[offset], zero.lanes)
                    total.value = weights[i].fma(vector, total.value)

        self._walk(start, stop, row, height, add)
        for i, offset in tile:
            totals = [copy[i, offset].value for copy in sums]
            while len(totals) > 1:
                totals.append(totals.pop(0) + totals.pop(0))
            total = _folded(totals[0], span) if self.width == 1 else totals[0]
            target = held + (i * self.width + offset)
            target.store(target.load(total.lanes) + total)

    def _scatter(self, start: Value, stop: Value, row: Int, height: int, held: Pointer) -> None:
        """Add multiples of the held dense rows to the indexed sums."""
        dense = {
            (i, offset): (held + (i * self.width + offset)).load(self.lanes // self.depth)
            for i, offset in product(range(height), self.offsets)
        }

        def add(terms: list[Term]) -> None:
            # Each term's sums are loaded after the last one's are stored: indices may repeat.
            for term, (weights, sums) in zip(terms, self._operands(terms, height), strict=True):
                for (i, offset), vector in dense.items():
                    sums[offset] = weights[i].fma(vector, sums[offset])
                for offset, total in sums.items():
                    (term.indexed + offset).store(total)

        self._walk(start, stop, row, height, add)

    def _operands(self, terms: list[Term], height: int, span: int = 1) -> Iterator[Operands]:
        """Each term's, with `span` rows of weights in a vector."""
        bundle = self.bundle if min(len(terms), self.lanes) > 1 else 1
        for serial, term in enumerate(terms):
            place = serial % bundle
            if bundle == 1:
                rows = {i: term.weights + i * self.variant.block[1] for i in range(0, height, span)}
                weights = {i: self._load(row, span * self.depth) for i, row in rows.items()}
            else:
                if place == 0:
                    shared = self._repeated(term.weights)
                weights = {0: shared.shuffle([n - n % bundle + place for n in range(self.lanes)])}
            yield weights, {at: (term.indexed + at).load(self.lanes) for at in self.offsets}

    def _joined(self, terms: list[Term]) -> Iterator[Operands]:
        """Like `_operands`, with a bundle of terms in each vector. One alone is padded."""
        lanes = self.bundle
        for first in range(0, len(terms), lanes):
            some = terms[first : first + lanes]
            weights = self._load(some[0].weights, len(some))
            dense = _vector([term.indexed.load() for term in some], lanes)
            yield {0: weights if len(some) == lanes else _vector([weights], lanes)}, {0: dense}

    def _repeated(self, weights: Pointer) -> Value:
        """A bundle in every 16 bytes of a vector, from where a cheap shuffle spreads each one."""
        vector = _tiled(self._load(weights, self.bundle), max(self.lanes, self.bundle))
        # LLVM would turn each shuffle back into a load: right for AVX-512, 15% slower for AVX2.
        is_avx2 = "avx2" in self.k.isa.features and self.k.lanes == 8
        return vector.pinned() if is_avx2 else vector

    def _load(self, weights: Pointer, count: int) -> Value:
        return weights.load(count).astype(self.variant.sum_type)

    def _walk(
        self, start: Value, stop: Value, row: Int, height: int, add: Callable[[list[Term]], None]
    ) -> None:
        """Pass every term of a line to `add`, an iteration's worth at a time."""
        k, (rows, columns), depth = self.k, self.variant.block, self.depth
        unroll = max(n for n in range(1, UNROLL + 1) if columns // depth % n == 0)

        def visit(first: Value, count: int) -> None:
            self._fail_if(_any_outside((self.indices + first).load(count), self.limit), BAD_INDEX)
            entries = [first + n for n in range(count)]
            indices = [self.indices[entry].astype("int64") for entry in entries]
            with _steps(k, columns, unroll * depth) as left:
                add(
                    [
                        Term(
                            self.values + ((entry * rows + row) * columns + column),
                            self.indexed.moved(index * columns, 0).at(column, 0),
                        )
                        for entry, index in zip(entries, indices, strict=True)
                        for column in (left + n * depth for n in range(unroll))
                    ]
                )

        group = 1 << max(UNROLL // (unroll * height), 1).bit_length() - 1
        rest = stop - (stop - start) % group
        with k.loop(start, rest, group) as entry:
            visit(entry, group)
        if group > 1:
            with k.loop(rest, stop) as entry:
                visit(entry, 1)

    def _fail_if(self, condition: Value, status: int) -> None:
        with self.k.when(condition):
            (self.call.words + STATUS).atomic("xchg", status)
            self.k.llvm.ret(self.k.value(0).raw)


def _steps(k: Builder, stop: int, step: int) -> AbstractContextManager[Int]:
    """A loop from zero, or none where one step does: LLVM's few passes would leave it in."""
    return k.loop(0, stop, step) if step < stop else nullcontext(0)


def _any_outside(indices: Value, limit: Value) -> Value:
    """One unsigned comparison, to which a negative index is huge."""
    llvm, bits = indices.k.llvm, ir.IntType(indices.lanes)
    outside = llvm.icmp_unsigned(">=", indices.raw, limit.splat(indices.lanes).raw)
    return Value(indices.k, llvm.icmp_unsigned("!=", llvm.bitcast(outside, bits), bits(0)), "bool")


def _vector(scalars: list[Value], lanes: int) -> Value:
    """Lanes beyond the scalars are zero."""
    vector = scalars[0].k.value(0, scalars[0].dtype).splat(lanes)
    for lane, scalar in enumerate(scalars):
        order = [lanes if each == lane else each for each in range(lanes)]
        vector = vector.shuffle(order, scalar.splat(lanes))
    return vector


def _tiled(value: Value, lanes: int) -> Value:
    if value.lanes in (1, lanes):
        return value.splat(lanes)
    return value.shuffle([lane % value.lanes for lane in range(lanes)])


def _folded(value: Value, lanes: int) -> Value:
    """Sums of neighbouring lanes, until so many are left."""
    if lanes == 1 < value.lanes:
        return value.across(Value.__add__)
    while value.lanes > lanes:
        even, odd = (value.shuffle(range(first, value.lanes, 2)) for first in (0, 1))
        value = even + odd
    return value
