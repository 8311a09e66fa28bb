"""Sliding windows over [batch, *space, channels], and the way back from them for gradients."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from tilewright.errors import InputError, ShapeError
from tilewright.ir.graph import apply
from tilewright.ir.types import known
from tilewright.lang.shapes import reshape, zeros
from tilewright.lang.tensor import Tensor
from tilewright.lang.views import padded, sliced, view

FEW_TAPS = 9


class Window(NamedTuple):
    """Along one axis. Padding that is negative cuts."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def count(self, size: int) -> int:
        room = self.before + size + self.after - (self.taps - 1) * self.dilation
        return (room - 1) // self.stride + 1


Windows = Sequence[Window]


def space(x: Tensor) -> tuple[int, ...]:
    return known(*x.node.type.shape[1:-1])


def parse(name: str, x: Tensor, taps: Any, stride: Any, padding: Any, dilation: Any) -> Windows:
    """Each setting is one for all axes, or one for each."""
    if x.ndim < 3:
        raise ShapeError(f"{name}: takes [batch, *space, channels], not {x.node.type}")

    def each(setting: str, value: Any, least: int, count: int = x.ndim - 2) -> list[int]:
        values = list(value) if isinstance(value, tuple | list) else [value] * count
        if len(values) != count or not all(hasattr(v, "__index__") and v >= least for v in values):
            raise InputError(
                f"{name}: {setting} is {value!r}, but must be 1 or {count} integers from {least} up"
            )
        return list(map(operator.index, values))

    settings = each("the window", taps, 1), each("stride", stride, 1), each("dilation", dilation, 1)
    sizes = space(x)
    pads = padding if isinstance(padding, tuple | list) else [padding] * len(sizes)
    if len(pads) != len(sizes):
        raise InputError(f"{name}: padding is {padding!r}, but there are {len(sizes)} axes to pad")
    windows = []
    for size, own, *plain in zip(sizes, pads, *settings, strict=True):
        window = Window(*plain)
        if own == "same":  # as many results as strides fit
            total = max(
                -size % window.stride - window.stride + 1 + (window.taps - 1) * window.dilation, 0
            )
            own = total // 2, total - total // 2
        windows.append(Window(*plain, *each("padding", 0 if own == "valid" else own, 0, 2)))
        if windows[-1].count(size) < 1:
            raise ShapeError(
                f"{name}: a window of {taps} does not fit in {sizes}; channels come last"
            )
    return windows


def with_padding(x: Tensor, windows: Windows, value: float = 0, is_stored: bool = False) -> Tensor:
    node = x.node
    for axis, window in enumerate(windows, 1):
        node = padded(node, axis, window.before, window.after, value)
    return Tensor(apply("copy", node) if is_stored and node is not x.node else node)


def has_many_taps(windows: Windows) -> bool:
    """So many that storing the padding costs less than each one's test for it."""
    return math.prod(window.taps for window in windows) > FEW_TAPS


def unfolded(x: Tensor, axis: int, window: Window) -> Tensor:
    """An axis that is padded already, as two: the windows, and their taps."""
    options = {"taps": window.taps, "stride": window.stride, "dilation": window.dilation}
    return Tensor(view("window", x.node, axis=axis, **options))


def each_tap(
    x: Tensor, windows: Windows, value: float = 0
) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """What each tap sees, in all windows."""
    whole, sizes = with_padding(x, windows, value, has_many_taps(windows)).node, space(x)
    for taps in itertools.product(*(range(window.taps) for window in windows)):
        node = whole
        for axis, (tap, window, size) in enumerate(zip(taps, windows, sizes, strict=True), 1):
            first = tap * window.dilation
            node = sliced(node, axis, range(first, 2**62, window.stride)[: window.count(size)])
        yield taps, Tensor(node)


def spread_back(
    x: Tensor, windows: Windows, gather: Callable[[Sequence[range], Windows], Tensor]
) -> Tensor:
    """The gradient of `x`, with no scattering and no products of zeros.

    Positions that are equal modulo the strides are read by the same taps. For each such phase,
    `gather` is given those taps, and the windows over the result's gradient that line up with them.
    """
    sizes, parts = space(x), []
    counts = [-(-size // window.stride) for size, window in zip(sizes, windows, strict=True)]
    for phase in itertools.product(*(range(window.stride) for window in windows)):
        readers = list(map(_readers, windows, phase, sizes, counts, strict=True))
        if all(taps for taps, _ in readers):
            part = gather(*zip(*readers, strict=True))
            if all(window.stride == 1 for window in windows):
                return part
            node = part[(slice(None), *[slice(None), None] * len(windows))].node
            for number, (offset, window) in enumerate(zip(phase, windows, strict=True)):
                node = padded(node, 2 * number + 2, offset, window.stride - 1 - offset)
            parts.append(Tensor(node))
    if not parts:
        return zeros(x.shape)
    whole = Tensor(apply("copy", reduce(operator.add, parts).node))
    lengths = [count * window.stride for count, window in zip(counts, windows, strict=True)]
    return reshape(whole, (x.shape[0], *lengths, x.shape[-1]))[(slice(None), *map(slice, sizes))]


def _readers(window: Window, phase: int, size: int, count: int) -> tuple[range, Window]:
    def lag(tap: int) -> int:
        return phase + window.before - tap * window.dilation

    common = math.gcd(window.stride, window.dilation)
    last = max((tap for tap in range(window.taps) if lag(tap) % window.stride == 0), default=-1)
    taps, first = range(last, -1, -window.stride // common), lag(last) // window.stride
    dilation = window.dilation // common
    after = first + count + (len(taps) - 1) * dilation - window.count(size)
    return taps, Window(len(taps), 1, dilation, -first, after)
