"""`to_torch`: a function of the language as a PyTorch operation.

Whatever traces PyTorch sees the registered operation `tilewright::call`. Its dispatch costs more
than a small kernel, so plain tensors go around it.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from functools import update_wrapper
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tilewright.blas import foreign
from tilewright.errors import InputError
from tilewright.interop.bridge import Bridge, Call, Operation, chosen, named_sizes, spread
from tilewright.interop.pytorch import tensors
from tilewright.ir.types import resolve
from tilewright.lang import trees

_numbers = itertools.count()


def _run(call: Call, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if call.is_wide:
        arrays = call.on_arrays(*(foreign.to_numpy("a tensor", x.cpu(), True) for x in operands))
        place = max((x.device for x in operands), key=lambda device: device.type != "cpu")
        return [foreign.like(each, *operands).to(place) for each in arrays]
    orders = list(map(tensors.memory_order, operands))
    executable, sizes = call.executable, call.sizes
    if any(orders):
        full = [order or range(x.ndim) for order, x in zip(orders, operands, strict=True)]
        executable = call.operation.in_memory_order(full).program(call.all_sizes).executable
        sizes = {name: call.all_sizes[name] for name in executable.plan.graph.sizes}
    return tensors.run(
        executable, sizes, list(map(tensors.dense, operands, orders, strict=True)), call.results
    )


def _gradients(
    call: Call, operands: Sequence[Any], wanted: Sequence[bool], gradients: Sequence[Any]
) -> tuple[Any, ...]:
    wanted = tuple(wanted)
    given = tuple([g is not None and g.is_floating_point() for g in gradients])
    found = _applied(call.pullback(wanted, given), [*operands, *chosen(gradients, given)])
    return spread(found, wanted)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Call, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.call = call
        context.save_for_backward(*operands)
        context.set_materialize_grads(False)
        return tuple(_run(call, operands))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        wanted = context.needs_input_grad[1:]
        return None, *_gradients(context.call, context.saved_tensors, wanted, gradients)

    @staticmethod
    def jvp(context: Any, *_: Any) -> Any:
        raise _only_backward(context.call)


def _only_backward(call: Call) -> InputError:
    return InputError(
        f"{call.operation.name} works with backward() and torch.autograd.grad, "
        "but not in forward mode or under torch.func"
    )


def _applied(call: Call, operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if torch._C._are_functorch_transforms_active():
        raise _only_backward(call)
    if (
        not tensors.PLAIN.issuperset(map(type, operands))
        or is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
        or any(x.is_meta for x in operands)
    ):
        return _registered(_handle(call), list(operands))  # type: ignore[no-any-return]
    # In forward mode, a bare call would lose the tangents.
    if forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    ):
        return _Differentiable.apply(call, *operands)  # type: ignore[no-any-return]
    return _run(call, operands)


# A traced graph can hold only the name of an operation, so those that are traced stay alive.
_handles: dict[tuple[Operation, bool], str] = {}
_traced: dict[str, tuple[Operation, bool]] = {}


def _handle(call: Call) -> str:
    key = call.operation, call.is_wide
    if key not in _handles:
        types = ", ".join(map(str, call.operation.types))
        _handles[key] = handle = f"{call.operation.name}_{next(_numbers)}({types})"
        _traced[handle] = key
    return _handles[key]


def traced_operation(handle: str) -> tuple[Operation, bool]:
    """And whether it runs in float64."""
    if handle not in _traced:
        raise InputError(f"{handle} was traced in another process, and cannot be saved in a graph")
    return _traced[handle]


def _hint(size: Any) -> int:
    """A symbolic size's present value, without promising PyTorch that it stays."""
    return size if isinstance(size, int) else int(size.node.hint or size)


def _call_for(handle: str, operands: Sequence[torch.Tensor]) -> Call:
    operation, is_wide = traced_operation(handle)
    shapes = [tuple(map(_hint, x.shape)) for x in operands]
    call = Call(operation, named_sizes(operation.types, shapes), is_wide)
    kinds = [(shape, tensors.NAMES.get(x.dtype)) for shape, x in zip(shapes, operands, strict=True)]
    if kinds != call.operands:
        raise InputError(f"{operation.name} was traced for {call.operands}, not {kinds}")
    return call


@torch.library.custom_op("tilewright::call", mutates_args=())
def _registered(handle: str, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    return _run(_call_for(handle, operands), operands)


@_registered.register_fake
def _(handle: str, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    call, sizes = _call_for(handle, operands), dict[str, Any]()
    for node, x in zip(call.executable.plan.graph.inputs, operands, strict=True):
        for own, size in zip(node.type.shape, x.shape, strict=True):
            # Asking makes PyTorch trace again once it no longer holds.
            bool(size == (sizes.setdefault(own, size) if isinstance(own, str) else own))
    like = max(operands, key=lambda x: not x.is_cpu)
    return [
        like.new_empty(resolve(kind.shape, sizes), dtype=tensors.DTYPES[dtype])
        for kind, (_, dtype) in zip(call.named_results, call.results, strict=True)
    ]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.handle, operands = inputs
    ctx.wanted = [x.requires_grad for x in operands]
    ctx.save_for_backward(*operands)


def _backward(context: Any, gradients: list[Any]) -> tuple[Any, ...]:
    operands = context.saved_tensors
    call = _call_for(context.handle, operands)
    return None, list(_gradients(call, operands, context.wanted, gradients))


_registered.register_autograd(_backward, setup_context=_remember)


class TorchFunction(CustomOpDef):
    """It is also registered under its own name, with a list as its result, for `torch.library`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._bridge = bridge = Bridge(function, (torch.Tensor,))
        self._skeletons: dict[int, Any] = {}  # of calls with so many tensors, and nothing else
        name = f"{re.sub(r'[^A-Za-z0-9]', '', bridge.name)}_{next(_numbers)}"
        parameters = [_in_schema(*pair) for pair in enumerate(bridge.signature.parameters.values())]

        def leaves(*args: Any) -> list[torch.Tensor]:
            return list(_applied(*self._prepared(args, {})))

        def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.call, operands = self._prepared(inputs, {})
            ctx.wanted = [x.requires_grad for x in operands]
            ctx.is_operand = tuple(isinstance(each, torch.Tensor | float) for each in inputs)
            ctx.save_for_backward(*operands)

        def backward(context: Any, gradients: list[Any]) -> tuple[Any, ...]:
            found = _gradients(context.call, context.saved_tensors, context.wanted, gradients)
            return spread(found, context.is_operand)[: len(context.needs_input_grad)]

        super().__init__("tilewright", f"f{name}", f"({', '.join(parameters)}) -> Tensor[]", leaves)
        self.register_kernel(None, leaves)
        self.register_fake(leaves)
        self.register_autograd(backward, setup_context=remember)
        update_wrapper(self, function, updated=())

        def whole(*args: Any, **kwargs: Any) -> Any:
            call, operands = self._prepared(args, kwargs)
            results = _applied(call, operands)
            if call.skeleton is trees.LEAF:
                return results[0]
            return trees.unflatten(call.skeleton, iter(results))

        self._whole = torch.compiler.allow_in_graph(whole)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._whole(*args, **kwargs)

    def __deepcopy__(self, _: Any) -> TorchFunction:
        return self

    def _prepared(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call, Sequence[Any]]:
        is_flat = not kwargs and tensors.PLAIN.issuperset(map(type, args))
        operands: Sequence[Any] = args
        if not (is_flat and (skeleton := self._skeletons.get(len(args)))):
            skeleton, leaves = self._bridge.flatten(*_with_plain_numbers((args, kwargs)))
            operands = [x if torch.is_tensor(x) else _from_numpy(x) for x in leaves]
            if is_flat:
                self._skeletons[len(args)] = skeleton
        shapes = [x.shape if is_flat else tuple(map(_hint, x.shape)) for x in operands]
        kinds = tuple([(shape, x.dtype) for shape, x in zip(shapes, operands, strict=True)])
        is_plain = all(x.is_cpu and x.layout is torch.strided for x in operands)
        device = None if is_plain else self._device(operands)
        return self._bridge.call(skeleton, kinds, device), operands

    def _device(self, operands: Sequence[torch.Tensor]) -> str | None:
        if any(x.layout is not torch.strided for x in operands):
            raise InputError(f"{self._bridge.name} takes dense tensors: use to_dense()")
        places = {x.device for x in operands if x.ndim or not x.is_cpu}
        if len(places) > 1:
            listed = ", ".join(sorted(map(str, places)))
            raise InputError(f"{self._bridge.name}: the tensors are on different devices: {listed}")
        return None if (place := places.pop()).type == "meta" else tensors.device_name(place)


def _with_plain_numbers(tree: Any) -> Any:
    """Asking for a symbolic number's value makes PyTorch trace again for another."""
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    if not torch.compiler.is_compiling():
        return tree
    return trees.replace(tree, tuple(kinds), lambda number: kinds[type(number)](number))


def _from_numpy(value: Any) -> torch.Tensor:
    array = np.require(value, requirements=["C", "W"])
    return foreign.like(array, torch.empty(0))  # type: ignore[no-any-return]


def _in_schema(number: int, parameter: Parameter) -> str:
    """A setting is known by its annotation or its default."""
    for kind in (bool, int, float, str):
        if parameter.annotation in (kind, kind.__name__) or type(parameter.default) is kind:
            break
    else:
        return f"Tensor argument{number}"
    is_given = type(parameter.default) is kind
    return f"{kind.__name__} argument{number}" + f"={parameter.default!r}" * is_given
