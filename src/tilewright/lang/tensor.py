"""The value that a traced function computes with."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce
from types import EllipsisType
from typing import Any, NoReturn, SupportsIndex

import numpy as np

from tilewright.backends.devices import is_tensor
from tilewright.errors import InputError, OutOfRangeError, ShapeError
from tilewright.formats.packed import Packed
from tilewright.ir.graph import Node, apply, can_view
from tilewright.ir.ops import Kind
from tilewright.ir.types import (
    HALF_TYPES,
    INDEX_TYPES,
    ITEM_BYTES,
    Shape,
    Type,
    UnknownSizeError,
    known,
    show,
)

constants: ContextVar[dict[int, Node]] = ContextVar("constants")
"""While a function is being traced: the arrays that it has captured, by identity."""

_MAX_VIEWS = 32  # of one another; the compiler follows them recursively

# NumPy builds a type's name anew on every request, which takes microseconds.
_DTYPE_NAMES = {np.dtype(name): name for name in ITEM_BYTES}


def dtype_name(dtype: Any) -> str:
    """For NumPy's types and PyTorch's."""
    try:
        is_torch = type(dtype).__module__ == "torch"
        return _DTYPE_NAMES[np.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)]
    except (KeyError, TypeError):
        raise InputError(f"the type {dtype} is not one of {', '.join(ITEM_BYTES)}") from None


class NamedSize:
    """A size that is known only at run time. Using its value makes `jit` compile for that value."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def _needed(self, *_: object, **__: object) -> NoReturn:
        raise UnknownSizeError([self.name])

    def __eq__(self, other: object) -> bool:
        return (isinstance(other, NamedSize) and other.name == self.name) or self._needed()

    __index__ = __float__ = __bool__ = __hash__ = __neg__ = _needed
    __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __rmod__ = __pow__ = __rpow__ = _needed
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _needed
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __divmod__ = _needed
    __lshift__ = __rshift__ = __and__ = __abs__ = __array__ = __array_ufunc__ = _needed


@dataclass(frozen=True)
class Annotation:
    """What `Tensor["m", 64]` stands for."""

    sizes: tuple[int | str | EllipsisType, ...]


class Tensor:
    """An array in a function that `jit` is tracing. It has a shape and a type, but no values."""

    __slots__ = ("node",)
    __array_ufunc__ = None  # so that `array * tensor` comes here

    def __init__(self, node: Node) -> None:
        self.node = node

    def __class_getitem__(cls, sizes: Any) -> Annotation:
        return Annotation(sizes if isinstance(sizes, tuple) else (sizes,))

    def __repr__(self) -> str:
        return f"Tensor({self.node.type})"

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(NamedSize(s) if isinstance(s, str) else s for s in self.node.type.shape)

    @property
    def ndim(self) -> int:
        return len(self.node.type.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.node.type.dtype)

    @property
    def T(self) -> Tensor:
        return Tensor(permuted(self.node, tuple(range(self.ndim))[::-1]))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a tensor has no {name!r}: use functions, as in tw.sum(x)")

    def _has_no_value(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            "a traced tensor has no value for Python or NumPy to test, compare or convert; "
            "compute with tilewright's functions, or return it from the function"
        )

    __bool__ = __float__ = __index__ = __array__ = _has_no_value
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _has_no_value
    __hash__ = object.__hash__

    def __add__(self, other: Operand) -> Tensor:
        return elementwise("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise("subtract", self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return elementwise("subtract", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise("multiply", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return elementwise("divide", self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return elementwise("divide", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Tensor:
        return elementwise("negative", self)

    def __pow__(self, exponent: int) -> Tensor:
        if type(exponent) is not int or not 1 <= exponent <= 16:
            raise InputError(f"**: the exponent must be an integer from 1 to 16, not {exponent!r}")
        return reduce(operator.mul, [self] * exponent)

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __matmul__(self, other: Any) -> Tensor:
        if not (isinstance(other, Tensor | np.ndarray | Packed) or is_tensor(other)):
            return NotImplemented
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return _matmul(other, self)

    def __or__(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`x | f` is `f(x)`."""
        return function(self)

    def __getitem__(self, key: Any) -> Tensor:
        """Integers, slices, None and an ellipsis, as in NumPy; or an array of row numbers."""
        if isinstance(key, Tensor | np.ndarray | list):
            return take_rows(self, np.array(key) if isinstance(key, list) else key)
        parts = list(key) if isinstance(key, tuple) else [key]
        free = self.ndim - sum(part is not None and part is not ... for part in parts)
        ellipses = [place for place, part in enumerate(parts) if part is ...]
        if free < 0 or len(ellipses) > 1:
            raise ShapeError(f"too many indices for the shape {show(self.node.type.shape)}")
        place = ellipses[0] if ellipses else len(parts)
        parts[place : place + 1] = [slice(None)] * free

        node, axis, shape = self.node, 0, list[int | str]()
        for part in parts:
            if part is None:
                shape.append(1)
                continue
            node = _select(node, axis, part)
            shape += node.type.shape[axis : axis + isinstance(part, slice)]
            axis += 1
        return Tensor(reshaped(node, tuple(shape)))


Operand = Tensor | np.ndarray | float


def _select(node: Node, axis: int, part: slice | SupportsIndex) -> Node:
    if isinstance(part, slice) and part == slice(None):
        return node
    if isinstance(part, bool) or not isinstance(part, slice | int | np.integer | NamedSize):
        raise InputError(
            f"an index is an integer, a slice, None, ... or one array of rows, not {part!r}"
        )
    (size,) = known(node.type.shape[axis])
    if isinstance(part, slice):
        chosen = range(size)[part]
    elif -size <= (index := operator.index(part)) < size:
        chosen = range(size)[index:][:1]
    else:
        raise OutOfRangeError(f"index {index} is outside an axis of size {size}")
    return _view("slice", node, axis=axis, start=chosen.start, step=chosen.step, count=len(chosen))


def reshaped(node: Node, shape: Shape) -> Node:
    if shape == node.type.shape:
        return node
    return _view("reshape", node if can_view(node, shape) else apply("copy", node), shape=shape)


def permuted(node: Node, axes: tuple[int, ...]) -> Node:
    return node if axes == tuple(range(len(node.type.shape))) else _view("permute", node, axes=axes)


def _view(op: str, node: Node, **attributes: Any) -> Node:
    base, depth = node, 0
    while base.kind is Kind.VIEW:
        base, depth = base.operands[0], depth + 1
    return apply(op, node if depth < _MAX_VIEWS else apply("copy", node), **attributes)


def to_node(value: Operand | Packed, number_type: str = "float32") -> Node:
    """The node for a tensor, a captured array or a number."""
    if isinstance(value, Tensor):
        return value.node
    captured = constants.get(None)
    if captured is None:
        raise InputError("tensor functions work inside a function that is decorated with tw.jit")
    if isinstance(value, NamedSize):
        raise UnknownSizeError([value.name])
    if isinstance(value, int | float | np.number):
        return _scalar(value, number_type)
    if id(value) not in captured:
        if isinstance(value, Packed):
            kind = Type(value.shape, value.layout.format.dtype, value.layout)
        elif isinstance(value, np.ndarray) or is_tensor(value):
            kind = Type(tuple(value.shape), dtype_name(value.dtype))
        else:
            raise InputError(
                f"expected a tensor, a NumPy array or a number, not {type(value).__name__}"
            )
        captured[id(value)] = Node("constant", (), kind, {"value": value})
    return captured[id(value)]


def _scalar(value: float | np.number, dtype: str) -> Node:
    """A number takes the type that is asked for, but a NumPy integer keeps its width."""
    if isinstance(value, np.integer):
        dtype = "int32" if np.can_cast(value.dtype, np.int32) else "int64"
        value = int(value)
    elif dtype in INDEX_TYPES and not isinstance(value, int):
        dtype = "float32"
    try:
        with np.errstate(over="ignore"):
            rounded = np.dtype(dtype).type(value).item()
    except OverflowError:
        raise InputError(f"{value} does not fit in {dtype}") from None
    # A real is rounded only where it is used: `matmul` also applies activations in float64.
    is_real = isinstance(rounded, float) and np.isfinite(rounded)
    return apply("scalar", value=float(value) if is_real else rounded, dtype=dtype)


def converted(node: Node, dtype: str) -> Node:
    return node if node.type.dtype == dtype else apply("astype", node, dtype=dtype)


def widened(value: Operand) -> Node:
    """As float32, in which all arithmetic on reals is done. float64 is never narrowed unasked."""
    node = to_node(value)
    return node if node.type.dtype == "float64" else converted(node, "float32")


_KEEP_INTEGERS = {"add", "subtract", "multiply", "maximum", "minimum", "negative", "abs"}


def elementwise(op: str, *operands: Operand) -> Tensor:
    """Apply an operation in float32, or in int32 or int64 if it and its operands allow."""
    dtypes = {to_node(x).type.dtype for x in operands if not isinstance(x, int)}
    if op in _KEEP_INTEGERS and dtypes and dtypes <= set(INDEX_TYPES):
        dtype = max(dtypes)
        return Tensor(apply(op, *(converted(to_node(x, dtype), dtype) for x in operands)))
    return Tensor(apply(op, *map(widened, operands)))


def take_rows(table: Operand, indices: Operand | int) -> Tensor:
    source, rows = to_node(table), to_node(indices, "int64")
    if len(source.type.shape) != 1:
        return Tensor(apply("take", source, rows))
    column = reshaped(source, (*source.type.shape, 1))
    return Tensor(reshaped(apply("take", column, rows), rows.type.shape))


def right_operand(b: Operand | Packed) -> Node:
    """Products widen packed weights and 16-bit floats themselves, with no copy."""
    node = to_node(b)
    return node if node.type.layout or node.type.dtype in HALF_TYPES else widened(Tensor(node))


def _matmul(a: Operand, b: Operand | Packed) -> Tensor:
    left = widened(a)
    right = right_operand(b)
    if (
        right.type.shape[1:] in ((), (1,))
        and not right.type.layout
        and left.type.shape[-1:] == right.type.shape[:1] != ()
    ):
        # One column would fill a whole panel with padding.
        products = apply("multiply", left, reshaped(widened(Tensor(right)), right.type.shape[:1]))
        total = apply("sum", products, axis=len(left.type.shape) - 1)
        return Tensor(reshaped(total, left.type.shape[:-1] + right.type.shape[1:]))
    rows, columns = left.type.shape[:-1], right.type.shape[1:]
    if len(left.type.shape) == 1:
        left = reshaped(left, (1, *left.type.shape))
    if len(right.type.shape) == 1:
        right = reshaped(right, (*right.type.shape, 1))
    return Tensor(reshaped(apply("matmul", left, right), rows + columns))
