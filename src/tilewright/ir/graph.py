"""Programs as graphs of pure operations, and the check that a graph is well formed."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tilewright.errors import InputError, TilewrightError
from tilewright.ir import origins
from tilewright.ir.ops import OPS, Kind
from tilewright.ir.origins import Origin
from tilewright.ir.types import Type, split_axes


@dataclass(eq=False, slots=True)
class Node:
    """One operation and the value that it gives. A constant keeps its array in `attributes`."""

    op: str
    operands: tuple[Node, ...]
    type: Type
    attributes: dict[str, Any] = field(default_factory=dict)
    serial: int = field(default_factory=itertools.count().__next__)  # operands come first
    hint: dict[str, int] = field(default_factory=dict)  # for the kernel that computes it
    tag: Hashable = None  # equal operations with different tags are not merged
    reuses: Node | None = None  # the value whose memory it is to overwrite
    origin: Origin | None = None

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"

    @property
    def kind(self) -> Kind:
        return OPS[self.op].kind


@dataclass(frozen=True)
class Action:
    """What the host does for a collective. No code depends on it, so it is left out of keys."""

    prepare: Callable[..., Callable[[], None]] = field(repr=False)  # from tensors, to the work


def apply(op: str, *operands: Node, **attributes: Any) -> Node:
    """Make a node, checking its operands."""
    return Node(
        op, operands, _infer(op, operands, attributes), attributes, origin=origins.current()
    )


def _infer(op: str, operands: tuple[Node, ...], attributes: dict[str, Any]) -> Type:
    for index, operand in enumerate(operands):
        if operand.type.layout and (op, index) != ("matmul", 1):
            raise InputError(f"{op}: packed weights can only be the right operand of a matmul")
    infer = OPS[op].infer
    assert infer, f"{op} is a leaf"
    return infer(*[operand.type for operand in operands], **attributes)


def is_contiguous(node: Node) -> bool:
    """Whether a value, once in memory, lies in row-major order with no gaps."""
    while node.op in ("reshape", "alias"):
        node = node.operands[0]
    return node.kind is not Kind.VIEW


def is_run(node: Node, axis: int) -> bool:
    """Whether it is contiguous, or is a run along this axis of a value that is."""
    if node.op == "slice" and (node.attributes["axis"], node.attributes["step"]) == (axis, 1):
        (node,) = node.operands
    return is_contiguous(node)


def is_general_product(node: Node) -> bool:
    """A matmul with batches or several inner axes. It reads both operands where they lie."""
    return node.op == "matmul" and bool(node.attributes)


def next_serial() -> int:
    """Every node that is made later has a higher one."""
    return Node("input", (), Type((), "float32")).serial


def dense_operands(node: Node) -> tuple[Node, ...]:
    """The operands that an operation reads as plain blocks of memory: a cache, and a bias."""
    if node.op == "attention":
        return node.operands[0], *node.operands[2:-4]
    is_packed = node.op == "packed_attention" and len(node.type.shape) == 3
    return node.operands[3:-1] if is_packed else ()


def can_view(node: Node, shape: tuple[int | str, ...]) -> bool:
    """Whether strides alone can give a value this shape."""
    return is_contiguous(node) or split_axes(node.type.shape, shape) is not None


def ancestry(roots: Iterable[Node], after: float = -math.inf) -> list[Node]:
    """The roots and all that they depend on, in the order of their serials from `after` on."""
    found = {root for root in roots if root.serial > after}
    pending = list(found)
    while pending:
        for operand in pending.pop().operands:
            if operand not in found and operand.serial > after:
                found.add(operand)
                pending.append(operand)
    return sorted(found, key=lambda node: node.serial)


def users_of(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for operand in node.operands:
            users[operand].append(node)
    return users


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    donated: frozenset[Node] = frozenset()  # inputs whose memory an update may overwrite

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestry(self.outputs)

    @cached_property
    def sizes(self) -> list[str]:
        """The named sizes, all of which the inputs' shapes supply."""
        names = (size for node in self.inputs for size in node.type.shape if isinstance(size, str))
        return list(dict.fromkeys(names))

    def sizes_of(self, inputs: Iterable[Any]) -> dict[str, int]:
        """Their values, from arrays that have the inputs' types."""
        return {
            name: size
            for node, array in zip(self.inputs, inputs, strict=True)
            for name, size in zip(node.type.shape, array.shape, strict=True)
            if isinstance(name, str)
        }


class InvalidGraphError(TilewrightError):
    """A graph breaks a rule that the compiler relies on."""


def verify(graph: Graph) -> None:
    inputs = set(graph.inputs)
    if not graph.donated <= inputs:
        raise InvalidGraphError("only inputs can be donated")
    for node in graph.nodes:
        if problem := _problem(node, inputs, graph.sizes):
            raise InvalidGraphError(f"{node}: {problem}")


def _problem(node: Node, inputs: set[Node], names: list[str]) -> str | None:
    if node.op not in OPS:
        return "unknown operation"
    if any(operand.serial >= node.serial for operand in node.operands):
        return "uses a value that comes after it"
    sizes = (node.attributes["name"],) if node.op == "size" else node.type.shape
    if any(size not in names if isinstance(size, str) else size < 0 for size in sizes):
        return "has a size that is negative, or that no input supplies"
    if node.op == "input":
        return None if node in inputs else "is a value from another traced function"
    if node.op == "constant":
        stored = node.attributes["value"]
        if layout := node.type.layout:
            expected = layout.stack_shape(*stored.shape), layout.format.dtype
            return None if (stored.data.shape, stored.data.dtype) == expected else "is mispacked"
        dtype = str(stored.dtype).removeprefix("torch.")
        return None if (stored.shape, dtype) == node.type[:2] else "differs from its array"
    if node.op == "reshape" and not can_view(node.operands[0], node.type.shape):
        return "merges the axes of a strided view, which needs a copy"
    if not all(map(is_contiguous, dense_operands(node))):
        return "reads a cache or a bias that is a strided view, which needs a copy"
    if node.op == "join" and not all(is_run(x, node.attributes["axis"]) for x in node.operands):
        return "joins a strided view, which needs a copy"
    expected_type = _infer(node.op, node.operands, node.attributes)
    return None if node.type == expected_type else f"should have the type {expected_type}"
