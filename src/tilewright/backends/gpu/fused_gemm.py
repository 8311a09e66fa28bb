"""A plan's products on the GEMM template: a prologue that encodes rows, and an epilogue.

Routed rows are first sorted by the matrix that they chose. The prologue gathers them, and the
epilogue scatters them.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.backends.faults import BAD_INDEX
from tilewright.backends.gpu import nibbles, numbers
from tilewright.backends.gpu.device import torch_type, type_name
from tilewright.backends.gpu.encoding import LINE_SCALED, Matrix, encode, storage_type
from tilewright.backends.gpu.frame import Frame, Sizes
from tilewright.backends.gpu.gemm import Product, multiply
from tilewright.backends.gpu.launch import Launch, power_of_two
from tilewright.backends.gpu.lines import GIVEN_COLUMNS, OUT, Lines
from tilewright.backends.gpu.map_kernel import choose_tile, rows_of
from tilewright.backends.gpu.targets import Target
from tilewright.backends.gpu.tiles import FEW_ROWS
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.strides import dense_strides, offset_at, view_of
from tilewright.formats import FLOAT8, INT4
from tilewright.ir.graph import Node
from tilewright.ir.types import HALF_TYPES, resolve


def arithmetic(kind: str, has_few_rows: bool, target: Target) -> str:
    """What the matrix units multiply, for weights of this kind."""
    is_decoded = has_few_rows or kind == "int4" or (kind == "float8" and not target.float8)
    if kind in ("int4", "int8", "float8") and is_decoded:
        return "bfloat16"
    return "float16" if kind == "int16" else kind  # no unit multiplies int16


def kind_of(kernel: Kernel, sizes: Sizes, target: Target) -> str:
    left, right, *_ = kernel.products[0].operands
    if not right.type.layout:  # the product of two 16-bit numbers is exact in float32
        return right.type.dtype if _unwidened(left).type.dtype == right.type.dtype else "float32"
    kind = "float8" if right.type.layout.format == FLOAT8 else repr(right.type.layout.format)
    return arithmetic(kind, _has_few_rows(kernel, sizes), target)


def stored_left(kernel: Kernel) -> Node | None:
    """The value in memory whose rows are the left operand, if the kernel need not compute them."""
    left, _, *choices = kernel.products[0].operands
    node = _unwidened(left) if left not in kernel.reads else left
    while node.op == "reshape":
        node = node.operands[0]
    return node if node in kernel.reads and not choices else None


def _unwidened(node: Node) -> Node:
    is_widened = node.op == "astype" and node.operands[0].type.dtype in HALF_TYPES
    return node.operands[0] if is_widened else node


def _has_few_rows(kernel: Kernel, sizes: Sizes) -> bool:
    groups = sizes.bound(kernel.products[0].operands[1].type.shape[:-2])
    return sizes.bound(kernel.root.type.shape[:-1]) <= FEW_ROWS * groups


def launches(frame: Frame) -> list[Launch]:
    finish, left = frame.generated(epilogue), frame.kernel.products[0].operands[0]
    if _takes_nibbles(frame):
        tile = choose_tile(frame, left)
        rows = rows_of(frame, left, tile)
        return nibbles.launches(rows, tile, _rights(frame), finish, frame.context(), frame.scratch)
    product, earlier, order = operands(frame)
    if not product.bs[0].shape[0]:  # with no matrix to choose, sorting reports the fault
        return earlier
    return [*earlier, multiply(product, frame.target, finish, frame.context(*order))]


def _takes_nibbles(frame: Frame) -> bool:
    rows = frame.sizes.bound(frame.kernel.root.type.shape[:-1])
    is_plain = frame.kernel.template == "gemm" and frame.target.assembly == "ptx"
    return is_plain and rows <= nibbles.MOST_ROWS and _rights(frame)[0].is_int4


def operands(frame: Frame) -> tuple[Product, list[Launch], list[torch.Tensor]]:
    """The product, the launches that prepare it, and the order of any routed rows."""
    kernel, sizes = frame.kernel, frame.sizes
    (left, _, *choices), outer = kernel.products[0].operands, kernel.root.type.shape[:-1]
    kind, rights = kind_of(kernel, sizes, frame.target), _rights(frame)
    earlier, order, counts = [], [], None
    if choices:
        groups, rows = rights[0].shape[0], sizes.bound(outer)
        order, counts = [frame.scratch((rows,), "int32")], frame.scratch((groups,), "int32")
        arguments = frame.context(), *order, counts, sizes.exact(outer)
        named = {"CHOICE": frame.generated(_choice), "ROWS": min(power_of_two(rows), 1024)}
        earlier.append(Launch(sort_rows, (max(groups, 1),), *arguments, groups, **named))

    stored, shape = stored_left(kernel), (1, sizes.bound(outer), rights[0].shape[2])
    values = None if stored is None else frame.buffers[stored]
    converts = _has_few_rows(kernel, sizes) and kind not in LINE_SCALED
    if values is not None and (type_name(values) == kind or converts):
        a = Matrix(values, shape, tuple(dense_strides(shape)))
    else:
        tile = choose_tile(frame, left, sweeps=kind in LINE_SCALED)
        a, launch = encode(
            rows_of(frame, left, tile, *order), tile, kind, frame.target, frame.scratch
        )
        earlier.append(launch)
    return Product(kind, a, rights, sizes.exact(outer), frame.out.itemsize, counts), earlier, order


def _rights(frame: Frame) -> list[Matrix]:
    matrices = []
    for right in (product.operands[1] for product in frame.kernel.products):
        *stack, depth, columns = resolve(right.type.shape, frame.sizes.bounds)
        shape, scales = (*(stack or [1]), columns, depth), frame.scales.get(right)
        if layout := right.type.layout:
            stored = *shape[:2], layout.shape(depth, columns)[2]
            values, strides = frame.buffers[right], dense_strides(stored)
        else:
            base, offset, (*group, along, across) = view_of(right, frame.sizes.bounds)
            values, strides = frame.buffers[base][offset:], [*(group or [0]), across, along]
        if scales is not None:
            values = values.view(torch_type(storage_type("float8", frame.target)))
        is_int4 = layout is not None and layout.format == INT4
        matrices.append(Matrix(values, shape, tuple(strides), scales, scales is not None, is_int4))
    return matrices


def epilogue(kernel: Kernel) -> Any:
    root, is_routed = kernel.root, kernel.template == "routed_gemm"
    lines = Lines(kernel, 1, dict(zip(kernel.products, ("sums", "twin_sums"), strict=False)))
    if batch := kernel.products[0].attributes.get("batch"):
        lines.source.do(f"row += group * {math.prod(lines.shape(root)[batch:-1])}")
    index = lines.row_index(root, is_routed)
    value = lines.result(index).read(GIVEN_COLUMNS)
    strides = dense_strides(lines.shape(root))
    offset = offset_at(index, strides) or "row * 0"
    value = lines.source.let(f"numbers.convert({value}, {OUT}.dtype.element_ty)")
    lines.source.do(f"tl.store({OUT} + {offset} + column, {value}, live & inside)")
    return lines.function("finish", "group, row, live, column, inside, sums, twin_sums")


def _choice(kernel: Kernel) -> Any:
    _, right, choices = kernel.products[0].operands
    lines = Lines(kernel, 1)
    stored = lines.element(choices, lines.row_index(kernel.root))
    choice, _ = lines.checked(stored, lines.shape(right)[0], BAD_INDEX)
    return lines.function("choice", "row, live", choice)


@triton.jit(do_not_specialize=["rows"])
def sort_rows(context, order, counts, rows, groups, CHOICE: tl.constexpr, ROWS: tl.constexpr):
    """A counting sort, with a program for each group."""
    group, rows = tl.program_id(0), numbers.size(rows)
    first, slot = tl.zeros((), tl.int32), tl.arange(0, ROWS).to(tl.int64)
    for start in range(0, rows, ROWS):
        live = start + slot < rows
        choice = CHOICE(context, tl.where(live, start + slot, 0), live)
        first += tl.sum((live & (choice < group)).to(tl.int32))
    end = first
    for start in range(0, rows, ROWS):
        live = start + slot < rows
        is_own = live & (CHOICE(context, tl.where(live, start + slot, 0), live) == group)
        places = end + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(order + places, (start + slot).to(tl.int32), is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(counts + group, end - first, group < groups)
