"""Gives a product the settings that `tw.tune` recorded for its shape."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.backends.cpu.matmul.loading import Builtin
from tilewright.backends.cpu.matmul.recipe import Recipe
from tilewright.blas.options import options
from tilewright.compiler.records import Records, Settings
from tilewright.errors import InputError

Compile = Callable[[Recipe], Builtin]


class Shape(NamedTuple):
    """[m, k] times [k, n]. As in BLAS, the layout has a T for each transposed operand."""

    m: int
    n: int
    k: int
    layout: str = "NN"

    @staticmethod
    def parse(text: str) -> Shape:
        sizes, _, layout = text.strip().upper().partition(":")
        numbers = [int(size) if size.isdecimal() else 0 for size in sizes.split("X")]
        if len(numbers) != 3 or not all(numbers) or layout not in ("", "NN", "NT", "TN", "TT"):
            raise InputError(f"a shape is MxNxK, or MxNxK:NT with b transposed, not {text!r}")
        m, n, k = numbers
        a, b = tuple(layout or "NN")
        # A single row or column lies the same either way.
        return Shape(m, n, k, (a if min(m, k) > 1 else "N") + (b if min(k, n) > 1 else "N"))

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + ("" if self.layout == "NN" else f":{self.layout}")


def records(recipe: Recipe) -> Records:
    """By shape. Empty settings mean that nothing beat the default."""
    return Records(recipe.isa.name, "matmul", replace(recipe, activation=None))


def variant(recipe: Recipe, settings: Settings) -> Recipe:
    """The recipe with the settings that are compiled in. Its own values make no new kernel."""
    own = recipe.microkernel().height, recipe.arithmetic.dot.unroll
    rows, unroll = settings.get("rows", 0), settings.get("unroll", 0)
    return replace(recipe, rows=rows * (rows != own[0]), unroll=unroll * (unroll != own[1]))


def with_records(recipe: Recipe, compile: Compile) -> Builtin:
    """The builtin itself, unless tuning has improved on it."""
    found = {Shape.parse(shape): each for shape, each in records(recipe).read().items() if each}
    return dispatcher(recipe, found, compile) if found else compile(recipe)


def dispatcher(recipe: Recipe, found: Mapping[Shape, Settings], compile: Compile) -> Builtin:
    """Every variant is loaded now, so that no shape has to compile when it first comes."""
    default, is_packed = compile(recipe), recipe.b is None
    by_right: dict[tuple[int, ...], dict[tuple[int, str], tuple[Builtin, np.ndarray]]] = {}
    for (m, n, k, layout), settings in found.items():
        choice = compile(variant(recipe, settings)), options(settings=settings)
        choice[1]["may_decline"] = 1  # it stands in for no options
        by_right.setdefault((k, n), {})[m * k, layout] = choice

    def dispatch(a: Any, b: Any, out: Any, bias: Any, given: np.ndarray | None) -> Any:
        # Most shapes have no record, and leave after one look-up.
        choices = by_right.get(b.shape) if type(b) is np.ndarray else None
        if choices is not None and (out is None or _order(out) == "N"):
            layout = _order(a) + ("N" if is_packed else _order(b))
            if "?" not in layout and (choice := choices.get((a.size, layout))):
                kernel, own = choice
                if given is None:
                    return kernel(a, b, out, bias, own)
                wanted = given["job"]["settings"]
                if not (wanted["algorithm"] or wanted["parts"]):  # what is named comes first
                    given["job"]["settings"] = own["job"]["settings"]
                    return kernel(a, b, out, bias, given)
        return default(a, b, out, bias, given)

    return dispatch


def _order(array: Any) -> str:
    """N for dense rows, which a stack of matrices may have too; T for a transposed matrix."""
    if type(array) is not np.ndarray:
        return "?"
    flags = array.flags
    return "N" if flags.c_contiguous else "T" if flags.f_contiguous and array.ndim == 2 else "?"
