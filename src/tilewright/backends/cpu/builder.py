"""Functions, loops and branches: the control flow that kernels are written with."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from llvmlite import ir

from tilewright.backends.cpu.values import (
    POINTER,
    Int,
    Operand,
    Pointer,
    Value,
    item_bytes,
    llvm_type,
    minimum,
)

if TYPE_CHECKING:
    from tilewright.backends.cpu.isa import Isa

CACHE_LINE = 64

Argument = Pointer | Value | int


class Module:
    """Functions that are compiled together. All their arguments and results are 64-bit words."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.llvm = ir.Module()
        self._shared: dict[Hashable, str] = {}

    def define(
        self, name: str, parameters: str, body: Callable[..., Int | None], export: bool = True
    ) -> None:
        """Emit `body(k, *arguments)`. `parameters` lists their types; `*` marks a pointer."""
        kinds = parameters.split()
        types = [POINTER if kind.endswith("*") else llvm_type(kind) for kind in kinds]
        function = ir.Function(self.llvm, ir.FunctionType(llvm_type("int64"), types), name)
        function.linkage = "" if export else "internal"
        function.attributes.add("nounwind")
        function.attributes.add("noinline")
        k = Builder(self, function)
        arguments = [
            Pointer(k, raw, kind[:-1]) if kind.endswith("*") else Value(k, raw, kind)
            for raw, kind in zip(function.args, kinds, strict=True)
        ]
        result = body(k, *arguments)
        k.llvm.ret(k.value(0 if result is None else result, "int64").raw)

    def shared(self, key: Hashable, parameters: str, body: Callable[..., Int | None]) -> str:
        """The name of an internal function, which is emitted when its key is first seen."""
        if key not in self._shared:
            self._shared[key] = f"{body.__name__.strip('_')}_{len(self._shared)}"
            self.define(self._shared[key], parameters, body, export=False)
        return self._shared[key]


def _substitute(argument: Any, new: Callable[[Value | Pointer], Any]) -> Any:
    if isinstance(argument, Value | Pointer):
        return new(argument)
    if isinstance(argument, tuple) and hasattr(argument, "_make"):
        return argument._make(_substitute(field, new) for field in argument)
    return argument


class Variable:
    """A value that loops and branches may change. One from `k.variable` ends up in a register."""

    def __init__(self, slot: Pointer, lanes: int) -> None:
        self._slot, self._lanes = slot, lanes

    @property
    def value(self) -> Value:
        return self._slot.load(self._lanes)

    @value.setter
    def value(self, new: Operand) -> None:
        self._slot.store(self._slot.k.value(new, self._slot.dtype).splat(self._lanes))


class Builder:
    """Emits one function. Kernels call it `k`."""

    def __init__(self, module: Module, function: ir.Function) -> None:
        self.module, self.isa, self.lanes = module, module.isa, module.isa.lanes
        # Fused expressions work on two registers at once. LLVM splits each operation into
        # neighbouring instructions, which hides some of the latency of a long chain such as exp.
        self.wide = 2 * self.lanes
        self._entry = ir.IRBuilder(function.append_basic_block())
        self.llvm = ir.IRBuilder(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.llvm.block))

    def lanes_of(self, dtype: str) -> int:
        return 4 * self.lanes // item_bytes(dtype)

    def value(self, number: Operand, dtype: str = "int64") -> Value:
        if isinstance(number, Value):
            assert number.dtype == dtype, f"{number.dtype} where {dtype} is expected"
            return number
        return Value(self, llvm_type(dtype)(number), dtype)

    def vector(self, numbers: Iterable[float], dtype: str) -> Value:
        elements = list(numbers)
        return Value(self, llvm_type(dtype, len(elements))(elements), dtype, len(elements))

    def zeros(self, dtype: str) -> Value:
        return self.value(0, dtype).splat(self.lanes)

    def mask(self, lanes: int, count: Int) -> Value:
        return self.vector(range(lanes), "int32") < self.value(count).astype("int32")

    def pointer(self, address: Value, dtype: str) -> Pointer:
        return Pointer(self, self.llvm.inttoptr(address.raw, POINTER), dtype)

    def variable(self, initial: Int) -> Variable:
        first = initial if isinstance(initial, Value) else self.value(initial)
        variable = Variable(
            Pointer(self, self._entry.alloca(first.raw.type), first.dtype), first.lanes
        )
        variable.value = first
        return variable

    def stack(self, dtype: str, count: int) -> Pointer:
        slot = self._entry.alloca(ir.ArrayType(llvm_type(dtype), count))
        slot.align = 64
        return Pointer(self, slot, dtype)

    def call(self, name: str, *arguments: Any, returns: tuple[str, int] | None = None) -> Value:
        """Call a function of this module, an intrinsic or the C library."""
        raws = [self._raw(argument) for argument in arguments]
        function = self.module.llvm.globals.get(name)
        if function is None:
            result = llvm_type(*returns) if returns else ir.VoidType()
            signature = ir.FunctionType(result, [raw.type for raw in raws])
            function = ir.Function(self.module.llvm, signature, name)
        return Value(self, self.llvm.call(function, raws), *(returns or ("int64", 1)))

    def outline(self, body: Callable[..., Int | None], *arguments: Any) -> Value:
        """Run `body(k, *arguments)` as a function, which equal calls share.

        Scalars and pointers, also inside named tuples, are its parameters. The rest is compiled in.
        """
        passed: list[tuple[Value | Pointer, str]] = []

        def collect(argument: Value | Pointer) -> str:
            passed.append((argument, argument.dtype + "*" * isinstance(argument, Pointer)))
            return passed[-1][1]

        def function(k: Builder, *parameters: Value | Pointer) -> Int | None:
            supply = iter(parameters)
            return body(k, *(_substitute(each, lambda _: next(supply)) for each in arguments))

        function.__name__ = body.__name__
        fixed = tuple(_substitute(argument, collect) for argument in arguments)
        key = body.__qualname__, getattr(body, "__self__", None), fixed
        name = self.module.shared(key, " ".join(kind for _, kind in passed), function)
        return self.call(name, *(argument for argument, _ in passed))

    def function_address(self, name: str) -> Value:
        raw = self.llvm.ptrtoint(self.module.llvm.globals[name], llvm_type("int64"))
        return Value(self, raw, "int64")

    def call_address(self, address: Value, *arguments: Argument) -> Value:
        raws = [self._raw(argument) for argument in arguments]
        signature = ir.FunctionType(llvm_type("int64"), [raw.type for raw in raws])
        function = self.llvm.inttoptr(address.raw, signature.as_pointer())
        return Value(self, self.llvm.call(function, raws), "int64")

    def _raw(self, argument: Any) -> ir.Value:
        if isinstance(argument, int):
            return self.value(argument).raw
        return argument.raw if isinstance(argument, Value | Pointer) else argument

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        flag = condition if isinstance(condition, Value) else self.value(condition, "bool")
        with self.llvm.if_then(flag.raw):
            yield

    @contextmanager
    def either(self, condition: Value) -> Iterator[tuple[Any, Any]]:
        """Yields two context managers: for when it holds, and for when it does not."""
        with self.llvm.if_else(condition.raw) as branches:
            yield branches

    def return_if(self, condition: Value, result: Int = 0) -> None:
        with self.when(condition):
            self.llvm.ret(self.value(result).raw)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It yields `leave_if`."""
        top, after = self.llvm.append_basic_block(), self.llvm.append_basic_block()

        def leave_if(condition: Value) -> None:
            rest = self.llvm.append_basic_block()
            self.llvm.cbranch(condition.raw, after, rest)
            self.llvm.position_at_end(rest)

        self.llvm.branch(top)
        self.llvm.position_at_end(top)
        yield leave_if
        self.llvm.branch(top)
        self.llvm.position_at_end(after)

    @contextmanager
    def loop(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.repeat() as leave_if:
            index = counter.value
            leave_if(index >= stop)
            yield index
            counter.value = index + step

    @contextmanager
    def blocks(self, start: Int, stop: Int, step: Int) -> Iterator[tuple[Value, Value]]:
        """Like `loop`, but also yields each block's length: the last may be short."""
        with self.loop(start, stop, step) as index:
            yield index, minimum(stop - index, step)

    def sweep(
        self, start: Int, stop: Int, lanes: int, body: Callable[[Int, Int | None], None]
    ) -> None:
        """Call `body(position, count)` for whole vectors, with count None, then for the rest."""
        rest = (stop - start) % lanes
        with self.loop(start, stop - rest, lanes) as position:
            body(position, None)
        if isinstance(rest, Value) or rest:
            with self.when(rest > 0):
                body(stop - rest, rest)
