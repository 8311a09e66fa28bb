"""What the generated functions that JAX and TensorFlow call have in common."""

import ctypes
from collections.abc import Callable, Mapping

import numpy as np

from tilewright.backends.cpu.builder import Builder, Module
from tilewright.backends.cpu.direct import Run
from tilewright.backends.cpu.frame import STATUS
from tilewright.backends.cpu.isa import PORTABLE
from tilewright.backends.cpu.native import Library
from tilewright.backends.cpu.pool import address, shared_pool
from tilewright.backends.cpu.values import Int, Pointer, Value
from tilewright.backends.faults import MESSAGES

INVALID_ARGUMENT = 3  # in both frameworks' codes for errors
OTHER_SHAPE, NO_MEMORY = 0, max(MESSAGES) + 1
_TEXTS = {
    OTHER_SHAPE: "the function was traced for other arrays, or in another process",
    **MESSAGES,
    NO_MEMORY: "no memory for the function's values",
}
_BUFFERS = [ctypes.create_string_buffer(_TEXTS[number].encode()) for number in range(len(_TEXTS))]
_ADDRESSES = np.array(list(map(ctypes.addressof, _BUFFERS)))


def loaded(
    functions: Mapping[str, tuple[str, Callable[..., Int | None]]],
    imports: Mapping[str, int] | None = None,
) -> list[int]:
    """The addresses of functions with these parameters and bodies. They stay for good."""

    def emit(module: Module) -> None:
        for name, (parameters, body) in functions.items():
            module.define(name, parameters, body)

    library = Library(None, PORTABLE, functions, emit, {**shared_pool().imports, **(imports or {})})
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return list(map(library.address, functions))


def words_at(k: Builder, place: Int) -> Pointer:
    return k.pointer(k.value(place), "int64")


def message(k: Builder, fault: Int) -> Value:
    """The address of its text."""
    return words_at(k, address(_ADDRESSES))[fault]


def walk(run: Run, frame: Pointer, fail_if: Callable[[Value, Int], None]) -> None:
    fail_if(run.walk(words_at(frame.k, shared_pool().address), frame), NO_MEMORY)
    fail_if(frame[STATUS] > 0, frame[STATUS])
