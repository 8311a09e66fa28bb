"""Matrices quantised after three changes of basis that leave their products the same.

1. Each input channel is scaled, and the inverse moves into the weights, so that the two share the
   channel's range.
2. Both sides are rotated in blocks of 64, which spreads outliers over their neighbours.
3. Where asked, the input's mean is taken out and its product added back as a bias.
"""

from dataclasses import dataclass

import numpy as np

from tilewright import lang as tw
from tilewright.formats import INT8
from tilewright.formats.packed import Packed
from tilewright.lang import Tensor


@dataclass(frozen=True, eq=False)
class Conditioned:
    """Stands in for a matrix on the right of `@`. Fusion makes all of it one kernel."""

    values: Packed
    column_scales: np.ndarray
    channel_scales: np.ndarray | None = None  # without these, only the columns are scaled
    channel_means: np.ndarray | None = None
    bias: np.ndarray | None = None

    def __rmatmul__(self, x: Tensor) -> Tensor:
        product = self._rotated(x) @ self.values * self.column_scales
        return product if self.bias is None else product + self.bias

    def routed(self, x: Tensor, choices: Tensor) -> Tensor:
        """For a stack of matrices, whose column scales and biases have a row each."""
        product = tw.routed_matmul(self._rotated(x), self.values, choices)
        product = product * tw.take(self.column_scales, choices)
        return product if self.bias is None else product + tw.take(self.bias, choices)

    def _rotated(self, x: Tensor) -> Tensor:
        if self.channel_scales is None:
            return x
        centred = x if self.channel_means is None else x - self.channel_means
        return tw.hadamard(centred * self.channel_scales)


def channel_scales(input_squares: np.ndarray, weight_squares: np.ndarray) -> np.ndarray:
    """What to multiply each input channel by, from the mean squares of inputs and weights."""

    def relative(squares: np.ndarray) -> np.ndarray:
        # A channel that calibration hardly used may be busy on other text, so none is very small.
        typical = float(np.median(squares) or np.mean(squares) or 1.0)
        shares: np.ndarray = squares / typical
        return shares.clip(0.01)

    # Without mixed signs, an offset common to a row's channels, as after GELU, would be rotated
    # into the first value of every block, and those few would set the row's scale.
    signs = np.random.default_rng(0).choice([-1, 1], len(input_squares))
    sizes = (relative(weight_squares) / relative(input_squares)) ** 0.25
    return np.asarray(signs * sizes, np.float32)


@tw.jit(shapes={"rows": ["count", ...]})
def rotated(rows: Tensor, scales: Tensor, means: Tensor) -> Tensor:
    return tw.hadamard((rows - means) * scales)


@tw.jit(shapes={"rows": ["count", ...]})
def in_int8(rows: Tensor, scales: Tensor, means: Tensor) -> tuple[Tensor, ...]:
    """Conditioned rows' values and scales."""
    return INT8.quantize(tw, rotated(rows, scales, means))


@tw.jit(shapes={"columns": ["count", ...]})
def quantize(columns: Tensor, scales: Tensor, means: Tensor) -> tuple[Tensor, ...]:
    """For [N, K] weights: int8 values, column scales, the bias, and sums of squares by channel."""
    values, column_scales = INT8.quantize(tw, tw.hadamard(columns / scales))
    return values, column_scales[:, 0], tw.sum(columns * means, -1), tw.sum(columns * columns, 0)
