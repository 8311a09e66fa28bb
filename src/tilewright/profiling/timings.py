"""When each kernel of a call ran, in one form for both back ends."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from tilewright.backends.cpu.stamps import END, START, TILES, entries
from tilewright.backends.listening import Call

if TYPE_CHECKING:
    from tilewright.backends.gpu.device import Device


class Timing(NamedTuple):
    """Seconds. The arrays have an entry for each kernel of the plan."""

    whole: float  # the call
    elapsed: np.ndarray  # from its first tile's start to its last one's end
    busy: np.ndarray  # for the average thread


class Span(NamedTuple):
    """A stretch of a timeline."""

    lane: str
    subject: int | str  # a kernel's place in the plan, or the name of other work
    start: int  # nanoseconds
    end: int
    details: dict[str, object]


class Heard(Protocol):
    @property
    def call(self) -> Call: ...
    @property
    def gpu(self) -> Device | None: ...
    def timing(self) -> Timing: ...
    def spans(self) -> Iterator[Span]: ...


class CpuCall(NamedTuple):
    call: Call
    kernels: Sequence[int]  # of each step
    log: np.ndarray
    start: int
    end: int
    gpu: None = None

    def timing(self) -> Timing:
        log, count = entries(self.log), len(self.call.plan.kernels)
        began, ended = log[..., START], log[..., END]
        firsts = began.min(0, where=log[..., TILES] > 0, initial=self.end)
        owners = np.array(self.kernels, int)
        starts, ends = np.full(count, self.end), np.zeros(count, np.int64)
        np.minimum.at(starts, owners, firsts)
        np.maximum.at(ends, owners, ended.max(0))
        busy = np.bincount(owners, (ended - began).mean(0), count)
        elapsed = np.maximum(ends - starts, 0)
        return Timing((self.end - self.start) / 1e9, elapsed / 1e9, busy / 1e9)

    def spans(self) -> Iterator[Span]:
        yield Span("calls", "call", self.start, self.end, dict(self.call.sizes))
        log = entries(self.log)
        for thread, step in np.argwhere(log[..., TILES]).tolist():
            start, end, tiles = log[thread, step, [START, END, TILES]].tolist()
            yield Span(f"thread {thread}", self.kernels[step], start, end, {"tiles": tiles})
