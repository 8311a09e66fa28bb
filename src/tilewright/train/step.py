"""One step of training as a pure function of the state, which it overwrites when compiled."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tilewright import lang as tw
from tilewright.errors import InputError
from tilewright.lang import Tensor, nn, trees
from tilewright.lang.autodiff import overwritten
from tilewright.lang.layers import mixed
from tilewright.lang.tensor import constants
from tilewright.train.optimizers import Optimizer

FIRST_SCALE, MOST_SCALE = 2.0**16, 2.0**24
GROWTH_INTERVAL = 2000  # updates without an overflow, after which the scale doubles

State = dict[str, Tensor]


@dataclass(frozen=True)
class Step:
    loss: Callable[..., Any]
    skeleton: Any  # of the parameters
    names: list[str]  # of its leaves; those that were one array have one name
    decays: Mapping[str, float]  # of each parameter that is trained
    frozen: set[str]
    originals: Mapping[str, object]  # the arrays that the trainer was given, while they live
    optimizer: Optimizer
    max_norm: float | None
    accumulate: int
    precision: str | None

    def __call__(self, state: State, batch: tuple[Any, ...], updates: bool) -> tuple[Tensor, State]:
        """The loss, and the entries that change."""
        trained = {name: state[f"parameter.{name}"] for name in self.decays}
        gradients, (loss, new) = tw.grad(self._scaled_loss, has_aux=True)(trained, state, batch)
        new["batches"] = state["batches"] + 1
        if self.accumulate > 1:
            gradients = {name: g + state[f"sum.{name}"] for name, g in gradients.items()}
            new |= {f"sum.{n}": tw.zeros_like(g) if updates else g for n, g in gradients.items()}
        if updates:
            new |= self._updated(state, gradients)
        return loss, {
            name: overwritten(state[name], value, may_stage=True) for name, value in new.items()
        }

    def _scaled_loss(self, trained: State, state: State, batch: tuple[Any, ...]) -> Any:
        given = [trained.get(name, state[f"parameter.{name}"]) for name in self.names]
        parameters = trees.unflatten(self.skeleton, iter(given))
        frozen = [state[f"parameter.{name}"] for name in self.frozen]
        with (
            nn.training(mixed(state["seed"], state["batches"]), frozen),
            tw.mixed_precision(self.precision),
        ):
            loss = self.loss(parameters, *batch)
        for name, array in self.originals.items():
            if name in self.decays and id(array) in constants.get():
                raise InputError(
                    f"the loss closes over the original {name}, which would never change: reach it "
                    "through the loss's first argument, or close over a copy if you mean that"
                )
        # What the model has assigned to, such as a batch norm's statistics.
        after = trees.flatten(parameters, lambda x: isinstance(x, Tensor), leaves := list[Tensor]())
        assigned = {}
        if after != self.skeleton:
            raise InputError("the loss adds to its parameters, or changes their settings")
        for name, old, new in zip(self.names, given, leaves, strict=True):
            if new is not old:
                if name in trained:
                    raise InputError(
                        f"the loss assigns to {name}, which is trained: name it running_..."
                    )
                assigned[f"parameter.{name}"] = (
                    tw.where(tw.isfinite(new), new, old) if "scale" in state else new
                )
        return loss * state["scale"] if "scale" in state else loss, (loss, assigned)

    def _updated(self, state: State, gradients: State) -> State:
        factor = 1 / (state["scale"] * self.accumulate) if "scale" in state else 1 / self.accumulate
        if self.max_norm is not None or "scale" in state:
            norm = _norm(gradients.values()) * factor
        if self.max_norm is not None:
            factor = factor * tw.minimum(self.max_norm / (norm + 1e-6), 1)
        new: State = {}
        for name, gradient in gradients.items():
            keys = [f"{kind}.{name}" for kind in ("parameter", *self.optimizer.slots)]
            parameter, *slots = (state[key] for key in keys)
            gradient = gradient if isinstance(factor, float) and factor == 1 else gradient * factor
            values = self.optimizer.update(
                parameter, gradient, *slots, step=state["updates"], decay=self.decays[name]
            )
            new |= dict(zip(keys, values, strict=True))
        new["updates"] = state["updates"] + 1
        if "scale" not in state:
            return new
        is_finite, scale, streak = tw.isfinite(norm), state["scale"], state["streak"] + 1
        grown = tw.where(streak >= GROWTH_INTERVAL, tw.minimum(scale * 2, MOST_SCALE), scale)
        return {name: tw.where(is_finite, value, state[name]) for name, value in new.items()} | {
            "scale": tw.where(is_finite, grown, tw.maximum(scale / 2, 1 / MOST_SCALE)),
            "streak": tw.where(is_finite, streak % GROWTH_INTERVAL, 0),
        }


def _norm(gradients: Iterable[Tensor]) -> Tensor:
    return tw.sqrt(reduce(operator.add, (tw.sum(g * g) for g in gradients)))
