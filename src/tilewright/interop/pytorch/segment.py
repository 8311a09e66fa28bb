"""A part of PyTorch's graph as one program, compiled on its first call."""

import math
import weakref
from collections import Counter
from collections.abc import Hashable, Mapping
from itertools import accumulate
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import fx

from tilewright.errors import InputError
from tilewright.interop.bridge import Operation
from tilewright.interop.pytorch import tensors
from tilewright.interop.pytorch.frozen import Freezer, Snapshot, weights_of
from tilewright.interop.pytorch.lowering.arranged import Arranged, Dims, flat
from tilewright.interop.pytorch.lowering.layers import Frozen
from tilewright.interop.pytorch.partition import Part
from tilewright.interop.pytorch.sizes import Sizes, example
from tilewright.interop.pytorch.translation import Translation, row_of
from tilewright.interop.reports import open_reports
from tilewright.ir.types import Type, resolve
from tilewright.lang import Tensor, trees
from tilewright.lang.orders import Order
from tilewright.lang.tracing import with_entry


class Uncompilable(InputError):
    """At these sizes, which are past a limit that those of the first call were within."""


class Launch(NamedTuple):
    executable: Any
    sizes: dict[str, int]
    given_orders: tuple[Order | None, ...]  # empty if the operands' memory serves as it is
    sizing: list[torch.Tensor]  # an empty operand, whose shape has the named sizes
    results: list[tuple[tuple[int, ...], str]]  # in the order of memory
    orders: list[tuple[int, ...]]


class Segment:
    def __init__(
        self, part: Part, sizes: Sizes, device: torch.device, freezer: Freezer | None
    ) -> None:
        self.part, self._sizes, self._device, self._freezer = part, sizes, device, freezer
        self._types = list(map(Translation(sizes, device, {}).type_of, part.inputs))
        self._dims = {node: self._dims_of(node) for node in (*part.inputs, *part.outputs)}
        self._numbers = [n for n, x in enumerate(part.inputs) if not torch.is_tensor(example(x))]
        self._weights = weights_of(part) if freezer else {}
        self._names = Counter(str(node.target) for node in part.nodes if row_of(node))
        self._operations: dict[Hashable, Operation] = {}
        self._launches: dict[Hashable, Launch] = {}

    def _dims_of(self, node: fx.Node) -> Dims:
        return self._sizes.dims(value) if torch.is_tensor(value := example(node)) else []

    def __call__(self, values: dict[fx.Node, Any], sizes: dict[str, int]) -> None:
        """Adds its outputs to `values`."""
        operands = [values[node] for node in self.part.inputs]
        for place in self._numbers:
            operands[place] = self._number(operands[place], self._types[place])
        snapshots = self._freezer.snapshots(self._weights, values) if self._freezer else {}
        layouts = [(x.shape, x.stride(), x.dtype, x.is_neg()) for x in operands]
        key = *layouts, *sizes.values(), *map(id, snapshots.values())
        if (launch := self._launches.get(key)) is None:
            launch = self._launch(operands, sizes, snapshots)
            self._launches = with_entry(self._launches, key, launch)
        if launch.given_orders:
            operands = list(map(tensors.dense, operands, launch.given_orders, strict=True))
        start = perf_counter()
        results = tensors.run(
            launch.executable, launch.sizes, operands + launch.sizing, launch.results, launch.orders
        )
        for report in open_reports:
            report.kernel_seconds += perf_counter() - start
            report.operations.update(self._names)
        values.update(zip(self.part.outputs, results, strict=True))

    def _number(self, value: float, kind: Type) -> torch.Tensor:
        return torch.tensor(value, dtype=tensors.DTYPES[kind.dtype], device=self._device)

    def _operation(
        self, variant: tuple[Any, ...], snapshots: Mapping[fx.Node, Snapshot]
    ) -> Operation:
        if variant not in self._operations:
            weights = {node: Frozen(snapshot.value) for node, snapshot in snapshots.items()}
            names = self._sizes.names
            # Every named size must come from some operand's shape, so an empty one has them all.
            types = self._types + [Type((*names, 0), "int8")] * bool(names)
            orders = [
                self._by_factor(*pair) for pair in zip(self.part.inputs, variant[0], strict=True)
            ]
            plain = Operation(
                "torch.compile",
                lambda *operands: self._trace(operands, weights),
                types,
                tensors.device_name(self._device),
            )
            orders += [list(range(len(names) + 1))] * bool(names)
            self._operations[variant] = plain.in_memory_order(orders)
            for snapshot in snapshots.values():
                weakref.finalize(snapshot, _forget, weakref.ref(self), variant)
        return self._operations[variant]

    def _by_factor(self, node: fx.Node, order: Order | None) -> list[int]:
        starts = [*accumulate(map(len, dims := self._dims[node]), initial=0)]
        return [axis for dim in order or range(len(dims)) for axis in range(*starts[dim : dim + 2])]

    def _trace(self, operands: tuple[Tensor, ...], weights: Mapping[fx.Node, Frozen]) -> Any:
        pairs = zip(
            self._sizes.names, operands[-1].node.type.shape if operands else (), strict=False
        )
        fixed = {name: size for name, size in pairs if isinstance(size, int)}
        translation = Translation(self._sizes, self._device, fixed)
        for node, operand in zip(self.part.inputs, operands, strict=False):
            translation.values[node] = Arranged.of(operand, self._dims[node])
        for node in self.part.nodes:
            translation.add(node, weights.get(node))
        results, orders = [], []
        for node, wanted in self.part.outputs.items():
            value: Arranged = translation.values[node]
            orders.append(order := tuple(value.order) if wanted is None else wanted)
            results.append(value.permuted(order).spelled(flat(value.dims[dim] for dim in order)))
        return results, orders

    def _launch(
        self, operands: list[Any], sizes: dict[str, int], snapshots: Mapping[fx.Node, Snapshot]
    ) -> Launch:
        def shape(node: fx.Node) -> tuple[int, ...]:
            return tuple([math.prod(resolve(dim, sizes)) for dim in self._dims[node]])

        given = tuple(map(tensors.memory_order, operands))
        operation = self._operation((given, *map(id, snapshots.values())), snapshots)
        try:
            executable, skeleton = operation.program(sizes)
        except InputError as error:
            raise Uncompilable(str(error).split(": ", 1)[-1]) from error
        graph = executable.plan.graph
        _, orders = trees.unflatten(skeleton, iter(graph.outputs))
        is_ready = self._device == tensors.CPU
        inputs = zip(self.part.inputs, self._types, operands, given, strict=True)
        for node, kind, x, order in inputs:
            seen, traced = (x.shape, x.dtype), (shape(node), tensors.DTYPES[kind.dtype])
            if seen != traced:
                raise InputError(f"{node.target} gave {seen}, but in tracing it promised {traced}")
            is_ready &= (order is not None or x.is_contiguous()) and not x.is_neg()
        sizing = torch.empty((*sizes.values(), 0), dtype=torch.int8, device=self._device)
        return Launch(
            executable,
            {name: sizes[name] for name in graph.sizes},
            () if is_ready else given,
            [sizing] if sizes else [],
            [(shape(node), tensors.NAMES[example(node).dtype]) for node in self.part.outputs],
            orders,
        )


def _forget(reference: weakref.ref[Segment], variant: Hashable) -> None:
    """A program holds the packed weights, so it goes when they do."""
    if (segment := reference()) and segment._operations.pop(variant, None):
        segment._launches = {}
