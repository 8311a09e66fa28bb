"""How a profiler hears of each call of a compiled program."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilewright.compiler.plan import Plan
from tilewright.ir import origins
from tilewright.ir.graph import Node
from tilewright.ir.origins import Origin

Launches = Sequence[tuple[int, str]] | None
"""The name of each kernel that a GPU runs, in order, after its place in the plan.

None for a plan of one kernel that another library runs, under names of its own.
"""


class Call(NamedTuple):
    plan: Plan
    sizes: Mapping[str, int]
    indices: dict[Node, bytes]  # the values of `Plan.steering`, in int32
    caller: Origin | None = None  # of one of the language's own functions

    @property
    def kind(self) -> Hashable:
        """Equal for calls of one program from one line, with the same sizes."""
        return id(self.plan), self.caller, *self.sizes.values()

    @classmethod
    def of(cls, plan: Plan, sizes: Mapping[str, int], indices: dict[Node, bytes]) -> Call:
        return cls(plan, sizes, indices, None if plan.has_origins else origins.caller())


class Listener(Protocol):
    def on_compile(self, plan: Plan | None) -> None: ...

    def on_cpu(
        self, call: Call, kernels: Sequence[int], log: np.ndarray, start: int, end: int
    ) -> None:
        """After a call: see `cpu/stamps.py`. Its start and end are by that clock."""

    def on_gpu(self, call: Call, launches: Launches, device: Any) -> AbstractContextManager[Any]:
        """Around a call's launches."""


listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def announce(plan: Plan | None = None) -> None:
    """That it is being compiled, or else that other code is."""
    if hearing := listener.get():
        hearing.on_compile(plan)
