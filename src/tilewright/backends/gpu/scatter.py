"""Adds rows into a table of zeros, atomically, and so in no fixed order."""

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.backends.faults import BAD_INDEX
from tilewright.backends.gpu import numbers
from tilewright.backends.gpu.frame import Frame
from tilewright.backends.gpu.launch import Launch, ceil_div
from tilewright.backends.gpu.lines import Lines
from tilewright.backends.gpu.map_kernel import choose_tile, open_lines, over_lines, rows_of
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
    offset, is_valid = TARGET(context, tl.where(live, row, 0), live)
    width = numbers.size(width).to(tl.int64)
    for start in range(tl.program_id(1) * COLUMNS, width, tl.num_programs(1) * COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :].to(tl.int64)
        values = READ(context, line, column, column < width) + tl.zeros((ROWS, COLUMNS), tl.float32)
        tl.atomic_add(context[1] + offset + column, values, is_valid & (column < width), "relaxed")


def _target(kernel: Kernel) -> Any:
    lines, (indices, rows) = Lines(kernel, 1), kernel.root.operands
    index, rank, shape = lines.row_index(rows), len(indices.type.shape), lines.shape(kernel.root)
    row, inside = lines.checked(lines.element(indices, index[:rank]), shape[0], BAD_INDEX)
    offset = offset_at((row, *index[rank:]), dense_strides(shape))
    return lines.function("target", "row, live", offset, f"live & {inside}")


def launches(frame: Frame) -> list[Launch]:
    tile = choose_tile(frame, rows := frame.kernel.root.operands[1])
    adding = over_lines(
        add_lines, rows_of(frame, rows, tile), tile, TARGET=frame.generated(_target)
    )
    return [clearing(frame.out), adding]
