"""Makes a function of the language run at once when no `jit` is tracing."""

import functools
import math
from collections.abc import Callable
from inspect import Parameter
from operator import methodcaller
from typing import Any, get_args

import numpy as np

from tilewright.compiler.reductions import TINY_LINE
from tilewright.ir.types import Shape, Size
from tilewright.lang import trees
from tilewright.lang.orders import FEWEST_ELEMENTS
from tilewright.lang.tensor import Tensor, constants
from tilewright.lang.tracing import Call, Jitted


def _takes_tensors(annotation: Any) -> bool:
    """A parameter is an option unless its annotation names a tensor or a module, or is absent."""
    if isinstance(annotation, type):
        return issubclass(annotation, (Tensor, trees.Structure, Parameter.empty))
    return any(map(_takes_tensors, get_args(annotation)))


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

    def _plain(self, parameter: str, value: Any) -> Any:
        """An option is compiled in, even if it is NumPy's."""
        if _takes_tensors(self._signature.parameters[parameter].annotation):
            return value
        return trees.replace(value, (np.generic, np.ndarray), methodcaller("tolist"))

    def _split(self, arguments: dict[str, Any], fixed: frozenset[str]) -> Call:
        """Many short lines have kernels of their own, which need to know their length."""
        plain = {name: self._plain(name, value) for name, value in arguments.items()}
        call = super()._split(plain, fixed)
        tiny = {name for name, size in call.sizes.items() if size <= TINY_LINE}
        is_large = any(math.prod(array.shape) >= FEWEST_ELEMENTS for array in call.arrays)
        return super()._split(plain, fixed | tiny) if tiny and is_large else call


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
