"""The kernels for whatever needs no template of its own: chains, gathers and reductions."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.backends.gpu import numbers
from tilewright.backends.gpu.frame import Frame, Size
from tilewright.backends.gpu.launch import Launch, ceil_div, power_of_two, warps_for
from tilewright.backends.gpu.lines import Lines, Reader
from tilewright.backends.gpu.targets import Target
from tilewright.compiler.fusion import Kernel, may_part, reduces_rows
from tilewright.ir.graph import Node
from tilewright.ir.ops import REDUCTIONS

TILE_ELEMENTS = 2048
WIDEST_TILE = 8192  # for a line that is read more than once
PROGRAMS_EACH = 8  # for each unit, to keep it busy
MOST_PARTS = 1024
_WHOLE_LINES = (*REDUCTIONS, "top_indices")


class Rows(NamedTuple):
    """Lines that a kernel can read, and their count and width: as bounds, and exactly."""

    context: tuple[Any, ...]
    reader: Reader
    most: int
    widest: int
    number: Size
    width: Size


class Tile(NamedTuple):
    rows: int
    columns: int
    parts: int  # programs that share each line
    warps: int


@triton.jit
def open_lines(context, START: tl.constexpr, rows, ROWS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = row < numbers.size(rows)
    return row, live, START(context, tl.where(live, row, 0), live)


@triton.jit(do_not_specialize=["rows"])
def store_lines(
    context, out, stride, rows, width,
    START: tl.constexpr, READ: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, live, line = open_lines(context, START, rows, ROWS)
    out, width = out + row * numbers.size(stride), numbers.size(width).to(tl.int64)
    for start in range(tl.program_id(1) * COLUMNS, width, tl.num_programs(1) * COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :].to(tl.int64)
        inside = column < width
        values = numbers.convert(READ(context, line, column, inside), out.dtype.element_ty)
        tl.store(out + column, values, live & inside)


@triton.jit(do_not_specialize=["rows"])
def reduce_along(
    context, out, rows, width,
    START: tl.constexpr, READ: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    OP: tl.constexpr,
):  # fmt: skip
    """From [rows, width] to [parts, rows]."""
    row, live, line = open_lines(context, START, rows, ROWS)
    total = numbers.no_total(ROWS, 1, OP, out.dtype.element_ty)
    width = numbers.size(width).to(tl.int64)
    for start in range(tl.program_id(1) * COLUMNS, width, tl.num_programs(1) * COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :].to(tl.int64)
        inside = column < width
        total = numbers.reduce(total, READ(context, line, column, inside), inside, 1, OP)
    tl.store(out + tl.program_id(1) * numbers.size(rows) + row, total, live)


@triton.jit
def reduce_across(
    context, out, lines, length, inner, width,
    START: tl.constexpr, READ: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    OP: tl.constexpr,
):  # fmt: skip
    """From [outer, length, inner, width] to [parts, outer, inner, width], of `lines` each."""
    lines, inner, width = numbers.size(lines), numbers.size(inner), numbers.size(width)
    length, across = numbers.size(length).to(tl.int64), tl.cdiv(width, COLUMNS)
    own = (tl.program_id(0) // across).to(tl.int64)
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, length = column < tl.where(own < lines, width, 0), tl.where(own < lines, length, 0)
    total = numbers.no_total(1, COLUMNS, OP, out.dtype.element_ty)
    for start in range(tl.program_id(1) * ROWS, length, tl.num_programs(1) * ROWS):
        position = start + tl.arange(0, ROWS)[:, None]
        live = position < length
        row = (own // inner * length + position) * inner + own % inner
        values = READ(context, START(context, tl.where(live, row, 0), live), column, inside)
        total = numbers.reduce(total, values, live, 0, OP)
    out += (tl.program_id(1) * lines + own) * width
    tl.store(out + column, total, inside)


@triton.jit
def _start_matrix(context, row, live):
    values, lines, group_stride, line_stride, _ = context
    return (values + row // lines * group_stride + row % lines * line_stride,)


@triton.jit
def _read_matrix(context, line, column, inside):
    return numbers.convert(tl.load(line[0] + column * context[4], inside, 0), tl.float32)


@triton.jit
def _start_parts(context, row, live):
    return (context[0] + row * numbers.size(context[1]),)


@triton.jit
def _read_parts(context, line, column, inside):
    return tl.load(line[0] + column, inside, 0)


def matrix_rows(tensor: torch.Tensor) -> Rows:
    """The lines of a [groups, lines, width] tensor with any strides, as float32."""
    groups, lines, width = tensor.shape
    context, count = (tensor, lines, *tensor.stride()), groups * lines
    return Rows(context, Reader(_start_matrix, _read_matrix), count, width, count, width)


def choose_tile(frame: Frame, node: Node, sweeps: bool = False) -> Tile:
    """For the lines of `node`. `sweeps` says that their reader needs all of each."""
    bound, shape = frame.sizes.bound, node.type.shape
    swept = [
        bound(each.operands[0].type.shape[-1:])
        for each in frame.kernel.nodes
        if each.op in _WHOLE_LINES and each.serial <= node.serial
    ]
    widths = [bound(shape[-1:])] * sweeps + swept
    return tile_for(frame.target, bound(shape[:-1]), bound(shape[-1:]), max(widths, default=0))


def tile_for(target: Target, rows: int, width: int, swept: int = 0) -> Tile:
    """`swept` is the width of any line that a program must read whole."""
    columns = min(power_of_two(width), WIDEST_TILE if swept else TILE_ELEMENTS)
    widest = max(columns, min(power_of_two(swept), WIDEST_TILE))
    height = max(TILE_ELEMENTS // widest, 1)
    wanted = ceil_div(PROGRAMS_EACH * target.units, max(ceil_div(rows, height), 1))
    parts = 1 if swept else min(wanted, ceil_div(width, columns), MOST_PARTS)
    return Tile(height, columns, max(parts, 1), warps_for(height * widest, target))


def rows_of(frame: Frame, node: Node, tile: Tile, *order: torch.Tensor) -> Rows:
    """With an `order`, the rows are those of the kernel's result, in that order."""
    sizes, number = frame.sizes, (frame.kernel.reads + frame.kernel.nodes).index(node)
    reader = frame.generated(_reader, number, tile.rows, bool(order))
    outer, last = (frame.kernel.root if order else node).type.shape[:-1], node.type.shape[-1:]
    counts = sizes.bound(outer), sizes.bound(last), sizes.exact(outer), sizes.exact(last)
    return Rows(frame.context(*order), reader, *counts)


def _reader(kernel: Kernel, number: int, rows: int, is_routed: bool) -> Reader:
    lines, node = Lines(kernel, rows), (kernel.reads + kernel.nodes)[number]
    return lines.reader(node, lines.row_index(kernel.root if is_routed else node, is_routed))


def over_lines(kernel: Any, rows: Rows, tile: Tile, *arguments: Any, **named: Any) -> Launch:
    """A launch of a kernel that starts with `open_lines`."""
    grid = ceil_div(rows.most, tile.rows), tile.parts
    arguments = rows.context, *arguments, rows.number, rows.width
    return Launch(kernel, grid, *arguments, **_tiled(rows.reader, tile), **named)


def _tiled(reader: Reader, tile: Tile) -> dict[str, Any]:
    shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "num_warps": tile.warps}
    return {"START": reader.start, "READ": reader.read, **shape}


def launches(frame: Frame) -> list[Launch]:
    root = frame.kernel.root
    if reduces_rows(root):
        return _across(frame)
    if root.op in REDUCTIONS:
        return _along(frame)
    tile = choose_tile(frame, root)
    rows = rows_of(frame, root, tile)
    return [over_lines(store_lines, rows, tile, frame.out, rows.width)]


def _along(frame: Frame) -> list[Launch]:
    root = frame.kernel.root
    tile = choose_tile(frame, root.operands[0])
    rows = rows_of(frame, root.operands[0], tile)
    tile = tile._replace(parts=_parts(root, tile.parts, ceil_div(rows.widest, tile.columns)))
    out, rest = _shared_out(frame, tile.parts)
    return [over_lines(reduce_along, rows, tile, out, OP=root.op), *rest]


def _across(frame: Frame) -> list[Launch]:
    root, sizes = frame.kernel.root, frame.sizes
    (source,), axis = root.operands, root.attributes["axis"]
    shapes = root.type.shape[:-1], source.type.shape[axis:][:1], root.type.shape[axis + 1 : -1]
    lines, length, width = map(sizes.bound, (*shapes[:2], root.type.shape[-1:]))
    tile, programs = _tall_tile(frame.target, lines, length, width)
    wanted = ceil_div(PROGRAMS_EACH * frame.target.units, programs)
    out, rest = _shared_out(frame, parts := _parts(root, wanted, ceil_div(length, tile.rows)))
    rows = rows_of(frame, source, tile)
    arguments = rows.context, out, *map(sizes.exact, shapes), rows.width
    named = _tiled(rows.reader, tile) | {"OP": root.op}
    return [Launch(reduce_across, (programs, parts), *arguments, **named), *rest]


def _tall_tile(target: Target, lines: int, length: int, width: int) -> tuple[Tile, int]:
    """For `reduce_across`: the tile, and the programs in each part."""
    columns = min(power_of_two(width), 64 if length > 16 else TILE_ELEMENTS // 16)
    rows = min(TILE_ELEMENTS // columns, power_of_two(length))
    tile = Tile(rows, columns, 1, warps_for(rows * columns, target))
    return tile, lines * ceil_div(width, columns)


def worthwhile_parts(wanted: int, steps: int) -> int:
    """A second launch pays only if each part has several steps to take."""
    return max(min(wanted, steps // 4, MOST_PARTS), 1)


def _parts(root: Node, wanted: int, steps: int) -> int:
    return worthwhile_parts(wanted, steps) if may_part(root) else 1


def _shared_out(frame: Frame, parts: int) -> tuple[torch.Tensor, list[Launch]]:
    """Where the parts of a reduction go, and the launch that joins them."""
    if parts == 1:
        return frame.out, []
    shape = frame.kernel.root.type.shape
    most, count = frame.sizes.bound(shape), frame.sizes.exact(shape)
    op, dtype = frame.kernel.root.op, frame.kernel.root.type.dtype
    is_widened = op != "max" and dtype == "float32"
    partial = frame.scratch((parts * most,), "float64" if is_widened else dtype)
    tile, programs = _tall_tile(frame.target, 1, parts, most)
    named = _tiled(Reader(_start_parts, _read_parts), tile)
    arguments = (partial, count), frame.out, 1, parts, 1, count
    return partial, [Launch(reduce_across, (programs, 1), *arguments, **named, OP=op)]
