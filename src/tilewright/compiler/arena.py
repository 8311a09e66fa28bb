"""Places a plan's temporary buffers in one arena, so that those not alive together share memory."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.compiler.fusion import Kernel
from tilewright.compiler.plan import Plan
from tilewright.ir.graph import Node
from tilewright.ir.ops import Kind

ALIGNMENT = 64


@dataclass(frozen=True)
class Placement:
    offsets: dict[Node | Kernel, int]  # of each temporary value, and of each kernel's workspace
    byte_count: int


def bucket(size: int) -> int:
    """The largest size that shares a placement with this one. At most a quarter is wasted."""
    step = 1 << max(0, size.bit_length() - 3)
    return size + -size % step


def place(
    plan: Plan,
    sizes: Mapping[str, int],
    workspaces: Sequence[int],
    only: Callable[[Node], bool] = lambda buffer: True,
) -> Placement:
    """First fit, in the order of the kernels. `workspaces` has each kernel's own need in bytes."""
    returned = {plan.buffer(node) for node in plan.results}
    last_use = {
        plan.buffer(node): index
        for index, kernel in enumerate(plan.kernels)
        for node in (*kernel.reads, *kernel.writes)
    }
    offsets: dict[Node | Kernel, int] = {}
    taken: list[tuple[int, int]] = []
    expiring: dict[int, list[tuple[int, int]]] = defaultdict(list)
    peak = 0

    def reserve(owner: Node | Kernel, byte_count: int, until: int) -> None:
        nonlocal peak
        byte_count += -byte_count % ALIGNMENT
        offset = 0
        for start, end in taken:
            if start - offset >= byte_count:
                break
            offset = end
        offsets[owner] = offset
        if byte_count:
            bisect.insort(taken, (offset, offset + byte_count))
            expiring[until].append((offset, offset + byte_count))
            peak = max(peak, offset + byte_count)

    for index, (kernel, workspace) in enumerate(zip(plan.kernels, workspaces, strict=True)):
        for buffer in filter(only, map(plan.buffer, kernel.writes)):
            if buffer not in offsets and buffer not in returned and buffer.kind is not Kind.STORED:
                reserve(buffer, buffer.type.byte_count(sizes), last_use[buffer])
        reserve(kernel, workspace, index)
        for span in expiring.pop(index, ()):
            del taken[bisect.bisect_left(taken, span)]
    return Placement(offsets, peak)
