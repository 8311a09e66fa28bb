"""Typed scalars, vectors and pointers whose operators emit LLVM instructions."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from llvmlite import ir

if TYPE_CHECKING:
    from tilewright.backends.cpu.builder import Builder

BITS = {
    **{f"int{bits}": bits for bits in (8, 16, 32, 64)},
    "uint8": 8,
    "bool": 1,
    "float16": 16,
    "bfloat16": 16,
    "float32": 32,
    "float64": 64,
}
POINTER = ir.PointerType()
# The 16-bit floats are only stored and converted, so they travel as integers.
_FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}


def item_bytes(dtype: str) -> int:
    return BITS[dtype] // 8


def llvm_type(dtype: str, lanes: int = 1) -> ir.Type:
    element = _FLOATS.get(dtype) or ir.IntType(BITS[dtype])
    return element if lanes == 1 else ir.VectorType(element, lanes)


def suffix(dtype: str, lanes: int = 1) -> str:
    """A type as the names of LLVM's intrinsics spell it."""
    element = f"{'f' if dtype in _FLOATS else 'i'}{BITS[dtype]}"
    return element if lanes == 1 else f"v{lanes}{element}"


class Value:
    """A scalar (one lane) or a vector. Python numbers and scalars widen to match the other side."""

    def __init__(self, k: Builder, raw: ir.Value, dtype: str, lanes: int = 1) -> None:
        self.k, self.raw, self.dtype, self.lanes = k, raw, dtype, lanes

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer Python: use `with k.when(...)`")

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    def like(self, raw: ir.Value) -> Value:
        return Value(self.k, raw, self.dtype, self.lanes)

    def align(self, *others: Operand) -> list[Value]:
        """This value and the others, all of one type and width."""
        values = [self.k.value(each, self.dtype) for each in (self, *others)]
        lanes = max(value.lanes for value in values)
        return [value.splat(lanes) for value in values]

    def _binary(self, other: Operand, integer: str, real: str = "", swap: bool = False) -> Value:
        a, b = self.align(other)[:: -1 if swap else 1]
        return a.like(getattr(self.k.llvm, real if a.is_float else integer)(a.raw, b.raw))

    def _compare(self, relation: str, other: Operand) -> Value:
        a, b = self.align(other)
        compare = self.k.llvm.fcmp_ordered if a.is_float else self.k.llvm.icmp_signed
        return Value(self.k, compare(relation, a.raw, b.raw), "bool", a.lanes)

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, "add", "fadd")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "sub", "fsub")

    def __rsub__(self, other: Operand) -> Value:
        return self._binary(other, "sub", "fsub", swap=True)

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "mul", "fmul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "", "fdiv")

    def __rtruediv__(self, other: Operand) -> Value:
        return self._binary(other, "", "fdiv", swap=True)

    # Integer division is for sizes and indices, which are never negative.
    def __floordiv__(self, other: Operand) -> Value:
        return self._binary(other, "udiv")

    def __rfloordiv__(self, other: Operand) -> Value:
        return self._binary(other, "udiv", swap=True)

    def __mod__(self, other: Operand) -> Value:
        return self._binary(other, "urem")

    def __rmod__(self, other: Operand) -> Value:
        return self._binary(other, "urem", swap=True)

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "and_")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "or_")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "ashr")

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("==", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self.like(self.k.llvm.fneg(self.raw)) if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.is_float else maximum(self, -self)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """An LLVM intrinsic whose operands and result share one type."""
        values = self.align(*others)
        dtype, lanes = self.dtype, values[0].lanes
        return self.k.call(f"llvm.{name}.{suffix(dtype, lanes)}", *values, returns=(dtype, lanes))

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """self * factor + addend, rounded once where the processor can."""
        return self.intrinsic("fma", factor, addend) if self.k.isa.fma else self * factor + addend

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        dtype = next((v.dtype for v in (if_true, if_false) if isinstance(v, Value)), "int64")
        a, b = self.k.value(if_true, dtype).align(if_false)
        lanes = max(self.lanes, a.lanes)
        a, b = a.splat(lanes), b.splat(lanes)
        return a.like(self.k.llvm.select(self.raw, a.raw, b.raw))

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, "vectors of different widths"
        kind = llvm_type(self.dtype, lanes)
        if isinstance(self.raw, ir.Constant):
            return Value(self.k, ir.Constant(kind, [self.raw] * lanes), self.dtype, lanes)
        one = self.k.llvm.insert_element(kind(ir.Undefined), self.raw, ir.IntType(32)(0))
        return Value(self.k, one, self.dtype, lanes).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], second: Value | None = None) -> Value:
        """Pick lanes. Those of `second` are numbered after this vector's."""
        mask = ir.Constant(llvm_type("int32", len(order)), list(order))
        raw = self.k.llvm.shuffle_vector(self.raw, (self if second is None else second).raw, mask)
        return Value(self.k, raw, self.dtype, len(order))

    def lookup(self, table: Sequence[float]) -> Value:
        """The float32 entries at these indices, which wrap around the table's 2^n entries."""
        if len(table) == self.lanes == 8 and "avx2" in self.k.isa.features:
            entries = self.k.vector(table, "float32")
            return self.k.call("llvm.x86.avx2.permps", entries, self, returns=("float32", 8))
        if len(table) == self.lanes == 16 and "avx512f" in self.k.isa.features:
            entries, name = self.k.vector(table, "float32"), "llvm.x86.avx512.permvar.sf.512"
            return self.k.call(name, entries, self, returns=("float32", 16))
        if len(table) == 1:
            return self.k.value(table[0], "float32")
        half = len(table) // 2
        is_upper = self << 32 - half.bit_length() < 0
        return is_upper.select(self.lookup(table[half:]), self.lookup(table[:half]))

    def across(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Fold the lanes into a scalar, always in the same order."""
        value = self
        while (half := value.lanes // 2) > 1:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return combine(value.lane(0), value.lane(1))

    def any(self) -> Value:
        return self.k.call(f"llvm.vector.reduce.or.v{self.lanes}i1", self, returns=("bool", 1))

    def bits(self) -> Value:
        """Of a mask, as an int64 whose lowest bit is the first lane."""
        raw = self.k.llvm.bitcast(self.raw, ir.IntType(self.lanes))
        return Value(self.k, self.k.llvm.zext(raw, llvm_type("int64")), "int64")

    def lane(self, index: int) -> Value:
        raw = self.k.llvm.extract_element(self.raw, ir.IntType(32)(index))
        return Value(self.k, raw, self.dtype)

    def view(self, dtype: str) -> Value:
        """The same bits as another type."""
        lanes = self.lanes * BITS[self.dtype] // BITS[dtype]
        return Value(self.k, self.k.llvm.bitcast(self.raw, llvm_type(dtype, lanes)), dtype, lanes)

    def cast(self, instruction: str, dtype: str) -> Value:
        raw = getattr(self.k.llvm, instruction)(self.raw, llvm_type(dtype, self.lanes))
        return Value(self.k, raw, dtype, self.lanes)

    def pinned(self, *after: Value) -> Value:
        """The same word or x86 vector, but opaque to LLVM, and not ready until `after` are."""
        raws = [value.raw for value in (self, *after)]
        signature = ir.FunctionType(self.raw.type, [raw.type for raw in raws])
        constraints = ("=x,0" if self.lanes > 1 else "=r,0") + ",x" * len(after)
        return self.like(self.k.llvm.asm(signature, "", constraints, raws, False))

    def astype(self, dtype: str) -> Value:
        from tilewright.backends.cpu.convert import convert  # which is written with this class

        return convert(self, dtype)


Operand = Value | int | float
Int = Value | int
"""A size or an index: a Python number where it is known while compiling."""


def maximum(a: Any, b: Any) -> Any:
    """The larger, for Python numbers too. If either is NaN, the result is `b`."""
    larger = a > b
    return larger.select(a, b) if isinstance(larger, Value) else max(a, b)


def minimum(a: Any, b: Any) -> Any:
    smaller = a < b
    return smaller.select(a, b) if isinstance(smaller, Value) else min(a, b)


def choose(condition: Value | bool, if_true: Any, if_false: Any) -> Any:
    """`select`, for a condition that may be known while compiling."""
    if isinstance(condition, Value):
        return condition.select(if_true, if_false)
    return if_true if condition else if_false


def joined(vectors: Sequence[Value]) -> Value:
    """One vector of 2^n equal ones, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def from_lanes(scalars: Sequence[Value]) -> Value:
    first = scalars[0]
    raw = llvm_type(first.dtype, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        raw = first.k.llvm.insert_element(raw, scalar.raw, ir.IntType(32)(lane))
    return Value(first.k, raw, first.dtype, len(scalars))


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def round_up(a: Any, b: Any) -> Any:
    return ceil_div(a, b) * b


class Pointer:
    """The address of elements of one type. `count` masks a vector to its first lanes."""

    def __init__(self, k: Builder, raw: ir.Value, dtype: str) -> None:
        self.k, self.raw, self.dtype = k, raw, dtype
        raw.type = POINTER  # llvmlite would otherwise remember a pointee

    def __add__(self, offset: Int) -> Pointer:
        index = self.k.value(offset, "int64").raw
        raw = self.k.llvm.gep(self.raw, [index], source_etype=llvm_type(self.dtype))
        return Pointer(self.k, raw, self.dtype)

    def __getitem__(self, offset: Int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Int, value: Operand) -> None:
        (self + offset).store(self.k.value(value, self.dtype))

    def view(self, dtype: str) -> Pointer:
        return Pointer(self.k, self.raw, dtype)

    @property
    def address(self) -> Value:
        return Value(self.k, self.k.llvm.ptrtoint(self.raw, llvm_type("int64")), "int64")

    def load(self, lanes: int = 1, count: Int | None = None) -> Value:
        if count is None:
            raw = self.k.llvm.load(self.raw, typ=llvm_type(self.dtype, lanes), align=1)
            return Value(self.k, raw, self.dtype, lanes)
        return self.load_where(self.k.mask(lanes, count))

    def load_where(self, mask: Value) -> Value:
        """The other lanes are zero, and their memory is not touched."""
        return self._load_masked("load", "p0", self.raw, mask)

    def gather(self, stride: Int, lanes: int, count: Int | None = None) -> Value:
        """A vector of elements that lie `stride` apart."""
        return self.gather_where(stride, self.k.mask(lanes, lanes if count is None else count))

    def gather_where(self, stride: Int, mask: Value) -> Value:
        lanes = mask.lanes
        return self._load_masked("gather", f"v{lanes}p0", self._strided(stride, lanes), mask)

    def store(self, value: Value, count: Int | None = None) -> None:
        assert value.dtype == self.dtype, f"storing {value.dtype} as {self.dtype}"
        if count is None:
            self.k.llvm.store(value.raw, self.raw, align=1)
        elif "avx512f" in self.k.isa.features:
            name = f"llvm.masked.store.{suffix(self.dtype, value.lanes)}.p0"
            self.k.call(name, value, self, self.k.mask(value.lanes, count))
        else:
            self._store_pieces(value, self.k.value(minimum(maximum(count, 0), value.lanes)))

    def _store_pieces(self, value: Value, count: Value) -> None:
        """A piece for each bit of the count. AVX's masked store takes AMD's cores 12 cycles."""
        k, rest, lanes = self.k, self.k.variable(value), value.lanes
        for piece in (lanes >> bit for bit in range(lanes.bit_length())):
            with k.when(count & piece > 0):
                first = rest.value.shuffle(range(piece)) if piece > 1 else rest.value.lane(0)
                (self + (count & -2 * piece)).store(first)
                rest.value = rest.value.shuffle([piece % lanes + i % piece for i in range(lanes)])

    def scatter(self, value: Value, stride: Int, count: Int | None = None) -> None:
        lanes = value.lanes
        if isinstance(stride, int) and count is None:  # LLVM would compute a vector of addresses
            for lane in range(lanes):
                self[lane * stride] = value.lane(lane)
            return
        mask = self.k.mask(lanes, lanes if count is None else count)
        name = f"llvm.masked.scatter.{suffix(self.dtype, lanes)}.v{lanes}p0"
        self.k.call(name, value, self._strided(stride, lanes), mask)

    def clear(self, count: Int) -> None:
        zero, no = self.k.value(0, "int8"), self.k.value(0, "bool")
        self.k.call("llvm.memset.p0.i64", self, zero, count * item_bytes(self.dtype), no)

    def prefetch(self, to_write: bool = False, level: int = 1) -> None:
        flags = (self.k.value(flag, "int32") for flag in (int(to_write), 4 - level, 1))  # as data
        self.k.call("llvm.prefetch.p0", self, *flags)

    def load_atomic(self) -> Value:
        kind = llvm_type(self.dtype)
        raw = self.k.llvm.load_atomic(self.raw, "seq_cst", kind.width // 8, typ=kind)
        return Value(self.k, raw, self.dtype)

    def atomic(self, operation: str, value: Int) -> Value:
        """Read, modify and write as one step, and return what was read."""
        operand = self.k.value(value, self.dtype)
        return operand.like(self.k.llvm.atomic_rmw(operation, self.raw, operand.raw, "seq_cst"))

    def replace(self, expected: Value, new: Value) -> Value:
        """Atomically store `new` if memory holds `expected`, and return whether it did."""
        pair = self.k.llvm.cmpxchg(self.raw, expected.raw, new.raw, "seq_cst")
        return Value(self.k, self.k.llvm.extract_value(pair, 1), "bool")

    def _strided(self, stride: Int, lanes: int) -> ir.Value:
        step = stride * item_bytes(self.dtype)
        addresses = self.k.vector(range(lanes), "int64") * step + self.address
        return self.k.llvm.inttoptr(addresses.raw, ir.VectorType(POINTER, lanes))

    def _load_masked(self, kind: str, pointer: str, source: ir.Value, mask: Value) -> Value:
        name = f"llvm.masked.{kind}.{suffix(self.dtype, mask.lanes)}.{pointer}"
        zeros = self.k.value(0, self.dtype).splat(mask.lanes)
        return self.k.call(name, source, mask, zeros, returns=(self.dtype, mask.lanes))
