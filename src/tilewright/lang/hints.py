"""Hints for the GPU. They never change a result, and the CPU ignores them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.backends.devices import is_tensor
from tilewright.errors import InputError
from tilewright.ir.graph import ancestry, next_serial
from tilewright.ir.ops import Kind
from tilewright.lang import trees
from tilewright.lang.tensor import Tensor
from tilewright.lang.tracing import Jitted

_CHOICES = {"block_size": (32, 64, 128, 256, 512, 1024), "stages": tuple(range(1, 9))}


class Hint:
    __array_ufunc__ = None  # so that `array @ hint` comes here

    def __init__(self, settings: dict[str, int]) -> None:
        self.settings = settings

    def __call__(self, subject: Any) -> Any:
        if isinstance(subject, Tensor):
            node = subject.node
            while node.kind is Kind.VIEW:
                (node,) = node.operands
            node.hint = node.hint | self.settings
            return subject
        if isinstance(subject, np.ndarray) or is_tensor(subject):  # it is computed already
            return subject
        if isinstance(subject, Jitted):
            return subject.decorated(self._decorate)
        if callable(subject):
            return self._decorate(subject)
        raise InputError(
            f"cuda: a hint is for a tensor or a function, not {type(subject).__name__}"
        )

    __rmatmul__ = __ror__ = __call__

    def _decorate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def hinted(*args: Any, **kwargs: Any) -> Any:
            earliest = next_serial()
            result, tensors = function(*args, **kwargs), list[Tensor]()
            trees.flatten(result, lambda item: isinstance(item, Tensor), tensors)
            for node in ancestry(tensor.node for tensor in tensors):
                if node.serial > earliest:
                    node.hint = self.settings | node.hint
            return result

        return hinted


def cuda(*, block_size: int | None = None, stages: int | None = None) -> Hint:
    """How to launch a kernel: the threads in a block, and the depth of its pipeline of loads.

    `x | hint` or `x @ hint` is for the kernel that computes `x`. As a decorator, it is for all the
    function's kernels.
    """
    given = {"block_size": block_size, "stages": stages}
    settings = {name: value for name, value in given.items() if value is not None}
    for name, value in settings.items():
        if type(value) is not int or value not in _CHOICES[name]:
            raise InputError(f"cuda: {name} is {value!r}, but must be one of {_CHOICES[name]}")
    return Hint(settings)
