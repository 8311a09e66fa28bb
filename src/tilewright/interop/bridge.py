"""What the frameworks share: a function as an operation on a flat list of arrays, and its gradient.

A framework's own file only has to say how its arrays are described, and how it calls out.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from tilewright import lang as tw
from tilewright.backends.cpu.direct import Direct
from tilewright.backends.cpu.executable import Executable
from tilewright.errors import InputError
from tilewright.hardware.memory import hollow
from tilewright.ir.evaluate import evaluate
from tilewright.ir.graph import next_serial
from tilewright.ir.types import HALF_TYPES, Type, resolve
from tilewright.lang import Tensor, trees
from tilewright.lang.backward import backward, fresh
from tilewright.lang.functions import real
from tilewright.lang.orders import inverse
from tilewright.lang.tensor import dtype_name
from tilewright.lang.tracing import Jitted, Program, signature_of, with_entry

Kind = tuple[tuple[int, ...], Any]
"""A shape, and a type of NumPy's or PyTorch's."""
Mask = tuple[bool, ...]
Axes = tuple[tuple[int, int], ...]
"""Each is an operand's number, and one of its axes."""
MAX_CHECKED = 1 << 20  # float64 values in a call


def is_float(dtype: str) -> bool:
    return dtype in ("float32", "float64", *HALF_TYPES)


class Operation:
    """A function of tensors whose types are given. It is compiled once for all named sizes."""

    def __init__(
        self, name: str, function: Callable[..., Any], types: Sequence[Type], device: object
    ) -> None:
        def flat(*operands: Tensor) -> Any:
            return function(*operands)

        self.name, self.function, self.types, self.device = name, function, tuple(types), device
        shapes = {f"operand{number}": kind.shape for number, kind in enumerate(types)}
        parameters = [Parameter(each, Parameter.POSITIONAL_OR_KEYWORD) for each in shapes]
        flat.__name__, vars(flat)["__signature__"] = name, Signature(parameters)
        self._jitted = tw.jit(flat, shapes=shapes, device=device)
        self._fixed: list[str] = []  # named sizes whose values the function has turned out to need
        self._programs: dict[Hashable, Program] = {}
        self._variants: dict[Hashable, Operation] = {}

    def program(self, sizes: dict[str, int]) -> Program:
        if program := self._programs.get(tuple([(name, sizes[name]) for name in self._fixed])):
            return program
        program = self._jitted.program(
            *(hollow(resolve(t.shape, sizes), t.dtype) for t in self.types)
        )
        self._fixed = fixed = [
            name for name in sizes if name not in program.executable.plan.graph.sizes
        ]
        key = tuple([(name, sizes[name]) for name in fixed])
        self._programs = with_entry(self._programs, key, program)
        return program

    def variant(
        self, key: Hashable, function: Callable[..., Any], types: Sequence[Type]
    ) -> Operation:
        """An operation that is derived from this one, and is made once for its key."""
        if key not in self._variants:
            self._variants[key] = Operation(self.name, function, types, self.device)
        return self._variants[key]

    def in_memory_order(self, orders: Sequence[Sequence[int]]) -> Operation:
        """For operands that are dense once their axes are put in these orders."""

        def function(*operands: Tensor) -> Any:
            inverses = map(inverse, orders)
            return self.function(*map(tw.permute_dims, operands, inverses, strict=True))

        types = [
            kind._replace(shape=tuple(kind.shape[axis] for axis in order))
            for kind, order in zip(self.types, orders, strict=True)
        ]
        return self.variant(tuple(map(tuple, orders)), function, types)


class Call:
    """An operation at certain sizes. With `is_wide`, float64 stands for its float32."""

    def __init__(self, operation: Operation, sizes: dict[str, int], is_wide: bool = False) -> None:
        self.operation, self.all_sizes, self.is_wide = operation, sizes, is_wide
        self.executable, self.skeleton = operation.program(sizes)
        graph = self.executable.plan.graph
        self.sizes = {name: sizes[name] for name in graph.sizes}
        self.named_results: list[Type] = [node.type for node in graph.outputs]
        self.operands = list(map(self._kind, operation.types))
        self.results = list(map(self._kind, self.named_results))
        self._pullbacks: dict[Hashable, Call] = {}

    def _kind(self, kind: Type) -> Kind:
        dtype = "float64" if self.is_wide and kind.dtype == "float32" else kind.dtype
        return resolve(kind.shape, self.all_sizes), dtype

    def on_arrays(self, *operands: Any) -> list[np.ndarray]:
        """On whatever NumPy can view, with no copy of what is dense."""
        arrays = list(map(np.asarray, operands))
        if (kinds := [(x.shape, dtype_name(x.dtype)) for x in arrays]) != self.operands:
            raise InputError(f"{self.operation.name} was traced for {self.operands}, not {kinds}")
        if self.is_wide:
            results = evaluate(self.executable.plan.graph, *arrays, real="float64")
            return [np.array(each, order="C") for each in results]
        return list(self.executable(arrays, self.sizes))

    def direct(self) -> Direct | None:
        """For native code to run it by, if it needs no Python."""
        is_compiled = isinstance(self.executable, Executable) and not self.is_wide
        return self.executable.direct(self.sizes) if is_compiled else None

    def pullback(self, wanted: Mask, given: Mask) -> Call:
        """From the operands and the `given` results' gradients, the `wanted` operands' gradients.

        It computes again what it needs of the forward pass, and can be differentiated in turn.
        """
        if (wanted, given) not in self._pullbacks:
            own = self.operation

            def function(*operands: Tensor) -> list[Tensor]:
                return _gradients(own.function, operands, wanted, given)

            results = chosen(self.named_results, given)
            operation = own.variant((wanted, given, *results), function, [*own.types, *results])
            self._pullbacks[wanted, given] = Call(operation, self.all_sizes, self.is_wide)
        return self._pullbacks[wanted, given]


def chosen(items: Sequence[Any], mask: Mask) -> list[Any]:
    return [item for item, is_chosen in zip(items, mask, strict=True) if is_chosen]


def spread(items: Sequence[Any], mask: Mask) -> tuple[Any, ...]:
    """The reverse, with None in the gaps."""
    supply = iter(items)
    return tuple([next(supply) if is_chosen else None for is_chosen in mask])


def results_of(function: Callable[..., Any], operands: Sequence[Tensor]) -> list[Tensor]:
    """While tracing: in the order in which a program gives them."""
    leaves: list[Any] = []
    trees.flatten(function(*operands), lambda x: isinstance(x, Tensor | np.ndarray), leaves)
    return list(map(tw.asarray, leaves))


def _gradients(
    function: Callable[..., Any], operands: Sequence[Tensor], wanted: Mask, given: Mask
) -> list[Tensor]:
    start, own = next_serial(), [fresh(x.node) for x in operands[: len(wanted)]]
    results = chosen(results_of(function, list(map(Tensor, own))), given)
    seeds = [(y.node, real(g)) for y, g in zip(results, operands[len(wanted) :], strict=True)]
    sources = chosen(own, wanted)
    return [
        tw.zeros_like(Tensor(x)) if g is None else tw.astype(g, x.type.dtype)
        for x, g in zip(sources, backward(seeds, sources, start), strict=True)
    ]


class Bridge:
    """A user's function, whose arguments may be trees, and may hold settings."""

    def __init__(self, function: Callable[..., Any], array_types: tuple[type, ...]) -> None:
        if not callable(function):
            raise InputError(f"a bridge takes a function, not {type(function).__name__}")
        self.jitted = function if isinstance(function, Jitted) else tw.jit(function)
        self.name: str = getattr(function, "__name__", "function")
        self.signature = signature_of(function)
        self._leaf_types = *array_types, np.ndarray, np.number, float
        self._operations: dict[Hashable, Operation] = {}
        self._calls: dict[Hashable, Call] = {}

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any]]:
        """The skeleton, and the arrays. Numbers among them become NumPy's."""
        bound, leaves = self.signature.bind(*args, **kwargs), list[Any]()
        tree = bound.args, bound.kwargs
        skeleton = trees.flatten(tree, lambda x: isinstance(x, self._leaf_types), leaves)
        if float not in map(type, leaves):
            return skeleton, leaves
        is_wide = any("float64" in str(getattr(x, "dtype", "")) for x in leaves)
        dtype = np.float64 if is_wide else np.float32
        return skeleton, [np.array(x, dtype) if type(x) is float else x for x in leaves]

    def call(
        self,
        skeleton: Hashable,
        kinds: tuple[Kind, ...],
        device: object = None,
        has_int64: bool = True,
        varying: Axes = (),
    ) -> Call:
        """The `varying` sizes get names if they have none, so that they are not compiled in."""
        try:
            call: Call | None = self._calls.get(
                key := (skeleton, kinds, device, has_int64, varying)
            )
        except TypeError as error:
            raise InputError(f"{self.name} takes arrays, numbers and settings: {error}") from None
        if call is None:
            call = self._make_call(
                skeleton, kinds, device or self.jitted.device, has_int64, varying
            )
            self._calls = with_entry(self._calls, key, call)
        return call

    def _make_call(
        self,
        skeleton: Hashable,
        kinds: tuple[Kind, ...],
        device: object,
        has_int64: bool,
        varying: Axes,
    ) -> Call:
        dtypes = [dtype_name(dtype) for _, dtype in kinds]
        shapes = [tuple(shape) for shape, _ in kinds]
        wide = [shape for shape, dtype in zip(shapes, dtypes, strict=True) if dtype == "float64"]
        if wide and ("float32" in dtypes or sum(map(math.prod, wide)) > MAX_CHECKED):
            raise InputError(
                f"{self.name}: convert float64 to float32. It is only for checking gradients, "
                f"with no float32 beside it and at most {MAX_CHECKED:,} values"
            )
        arrays = map(
            hollow, shapes, [each.replace("float64", "float32") for each in dtypes], strict=True
        )
        args, kwargs = trees.unflatten(skeleton, arrays)
        types = _with_names(self.jitted.operand_types(*args, **kwargs), varying)

        def function(*operands: Tensor) -> Any:
            args, kwargs = trees.unflatten(skeleton, iter(operands))
            results = self.jitted(*args, **kwargs)
            return results if has_int64 else trees.replace(results, Tensor, _narrowed)

        if (operation := self._operations.get(key := (skeleton, types, device, has_int64))) is None:
            operation = Operation(self.name, function, types, device)
            self._operations = with_entry(self._operations, key, operation)
        return Call(operation, named_sizes(types, shapes), bool(wide))


def _with_names(types: Sequence[Type], axes: Axes) -> tuple[Type, ...]:
    """Sizes that are equal share a name, since the function may need them to be."""
    shapes, names = [list(kind.shape) for kind in types], dict[int, str]()
    for number, axis in axes:
        if isinstance(size := shapes[number][axis], int):
            shapes[number][axis] = names.setdefault(size, f"unknown{len(names)}")
    return tuple(kind._replace(shape=tuple(s)) for kind, s in zip(types, shapes, strict=True))


def _narrowed(x: Tensor) -> Tensor:
    return tw.astype(x, "int32") if x.dtype == "int64" else x


def named_sizes(types: Sequence[Type], shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
    return {
        name: size
        for kind, shape in zip(types, shapes, strict=True)
        for name, size in zip(kind.shape, shape, strict=True)
        if isinstance(name, str)
    }
