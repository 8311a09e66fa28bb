"""Compiles recipes, and makes them callable from Python."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from tilewright.backends.cpu.builder import Module
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul import binding, driver
from tilewright.backends.cpu.matmul.arithmetic import Arithmetic
from tilewright.backends.cpu.matmul.job import Job
from tilewright.backends.cpu.matmul.recipe import Recipe
from tilewright.backends.cpu.native import Library
from tilewright.backends.cpu.pool import address, shared_pool

Builtin = Callable[[Any, Any, Any, Any, np.ndarray | None], np.ndarray | None]
"""`(a, b, out, bias, options)`: see `binding`."""

_METH_FASTCALL = 0x80
_SLOTS = 184, 76  # of PyArray_Empty and PyArray_Return, in the table that is NumPy's C interface
_NAME = ctypes.create_string_buffer(b"matmul")
_OBJECT, _WORD = ctypes.py_object, ctypes.c_int64


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


@cache
def _numpy_functions() -> list[int]:
    unwrap = _python_function("PyCapsule_GetPointer", ctypes.POINTER(_WORD), _OBJECT, _WORD)
    return [unwrap(_multiarray_umath._ARRAY_API, 0)[slot] for slot in _SLOTS]


def _load(
    identity: object, isa: Isa, arithmetic: Arithmetic, parameters: str, body: Callable[..., Any]
) -> Library:
    def emit(module: Module) -> None:
        module.define("entry", parameters, body)

    # The cache would not notice a change to a format or a layout from outside the package.
    parts = arithmetic.layout, arithmetic.layout.format
    is_own = all(type(part).__module__.startswith("tilewright.") for part in parts)
    return Library(identity if is_own else None, isa, ["entry"], emit, shared_pool().imports)


class _Context(np.ndarray):
    """The builtin's `self`, which keeps its code and its definition alive."""

    owns: tuple[object, ...]


def load_multiply(recipe: Recipe) -> Builtin:
    identity = "matmul", recipe, object.__basicsize__
    library = _load(
        identity,
        recipe.isa,
        recipe.arithmetic,
        "int64 int64* int64",
        partial(binding.entry, recipe),
    )
    dtypes = recipe.a, recipe.b or "uint8", recipe.c, recipe.final
    addresses = shared_pool().address, id(None), id(np.ndarray), *_numpy_functions()
    fields = *addresses, *(id(np.dtype(name)) for name in dtypes)
    context = np.array(fields, binding.Context.dtype()).view(_Context)
    method = np.array([ctypes.addressof(_NAME), library.address("entry"), _METH_FASTCALL, 0])
    context.owns = library, method
    make = _python_function("PyCFunction_NewEx", _OBJECT, _WORD, _OBJECT, _WORD)
    builtin: Builtin = make(address(method), context, 0)
    return builtin


def load_pack(
    isa: Isa, arithmetic: Arithmetic, dtype: str
) -> Callable[[np.ndarray, np.ndarray], None]:
    """A function that lays out a matrix of this type in `packed_bytes` bytes."""

    def body(k: Any, pool: Any, job: Any) -> Any:
        return driver.pack(k, arithmetic, dtype, pool, job)

    library = _load(("pack", arithmetic, dtype), isa, arithmetic, "int64* int64*", body)

    def pack(b: np.ndarray, out: np.ndarray) -> None:
        job = np.zeros((), Job.dtype())
        job["k"], job["n"] = b.shape
        job["b"], job["c"] = (address(b), *b.strides, 0), (address(out), 0, 0, 0)
        call = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)(library.address("entry"))
        if call(shared_pool().address, address(job)):
            raise MemoryError("no memory to pack a matrix")

    return pack
