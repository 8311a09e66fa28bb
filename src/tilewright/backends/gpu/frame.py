"""What a template is given: one kernel's buffers and sizes."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.backends.gpu.device import torch_type
from tilewright.backends.gpu.lines import size_names
from tilewright.backends.gpu.targets import Target
from tilewright.compiler.arena import ALIGNMENT
from tilewright.compiler.fusion import Kernel
from tilewright.ir.graph import Node
from tilewright.ir.types import Shape, resolve

Size = int | torch.Tensor
"""See `numbers.size`."""


class Sizes:
    """The named sizes of one call."""

    def __init__(self, bounds: Mapping[str, int]) -> None:
        self.bounds = bounds
        self.current = bounds  # for the host's own steps

    def bound(self, shape: Shape) -> int:
        """The most elements that a shape can have."""
        return math.prod(resolve(shape, self.bounds))

    def exact(self, shape: Shape) -> Size:
        return self.bound(shape)


def carve(memory: torch.Tensor, offset: int, dtype: str, count: int) -> torch.Tensor:
    kind = torch_type(dtype)
    return memory[offset : offset + count * kind.itemsize].view(kind)


class Scratch:
    """Deals out a kernel's workspace. With none, it measures what would be needed."""

    def __init__(self, memory: torch.Tensor | None = None) -> None:
        self._memory, self.byte_count = memory, 0

    def __call__(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        if self._memory is None:
            tensor = torch.empty(shape, dtype=torch_type(dtype), device="meta")
        else:
            tensor = carve(self._memory, self.byte_count, dtype, math.prod(shape)).view(shape)
        self.byte_count += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        return tensor


@dataclass
class Frame:
    kernel: Kernel
    target: Target
    sizes: Sizes
    status: torch.Tensor
    buffers: Mapping[Node, torch.Tensor]  # flat, for the root and for what it reads
    scales: Mapping[Node, torch.Tensor]  # of the packed weights that have their own
    scratch: Scratch
    attention_type: str  # in which attention without a cache multiplies
    functions: dict[Hashable, Any]

    @property
    def out(self) -> torch.Tensor:
        return self.buffers[self.kernel.root]

    def context(self, *more: torch.Tensor | int) -> tuple[Any, ...]:
        """As `lines.py` describes it."""
        reads = [self.buffers[node] for node in (*self.kernel.reads, *self.kernel.extras)]
        names = self.generated(size_names)
        return self.status, self.out, *reads, *[self.sizes.exact((n,)) for n in names], *more

    def generated(self, write: Callable[..., Any], *settings: Hashable) -> Any:
        """`write(kernel, *settings)`, once for all kernels of one structure."""
        key = write, self.kernel.structure, settings
        if key not in self.functions:
            self.functions[key] = write(self.kernel, *settings)
        return self.functions[key]
