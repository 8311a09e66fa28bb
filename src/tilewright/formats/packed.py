"""A weight matrix laid out in the order in which a GEMM kernel reads it."""

from dataclasses import dataclass

import numpy as np

from tilewright.formats.base import Format


@dataclass(frozen=True)
class Layout:
    """Panels of neighbouring columns, each stored as [K / run, panel, run]; the last is padded.

    With `planes` above 1, K is cut into that many equal planes and the dot step takes two values
    from each at a time, plane p paired with plane p + planes / 2. `bias` is added to every value,
    for instructions that want their weights unsigned.
    """

    format: Format
    panel: int
    lanes: int
    run: int = 1
    planes: int = 1
    bias: int = 0

    def shape(self, depth: int, columns: int) -> tuple[int, ...]:
        return -(-columns // self.panel), depth // self.run, self.panel, self.run

    def arrange(self, columns: np.ndarray, out: np.ndarray) -> None:
        """Write [N, K] values into the leading panels of `out`."""
        if padding := -len(columns) % self.panel:
            columns = np.pad(columns, ((0, padding), (0, 0)))
        if self.planes > 1:
            columns = columns.take(self._depth_order(columns.shape[1]), axis=1)
        # Moving whole runs as integers is several times faster than moving their elements.
        word = f"u{columns.itemsize * self.run}"
        words = np.ascontiguousarray(columns).view(word)
        panels = words.reshape(-1, self.panel, words.shape[1])
        panels = panels.take(self.format.column_order(self.panel, self.lanes), axis=1)
        target = out[: len(panels)]
        target.view(word)[..., 0] = panels.transpose(0, 2, 1)
        if self.bias:
            target.view(np.uint8)[...] += np.uint8(self.bias)

    def restore(self, data: np.ndarray) -> np.ndarray:
        """The [K, padded N] values that `arrange` was given."""
        if self.bias:
            data = (data.view(np.uint8) - np.uint8(self.bias)).view(data.dtype)
        data = data[:, :, np.argsort(self.format.column_order(self.panel, self.lanes))]
        values = data.transpose(1, 3, 0, 2).reshape(data.shape[1] * self.run, -1)
        return values[np.argsort(self._depth_order(len(values)))] if self.planes > 1 else values

    def _depth_order(self, depth: int) -> np.ndarray:
        return np.arange(depth).reshape(2, self.planes // 2, -1, 2).transpose(2, 1, 3, 0).ravel()


@dataclass(frozen=True, eq=False)
class Packed:
    """A [K, N] matrix that can only be the right operand of a matrix product."""

    layout: Layout
    shape: tuple[int, int]
    data: np.ndarray

    def unpack(self) -> np.ndarray:
        return self.layout.restore(self.data)[:, : self.shape[1]]
