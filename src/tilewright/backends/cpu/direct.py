"""Ways into a plan from native code, for calls that need nothing else of Python."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from tilewright.backends.cpu import cpython, walker
from tilewright.backends.cpu.builder import Builder, Module
from tilewright.backends.cpu.cpython import WORD, Array, Objects
from tilewright.backends.cpu.frame import STATUS, THREADS
from tilewright.backends.cpu.isa import PORTABLE
from tilewright.backends.cpu.native import Library
from tilewright.backends.cpu.pool import address, shared_pool
from tilewright.backends.cpu.record import Record
from tilewright.backends.cpu.values import Int, Pointer, Value

FRAME_WORDS = 1024  # the most, since the frame lies on the stack
_DECLINED = -1

Shortcut = Callable[..., list[np.ndarray] | None]
"""Takes a pool's address first. After a fault it gives None, and the usual way explains that."""


class Kind(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...] = ()  # unless it is contiguous


class Run(Record):
    """A plan at certain sizes. A `_Kind` follows for each input, and then for each result."""

    steps: Value
    step_count: Value
    frame: Value
    frame_words: Value
    arena_slot: Value  # the inputs' slots follow, and then the results'
    arena_bytes: Value
    inputs: Value
    results: Value
    takes_log: Value  # whether a profiler's log comes before the arrays

    def kind(self, number: Value) -> _Kind:
        return _Kind(self.words + self.size() + number * _Kind.size())

    def new_frame(self) -> tuple[Pointer, Pointer]:
        """And its slots for the addresses of the inputs and results."""
        frame = self.words.k.stack("int64", FRAME_WORDS)
        frame.k.call("memcpy", frame, self.frame, 8 * self.frame_words, returns=WORD)
        return frame, frame + self.arena_slot + 1

    def walk(self, pool: Pointer, frame: Pointer, log: Int = 0) -> Value:
        """Whether there was no memory for it."""
        plan = self.steps, self.step_count, frame, self.arena_slot, self.arena_bytes
        return frame.k.call(walker.RUN, pool, *plan, log | walker.FLUSH_DENORMALS, returns=WORD) > 0


class _Kind(Record):
    item_type: Value
    rank: Value
    shape: Value
    strides: Value  # or 0 for a contiguous array

    def require_shape(self, rank: Value, sizes: Pointer, require: Callable[[Value], None]) -> None:
        require(rank.equals(self.rank))
        with rank.k.loop(0, rank) as axis:
            require(sizes[axis].equals(rank.k.pointer(self.shape, "int64")[axis]))

    def require_array(self, array: Array, require: Callable[[Value], None]) -> None:
        k, is_strided = array.k, self.strides > 0
        require(array.dtype.equals(self.item_type) & (array.is_contiguous | is_strided))
        self.require_shape(array.rank, array.sizes, require)
        with k.loop(0, is_strided.select(array.rank, 0)) as axis:
            require(array.strides[axis].equals(k.pointer(self.strides, "int64")[axis]))


class Direct:
    def __init__(
        self,
        steps: np.ndarray,
        frame: np.ndarray,
        arena: tuple[int, int],
        inputs: Sequence[Kind],
        results: Sequence[Kind],
        owner: object,
    ) -> None:
        """`arena` is its slot and its bytes. `owner` holds what the steps and frame point to."""
        self._arguments = steps, frame, arena, inputs, results, owner
        self._owned = [*self._arguments]
        words = [address(steps), len(steps), address(frame), len(frame), *arena]
        words += len(inputs), len(results), 0
        for shape, dtype, strides in (*inputs, *results):
            self._owned.append(axes := np.array([*shape, *strides], np.int64))
            strides_address = address(axes[len(shape) :]) if strides else 0
            words += id(dtype), len(shape), address(axes), strides_address
        self.words = np.array(words, np.int64)  # a `Run`

    def taking(self, views: Sequence[np.ndarray | None]) -> Direct:
        """In the place of some inputs, it takes views like these, which start where they do."""
        steps, frame, arena, inputs, results, owner = self._arguments
        kinds = [
            kind if view is None else Kind(view.shape, kind.dtype, view.strides)
            for kind, view in zip(inputs, views, strict=True)
        ]
        return Direct(steps, frame, arena, kinds, results, owner)

    @cached_property
    def on_arrays(self) -> Shortcut:
        """From inputs to new results. It takes only plain arrays of their kinds."""
        return self._builtin(_on_arrays, self.words)

    @cached_property
    def logged(self) -> Shortcut:
        """The same, with a profiler's log before the inputs."""
        words = self.words.copy()
        words[Run.index("takes_log")] = 1
        return self._builtin(_on_arrays, words)

    @cached_property
    def at(self) -> Shortcut:
        """On the addresses of the inputs and then of the results, which it takes on trust."""
        return self._builtin(_at, self.words)

    def _builtin(self, body: Callable[..., Value], words: np.ndarray) -> Shortcut:
        made: Shortcut = cpython.builtin(_library(body), words.tolist(), self._owned)
        return made


@cache
def _library(body: Callable[..., Value]) -> Library:
    def emit(module: Module) -> None:
        module.define(cpython.ENTRY, cpython.PARAMETERS, partial(_entry, body))

    identity = "direct", body.__name__, object.__basicsize__
    return Library(identity, PORTABLE, [cpython.ENTRY], emit, shared_pool().imports)


def _entry(
    body: Callable[..., Value], k: Builder, own: Value, arguments: Pointer, count: Value
) -> Value:
    """`body` gives a new list, or 0 with an exception set, or _DECLINED."""
    objects = Objects(Array(k, own).words)
    pool = k.pointer(k.call("PyLong_AsVoidPtr", arguments[0], returns=WORD), "int64")
    results = k.outline(body, objects.words, pool, arguments + 1, count - 1)
    with k.when(results.equals(_DECLINED)):
        k.call("Py_IncRef", objects.none)
    return results.equals(_DECLINED).select(objects.none, results)


def _has_failed(run: Run, pool: Pointer, frame: Pointer, log: Int = 0) -> Value:
    state = frame.k.call("PyEval_SaveThread", returns=WORD)
    lacks_memory = run.walk(pool, frame, log)
    frame.k.call("PyEval_RestoreThread", state)
    return lacks_memory | (frame[STATUS] > 0)


def _at(k: Builder, words: Pointer, pool: Pointer, addresses: Pointer, count: Value) -> Value:
    run = Run(words + Objects.size())
    frame, slots = run.new_frame()
    k.return_if(~count.equals(run.inputs + run.results), _DECLINED)
    with k.loop(0, count) as number:
        slots[number] = k.call("PyLong_AsVoidPtr", addresses[number], returns=WORD)
    k.return_if(_has_failed(run, pool, frame), _DECLINED)
    return k.call("PyList_New", 0, returns=WORD)


def _on_arrays(k: Builder, words: Pointer, pool: Pointer, arrays: Pointer, count: Value) -> Value:
    objects, run, log = Objects(words), Run(words + Objects.size()), k.variable(0)
    with k.when(run.takes_log > 0):
        log.value = Array(k, arrays[0]).data
    arrays, count = arrays + run.takes_log, count - run.takes_log
    frame, slots = run.new_frame()

    def require(condition: Value) -> None:
        k.return_if(~condition, _DECLINED)

    require(count.equals(run.inputs) & pool[walker.THREAD_COUNT].equals(frame[THREADS]))
    with k.loop(0, count) as number:
        require(objects.is_array(arrays[number]))
        run.kind(number).require_array(array := Array(k, arrays[number]), require)
        slots[number] = array.data

    results = k.call("PyList_New", run.results, returns=WORD)
    k.return_if(results.equals(0))

    def abandon_if(condition: Value, outcome: int) -> None:
        with k.when(condition):
            k.call("Py_DecRef", results)
        k.return_if(condition, outcome)

    with k.loop(0, run.results) as number:
        kind = run.kind(count + number)
        made = objects.new_array(kind.rank, k.pointer(kind.shape, "int64"), kind.item_type)
        abandon_if(made.equals(0), 0)
        k.call("PyList_SetItem", results, number, made, returns=("int32", 1))
        slots[count + number] = Array(k, made).data
    abandon_if(_has_failed(run, pool, frame, log.value), _DECLINED)
    return results
