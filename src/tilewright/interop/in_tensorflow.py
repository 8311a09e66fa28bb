"""TensorFlow calls out through an operation of ours, and differentiates through `custom_gradient`.

In a graph, a size may be unknown. The function is then traced at a trial size, to learn the types
of its results, and `numpy_function` prepares it again for the real sizes when it runs.
"""

import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tilewright.errors import InputError
from tilewright.interop import tensorflow_op
from tilewright.interop.bridge import Bridge, Call, chosen, is_float, named_sizes, spread
from tilewright.lang import trees

TRIAL_SIZE = 24

Shapes = Sequence[tuple[Any, ...]]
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
        dtypes, shapes = [x.dtype.name for x in tensors], [tuple(x.shape) for x in tensors]
        unknown = tuple(
            (number, axis)
            for number, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if size is None
        )

        def call_for(shapes: Shapes) -> Call:
            return bridge.call(skeleton, tuple(zip(shapes, dtypes, strict=False)), varying=unknown)

        def prepare(arrays: Sequence[Any]) -> Call:
            if (real := call_for([x.shape for x in arrays])).skeleton != call.skeleton:
                raise _varies(bridge.name, "Python numbers or keys")
            return real

        call = _on_trial(call_for, shapes) if unknown else call_for(shapes)
        return trees.unflatten(call.skeleton, iter(_applied(call, prepare, tensors)))

    return tf.autograph.experimental.do_not_convert(wrapper)  # type: ignore[no-any-return]


def _on_trial(call_for: Callable[[Shapes], Call], shapes: Shapes) -> Call:
    """An unknown size may have to equal a known one, so those are tried too."""
    errors, known = [], (size for shape in shapes for size in shape if size is not None)
    for trial in dict.fromkeys([TRIAL_SIZE, *known]):
        try:
            return call_for([tuple(trial if n is None else n for n in each) for each in shapes])
        except InputError as error:
            errors.append(error)
    # Not as a note, which AutoGraph would drop.
    errors[0].args = (
        f"{errors[0]} (unknown sizes were tried as {TRIAL_SIZE}: use tf.ensure_shape)",
    )
    raise errors[0]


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
                # The operands may belong to the forward pass's graph, and must enter this one.
                [*map(tf.identity, operands), *map(tf.convert_to_tensor, chosen(gradients, given))],
            )
            return spread(found, wanted)

        return _run(call, prepare, operands), backward

    return tf.custom_gradient(differentiable)(*tensors)


def _run(call: Call, prepare: Prepare, operands: Sequence[Any]) -> list[Any]:
    if tf.executing_eagerly():
        return list(map(tf.convert_to_tensor, call.on_arrays(*operands)))
    dtypes, shapes = [tf.as_dtype(dtype) for _, dtype in call.results], _shapes(call, operands)
    # An array that it closes over may change, so TensorFlow must not compute it ahead of time.
    stateful = any(node.op == "constant" for node in call.executable.plan.graph.nodes)
    if all(x.shape.is_fully_defined() for x in operands) and (direct := call.direct()):
        results = tensorflow_op.applied(direct, operands, dtypes, stateful)
    else:
        # A graph knows Python's functions by number, which another process gives to others.
        name, token = call.operation.name, secrets.randbits(63)

        def in_python(given: Any, *arrays: Any) -> list[Any]:
            if given != token:
                raise InputError("this graph was saved by another process, without our kernels")
            results = prepare(arrays).on_arrays(*arrays)
            if not all(s.is_compatible_with(x.shape) for s, x in zip(shapes, results, strict=True)):
                raise _varies(name, "shapes")
            return results

        inputs = [tf.constant(token, tf.int64), *operands]
        results = tf.nest.flatten(tf.numpy_function(in_python, inputs, dtypes, stateful=stateful))
    for result, shape in zip(results, shapes, strict=True):
        result.set_shape(shape)
    return list(results)


def _shapes(call: Call, operands: Sequence[Any]) -> list[Any]:
    """Of the results. An unknown size that was compiled in may have shaped them in any way."""
    types = [node.type for node in call.executable.plan.graph.inputs]
    sizes: dict[Any, Any] = named_sizes(types, [x.shape for x in operands])
    is_certain = all(
        size is not None or isinstance(name, str)
        for kind, x in zip(types, operands, strict=True)
        for name, size in zip(kind.shape, x.shape, strict=True)
    )
    return [
        tf.TensorShape([sizes.get(size, size) if is_certain else None for size in kind.shape])
        for kind in call.named_results
    ]


def _varies(name: str, what: str) -> InputError:
    return InputError(
        f"{name}: the {what} in its result depend on a size that the graph leaves unknown: "
        "give that size with tf.ensure_shape, or use tf.shape outside the function"
    )
