"""Rounding to int4 so that a matrix's products, rather than its weights, stay close.

This is GPTQ, in the form that needs no inverse: with the inputs' second moments factored as
L D L', the input channels are rounded from last to first, and each is first moved by L's share of
the errors made so far. What remains of the error in the products is then in proportion to D.
"""

import numpy as np

from tilewright import blas
from tilewright.formats.int4 import GROUP, INT4, MAX_MULTIPLIER, ZERO

# Of the step at which a group's largest value just fits. Clipping that value often pays.
_SHRINKS = (1.0, 0.93, 0.86, 0.79, 0.72)
_HEADROOM = 1.1  # for groups that earlier errors make larger


def factor(moments: np.ndarray) -> np.ndarray:
    """Overwrite a positive definite matrix with its L, below the diagonal, and return D."""
    diagonal = np.empty(len(moments), np.float32)
    for start in range(0, len(moments), GROUP):
        own, rest = slice(start, start + GROUP), slice(start + GROUP, None)
        # Eliminating in a block, with the identity beside it, leaves the inverse of its L there.
        block = np.concat([moments[own, own], np.eye(GROUP)], axis=1)
        for row in range(GROUP - 1):
            shares = block[row + 1 :, row] / block[row, row]
            block[row + 1 :, row + 1 :] -= shares[:, None] * block[row, row + 1 :]
            block[row + 1 :, row] = shares
        moments[own, own], diagonal[own] = block[:, :GROUP], block.diagonal()
        below = blas.matmul(moments[rest, own], block[:, GROUP:].T.astype(np.float32))
        moments[rest, own] = lower = below / diagonal[own]
        blas.gemm(below, lower.T, moments[rest, rest], alpha=-1.0, beta=1.0)
    return diagonal


def round_to_int4(columns: np.ndarray, lower: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For float32 [N, K] weights and a factored matrix: the values to store, and column scales."""
    weights = np.ascontiguousarray(columns.T)
    scales = np.maximum(np.abs(weights).max(0) * (_HEADROOM / ZERO / MAX_MULTIPLIER), 1e-18)
    weights = weights / scales
    codes, errors = np.empty_like(weights), np.empty_like(weights)
    multipliers = np.empty((len(weights) // GROUP, len(columns)), np.float32)
    for group in reversed(range(len(multipliers))):
        start, stop = group * GROUP, (group + 1) * GROUP
        targets = weights[start:stop] + blas.matmul(lower[stop:, start:stop].T, errors[stop:])
        steps = multipliers[group] = _best_steps(targets)
        shares = np.ascontiguousarray(lower[start:stop, start:stop].T)
        for row in reversed(range(start, stop)):
            at = row - start
            target = targets[at] + blas.matmul(shares[at, at + 1 :], errors[row + 1 : stop])
            codes[row] = _codes(target, steps)
            errors[row] = weights[row] - codes[row] * steps
    return INT4.join(codes.T, multipliers.T), scales


def _codes(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    codes: np.ndarray = np.rint(values / steps)
    np.maximum(codes, -ZERO, out=codes)
    np.minimum(codes, ZERO - 1, out=codes)
    return codes


def _best_steps(values: np.ndarray) -> np.ndarray:
    """For each column of one group, the multiplier that leaves the least squared error."""
    highest, lowest = values.max(0), values.min(0)
    signs = np.where(highest > -lowest, np.float32(-1), np.float32(1))
    fitting = np.maximum(highest, -lowest) / ZERO
    trials = np.array([signs * np.rint(fitting * s).clip(1, MAX_MULTIPLIER) for s in _SHRINKS])
    losses = [np.square(values - _codes(values, steps) * steps).sum(0) for steps in trials]
    return np.take_along_axis(trials, np.argmin(losses, axis=0)[None], 0)[0]  # type: ignore[no-any-return]
