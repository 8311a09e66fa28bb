"""Adds rows or elements into a table of zeros, atomically, and so in no fixed order."""

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.backends.faults import BAD_INDEX
from tilewright.backends.gpu import numbers
from tilewright.backends.gpu.frame import Frame
from tilewright.backends.gpu.launch import Launch, ceil_div
from tilewright.backends.gpu.lines import GIVEN_COLUMNS, Lines
from tilewright.backends.gpu.map_kernel import choose_tile, open_lines, over_lines, rows_of
from tilewright.backends.gpu.source import Expr
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.strides import dense_strides, offset_at


@triton.jit
def store_zeros(out, count, BLOCK: tl.constexpr):
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + place, 0.0, place < count)


def clearing(out: torch.Tensor) -> Launch:
    return Launch(store_zeros, (ceil_div(out.numel(), 2048),), out, out.numel(), BLOCK=2048)


@triton.jit(do_not_specialize=["rows"])
def add_lines(
    context, rows, width,
    START: tl.constexpr, READ: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    TARGET: tl.constexpr,
):  # fmt: skip
    row, live, line = open_lines(context, START, rows, ROWS)
    width = numbers.size(width).to(tl.int64)
    for start in range(tl.program_id(1) * COLUMNS, width, tl.num_programs(1) * COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :].to(tl.int64)
        values = READ(context, line, column, column < width)
        values += tl.zeros((ROWS, COLUMNS), values.dtype)
        offset, is_valid = TARGET(context, tl.where(live, row, 0), live, column, column < width)
        tl.atomic_add(context[1] + offset, values, is_valid, "relaxed")


def _target(kernel: Kernel) -> Any:
    lines, (indices, rows) = Lines(kernel, 1), kernel.root.operands
    index, rank, shape = lines.row_index(rows), len(indices.type.shape), lines.shape(kernel.root)
    if kernel.root.op == "scatter_along":
        stored = lines.line(indices, index).read(GIVEN_COLUMNS)
        column, is_valid = lines.checked(stored, shape[-1], BAD_INDEX, Expr("live & inside"))
    else:
        row, is_valid = lines.checked(lines.element(indices, index[:rank]), shape[0], BAD_INDEX)
        index, column = (row, *index[rank:]), GIVEN_COLUMNS.position
    offset = f"{column + offset_at(index, dense_strides(shape))} + (row + column) * 0"
    mask = f"live & inside & {is_valid}"
    return lines.function("target", "row, live, column, inside", offset, mask)


def launches(frame: Frame) -> list[Launch]:
    tile = choose_tile(frame, rows := frame.kernel.root.operands[1])
    adding = over_lines(
        add_lines, rows_of(frame, rows, tile), tile, TARGET=frame.generated(_target)
    )
    return [clearing(frame.out), adding]
