"""Convolution and pooling, on [batch, *space, channels] with any number of axes of space."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from tilewright.errors import ShapeError
from tilewright.ir.graph import apply
from tilewright.ir.types import known, same_size
from tilewright.lang import reductions, winograd
from tilewright.lang.eager import eager
from tilewright.lang.functions import maximum, real, where
from tilewright.lang.products import contract, factor, like_factors
from tilewright.lang.rules import with_gradient
from tilewright.lang.shapes import moveaxis, pad, permute_dims, reshape
from tilewright.lang.tensor import Operand, Tensor
from tilewright.lang.views import sliced
from tilewright.lang.windows import (
    Window,
    Windows,
    each_tap,
    has_many_taps,
    parse,
    space,
    spread_back,
    unfolded,
    with_padding,
)

MANY_GROUPS, NARROW_GROUP = 8, 4  # so many groups of so few channels are no products
MOST_TERMS = 40  # of such a sum, which is unrolled
SHORT_RUN = 16  # channels of a group
FEW_CHANNELS = 8  # with fewer, padding is stored, so that a row of taps can be read as one run


@eager
def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """`weight` is [*taps, channels / groups, outputs]. `padding` may be "same", or have pairs."""
    x, weight = factor(x), factor(weight)
    shape = known(*weight.node.type.shape)
    if not (
        x.ndim == len(shape) >= 3
        and groups >= 1
        and same_size(x.node.type.shape[-1], shape[-2] * groups)
        and shape[-1] % groups == 0
    ):
        raise ShapeError(
            f"conv: x is {x.node.type} and the weight {weight.node.type}, with {groups} groups; "
            "they must be [batch, *space, channels] and [*taps, channels / groups, outputs]"
        )
    result = _convolve(x, weight, parse("conv", x, shape[:-2], stride, padding, dilation), groups)
    return result if bias is None else result + bias


def patches(x: Tensor, windows: Windows, stores_padding: bool = False) -> Tensor:
    """A view: [batch, *windows, *taps, channels]."""
    is_stored = stores_padding or x.shape[-1] < FEW_CHANNELS
    return _unfolded(with_padding(x, windows, 0, is_stored), windows)


def _unfolded(x: Tensor, windows: Windows) -> Tensor:
    """Space is padded already, and comes just before the channels."""
    first = x.ndim - 1 - len(windows)
    for number, window in enumerate(windows):
        x = unfolded(x, first + 2 * number, window)
    places, taps = (range(start, x.ndim - 1, 2) for start in (first, first + 1))
    return permute_dims(x, [*range(first), *places, *taps, -1])


def _grouped_patches(x: Tensor, windows: Windows, groups: int) -> Tensor:
    """A narrow group is stored by itself, so that a row of its taps is one run."""
    if groups == 1 or x.shape[-1] > SHORT_RUN * groups:
        return _grouped(patches(x, windows), groups)
    return _unfolded(
        Tensor(apply("copy", _grouped(with_padding(x, windows), groups).node)), windows
    )


def _grouped(x: Tensor, groups: int) -> Tensor:
    """With the groups as a first axis."""
    return moveaxis(reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups)), -2, 0)


def _joined(x: Tensor) -> Tensor:
    return reshape(moveaxis(x, 0, -2), (*x.shape[1:-1], x.shape[0] * x.shape[-1]))


def _convolve(x: Tensor, weight: Tensor, windows: Windows, groups: int) -> Tensor:
    rank, is_depthwise = len(windows), groups > 1 and weight.shape[-2:] == (1, groups)
    has_tiles = groups == 1 and winograd.wins(x, weight, windows)
    if has_tiles:
        result = winograd.convolve(x, weight, windows)
    elif is_depthwise:
        result = reduce(
            operator.add, (seen * weight[(*tap, 0)] for tap, seen in each_tap(x, windows))
        )
    elif _has_narrow_groups(weight, groups):
        result = _across_groups(x, weight, windows, groups)
    elif groups == 1:
        result = contract(patches(x, windows), weight, 0, rank + 1)
    else:
        left, right = _grouped_patches(x, windows, groups), _grouped(weight, groups)
        result = _joined(contract(left, right, 1, rank + 1))

    def weight_gradient(g: Tensor) -> Tensor:
        if has_tiles:
            return winograd.weight_gradient(x, g, windows)
        if is_depthwise:
            seen = patches(x, windows, has_many_taps(windows))
            sums = reductions.sum(seen * g[(..., *[None] * rank, slice(None))], range(rank + 1))
            return reshape(sums, weight.shape)
        view = _grouped_patches(x, windows, groups)
        order = [0, *range(rank + 2, view.ndim), *range(1, rank + 2)]
        if groups == 1:
            return contract(permute_dims(view, order)[0], g, 0, rank + 1)
        return _joined(contract(permute_dims(view, order), _grouped(g, groups), 1, rank + 1))

    def backward(g: Tensor, y: Tensor) -> list[Tensor]:
        g = like_factors(g, x, weight)
        swapped = weight.mT if groups == 1 else _joined(_grouped(weight, groups).mT)

        def gather(taps: Sequence[range], over: Windows) -> Tensor:
            node = swapped.node
            for axis, chosen in enumerate(taps):
                node = sliced(node, axis, chosen)
            return _convolve(g, Tensor(node), over, groups)

        if groups == 1 and all(each == Window(each.taps, each.taps) for each in windows):
            return [_side_by_side(g, weight, x), weight_gradient(g)]
        return [spread_back(x, windows, gather), weight_gradient(g)]

    return with_gradient(result, [x, weight], backward)


def _has_narrow_groups(weight: Tensor, groups: int) -> bool:
    terms = math.prod(weight.shape[:-1])
    return groups >= MANY_GROUPS and weight.shape[-2] <= NARROW_GROUP and 0 < terms <= MOST_TERMS


def _across_groups(x: Tensor, weight: Tensor, windows: Windows, groups: int) -> Tensor:
    """With the groups as the last axis, since a product's columns would fill no vector."""

    def groups_last(x: Tensor) -> Tensor:
        return Tensor(
            apply("copy", reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups)).mT.node)
        )

    x, weight = with_padding(groups_last(x), windows, 0, True), groups_last(weight)
    bare = [window._replace(before=0, after=0) for window in windows]
    shape = (*x.shape[:-2], x.shape[-2] * groups)
    terms = (
        seen[..., None, channel * groups : (channel + 1) * groups] * weight[(*tap, channel)]
        for tap, seen in each_tap(reshape(x, shape), bare)
        for channel in range(x.shape[-2])
    )
    total = reduce(operator.add, terms)
    return reshape(total.mT, (*total.shape[:-2], total.shape[-2] * groups))


def _side_by_side(g: Tensor, weight: Tensor, x: Tensor) -> Tensor:
    """The gradient of `x` under windows that abut, as a ViT's do. Each tap would be a phase."""
    (*taps, channels, outputs), rank = weight.shape, x.ndim - 2
    flat = contract(g, reshape(weight, (math.prod(taps) * channels, outputs)).mT)
    pairs = [axis + more for axis in range(1, rank + 1) for more in (0, rank)]
    tiled = permute_dims(reshape(flat, (*g.shape[:-1], *taps, channels)), [0, *pairs, -1])
    covered = list(map(operator.mul, space(g), taps, strict=True))
    rest = [(0, size - own) for size, own in zip(space(x), covered, strict=True)]
    whole = reshape(tiled, (x.shape[0], *covered, channels))
    return pad(whole, [(0, 0), *rest, (0, 0)]) if any(map(any, rest)) else whole


def _pool_windows(name: str, x: Tensor, size: Any, stride: Any, padding: Any) -> Windows:
    return parse(name, x, size, size if stride is None else stride, padding, 1)


@eager
def max_pool(x: Operand, size: Any, stride: Any = None, padding: Any = 0) -> Tensor:
    """Of equal values, the first gets the gradient."""
    x = real(x)
    windows = _pool_windows("max_pool", x, size, stride, padding)
    taps = dict(each_tap(x, windows, -math.inf))
    numbers = {tap: number for number, tap in enumerate(taps)}

    def backward(g: Tensor, y: Tensor) -> list[Tensor]:
        winner: Any = -1
        for tap in reversed(taps):
            winner = where(taps[tap] == y, numbers[tap], winner)

        def gather(chosen: Sequence[range], over: Windows) -> Tensor:
            pairs = zip(each_tap(g, over), each_tap(winner, over), strict=True)
            shares = (
                where(
                    won == numbers[tuple(map(operator.getitem, chosen, tap, strict=True))], share, 0
                )
                for (tap, share), (_, won) in pairs
            )
            return reduce(operator.add, shares)

        return [spread_back(x, windows, gather)]

    return with_gradient(Tensor(apply("copy", reduce(maximum, taps.values()).node)), [x], backward)


@eager
def avg_pool(x: Operand, size: Any, stride: Any = None, padding: Any = 0) -> Tensor:
    """Padding counts as zeros."""
    x = real(x)
    windows = _pool_windows("avg_pool", x, size, stride, padding)
    share = 1 / math.prod(window.taps for window in windows)

    def pooled(x: Tensor, over: Windows) -> Tensor:
        return reduce(operator.add, (seen for _, seen in each_tap(x, over))) * share

    return with_gradient(
        pooled(x, windows), [x], lambda g, y: [spread_back(x, windows, lambda _, w: pooled(g, w))]
    )
