"""Holds the state of training, and feeds batches to its compiled step."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilewright.backends.devices import is_tensor, open_gpu
from tilewright.errors import InputError
from tilewright.ir.types import HALF_TYPES, Size
from tilewright.lang import trees
from tilewright.lang.eager import SelfNaming
from tilewright.lang.inspection import Inspection
from tilewright.lang.tensor import dtype_name
from tilewright.lang.tracing import Jitted
from tilewright.train import saved
from tilewright.train.optimizers import Optimizer
from tilewright.train.step import FIRST_SCALE, Step


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.floating | float) or is_tensor(value)


def _on_host(value: Any) -> np.ndarray:
    if not is_tensor(value):
        return np.asarray(value, np.float32 if type(value) is float else None)
    from tilewright.backends.gpu.device import download

    return download(value.detach())


def _matching(option: str, patterns: str | Sequence[str], names: Iterable[str]) -> set[str]:
    found, names = set[str](), list(names)
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (own := [name for name in names if fnmatchcase(name, pattern)]):
            raise InputError(f"{option}: {pattern!r} matches no parameter; one is {names[0]!r}")
        found.update(own)
    return found


def _check_apart(parameters: Any, arrays: dict[str, np.ndarray]) -> None:
    """Refuse what would silently not train, or train as two."""

    def hides_a_module(value: Any) -> bool:
        inner = getattr(value, "__wrapped__", None) if isinstance(value, Jitted) else None
        if isinstance(getattr(inner, "__self__", inner), trees.Structure):
            raise InputError("tw.jit hides a module's parameters from the trainer: leave it out")
        return False

    trees.flatten(parameters, hides_a_module, [])
    ordered = sorted(arrays, key=lambda name: byte_bounds(arrays[name]))
    for first, second in pairwise(ordered):
        if np.shares_memory(arrays[first], arrays[second]):
            raise InputError(
                f"{first} and {second} are views of one array: to tie them, keep one, and "
                "transpose or slice it in the forward pass"
            )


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
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"the optimiser is {optimizer!r}: make one, as in tw.optim.AdamW(1e-3)"
            )
        if type(accumulate) is not int or accumulate < 1:
            raise InputError(f"accumulate is {accumulate!r}, but must be a positive integer")
        if max_norm is not None and not max_norm > 0:
            raise InputError(f"max_norm is {max_norm!r}, but must be positive")
        if precision not in (None, *HALF_TYPES):
            raise InputError(f'precision is {precision!r}: use "bfloat16", "float16" or None')
        skeleton = trees.flatten(parameters, _is_array, leaves := list[Any]())
        paths, first = trees.names(skeleton), dict[object, str]()
        if len(set(paths)) < len(paths):
            raise InputError("two parameters have the same name: keep dots out of nested keys")
        names = [
            first.setdefault(path if isinstance(leaf, float) else id(leaf), path)
            for path, leaf in zip(paths, leaves, strict=True)
        ]
        arrays, own = (
            dict(zip(names, map(_on_host, leaves), strict=True)),
            dict(zip(paths, names, strict=True)),
        )
        fixed = {own[path] for path in _matching("frozen", frozen, paths)} if paths else set()
        running = {n for n in arrays if n.rpartition(".")[2].startswith("running_")}
        _check_apart(parameters, arrays)
        originals = WeakValueDictionary(
            {n: x for n, x in zip(names, leaves, strict=True) if getattr(x, "ndim", 0)}
        )
        trained = [
            n
            for n, array in arrays.items()
            if "float" in array.dtype.name and n not in fixed | running
        ]
        if not trained:
            raise InputError("there is no parameter to train")
        undecayed = {own[path] for path in _matching("no_decay", optimizer.no_decay, paths)}
        decays = {name: optimizer.weight_decay * (name not in undecayed) for name in trained}
        self._step = Step(
            loss,
            skeleton,
            names,
            decays,
            fixed,
            originals,
            optimizer,
            max_norm,
            accumulate,
            precision,
        )
        self._gpu = open_gpu(device)
        self._compiled = _CompiledStep(self._step, "state", {}, device)
        self._state = {name: self._placed(array) for name, array in self._start(arrays, seed)}
        self._ahead: list[tuple[Iterator[Any], Callable[[], Any]]] = []
        self._first_shapes: list[tuple[int, ...]] = []
        self._varying: set[tuple[int, int]] = set()  # a batch's arrays, and their axes

    def _start(self, arrays: dict[str, np.ndarray], seed: int) -> Iterator[tuple[str, np.ndarray]]:
        step = self._step
        for name, array in arrays.items():
            if array.dtype == np.float64:
                raise InputError(f"{name} is float64: convert it to float32")
            is_trained = name in step.decays
            yield (
                f"parameter.{name}",
                np.array(array, np.float32 if is_trained else None, order="C"),
            )
            for slot in (*step.optimizer.slots, *["sum"] * (step.accumulate > 1)) * is_trained:
                yield f"{slot}.{name}", np.zeros(array.shape, np.float32)
        counts = {
            "batches": 0,
            "updates": 0,
            "seed": seed & 0x7FFFFFFF,
            "accumulate": step.accumulate,
        }
        if step.precision == "float16":
            counts["streak"] = 0
            yield "scale", np.array(FIRST_SCALE, np.float32)
        yield from ((name, np.array(count, np.int32)) for name, count in counts.items())

    def _placed(self, array: np.ndarray) -> Any:
        return self._gpu.upload(array) if self._gpu else array

    @property
    def parameters(self) -> Any:
        """A copy, in NumPy arrays and in the form that they were given in."""
        names = self._step.names
        copies = {name: np.array(_on_host(self._state[f"parameter.{name}"])) for name in set(names)}
        return trees.unflatten(self._step.skeleton, map(copies.__getitem__, names))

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
            loss, _ = self._compiled(*self._arguments(arrive()))
            if self._gpu and (following := self._next(source)):
                self._ahead = [*self._ahead[-3:], (source, following)]
            yield float(loss)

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
        trees.flatten(batch, _is_array, arrays := list[Any]())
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
        return self._state, batch, accumulate == 1 or (self.batches + 1) % accumulate == 0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parameters and all else that training depends on, as one safetensors file."""
        state = {name: _on_host(array) for name, array in self._state.items()}
        saved.write(Path(path).expanduser(), state)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a file that a trainer with the same settings saved."""
        expected = {n: (tuple(x.shape), dtype_name(x.dtype)) for n, x in self._state.items()}
        state = saved.read(Path(path).expanduser(), expected)
        if (theirs := int(state["accumulate"])) != self._step.accumulate:
            raise InputError(f"{path} was saved with accumulate={theirs}: resume with the same")
        self._state = {name: self._placed(state.pop(name)) for name in expected}
