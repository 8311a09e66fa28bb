"""Batches, transposes and windows on the GEMM template, which reads operands where they lie."""

from typing import Any

from tilewright.backends.gpu.encoding import Matrix
from tilewright.backends.gpu.frame import Frame
from tilewright.backends.gpu.fused_gemm import epilogue
from tilewright.backends.gpu.gemm import Product, multiply
from tilewright.backends.gpu.launch import Launch
from tilewright.backends.gpu.lines import Lines
from tilewright.backends.gpu.source import Expr
from tilewright.compiler import products
from tilewright.compiler.fusion import Kernel
from tilewright.ir.ops import Kind


def product_of(frame: Frame) -> Product:
    (node,) = frame.kernel.products
    a, b = (
        _matrix(frame, operand, side)
        for side, operand in enumerate(products.operands(node, frame.sizes.bounds))
    )
    kind, *mixed = {operand.type.dtype for operand in node.operands}
    return Product("float32" if mixed else kind, a, [b], a.shape[1], frame.out.itemsize)


def launches(frame: Frame) -> list[Launch]:
    return [multiply(product_of(frame), frame.target, frame.generated(epilogue), frame.context())]


def _matrix(frame: Frame, operand: products.Operand, side: int) -> Matrix:
    sides = operand.batch, operand.lines, operand.depth
    shape, values = tuple(map(products.count, sides)), frame.buffers.get(operand.base, frame.out)
    if operand.limits or max(map(len, sides)) > 1 or operand.base.kind is Kind.LITERAL:
        return Matrix(values, shape, (0, 0, 0), gather=frame.generated(_gather, side))
    strides = tuple(axes[0].steps[0] if axes else 0 for axes in sides)
    return Matrix(values[operand.origin[0] :], shape, strides)


def _gather(kernel: Kernel, side: int) -> Any:
    lines = Lines(kernel, 1)
    operand, let = products.operands(kernel.products[0], lines.sizes)[side], lines.source.let
    place = operand.origin
    for name, axes in zip(("group", "line", "step"), operand[-3:], strict=True):
        place = products.moved(place, axes, Expr(f"{name}.to(tl.int64)"))
    address, *bounds = (let(f"{each} + line * 0 + step * 0") for each in place)
    inside = (f"({at} >= 0) & ({at} < {n})" for at, n in zip(bounds, operand.limits, strict=True))
    mask = let(" & ".join(["mask", *inside]))
    if operand.base.kind is Kind.LITERAL:
        value = f"tl.where({mask}, {lines.element(operand.base, ())}, 0)"
    else:
        value = f"tl.load(context[{2 + kernel.reads.index(operand.base)}] + {address}, {mask}, 0.0)"
    return lines.function("gather", "group, line, step, mask", value)
