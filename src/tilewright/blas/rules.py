"""NumPy's rules for the shapes and types of a matrix product, with errors that name the cause."""

from typing import Any

import numpy as np

from tilewright.backends.cpu.matmul.recipe import BYTES, PRECISIONS
from tilewright.errors import InputError, ShapeError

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
    if type_name(array) not in (*FLOATS, *BYTES):
        supported = ", ".join((*FLOATS, *BYTES))
        raise InputError(f"{where} has the type {array.dtype}, which is not one of {supported}")
    return array


def canonical(array: np.ndarray) -> np.ndarray:
    dtype = _CANONICAL.get(array.dtype, array.dtype)
    return array if dtype is array.dtype else array.view(dtype)


def check_precision(name: str, precision: object) -> None:
    if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
        choices = ", ".join(map(repr, PRECISIONS))
        raise InputError(f"{name}: precision is {precision!r}, but must be None, {choices}")


def result_type(a: str, b: str) -> str:
    floats = {a, b} - set(BYTES)
    if len(floats) == 2:
        return "float64" if "float64" in floats else "float32"
    return floats.pop() if floats else "int32"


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


def check_out(where: str, out: np.ndarray, shape: Shape, result: str) -> None:
    if out.shape != shape:
        raise ShapeError(f"{where} is {out.shape}, but the result is {shape}")
    allowed = ("int32", "int64") if result == "int32" else FLOATS
    if type_name(out) not in allowed:
        raise InputError(f"{where} has the type {out.dtype}, but must be {' or '.join(allowed)}")


def checked_bias(name: str, bias: np.ndarray, shape: Shape, result: str) -> np.ndarray:
    trailing = zip(bias.shape[::-1], shape[::-1], strict=False)
    if bias.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in trailing):
        raise ShapeError(f"{name}: bias is {bias.shape}, which does not broadcast to {shape}")
    if not np.can_cast(bias.dtype, "int64" if result == "int32" else "float64", "same_kind"):
        raise InputError(f"{name}: a bias of the type {bias.dtype} does not suit sums in {result}")
    return bias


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
