"""Lays a right operand out in panels: a group at a time inside a product, or all of it ahead."""

import operator
from functools import reduce
from typing import NamedTuple

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.matmul.arithmetic import Arithmetic
from tilewright.backends.cpu.matmul.job import View
from tilewright.backends.cpu.matmul.staging import Target, stage
from tilewright.backends.cpu.microkernel import Panels
from tilewright.backends.cpu.values import (
    Int,
    Pointer,
    Value,
    ceil_div,
    choose,
    item_bytes,
    maximum,
    round_up,
)
from tilewright.formats.packed import Layout, Strides

PAGE_BYTES = 4096
SLICE = 64  # columns that are staged at once; no panel is wider


class SkewedLayout(Layout):
    """Streams start a quarter of a page apart, so that they do not compete for cache sets."""

    def strides(self, depth: Int, columns: Int) -> Strides:
        dense = super().strides(depth, columns)
        skewed = round_up(dense.stream, PAGE_BYTES) + PAGE_BYTES // 4 + CACHE_LINE
        return dense._replace(stream=choose(dense.stream > 8 * PAGE_BYTES, skewed, dense.stream))


def even_blocks(size: Int, most: Int, multiple: Int) -> Int:
    """The length that cuts `size` into the fewest blocks, nearly equal, of about `most`."""
    size = maximum(size, 1)
    length: Int = round_up(ceil_div(size, ceil_div(size, most)), multiple)
    return length


class Block(NamedTuple):
    """One block of K of some columns: their terms, then their panels."""

    strides: Strides
    terms_bytes: Int
    total_bytes: Int

    @staticmethod
    def of(arithmetic: Arithmetic, depth: Int, columns: Int) -> Block:
        layout = arithmetic.layout
        streams, panels, runs, *_ = layout.shape(depth, columns)
        strides = layout.strides(depth, columns)
        last = zip((streams, panels, runs), strides, strict=True)
        last_run = sum((count - 1) * stride for count, stride in last)
        extent = round_up(last_run + layout.run_bytes(layout.panel), CACHE_LINE)
        terms = round_up(4 * panels * layout.panel, CACHE_LINE) if arithmetic.has_terms else 0
        return Block(strides, terms, terms + extent)

    def parts(self, arithmetic: Arithmetic, start: Pointer, column: Int) -> tuple[Panels, Pointer]:
        """The panels and the terms, from a column on."""
        offset = self.terms_bytes + column // arithmetic.layout.panel * self.strides.panel
        return Panels(start + offset, self.strides), start.view(arithmetic.result) + column


def packed_depth(arithmetic: Arithmetic, depth: Int) -> Int:
    """Of the blocks of a packed matrix. Only K decides it, so that a row's bits never vary."""
    return even_blocks(depth, arithmetic.max_depth, arithmetic.depth_multiple)


def packed_bytes(arithmetic: Arithmetic, depth: Int, columns: Int) -> Int:
    each = packed_depth(arithmetic, depth)
    blocks = ceil_div(maximum(depth, 1), each)
    size: Int = blocks * Block.of(arithmetic, each, maximum(columns, 1)).total_bytes
    return size


def staging_bytes(arithmetic: Arithmetic, depth: Int) -> Int:
    rows: Int = round_up(depth, CACHE_LINE)
    return rows * SLICE * item_bytes(arithmetic.staged)


def encode_columns(
    k: Builder,
    arithmetic: Arithmetic,
    source: View,
    depth: Value,
    columns: Value,
    panels: Panels,
    terms: Pointer,
    staging: Pointer,
) -> None:
    layout, staging = arithmetic.layout, staging.view(arithmetic.staged)
    padded, width = round_up(depth, arithmetic.depth_multiple), layout.panel
    row_bytes = width * item_bytes(staging.dtype)
    target = Target(staging, row_bytes, padded * row_bytes, width)
    with k.blocks(0, columns, SLICE) as (left, count):
        with k.when((count % width > 0) | (depth < padded)):
            staging.clear(padded * round_up(count, width))
        stage(source.moved(0, left), depth, count, target)
        with k.loop(0, count, width) as column:
            panel = target.at(0, column)
            start = panels.start + layout.offset(panels.strides, 0, left + column)
            encode = arithmetic.column_encoder(k, panel, padded, terms + left + column)
            with k.loop(0, padded // layout.run) as run:
                rows = (layout.depth_of(run, member, padded) for member in range(layout.run))
                items = _items(layout, [encode((panel + row * width).load(width)) for row in rows])
                (start + layout.offset(panels.strides, run)).view(items.dtype).store(items)


def _items(layout: Layout, members: list[Value]) -> Value:
    """One run of a panel as it is stored, from a vector of columns for each of its members."""
    format = layout.format
    members = [
        (each + layout.bias if layout.bias else each).astype(format.dtype) for each in members
    ]
    if layout.run > 1:
        word = f"int{format.bits * layout.run}"
        members = [each.cast("zext", word) << format.bits * i for i, each in enumerate(members)]
    runs = reduce(operator.or_, members)
    order = format.column_order(layout.panel, layout.lanes).tolist()
    sharing = format.values_per_item
    parts = [runs.shuffle(order[first::sharing]) for first in range(sharing)]
    if sharing > 1:
        parts = [(part & (1 << format.bits) - 1) << format.bits * i for i, part in enumerate(parts)]
    return reduce(operator.or_, parts)
