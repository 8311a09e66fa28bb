"""Holds the state of training, and feeds batches to its compiled step."""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from tilewright.backends.devices import open_gpu
from tilewright.distributed.scaling import StepTimes
from tilewright.distributed.world import own_world
from tilewright.errors import InputError
from tilewright.ir.types import HALF_TYPES, Size
from tilewright.lang import trees
from tilewright.lang.eager import SelfNaming
from tilewright.lang.inspection import Inspection
from tilewright.lang.tensor import dtype_name
from tilewright.train import saved
from tilewright.train.optimizers import Optimizer
from tilewright.train.parameters import Parameters, is_array, on_host
from tilewright.train.sharding import Sharding
from tilewright.train.step import Step


class _CompiledStep(SelfNaming):
    """A batch's sizes are compiled in until they are seen to change."""

    varying: frozenset[Size] = frozenset()

    def varies(self, parameter: str, size: Size) -> bool:
        return parameter == "batch" and size in self.varying


class Trainer:
    """Minimises `loss(parameters, *batch)`, on its own copy of the parameters.

    `frozen` has patterns of names, such as "blocks.0.*". `max_norm` clips the gradient of all
    parameters together. An update follows each `accumulate` batches, with their mean gradient.
    `precision` is "bfloat16" or "float16" for mixed precision. `seed` is for dropout.

    Under torchrun, `sharding_strategy` is "data_parallel", or "sharded_optimizer" to share out the
    optimiser's state too. Each rank then gives its own part of each batch.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        parameters: Any,
        optimizer: Optimizer,
        *,
        frozen: str | Sequence[str] = (),
        max_norm: float | None = None,
        accumulate: int = 1,
        precision: str | None = None,
        device: str = "cpu",
        seed: int = 0,
        sharding_strategy: str | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"the optimiser is {optimizer!r}: make one, as in tw.optim.AdamW(1e-3)"
            )
        accumulate = int(accumulate) if isinstance(accumulate, np.integer) else accumulate
        if type(accumulate) is not int or accumulate < 1:
            raise InputError(f"accumulate is {accumulate!r}, but must be a positive integer")
        if max_norm is not None and not max_norm > 0:
            raise InputError(f"max_norm is {max_norm!r}, but must be positive")
        if precision not in (None, *HALF_TYPES):
            raise InputError(f'precision is {precision!r}: use "bfloat16", "float16" or None')
        self._tree = Parameters(parameters, frozen)
        device = device if sharding_strategy is None else own_world().own_device(device)
        self._gpu, arrays = open_gpu(device), self._tree.copied(parameters)
        self._sharding = sharding = None
        if sharding_strategy is not None:
            on_gpu = bool(self._gpu and self._gpu.place.type == "cuda")
            self._sharding = sharding = Sharding(sharding_strategy, on_gpu)
            kinds = [(name, array.shape, array.dtype.name) for name, array in arrays.items()]
            settings = self._tree.trained, optimizer.slots, max_norm, accumulate, precision
            sharding.together(
                "Trainer", lambda: (kinds, settings, sharding_strategy), "models or settings"
            )
            sharding.copy_from_first([*arrays.values(), seeds := np.array([seed % 2**31])])
            seed = int(seeds[0])
        self._step = Step(loss, self._tree, optimizer, max_norm, accumulate, precision, sharding)
        self._compiled = _CompiledStep(self._step, "state", {}, device)
        start = self._step.first_state(arrays, seed)
        self._state = {name: self._placed(array) for name, array in start}
        self._ahead: list[tuple[Iterator[Any], Callable[[], Any]]] = []
        self._first_shapes: list[tuple[int, ...]] = []
        self._varying: set[tuple[int, int]] = set()  # a batch's arrays, and their axes

    def _placed(self, array: np.ndarray) -> Any:
        return self._gpu.upload(array) if self._gpu else array

    @property
    def parameters(self) -> Any:
        """A copy, in NumPy arrays and in the form that they were given in."""
        names = self._tree.names
        copies = {name: np.array(on_host(self._state[f"parameter.{name}"])) for name in set(names)}
        return trees.unflatten(self._tree.skeleton, map(copies.__getitem__, names))

    @property
    def batches(self) -> int:
        """How many it has trained on."""
        return int(self._state["batches"])

    @property
    def updates(self) -> int:
        """How many it has made. Those that overflowed float16 were skipped."""
        return int(self._state["updates"])

    def step(self, *batch: Any) -> float:
        """Train on one batch. Returns its loss before the update."""
        return next(self.run([batch]))

    def run(self, batches: Iterable[Any]) -> Iterator[float]:
        """`step` on each tuple. A GPU is sent the next while it computes."""
        source = iter(batches)
        while arrive := self._next(source):
            loss = self._train(*self._arguments(arrive()))
            if self._gpu and (following := self._next(source)):
                self._ahead = [*self._ahead[-3:], (source, following)]
            yield float(loss)

    def _train(self, state: Any, batch: Any, updates: bool) -> Any:
        if not self._sharding:
            return self._compiled(state, batch, updates)[0]

        def check() -> int:
            trees.flatten(batch, is_array, arrays := list[Any]())
            if {len(array) for array in arrays if getattr(array, "ndim", 0)} == {0}:
                raise InputError("this rank's part of the batch is empty")
            return self.batches

        self._sharding.together("step", check, "counts of batches")
        self._sharding.is_broken, self._began = True, perf_counter()  # until the step is whole
        loss, _ = self._compiled(state, batch, updates)
        self._sharding.is_broken = False
        return loss

    def measure(self, *batch: Any, steps: int = 5) -> StepTimes:
        """Train on a batch once, and then `steps` times with a clock, for `distributed.predict`."""
        if not self._sharding or steps < 1:
            raise InputError("measure needs a sharding_strategy, even on one rank, and some steps")

        def step() -> float:
            self.step(*batch)
            return self._began

        step()
        return self._sharding.timed(
            step, steps, self._gpu.synchronize if self._gpu else lambda: None
        )

    def _next(self, source: Iterator[Any]) -> Callable[[], Any] | None:
        """A batch that was sent ahead is not lost if its run is left, and taken up again."""
        for place, (owner, _) in enumerate(self._ahead):
            if owner is source:
                return self._ahead.pop(place)[1]
        return next(map(self._sent, source), None)

    def inspect(self, *batch: Any) -> Inspection:
        """Print the plan of the next step, as `jit`'s does."""
        return self._compiled.inspect(*self._arguments(self._sent(batch)()))

    def _sent(self, batch: Any) -> Callable[[], Any]:
        batch = batch if type(batch) in (tuple, list) else (batch,)
        if self._gpu is None:
            return lambda: tuple(batch)
        skeleton = trees.flatten(
            tuple(batch), lambda x: isinstance(x, np.ndarray), arrays := list[Any]()
        )
        arrivals = list(map(self._gpu.upload_ahead, arrays))
        return lambda: trees.unflatten(skeleton, (arrive() for arrive in arrivals))

    def _arguments(self, batch: Any) -> tuple[Any, ...]:
        trees.flatten(batch, is_array, arrays := list[Any]())
        shapes = [tuple(getattr(array, "shape", ())) for array in arrays]
        self._first_shapes = self._first_shapes or shapes
        sizes = []
        for number, (first, shape) in enumerate(zip(self._first_shapes, shapes, strict=False)):
            for axis, (old, size) in enumerate(zip(first, shape, strict=False)):
                if old != size or (number, axis) in self._varying:
                    self._varying.add((number, axis))
                    sizes.append(size)
        self._compiled.varying = frozenset(sizes) - {1}
        accumulate = self._step.accumulate
        updates = accumulate == 1 or (self.batches + 1) % accumulate == 0
        return self._state, batch, updates

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parameters and all else that training depends on, as one safetensors file."""
        state = {name: on_host(array) for name, array in self._state.items()}
        write = partial(saved.write, Path(path).expanduser(), state)
        if not self._sharding:
            return write()
        self._sharding.together("save")
        for name, shape in self._whole_shapes().items():
            if state[name].shape != shape:
                state[name] = self._sharding.whole(state[name], shape)
        return self._sharding.together("save", (lambda: None) if self._sharding.rank else write)

    def _whole_shapes(self) -> dict[str, tuple[int, ...]]:
        """As the state is saved, however it is shared out."""
        likes = {name: re.sub(r"^\w+\.", "parameter.", name) for name in self._state}
        return {name: tuple(self._state[like].shape) for name, like in likes.items()}

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a file that a trainer with the same settings saved."""
        shapes = self._whole_shapes()
        expected = {name: (shapes[name], dtype_name(x.dtype)) for name, x in self._state.items()}
        state: dict[str, np.ndarray] = {}

        def read() -> object:
            state.update(saved.read(Path(path).expanduser(), expected))
            if (theirs := int(state["accumulate"])) != self._step.accumulate:
                raise InputError(f"{path} was saved with accumulate={theirs}: resume with the same")
            return self._sharding and [zlib.crc32(state[name].tobytes()) for name in expected]

        self._sharding.together("load", read, "files") if self._sharding else read()
        own = ((name, self._step.own(name.partition(".")[0], state.pop(name))) for name in expected)
        self._state = {name: self._placed(np.require(x, requirements="O")) for name, x in own}
