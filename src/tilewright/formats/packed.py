"""A weight matrix laid out in the order in which a GEMM kernel reads it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.formats.base import Format


class Strides(NamedTuple):
    """The bytes from one stream, panel or run to the next: numbers, or a kernel's values."""

    stream: Any
    panel: Any
    run: Any


@dataclass(frozen=True)
class Layout:
    """Panels of neighbouring columns, stored as [streams, panels, runs, panel, run] with padding.

    A run is the few values along K that one lane takes at once. Successive runs are dealt to the
    streams in turn, so a thread that walks through its panels reads that many long sequences side
    by side. Hardware prefetchers deliver far more that way than from one.

    With `planes` above 1, K is cut into that many equal planes and the dot step takes two values
    from each at a time, plane p paired with plane p + planes / 2. `bias` is added to every value,
    for instructions that want their weights unsigned.
    """

    format: Format
    panel: int
    lanes: int
    streams: int
    run: int = 1
    planes: int = 1
    bias: int = 0

    def shape(self, depth: Any, columns: Any) -> tuple[Any, ...]:
        runs = (depth + self.run * self.streams - 1) // (self.run * self.streams)
        return self.streams, (columns + self.panel - 1) // self.panel, runs, self.panel, self.run

    def span(self, columns: Any) -> Any:
        """The columns of a matrix, with the padding of its last panel."""
        return (columns + self.panel - 1) // self.panel * self.panel

    def stack_shape(self, *shape: int) -> tuple[int, ...]:
        """For [K, N], or for a stack of such matrices, whose panels lie side by side."""
        *groups, depth, columns = shape
        return self.shape(depth, math.prod(groups) * self.span(columns))

    def lead(self, depth: Any) -> Any:
        """The bytes before the first run."""
        return 0

    def byte_count(self, values: int) -> int:
        """Without padding."""
        return values * self.format.bits // 8

    def run_bytes(self, columns: Any) -> Any:
        return columns * (self.run * self.format.bits) // 8

    def strides(self, depth: Any, columns: Any) -> Strides:
        """Of the first three axes. A subclass may order them otherwise, or leave gaps."""
        _, panels, runs, *_ = self.shape(depth, columns)
        run = self.run_bytes(self.panel)
        return Strides(panels * runs * run, runs * run, run)

    def offset(self, strides: Strides, run: Any, column: Any = 0) -> Any:
        """Where a run of a column lies. Runs are counted along K, through all the streams."""
        along = run % self.streams * strides.stream + run // self.streams * strides.run
        return along + column // self.panel * strides.panel + self.run_bytes(column % self.panel)

    def depth_of(self, run: Any, member: int, depth: Any) -> Any:
        """Which value along K a member of a run is."""
        if self.planes == 1:
            return run * self.run + member
        pairs = self.planes // 2
        plane = member % 2 * pairs + run % pairs
        return plane * (depth // self.planes) + run // pairs * 2 + member // 2

    def arrange(self, columns: np.ndarray, out: np.ndarray, first: int = 0) -> None:
        """Write [N, K] values into `out`, from the panel that starts with the column `first`."""
        count, depth = columns.shape
        padding = -count % self.panel, -depth % (self.run * self.streams)
        if any(padding):
            columns = np.pad(columns, [(0, size) for size in padding])
        if self.planes > 1:
            columns = columns.take(self._depth_order(columns.shape[1]), axis=1)
        # Moving whole runs as integers is several times faster than moving their elements.
        word = f"u{columns.itemsize * self.run}"
        words = np.ascontiguousarray(columns).view(word)
        panels = words.reshape(-1, self.panel, out.shape[2], self.streams)
        panels = panels.take(self.format.column_order(self.panel, self.lanes), axis=1)
        target = out[:, first // self.panel :][:, : len(panels)]
        target.view(word)[..., 0] = panels.transpose(3, 0, 2, 1)
        if self.bias:
            target.view(np.uint8)[...] += np.uint8(self.bias)

    def restore(self, data: np.ndarray) -> np.ndarray:
        """The values that `arrange` was given, as [K, N] with their padding."""
        if self.bias:
            data = (data.view(np.uint8) - np.uint8(self.bias)).view(data.dtype)
        data = data[:, :, :, np.argsort(self.format.column_order(self.panel, self.lanes))]
        values = data.transpose(2, 0, 4, 1, 3).reshape(-1, data.shape[1] * self.panel)
        return values[np.argsort(self._depth_order(len(values)))] if self.planes > 1 else values

    def columns(self, data: np.ndarray) -> np.ndarray:
        """The same, in the very form that `arrange` takes."""
        return self.restore(data).T

    def _depth_order(self, depth: int) -> np.ndarray:
        runs = np.arange(depth // self.run)
        return np.stack([self.depth_of(runs, i, depth) for i in range(self.run)], 1).ravel()


def by_columns(dtype: str) -> Layout:
    """Plain [N, K], as a GPU's matrix units take it."""
    return Layout(Format(dtype), panel=1, lanes=1, streams=1)


@dataclass(frozen=True, eq=False)
class Packed:
    """A [K, N] matrix, or a stack of them, that can only be the right operand of a product."""

    layout: Layout
    shape: tuple[int, ...]
    data: np.ndarray

    def unpack(self) -> np.ndarray:
        *groups, depth, columns = self.shape
        values = self.layout.restore(self.data)[:depth]
        stack = values.reshape(depth, *groups, self.layout.span(columns))[..., :columns]
        return np.moveaxis(stack, 0, -2)
