"""An operation with a generated kernel, so that TensorFlow's graphs run a plan without Python.

It is registered through the C interface for plug-ins, `tensorflow/c/ops.h` and `kernels.h`.
"""

import ctypes
import secrets
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.cpython import WORD
from tilewright.backends.cpu.direct import Direct, Run
from tilewright.backends.cpu.pool import address
from tilewright.backends.cpu.values import Int, Value
from tilewright.errors import TilewrightError
from tilewright.interop import handlers
from tilewright.interop.handlers import INVALID_ARGUMENT, NO_MEMORY, OTHER_SHAPE, words_at

_RUN = ctypes.create_string_buffer(b"run")
_DEFINITION = {
    "Attr": (b"run: int", b"Operands: list(type) >= 0", b"Results: list(type) >= 0"),
    "Input": (b"operands: Operands",),
    "Output": (b"results: Results",),
}
_IMPORTS = """
    AllocateOutput DeleteStatus DeleteTensor Dim ExpectedOutputDataType GetCode GetInput NewStatus
    NumDims OpKernelConstruction_GetAttrInt64 OpKernelContext_Failure SetStatus
    ShapeInferenceContextSetUnknownShape TensorData
"""
_INT, _MOST_AXES = ("int32", 1), 255

_in_graphs: set[Direct] = set()  # TensorFlow does not say when its last copy of a graph is gone


def applied(
    direct: Direct, operands: Sequence[Any], dtypes: Sequence[Any], stateful: bool
) -> list[Any]:
    """In the graph that is being built. The results' shapes are left unknown."""
    name = _registered(stateful)
    _in_graphs.add(direct)

    def listed(types: Sequence[Any]) -> Any:
        return tf.compat.v1.AttrValue(list={"type": [each.as_datatype_enum for each in types]})

    attributes = {
        "run": tf.compat.v1.AttrValue(i=address(direct.words)),
        "Operands": listed([x.dtype for x in operands]),
        "Results": listed(dtypes),
    }
    graph = tf.compat.v1.get_default_graph()
    return list(graph.create_op(name, list(operands), dtypes, attrs=attributes).outputs)


@cache
def _registered(stateful: bool) -> str:
    """Its name. An address is its attribute, so a graph from another process must not find it."""
    library = ctypes.CDLL(next(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*")))

    def call(name: str, *arguments: Any, returns: Any = ctypes.c_void_p) -> Any:
        function = library[f"TF_{name}"]
        function.restype = returns
        return function(*(ctypes.c_void_p(x) if isinstance(x, int) else x for x in arguments))

    imports = {
        f"TF_{name}": ctypes.cast(library[f"TF_{name}"], ctypes.c_void_p).value or 0
        for name in _IMPORTS.split()
    }
    create, compute = handlers.loaded(
        {"create": ("int64", _create), "compute": ("int64 int64", _compute)}, imports
    )
    name, status = f"Tilewright{secrets.token_hex(8)}".encode(), call("NewStatus")
    definition = call("NewOpDefinitionBuilder", name)
    for kind, parts in _DEFINITION.items():
        for part in parts:
            call(f"OpDefinitionBuilderAdd{kind}", definition, part)
    unknown = imports["TF_ShapeInferenceContextSetUnknownShape"]
    call("OpDefinitionBuilderSetShapeInferenceFunction", definition, unknown)
    call("OpDefinitionBuilderSetIsStateful", definition, int(stateful))
    call("RegisterOpDefinition", definition, status)
    kernel = call("NewKernelBuilder", name, b"CPU", create, compute, 0)
    call("RegisterKernelBuilder", name, kernel, status)
    if problem := call("Message", status, returns=ctypes.c_char_p):
        raise TilewrightError(f"TensorFlow refuses our operation: {problem.decode()}")
    return name.decode()


def _create(k: Builder, construction: Value) -> Value:
    """A kernel's state is the address of its `Run`."""
    status, run = k.call("TF_NewStatus", returns=WORD), k.stack("int64", 1)
    name = ctypes.addressof(_RUN)
    k.call("TF_OpKernelConstruction_GetAttrInt64", construction, name, run, status)
    k.call("TF_DeleteStatus", status)
    return run[0]


def _compute(k: Builder, run: Value, context: Value) -> None:
    status = k.call("TF_NewStatus", returns=WORD)
    k.outline(_run, run, context, status)
    with k.when(k.call("TF_GetCode", status, returns=_INT) > 0):
        k.call("TF_OpKernelContext_Failure", context, status)
    k.call("TF_DeleteStatus", status)


def _run(k: Builder, words: Value, context: Value, status: Value) -> None:
    def fail_if(condition: Value, fault: Int) -> None:
        with k.when(condition):
            k.call("TF_SetStatus", status, INVALID_ARGUMENT, handlers.message(k, fault))
        k.return_if(condition)

    def keep_data(slot: Value, tensor: Value) -> None:
        """The context holds the memory. What is deleted is only a handle."""
        slots[slot] = k.call("TF_TensorData", tensor, returns=WORD)
        k.call("TF_DeleteTensor", tensor)

    run = Run(words_at(k, words))
    frame, slots = run.new_frame()
    found, sizes = k.stack("int64", 1), k.stack("int64", _MOST_AXES)
    with k.loop(0, run.inputs) as number:
        k.call("TF_GetInput", context, number, found, status)
        k.return_if(k.call("TF_GetCode", status, returns=_INT) > 0)
        rank = k.call("TF_NumDims", found[0], returns=_INT).astype("int64")
        with k.loop(0, rank) as axis:
            sizes[axis] = k.call("TF_Dim", found[0], axis, returns=WORD)
        keep_data(number, found[0])
        run.kind(number).require_shape(rank, sizes, lambda holds: fail_if(~holds, OTHER_SHAPE))
    with k.loop(0, run.results) as number:
        kind = run.kind(run.inputs + number)
        dtype = k.call("TF_ExpectedOutputDataType", context, number, returns=_INT)
        described = dtype, kind.shape, kind.rank, 0  # the last is a length, which nothing reads
        tensor = k.call("TF_AllocateOutput", context, number, *described, status, returns=WORD)
        fail_if(tensor.equals(0), NO_MEMORY)
        keep_data(run.inputs + number, tensor)
    handlers.walk(run, frame, fail_if)
