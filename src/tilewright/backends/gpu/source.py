"""Writes small Triton functions, which the templates take as compile-time arguments."""

import hashlib
import itertools
import linecache
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import triton
import triton.language as tl

from tilewright.backends.gpu import numbers


class Expr:
    """An expression of Triton. The operators are for indices, and leave out zeros and ones."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Int) -> Expr:
        return self if other == 0 else Expr(f"({self} + {other})")

    def __mul__(self, other: Int) -> Int:
        return 0 if other == 0 else self if other == 1 else Expr(f"({self} * {other})")

    def __floordiv__(self, other: Int) -> Expr:
        return self if other == 1 else Expr(f"({self} // {other})")

    def __mod__(self, other: Int) -> Int:
        return 0 if other == 1 else Expr(f"({self} % {other})")

    __radd__, __rmul__ = __add__, __mul__


Int = int | Expr


class Source:
    """The statements of one function after another. Names are unique among them all."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.outermost: list[str] = []  # the names that are set outside all loops
        self._depth, self._numbers = 1, itertools.count()

    @staticmethod
    def number(value: float) -> str:
        return repr(value) if math.isfinite(value) else f'float("{value}")'

    def do(self, statement: str) -> None:
        self.statements.append("    " * self._depth + statement)

    def name(self, stem: str) -> Expr:
        name = f"{stem}{next(self._numbers)}"
        if self._depth == 1:
            self.outermost.append(name)
        return Expr(name)

    def let(self, expression: object, stem: str = "v") -> Expr:
        name = self.name(stem)
        self.do(f"{name} = {expression}")
        return name

    @contextmanager
    def loop(self, stop: Int, step: int = 1) -> Iterator[Expr]:
        counter = f"i{next(self._numbers)}"
        self.do(f"for {counter} in range(0, {stop}, {step}):")
        self._depth += 1
        yield Expr(counter)
        self._depth -= 1

    def take(self) -> list[str]:
        statements, self.statements = self.statements, []
        return statements


def define(name: str, parameters: str, statements: list[str], **scope: Any) -> Any:
    """A Triton function, which sees `tl`, `numbers` and the `scope`."""
    return _define(name, parameters, "\n".join(statements), **scope)


@cache
def _define(name: str, parameters: str, body: str, **scope: Any) -> Any:
    name += "_" + hashlib.sha256(f"{parameters}{body}".encode()).hexdigest()[:10]
    text, path = f"def {name}({parameters}):\n{body}\n", f"<tilewright {name}>"
    linecache.cache[path] = len(text), None, text.splitlines(True), path  # Triton reads it there
    scope |= {"__name__": __name__, "tl": tl, "numbers": numbers}
    exec(compile(text, path, "exec"), scope)
    return triton.jit(scope[name])
