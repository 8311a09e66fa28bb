"""All of a model's ranks, as the one device that its runner sees."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from tilewright.api.devices import Device
from tilewright.api.parallel.arrangement import UNSHARDED_PRECISIONS, Arrangement
from tilewright.api.parallel.rank import WAITING_SECONDS, Rank
from tilewright.distributed.group import Group
from tilewright.distributed.world import World, timeout
from tilewright.engine.logits import Logits
from tilewright.engine.step import Choose
from tilewright.errors import RankError
from tilewright.hardware.resources import thread_count
from tilewright.lang import jit
from tilewright.models.base import Generator


class Team(Device):
    """The first rank runs its part on a thread of its own. So an interrupt never leaves the others
    halfway through a step, and a pipeline moves on while the engine samples.
    """

    def __init__(
        self, world: World, arrangement: Arrangement, device: Device, end: Callable[[], None] | None
    ) -> None:
        """`end` stops the other ranks, if this one started them."""
        self._device, self._end, self._process = device, end or (lambda: None), os.getpid()
        self.name, self.depth = device.name, arrangement.pipeline_parallel
        self.step_tokens, self.encoder_step_tokens = device.step_tokens, device.encoder_step_tokens
        self.generation_defaults = device.generation_defaults
        self.host_share, self.own_share = world.local_size / world.size, 1 / world.size
        self.precisions = tuple(
            each for each in device.precisions if each not in UNSHARDED_PRECISIONS
        )
        self._arrangement = arrangement
        self.control = world.group(range(world.size), timeout(WAITING_SECONDS))
        self.rank = Rank(world, arrangement, device, thread_count(ranks=world.local_size))
        self._threads = [ThreadPoolExecutor(1) for _ in range(world.size)]
        self._dealer, self._pages = ThreadPoolExecutor(1), 0
        self.failure: str | None = None
        if world.rank == 0:
            self.close = weakref.finalize(self, _dismiss, self.control, end, self._process)
        if end:
            # Python joins the executors before it runs `atexit`, and they may wait for a hung rank.
            threading._register_atexit(self.close)  # type: ignore[attr-defined]

    @property
    def key(self) -> str:
        return self._device.key

    def layout(self, dtype: str, may_round: bool = False) -> Any:
        return self._device.layout(dtype, may_round)

    def cache_type(self, weights_type: str) -> str:
        return self._device.cache_type(weights_type)

    def kv_share(self, family: Generator) -> float:
        return self._arrangement.kv_share(family)

    def own_memory(self) -> int | None:
        return self._device.own_memory()

    def cache(self, shape: tuple[int, ...], dtype: str) -> Any:
        """Only its shape: each rank makes its own part."""
        self._pages = shape[0]
        return np.broadcast_to(np.zeros((), dtype), shape)

    def copy_slots(self, cache: Any, source: int, target: int, *place: int) -> None:
        self.order("copy", source, target, *place)

    def compile(self, function: Callable[..., Any], **options: Any) -> _Program:
        return _Program(self, jit(function, **options), self._pages)

    def chooser(self, step: _Program, vocabulary: int, pages: int) -> Choose:
        def start(batch: Any, cross: Any, _: Any) -> Logits:
            logits = step.start([*batch, *(cross or ())])
            return Logits(logits, wait=logits)

        return start

    def order(self, *order: Any) -> Callable[[], Any]:
        """Every rank obeys, in the order of the calls. The result waits for this rank's."""
        if os.getpid() != self._process:
            raise RankError("a model on several ranks cannot be used after a fork")
        if self.failure:
            self._end()
            raise RankError(self.failure)
        # On one thread, so that neither other callers nor an interrupt can split an order.
        dealt = self._dealer.submit(self._deal, order)
        return lambda: dealt.result().result()

    def _deal(self, order: Sequence[Any]) -> Future[Any]:
        for other, thread in enumerate(self._threads[1:], 1):
            thread.submit(self.control.post, order, other)
        return self._threads[0].submit(self._obey, order)

    def _obey(self, order: Sequence[Any]) -> Any:
        if self.failure:
            raise RankError(self.failure)
        try:
            return self.rank.obey(*order)
        except Exception as error:
            cause = str(error) if isinstance(error, RankError) else repr(error)
            self.failure = f"{cause}. Load the model again"
            self._end()
            raise RankError(self.failure) from error

    def watch(self) -> None:
        """The others send nothing more, so a wait for a message ends only when one is gone."""
        for other in range(1, self.control.size):
            arguments = self.control, other, weakref.ref(self)
            threading.Thread(target=_await_end, args=arguments, daemon=True).start()

    def follow(self) -> None:
        while order := self.control.collect(0):
            self.rank.obey(*order)


def _await_end(control: Group, other: int, reference: weakref.ref[Team]) -> None:
    with suppress(RankError):
        control.collect(other)
    if team := reference():
        team.failure = team.failure or f"another rank has ended: rank {other}. Load the model again"


def _dismiss(control: Group, end: Callable[[], None] | None, process: int) -> None:
    if os.getpid() != process:
        return
    if end:
        end()
        return
    for other in range(1, control.size):
        with suppress(RankError):
            control.post(None, other)


class _Program:
    """Stands in for `jit`. It is called on indices, and perhaps the stand-in for the cache."""

    def __init__(self, team: Team, jitted: Any, pages: int) -> None:
        self._team, self._jitted, self._pages = team, jitted, pages

    def executable(self, *examples: Any) -> None:
        graph = self._jitted.graph(*examples)
        self._number = self._team.rank.add(graph, self._pages)
        self._indices, self._has_cache = len(examples) - len(graph.donated), bool(graph.donated)

    def start(self, arrays: Sequence[np.ndarray]) -> Callable[[], Any]:
        indices = (array.tolist() for array in arrays[: self._indices])
        return self._team.order("run", self._number, *indices)

    def __call__(self, *arrays: np.ndarray) -> Any:
        result = self.start(arrays)()
        return (result, None) if self._has_cache else result
