"""The value that a traced function computes with."""

import math
import operator
from collections.abc import Callable, Container, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, partialmethod
from importlib import import_module
from types import EllipsisType
from typing import Any, NoReturn

import numpy as np

from tilewright.backends.devices import is_tensor, refuse_mask
from tilewright.errors import InputError, ShapeError
from tilewright.formats.packed import Packed
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.graph import Node, apply
from tilewright.ir.types import (
    INDEX_TYPES,
    ITEM_BYTES,
    NARROW_INTEGERS,
    Shape,
    Type,
    UnknownSizeError,
    show,
)
from tilewright.lang.orders import how_stored
from tilewright.lang.views import as_given, broadcast_node, permuted, reshaped, unbroadcast

constants: ContextVar[dict[int, Node]] = ContextVar("constants")
"""While a function is being traced: the arrays that it has captured, by identity."""

# NumPy builds a type's name anew on every request, which takes microseconds.
_DTYPE_NAMES = {np.dtype(name): name for name in ITEM_BYTES}


def dtype_name(dtype: Any) -> str:
    """For NumPy's types and PyTorch's."""
    try:
        is_torch = type(dtype).__module__ == "torch"
        return _DTYPE_NAMES[np.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)]
    except KeyError, TypeError:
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


# NumPy's methods that are the language's functions of the same name.
_METHODS = {
    "all", "any", "argmax", "argmin", "astype", "clip", "cumsum", "max", "mean", "min", "prod",
    "repeat", "round", "squeeze", "std", "sum", "swapaxes", "var",
}  # fmt: skip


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
        return sizes_of(self.node.type.shape)

    @property
    def ndim(self) -> int:
        return len(self.node.type.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.node.type.dtype)

    @property
    def T(self) -> Tensor:
        return Tensor(permuted(self.node, tuple(range(self.ndim))[::-1]))

    @property
    def mT(self) -> Tensor:
        """With the last two axes swapped."""
        if self.ndim < 2:
            raise ShapeError(f"mT: {show(self.node.type.shape)} is no matrix")
        return Tensor(permuted(self.node, (*range(self.ndim - 2), self.ndim - 1, self.ndim - 2)))

    @property
    def size(self) -> int:
        return int(math.prod(self.shape))

    def reshape(self, *shape: Any) -> Tensor:
        result: Tensor = _language().reshape(self, _spread(shape))
        return result

    def transpose(self, *axes: Any) -> Tensor:
        result: Tensor = _language().transpose(self, _spread(axes) if axes else None)
        return result

    def flatten(self) -> Tensor:
        return self.reshape(-1)

    ravel = flatten

    def copy(self) -> Tensor:
        return self

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(getattr(_language(), name), self)
        remedy = f"use tw.{name}" if name in _language().__all__ else "use tw's functions"
        raise AttributeError(f"a tensor has no {name!r}: {remedy}")

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __bool__(self) -> NoReturn:
        raise InputError(
            "a traced tensor has no value for `if`, `while`, `and` or `or` to test: choose with "
            "tw.where(condition, a, b), or pass a Python bool or int, which is compiled in"
        )

    def _has_no_value(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            "a traced tensor has no value for Python or NumPy to convert: compute with "
            "tilewright's functions, and index a NumPy array by a tensor as tw.asarray(array)[i]"
        )

    __float__ = __index__ = __array__ = _has_no_value
    __hash__ = object.__hash__

    def __array_function__(self, function: Any, *_: object) -> NoReturn:
        name = function.__name__
        remedy = f"use tw.{name}" if name in _language().__all__ else "write it with tw's functions"
        raise InputError(f"np.{name} cannot be traced: {remedy}, or call it outside tw.jit")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise InputError(
            "a tensor cannot be changed: make a new one with tw.where or tw.scatter_add"
        )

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

    def __neg__(self) -> Tensor:
        return elementwise("negative", self)

    def __pos__(self) -> Tensor:
        return self

    def __round__(self) -> Tensor:
        rounded: Tensor = _language().round(self)
        return rounded

    def __len__(self) -> int:
        if not self.ndim:
            raise ShapeError("a tensor with no axes has no length")
        return operator.index(self.shape[0])

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __lt__(self, other: Any) -> Tensor:
        return elementwise("less", self, other)

    def __le__(self, other: Any) -> Tensor:
        return elementwise("less_equal", self, other)

    def __gt__(self, other: Any) -> Tensor:
        return elementwise("less", other, self)

    def __ge__(self, other: Any) -> Tensor:
        return elementwise("less_equal", other, self)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return elementwise("equal", self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return ~elementwise("equal", self, other)

    def __and__(self, other: Operand) -> Tensor:
        return elementwise("bitwise_and", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return elementwise("bitwise_xor", self, other)

    def __or__(self, other: Callable[[Tensor], Tensor] | Operand) -> Tensor:
        """`x | f` is `f(x)`."""
        return other(self) if callable(other) else elementwise("bitwise_or", self, other)

    def __invert__(self) -> Tensor:
        return self == 0 if self.node.type.dtype == "bool" else self ^ -1

    __radd__, __rmul__, __rand__, __rxor__, __ror__ = __add__, __mul__, __and__, __xor__, __or__

    def _call(self, name: str, is_reflected: bool, other: Any) -> Tensor:
        result: Tensor = getattr(_language(), name)(*(self, other)[:: -1 if is_reflected else 1])
        return result

    __pow__, __rpow__ = partialmethod(_call, "pow", False), partialmethod(_call, "pow", True)
    __mod__ = partialmethod(_call, "remainder", False)
    __rmod__ = partialmethod(_call, "remainder", True)
    __floordiv__ = partialmethod(_call, "floor_divide", False)
    __rfloordiv__ = partialmethod(_call, "floor_divide", True)

    def __matmul__(self, other: Any) -> Tensor:
        from tilewright.lang.products import matmul

        if not (isinstance(other, Tensor | np.ndarray | Packed | list) or is_tensor(other)):
            return NotImplemented
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return Tensor(to_node(other)) @ self

    def __getitem__(self, key: Any) -> Tensor:
        from tilewright.lang.indexing import index

        return index(self, key)


Operand = Tensor | np.ndarray | float
Axes = int | Sequence[int] | None


def _spread(arguments: tuple[Any, ...]) -> Any:
    """NumPy's methods take one sequence, or its items."""
    return arguments[0] if len(arguments) == 1 and not isinstance(arguments[0], int) else arguments


def _language() -> Any:
    """Whose functions are written with this class."""
    return import_module("tilewright.lang")


def to_node(value: Operand | Packed, number_type: str | None = None) -> Node:
    """The node for a tensor, a captured array, a list or a number."""
    if isinstance(value, Tensor):
        return value.node
    captured = constants.get(None)
    if captured is None:
        raise InputError("a traced tensor was used after its jit function returned")
    if isinstance(value, NamedSize):
        raise UnknownSizeError([value.name])
    if isinstance(value, bool | np.bool_):
        return converted(_scalar(int(value), "int32"), "bool")
    if isinstance(value, int | float | np.number):
        is_whole = isinstance(value, int) and abs(value) < 2**63
        return _scalar(value, number_type or ("int64" if is_whole else "float32"))
    if isinstance(value, list | tuple):
        return _listed(value)
    if id(value) not in captured:
        captured[id(value)] = constant(value)
    return captured[id(value)]


def _listed(items: Sequence[Any]) -> Node:
    if _holds_tensor(items):
        return to_node(_language().stack(items))
    array = np.array(items)
    return constant(array.astype(np.float32) if array.dtype == np.float64 else array)


def _holds_tensor(value: object) -> bool:
    is_nested = isinstance(value, list | tuple) and any(map(_holds_tensor, value))
    return is_nested or isinstance(value, Tensor)


def constant(value: Any) -> Node:
    refuse_mask("what a jit function closes over", value)
    if how := how_stored(value):
        memory = constant(how.memory(value))
        memory.attributes["given"] = value  # or another array could take its identity
        return as_given(memory, how)
    if isinstance(value, Packed):
        kind = Type(value.shape, value.layout.format.dtype, value.layout)
    elif isinstance(value, np.ndarray) or is_tensor(value):
        kind = Type(tuple(value.shape), dtype_name(value.dtype))
    else:
        raise InputError(
            f"expected a tensor, a NumPy array or a number, not {type(value).__name__}"
        )
    return Node("constant", (), kind, {"value": value})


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
    if node.type.dtype == dtype:
        return node
    if dtype == "bool":
        return (Tensor(node) != 0).node
    return apply("astype", _zero_or_one(node), dtype=dtype)


def _zero_or_one(node: Node) -> Node:
    """In a caller's booleans, true may be any byte but 0. Pillow's is 255."""
    if node.type.dtype != "bool" or node.op in ELEMENTWISE:
        return node
    return combined("truth", node).node


def widened(value: Operand) -> Node:
    """As float32, in which all arithmetic on reals is done. float64 is never narrowed unasked."""
    node = to_node(value, "float32")
    return node if node.type.dtype == "float64" else converted(node, "float32")


def as_indices(value: Operand) -> Node:
    """Narrow integers are widened. The caller refuses what is no integer."""
    node = to_node(value, "int64")
    if node.type.dtype in NARROW_INTEGERS or 0 in node.type.shape:  # NumPy makes floats of []
        return converted(node, "int64")
    return node


def promoted(operands: Sequence[Operand], kept: Container[str]) -> list[Node]:
    """In float32; or in a type of integers or booleans, if all are such and it is `kept`.

    Narrow integers count as such only beside int32 or int64.
    """
    dtypes = {to_node(x).type.dtype for x in operands if type(x) is not int} or {"int64"}
    if dtypes == {"bool"} and "bool" in kept and int not in map(type, operands):
        return [_zero_or_one(to_node(x)) for x in operands]
    if not dtypes.isdisjoint(INDEX_TYPES):
        dtypes -= {*NARROW_INTEGERS}
    if dtypes <= {*INDEX_TYPES, "bool"} and "int32" in kept:
        dtype = "int64" if "int64" in dtypes else "int32"
        return [converted(to_node(x, dtype), dtype) for x in operands]
    return list(map(widened, operands))


def elementwise(op: str, *operands: Operand) -> Tensor:
    return combined(op, *promoted(operands, ELEMENTWISE[op].dtypes))


def combined(op: str, *nodes: Node) -> Tensor:
    """Broadcasting is put off until after the operation, so that it is never stored."""
    result, small = apply(op, *nodes), list(map(unbroadcast, nodes))
    if small == list(nodes):
        return Tensor(result)
    return Tensor(broadcast_node(apply(op, *small), result.type.shape))


def take_rows(table: Operand, indices: Operand | int) -> Tensor:
    source, rows = to_node(table), to_node(indices, "int64")
    if len(source.type.shape) != 1:
        return Tensor(apply("take", source, rows))
    column = reshaped(source, (*source.type.shape, 1))
    return Tensor(reshaped(apply("take", column, rows), rows.type.shape))


def taken_along(x: Tensor, indices: Tensor) -> Tensor:
    return Tensor(apply("take_along", x.node, indices.node))


def axes_of(name: str, x: Operand, axis: Axes) -> list[int]:
    shape = to_node(x).type.shape
    rank = len(shape)
    axes = range(rank) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    if not all(-rank <= each < rank for each in axes) or len({a % rank for a in axes}) < len(axes):
        raise ShapeError(f"{name}: the axis {axis} does not suit the shape {show(shape)}")
    return [each % rank for each in axes]


def axis_of(name: str, x: Operand, axis: object) -> int:
    if not isinstance(axis, int | np.integer):
        raise InputError(f"{name}: takes one axis, as an integer, not {axis!r}")
    return axes_of(name, x, int(axis))[0]


def sizes_of(shape: Shape) -> tuple[Any, ...]:
    """As users see them."""
    return tuple(NamedSize(size) if isinstance(size, str) else size for size in shape)


def shape_of(sizes: Any) -> Shape:
    """From what users write: a size or several, each a number or taken from a tensor's shape."""
    sizes = sizes if isinstance(sizes, Sequence) else [sizes]
    return tuple(s.name if isinstance(s, NamedSize) else operator.index(s) for s in sizes)
