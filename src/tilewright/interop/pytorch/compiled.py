"""Runs one of PyTorch's graphs: our segments, and between them what is left to PyTorch."""

import math
import operator
from time import perf_counter
from typing import Any

import torch
from torch import fx

from tilewright.errors import OutOfRangeError
from tilewright.interop.pytorch import partition, tensors
from tilewright.interop.pytorch.frozen import Freezer
from tilewright.interop.pytorch.partition import Part, is_view, known_size
from tilewright.interop.pytorch.segment import Segment, Uncompilable
from tilewright.interop.pytorch.sizes import Sizes, example
from tilewright.interop.pytorch.translation import origin_of
from tilewright.interop.reports import Fallback, open_reports, record
from tilewright.ir.types import resolve

aten = torch.ops.aten
_ALLOCATING = (
    aten.empty,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty_strided,
    aten.lift_fresh_copy,
)


class Compiled:
    """Only the first `visible` outputs reach the user. The others are saved for the gradients."""

    def __init__(
        self, module: fx.GraphModule, freezer: Freezer | None, visible: int | None
    ) -> None:
        self._boxed_call = True  # PyTorch then passes a list, which is emptied to free the inputs
        graph, self._module = module.graph, module
        self._inputs, (self._output,) = (
            graph.find_nodes(op=op) for op in ("placeholder", "output")
        )
        self._sizes, self._device = Sizes(self._inputs), (device := _device(graph))
        self._refused = partition.refusals(graph, self._sizes, device)
        steps = partition.schedule(graph, self._refused, self._sizes, visible)
        self._steps = [
            Segment(step, self._sizes, device, freezer) if isinstance(step, Part) else step
            for step in steps
            if step not in self._inputs
        ]
        theirs = [step for step in self._steps if isinstance(step, fx.Node)]
        self._factors = {node: known_size(node, self._sizes) for node in theirs}
        last_use = {node: step for step in self._steps for node in self._reads(step)}
        self._expiring: dict[Any, list[fx.Node]] = {step: [] for step in self._steps}
        for node in last_use.keys() - self._output.all_input_nodes:
            self._expiring[last_use[node]].append(node)

    def _reads(self, step: Segment | fx.Node) -> list[fx.Node]:
        if isinstance(step, Segment):
            own = set(step.part.nodes)
            return [each for node in own for each in node.all_input_nodes if each not in own]
        return step.all_input_nodes if self._factors[step] is None else []

    def __call__(self, inputs: list[Any]) -> Any:
        sizes, values = self._sizes.values(inputs), dict(zip(self._inputs, inputs, strict=True))
        inputs.clear()
        for step in self._steps:
            if isinstance(step, Segment):
                try:
                    step(values, sizes)
                except Uncompilable as error:
                    self._run_instead(step.part, values, str(error))
                except OutOfRangeError as error:
                    if self._device.type != "cpu":  # there, PyTorch's own check is fatal
                        raise
                    self._run_instead(step.part, values, str(error))  # its error names the index
            elif (factors := self._factors[step]) is not None:
                values[step] = math.prod(resolve(factors, sizes))
            else:
                values[step] = self._run(step, values, self._refused.get(step, ""))
            for node in self._expiring[step]:
                del values[node]
        return fx.map_arg(self._output.args[0], values.__getitem__)

    def _run_instead(self, part: Part, values: dict[fx.Node, Any], reason: str) -> None:
        own = dict(values)
        for node in part.nodes:
            own[node] = self._run(node, own, reason)
        values.update({node: own[node] for node in part.outputs})

    def _run(self, node: fx.Node, values: dict[fx.Node, Any], reason: str) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._module)
        start = perf_counter()
        read = (
            values.__getitem__
            if node.target is aten.alias.default
            else lambda n: _as_traced(n, values[n])
        )
        args, kwargs = fx.map_arg((node.args, node.kwargs), read)
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        if open_reports and _computes(node):
            record(Fallback(str(node.target), reason, _source(node)), start)
        return result


def _device(graph: fx.Graph) -> torch.device:
    """A GPU if the graph uses one. What is on any other device is left to PyTorch."""
    values = (x for x in map(example, graph.nodes) if isinstance(x, torch.Tensor))
    return next((x.device for x in values if x.device.type == "cuda"), tensors.CPU)


def _as_traced(node: fx.Node, value: Any) -> Any:
    """What a segment saved lies as suited it, but PyTorch's views rely on the traced strides."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return value
    if "order" not in node.meta:
        node.meta["order"] = (
            partition.expected_order(example(node)) if torch.is_tensor(example(node)) else None
        )
    order = node.meta["order"]
    if order is None or len(order) != value.ndim or value.permute(order).is_contiguous():
        return value
    return torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device).copy_(
        value
    )


def _computes(node: fx.Node) -> bool:
    """Views, allocations and arithmetic on sizes are not worth reporting."""
    is_free = is_view(node) or getattr(node.target, "overloadpacket", None) in _ALLOCATING
    is_operation = isinstance(node.target, torch._ops.OperatorBase)
    return is_operation and not is_free and "sym_" not in str(node.target)


def _source(node: fx.Node) -> str:
    origin = origin_of(node)
    return f"{origin.file}:{origin.line}" if origin else ""
