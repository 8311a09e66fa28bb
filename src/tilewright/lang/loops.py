"""Kernels written index by index.

A loop's body is traced once, for all its indices together: each index is an axis of its own, and a
subscript is a view. What results is ordinary operations, which fuse and have gradients.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from tilewright.errors import InputError, OutOfRangeError, ShapeError
from tilewright.ir.graph import Node, ancestry, apply, is_contiguous, next_serial
from tilewright.ir.ops import Kind
from tilewright.ir.types import Size, known, show
from tilewright.lang import reductions, trees
from tilewright.lang.functions import asarray
from tilewright.lang.shapes import arange, broadcast_to, permute_dims, reshape, squeeze
from tilewright.lang.tensor import NamedSize, Operand, Tensor, shape_of, to_node
from tilewright.lang.tracing import jit
from tilewright.lang.views import sliced


class _Loops(NamedTuple):
    """Those that are being traced."""

    sizes: tuple[Any, ...]  # an inner loop's axes come first
    elements: set[Node]  # indices, subscripts and inner loops' results
    start: int  # a serial from before the outermost


_enclosing: ContextVar[_Loops | None] = ContextVar("enclosing", default=None)


def element(value: Tensor, *indices: Operand) -> Tensor:
    """Note that a value, found by these indices, is one number for each turn of the loops."""
    if loops := _enclosing.get():
        for each in indices:
            _check_element(to_node(each), loops)
        loops.elements.add(value.node)
    return value


def _check_element(result: Node, loops: _Loops) -> None:
    """A loop's index is an axis, which any operation on axes would silently mix."""
    verdicts: dict[Node, bool] = {}
    for node in ancestry([result], loops.start):
        if node in loops.elements:
            verdicts[node] = True
        elif any(operand in verdicts for operand in node.operands):
            verdicts[node] = (node.kind is Kind.ELEMENTWISE or node.op == "alias") and all(
                verdicts.get(operand, set(operand.type.shape) <= {1}) for operand in node.operands
            )
    if not verdicts.get(result, set(result.type.shape) <= {1}):
        raise ShapeError(
            "a loop's body works on single elements: give each tensor an index for every axis, "
            "and use tw.reduce or tw.maximum in place of functions with an axis"
        )


def is_turn(value: Tensor) -> bool:
    """Whether it depends on the index of a loop."""
    loops = _enclosing.get()
    return loops is not None and not loops.elements.isdisjoint(ancestry([value.node], loops.start))


class Index(Tensor):
    """A loop's index, times a whole number, plus another."""

    __slots__ = ("count", "offset", "place", "step")

    def __init__(self, place: int, count: Any, step: int = 1, offset: int = 0) -> None:
        """`place` counts the axes after its own."""
        self.place, self.count, self.step, self.offset = place, count, step, offset
        values = arange(count) if (step, offset) == (1, 0) else arange(count) * step + offset
        super().__init__(reshape(values, (count, *[1] * place)).node)
        element(self)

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
    loops = _enclosing.get()
    if not (loops and any(isinstance(part, Tensor) and is_turn(part) for part in parts)):
        return []
    if (
        is_turn(x)
        or len(parts) != x.ndim
        or any(isinstance(p, slice) or p is None or p is ... for p in parts)
    ):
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
    if is_strided and places[-1] == 0 and len(indices) < len(loops.sizes):
        node = apply("copy", node)  # it is read many times, and then in whole vectors
    sizes = [indices[p].count if p in indices else 1 for p in range(places[0], -1, -1)]
    # The subscript may change nothing, but only it is an element, and not the array itself.
    return [element(Tensor(apply("alias", reshape(Tensor(node), sizes).node)))]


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
    outer = _enclosing.get() or _Loops((), set(), next_serial())
    loops = sizes + outer.sizes
    with _enclosing.set(outer._replace(sizes=loops)):
        result = body(*(Index(len(loops) - 1 - axis, size) for axis, size in enumerate(sizes)))

    def spread(value: Operand) -> Tensor:
        own = asarray(value).shape
        _check_element(to_node(value), outer)
        own = own if len(own) <= len(loops) else ()
        value = reshape(value, own)
        return broadcast_to(value, sizes + ((1,) * (len(loops) - len(own)) + own)[len(sizes) :])

    values: list[Operand] = []
    skeleton = trees.flatten(result, lambda item: not isinstance(item, tuple | list | dict), values)
    return trees.unflatten(skeleton, map(spread, values)), sizes


def _at_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Outside `jit` it is traced on every call, since what a body closes over may have changed."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return jit(lambda: function(*args, **kwargs))()

    return call


@_at_once
def parallel_for(shape: Any, body: Callable[..., Any]) -> Any:
    """The tensor, or the tuple of them, whose element at each index is `body(*index)`."""
    if _enclosing.get():
        raise InputError("parallel_for cannot be nested: give one of them all the sizes")
    return _traced(shape, body)[0]


@_at_once
def reduce(shape: Any, body: Callable[..., Any], op: str = "sum") -> Any:
    """The "sum", "mean", "max" or "min" of `body(*index)` over every index."""
    if op not in ("sum", "mean", "max", "min"):
        raise InputError(f'reduce: op is "sum", "mean", "max" or "min", not {op!r}')
    result, sizes = _traced(shape, body)
    axes = range(len(sizes))
    return trees.replace(
        result, Tensor, lambda x: element(squeeze(getattr(reductions, op)(x, axes, True), axes))
    )
