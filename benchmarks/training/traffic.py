"""The bytes that a convolution, a batch norm and a ReLU move, counted from their plans."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from unittest.mock import patch

import numpy as np

import tilewright as tw
from tilewright.lang import winograd
from tilewright.lang.convolution import patches
from tilewright.lang.windows import parse

from ..tables import table

# Those of ResNet-50 whose windows overlap: the side, channels, outputs, window and stride.
LAYERS = [
    (224, 3, 64, 7, 2),
    (56, 64, 64, 3, 1),
    (56, 128, 128, 3, 2),
    (28, 128, 128, 3, 1),
    (28, 256, 256, 3, 2),
    (14, 256, 256, 3, 1),
    (14, 512, 512, 3, 2),
    (7, 512, 512, 3, 1),
]


def fused(x: tw.Tensor, w: tw.Tensor, stride: int) -> tw.Tensor:
    return tw.conv(x, w, stride=stride, padding=w.shape[0] // 2)


def im2col(x: tw.Tensor, w: tw.Tensor, stride: int) -> tw.Tensor:
    """With the patches in memory."""
    windows = parse("conv", x, w.shape[:2], stride, w.shape[0] // 2, 1)
    rows = tw.reshape(patches(x, windows), (-1, int(np.prod(w.shape[:3]))))
    return rows @ tw.reshape(w, (-1, w.shape[-1]))


def megabytes(convolve: Callable[..., tw.Tensor], batch: int, layer: tuple[int, ...]) -> float:
    side, channels, outputs, size, stride = layer
    shapes = (batch, side, side, channels), (size, size, channels, outputs), *[(outputs,)] * 2

    def unit(x: tw.Tensor, w: tw.Tensor, scale: tw.Tensor, shift: tw.Tensor) -> tw.Tensor:
        return tw.relu(convolve(x, w, stride) * scale + shift)

    with redirect_stdout(io.StringIO()):
        report = tw.jit(unit).inspect(*(np.zeros(shape, np.float32) for shape in shapes))
    return report.moved_bytes / 1e6


def render() -> str:
    body = []
    for batch in (1, 8):
        stored, default = (
            sum(megabytes(f, batch, each) for each in LAYERS) for f in (im2col, fused)
        )
        with patch.object(winograd, "wins", lambda *_: False):
            direct = sum(megabytes(fused, batch, each) for each in LAYERS)
        cells = (f"{own:.0f} (**{1 - own / stored:.0%}** fewer)" for own in (direct, default))
        body.append([f"batch {batch}", f"{stored:.0f}", *cells, "58%"])
    header = "MB moved", "im2col and GEMM", "fused", "with Winograd where it is faster", "target"
    return table(header, body, labels=1)
