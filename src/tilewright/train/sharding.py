"""A trainer's place among the ranks of a job."""

import math
from collections.abc import Callable, Mapping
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
        self._host.gather(torch.from_numpy(whole), torch.from_numpy(own), 0, bounds)
        return whole

    def summed(self, tree: Any) -> Any:
        return summed(tree, listener=self._hear)

    def copy_from_first(self, arrays: Mapping[str, np.ndarray]) -> None:
        import torch

        self._require_same("parameters", sum(array.nbytes for array in arrays.values()))
        for array in arrays.values():
            self._host.copy_from_first(torch.from_numpy(array.reshape(-1).view(np.uint8)))

    def share(self, samples: int, batches: int) -> float:
        """This rank's part of the global batch."""
        if self.is_broken:
            raise RankError("an earlier step failed on this rank: restart, and load a saved state")
        return samples / self._require_same("counts of batches", batches, samples)

    def _require_same(self, what: str, number: int, addend: int = 0) -> float:
        """Returns the sum of the addends."""
        own = [number * (rank == self.rank) for rank in range(self._host.size)]
        total, *numbers = self._host.totals(addend, *own)
        if len(set(numbers)) > 1:
            raise RankError(f"the ranks have different {what}")
        return total

    def on_first(self, work: Callable[[], None]) -> None:
        """All wait for its end, and all fail if it does."""
        has_failed = True
        try:
            if self.rank == 0:
                work()
            has_failed = False
        finally:
            (failures,) = self._host.totals(has_failed)
        if failures:
            raise RankError("rank 0 could not save the state")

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
