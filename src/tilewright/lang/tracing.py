"""`jit`: trace a function, compile it once for all values of its named sizes, and call it."""

import functools
from annotationlib import Format
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import BoundArguments, Signature, signature, unwrap
from itertools import zip_longest
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from tilewright import collector
from tilewright.backends.cpu.cpython import decline
from tilewright.backends.cpu.direct import Shortcut
from tilewright.backends.cpu.executable import Executable
from tilewright.backends.cpu.isa import choose_isa
from tilewright.backends.cpu.pool import shared_pool
from tilewright.backends.devices import detached, gpu_for, is_tensor, refuse_mask
from tilewright.backends.listening import listener
from tilewright.compiler.plan import Plan, make_plan
from tilewright.compiler.report import describe
from tilewright.compiler.simplify import merge_duplicates
from tilewright.errors import Float64Error, InputError, ShapeError
from tilewright.ir import origins
from tilewright.ir.graph import Graph, Node
from tilewright.ir.types import Shape, Type, UnknownSizeError, same_shape, show
from tilewright.lang import trees
from tilewright.lang.blame import blame
from tilewright.lang.calls import describe_call
from tilewright.lang.inspection import Inspection
from tilewright.lang.orders import Stored, how_stored
from tilewright.lang.tensor import Annotation, NamedSize, Tensor, constants, dtype_name, to_node
from tilewright.lang.views import as_given

if TYPE_CHECKING:
    from tilewright.backends.gpu.device import Device

Pattern = Sequence[int | str | EllipsisType]
KEPT_PROGRAMS, MOST_GAPPED = 128, 4  # per function
_RESULT = "the result"
_NO_SHORTCUT: tuple[Shortcut, Shortcut, Hashable] = decline, decline, None
_TREES = tuple, list, dict, trees.Structure
_SETTINGS = (bool, np.bool_, int, str, type(None), np.dtype)


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.number | float):
        return True
    if isinstance(value, (*_SETTINGS, *_TREES)) or callable(value):
        return False
    if is_tensor(value):
        return True
    raise InputError(f"a jit function takes NumPy arrays, not {type(value).__name__}")


def _is_result(value: Any) -> bool:
    if isinstance(value, NamedSize):
        raise UnknownSizeError([value.name])
    kinds = Tensor, np.ndarray, np.number, float, *_SETTINGS, *_TREES
    if not (isinstance(value, kinds) or callable(value)):  # a module may hold functions
        raise InputError(
            f"a jit function returns tensors in tuples, lists or dicts, not {type(value).__name__}"
        )
    return isinstance(value, Tensor | np.ndarray)


class Call(NamedTuple):
    """A call's arguments, split into what a program is compiled for and what it is given."""

    skeleton: tuple[Any, ...]  # for each parameter
    types: tuple[Type, ...]
    parameters: list[str]  # for each array
    arrays: list[Any]
    sizes: dict[str, int]
    gpu: Device | None
    stored: tuple[Stored | None, ...] = ()  # where the arrays and types are those of the memory

    def parameters_in(self, dtype: str) -> list[str]:
        pairs = zip(self.parameters, self.types, strict=True)
        return sorted({name for name, kind in pairs if kind.dtype == dtype})

    def as_stored(self, donated: Container[str], gapped: set[Stored]) -> Call:
        """With each large, transposed or sliced array as it lies in memory.

        Each layout with gaps compiles, so only a few are taken: `gapped` has those so far.
        """

        def choose(name: str, array: Any, kind: Type) -> Stored | None:
            # A GPU would be sent the gaps too, and they have no size to match a name.
            how = how_stored(array, with_gaps=not self.gpu and kind.shape == array.shape)
            if name in donated or not how:
                return None
            if how.has_gaps and len(gapped) < MOST_GAPPED:
                gapped.add(how)
            return how if how in gapped or not how.has_gaps else None

        stored = tuple(map(choose, self.parameters, self.arrays, self.types, strict=True))
        if not any(stored):
            return self
        types = tuple(
            kind._replace(shape=how.shape(kind.shape)) if how else kind
            for kind, how in zip(self.types, stored, strict=True)
        )
        arrays, sizes = _memories(self.arrays, stored), _named(types, self.sizes)
        return self._replace(arrays=arrays, types=types, sizes=sizes, stored=stored)


def _memories(arrays: Sequence[Any], stored: Sequence[Stored | None]) -> list[Any]:
    return [how.memory(x) if how else x for x, how in zip(arrays, stored, strict=True)]


def _named(types: Sequence[Type], sizes: Mapping[str, int]) -> dict[str, int]:
    """In the order in which a graph with these inputs has them."""
    return {size: sizes[size] for kind in types for size in kind.shape if isinstance(size, str)}


class Program(NamedTuple):
    executable: Any  # either back end's
    skeleton: Hashable  # of the results


class Jitted:
    __array_ufunc__ = None  # so that `array | function` comes here
    _takes_floats = True  # as operands, and not as settings

    def __init__(
        self,
        function: Callable[..., Any],
        donate: str | Sequence[str],
        shapes: Mapping[str, Pattern],
        device: object = None,
    ) -> None:
        self.device = device
        functools.update_wrapper(self, function, updated=())
        self._function, self._signature = function, signature_of(function)
        self._name = getattr(function, "__name__", "function")
        self._donate = {donate} if isinstance(donate, str) else set(donate)
        if unknown := (self._donate | set(shapes)) - set(self._signature.parameters):
            raise InputError(f"{self._name} has no parameter {', '.join(sorted(unknown))}")
        self._patterns = _annotations(function, self._signature) | dict(shapes)
        self._fixed: frozenset[str] = frozenset()  # named sizes whose values the function needs
        self._gapped: set[Stored] = set()
        self._programs: dict[Hashable, Program] = {}
        self._seen_calls: dict[Hashable, tuple[Any, ...]] = {}
        self._latest = _NO_SHORTCUT  # those of the last call, with the skeleton of its results

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        raise InputError(f"{self._name} is a method: apply tw.jit to the bound method instead")

    def decorated(self, decorator: Callable[[Any], Any]) -> Jitted:
        """The same, with its function wrapped."""
        return self.around(decorator(self._function), keeps_result=True)

    def around(self, function: Callable[..., Any], keeps_result: bool) -> Jitted:
        """For another function of the same parameters."""
        shapes = {name: each for name, each in self._patterns.items() if name != _RESULT}
        other = Jitted(function, [*self._donate], shapes, self.device)
        other._patterns = other._patterns if keeps_result else shapes
        return other

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if constants.get(None) is not None:
            return self._trace(self._signature.bind(*args, **kwargs))
        plain, heard, skeleton = self._latest
        direct, may_skip = heard if listener.get() else plain, not (kwargs or plain is decline)
        if not (may_skip and (results := direct(shared_pool().address, *args))):
            results, skeleton = self._run(args, kwargs)
        return results[0] if skeleton is trees.LEAF else trees.unflatten(skeleton, iter(results))

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Hashable]:
        """Binding and checking take longer than a small program runs, so their outcome is kept."""
        arrays: list[Any] = []
        key = describe_call(args, kwargs, self._takes_floats, arrays)
        if not (seen := self._seen_calls.get(key)):
            call, (executable, skeleton) = self._prepare(args, kwargs)
            is_described = key is not None and len(arrays) == len(call.arrays)
            if not is_described or self._takes_changing_default(args, kwargs):
                return executable(call.arrays, call.sizes), skeleton
            shortcut = _NO_SHORTCUT
            if not (kwargs or call.gpu) and all(type(each) is np.ndarray for each in args):
                views = [x if how else None for x, how in zip(args, call.stored, strict=False)]
                plain, heard = executable.shortcuts(call.sizes, views)
                shortcut = plain, heard, skeleton
            seen = executable, call.sizes, skeleton, call.stored, shortcut
            self._seen_calls = with_entry(self._seen_calls, key, seen)
        executable, sizes, skeleton, stored, self._latest = seen
        return executable(_memories(arrays, stored) if stored else arrays, sizes), skeleton

    def _takes_changing_default(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A key omits the defaults, so none may be an operand or hold one later."""
        given = self._signature.bind(*args, **kwargs).arguments
        omitted = (p.default for name, p in self._signature.parameters.items() if name not in given)
        return any(map(self._may_change, omitted))

    def _may_change(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return any(map(self._may_change, value))
        return isinstance(value, _TREES) or self._is_operand(value)

    def __ror__(self, x: Any) -> Any:
        return self(x)

    def executable(self, *args: Any, **kwargs: Any) -> Any:
        """Compile for these arguments without running."""
        return self.program(*args, **kwargs).executable

    def program(self, *args: Any, **kwargs: Any) -> Program:
        return self._prepare(args, kwargs)[1]

    def graph(self, *args: Any) -> Graph:
        """Trace without compiling, for a function that needs the value of no named size."""
        bound = self._signature.bind(*args)
        call = self._split(bound.arguments, frozenset())
        return merge_duplicates(self._graph(call, bound)[0])

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """For these arguments, without generating code."""
        return self._fitted(
            args, kwargs, lambda call, bound: make_plan(self._graph(call, bound)[0])
        )

    def latest_plan(self) -> Plan | None:
        return next((each.executable.plan for each in reversed(self._programs.values())), None)

    def stated_shapes(self) -> dict[str, Any] | None:
        """None unless every parameter that has no default states all its axes."""
        needed = [n for n, each in self._signature.parameters.items() if each.default is each.empty]
        shapes = {name: self._patterns.get(name, [...]) for name in needed}
        return None if any(... in shape for shape in shapes.values()) else shapes

    def operand_types(self, *args: Any, **kwargs: Any) -> tuple[Type, ...]:
        """Of the arrays in these arguments, checked against the annotations and named by them."""
        if self._donate:
            raise InputError(f"{self._name} overwrites its arguments: take out donate=")
        return self._split(self._signature.bind(*args, **kwargs).arguments, frozenset()).types

    def inspect(self, *args: Any, **kwargs: Any) -> Inspection:
        """Print the plan for these arguments, and return it with its counts and its code."""
        call, (executable, _) = self._prepare(args, kwargs)
        threads = () if call.gpu else (shared_pool().threads,)
        placement = executable.schedule(call.sizes, *threads).placement
        report = describe(executable.plan, placement, call.sizes)
        print(report)
        target = call.gpu.target if call.gpu else None
        return Inspection(**vars(report), _plan=executable.plan, _sizes=call.sizes, _target=target)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Program]:
        return self._fitted(args, kwargs, self._program)

    def _program(self, call: Call, bound: BoundArguments) -> tuple[Call, Program]:
        key = call.skeleton, call.types, call.gpu, call.stored
        if not (program := self._programs.get(key)):
            with collector.paused():
                program = self._compile(call, bound)
            self._programs = with_entry(self._programs, key, program)
        return call, program

    def _fitted[T](
        self, args: tuple[Any, ...], kwargs: dict[str, Any], make: Callable[[Call, Any], T]
    ) -> T:
        """Fixes named sizes until the function can be traced."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        fixed = self._fixed
        while True:
            call = self._split(bound.arguments, fixed).as_stored(self._donate, self._gapped)
            try:
                made = make(call, bound)
            except (InputError, AttributeError, TypeError) as error:
                if "'Tensor' does not support ufuncs" in str(error):
                    error.args = ("NumPy's functions cannot be traced: use tw's, such as tw.exp",)
                if isinstance(error, Float64Error) and (wide := call.parameters_in("float64")):
                    error.args = (f"{error} ({', '.join(wide)} came as float64)",)
                # Any other error is met again with every size fixed, so that it shows numbers.
                wanted = error.names if isinstance(error, UnknownSizeError) else set(call.sizes)
                if not isinstance(error, ShapeError) or wanted.isdisjoint(call.sizes):
                    blame(error)
                    raise
                fixed |= wanted
                continue
            self._fixed = fixed
            return made

    def _split(self, arguments: dict[str, Any], fixed: frozenset[str]) -> Call:
        skeletons, types, parameters, arrays = [], [], [], []
        sizes: dict[str, int] = {}
        for parameter, argument in arguments.items():
            leaves: list[Any] = []
            skeletons.append(trees.flatten(argument, self._is_operand, leaves))
            for leaf in leaves:
                if is_tensor(leaf):
                    array = detached(f"{self._name}: {parameter}", leaf)
                else:
                    refuse_mask(f"{self._name}: {parameter}", leaf)
                    array = np.asarray(leaf, np.float32 if isinstance(leaf, float) else None)
                shape = self._match(parameter, tuple(array.shape), sizes)
                shape = tuple(sizes[size] if size in fixed else size for size in shape)
                types.append(Type(shape, dtype_name(array.dtype)))
                parameters.append(parameter)
                arrays.append(array)
        named, gpu = _named(types, sizes), self._gpu(parameters, arrays)
        return Call(tuple(skeletons), tuple(types), parameters, arrays, named, gpu)

    def _is_operand(self, value: Any) -> bool:
        return self._takes_floats if isinstance(value, float) else _is_array(value)

    def _gpu(self, parameters: list[str], arrays: list[Any]) -> Device | None:
        if self.device is None and not any(map(is_tensor, arrays)):
            return None
        # Plain numbers go wherever they are needed.
        operands = [
            (p, x) for p, x in zip(parameters, arrays, strict=True) if x.ndim or is_tensor(x)
        ]
        gpu = gpu_for(self._name, self.device, operands)
        if any(is_tensor(x) and not (gpu and x.device == gpu.place) for x in arrays):
            raise InputError(
                "a jit function takes NumPy arrays or a GPU's tensors, not a Tensor "
                "in main memory: pass its .numpy()"
            )
        return gpu

    def _match(self, parameter: str, shape: Shape, sizes: dict[str, Any]) -> Shape:
        """Check a shape against its annotation, and give it the annotation's names."""
        if parameter not in self._patterns:
            return shape
        declared: Any = tuple(self._patterns[parameter])
        pattern: Shape = declared
        if ... in declared:
            place = declared.index(...)
            free = max(len(shape) - len(declared) + 1, 0)
            pattern = declared[:place] + shape[place : place + free] + declared[place + 1 :]
        if not all(isinstance(size, Hashable) for size in pattern):
            raise InputError(f"{self._name}: in {parameter}, a size is a number or a name")
        pairs = zip(pattern, shape, strict=False)
        expected = tuple(sizes.setdefault(p, n) if isinstance(p, str) else p for p, n in pairs)
        if len(pattern) != len(shape) or not same_shape(expected, shape):
            wanted = show(declared).replace("Ellipsis", "...")
            values = "".join(f", {name} = {sizes[name]}" for name in sizes if name in declared)
            raise ShapeError(f"{self._name}: {parameter} is {shape}, but must be {wanted}{values}")
        return pattern

    def _trace(self, bound: BoundArguments) -> Any:
        """Run the function on tensors, and check them and its result against the annotations."""
        sizes: dict[str, Any] = {}

        def check(name: str, value: Any) -> None:
            if isinstance(value, Tensor | np.ndarray):
                self._match(name, to_node(value).type.shape, sizes)

        for name, argument in bound.arguments.items():
            check(name, argument)
        result = self._function(*bound.args, **bound.kwargs)
        check(_RESULT, result)
        return result

    @origins.outermost
    def _graph(self, call: Call, bound: BoundArguments) -> tuple[Graph, Hashable]:
        inputs = [
            Node("input", (), kind, {"name": name})
            for kind, name in zip(call.types, call.parameters, strict=True)
        ]
        tensors = (
            Tensor(as_given(node, how) if how else node)
            for node, how in zip_longest(inputs, call.stored)
        )
        arguments = {
            name: trees.unflatten(skeleton, tensors)
            for name, skeleton in zip(bound.arguments, call.skeleton, strict=True)
        }
        traced = BoundArguments(self._signature, arguments)
        results: list[Any] = []
        with tracing():
            skeleton = trees.flatten(self._trace(traced), _is_result, results)
            outputs = tuple(map(to_node, results))
        donated = frozenset(node for node in inputs if node.attributes["name"] in self._donate)
        return Graph(tuple(inputs), outputs, donated), skeleton

    def _compile(self, call: Call, bound: BoundArguments) -> Program:
        graph, skeleton = self._graph(call, bound)
        plan = make_plan(graph)
        held = [n.attributes["value"] for n in plan.graph.nodes if n.op == "constant"]
        for tensor in filter(is_tensor, held):
            if not call.gpu or tensor.device != call.gpu.place:
                place = call.gpu.place if call.gpu else "the CPU, where it takes NumPy arrays"
                raise InputError(
                    f"{self._name} uses a tensor on {tensor.device}, but runs on {place}"
                )
        if call.gpu is None:
            return Program(Executable(plan, choose_isa()), skeleton)
        from tilewright.backends.gpu import executable

        return Program(executable.Executable(plan, call.gpu), skeleton)


@contextmanager
def tracing() -> Iterator[None]:
    """Within this, the language's functions build a graph, and do not run."""
    with constants.set({}):
        yield


def trace_elementwise(function: Callable[[Tensor], Any]) -> Node:
    """What a function makes of one float32 number."""
    with tracing():
        x = Node("input", (), Type((), "float32"), {"name": "x"})
        return merge_duplicates(Graph((x,), (to_node(function(Tensor(x))),))).outputs[0]


def with_entry(table: dict[Hashable, Any], key: Hashable, value: Any) -> dict[Hashable, Any]:
    """A bounded copy: other threads may be reading the table."""
    return dict([*list(table.items())[1 - KEPT_PROGRAMS :], (key, value)])


def signature_of(function: Callable[..., Any]) -> Signature:
    """Its annotations may name what exists only for a type checker."""
    return signature(function, annotation_format=Format.FORWARDREF)


def _annotations(function: Callable[..., Any], declared: Signature) -> dict[str, Pattern]:
    patterns: dict[str, Pattern] = {}
    annotations = {name: parameter.annotation for name, parameter in declared.parameters.items()}
    for name, annotation in (annotations | {_RESULT: declared.return_annotation}).items():
        if isinstance(annotation, str) and "Tensor[" in annotation:
            # Postponed annotations are evaluated one by one: the others may name what is not there.
            annotation = eval(annotation, getattr(unwrap(function), "__globals__", {}))
        if isinstance(annotation, Annotation):
            patterns[name] = annotation.sizes
    return patterns


@overload
def jit(
    function: Callable[..., Any],
    /,
    *,
    donate: str | Sequence[str] = (),
    shapes: Mapping[str, Pattern] | None = None,
    device: object = None,
) -> Jitted: ...
@overload
def jit(
    *,
    donate: str | Sequence[str] = (),
    shapes: Mapping[str, Pattern] | None = None,
    device: object = None,
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    donate: str | Sequence[str] = (),
    shapes: Mapping[str, Pattern] | None = None,
    device: object = None,
) -> Any:
    """Compile a function of tensors. The result takes and returns NumPy arrays.

    Sizes that have names, in annotations such as `x: Tensor["m", "n"]` or in `shapes`, may change
    from call to call with no compilation. The arguments named in `donate` may be overwritten.

    Given a GPU's PyTorch tensors, it runs there and returns the same. With `device="cuda"`, NumPy
    arrays are copied there and back.
    """
    decorate = functools.partial(Jitted, donate=donate, shapes=shapes or {}, device=device)
    return decorate(function) if function else decorate
