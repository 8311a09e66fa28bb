"""The compiled kernels that this process has used."""

import os
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from tilewright import lang
from tilewright.backends.activation import Activation
from tilewright.backends.cpu.cpython import decline
from tilewright.backends.cpu.matmul.loading import Builtin, load_multiply, load_pack
from tilewright.backends.cpu.matmul.recipe import Recipe
from tilewright.blas import tuned
from tilewright.blas.heard import Heard
from tilewright.errors import InputError, ShapeError
from tilewright.lang.eager import eager
from tilewright.lang.tracing import trace_elementwise

ActivationChoice = str | Callable[..., Any] | Activation | None
ACTIVATIONS = {name: getattr(lang, name) for name in ("relu", "gelu", "silu", "sigmoid", "tanh")}
KEPT = 256
_PACKAGE = sys.modules["tilewright"]

shortcuts: dict[tuple[Any, ...], Builtin] = {}
"""By the types and options of a call that has been checked before. See `products.matmul`."""
heard_shortcuts: dict[tuple[Any, ...], Builtin] = {}
"""The same, for when a profiler listens."""


latest: list[Builtin] = [decline]
"""The shortcut that the last call with no options took."""

_loaded = lru_cache(KEPT)(load_multiply)
_tuned = lru_cache(KEPT)(tuned.with_records)
packer = lru_cache(KEPT)(load_pack)
_compiling = threading.Lock()


def kernel(recipe: Recipe) -> Builtin:
    with _compiling:  # threads that start together would each compile it
        return _tuned(recipe, _loaded)


def untuned_kernel(recipe: Recipe) -> Builtin:
    with _compiling:
        return _loaded(recipe)


def reread_records() -> None:
    with _compiling:
        _tuned.cache_clear()
        forget_shortcuts()


def forget_shortcuts() -> None:
    shortcuts.clear()
    heard_shortcuts.clear()
    latest[0] = decline


def remember(key: tuple[Any, ...], builtin: Builtin, recipe: Recipe) -> None:
    if len(shortcuts) >= KEPT:
        forget_shortcuts()
    shortcuts[key], heard_shortcuts[key] = builtin, Heard(builtin, recipe)


def forget() -> None:
    """Kernels hold on to the thread pool and the instruction set that they were loaded with."""
    global _compiling
    _compiling = threading.Lock()
    reread_records()
    _loaded.cache_clear()


os.register_at_fork(after_in_child=forget)


def settled(activation: ActivationChoice) -> ActivationChoice:
    """Fit for a key. A caller's own function is not: the variables that it reads may change."""
    return activation if isinstance(activation, str | eager) else traced(activation)


def traced(activation: ActivationChoice) -> Activation | None:
    if activation is None or isinstance(activation, Activation):
        return activation
    function = ACTIVATIONS.get(activation) if isinstance(activation, str) else activation
    if not callable(function):
        choices = ", ".join(map(repr, ACTIVATIONS))
        raise InputError(f"activation is {activation!r}, but must be {choices} or a function")
    try:
        state = _state(function)
        return (_traced.__wrapped__ if state is None else _traced)(function, state)
    except TypeError as error:
        advice = "write it with operators and tilewright's functions, such as tw.tanh"
        raise InputError(f"activation cannot be traced ({error}): {advice}") from error
    except ShapeError as error:
        raise ShapeError(f"activation must be element-wise, but on one number: {error}") from None


def _state(function: Callable[..., Any]) -> tuple[object, ...] | None:
    """The values that it reads from outside. None if one could change in place, unseen."""
    if not isinstance(function, FunctionType):
        return () if isinstance(function, eager) else None
    code, names = function.__code__, function.__globals__
    if CodeType in map(type, code.co_consts):  # an inner function reads names of its own
        return None
    values = (
        *(cell.cell_contents for cell in function.__closure__ or ()),
        *(names[name] for name in code.co_names if name in names),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    )
    is_fixed = all(type(each) in (int, float, eager) or each is _PACKAGE for each in values)
    return values if is_fixed else None


@lru_cache(KEPT)
def _traced(function: Callable[..., Any], state: object) -> Activation:
    return Activation.of(trace_elementwise(function))
