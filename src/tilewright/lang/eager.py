"""Makes a function of the language run at once when no `jit` is tracing."""

import functools
import math
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import numpy as np

from tilewright.compiler.reductions import TINY_LINE
from tilewright.ir.types import Shape, Size
from tilewright.lang import trees
from tilewright.lang.orders import FEWEST_ELEMENTS
from tilewright.lang.tensor import constants
from tilewright.lang.tracing import Call, Jitted

# Parameters whose values are compiled in, even if they are NumPy's integers or arrays.
_COUNTS = {
    "axes", "axis", "count", "ddof", "destination", "dilation", "first", "groups", "k", "pad_width",
    "padding", "repeats", "second", "sections", "shape", "shift", "size", "source", "start", "step",
    "stop", "stride", "window",
}  # fmt: skip


class SelfNaming(Jitted):
    """Names sizes by itself, equal ones alike, so that most new shapes compile nothing."""

    def varies(self, parameter: str, size: Size) -> bool:
        return size != 1

    def _match(self, parameter: str, shape: Shape, sizes: dict[str, Any]) -> Shape:
        names: dict[Size, str] = {size: name for name, size in sizes.items()}
        for size in shape:
            if self.varies(parameter, size):
                sizes[names.setdefault(size, f"size{len(names)}")] = size
        return tuple(names[size] if self.varies(parameter, size) else size for size in shape)

    def _trace(self, bound: Any) -> Any:
        return self._function(*bound.args, **bound.kwargs)


class _OneOperation(SelfNaming):
    """A Python float is an option, such as an exponent or a rate."""

    _takes_floats = False

    def _split(self, arguments: dict[str, Any], fixed: frozenset[str]) -> Call:
        """Many short lines have kernels of their own, which need to know their length."""
        arguments = {
            name: trees.replace(value, (np.integer, np.ndarray), methodcaller("tolist"))
            if name in _COUNTS
            else value
            for name, value in arguments.items()
        }
        call = super()._split(arguments, fixed)
        tiny = {name for name, size in call.sizes.items() if size <= TINY_LINE}
        is_large = any(math.prod(array.shape) >= FEWEST_ELEMENTS for array in call.arrays)
        return super()._split(arguments, fixed | tiny) if tiny and is_large else call


class eager[**Parameters, Result]:
    __array_ufunc__ = None  # so that `array | function` comes here

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    @functools.cached_property
    def _compiled(self) -> Jitted:
        return _OneOperation(self._function, (), {})

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        is_traced = constants.get(None) is not None
        return (self._function if is_traced else self._compiled)(*args, **kwargs)

    def __ror__(self, x: Any) -> Result:
        return self(x)  # type: ignore[call-arg]

    def __reduce__(self) -> str:
        """As a function is, it is copied and pickled by name, without its compiled code."""
        return self._function.__qualname__

    def __repr__(self) -> str:
        return f"<tilewright function {self._function.__name__}>"
