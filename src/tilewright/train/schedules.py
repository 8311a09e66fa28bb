"""Learning rates, as functions of how many updates have been made. They run inside the step."""

import math
from collections.abc import Callable
from typing import Any

from tilewright import lang as tw
from tilewright.errors import InputError
from tilewright.lang import Tensor

Schedule = Callable[[Any], Tensor]


def _falling(rate: float, steps: int, warmup: int, final: float, share: Schedule) -> Schedule:
    if not 0 <= warmup < steps:
        raise InputError(f"a schedule of {steps} steps cannot have a warmup of {warmup}")

    @tw.jit
    def schedule(step: Tensor) -> Tensor:
        progress = tw.minimum((step - warmup) / (steps - warmup), 1)
        falling = final + (rate - final) * share(progress)
        return tw.where(step < warmup, rate * (step + 1) / max(warmup, 1), falling)

    return schedule


def linear(rate: float, steps: int, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Rises to `rate` over `warmup` updates, and falls to `final` by `steps`."""
    return _falling(rate, steps, warmup, final, lambda progress: 1 - progress)


def cosine(rate: float, steps: int, warmup: int = 0, final: float = 0.0) -> Schedule:
    """As `linear`, but falls along half a cosine."""
    return _falling(
        rate, steps, warmup, final, lambda progress: (1 + tw.cos(progress * math.pi)) / 2
    )


def step_decay(rate: float, every: int, factor: float = 0.1) -> Schedule:
    if every < 1:
        raise InputError(f"step_decay: every is {every}, but must be positive")
    return lambda step: rate * tw.pow(factor, step // every)
