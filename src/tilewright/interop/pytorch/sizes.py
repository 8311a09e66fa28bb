"""PyTorch's symbolic sizes as products of named ones, and their values in a call."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import sympy
import torch
from torch import fx

from tilewright.interop.pytorch.lowering.arranged import Dims, Unsupported
from tilewright.ir.types import Shape

KEPT = 64


def example(node: fx.Node) -> Any:
    """What tracing left in place of the node's value."""
    return node.meta.get("val")


class Sizes:
    """A graph's. Any factor that is not a product, such as a cache's length plus 1, gets a name."""

    def __init__(self, inputs: Sequence[fx.Node]) -> None:
        self._sources: dict[Any, tuple[int, int | None]] = {}  # each symbol's input, and its axis
        self._hints: dict[Any, int] = {}
        for number, value in enumerate(map(example, inputs)):
            sizes = dict(enumerate(value.shape)) if torch.is_tensor(value) else {None: value}
            for axis, size in sizes.items():
                if isinstance(size, torch.SymInt) and (symbol := size.node.expr).is_Symbol:
                    self._sources.setdefault(symbol, (number, axis))
                    self._hints[symbol] = cast(int, size.node.hint)
        self._names: dict[Any, str] = {}
        self._dims: dict[Any, Shape] = {}
        self._values = lru_cache(KEPT)(self._evaluate)

    def dim(self, size: Any) -> Shape:
        if isinstance(size, int):
            return (size,) * (size != 1)
        if (whole := size.node.expr) not in self._dims:
            if not whole.free_symbols <= self._sources.keys():
                raise Unsupported("a size that depends on the data")
            number, rest = (sympy.factor(whole) if whole.is_Add else whole).as_coeff_Mul()
            powers = [each.as_base_exp() for each in sympy.Mul.make_args(rest) if each != 1]
            if not all(n.is_Integer and n >= 0 for n in (number, *(power for _, power in powers))):
                number, powers = 1, [(whole, 1)]
            names = [self._name(base) for base, power in powers for _ in range(power)]
            self._dims[whole] = (*names, *self.dim(int(number)))
        return self._dims[whole]

    def _name(self, factor: Any) -> str:
        return self._names.setdefault(factor, f"size{len(self._names)}")

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    def dims(self, tensor: torch.Tensor) -> Dims:
        return list(map(self.dim, tensor.shape))

    def hints(self, names: frozenset[str]) -> dict[str, int]:
        """The values seen in tracing: of these, and of all that follows from the same symbols."""
        symbols = {s for f, name in self._names.items() if name in names for s in f.free_symbols}
        hints = {s: sympy.Integer(self._hints[s]) for s in symbols if self._hints[s] is not None}
        factors = ((f, name) for f, name in self._names.items() if f.free_symbols <= hints.keys())
        return {name: int(factor.xreplace(hints)) for factor, name in factors}

    def values(self, inputs: Sequence[Any]) -> dict[str, int]:
        places = self._sources.values()
        return self._values(
            *[inputs[n] if axis is None else inputs[n].size(axis) for n, axis in places]
        )

    def _evaluate(self, *numbers: int) -> dict[str, int]:
        given = dict(zip(self._sources, map(sympy.Integer, numbers), strict=True))
        return {name: int(factor.xreplace(given)) for factor, name in self._names.items()}
