"""How a kernel finds its sizes and buffers when it runs.

A call has one frame of 64-bit words: a status, the thread count, the named sizes, and the base
addresses (arena, inputs, results, constants). A step of the plan lists its buffers as pairs of a
frame slot and an offset, so the table of steps stays valid when addresses change.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tilewright.backends.cpu.builder import CACHE_LINE, Argument, Builder
from tilewright.backends.cpu.values import Int, Pointer, Value
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.strides import dense_strides, extents, offset_at, view_of
from tilewright.ir.graph import Node
from tilewright.ir.ops import Kind
from tilewright.ir.types import ITEM_BYTES

if TYPE_CHECKING:
    from tilewright.backends.cpu.isa import Isa

STATUS, THREADS, FIRST_SIZE = range(3)

Sizes = Mapping[str, Int]


def product(numbers: Sequence[Int]) -> Int:
    return math.prod(numbers)


class Strided(NamedTuple):
    pointer: Pointer
    strides: list[Int]

    def at(self, *index: Int) -> Pointer:
        offset: Int = offset_at(index, self.strides)
        return self.pointer + offset


class Frame:
    """One kernel's view of the frame, inside a generated function."""

    def __init__(
        self, k: Builder, kernel: Kernel, size_names: list[str], words: Pointer, buffers: Pointer
    ) -> None:
        self.k, self.kernel, self.words = k, kernel, words
        self._buffers = buffers
        self.threads = words[THREADS]
        self.sizes: Sizes = {name: words[FIRST_SIZE + i] for i, name in enumerate(size_names)}

        def buffer(index: int, dtype: str) -> Pointer:
            held = "int8" if dtype == "bool" else dtype
            return k.pointer(words[buffers[2 * index]] + buffers[2 * index + 1], held)

        self.workspace = buffer(0, "int8")
        self.out = buffer(1, kernel.root.type.dtype)
        self.stored = {node: buffer(2 + i, node.type.dtype) for i, node in enumerate(kernel.reads)}
        extras = enumerate(kernel.extras, 2 + len(kernel.reads))
        self.outs = {kernel.root: self.out} | {n: buffer(i, n.type.dtype) for i, n in extras}

    def shape(self, node: Node) -> list[Int]:
        return extents(node.type.shape, self.sizes)

    def subroutine(self, body: Callable[..., None], parameters: str, *arguments: Argument) -> None:
        """Call `body(frame, *arguments)` as a function, so that its code is emitted only once."""

        def subroutine(k: Builder, words: Pointer, buffers: Pointer, *rest: Argument) -> None:
            body(Frame(k, self.kernel, list(self.sizes), words, buffers), *rest)

        name = self.k.module.shared(body, f"int64* int64* {parameters}", subroutine)
        self.k.call(name, self.words, self._buffers, *arguments)

    def check_index(self, index: Value, size: Int, status: int) -> Value:
        """Return the index as int64, or abandon the whole call if it is outside 0 to size."""
        index = index.astype("int64")
        outside = (index < 0) | (index >= size)
        with self.k.when(outside):
            (self.words + STATUS).atomic("xchg", status)
        self.k.return_if(outside)
        return index

    def prefetch_result(self, offset: Value, length: Int, level: int = 1) -> None:
        """A product's result and residual come in short pieces, often from another core's cache."""
        root, factors = self.kernel.root.type, self.kernel.products[0].operands
        alike = [p for node, p in self.stored.items() if node.type == root and node not in factors]

        def fetch(column: Int) -> None:
            for pointer in (self.out, *alike):
                (pointer + offset + column).prefetch(pointer is self.out, level)

        step = CACHE_LINE // ITEM_BYTES[root.dtype]
        if isinstance(length, int) and length <= 8 * step:
            for column in range(0, length, step):
                fetch(column)
        else:
            with self.k.loop(0, length, step) as at:
                fetch(at)

    def contiguous(self, pointer: Pointer, node: Node) -> Strided:
        return Strided(pointer, dense_strides(self.shape(node)))

    def literal(self, node: Node) -> Value:
        if node.op == "size":
            return self.k.value(self.sizes[node.attributes["name"]]).astype("float32")
        return self.k.value(node.attributes["value"], node.type.dtype)

    def memory(self, node: Node) -> Strided:
        """Where a stored value or a literal, or a view of one, lies."""
        base, offset, strides = view_of(node, self.sizes)
        return Strided(self.start(base) + offset, strides)

    def start(self, base: Node) -> Pointer:
        if base.kind is not Kind.LITERAL:
            return self.stored[base]
        slot = self.k.stack(base.type.dtype, 1)
        slot.store(self.literal(base))
        return slot


class Tile(NamedTuple):
    """One claim on a stage's work."""

    number: Value
    thread: Value
    is_first: Value  # whether this thread has run no other tile of the stage


class Stage(NamedTuple):
    """Tiles that may run in any order. A stage starts when the one before it has finished."""

    tiles: Callable[[Frame], Int]
    emit: Callable[[Frame, Tile], None]


class Template(ABC):
    """Generates one kind of kernel."""

    def __init__(self, kernel: Kernel, isa: Isa) -> None:
        self.kernel, self.isa = kernel, isa

    @abstractmethod
    def stages(self) -> list[Stage]: ...

    def workspace(self, sizes: Sizes, threads: int) -> Int:
        """Bytes of scratch memory. It must never shrink as a size grows."""
        return 0
