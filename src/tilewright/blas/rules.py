"""NumPy's rules for the shapes and types of a matrix product, with errors that name the cause."""

from collections.abc import Collection
from typing import Any

import numpy as np

from tilewright.backends.cpu.matmul.recipe import BYTES, PRECISIONS
from tilewright.errors import InputError, ShapeError
from tilewright.ir.types import common_float

Shape = tuple[int, ...]

FLOATS = ("float64", "float32", "float16", "bfloat16")
# NumPy builds a type's name anew on every request, which takes microseconds.
_NAMES = {np.dtype(name): name for name in (*FLOATS, *BYTES, "int32", "int64")}
_EFFORT: Any = 1000  # that NumPy may spend on proving that interleaved arrays are apart
_CANONICAL = {dtype: dtype for dtype in _NAMES}


def type_name(array: Any) -> str:
    return _NAMES.get(array.dtype) or str(array.dtype)


def operand(where: str, array: np.ndarray) -> np.ndarray:
    """The same values with NumPy's own object for their type, by which kernels recognise it."""
    array = canonical(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder()))
    check_type(where, type_name(array))
    return array


def check_type(where: str, dtype: str) -> None:
    if dtype not in (*FLOATS, *BYTES):
        supported = ", ".join((*FLOATS, *BYTES))
        raise InputError(f"{where} has the type {dtype}, which is not one of {supported}")


def canonical(array: np.ndarray) -> np.ndarray:
    dtype = _CANONICAL.get(array.dtype, array.dtype)
    return array if dtype is array.dtype else array.view(dtype)


def check_precision(name: str, precision: object, known: Collection[str] = PRECISIONS) -> None:
    if precision is not None and not (isinstance(precision, str) and precision in known):
        choices = ", ".join(map(repr, known))
        raise InputError(f"{name}: precision is {precision!r}, but must be None, {choices}")


def result_type(a: str, b: str) -> str:
    return common_float(a, b) or "int32"


def check_exact(name: str, is_linear_or_relu: bool) -> None:
    """What a product of integers cannot do."""
    if name == "gemm":
        raise InputError("gemm: takes floats; matmul gives exact products of integers")
    if not is_linear_or_relu:
        raise InputError(f"{name}: the only activation for integer operands is 'relu'")


def result_shape(name: str, a: Shape, b: Shape) -> Shape:
    def fail(cause: str) -> ShapeError:
        return ShapeError(f"{name}: {cause}: a is {a}, b is {b}")

    if not a or not b:
        raise fail("a scalar is not a matrix")
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise fail("inner sizes differ")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
    except ValueError:
        raise fail("the batches do not broadcast") from None
    return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def grouped_shape(x: Shape, weights: Shape) -> Shape:
    is_masked = len(x) == 3 and x[:1] == weights[:1]
    if not (len(x) == 2 or is_masked) or len(weights) != 3 or x[-1] != weights[1]:
        raise ShapeError(
            "grouped_matmul: takes [rows, K] or [groups, rows, K], and [groups, K, N]: "
            f"x is {x}, weights is {weights}"
        )
    return *x[:-1], weights[2]


def group_sizes(sizes: np.ndarray, groups: int, rows: int, is_masked: bool) -> list[int]:
    where = "grouped_matmul: group_sizes"
    if sizes.shape != (groups,) or (groups and sizes.dtype.kind not in "iu"):
        raise ShapeError(f"{where} must be {groups} integers, not {sizes.shape} of {sizes.dtype}")
    counts: list[int] = sizes.tolist()
    if min(counts, default=0) < 0:
        raise InputError(f"{where} holds the negative size {min(counts)}")
    if is_masked and max(counts, default=0) > rows:
        raise ShapeError(f"{where} holds {max(counts)}, but a group has {rows} rows")
    if not is_masked and sum(counts) != rows:
        raise ShapeError(f"{where} adds up to {sum(counts)}, but x has {rows} rows")
    return counts


def check_out(where: str, own: Shape, dtype: str, shape: Shape, result: str) -> None:
    if own != shape:
        raise ShapeError(f"{where} is {own}, but the result is {shape}")
    allowed = ("int32", "int64") if result == "int32" else FLOATS
    if dtype not in allowed:
        raise InputError(f"{where} has the type {dtype}, but must be {' or '.join(allowed)}")


def checked_bias(name: str, bias: np.ndarray, shape: Shape, result: str) -> np.ndarray:
    check_bias(name, bias.shape, bias.dtype, shape, result)
    return bias


def check_bias(name: str, own: Shape, dtype: Any, shape: Shape, result: str) -> None:
    trailing = zip(own[::-1], shape[::-1], strict=False)
    if len(own) > len(shape) or any(size not in (1, wanted) for size, wanted in trailing):
        raise ShapeError(f"{name}: bias is {own}, which does not broadcast to {shape}")
    if not np.can_cast(dtype, "int64" if result == "int32" else "float64", "same_kind"):
        raise InputError(f"{name}: a bias of the type {dtype} does not suit sums in {result}")


def magnitude(bias: np.ndarray | None) -> int:
    return 0 if bias is None else max(int(bias.max(initial=0)), -int(bias.min(initial=0)))


def too_deep(
    name: str, depth: int, types: tuple[str, str], addend: int, can_widen: bool
) -> InputError:
    terms = f"{depth:,} products of {' and '.join(types)}" + " and the bias" * bool(addend)
    advice = "give an int64 `out`" if can_widen else "cut the operands along K"
    return InputError(f"{name}: a sum of {terms} could pass int32: {advice}")


def overlaps(out: np.ndarray, *others: np.ndarray | None) -> bool:
    """Whether writing `out` might change the others, or another part of itself."""
    reach = out.itemsize
    for stride, size in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    try:
        return any(each is not None and np.shares_memory(out, each, _EFFORT) for each in others)
    except np.exceptions.TooHardError:
        return True
