"""The user's tree of parameters, as named arrays."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilewright.backends.devices import is_tensor
from tilewright.errors import InputError
from tilewright.lang import trees
from tilewright.lang.tracing import Jitted

Patterns = str | Sequence[str]


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.floating | float) or is_tensor(value)


def on_host(value: Any) -> np.ndarray:
    if not is_tensor(value):
        return np.asarray(value, np.float32 if type(value) is float else None)
    from tilewright.backends.gpu.device import download

    return download(value.detach())


class Parameters:
    """Knows the tree's form and which leaves train, and keeps none of them alive."""

    def __init__(self, tree: Any, frozen: Patterns) -> None:
        self.skeleton = trees.flatten(tree, is_array, leaves := list[Any]())
        trees.flatten(tree, _refuse_hidden_module, [])
        paths, first = trees.names(self.skeleton), dict[object, str]()
        if len(set(paths)) < len(paths):
            raise InputError("two parameters have the same name: keep dots out of nested keys")
        # Each leaf's name: one array in several places has that of the first.
        self._names = {
            path: first.setdefault(path if isinstance(leaf, float) else id(leaf), path)
            for path, leaf in zip(paths, leaves, strict=True)
        }
        named = dict(zip(self.names, leaves, strict=True))
        self.frozen = self.matching("frozen", frozen) if named else set()
        self.trained = [
            name
            for name, leaf in named.items()
            if "float" in str(getattr(leaf, "dtype", "float")) and name not in self.frozen
            if not name.rpartition(".")[2].startswith("running_")
        ]
        if not self.trained:
            raise InputError("there is no parameter to train")
        self.originals = WeakValueDictionary(
            {name: named[name] for name in self.trained if getattr(named[name], "ndim", 0)}
        )

    @property
    def names(self) -> Iterable[str]:
        return self._names.values()

    def matching(self, option: str, patterns: Patterns) -> set[str]:
        found = set[str]()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if not (own := [n for path, n in self._names.items() if fnmatchcase(path, pattern)]):
                example = next(iter(self._names))
                raise InputError(f"{option}: {pattern!r} matches no parameter; one is {example!r}")
            found.update(own)
        return found

    def copied(self, tree: Any) -> dict[str, np.ndarray]:
        """Its arrays by name, with those that train in float32."""
        trees.flatten(tree, is_array, leaves := list[Any]())
        arrays = dict(zip(self.names, map(on_host, leaves), strict=True))
        trained = set(self.trained)
        for first, second in pairwise(sorted(arrays, key=lambda name: byte_bounds(arrays[name]))):
            if np.shares_memory(arrays[first], arrays[second]):
                raise InputError(
                    f"{first} and {second} are views of one array: to tie them, keep one, and "
                    "transpose or slice it in the forward pass"
                )
        for name, array in arrays.items():
            if array.dtype == np.float64:
                raise InputError(
                    f"{name} is float64: convert it to float32, or a setting with float()"
                )
            arrays[name] = np.array(array, np.float32 if name in trained else None, order="C")
        return arrays


def _refuse_hidden_module(value: Any) -> bool:
    inner = getattr(value, "__wrapped__", None) if isinstance(value, Jitted) else None
    if isinstance(getattr(inner, "__self__", inner), trees.Structure):
        raise InputError("tw.jit hides a module's parameters from the trainer: leave it out")
    return False
