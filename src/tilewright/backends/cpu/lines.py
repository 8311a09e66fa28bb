"""Generates code for fused expressions, one line (a run along the last axis) at a time.

`Lines.line(node, index)` emits what a line needs once, such as addresses and reductions, and
returns a function that emits one vector of it. Whole kernels, prologues and epilogues all use it.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

from tilewright.backends.cpu import ranking
from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.elementwise import ELEMENTWISE, nan_maximum
from tilewright.backends.cpu.frame import Frame
from tilewright.backends.cpu.hadamard import rotate_line
from tilewright.backends.cpu.values import (
    Int,
    Pointer,
    Value,
    ceil_div,
    from_lanes,
    maximum,
    minimum,
)
from tilewright.backends.faults import BAD_INDEX
from tilewright.compiler.fusion import LONG_REDUCTION
from tilewright.compiler.strides import broadcast_index, offset_at, padding_of
from tilewright.ir.graph import Node
from tilewright.ir.ops import REDUCTIONS, Kind, lowest
from tilewright.ir.types import known

Index = tuple[Int, ...]
KEPT_WIDTH = 8192  # of a line that is kept on the stack, and not computed twice
PRODUCT_BLOCK = 4096  # terms of a long product that are summed in float32
SHUFFLED_STRIDE = 4  # up to which loading the gaps too is faster than gathering
TILE_ELEMENTS = 8192  # a few microseconds of work: less is not worth a second thread


@dataclass(frozen=True, eq=False)
class Column:
    """Where one vector starts in its line."""

    position: Int
    count: Int | None = None  # of lanes in use, where the vector is not full
    piece: int = 0  # where the piece that holds it starts


@dataclass(frozen=True)
class Line:
    width: Int
    read: Callable[[Column], Value]  # gives a scalar where the line is one element wide
    cuts: frozenset[int] = frozenset()  # where concatenated pieces meet; no vector may cross one
    dense: Pointer | None = None  # where it already lies, if that is known

    def sweep(self, k: Builder, body: Callable[[Column, Value], None]) -> None:
        """Call `body` for each vector of the line, from left to right."""
        starts = [0, *sorted(self.cuts)]
        for start, stop in zip(starts, [*starts[1:], self.width], strict=True):

            def visit(position: Int, count: Int | None, piece: int = start) -> None:
                column = Column(position, count, piece)
                body(column, self.read(column).splat(k.wide))

            k.sweep(start, stop, k.wide, visit)

    def store(self, target: Pointer) -> None:
        self.sweep(target.k, lambda at, value: (target + at.position).store(value, at.count))

    def store_part(self, target: Pointer, start: Int, length: Int) -> None:
        self.part(start, length).store(target + start)

    def part(self, start: Int, length: Int) -> Line:
        """Some columns of a line that has no cuts."""
        return Line(length, lambda at: self.read(Column(start + at.position, at.count)))

    def astype(self, dtype: str) -> Line:
        return Line(self.width, lambda at: self.read(at).astype(dtype), self.cuts)


def memory_line(source: Pointer, width: Int, stride: Int = 1) -> Line:
    if width == 1:
        value = source.load()
        return Line(1, lambda at: value)
    return Line(width, lambda at: _vector(source + at.position * stride, stride, at.count))


def _vector(first: Pointer, stride: Int, count: Int | None) -> Value:
    lanes = first.k.wide
    if stride == 1:
        return first.load(lanes, count)
    if count is None and isinstance(stride, int) and 0 < abs(stride) <= SHUFFLED_STRIDE:
        offsets = range(0, lanes * stride, stride)
        low, high = min(offsets), max(offsets)
        return (first + low).load(high - low + 1).shuffle([each - low for each in offsets])
    return first.gather(stride, lanes, count)


def narrow(k: Builder, widths: Sequence[Int]) -> None:
    """Use no wider vectors than these lines need. Idle lanes cost a reduction as much as any."""
    while k.wide > 4 and all(isinstance(size, int) and size <= k.wide // 2 for size in widths):
        k.wide //= 2


class Reducer:
    """A sum, a product or a maximum."""

    def __init__(self, frame: Frame, node: Node) -> None:
        k, (source,) = frame.k, node.operands
        self.k, self._op, self._one = k, node.op, None
        self._is_dot = "is_product" in node.attributes
        dtype = self.dtype_of(node)
        self.neutral = k.value({"sum": 0, "prod": 1, "max": lowest(dtype)}[node.op], dtype)
        is_bare = source in frame.stored or source.kind is Kind.VIEW
        # Widening takes longer than most expressions. Their terms have been rounded already, so
        # little is lost if a few are combined first, and the error still does not grow with length.
        # A norm's input is an addition or comes from another rank, and must give the same bits.
        is_exempt = source.op == "copy" or (node.op, source.op) == ("sum", "add")
        is_computed = source.kind is Kind.ELEMENTWISE and not is_exempt
        self._is_rounded = source.type.dtype == "float32" and (self._is_dot or is_computed)
        if node.op == "sum" and dtype == "float64" and k.isa.fma and is_bare:
            # Widening keeps the adders of AMD's cores busy, so a bare sum goes to the multipliers,
            # as x * 1 + total. If LLVM saw the one, it would turn that back into an addition.
            self._one = k.value(1.0, "float64").view("int64").pinned().view("float64")

    @staticmethod
    def dtype_of(node: Node) -> str:
        """In float64 errors do not add up. A short dot product is summed as in a GEMM."""
        length = node.operands[0].type.shape[-1]
        is_short = isinstance(length, int) and length < LONG_REDUCTION
        is_plain = node.op == "max" or (is_short and "is_product" in node.attributes)
        return node.type.dtype if is_plain or node.type.dtype != "float32" else "float64"

    def combine(self, total: Value, value: Value) -> Value:
        if self._op == "max":
            return nan_maximum(total, value)
        if self._op == "prod":
            return total.astype("float64") * value.astype("float64")
        if total.dtype == value.dtype and (self._is_rounded or total.dtype == "int64"):
            return total + value
        is_widened = "float32" in (total.dtype, value.dtype)
        total, value = total.astype("float64"), value.astype("float64")
        if is_widened and self._one is not None:
            return value.fma(self._one, total)
        return total + value

    def across(self, lines: Sequence[Line]) -> Line:
        """Column by column, for lines of one width that have no cuts."""
        combined = Line(
            lines[0].width, lambda at: reduce(self.combine, [line.read(at) for line in lines])
        )
        return combined if self._is_rounded else combined.astype(self.neutral.dtype)

    def along(self, *lines: Line) -> list[Value]:
        """Each line's total. They are alike in width and cuts, and are read side by side."""
        k, neutral = self.k, self.neutral
        if self._op == "prod":
            return list(map(self._rescued, lines, self._totals(lines, neutral), strict=True))
        if not (self._is_dot and neutral.dtype == "float64") or lines[0].cuts:
            return self._totals(lines, neutral)
        # Widening every term of a product would take longer than reading it.
        totals = [k.variable(neutral) for _ in lines]
        with k.blocks(0, lines[0].width, PRODUCT_BLOCK) as block:
            pieces = [line.part(*block) for line in lines]
            for total, more in zip(
                totals, self._totals(pieces, k.value(0.0, "float32")), strict=True
            ):
                total.value += more.astype("float64")
        return [total.value for total in totals]

    def _rescued(self, line: Line, product: Value) -> Value:
        """A lane may leave the range where a loop would not, as on 2, 0.5, 2, 0.5 and so on.

        That shows in the result, and then the line is multiplied again, in order.
        """
        k, total = self.k, self.k.variable(product)

        def multiply(at: Column, value: Value) -> None:
            value = _padded_with(self.neutral, value, at).astype("float64")
            lanes = [value.lane(lane) for lane in range(value.lanes)]
            for four in itertools.batched(lanes, 4, strict=True):  # which stay in float64's range
                total.value *= reduce(operator.mul, four)

        with k.when(~((abs(product) > 0) & (abs(product) < math.inf))):
            total.value = self.neutral
            line.sweep(k, multiply)
        return total.value

    def _pairing(self, neutral: Value) -> Callable[[Value, Value], Value] | None:
        """What joins a vector's halves before they are widened."""
        if not (self._is_rounded and neutral.dtype == "float64" and self.k.wide > self.k.lanes):
            return None
        if self._op == "sum":
            return operator.add
        # A denormal pair has lost digits, which `_rescued` sees only if it is flushed to zero.
        return operator.mul if self.k.isa.architecture == "x86_64" else None

    def _totals(self, lines: Sequence[Line], neutral: Value) -> list[Value]:
        k, pair = self.k, self._pairing(neutral)
        lanes = k.wide // 2 if pair else k.wide
        totals = [k.variable(neutral.splat(lanes)) for _ in lines]

        def add(at: Column, first: Value) -> None:
            values = first, *(line.read(at).splat(k.wide) for line in lines[1:])
            for total, value in zip(totals, values, strict=True):
                value = _padded_with(neutral, value, at)
                if pair:
                    value = pair(value.shuffle(range(lanes)), value.shuffle(range(lanes, k.wide)))
                total.value = self.combine(total.value, value)

        lines[0].sweep(k, add)
        return [total.value.across(self.combine) for total in totals]


def _padded_with(neutral: Value, value: Value, at: Column) -> Value:
    if at.count is None:
        return value
    return value.k.mask(value.lanes, at.count).select(value, neutral.astype(value.dtype))


class Lines:
    """Emits each line once. Make a new one wherever earlier code might not have run."""

    def __init__(self, frame: Frame, given: dict[Node, Line] | None = None) -> None:
        self.frame, self.k = frame, frame.k
        self._given = given or {}
        self._emitted: dict[tuple[Node, Index], Line] = {}
        self.parked: dict[Node, Pointer] = {}  # where a line can wait that the stack cannot hold

    def line(self, node: Node, index: Index) -> Line:
        """The line of `node` at an index into its other axes, under the rules of broadcasting."""
        if node in self._given:
            return self._given[node]
        index = broadcast_index(index, node.type.shape[:-1])
        if (node, index) not in self._emitted:
            self._emitted[node, index] = self._emit(node, index)
        return self._emitted[node, index]

    def result(self, index: Index, start: Int) -> Line:
        """The line of the kernel's root, which lies at `start`. Reading it stores the extras."""
        kernel, k = self.frame.kernel, self.k
        root, *extras = (self.line(node, index) for node in kernel.writes)

        def read(at: Column) -> Value:
            # All are computed first, since one may overwrite what another reads.
            value, *others = (line.read(at) for line in (root, *extras))
            for node, other in zip(kernel.extras, others, strict=True):
                (self.frame.outs[node] + start + at.position).store(other.splat(k.wide), at.count)
            return value

        return replace(root, read=read) if extras else root

    def element(self, node: Node, index: Index) -> Value:
        """One element of a value in memory, under the same rules."""
        return self.frame.memory(node).at(*broadcast_index(index, node.type.shape)).load()

    def width(self, node: Node) -> Int:
        return (self.frame.shape(node) or [1])[-1]

    def _emit(self, node: Node, index: Index) -> Line:
        width = self.width(node)
        if node.kind is Kind.LITERAL:
            literal = self.frame.literal(node)
            return Line(1, lambda at: literal)
        if node.kind is Kind.VIEW or node in self.frame.stored:
            memory = self.frame.memory(node)
            start, stride = memory.at(*index), (memory.strides or [1])[-1]
            return self._padded(node, index, width, start, stride) or memory_line(
                start, width, stride
            )
        if node.kind is Kind.ELEMENTWISE:
            return self._elementwise(node, index, width)
        emit = {
            "concat": self._concat,
            "take": self._take,
            "take_along": self._take_along,
            "arange": self._arange,
            "hadamard": self._hadamard,
            **dict.fromkeys(REDUCTIONS, self._reduce),
            "top_indices": self._top,
        }
        return emit[node.op](node, index, width)

    def _padded(
        self, node: Node, index: Index, width: Int, start: Pointer, stride: Int
    ) -> Line | None:
        k, (bounds, fill) = self.k, padding_of(node, self.frame.sizes)
        if not bounds:
            return None
        low, high, is_cut = k.value(0), k.value(width), False  # the columns that are no padding
        for offset, strides, limit in bounds:
            first, step = k.value(offset + offset_at(index, strides)), strides[-1]
            if step == 0 or width == 1:
                high = ((first >= 0) & (first < limit)).select(high, 0)
                continue
            first, is_cut = first if step > 0 else limit - 1 - first, True
            low = maximum(low, ceil_div(maximum(-first, 0), abs(step)))
            high = minimum(high, ceil_div(maximum(limit - first, 0), abs(step)))

        def load(at: Column) -> Value:
            """Branches, since a masked load from an unmapped page takes hundreds of cycles."""
            place = start + at.position * stride
            stop = at.position + (k.wide if at.count is None else at.count)
            value = k.variable(padding.splat(k.wide))
            with k.when(is_inside := (low <= at.position) & (high >= stop)):
                value.value = _vector(place, stride, at.count)
            if is_cut:
                first, last = maximum(low, at.position), minimum(high, stop)
                with k.when(~is_inside & (first < last)):
                    mask = k.mask(k.wide, last - at.position) & ~k.mask(k.wide, first - at.position)
                    own = (
                        place.load_where(mask) if stride == 1 else place.gather_where(stride, mask)
                    )
                    value.value = mask.select(own, padding)
            return value.value

        padding = k.value(fill or 0, start.dtype)
        if width != 1:
            return Line(width, lru_cache(maxsize=1)(load))
        element = k.variable(padding)
        with k.when(high > 0):
            element.value = start.load()
        value = element.value
        return Line(1, lambda at: value)

    def _arange(self, node: Node, index: Index, width: Int) -> Line:
        k = self.k
        if width == 1:
            return Line(1, lambda at: k.value(0, "int32"))
        lanes = k.vector(range(k.wide), "int32")
        return Line(width, lambda at: lanes + k.value(at.position).astype("int32"))

    def _elementwise(self, node: Node, index: Index, width: Int) -> Line:
        operands = [self.line(operand, index) for operand in node.operands]

        @lru_cache(maxsize=1)  # a value with several users is computed once per vector
        def read(at: Column) -> Value:
            return ELEMENTWISE[node.op](*[line.read(at) for line in operands], **node.attributes)

        if width == 1:
            value = read(Column(0))
            return Line(1, lambda at: value)
        line = Line(width, read, frozenset().union(*(line.cuts for line in operands)))
        if node in self.frame.kernel.reread and isinstance(width, int) and width <= KEPT_WIDTH:
            # Whole vectors, since a load cannot take its lanes from several pending stores.
            kept = self.k.stack("float32", width + self.k.wide)
            line.sweep(self.k, lambda at, value: (kept + at.position).store(value))
            return memory_line(kept, width)
        if place := self.parked.get(node):
            line.store(place)
            return memory_line(place, width)
        return line

    def _concat(self, node: Node, index: Index, width: Int) -> Line:
        parts = [part for part in node.operands if part.type.shape[-1]] or [node.operands[0]]
        lines = [self.line(part, index) for part in parts]
        widths = known(*(part.type.shape[-1] for part in parts))
        pieces = dict(zip(itertools.accumulate(widths, initial=0), lines, strict=False))

        def read(at: Column) -> Value:
            start = max(start for start in pieces if start <= at.piece)
            return pieces[start].read(Column(at.position - start, at.count, at.piece - start))

        cuts = {start + cut for start, line in pieces.items() for cut in (0, *line.cuts)}
        return Line(width, read, frozenset(cuts - {0}))

    def _take(self, node: Node, index: Index, width: Int) -> Line:
        table, indices = node.operands
        rank = len(indices.type.shape)
        row = self.element(indices, index[:rank])
        row = self.frame.check_index(row, self.frame.shape(table)[0], BAD_INDEX)
        return self.line(table, (row, *index[rank:]))

    def _take_along(self, node: Node, index: Index, width: Int) -> Line:
        """Lane by lane. A gather instruction is no faster, and on some processors far slower."""
        k, (table, indices) = self.k, node.operands

        def element(position: Int) -> Value:
            column = self.element(indices, (*index, position))
            column = self.frame.check_index(column, self.width(table), BAD_INDEX)
            return self.element(table, (*index, column))

        @lru_cache(maxsize=1)
        def read(at: Column) -> Value:
            lanes = [i if at.count is None else minimum(i, at.count - 1) for i in range(k.wide)]
            return from_lanes([element(at.position + lane) for lane in lanes])

        if width == 1:
            value = element(0)
            return Line(1, lambda at: value)
        return Line(width, read)

    def _reduce(self, node: Node, index: Index, width: Int) -> Line:
        """Along the last axis. Along any other, a reduction is a kernel of its own."""
        source = self.line(node.operands[0], index)
        result = Reducer(self.frame, node).along(source)[0].astype(node.type.dtype)
        return Line(1, lambda at: result)

    def _top(self, node: Node, index: Index, width: Int) -> Line:
        source, count = self.line(node.operands[0], index), node.attributes["count"]
        if count == 1:
            dtype = node.operands[0].type.dtype
            place = ranking.largest(self.k, source, dtype, "is_nan_first" in node.attributes)
            return Line(1, lambda at: place)
        return memory_line(ranking.top(self.k, source, count), count)

    def _hadamard(self, node: Node, index: Index, width: Int) -> Line:
        k, source = self.k, self.line(node.operands[0], index)
        assert isinstance(width, int) and isinstance(source.width, int)
        buffer = k.stack("float32", width)
        source.store(buffer)
        zero = k.value(0.0, "float32")
        Line(width - source.width, lambda at: zero).store(buffer + source.width)
        rotate_line(buffer, buffer, width)
        return replace(memory_line(buffer, width), dense=buffer)
