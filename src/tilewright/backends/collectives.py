"""The steps of a plan that the host runs: exchanges with other ranks, on either back end."""

from collections.abc import Callable, Mapping
from typing import Any

from tilewright.compiler.fusion import Kernel
from tilewright.compiler.strides import view_of
from tilewright.ir.graph import Node
from tilewright.ir.types import resolve


def prepared(kernel: Kernel, sizes: Mapping[str, int], memory: Callable[[Node], Any]) -> Any:
    """A function that runs it. `memory` gives a stored value as a flat tensor of PyTorch's."""

    def tensor(node: Node) -> Any:
        base, offset, strides = view_of(node, sizes)
        flat = memory(base)
        shape = resolve(node.type.shape, sizes)
        return flat.as_strided(shape, strides, flat.storage_offset() + offset)

    return kernel.root.attributes["action"].prepare(
        *map(tensor, (kernel.root, *kernel.root.operands))
    )
