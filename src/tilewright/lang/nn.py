"""Layers that hold their own parameters. A module is a tree, so `jit` and `grad` take it whole."""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tilewright import lang as tw
from tilewright.errors import InputError, ShapeError
from tilewright.lang import Tensor, trees
from tilewright.lang.eager import eager
from tilewright.lang.layers import mixed, moments
from tilewright.lang.reductions import count
from tilewright.lang.tensor import constants


@cache  # importing NumPy's generators would slow every start
def _random() -> np.random.Generator:
    return np.random.default_rng(0)


class _Training(NamedTuple):
    seed: Tensor
    frozen: Container[int]  # the identities of statistics that stay as they are
    drawn: int = 0  # seeds, so far


_training: ContextVar[_Training | None] = ContextVar("training", default=None)


def seed(number: int) -> None:
    """Restart the random numbers that new modules are filled with."""
    _random().bit_generator.state = np.random.default_rng(number).bit_generator.state


@contextmanager
def training(seed: Any, frozen: Iterable[Tensor] = ()) -> Iterator[None]:
    """Within this, dropout drops and batch norms use their batch. A `Trainer` enters it for you."""
    if constants.get(None) is None:
        raise InputError("nn.training works inside a function that is decorated with tw.jit")
    with _training.set(_Training(tw.astype(seed, "int32"), {id(x) for x in frozen})):
        yield


def is_training() -> bool:
    """Whether this is traced within `training`."""
    return _training.get() is not None


def _uniform(inputs: int, *shape: int) -> np.ndarray:
    """As PyTorch's layers start."""
    return (_random().random(shape, np.float32) * 2 - 1) / np.float32(math.sqrt(inputs))


@eager
def _forward(module: Module, *args: Tensor | Any, **kwargs: Tensor | Any) -> Any:
    return module.forward(*args, **kwargs)


class Module(trees.Structure):
    """Its arrays are its parameters, except those named `running_...`. Define `forward`."""

    __array_ufunc__ = None  # so that `array | module` comes here
    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, *args, **kwargs)

    __ror__ = __call__

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and isinstance(vars(self).get(name), np.ndarray):
            raise InputError(f"{name} cannot change in a module that is closed over: pass it in")
        super().__setattr__(name, value)


class Checkpointed(Module):
    """What `tw.checkpoint` makes of a module."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return tw.checkpoint(_forward)(self.module, *args, **kwargs)


class Sequential(Module):
    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for layer in layers:
            if not callable(layer):
                kind = type(layer).__name__
                raise InputError(f"Sequential takes a layer in each argument, not {kind}")
        self.layers = list(layers)

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x


class Linear(Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        self.weight = _uniform(inputs, inputs, outputs)
        self.bias = _uniform(inputs, outputs) if bias else None

    def forward(self, x: Any) -> Any:
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


class Embedding(Module):
    def __init__(self, count: int, width: int, std: float = 1.0) -> None:
        self.weight = _random().standard_normal((count, width), np.float32) * np.float32(std)

    def forward(self, ids: Any) -> Tensor:
        return tw.take(self.weight, ids)


class Conv(Module):
    """`size` is a number for a square, or a tuple. The other options are those of `tw.conv`."""

    def __init__(
        self, inputs: int, outputs: int, size: Any, bias: bool = True, **options: Any
    ) -> None:
        shape = (
            *((size, size) if isinstance(size, int | np.integer) else size),
            inputs // options.get("groups", 1),
        )
        self.weight = _uniform(math.prod(shape), *shape, outputs)
        self.options = trees.replace(options, np.integer, int)
        self.bias = _uniform(math.prod(shape), outputs) if bias else None

    def forward(self, x: Any) -> Tensor:
        return tw.conv(x, self.weight, self.bias, **self.options)


class RMSNorm(Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        self.weight, self.eps = np.ones(width, np.float32), float(eps)

    def forward(self, x: Any) -> Tensor:
        return tw.rms_norm(x, self.weight, self.eps)


class LayerNorm(Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        self.weight, self.bias, self.eps = np.ones(width, "f"), np.zeros(width, "f"), float(eps)

    def forward(self, x: Any) -> Tensor:
        return tw.layer_norm(x, self.weight, self.bias, self.eps)


class BatchNorm(Module):
    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        self.weight, self.bias = np.ones(channels, "f"), np.zeros(channels, "f")
        self.running_mean: Any = np.zeros(channels, "f")
        self.running_var: Any = np.ones(channels, "f")
        self.eps, self.momentum = float(eps), float(momentum)

    def forward(self, x: Any) -> Tensor:
        state, is_held = _training.get(), not isinstance(self.running_mean, Tensor)
        if state is None or is_held or id(self.running_mean) in state.frozen:
            running = self.running_mean, self.running_var
            return tw.batch_norm(x, self.weight, self.bias, *running, self.eps)
        x = tw.astype(x, "float32")
        axes = range(x.ndim - 1)
        mean, variance = (tw.reshape(each, x.shape[-1]) for each in moments(x, axes))
        seen = count(x, axes)

        def moved(old: Tensor, new: Tensor) -> Tensor:
            return tw.where(seen > 0, old + (new - old) * self.momentum, old)

        self.running_mean = moved(self.running_mean, mean)
        self.running_var = moved(self.running_var, variance * seen / tw.maximum(seen - 1, 1))
        return tw.batch_norm(x, self.weight, self.bias, eps=self.eps)


class Dropout(Module):
    def __init__(self, rate: float) -> None:
        self.rate = float(rate)

    def forward(self, x: Any) -> Any:
        if (state := _training.get()) is None:
            return x
        _training.set(state._replace(drawn=state.drawn + 1))
        # As an array, so that all layers share their kernels.
        return tw.dropout(x, self.rate, mixed(state.seed, np.array(state.drawn, np.int32)))


class SelfAttention(Module):
    """On [batch, rows, width]."""

    def __init__(self, width: int, heads: int, causal: bool = False, bias: bool = True) -> None:
        if width % heads:
            raise InputError(f"a width of {width} does not divide into {heads} heads")
        self.qkv, self.out = Linear(width, 3 * width, bias), Linear(width, width, bias)
        self.heads, self.causal = int(heads), causal

    def forward(self, x: Any, mask: Any = None) -> Any:
        if x.ndim != 3:
            raise ShapeError(f"SelfAttention: x is {x.shape}, but must be [batch, rows, width]")
        qkv = tw.reshape(self.qkv(x), (*x.shape[:2], 3, self.heads, -1))
        heads = (tw.moveaxis(qkv[:, :, part], 2, 1) for part in range(3))
        context = tw.attention(*heads, mask=mask, causal=self.causal)
        return self.out(tw.reshape(tw.moveaxis(context, 1, 2), x.shape))
