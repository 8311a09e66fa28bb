"""JAX calls out through a native handler or a callback, and differentiates through `custom_vjp`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tilewright.interop import xla_handler
from tilewright.interop.bridge import Bridge, Call, chosen, is_float, spread
from tilewright.lang import trees
from tilewright.lang.tracing import KEPT_PROGRAMS

_TARGET = "tilewright"
jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(xla_handler.handler()))
_native = Primitive(_TARGET)
_native.multiple_results = True
_native.def_impl(lambda *x, call: list(map(jax.numpy.asarray, call.on_arrays(*x))))
_native.def_abstract_eval(lambda *_, call: [jax.core.ShapedArray(*kind) for kind in call.results])


def _lower(context: Any, *operands: Any, call: Call) -> Any:
    """As `ffi_call` would, but that could not make XLA's executable keep the program alive."""
    direct = call.direct()
    assert direct
    context.module_context.add_host_callback(lambda: direct)  # never called, only held
    return jax.ffi.ffi_lowering(_TARGET)(context, *operands, run=xla_handler.enrol(direct))


mlir.register_lowering(_native, _lower)


def bridged(function: Callable[..., Any]) -> Callable[..., Any]:
    bridge = Bridge(function, (jax.Array,))

    @functools.lru_cache(KEPT_PROGRAMS)  # JAX compiles anew for each function that it has not seen
    def in_jax(call: Call) -> Callable[..., Any]:
        results = [jax.ShapeDtypeStruct(*kind) for kind in call.results]

        in_python = functools.partial(
            jax.pure_callback, call.on_arrays, results, vmap_method="sequential"
        )
        natively = sequential_vmap(lambda *operands: _native.bind(*operands, call=call))

        def run(*operands: Any) -> Any:
            on_cpu = natively if call.direct() else in_python
            return jax.lax.platform_dependent(*operands, cpu=on_cpu, default=in_python)

        def forward(*operands: Any) -> Any:
            values = [each.value for each in operands]
            # What is saved is a tree of arrays, so the choice is recorded in the tree's form.
            return differentiable(*values), (
                values,
                [() if x.perturbed else None for x in operands],
            )

        def backward(saved: Any, gradients: Any) -> Any:
            wanted = tuple(
                mark is not None and is_float(dtype)
                for mark, (_, dtype) in zip(saved[1], call.operands, strict=True)
            )
            given = tuple(
                not isinstance(g, SymbolicZero) and is_float(dtype)
                for g, (_, dtype) in zip(gradients, call.results, strict=True)
            )
            pullback = in_jax(call.pullback(wanted, given))
            return spread(pullback(*saved[0], *chosen(gradients, given)), wanted)

        differentiable = jax.custom_vjp(run)
        differentiable.defvjp(forward, backward, symbolic_zeros=True)
        return jax.jit(differentiable)  # type: ignore[no-any-return]

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        skeleton, leaves = bridge.flatten(args, kwargs)
        arrays = [x if isinstance(x, jax.Array) else jax.numpy.asarray(x) for x in leaves]
        kinds = tuple([(x.shape, x.dtype) for x in arrays])
        call = bridge.call(skeleton, kinds, has_int64=jax.config.jax_enable_x64)
        return trees.unflatten(call.skeleton, iter(in_jax(call)(*arrays)))

    return wrapper
