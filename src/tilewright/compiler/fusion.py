"""Decides which values reach memory. The others are computed inside the kernel that uses them."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.graph import Node, dense_operands, is_general_product, users_of
from tilewright.ir.ops import COLLECTIVES, GATHERS, REDUCTIONS, SCATTERS, Kind
from tilewright.ir.types import volume

# Kernels are emitted recursively, so a longer chain of operations is cut at this depth.
MAX_DEPTH = 64
# Each concatenation multiplies a kernel's code, and each rotation takes a line of its stack.
BULKY, MAX_BULKY = ("concat", "hadamard"), 2
COSTLY = [name for name, row in ELEMENTWISE.items() if row.flops]  # dozens of instructions each
LONG_CHAIN = 8  # cheap operations that are together as costly, such as a depthwise convolution
# A line of this length is worth sharing among threads, unless there are that many lines anyway.
LONG_REDUCTION, MOST_PARTS = 1 << 15, 64


@dataclass(eq=False)
class Kernel:
    """Computes `root` from values in memory."""

    root: Node
    products: list[Node] = field(default_factory=list)  # the matmuls that `root` is an epilogue of
    nodes: list[Node] = field(default_factory=list)  # all that it computes, operands first
    reads: list[Node] = field(default_factory=list)
    extras: list[Node] = field(default_factory=list)  # what it stores beside `root`

    @property
    def writes(self) -> list[Node]:
        return [self.root, *self.extras]

    @property
    def template(self) -> str:
        if self.products:
            if is_general_product(self.products[0]):
                return "general_gemm"
            return "routed_gemm" if self.products[0].operands[2:] else "gemm"
        return self.root.op if self.root.kind is Kind.TEMPLATE else "map"

    @cached_property
    def hint(self) -> dict[str, int]:
        """Where its nodes' hints differ, the later node's counts."""
        return {name: value for node in self.nodes for name, value in node.hint.items()}

    @cached_property
    def structure(self) -> str:
        """All that its code depends on, apart from tuning."""
        numbers = {node: number for number, node in enumerate(self.reads + self.nodes)}
        steps = [
            (node.op, [numbers[operand] for operand in node.operands], node.attributes)
            for node in self.nodes
        ]
        written = [numbers[node] for node in self.writes]
        return repr(([tuple(node.type) for node in self.reads], steps, written))

    @cached_property
    def reread(self) -> set[Node]:
        """Costly values that several passes over a line need, as a softmax does its weights."""
        passes: dict[Node, set[Node | None]] = defaultdict(set, {n: {None} for n in self.writes})
        steps: Counter[Node] = Counter()  # along the longest chain that leads to each
        for node in self.nodes:
            if node.kind is Kind.ELEMENTWISE and node.type.shape[-1:] not in ((), (1,)):
                steps[node] = 1 + max(steps[operand] for operand in node.operands)
        kept = set()
        for node in reversed(self.nodes):
            is_long = steps[node] >= LONG_CHAIN and node.type.dtype == "float32"
            if (is_long or node.op in COSTLY) and len(passes[node]) > 1:
                kept.add(node)
            for operand in node.operands:
                passes[operand] |= {node} if node in kept or node.op in REDUCTIONS else passes[node]
        return kept

    def collect(self, stored: set[Node]) -> None:
        """Fill `nodes` and `reads`, in an order that depends only on the kernel's structure."""
        seen: set[Node] = set()
        writes = self.writes

        def visit(node: Node) -> None:
            if node in seen:
                return
            seen.add(node)
            if node in stored and node not in writes:
                self.reads.append(node)
                return
            for operand in node.operands:
                visit(operand)
            self.nodes.append(node)

        for node in writes:
            visit(node)
        self.products = [node for node in self.nodes if node.op == "matmul"]


def fuse(nodes: list[Node], outputs: set[Node]) -> list[Kernel]:
    """Group nodes, given operands first, into kernels in the order in which they must run."""
    users = users_of(nodes)
    products = _epilogues(nodes, users, outputs)
    fused_products = {product: root for root, group in products.items() for product in group}

    general = {root for root, group in products.items() if is_general_product(group[0])}

    # From the outputs backwards, each node joins the one kernel that uses it or starts its own.
    # A place is a kernel's root, and whether this part of the kernel is an epilogue.
    places: dict[Node, tuple[Node, bool]] = {}
    depths: dict[Node, int] = {}
    bulk: Counter[Node] = Counter()
    concatenating: set[Node] = set()
    stored = {node for node in nodes if node.kind is Kind.STORED}
    kernels: list[Kernel] = []
    for node in reversed(nodes):
        if node.kind in (Kind.STORED, Kind.LITERAL, Kind.VIEW):
            continue
        # A general product works out what depends only on the column once for many rows.
        is_per_column = len(node.type.shape) == 1 and node.kind is Kind.ELEMENTWISE
        is_per_column = is_per_column and all(
            user.kind is Kind.ELEMENTWISE and places[user][1] and places[user][0] in general
            for user in users[node]
        )
        is_free = node not in outputs and node not in products
        if is_free and (is_per_column or _can_inline(node, users[node])):
            wanted = {(places[u][0], places[u][1] and u.op != "matmul") for u in users[node]}
            root, in_epilogue = next(iter(wanted))
            depth = 1 + max(depths[user] for user in users[node])
            if node.kind is Kind.TEMPLATE:
                fits = fused_products.get(node) is root and in_epilogue
            else:
                # An epilogue sees a part of each line, and a gather can start at any column.
                sees_enough = (not in_epilogue or node.op in GATHERS) and not reduces_rows(root)
                fits = depth < MAX_DEPTH and (sees_enough or node.kind is not Kind.LINE)
                # A GPU rotates a tile's own columns, which a concatenation would shift.
                fits &= node.op != "hadamard" or root not in concatenating
                # Only a kernel's root is shared out, and little is left to fuse after this one.
                fits &= not (is_long(node) and root.type.shape[-1:] == (1,))
            if fits and len(wanted) == 1 and (node.op not in BULKY or bulk[root] < MAX_BULKY):
                places[node], depths[node] = (root, in_epilogue), depth
        if node not in places:
            places[node], depths[node] = (node, node in products), 0
            stored.add(node)
            kernels.append(Kernel(node))
        bulk[places[node][0]] += node.op in BULKY
        if node.op == "concat":
            concatenating.add(places[node][0])

    for kernel in kernels:
        kernel.collect(stored)
    return kernels[::-1]


def reduces_rows(node: Node) -> bool:
    """Whether a node is a reduction along another axis than the last."""
    return node.op in REDUCTIONS and node.attributes["axis"] < len(node.type.shape) - 1


def may_part(node: Node) -> bool:
    """A product goes in order. After a zero, a later part that overflowed would make it NaN."""
    return node.op in ("sum", "max")


def is_long(node: Node) -> bool:
    """Whether a node is a reduction along a few lines that may be long."""
    if not may_part(node) or reduces_rows(node):
        return False
    (lines, names), length = volume(node.type.shape), node.operands[0].type.shape[-1]
    if isinstance(length, str):
        return (lines, names) == (1, [])
    return not names and lines < MOST_PARTS and length >= LONG_REDUCTION


def _can_inline(node: Node, users: list[Node]) -> bool:
    """Whether every user reads the node line by line, each line once."""
    if reduces_rows(node):
        return False
    for user in users:
        if user.kind is Kind.VIEW:
            return False
        broadcasts = user.kind is Kind.ELEMENTWISE or user.op == "matmul"
        if broadcasts and user.type.shape[:-1] != node.type.shape[:-1]:
            return False
        if node in _random_access(user):
            return False
    return True


def _random_access(user: Node) -> tuple[Node, ...]:
    """The operands that an operation addresses for itself."""
    if user.op in ("attention", "write_cache"):
        return user.operands[0], *dense_operands(user), *user.operands[-4:]
    if user.op == "packed_attention":
        return user.operands[3:]
    if user.op in ("attention_gradient", "cumsum", "join", *GATHERS, *SCATTERS, *COLLECTIVES):
        return user.operands
    if user.op == "matmul":
        return user.operands if is_general_product(user) else user.operands[1:]
    return ()


def _epilogues(
    nodes: list[Node], users: dict[Node, list[Node]], outputs: set[Node]
) -> dict[Node, list[Node]]:
    """For each value that a GEMM kernel stores, the matmuls that it is computed from.

    Two matmuls share a kernel when they have the same left operand, as a gate and its input do.
    """
    groups: dict[Node, list[Node]] = {}
    for node in reversed(nodes):
        if node.op != "matmul":
            continue
        root = last_in_epilogue(node, users, outputs)
        group = groups.setdefault(root, [])
        if not group or (len(group) == 1 and _are_twins(node, group[0])):
            group.append(node)
        else:
            groups[node] = [node]
    return groups


def _are_twins(a: Node, b: Node) -> bool:
    (left, right, *choices), (other_left, other_right, *other_choices) = a.operands, b.operands
    is_plain = not (a.attributes or b.attributes)
    return (
        is_plain
        and left is other_left
        and choices == other_choices
        and right.type == other_right.type
    )


def last_in_epilogue(product: Node, users: dict[Node, list[Node]], outputs: set[Node]) -> Node:
    """The furthest element-wise descendant through which every use of the product passes."""
    last = node = product
    waiting: list[tuple[int, Node]] = []
    seen: set[Node] = set()
    while node not in outputs and len(seen) < MAX_DEPTH:
        for user in users[node]:
            if user not in seen:
                seen.add(user)
                heapq.heappush(waiting, (user.serial, user))
        _, node = heapq.heappop(waiting)
        if node.kind is not Kind.ELEMENTWISE or node.type.shape != product.type.shape:
            break
        if not waiting:
            last = node
    return last
