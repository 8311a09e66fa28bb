"""Traces the nodes of PyTorch's graph in the language, one at a time."""

import operator
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from tilewright import lang as tw
from tilewright.interop.pytorch import tensors
from tilewright.interop.pytorch.lowering.arranged import Arranged, Dims, Spec, Unsupported, flat
from tilewright.interop.pytorch.lowering.layers import Frozen
from tilewright.interop.pytorch.lowering.table import TABLE, Row, row_name
from tilewright.interop.pytorch.sizes import Sizes, example
from tilewright.ir import origins
from tilewright.ir.types import Type, known, volume
from tilewright.lang import Tensor
from tilewright.lang.tensor import NamedSize

COMPUTED_TYPES = "float32", "bfloat16", "float16", "int64", "int32", "bool"
_OF_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_TAKE_NUMBERS = "add", "sub", "mul", "div"
_NUMBER_TYPES = {torch.SymInt: "int64", torch.SymFloat: "float32", int: "int64"}


def row_of(node: fx.Node) -> Row | None:
    return TABLE.get(row_name(node.target) or "")


def arguments(node: fx.Node) -> list[Any]:
    """As a row takes them."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    return [
        node.args[number]
        if number < len(node.args)
        else node.kwargs.get(each.name, each.default_value)
        for number, each in enumerate(declared)
        if each.name not in _OF_THE_RESULT
    ]


def operands(node: fx.Node) -> list[fx.Node]:
    """The nodes whose values its row reads: not lists of sizes, nor empty tensors."""
    found: list[fx.Node] = []
    if node.target is operator.getitem:
        return node.all_input_nodes
    for each in arguments(node):
        is_list = isinstance(each, list | tuple)
        for item in each if is_list else [each]:
            if isinstance(item, fx.Node):
                value = example(item)
                if not _is_empty(value) if torch.is_tensor(value) else not is_list:
                    found.append(item)
    return found


def origin_of(node: fx.Node) -> origins.Origin | None:
    """The innermost line that PyTorch recorded for the node: outside itself, if there is one."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    own = [each for each in frames if not each[0].startswith(torch.__path__[0])]
    return next((origins.Origin(file, int(line)) for file, line in reversed(own or frames)), None)


def _is_empty(tensor: torch.Tensor) -> bool:
    return any(isinstance(size, int) and not size for size in tensor.shape)


class Translation:
    """`fixed` has the named sizes whose values are compiled in."""

    def __init__(self, sizes: Sizes, device: torch.device, fixed: Mapping[str, int]) -> None:
        self.sizes, self.device, self.fixed = sizes, device, fixed
        self.values: dict[fx.Node, Any] = {}

    def dims(self, tensor: torch.Tensor) -> Dims:
        dims = (
            [self.fixed.get(str(size), size) for size in dim] for dim in self.sizes.dims(tensor)
        )
        return [tuple([size for size in dim if size != 1]) for dim in dims]

    def type_of(self, node: fx.Node) -> Type:
        """Of the operand that carries a node's value. Each dim is spelled out as its factors."""
        if torch.is_tensor(value := example(node)):
            return Type(flat(self.dims(value)), self._dtype(value))
        if type(value) not in _NUMBER_TYPES:
            raise Unsupported(f"an argument of the kind {type(value).__name__}")
        return Type((), _NUMBER_TYPES[type(value)])

    def _dtype(self, tensor: torch.Tensor) -> str:
        if tensor.layout is not torch.strided or tensor.device != self.device:
            raise Unsupported(
                f"a tensor on {tensor.device}"
                if tensor.device != self.device
                else "a sparse tensor"
            )
        if tensor.dtype not in tensors.NAMES:
            raise Unsupported(str(tensor.dtype).removeprefix("torch."))
        return tensors.NAMES[tensor.dtype]

    def add(self, node: fx.Node, weight: Frozen | None = None) -> None:
        """Its operands have been given or added."""
        if node.target is operator.getitem:
            self.values[node] = self.values[node.all_input_nodes[0]][node.args[1]]
            if self.values[node] is None:
                raise Unsupported("an empty tensor")
            return
        row, expected = row_of(node), example(node)
        assert row
        is_one = not isinstance(expected, list | tuple)
        specs = [self._spec(each) for each in ([expected] if is_one else expected)]
        if not any(specs):
            raise Unsupported("an empty tensor")
        given = [self._argument(node, each) for each in arguments(node)]
        if weight and row.weight:
            given[row.weight] = weight
        with origins.imposed(origin_of(node)):
            results = row.lower(next(filter(None, specs)), *given)
        pairs = zip([results] if is_one else results, specs, strict=True)
        checked = [spec and self._checked(result, spec) for result, spec in pairs]
        self.values[node] = checked[0] if is_one else checked

    def _spec(self, tensor: torch.Tensor | None) -> Spec | None:
        if tensor is None or _is_empty(tensor):
            return None
        if (dtype := self._dtype(tensor)) not in COMPUTED_TYPES:
            raise Unsupported(dtype)
        return Spec(self.dims(tensor), dtype)

    def _argument(self, user: fx.Node, argument: Any, is_listed: bool = False) -> Any:
        if isinstance(argument, list | tuple):
            return [self._argument(user, each, True) for each in argument]
        if isinstance(argument, complex):
            raise Unsupported("a complex number")
        if not isinstance(argument, fx.Node):
            return argument
        value, name = example(argument), row_name(user.target)
        if not torch.is_tensor(value):
            return self._size(value) if is_listed else self.values[argument]
        if _is_empty(value):
            if name != "cat.default":
                raise Unsupported("an empty tensor")
            return None
        # Other types can be converted. A single float64 is how PyTorch passes a Python float.
        is_number = not value.ndim and value.dtype is torch.float64 and name in _TAKE_NUMBERS
        is_converted = name in ("_to_copy", "prims::convert_element_type")
        if not (self._dtype(value) in COMPUTED_TYPES or is_converted or is_number):
            raise Unsupported(self._dtype(value))
        return self.values[argument]

    def _size(self, size: Any) -> Any:
        factors = [self.fixed.get(str(each), each) for each in self.sizes.dim(size)]
        number, names = volume(tuple(factors))
        return NamedSize(names[0]) if names else number

    def _checked(self, result: Arranged | Tensor, spec: Spec) -> Arranged:
        result = Arranged.of(result) if isinstance(result, Tensor) else result
        if list(map(volume, result.dims)) != list(map(volume, spec.dims)):
            known(*flat(result.dims), *flat(spec.dims))
            raise Unsupported("a shape that differs from ours")
        return result.holding(tw.astype(result.tensor, spec.dtype))
