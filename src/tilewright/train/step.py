"""One step of training as a pure function of the state, which it overwrites when compiled."""

import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tilewright import lang as tw
from tilewright.errors import InputError
from tilewright.lang import Tensor, nn, trees
from tilewright.lang.autodiff import overwritten
from tilewright.lang.backward import region
from tilewright.lang.layers import mixed, term_counts
from tilewright.lang.reductions import count
from tilewright.lang.tensor import constants
from tilewright.train.optimizers import Optimizer
from tilewright.train.parameters import Parameters
from tilewright.train.sharding import Sharding

FIRST_SCALE, MOST_SCALE = 2.0**16, 2.0**24
GROWTH_INTERVAL = 2000  # updates without an overflow, after which the scale doubles

State = dict[str, Tensor]


@dataclass(frozen=True)
class Step:
    loss: Callable[..., Any]
    tree: Parameters
    optimizer: Optimizer
    max_norm: float | None
    accumulate: int
    precision: str | None
    sharding: Sharding | None

    def first_state(
        self,
        arrays: Mapping[str, np.ndarray],
        seed: int,
        zeros: Callable[..., np.ndarray] = np.zeros,
    ) -> Iterator[tuple[str, np.ndarray]]:
        yield from ((f"parameter.{name}", array) for name, array in arrays.items())
        for slot in (*self.optimizer.slots, *["sum"] * (self.accumulate > 1)):
            for name in self.tree.trained:
                yield f"{slot}.{name}", zeros(self.own(slot, arrays[name]).shape, "f")
        counts = {"batches": 0, "updates": 0, "seed": seed % 2**31, "accumulate": self.accumulate}
        if self.precision == "float16":
            counts["streak"] = 0
            yield "scale", np.array(FIRST_SCALE, np.float32)
        yield from ((name, np.array(count, np.int32)) for name, count in counts.items())

    def own(self, slot: str, whole: Any) -> Any:
        """The part of an array, shaped as a parameter, for which this rank keeps that state."""
        is_optimizers = slot in self.optimizer.slots
        return self.sharding.own_rows(whole) if self.sharding and is_optimizers else whole

    def __call__(self, state: State, batch: tuple[Any, ...], updates: bool) -> tuple[Tensor, State]:
        """The loss, and the entries that change."""
        trained = {name: state[f"parameter.{name}"] for name in self.tree.trained}
        with term_counts.set(counts := list[Any]()):
            differentiated = tw.grad(self._scaled_loss, has_aux=True)
            gradients, (loss, new, unused) = differentiated(trained, state, batch)
        if self.sharding:
            floats = {n: tw.astype(x, "float32") for n, x in new.items() if "float" in str(x.dtype)}
            weight = tw.astype(counts[0] if counts else _samples(batch), "float32")
            gradients, loss, means = self.sharding.averaged((gradients, loss, floats), weight)
            new |= means
        new["batches"] = state["batches"] + 1
        if self.accumulate > 1:
            gradients = {name: g + state[f"sum.{name}"] for name, g in gradients.items()}
            new |= {f"sum.{n}": tw.zeros_like(g) if updates else g for n, g in gradients.items()}
        if updates:
            new |= self._updated(state, gradients, unused)
        return loss, {
            name: overwritten(state[name], tw.astype(value, state[name].dtype), may_stage=True)
            for name, value in new.items()
        }

    def _scaled_loss(self, trained: State, state: State, batch: tuple[Any, ...]) -> Any:
        given = [trained.get(name, state[f"parameter.{name}"]) for name in self.tree.names]
        parameters = trees.unflatten(self.tree.skeleton, iter(given))
        frozen = [state[f"parameter.{name}"] for name in self.tree.frozen]
        seed = mixed(state["seed"], state["batches"])
        if self.sharding and self.sharding.rank:
            seed = mixed(seed, tw.asarray(np.int32(self.sharding.rank)))
        with nn.training(seed, frozen), tw.mixed_precision(self.precision):
            loss = self.loss(parameters, *batch)
        if isinstance(loss, tuple | list | dict):
            raise InputError(f"the loss gives a {type(loss).__name__}, but must give one float")
        for name, array in self.tree.originals.items():
            if id(array) in constants.get():
                raise InputError(
                    f"the loss closes over the original {name}, which would never change: reach it "
                    "through the loss's first argument, or close over a copy if you mean that"
                )
        assigned = self._assigned(parameters, given)
        reached = set(region([tw.asarray(loss).node], after=-1)[0])
        unused = [name for name, x in trained.items() if x.node not in reached]
        if "scale" not in state:
            return loss, (loss, assigned, unused)
        kept = {
            name: tw.where(tw.isfinite(new), new, state[name]) for name, new in assigned.items()
        }
        return loss * state["scale"], (loss, kept, unused)

    def _assigned(self, parameters: Any, given: list[Tensor]) -> State:
        """What the model has changed in itself, such as a batch norm's statistics."""
        after = trees.flatten(parameters, lambda x: isinstance(x, Tensor), leaves := list[Tensor]())
        if after != self.tree.skeleton:
            added = ", ".join(name for name in trees.names(after) if name not in self.tree.names)
            if added:
                raise InputError(f"the loss adds {added} to its parameters: return it instead")
            raise InputError("the loss changes its parameters' settings, or removes one")
        pairs = zip(self.tree.names, given, leaves, strict=True)
        changed = {name: new for name, old, new in pairs if new is not old}
        for name in changed.keys() & self.tree.trained:
            raise InputError(f"the loss assigns to {name}, which is trained: name it running_...")
        return {f"parameter.{name}": new for name, new in changed.items()}

    def _updated(self, state: State, gradients: State, unused: Container[str]) -> State:
        factor = 1 / (state["scale"] * self.accumulate) if "scale" in state else 1 / self.accumulate
        if self.max_norm is not None or "scale" in state:
            norm = _norm(gradients.values()) * factor
        if self.max_norm is not None:
            factor = factor * tw.minimum(self.max_norm / (norm + 1e-6), 1)
        new: State = {}
        undecayed = self.tree.matching("no_decay", self.optimizer.no_decay)
        for name, gradient in gradients.items():
            keys = [f"{kind}.{name}" for kind in ("parameter", *self.optimizer.slots)]
            parameter, *slots = (state[key] for key in keys)
            gradient = gradient if isinstance(factor, float) and factor == 1 else gradient * factor
            decay, step = self.optimizer.weight_decay * (name not in undecayed), state["updates"]
            own = map(
                self.sharding.own_rows if self.sharding else tw.asarray, (parameter, gradient)
            )
            value, *slots = self.optimizer.update(*own, *slots, step=step, decay=decay)
            value = self.sharding.gathered(value, parameter.shape) if self.sharding else value
            values = dict(zip(keys, (value, *slots), strict=True))
            if name in unused:  # it must not decay, unless an earlier batch of this update used it
                was_used = tw.any(gradient != 0)
                values = {key: tw.where(was_used, x, state[key]) for key, x in values.items()}
            new |= values
        new["updates"] = state["updates"] + 1
        if "scale" not in state:
            return new
        is_finite, scale, streak = tw.isfinite(norm), state["scale"], state["streak"] + 1
        grown = tw.where(streak >= GROWTH_INTERVAL, tw.minimum(scale * 2, MOST_SCALE), scale)
        return {name: tw.where(is_finite, value, state[name]) for name, value in new.items()} | {
            "scale": tw.where(is_finite, grown, tw.maximum(scale / 2, 1 / MOST_SCALE)),
            "streak": tw.where(is_finite, streak % GROWTH_INTERVAL, 0),
        }


def _samples(batch: tuple[Any, ...]) -> Any:
    trees.flatten(batch, lambda x: isinstance(x, Tensor), leaves := list[Tensor]())
    arrays = {x.node.type.shape[0]: x for x in leaves if x.node.type.shape}
    if len(arrays) > 1:
        raise InputError(
            "the batch's arrays differ in length, so this rank's weight is unknown: "
            "call tw.distributed.count_as(samples) in the loss"
        )
    return next((count(x, 0) for x in arrays.values()), 1.0)


def _norm(gradients: Iterable[Tensor]) -> Tensor:
    return tw.sqrt(reduce(operator.add, (tw.sum(g * g) for g in gradients)))
