"""A trainer's place among the ranks of a job."""

import math
import zlib
from collections.abc import Callable, Iterable
from statistics import mean, pstdev
from time import perf_counter
from typing import Any

import numpy as np

from tilewright.distributed.buckets import summed
from tilewright.distributed.operations import all_gather
from tilewright.distributed.scaling import StepTimes
from tilewright.distributed.world import everyone
from tilewright.errors import InputError, RankError
from tilewright.lang import Tensor

STRATEGIES = "data_parallel", "sharded_optimizer"
LEAST_SHARDED = 1 << 14  # values; a smaller parameter would cost more to gather than it saves


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


class Sharding:
    def __init__(self, strategy: str, on_gpu: bool) -> None:
        if strategy not in STRATEGIES:
            raise InputError(
                f"sharding_strategy is {strategy!r}: use {', '.join(STRATEGIES)} or None"
            )
        self._shards_state, self._host = strategy == "sharded_optimizer", everyone(False)
        self._device, self.rank, self.is_broken = everyone(on_gpu), self._host.rank, False
        self._events: list[tuple[str, int, float]] | None = None
        self._synchronize: Callable[[], None] = lambda: None

    def bounds(self, shape: tuple[Any, ...]) -> list[int] | None:
        """Where each rank's rows of a parameter's optimiser state begin, unless all have all."""
        ranks = self._host.size
        if self._shards_state and math.prod(shape) >= LEAST_SHARDED and shape[0] >= ranks > 1:
            return [shape[0] * rank // ranks for rank in range(ranks + 1)]
        return None

    def own_rows(self, whole: Any) -> Any:
        bounds = self.bounds(whole.shape)
        return whole[slice(*bounds[self.rank : self.rank + 2])] if bounds else whole

    def gathered(self, own: Tensor, shape: tuple[Any, ...]) -> Tensor:
        bounds = self.bounds(shape)
        return Tensor(all_gather(own.node, self._device, 0, bounds)) if bounds else own

    def whole(self, own: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The same, on the host."""
        import torch

        whole, bounds = np.empty(shape, own.dtype), self.bounds(shape)
        assert bounds
        self._host.gatherer(torch.from_numpy(whole), torch.from_numpy(own), 0, bounds)()
        return whole

    def averaged(self, tree: Any, weight: Tensor) -> Any:
        return summed(tree, listener=self._hear, weight=weight)

    def copy_from_first(self, arrays: Iterable[np.ndarray]) -> None:
        import torch

        for array in arrays:
            self._host.copy_from_first(torch.from_numpy(array.reshape(-1).view(np.uint8)))

    def together(
        self, call: str, work: Callable[[], object] = lambda: None, same: str = ""
    ) -> None:
        """Every rank does its `work`, and all fail if one does, or if their results differ."""
        if self.is_broken:
            raise RankError("an earlier step failed on this rank: restart, and load a saved state")
        own, size = [_checksum(call), 0, 1], self._host.size
        try:
            own[1:] = _checksum(work()), 0
        finally:
            slots = [0] * 3 * self.rank + own + [0] * 3 * (size - self.rank - 1)
            try:
                calls, results, failures = np.reshape(self._host.totals(*slots), (size, 3)).T
            except RankError as error:
                raise RankError(f"{error} (every rank must call {call})") from None
        if len(set(calls)) > 1:
            raise RankError(f"only some ranks have called {call}, but all must, in the same order")
        if failures.any():
            raise RankError(f"{call} failed on rank {failures.argmax()}")
        if len(set(results)) > 1:
            raise RankError(f"{call}: the ranks have different {same}")

    def _hear(self, event: str, byte_count: int) -> None:
        if self._events is not None:
            self._synchronize()
            self._events.append((event, byte_count, perf_counter()))

    def timed(self, step: Callable[[], float], steps: int, wait: Callable[[], None]) -> StepTimes:
        """`step` runs one, and gives the time at which its kernels began."""
        self._synchronize, runs = wait, []
        try:
            for _ in range(steps):
                self._events = events = list[tuple[str, int, float]]()
                begin = step()
                ready = [(at - begin, size) for kind, size, at in events if kind == "start"]
                waited = sum({"wait": -at, "done": at}.get(kind, 0) for kind, _, at in events)
                runs.append((ready, perf_counter() - begin - waited))
        finally:
            self._events = None
        totals = [total for _, total in runs]
        buckets = [(mean(r[n][0] for r, _ in runs), size) for n, (_, size) in enumerate(runs[0][0])]
        return StepTimes(buckets, mean(totals) - buckets[-1][0], pstdev(totals) / mean(totals))
