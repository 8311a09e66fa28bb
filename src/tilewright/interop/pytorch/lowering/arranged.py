"""A value of PyTorch's as a tensor whose axes stay as they lie in memory.

PyTorch flattens around every product, and spells images channels first. Taken literally, those
views would end fusion, and flattening two named sizes would compile their values in. So `view` and
`permute` only change which of the tensor's axes make up each of PyTorch's.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from tilewright.errors import InputError
from tilewright.ir.graph import Node
from tilewright.ir.types import Shape, Size, known, volume
from tilewright.lang.orders import inverse
from tilewright.lang.tensor import Tensor
from tilewright.lang.views import permuted, reshaped

Dims = Sequence[Shape]
"""PyTorch's axes, each as the sizes whose product it is. An axis of 1 has none."""


class Unsupported(InputError):
    """PyTorch has to run this operation. The message says what it has that we lack."""


class Spec(NamedTuple):
    """What PyTorch expects of a result."""

    dims: Dims
    dtype: str

    @property
    def shape(self) -> Shape:
        return tuple(map(merged, self.dims))


def flat[T](groups: Iterable[Iterable[T]]) -> tuple[T, ...]:
    return tuple(chain.from_iterable(groups))


def merged(dim: Shape) -> Size:
    return dim[0] if len(dim) == 1 else math.prod(known(*dim))


@dataclass(frozen=True, eq=False)
class Arranged:
    tensor: Tensor
    groups: Sequence[tuple[int, ...]]  # for each of PyTorch's axes, the tensor's, outermost first

    @staticmethod
    def of(tensor: Tensor, dims: Dims | None = None) -> Arranged:
        """The tensor's axes in their own order: as many for each dim as it has sizes, or one."""
        node, axes = tensor.node, tuple(range(tensor.ndim))
        if node.op == "permute":
            node, axes = node.operands[0], node.attributes["axes"]
        ends = accumulate([1] * len(axes) if dims is None else map(len, dims), initial=0)
        return Arranged(Tensor(node), [axes[start:stop] for start, stop in pairwise(ends)])

    @property
    def ndim(self) -> int:
        return len(self.groups)

    @property
    def dtype(self) -> str:
        return self.tensor.node.type.dtype

    @property
    def axes(self) -> list[tuple[int, ...]]:
        """The groups without axes of 1."""
        shape = self.tensor.node.type.shape
        return [tuple([axis for axis in group if shape[axis] != 1]) for group in self.groups]

    @property
    def dims(self) -> list[Shape]:
        shape = self.tensor.node.type.shape
        return [tuple([shape[axis] for axis in group]) for group in self.axes]

    @property
    def order(self) -> list[int]:
        """PyTorch's axes, from the outermost in memory."""
        axes = self.axes
        return sorted(range(self.ndim), key=lambda dim: max(axes[dim], default=-1))

    def holding(self, tensor: Tensor) -> Arranged:
        """For a tensor that was computed from this one, and has kept its axes."""
        return Arranged(tensor, self.groups)

    def permuted(self, order: Iterable[int]) -> Arranged:
        return Arranged(self.tensor, [self.groups[dim] for dim in order])

    def reshaped(self, dims: Dims) -> Arranged:
        """Axes are regrouped, and split where needed. Only sizes that interlock are copied."""
        shape = self.tensor.node.type.shape
        pending = [(axis, shape[axis]) for axis in flat(self.axes)]
        pieces: list[list[Size]] = [[] for _ in shape]
        groups: list[list[tuple[int, int]]] = [[] for _ in dims]
        for group, (number, names) in zip(groups, map(volume, dims), strict=True):
            while number != 1 or names:
                axis, size = pending.pop(0) if pending else (0, 0)
                if isinstance(size, str) and size in names:
                    names.remove(size)
                elif isinstance(size, int) and size and number % size == 0:
                    number //= size
                elif isinstance(size, int) and size and not names and size % number == 0:
                    pending.insert(0, (axis, size // number))
                    size, number = number, 1
                else:
                    return Arranged.of(self.spelled(flat(dims)), dims)
                group.append((axis, len(pieces[axis])))
                pieces[axis].append(size)
        if pending:
            return Arranged.of(self.spelled(flat(dims)), dims)
        starts = [*accumulate((len(each) or 1 for each in pieces), initial=0)]
        split = reshaped(self.tensor.node, flat(each or [1] for each in pieces))
        return Arranged(Tensor(split), [tuple(starts[a] + n for a, n in each) for each in groups])

    def spelled(self, shape: Sequence[Size]) -> Tensor:
        """Its elements in PyTorch's order, as a tensor of this shape."""
        node: Node = self.tensor.node
        if (axes := flat(self.axes)) != tuple(sorted(axes)):
            ones = (axis for axis in range(self.tensor.ndim) if axis not in axes)
            node = permuted(node, (*ones, *axes))
        return Tensor(reshaped(node, tuple(shape)))

    def plain(self) -> Tensor:
        """With PyTorch's own axes."""
        return self.spelled(list(map(merged, self.dims)))

    def lined(self, dim: int, is_last: bool = False) -> tuple[Arranged, int]:
        """The same value with one axis for a dim, the innermost if asked; and that axis."""
        if not self.ndim:
            raise Unsupported("an axis of a single number")
        dim, group = dim % self.ndim, self.groups[dim]
        if len(group) == 1 and (not is_last or group[0] == self.tensor.ndim - 1):
            return self, group[0]
        order = sorted(self.order, key=lambda each: is_last and each == dim)
        dims = [(merged(own),) if n == dim else own for n, own in enumerate(self.dims)]
        dims = [dims[each] for each in order]
        tensor = self.permuted(order).spelled(flat(dims))
        ends = accumulate(map(len, dims), initial=0)
        groups = [tuple(range(*pair)) for pair in pairwise(ends)]
        lined = Arranged(tensor, groups).permuted(inverse(order))
        return lined, lined.groups[dim][0]

    def beside(self, leader: Arranged) -> Tensor:
        """As a tensor that broadcasts against the leader's, as it does in PyTorch."""
        shape, dims = leader.tensor.node.type.shape, [()] * (leader.ndim - self.ndim) + self.dims
        own = {axis for group, dim in zip(leader.axes, dims, strict=True) if dim for axis in group}
        axes = flat(leader.axes)
        split = self.reshaped([(shape[axis],) * (axis in own) for axis in axes])
        target = [size if axis in own else 1 for axis, size in enumerate(shape)]
        unneeded = max(min(min(own, default=len(shape)), len(shape) - self.tensor.ndim), 0)
        ascending = sorted(range(len(axes)), key=axes.__getitem__)  # `axes` may have gaps
        return split.permuted(ascending).spelled(target[unneeded:])
