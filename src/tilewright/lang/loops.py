"""Kernels written index by index.

A loop's body is traced once, for all its indices together: each index is an axis of its own, and a
subscript is a view. What results is ordinary operations, which fuse and have gradients.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from tilewright.errors import InputError, OutOfRangeError, ShapeError
from tilewright.ir.graph import apply, is_contiguous
from tilewright.ir.types import Size, known, show
from tilewright.lang import reductions, trees
from tilewright.lang.eager import eager
from tilewright.lang.functions import asarray
from tilewright.lang.shapes import arange, broadcast_to, permute_dims, reshape, squeeze
from tilewright.lang.tensor import NamedSize, Operand, Tensor, shape_of, sliced, to_node

_enclosing: ContextVar[tuple[Any, ...]] = ContextVar("enclosing", default=())
"""The sizes of the loops that are being traced. An inner one's axes come first."""


class Index(Tensor):
    """A loop's index, times a whole number, plus another."""

    __slots__ = ("count", "offset", "place", "step")

    def __init__(self, place: int, count: Any, step: int = 1, offset: int = 0) -> None:
        """`place` counts the axes after its own."""
        self.place, self.count, self.step, self.offset = place, count, step, offset
        values = arange(count) if (step, offset) == (1, 0) else arange(count) * step + offset
        super().__init__(reshape(values, (count, *[1] * place)).node)

    def __add__(self, other: Operand) -> Tensor:
        if type(other) is not int:
            return super().__add__(other)
        return Index(self.place, self.count, self.step, self.offset + other)

    def __mul__(self, other: Operand) -> Tensor:
        if type(other) is not int or not other:
            return super().__mul__(other)
        return Index(self.place, self.count, self.step * other, self.offset * other)

    def __sub__(self, other: Operand) -> Tensor:
        return self + -other if type(other) is int else super().__sub__(other)

    def __rsub__(self, other: Any) -> Tensor:
        reversed_: Tensor = self * -1 + other
        return reversed_

    __radd__, __rmul__ = __add__, __mul__


def viewed(x: Tensor, parts: Sequence[Any]) -> list[Tensor]:
    """The subscript as a view, if each part is a number or a different loop's index."""
    if not (_enclosing.get() and any(isinstance(part, Tensor) for part in parts)):
        return []
    if len(parts) != x.ndim or any(isinstance(p, slice) or p is None or p is ... for p in parts):
        shape = show(x.node.type.shape)
        raise ShapeError(f"in a loop, give one index for each axis of {shape}; sum with tw.reduce")
    indices = {part.place: part for part in parts if isinstance(part, Index)}
    if len(indices) + sum(type(part) is int for part in parts) < len(parts):
        return []
    node = x[tuple(slice(None) if isinstance(part, Index) else part for part in parts)].node
    for axis, index in enumerate(indices.values()):
        count, size = shape_of(index.count)[0], node.type.shape[axis]
        if (count, index.step, index.offset) != (size, 1, 0):
            node = sliced(node, axis, _range(index, count, size))
    places = sorted(indices, reverse=True)
    node = permute_dims(Tensor(node), [list(indices).index(place) for place in places]).node
    is_strided = not is_contiguous(node) and places[-1] != list(indices)[-1]
    if is_strided and places[-1] == 0 and len(indices) < len(_enclosing.get()):
        node = apply("copy", node)  # it is read many times, and then in whole vectors
    sizes = [indices[p].count if p in indices else 1 for p in range(places[0], -1, -1)]
    return [reshape(Tensor(node), sizes)]


def _range(index: Index, count: Size, size: Size) -> range:
    count, size = known(count, size)
    chosen = range(index.offset, index.offset + count * index.step, index.step)
    for end in (chosen[0], chosen[-1]) if chosen else ():
        if not 0 <= end < size:
            raise OutOfRangeError(
                f"index {end} is outside an axis of size {size}: shorten the loop, or use tw.pad"
            )
    return chosen


def _traced(shape: Any, body: Callable[..., Any]) -> tuple[Any, tuple[Any, ...]]:
    """The body's results, each with an axis for every loop; and the new loops' sizes."""
    sizes = tuple(NamedSize(s) if isinstance(s, str) else s for s in shape_of(shape))
    loops = sizes + _enclosing.get()
    token = _enclosing.set(loops)
    try:
        result = body(*(Index(len(loops) - 1 - axis, size) for axis, size in enumerate(sizes)))
    finally:
        _enclosing.reset(token)

    def spread(value: Operand) -> Tensor:
        own = asarray(value).shape
        if len(own) > len(loops):
            raise ShapeError(f"a loop's body gives single elements, not {to_node(value).type}")
        return broadcast_to(value, sizes + ((1,) * (len(loops) - len(own)) + own)[len(sizes) :])

    values: list[Operand] = []
    skeleton = trees.flatten(result, lambda item: not isinstance(item, tuple | list | dict), values)
    return trees.unflatten(skeleton, map(spread, values)), sizes


@eager
def parallel_for(shape: Any, body: Callable[..., Any]) -> Any:
    """The tensor, or the tuple of them, whose element at each index is `body(*index)`."""
    if _enclosing.get():
        raise InputError("parallel_for cannot be nested: give one of them all the sizes")
    return _traced(shape, body)[0]


@eager
def reduce(shape: Any, body: Callable[..., Any], op: str = "sum") -> Any:
    """The "sum", "mean", "max" or "min" of `body(*index)` over every index."""
    if op not in ("sum", "mean", "max", "min"):
        raise InputError(f'reduce: op is "sum", "mean", "max" or "min", not {op!r}')
    result, sizes = _traced(shape, body)
    axes = range(len(sizes))
    return trees.replace(
        result, Tensor, lambda x: squeeze(getattr(reductions, op)(x, axes, True), axes)
    )
