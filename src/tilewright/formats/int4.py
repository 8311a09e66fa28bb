"""Four-bit weights. Each is a code, times its group's multiplier, times its column's scale.

Multipliers are small integers, so a whole column is summed exactly in int32, as int8's is.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.formats.base import Format
from tilewright.formats.packed import Layout, Strides

GROUP = 64
GROUP_BYTES = GROUP // 2 + 1
RUN = 8  # codes in a 32-bit word: the first four in the low halves of its bytes
ZERO = 8  # a code is stored this much higher, so codes are from -8 to 7
MAX_MULTIPLIER = 63  # of either sign, which lets a group's largest value take the code -8
MAX_DEPTH = 32768  # sums of 127 * 8 * 63 stay within int32


class Int4(Format):
    values_per_item = 2

    def __repr__(self) -> str:
        return "int4"

    def join(self, codes: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        """From [N, K] and [N, groups]: each column's codes in pairs, then its multipliers."""
        halves = (codes + ZERO).astype(np.uint8).reshape(len(codes), -1, 2, RUN // 2)
        pairs = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(codes), -1)
        return np.concat([pairs.view(np.int8), multipliers.astype(np.int8)], axis=1)

    def values(self, columns: np.ndarray) -> np.ndarray:
        """From what `join` gave: codes times multipliers, [N, K]."""
        groups = columns.shape[1] // GROUP_BYTES
        pairs = columns[:, :-groups].reshape(len(columns), -1, 1, RUN // 2)
        codes = np.concat([pairs, pairs >> 4], axis=2).astype(np.int16) & 15
        values = (codes.reshape(len(columns), groups, GROUP) - ZERO) * columns[:, -groups:, None]
        return np.reshape(values, (len(columns), -1))


INT4 = Int4("int8")


class _Int4Layout(Layout):
    def byte_count(self, values: int) -> int:
        return values * GROUP_BYTES // GROUP

    def restore(self, data: np.ndarray) -> np.ndarray:
        return INT4.values(self.columns(data)).T


class _JoinedLayout(_Int4Layout):
    """Each column as `Int4.join` gave it, for a GPU. Padding starts it on 16 bytes."""

    def shape(self, depth: Any, columns: Any) -> tuple[Any, ...]:
        groups = depth // GROUP
        return 1, columns, depth // 2 + groups + -groups % 16, 1, 1

    def arrange(self, columns: np.ndarray, out: np.ndarray, first: int = 0) -> None:
        out[0, first : first + len(columns), : columns.shape[1], 0, 0] = columns

    def columns(self, data: np.ndarray) -> np.ndarray:
        return data[0, :, : data.shape[2] // GROUP_BYTES * GROUP_BYTES, 0, 0]


INT4_BY_COLUMNS = _JoinedLayout(INT4, panel=1, lanes=1, streams=1)


@dataclass(frozen=True)
class GroupedLayout(_Int4Layout):
    """Runs of codes lie as in any layout, and each stream of a panel is led by multipliers.

    Groups are dealt to the streams in turn, and go backwards from the codes. So they are found
    without knowing K, and the prefetcher has passed them by the time that they are needed.
    """

    def shape(self, depth: Any, columns: Any) -> tuple[Any, ...]:
        streams, panels, runs, panel, _ = super().shape(depth, columns)
        return streams, panels, self._leading_runs(depth) + runs, panel, RUN // 2

    def lead(self, depth: Any) -> Any:
        return self._leading_runs(depth) * self.run_bytes(self.panel)

    def multiplier_offset(self, strides: Strides, group: Any, column: Any) -> Any:
        """From the first code."""
        along = group % self.streams * strides.stream - (group // self.streams + 1) * self.panel
        return along + column // self.panel * strides.panel + column % self.panel

    def arrange(self, columns: np.ndarray, out: np.ndarray, first: int = 0) -> None:
        """`columns` is what `Int4.join` gave."""
        groups = columns.shape[1] // GROUP_BYTES
        columns = np.pad(columns, [(0, -len(columns) % self.panel), (0, 0)])
        codes, multipliers = self._parts(
            out[:, first // self.panel :][:, : len(columns) // self.panel]
        )
        words = np.ascontiguousarray(columns[:, :-groups]).view(np.uint32)
        codes[...] = words.reshape(codes.shape[1], self.panel, -1, self.streams).transpose(
            3, 0, 2, 1
        )
        for group, each in enumerate(columns[:, -groups:].T):
            multipliers[group % self.streams, :, group // self.streams] = each.reshape(
                -1, self.panel
            )

    def columns(self, data: np.ndarray) -> np.ndarray:
        words, multipliers = (
            np.ascontiguousarray(part.transpose(1, 3, 2, 0)).reshape(data.shape[1] * self.panel, -1)
            for part in self._parts(data)
        )
        groups = words.shape[1] * RUN // GROUP
        return np.concat([words.view(np.int8), multipliers[:, :groups]], axis=1)

    def _leading_runs(self, depth: Any) -> Any:
        held = GROUP * self.streams * RUN // 2  # the depth that one such run in each stream serves
        return (depth + held - 1) // held

    def _parts(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Views of the words of codes and of the multipliers, both [streams, panels, n, panel]."""
        runs = data.shape[2]
        per_run = self.run * self.streams
        lead = next(n for n in range(runs + 1) if self._leading_runs((runs - n) * per_run) <= n)
        multipliers = data.reshape(*data.shape[:2], -1, self.panel)[:, :, : lead * RUN // 2]
        return data.view(np.uint32)[:, :, lead:, :, 0], multipliers[:, :, ::-1]
