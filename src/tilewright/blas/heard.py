"""Tells a profiler of a library product, as if it were a plan of one kernel."""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilewright.backends.cpu import stamps
from tilewright.backends.cpu.matmul.loading import Builtin
from tilewright.backends.cpu.matmul.recipe import Recipe
from tilewright.backends.listening import Call, listener
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.plan import Plan
from tilewright.ir.graph import Graph, Node
from tilewright.ir.types import Type

_KEPT_PLANS = 256


class Heard:
    """Called as its kernel is, while a profiler listens. The threads keep no log of their own."""

    def __init__(self, kernel: Builtin, recipe: Recipe, groups: int | None = None) -> None:
        """`groups` is the number of matrices that a grouped product's rows meet."""
        self._kernel, self._groups = kernel, groups
        # By sizes alone, since hashing a recipe takes longer than a small product.
        self._plan = lru_cache(_KEPT_PLANS)(partial(_plan, recipe))

    def __call__(self, a: Any, b: Any, *others: Any) -> np.ndarray | None:
        start = stamps.now()
        c = self._kernel(a, b, *others)
        end = stamps.now()
        if c is not None and a.size and c.size:
            tell(self._plan(*self._sizes(a, b, c)), start, end)
        return c

    def _sizes(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> tuple[int, ...]:
        depth, columns = a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
        if self._groups is None:
            return a.size // depth, math.prod(b.shape[:-2]), c.size // columns, depth, columns
        return len(a), self._groups, len(a), depth, columns


def _plan(recipe: Recipe, a_rows: int, matrices: int, rows: int, depth: int, columns: int) -> Plan:
    layout = None if recipe.b else recipe.arithmetic.layout
    stored = recipe.b or recipe.arithmetic.layout.format.dtype
    a, b = Type((a_rows, depth), recipe.a), Type((matrices, depth, columns), stored, layout)
    return stand_in(a, b, Type((rows, columns), recipe.c), recipe.microkernel().dot.kind)


@lru_cache(_KEPT_PLANS)  # a profile joins calls by the identity of their plan
def stand_in(a: Type, b: Type, c: Type, kind: str, **more: Any) -> Plan:
    """Only to be counted: the language has neither these types nor this broadcasting.

    `more` may have `is_estimate`, or `sparse`: the depth, and the share of values that are stored.
    """
    left, right = Node("input", (), a), Node("input", (), b)
    kernel = Kernel(product := Node("matmul", (left, right), c, {"batch": 1, "kind": kind, **more}))
    kernel.collect({left, right})
    return Plan(Graph((left, right), (product,), frozenset()), [kernel], [product], {})


def tell(plan: Plan, start: int, end: int) -> None:
    """Of a product on the CPU."""
    if hearing := listener.get():
        hearing.on_cpu(Call.of(plan, {}, {}), [0], stamps.of_one_step(start, end), start, end)
