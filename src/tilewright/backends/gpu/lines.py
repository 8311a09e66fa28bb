"""Generates Triton for fused expressions, on a tile of lines (runs along the last axis).

As on the CPU, `Lines.line(node, index)` emits what the lines need once, such as addresses and
reductions, and returns a function that emits some of their columns. An index is a column vector,
[rows, 1], and a column is a row vector. A template gives the rows that are not `live` a harmless
index, so only columns need masks.

A generated function finds its buffers in a `context`: the status word, the kernel's result, what
it reads, its extras, its named sizes, and for routed rows their order.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from tilewright.backends.faults import BAD_INDEX
from tilewright.backends.gpu.elementwise import ELEMENTWISE
from tilewright.backends.gpu.launch import power_of_two
from tilewright.backends.gpu.source import Expr, Int, Source, define
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.strides import (
    broadcast_index,
    dense_strides,
    extents,
    offset_at,
    padding_of,
    unravel,
    view_of,
)
from tilewright.ir.graph import Node
from tilewright.ir.ops import HADAMARD_BLOCK, REDUCTIONS, Kind
from tilewright.ir.types import known

Index = tuple[Int, ...]
SWEEP_ELEMENTS = 8192  # in the tile of a reduction
NAMED_SWEEP = 1024  # columns, where the width is not known
STATUS, OUT, ORDER = "context[0]", "context[1]", "context[-1]"
ROW, LIVE = Expr("row"), Expr("live")
_LOWEST_KEY, _HIGHEST_KEY = -(2**63) + 1, 2**63 - 1


def size_names(kernel: Kernel) -> list[str]:
    nodes = kernel.reads + kernel.nodes
    sizes = [size for node in nodes for size in node.type.shape if isinstance(size, str)]
    return list(dict.fromkeys(sizes + [n.attributes["name"] for n in nodes if n.op == "size"]))


@dataclass(frozen=True, eq=False)
class Columns:
    position: Expr
    inside: Expr


GIVEN_COLUMNS = Columns(Expr("column"), Expr("inside"))


class Line(NamedTuple):
    width: Int
    read: Callable[[Columns], Expr]  # emits nothing where the line is one element wide


def _single(value: Expr) -> Line:
    return Line(1, lambda at: value)


class Reader(NamedTuple):
    """`line = start(context, row, live)`, and then `read(context, line, column, inside)`."""

    start: Any
    read: Any


class Lines:
    """Writes the functions for one value of a kernel, on tiles of so many `rows`."""

    def __init__(self, kernel: Kernel, rows: int, given: dict[Node, str] | None = None) -> None:
        self.kernel, self.rows, self.source = kernel, rows, Source()
        self._given = {node: Expr(name) for node, name in (given or {}).items()}
        self._buffers = {node: f"context[{2 + i}]" for i, node in enumerate(kernel.reads)}
        self._emitted: dict[tuple[Node, str], Line] = {}
        self.sizes = {
            name: self.source.let(f"numbers.size(context[{slot}]).to(tl.int64)", "size")
            for slot, name in enumerate(size_names(kernel), 2 + len(kernel.reads + kernel.extras))
        }

    def shape(self, node: Node) -> list[Int]:
        return extents(node.type.shape, self.sizes)

    def row_index(self, node: Node, is_routed: bool = False) -> Index:
        """From the flat `row`, which for routed rows is a place in their sorted order."""
        row = self.source.let(f"tl.load({ORDER} + row, live, 0).to(tl.int64)") if is_routed else ROW
        index = unravel(row, self.shape(node)[:-1])
        return tuple(self.source.let(i, "index") if isinstance(i, Expr) else i for i in index)

    def function(self, name: str, parameters: str, *results: object) -> Any:
        if results:
            self.source.do(f"return {', '.join(map(str, results))}")
        return define(name, f"context, {parameters}", self.source.take())

    def whole(self, name: str, node: Node) -> Any:
        """For lines that fit in a tile: `name(context, row, live, column, inside)`."""
        value = self.line(node, self.row_index(node)).read(GIVEN_COLUMNS)
        return self.function(name, "row, live, column, inside", value)

    def reader(self, node: Node, index: Index) -> Reader:
        line = self.result(index) if node is self.kernel.root else self.line(node, index)
        opening, names = self.source.take(), [*self.source.outermost]
        self.source.do(f"return {line.read(GIVEN_COLUMNS)}")
        body = self.source.take()
        used = set(re.findall(r"\w+", " ".join(body)))
        kept = ", ".join(["row", *(name for name in names if name in used)]) + ","
        return Reader(
            define("start", "context, row, live", [*opening, f"    return ({kept})"]),
            define("read", "context, line, column, inside", [f"    {kept} = line", *body]),
        )

    def line(self, node: Node, index: Index) -> Line:
        """The line of `node` at an index into its other axes, under the rules of broadcasting."""
        if node in self._given:
            return Line(self.shape(node)[-1], lambda at: self._given[node])
        index = broadcast_index(index, node.type.shape[:-1])
        if (key := (node, repr(index))) not in self._emitted:
            self._emitted[key] = self._emit(node, index)
        return self._emitted[key]

    def result(self, index: Index) -> Line:
        """The line of the kernel's root. Reading it stores the extras."""
        kernel, source = self.kernel, self.source
        root, *extras = (self.line(node, index) for node in kernel.writes)
        if not extras:
            return root
        offset = offset_at(index, dense_strides(self.shape(kernel.root)))
        start, live = source.let(f"{offset} + row * 0"), source.let("live")

        def read(at: Columns) -> Expr:
            value, *others = (line.read(at) for line in (root, *extras))
            source.do("tl.debug_barrier()")  # one may overwrite what another reads
            for slot, other in enumerate(others, 2 + len(kernel.reads)):
                out = f"context[{slot}]"
                stored = f"numbers.convert({other}, {out}.dtype.element_ty)"
                source.do(
                    f"tl.store({out} + {start} + {at.position}, {stored}, {live} & {at.inside})"
                )
            return value

        return Line(root.width, read)

    def element(self, node: Node, index: Index, inside: Expr | None = None) -> Expr:
        """One element for each row, of a value in memory."""
        index = broadcast_index(index, node.type.shape)
        return self._memory(node, index, 1, inside).read(GIVEN_COLUMNS)

    def checked(self, index: Expr, limit: Int, fault: int, live: Expr = LIVE) -> tuple[Expr, Expr]:
        """See `numbers.checked`."""
        safe, inside = self.source.name("index"), self.source.name("inside")
        self.source.do(
            f"{safe}, {inside} = numbers.checked({index}, {limit}, {live}, {STATUS}, {fault})"
        )
        return safe, inside

    def _emit(self, node: Node, index: Index) -> Line:
        width = (self.shape(node) or [1])[-1]
        if node.kind in (Kind.LITERAL, Kind.VIEW) or node in self._buffers:
            return self._padded(node, index, width) or self._memory(node, index, width)
        if node.kind is Kind.ELEMENTWISE:
            return self._elementwise(node, index, width)
        emit = {
            "concat": self._concat,
            "join": self._join,
            "take": self._take,
            "take_along": self._take_along,
            "arange": self._arange,
            "hadamard": self._hadamard,
            **dict.fromkeys(REDUCTIONS, self._reduce),
            "top_indices": self._top,
        }
        return emit[node.op](node, index, width)

    def _memory(self, node: Node, index: Index, width: Int, inside: Expr | None = None) -> Line:
        let, (base, offset, strides) = self.source.let, view_of(node, self.sizes)
        if base.op == "size":
            return _single(let(f"{self.sizes[base.attributes['name']]}.to(tl.float32)"))
        if base.op == "scalar":
            number = Source.number(base.attributes["value"])
            return _single(let(f"tl.full((), {number}, tl.{base.type.dtype})"))
        offset += offset_at(index, strides)
        start = Expr(self._buffers[base]) + offset
        if width == 1 and inside:  # a pointer must be as large as its mask
            return _single(let(f"tl.load({start} + {inside}.to(tl.int32) * 0, {inside}, 0)"))
        if width == 1:
            return _single(let(f"tl.load({start})"))
        pointer = let(start, "pointer")

        def read(at: Columns) -> Expr:
            mask = f"{at.inside} & {inside}" if inside else at.inside
            return let(f"tl.load({pointer + at.position * strides[-1]}, {mask}, 0)")

        return Line(width, lru_cache(maxsize=1)(read))

    def _padded(self, node: Node, index: Index, width: Int) -> Line | None:
        let, (bounds, fill) = self.source.let, padding_of(node, self.sizes)
        if not bounds:
            return None
        base, offset, strides = view_of(node, self.sizes)
        start, *firsts = (
            let(f"{first + offset_at(index, steps)} + row * 0")
            for first, steps in [(offset, strides), *(bound[:2] for bound in bounds)]
        )

        def read(at: Columns) -> Expr:
            position, conditions = (0, []) if width == 1 else (at.position, [str(at.inside)])
            for first, bound in zip(firsts, bounds, strict=True):
                own = first + position * bound.strides[-1]
                conditions.append(f"({own} >= 0) & ({own} < {bound.limit})")
            mask = let(" & ".join(conditions), "inside")
            if base.kind is Kind.LITERAL:
                value = self._memory(base, (), 1).read(at)
            else:
                value = let(
                    f"tl.load({self._buffers[base]} + {start + position * strides[-1]}, {mask}, 0)"
                )
            number = f"tl.full((), {Source.number(fill)}, tl.float32)"
            padding = let(f"numbers.convert({number}, {value}.dtype)")
            return let(f"tl.where({mask}, {value}, {padding})")

        return (
            _single(read(GIVEN_COLUMNS)) if width == 1 else Line(width, lru_cache(maxsize=1)(read))
        )

    def _arange(self, node: Node, index: Index, width: Int) -> Line:
        if width == 1:
            return _single(self.source.let("tl.full((), 0, tl.int32)"))
        return Line(width, lambda at: self.source.let(f"{at.position}.to(tl.int32)"))

    def _elementwise(self, node: Node, index: Index, width: Int) -> Line:
        operands = [self.line(operand, index) for operand in node.operands]

        @lru_cache(maxsize=1)  # a value with several users is computed once per tile
        def read(at: Columns) -> Expr:
            values = [line.read(at) for line in operands]
            return self.source.let(ELEMENTWISE[node.op].format(*values, **node.attributes))

        return _single(read(GIVEN_COLUMNS)) if width == 1 else Line(width, read)

    def _concat(self, node: Node, index: Index, width: Int) -> Line:
        let = self.source.let
        parts = [part for part in node.operands if part.type.shape[-1]] or [node.operands[0]]
        lines = [self.line(part, index) for part in parts]
        bounds = itertools.accumulate(known(*(part.type.shape[-1] for part in parts)), initial=0)
        pieces = list(zip(itertools.pairwise(bounds), lines, strict=True))

        def read(at: Columns) -> Expr:
            value = None
            for (start, stop), line in pieces:
                own = f"{at.inside} & ({at.position} >= {start}) & ({at.position} < {stop})"
                columns = Columns(at.position + -start, let(own, "inside"))
                piece = line.read(columns)
                value = let(f"tl.where({columns.inside}, {piece}, {value})") if value else piece
            assert value
            return value

        return lines[0] if len(lines) == 1 else Line(width, read)

    def _join(self, node: Node, index: Index, width: Int) -> Line:
        let, axis, start, pieces = self.source.let, node.attributes["axis"], 0, []
        for part in node.operands:
            (length,), at = known(part.type.shape[axis]), let(f"{index[axis] + -start} + row * 0")
            is_own = let(f"({at} >= 0) & ({at} < {length})", "inside")
            own = (*index[:axis], at, *index[axis + 1 :])
            pieces.append((is_own, self._memory(part, own, width, is_own)))
            start += length

        def read(at: Columns) -> Expr:
            value = pieces[0][1].read(at)
            for is_own, line in pieces[1:]:
                value = let(f"tl.where({is_own}, {line.read(at)}, {value})")
            return value

        return Line(width, lru_cache(maxsize=1)(read))

    def _take(self, node: Node, index: Index, width: Int) -> Line:
        table, indices = node.operands
        rank = len(indices.type.shape)
        stored = self.element(indices, index[:rank])
        row, inside = self.checked(stored, self.shape(table)[0], BAD_INDEX)
        return self._memory(table, (row, *index[rank:]), width, inside)

    def _take_along(self, node: Node, index: Index, width: Int) -> Line:
        (table, indices), let = node.operands, self.source.let
        columns, live = self.line(indices, index), let(LIVE)

        def read(at: Columns) -> Expr:
            wanted = live if width == 1 else let(f"{live} & {at.inside}")
            column, inside = self.checked(
                columns.read(at), self.shape(table)[-1], BAD_INDEX, wanted
            )
            return self.element(table, (*index, column), inside)

        return (
            _single(read(GIVEN_COLUMNS)) if width == 1 else Line(width, lru_cache(maxsize=1)(read))
        )

    @contextmanager
    def _sweep(self, width: Int) -> Iterator[Columns]:
        most = max(SWEEP_ELEMENTS // self.rows, 1)
        if isinstance(width, int):  # a rotation needs a whole block
            count = min(power_of_two(width), max(most, HADAMARD_BLOCK))
        else:
            count = min(NAMED_SWEEP, most)
        with self.source.loop(width, count) as start:
            position = self.source.let(f"{start} + tl.arange(0, {count})[None, :].to(tl.int64)")
            yield Columns(position, self.source.let(f"{position} < {width}", "inside"))

    def _reduce(self, node: Node, index: Index, width: Int) -> Line:
        """Along the last axis. Along any other, a reduction is a kernel of its own."""
        line, op = self.line(node.operands[0], index), repr(node.op)
        result = f"tl.{node.type.dtype}"
        total = self.source.let(f"numbers.no_total({self.rows}, 1, {op}, {result})", "total")
        with self._sweep(line.width) as at:
            value = line.read(at)
            self.source.do(f"{total} = numbers.reduce({total}, {value}, {at.inside}, 1, {op})")
        return _single(self.source.let(f"{total}.to({result})"))

    def _top(self, node: Node, index: Index, width: Int) -> Line:
        """A pass for each place, over keys that hold a value above its column's complement."""
        source, count = self.source, node.attributes["count"]
        line = self.line(node.operands[0], index)
        if node.operands[0].type.dtype != "float32":
            return self._first_of_largest(line)
        places = power_of_two(count)
        found = source.let(f"tl.zeros(({self.rows}, {places}), tl.int64)", "found")
        last = source.let(f"tl.full(({self.rows}, 1), {_HIGHEST_KEY}, tl.int64)", "last")
        with source.loop(count) as place:
            best = source.let(f"tl.full(({self.rows}, 1), {_LOWEST_KEY}, tl.int64)", "best")
            with self._sweep(line.width) as at:
                rank = f"numbers.to_key({(value := line.read(at))})"
                if "is_nan_first" in node.attributes:
                    rank = f"tl.where({value} == {value}, {rank}, 0x7FFFFFFE)"
                high = f"{rank}.to(tl.int64) << 32"
                key = source.let(f"{high} | 0x7FFFFFFF - {at.position}", "key")
                open_keys = f"tl.where({at.inside} & ({key} < {last}), {key}, {best})"
                source.do(f"{best} = tl.maximum({best}, tl.max({open_keys}, 1, keep_dims=True))")
            source.do(f"{last} = {best}")
            source.do(f"{found} = tl.where(tl.arange(0, {places}) == {place}, {best}, {found})")

        def decode(key: Expr) -> Expr:
            return source.let(f"0x7FFFFFFF - {key}.to(tl.int32)")

        def read(at: Columns) -> Expr:
            place = f"tl.where({at.inside}, {at.position}, 0).to(tl.int32)"
            places = f"{place} + tl.zeros(({self.rows}, 1), tl.int32)"
            return decode(source.let(f"tl.gather({found}, {places}, 1)"))

        return _single(decode(last)) if count == 1 else Line(width, read)

    def _first_of_largest(self, line: Line) -> Line:
        """Integers leave no room for a column in their keys."""
        source = self.source
        best = source.let(f"tl.full(({self.rows}, 1), {_LOWEST_KEY} - 1, tl.int64)", "best")
        place = source.let(f"tl.zeros(({self.rows}, 1), tl.int64)", "place")
        with self._sweep(line.width) as at:
            value = source.let(f"tl.where({at.inside}, {line.read(at)}, {best})")
            peak = source.let(f"tl.max({value}, 1, keep_dims=True)")
            places = source.let(f"tl.where({value} == {peak}, {at.position}, {_HIGHEST_KEY})")
            first = f"tl.min({places}, 1, keep_dims=True)"
            source.do(f"{place} = tl.where({peak} > {best}, {first}, {place})")
            source.do(f"{best} = tl.maximum({best}, {peak})")
        return _single(source.let(f"{place}.to(tl.int32)"))

    def _hadamard(self, node: Node, index: Index, width: Int) -> Line:
        """Its columns come in whole blocks, since fusion keeps it out of concatenations."""
        line, let = self.line(node.operands[0], index), self.source.let

        def read(at: Columns) -> Expr:
            own = Columns(at.position, let(f"{at.position} < {line.width}", "inside"))
            return let(f"numbers.rotate(tl.where({own.inside}, {line.read(own)}, 0))")

        return Line(width, lru_cache(maxsize=1)(read))
