"""From a plan to launches: which template each kernel takes, and where its buffers lie."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any

import torch

from tilewright.backends.faults import fault
from tilewright.backends.gpu import (
    attention,
    fused_gemm,
    general_gemm,
    host_steps,
    kv_cache,
    map_kernel,
    packed_attention,
    scan,
    scatter,
)
from tilewright.backends.gpu.frame import Frame, Scratch, Sizes, carve
from tilewright.backends.gpu.launch import Launch
from tilewright.backends.gpu.targets import Target, attention_type
from tilewright.compiler.arena import place
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.plan import Plan
from tilewright.compiler.reuse import can_fault
from tilewright.formats.float8 import FLOAT8, BlockScaled
from tilewright.ir.graph import Node
from tilewright.ir.ops import COLLECTIVES, REDUCTIONS, SCATTERS, Kind

Tensors = Mapping[Node, torch.Tensor]

TEMPLATES: dict[str, Callable[[Frame], list[Launch]]] = {
    "map": map_kernel.launches,
    "gemm": fused_gemm.launches,
    "routed_gemm": fused_gemm.launches,
    "attention": attention.launches,
    "packed_attention": packed_attention.launches,
    "attention_gradient": packed_attention.launches,
    "general_gemm": general_gemm.launches,
    "cumsum": scan.launches,
    "join": map_kernel.launches,
    **dict.fromkeys(SCATTERS, scatter.launches),
    "write_cache": kv_cache.launches,
    **dict.fromkeys(COLLECTIVES, host_steps.launches),
}


def held_type(node: Node) -> str:
    """Float8 is held as bytes, since not every GPU can be given a pointer to it."""
    return "uint8" if node.type.dtype == FLOAT8.dtype else node.type.dtype


class _StatusCheck:
    """Stands in for a kernel, and stops a call before it overwrites anything with a bad result."""

    @staticmethod
    def run(status: torch.Tensor, **_: object) -> None:
        if code := int(status.item()):
            raise fault(code)


class Schedule:
    """A plan's buffers, placed for sizes up to some bounds. Making one touches no device."""

    def __init__(
        self, plan: Plan, target: Target, bounds: Mapping[str, int], functions: dict[Hashable, Any]
    ) -> None:
        """`functions` keeps generated code from one schedule to the next."""
        self.plan, self.target, self._functions = plan, target, functions
        self._sizes = Sizes(bounds)
        self._kernels = [
            k for k in plan.kernels if any(self._sizes.bound(n.type.shape) for n in k.writes)
        ]
        self._narrowed = self._narrowed_values()
        weights = Counter[str]()
        for node in plan.graph.nodes:
            if node.type.layout:
                weights[node.type.dtype] += node.type.byte_count({})
        self._attention_type = attention_type(
            max(weights, key=weights.__getitem__, default="float32")
        )

        # A kernel's workspace is whatever its template asks for, so each is given a dry run.
        needs: dict[Kernel, int] = dict.fromkeys(plan.kernels, 0)
        self.rehearsals: dict[Kernel, tuple[Frame, list[Launch]]] = {}
        alike: dict[Hashable, Kernel] = {}
        self._alike: dict[Kernel, Kernel] = {}  # the one that was rehearsed for each
        for kernel in self._kernels:
            types = tuple(self._dtype(node) for node in (*kernel.writes, *kernel.reads))
            first = alike.setdefault((kernel.structure, types, repr(kernel.hint)), kernel)
            self._alike[kernel] = first
            if first is kernel:
                self.rehearsals[kernel] = self._rehearse(kernel)
            needs[kernel] = self.rehearsals[first][0].scratch.byte_count
        self.placement = place(plan, bounds, list(needs.values()))

    def launches(
        self,
        sizes: Sizes,
        arena: torch.Tensor,
        status: torch.Tensor,
        outside: Tensors,
        scales: Tensors,
    ) -> list[Launch]:
        """`outside` has the inputs, constants and results, each flat."""
        buffers, offsets, launches = dict(outside), self.placement.offsets, []
        for node in (node for kernel in self.plan.kernels for node in kernel.writes):
            owner = self.plan.buffer(node)
            if owner not in buffers:
                count = sizes.bound(owner.type.shape)
                buffers[owner] = carve(arena, offsets[owner], self._dtype(owner), count)
            buffers[node] = buffers[owner]
        is_unchecked = False
        for kernel in self._kernels:
            if is_unchecked and any(node.reuses for node in kernel.writes):
                launches.append(Launch(_StatusCheck, (1,), status))
                is_unchecked = False
            is_unchecked |= can_fault(kernel)
            scratch = Scratch(arena[offsets[kernel] :])
            launches += self._launches(self._frame(kernel, sizes, status, buffers, scales, scratch))
        return launches

    @cached_property
    def launch_names(self) -> list[tuple[int, str]]:
        """Each Triton kernel that runs, in order, with its kernel's place in the plan."""
        return [
            (place, launch.kernel.__name__)
            for place, kernel in enumerate(self.plan.kernels)
            if kernel in self._alike and kernel.template not in COLLECTIVES
            for launch in self.rehearsals[self._alike[kernel]][1]
            if all(launch.grid)
        ]

    def _rehearse(self, kernel: Kernel) -> tuple[Frame, list[Launch]]:
        imagine, bound = Scratch(), self._sizes.bound
        buffers = {
            node: imagine((bound(node.type.shape),), self._dtype(node))
            for node in (*kernel.writes, *kernel.reads)
        }
        scales = {
            node: imagine(value.scales.shape, "float32")
            for node in kernel.reads
            if isinstance(value := node.attributes.get("value"), BlockScaled)
        }
        frame = self._frame(kernel, self._sizes, imagine((1,), "int32"), buffers, scales, Scratch())
        return frame, self._launches(frame)

    def _frame(self, kernel: Kernel, *given: Any) -> Frame:
        return Frame(kernel, self.target, *given, self._attention_type, self._functions)  # type: ignore[call-arg]

    def _launches(self, frame: Frame) -> list[Launch]:
        launches, hint = TEMPLATES[frame.kernel.template](frame), frame.kernel.hint
        for launch in launches if hint else ():
            if "block_size" in hint:
                launch.named["num_warps"] = max(hint["block_size"] // self.target.warp_size, 1)
            if "stages" in hint:
                launch.named["num_stages"] = hint["stages"]
        return launches

    def _dtype(self, node: Node) -> str:
        return self._narrowed.get(node) or held_type(node)

    def _narrowed_values(self) -> dict[Node, str]:
        """A value that would only be rounded to bfloat16 for a product is stored that way."""
        readers = Counter(node for kernel in self.plan.kernels for node in kernel.reads)
        narrowed = {}
        for kernel in self._kernels:
            left = fused_gemm.stored_left(kernel) if kernel.template == "gemm" else None
            if (
                left is not None
                and left.type.dtype == "float32"
                and left.kind is not Kind.STORED
                and left.op not in (*REDUCTIONS, "cumsum", *SCATTERS, "write_cache", *COLLECTIVES)
                and left not in (*self.plan.results, *self.plan.owners, *self.plan.owners.values())
                and readers[left] == 1
                and _has_one_use(left, kernel)
                and fused_gemm.kind_of(kernel, self._sizes, self.target) == "bfloat16"
            ):
                narrowed[left] = "bfloat16"
        return narrowed


def _has_one_use(node: Node, kernel: Kernel) -> bool:
    """Whether it reaches nothing in the kernel but the left of its products."""
    users = [user for user in kernel.nodes if node in user.operands]
    if len(users) == 1 and users[0].op == "reshape":
        return _has_one_use(users[0], kernel)
    return all(user in kernel.products and node not in user.operands[1:] for user in users)
