"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), as in Lavin and Gray (2016).

A tile of 16 results takes 36 products in place of 144. Its error is about ten times as large.
"""

import math
import operator
from functools import reduce

import numpy as np

from tilewright.ir.graph import apply, is_contiguous
from tilewright.ir.types import volume
from tilewright.lang.products import contract
from tilewright.lang.shapes import concat, permute_dims, reshape
from tilewright.lang.tensor import Tensor
from tilewright.lang.windows import Window, Windows, space, unfolded, with_padding

TILE = 4
# What transforming one value costs, in products, and gathering one for a plain convolution.
INPUT_COST, WEIGHT_COST, GATHER_COST = 32, 30, 8
CACHED_VALUES = 4 << 20  # more transformed ones than this cost twice as much
_POINTS = 0, 1, -1, 2, -2  # at which the polynomials are evaluated, and then at infinity


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_SIZES = [math.prod(p - q for q in _POINTS if q != p) for p in _POINTS] + [1]
_OUTPUT, _WEIGHT = _powers(TILE).T, _powers(3) / np.c_[_SIZES]
_INPUT = (np.linalg.inv(_powers(6)).T * np.c_[_SIZES]).round()


def _counts(x: Tensor, windows: Windows) -> list[int]:
    return [window.count(size) for window, size in zip(windows, space(x), strict=True)]


def wins(x: Tensor, weight: Tensor, windows: Windows) -> bool:
    """A named batch counts as one image."""
    if [window[:3] for window in windows] != [(3, 1, 1)] * 2 or {x.dtype, weight.dtype} != {
        np.dtype("f")
    }:
        return False
    images, (channels, outputs) = volume(x.node.type.shape[:1])[0], weight.shape[-2:]
    counts = _counts(x, windows)
    tiles = images * math.prod(-(-count // TILE) for count in counts)
    transformed = 36 * tiles * (channels + outputs)
    cost = 36 * (tiles + WEIGHT_COST) * channels * outputs
    cost += transformed * INPUT_COST * (1 + (transformed > CACHED_VALUES))
    return bool(cost < 0.75 * 9 * images * math.prod(counts) * channels * (outputs + GATHER_COST))


def _mixed(x: Tensor, axis: int, matrix: np.ndarray) -> Tensor:
    """The matrix times one axis, which moves to just before the channels. It is one kernel."""
    parts = [x[(*[slice(None)] * axis, tap)] for tap in range(matrix.shape[1])]
    sums = [
        reduce(operator.add, [p if c == 1 else p * c for p, c in zip(parts, row, strict=True) if c])
        for row in matrix.tolist()
    ]
    return reshape(concat(sums, -1), (*sums[0].shape[:-1], len(matrix), x.shape[-1]))


def _tiles(x: Tensor, windows: Windows, matrix: np.ndarray) -> Tensor:
    """[6, 6, batch, tiles down, tiles across, channels]."""
    fuller = [
        window._replace(after=window.after + -count % TILE)
        for window, count in zip(windows, _counts(x, windows), strict=True)
    ]
    tile = Window(matrix.shape[1], TILE)
    rows = _mixed(unfolded(with_padding(x, fuller), 1, tile), 2, matrix)
    return permute_dims(_mixed(unfolded(rows, 2, tile), 3, matrix), (3, 4, 0, 1, 2, 5))


def convolve(x: Tensor, weight: Tensor, windows: Windows) -> Tensor:
    weight = weight if is_contiguous(weight.node) else Tensor(apply("copy", weight.node))
    spectrum = permute_dims(_mixed(_mixed(weight, 0, _WEIGHT), 0, _WEIGHT), (1, 2, 0, 3))
    rows = _mixed(contract(_tiles(x, windows, _INPUT), spectrum, 2), 0, _OUTPUT)
    tiles = _mixed(permute_dims(rows, (1, 2, 4, 3, 0, 5)), 4, _OUTPUT)
    batch, down, _, across, _, outputs = tiles.shape
    height, width = _counts(x, windows)
    return reshape(tiles, (batch, down * TILE, across * TILE, outputs))[:, :height, :width]


def weight_gradient(x: Tensor, g: Tensor, windows: Windows) -> Tensor:
    inputs = permute_dims(_tiles(x, windows, _INPUT), (0, 1, 5, 2, 3, 4))
    spectrum = contract(inputs, _tiles(g, [Window(1)] * 2, _OUTPUT.T), 2, 3)
    return permute_dims(_mixed(_mixed(spectrum, 0, _WEIGHT.T), 0, _WEIGHT.T), (1, 2, 0, 3))
