"""How a gradient changes a parameter."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from tilewright import lang as tw
from tilewright.errors import InputError
from tilewright.lang import Tensor
from tilewright.train.schedules import Schedule


def _check(name: str, value: Any, limit: float = math.inf) -> None:
    if not (isinstance(value, int | float | np.floating) and 0 <= value < limit):
        raise InputError(f"{name} is {value!r}, but must be at least 0 and under {limit}")


@dataclass(frozen=True)
class Optimizer(ABC):
    """`no_decay` has patterns of names, such as "*.bias"."""

    lr: float | Schedule = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    no_decay: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check("lr", 0 if callable(self.lr) else self.lr)
        _check("weight_decay", self.weight_decay)

    @property
    def slots(self) -> tuple[str, ...]:
        """Names for what it keeps beside each parameter. All start as zeros."""
        return ()

    @abstractmethod
    def update(
        self, parameter: Tensor, gradient: Tensor, *slots: Tensor, step: Tensor, decay: float
    ) -> Sequence[Tensor]:
        """The new parameter and slots, after `step` earlier updates."""

    def rate(self, step: Tensor) -> Tensor:
        return tw.astype(self.lr(step) if callable(self.lr) else self.lr, "float32")


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("momentum", self.momentum, 1)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def update(
        self, parameter: Tensor, gradient: Tensor, *slots: Tensor, step: Tensor, decay: float
    ) -> Sequence[Tensor]:
        change = gradient + parameter * decay if decay else gradient
        velocities = [velocity * self.momentum + change for velocity in slots]
        for velocity in velocities:
            change = change + velocity * self.momentum if self.nesterov else velocity
        return parameter - change * self.rate(step), *velocities


@dataclass(frozen=True, kw_only=True)
class AdamW(Optimizer):
    weight_decay: float = 0.01
    betas: tuple[float, float] = 0.9, 0.999
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("eps", self.eps)
        if len(self.betas) != 2:
            raise InputError(f"betas is {self.betas!r}, but must be a pair")
        for beta in self.betas:
            _check("a beta", beta, 1)

    @property
    def slots(self) -> tuple[str, ...]:
        return "mean", "square"

    def update(
        self, parameter: Tensor, gradient: Tensor, *slots: Tensor, step: Tensor, decay: float
    ) -> Sequence[Tensor]:
        (first, second), rate = self.betas, self.rate(step)
        mean = slots[0] + (gradient - slots[0]) * (1 - first)
        square = slots[1] * second + gradient * gradient * (1 - second)
        seen, seen_square = (-tw.expm1((step + 1) * math.log(b or 1e-30)) for b in self.betas)
        change = mean * (rate / seen) / (tw.sqrt(square * (1 / seen_square)) + self.eps)
        return parameter * (1 - rate * decay) - change, mean, square
