"""The arithmetic and the bytes of a plan's kernels, counted from their operations and shapes."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

import numpy as np

from tilewright.compiler.fusion import Kernel
from tilewright.compiler.plan import Plan
from tilewright.formats import FLOAT8, NATIVE_BFLOAT16
from tilewright.hardware.description import Hardware
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.graph import Node, users_of
from tilewright.ir.ops import GATHERS, HADAMARD_BLOCK, REDUCTIONS, SCATTERS, Kind
from tilewright.ir.paged import PAGE, SCALED_TYPES
from tilewright.ir.types import ITEM_BYTES, Type, resolve

# For each element, in the CPU's polynomials. Any other element-wise operation counts one.
FLOPS = {
    **dict.fromkeys(("copy", "broadcast", "astype", "where"), 0),
    **{name: row.flops for name, row in ELEMENTWISE.items() if row.flops},
    "hadamard": math.log2(HADAMARD_BLOCK) + 1,
}
SOFTMAX_FLOPS = 20  # for each of attention's scores

Indices = Mapping[Node, np.ndarray]
"""One call's integer inputs. Attention's work depends on their values."""


@dataclass(frozen=True)
class Cost:
    """What no kernel could avoid: products, and reading their weights or the KV cache once."""

    products: Mapping[str, float] = field(default_factory=dict)  # operations, by type
    bytes: float = 0

    def __add__(self, other: Cost) -> Cost:
        products = Counter(self.products)
        products.update(other.products)
        return Cost(dict(products), self.bytes + other.bytes)

    def __mul__(self, factor: float) -> Cost:
        return Cost({kind: n * factor for kind, n in self.products.items()}, self.bytes * factor)

    @property
    def ops(self) -> float:
        return sum(self.products.values())

    def arithmetic_seconds(self, hardware: Hardware) -> float:
        return sum(count / hardware.rate(kind) for kind, count in self.products.items())

    def seconds(self, hardware: Hardware) -> float:
        """If arithmetic ran at its peak, and overlapped perfectly with reading memory."""
        return max(self.arithmetic_seconds(hardware), self.bytes / hardware.memory_bandwidth)


class Access(NamedTuple):
    """To one buffer. Each byte counts once, however often the kernel comes back to it."""

    bytes: float
    is_written: bool
    working_set: float  # what the program touches between two uses of it, at the least
    is_temporary: bool


class KernelCost(NamedTuple):
    core: Cost
    other_flops: float  # element-wise, and in reductions
    accesses: tuple[Access, ...]
    is_exact: bool  # not if it depends on values that were not seen, such as a router's choices

    @property
    def flops(self) -> float:
        return self.core.ops + self.other_flops

    @property
    def bytes(self) -> float:
        return sum(access.bytes for access in self.accesses)


class _Attending(NamedTuple):
    pairs: float  # of a query and a key that it sees, in one head
    cached: float = 0  # tokens that are read from the cache


class _Count(NamedTuple):
    """Of every kernel with one structure."""

    core: Cost
    other_flops: float
    touched: list[float]  # bytes of each buffer that it reads, and then of each that it writes
    is_exact: bool


def product_kind(right: Type, on_gpu: bool) -> str:
    """The type that a product multiplies in, from its right operand."""
    if right.dtype == FLOAT8.dtype:
        return "float8"
    is_native = on_gpu or (right.layout and right.layout.format == NATIVE_BFLOAT16)
    return right.dtype if is_native or right.dtype.startswith("int") else "float32"


class Counting:
    """For calls of a plan with the same sizes. Counts are means over their `indices`."""

    def __init__(
        self, plan: Plan, sizes: Mapping[str, int], indices: Sequence[Indices], on_gpu: bool = False
    ) -> None:
        self._plan, self._sizes, self._indices, self._on_gpu = plan, sizes, indices, on_gpu
        self._counts: dict[object, _Count] = {}
        weights = (node.type for kernel in plan.kernels for node in kernel.reads)
        is_narrow = on_gpu and any(each.layout and each.dtype != "float32" for each in weights)
        self._attention_kind = "float16" if is_narrow else "float32"

    def core(self) -> Cost:
        return sum((self._count(kernel).core for kernel in self._plan.kernels), Cost())

    def kernels(self) -> list[KernelCost]:
        """The working sets suppose that the call is repeated."""
        plan = self._plan
        counts = [self._count(kernel) for kernel in plan.kernels]
        moved = [0.0, *accumulate(sum(count.touched) for count in counts)]
        results = set(map(plan.buffer, plan.results))
        lasting: Counter[Node] = Counter()  # what is touched of inputs, constants and results
        for kernel, count in zip(plan.kernels, counts, strict=True):
            for buffer, (size, _) in self._buffers(kernel, count).items():
                if buffer.kind is Kind.STORED or buffer in results:
                    lasting[buffer] += size  # type: ignore[assignment]
        whole = sum(min(size, self._bytes(buffer)) for buffer, size in lasting.items())

        costs, last_use = [], dict[Node, int]()
        for index, (kernel, count) in enumerate(zip(plan.kernels, counts, strict=True)):
            buffers = self._buffers(kernel, count)
            own = sum(size for buffer, (size, _) in buffers.items() if buffer not in lasting)
            accesses = []
            for buffer, access in buffers.items():
                between = moved[index] - moved[last_use.get(buffer, index - 1) + 1]
                is_recent = buffer in last_use and buffer.op != "input"  # a cache has many parts
                is_near = buffer not in lasting or is_recent
                distance = max(min(between, whole) + own, access[0]) if is_near else whole + own
                accesses.append(Access(*access, distance, buffer not in lasting))
                last_use[buffer] = index
            costs.append(KernelCost(count.core, count.other_flops, tuple(accesses), count.is_exact))
        return costs

    def _buffers(self, kernel: Kernel, count: _Count) -> dict[Node, tuple[float, bool]]:
        """The bytes touched of each, and whether they are written."""
        nodes = map(self._plan.buffer, (*kernel.reads, *kernel.writes))
        return {
            buffer: (size, number >= len(kernel.reads))
            for number, (buffer, size) in enumerate(zip(nodes, count.touched, strict=True))
        }

    def _count(self, kernel: Kernel) -> _Count:
        # Self-attention and cross-attention may differ only in their indices.
        key = kernel.structure, *(node for node in kernel.reads if node.op == "input")
        if key not in self._counts:
            self._counts[key] = self._new_count(kernel)
        return self._counts[key]

    def _new_count(self, kernel: Kernel) -> _Count:
        root, core, is_exact = kernel.root, Cost(), True
        if not any(map(self._bytes, kernel.writes)):  # it does not run
            return _Count(core, 0, [0] * len(kernel.reads + kernel.writes), True)
        flops = sum(map(self._other_flops, kernel.nodes))
        parts: dict[Node, float] = {}  # of operands that are only partly read
        for node in kernel.products:
            core += (cost := self._product(node))
            is_exact &= not node.attributes.get("is_estimate")
            if choices := node.operands[2:]:
                parts[node.operands[1]] = cost.bytes
                is_exact &= self._shape(choices[0])[0] == 1
        if root.op in ("attention", "packed_attention", "attention_gradient"):
            core, softmax_flops, is_exact = self._attention(kernel)
            flops += softmax_flops
            if root.op == "attention":
                parts[root.operands[0]] = core.bytes
        if root.op == "write_cache":
            written = self._shape(root.operands[1])[0] * self._token_bytes(root)
            parts |= dict.fromkeys((root, root.operands[0]), written)

        if kernel.template == "map":  # a gather's indices may repeat
            is_exact = all(
                n.op not in GATHERS or math.prod(self._shape(n.operands[1])) < 2
                for n in kernel.nodes
            )
        users = users_of(kernel.nodes)

        def used(node: Node) -> Iterator[float]:
            for user in users[node]:
                if user.kind is Kind.VIEW:
                    yield from used(user)
                else:
                    is_table = user.op in GATHERS and node is user.operands[0]
                    yield self._bytes(user if is_table else node)

        touched = [parts.get(n, min(sum(used(n)), self._bytes(n))) for n in kernel.reads]
        touched += [parts.get(node, self._bytes(node)) for node in kernel.writes]
        return _Count(core, flops, touched, is_exact)

    def _shape(self, node: Node) -> tuple[int, ...]:
        return resolve(node.type.shape, self._sizes)

    def _bytes(self, node: Node) -> int:
        return node.type.byte_count(self._sizes)

    def _token_bytes(self, cache: Node) -> float:
        """In one layer."""
        return math.prod(self._shape(cache)[2:]) * ITEM_BYTES[cache.type.dtype] / PAGE

    def _other_flops(self, node: Node) -> float:
        if node.op in (*REDUCTIONS, "cumsum", "top_indices", *SCATTERS):
            return math.prod(self._shape(node.operands[-1]))
        is_counted = node.kind is Kind.ELEMENTWISE or node.op in FLOPS
        return FLOPS.get(node.op, 1) * math.prod(self._shape(node)) if is_counted else 0

    def _product(self, node: Node) -> Cost:
        _, right, *choices = node.operands
        shape, size = self._shape(right), float(self._bytes(right))
        depth = math.prod(shape[node.attributes.get("batch", len(choices)) : -1])
        if choices:  # the share of the experts that some row wants, if all are equally likely
            rows, *picks = self._shape(choices[0])
            size *= 1 - (1 - min(math.prod(picks) / max(shape[0], 1), 1)) ** rows
        kind = node.attributes.get("kind") or product_kind(right.type, self._on_gpu)
        depth, density = node.attributes.get("sparse", (depth, 1))
        return Cost({kind: 2 * depth * density * math.prod(self._shape(node))}, size)

    def _attention(self, kernel: Kernel) -> tuple[Cost, float, bool]:
        """Its products and the cache that they read, its softmax, and whether those are exact."""
        node, kind, products, token_bytes = kernel.root, self._attention_kind, 2, 0.0
        operands = node.operands
        if node.op == "attention_gradient":  # the scores again, their gradient, and each result
            wanted = {each.attributes["of"] for each in kernel.writes}
            operands, products = operands[1:], 1 + (wanted != {2}) + len(wanted)
        if node.op == "attention":
            cache, queries = operands[:2]
            needed, token_bytes = operands[-3:-1], self._token_bytes(cache)
            kind = "int16" if cache.type.dtype in SCALED_TYPES else cache.type.dtype
            count: Callable[..., _Attending] = self._paged
        else:
            queries, count = operands[0], self._whole
            needed = operands[-1:] if len(queries.type.shape) == 3 else ()
        seen = [[each[n] for n in needed] for each in self._indices if each.keys() >= {*needed}]
        counts = [count(node, operands, *values) for values in seen or [[]]]
        pairs, cached = map(fmean, zip(*counts, strict=True))
        heads, size = self._shape(queries)[-2:]
        cost = Cost({kind: 2 * products * heads * size * pairs}, cached * token_bytes)
        return cost, SOFTMAX_FLOPS * heads * pairs, bool(seen or not needed)

    def _paged(self, node: Node, operands: Sequence[Node], *indices: np.ndarray) -> _Attending:
        rows, (count, pages) = self._shape(node)[0], self._shape(operands[-1])
        full = np.full(rows, pages * PAGE - 1), np.arange(rows) % max(count, 1)
        positions, sequences = indices or full
        ends = positions.astype(np.int64) + 1
        starts = (ends - (node.attributes["window"] or ends)).clip(0)
        first, last = np.full(count, ends.max(initial=0)), np.zeros(count, np.int64)
        np.minimum.at(first, sequences, starts)
        np.maximum.at(last, sequences, ends)
        return _Attending(int((ends - starts).sum()), int(np.maximum(last - first, 0).sum()))

    def _whole(self, node: Node, operands: Sequence[Node], *starts: np.ndarray) -> _Attending:
        *texts, rows = self._shape(operands[0])[:-2]
        if texts:
            queries, keys = (np.full(texts, self._shape(each)[1]) for each in operands[:2])
        else:
            queries = keys = np.diff(starts[0] if starts else [0], append=rows).astype(np.int64)
        if not node.attributes["causal"]:
            return _Attending(int(np.sum(queries * keys)))
        most = np.minimum(keys, queries).clip(max=node.attributes["window"] or rows)
        return _Attending(int(np.sum(most * (most + 1) // 2 + (queries - most) * most)))
