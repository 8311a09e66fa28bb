"""TensorFlow calls out through an operation of ours, and differentiates through `custom_gradient`.

In a graph, a size may be unknown. The function is then traced at a trial size, to learn the types
of its results, and `numpy_function` prepares it again for the real sizes when it runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tilewright.errors import InputError, ShapeError
from tilewright.interop import tensorflow_op
from tilewright.interop.bridge import Bridge, Call, chosen, is_float, named_sizes, spread
from tilewright.lang import trees

TRIAL_SIZE = 24

Prepare = Callable[[Sequence[Any]], Call]
"""Gives the call for some arrays."""


def bridged(function: Callable[..., Any]) -> Callable[..., Any]:
    variables = tf.Variable, type(tf.keras.Variable(0.0))
    bridge = Bridge(function, (tf.Tensor, *variables))

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        skeleton, leaves = bridge.flatten(args, kwargs)
        tensors = list(map(tf.convert_to_tensor, leaves))
        if any(x.shape.rank is None for x in tensors):
            raise InputError(f"{bridge.name}: a tensor's rank is unknown: use tf.ensure_shape")
        dtypes = [x.dtype.name for x in tensors]

        def prepare(operands: Sequence[Any]) -> Call:
            shapes = (tuple([TRIAL_SIZE if n is None else n for n in x.shape]) for x in operands)
            return bridge.call(skeleton, tuple(zip(shapes, dtypes, strict=False)))

        try:
            call = prepare(tensors)
        except ShapeError as error:
            if not all(x.shape.is_fully_defined() for x in tensors):
                error.add_note(f"Unknown sizes were tried as {TRIAL_SIZE}: use tf.ensure_shape.")
            raise
        return trees.unflatten(call.skeleton, iter(_applied(call, prepare, tensors)))

    return tf.autograph.experimental.do_not_convert(wrapper)  # type: ignore[no-any-return]


def _applied(call: Call, prepare: Prepare, tensors: Sequence[Any]) -> Any:
    def differentiable(*operands: Any) -> Any:
        def backward(*gradients: Any) -> Any:
            wanted = tuple(is_float(dtype) for _, dtype in call.operands)
            given = tuple(
                g is not None and is_float(dtype)
                for g, (_, dtype) in zip(gradients, call.results, strict=True)
            )
            found = _applied(
                call.pullback(wanted, given),
                lambda arrays: prepare(arrays).pullback(wanted, given),
                [*operands, *map(tf.convert_to_tensor, chosen(gradients, given))],
            )
            return spread(found, wanted)

        return _run(call, prepare, operands), backward

    return tf.custom_gradient(differentiable)(*tensors)


def _run(call: Call, prepare: Prepare, operands: Sequence[Any]) -> list[Any]:
    if tf.executing_eagerly():
        return list(map(tf.convert_to_tensor, call.on_arrays(*operands)))
    dtypes = [tf.as_dtype(dtype) for _, dtype in call.results]
    # An array that it closes over may change, so TensorFlow must not compute it ahead of time.
    stateful = any(node.op == "constant" for node in call.executable.plan.graph.nodes)
    if all(x.shape.is_fully_defined() for x in operands) and (direct := call.direct()):
        results = tensorflow_op.applied(direct, operands, dtypes, stateful)
    else:
        results = tf.numpy_function(
            lambda *arrays: prepare(arrays).on_arrays(*arrays), operands, dtypes, stateful=stateful
        )
        results = tf.nest.flatten(results)
    # A size that was compiled in may have shaped the results in any way.
    types = [node.type for node in call.executable.plan.graph.inputs]
    sizes = named_sizes(types, [x.shape for x in operands])
    is_certain = all(
        size is not None or isinstance(name, str)
        for kind, x in zip(types, operands, strict=True)
        for name, size in zip(kind.shape, x.shape, strict=True)
    )
    for result, kind in zip(results, call.named_results, strict=True):
        shape = [sizes[size] if isinstance(size, str) else size for size in kind.shape]
        result.set_shape(shape if is_certain else [None] * len(shape))
    return list(results)
