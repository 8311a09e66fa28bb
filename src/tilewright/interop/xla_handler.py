"""A generated handler for XLA's foreign function interface, so that JAX runs a plan without Python.

The records are the structures of `xla/ffi/api/c_api.h`, as far as they are used.
"""

import ctypes
import weakref
from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.direct import Direct, Run
from tilewright.backends.cpu.pool import address
from tilewright.backends.cpu.record import Record
from tilewright.backends.cpu.values import Int, Pointer, Value
from tilewright.hardware.memory import lazy_zeros
from tilewright.interop import handlers

MAJOR_VERSION = 0  # of the interface; another would have other structures
_METADATA = 1  # a kind of extension
_RUNS, _numbers = lazy_zeros(64 << 20, huge_pages=False).view(np.int64), count()


class _Header(Record):
    size_in_bytes: Value
    extension: Value


class _Version(Record):
    header: _Header
    numbers: Value  # major and minor, in 32 bits each


class _Api(Record):
    header: _Header
    version: _Version
    internal: Value
    create_error: Value


class _List(Record):
    header: _Header
    count: Value
    types: Value
    items: Value


class _CallFrame(Record):
    header: _Header
    api: Value
    context: Value
    stage: Value
    operands: _List
    results: _List
    attribute_names: _List
    attributes: Value


class _Buffer(Record):
    header: _Header
    item_type: Value
    data: Value
    rank: Value
    sizes: Value


class _Extension(Record):
    size_in_bytes: Value
    kind: Value
    next: Value
    metadata: Value


class _Metadata(Record):
    size_in_bytes: Value
    version: _Version


class _Error(Record):
    header: _Header
    message: Value
    code: Value


def enrol(direct: Direct) -> np.int64:
    """The handler's only attribute: a number that stands for the program as long as that lives.

    An address would differ in each process, and so defeat JAX's cache of compiled functions.
    """
    _RUNS[number := next(_numbers)] = address(direct.words)
    weakref.finalize(direct, _RUNS.__setitem__, number, 0).atexit = False
    return np.int64(number)


def handler() -> Callable[[], None]:
    (handle,) = handlers.loaded({"handle": ("int64*", _handle)})
    return ctypes.CFUNCTYPE(None)(handle)


def _handle(k: Builder, words: Pointer) -> None:
    at, call = partial(handlers.words_at, k), _CallFrame(words)
    api = _Api(at(call.api))
    with k.when(call.header.extension > 0):
        extension = _Extension(at(call.header.extension))
        with k.when(is_question := extension.kind.astype("int32").equals(_METADATA)):
            # Minor versions only add to what is used here, so it speaks whichever XLA does.
            numbers = api.version.numbers & -(1 << 32) | MAJOR_VERSION
            _Metadata(at(extension.metadata)).version.set(numbers=numbers)
        k.return_if(is_question)

    enrolled = at(at(at(call.attributes)[0])[1])[0]  # a scalar's address follows its type
    run = Run(at(at(address(_RUNS))[enrolled]))

    def fail_if(condition: Value, fault: Int) -> None:
        with k.when(condition):
            error = _Error.on_stack(k)
            error.header.set(size_in_bytes=8 * _Error.size())
            error.set(message=handlers.message(k, fault), code=handlers.INVALID_ARGUMENT)
            k.return_if(condition, k.call_address(api.create_error, error.words))

    def require(condition: Value) -> None:
        fail_if(~condition, handlers.OTHER_SHAPE)

    require(run.words.address > 0)
    frame, slots = run.new_frame()
    require(call.operands.count.equals(run.inputs) & call.results.count.equals(run.results))
    for buffers, first in ((call.operands, 0), (call.results, run.inputs)):
        with k.loop(0, buffers.count) as number:
            buffer = _Buffer(at(at(buffers.items)[number]))
            run.kind(first + number).require_shape(buffer.rank, at(buffer.sizes), require)
            slots[first + number] = buffer.data
    handlers.walk(run, frame, fail_if)
