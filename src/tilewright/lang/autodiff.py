"""`grad`, and the ways to steer it: custom gradients, recomputation, and reusing memory."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.backends.devices import is_tensor
from tilewright.errors import InputError, ShapeError
from tilewright.ir.graph import apply, next_serial
from tilewright.ir.ops import Kind
from tilewright.ir.types import same_shape
from tilewright.lang import trees
from tilewright.lang.backward import backward, fresh, is_real, region
from tilewright.lang.functions import asarray, astype, real
from tilewright.lang.rules import Gradients, Rule, apart
from tilewright.lang.shapes import ones_like, zeros_like
from tilewright.lang.tensor import Operand, Tensor, constants, to_node
from tilewright.lang.tracing import Jitted, jit

Function = Callable[..., Any]


def tensors_of(tree: Any) -> tuple[Any, list[Tensor]]:
    """Its skeleton, and its leaves."""
    leaves: list[Any] = []
    kinds = Tensor, np.ndarray, np.floating, float
    skeleton = trees.flatten(tree, lambda x: isinstance(x, kinds) or is_tensor(x), leaves)
    return skeleton, list(map(asarray, leaves))


def _compiled(function: Function, like: Function) -> Jitted:
    """With the other's parameters and named sizes."""
    functools.update_wrapper(function, like, updated=())
    return (like if isinstance(like, Jitted) else jit(function)).around(
        function, keeps_result=False
    )


def value_and_grad(
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Jitted:
    """A function that gives the result, a single number, and its gradient by some arguments.

    An argument may be a tree, such as a module, and its gradient is then one of the same form.
    With `has_aux` the result is a pair, and only its first half is differentiated.
    """
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if len(set(numbers)) < len(numbers) or not all(0 <= n < len(args) for n in numbers):
            raise InputError(f"grad: argnums is {argnums}, for {len(args)} positional arguments")
        skeleton, leaves = tensors_of([args[number] for number in numbers])
        if not any(is_real(leaf.node) for leaf in leaves):
            raise InputError(f"grad: argument {argnums} has no floats; write 1.0 in place of 1")
        start, sources = next_serial(), [fresh(leaf.node) for leaf in leaves]
        given = dict(zip(numbers, trees.unflatten(skeleton, map(Tensor, sources)), strict=True))
        result = function(*(given.get(n, arg) for n, arg in enumerate(args)), **kwargs)
        if has_aux != isinstance(result, tuple | list):
            raise InputError(
                "grad: has_aux=True is for, and only for, a function that gives a pair"
            )
        value = result[0] if has_aux else result
        value = asarray(float(value) if type(value) is int else value)  # as a sum of no terms is
        if value.ndim or not is_real(value.node):
            raise ShapeError(f"grad: the result is {value.node.type}, not one float; use tw.sum")
        seed = [(value.node, ones_like(real(value)))]
        found = backward(seed, list(filter(is_real, sources)), start)
        totals = dict(zip(filter(is_real, sources), found, strict=True))
        gradients = (
            zeros_like(Tensor(source))
            if (g := totals.get(source)) is None
            else astype(g, source.type.dtype)
            for source in sources
        )
        tree = trees.unflatten(trees.with_zeros(skeleton), gradients)
        return result, tree[0] if isinstance(argnums, int) else tuple(tree)

    return _compiled(differentiated, function)


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Jitted:
    """As `value_and_grad`, with only the gradient; or with `has_aux`, it and the second half."""
    both = value_and_grad(function, argnums, has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return _compiled(gradient, function)


def custom_gradient(function: Function) -> Function:
    """For a function that returns its result, and a function of the result's gradient.

    That gives each positional argument's gradient: in a tuple, unless there is one. None is zero.
    """
    name = getattr(function, "__name__", "function")

    def customized(*args: Any, **kwargs: Any) -> Any:
        split, start = list(map(tensors_of, args)), next_serial()
        own = [[fresh(leaf.node) for leaf in leaves] for _, leaves in split]
        given = (trees.unflatten(s, map(Tensor, n)) for (s, _), n in zip(split, own, strict=True))
        pair = function(*given, **kwargs)
        if not (isinstance(pair, tuple) and len(pair) == 2 and callable(pair[1])):
            raise InputError(f"{name} must return its result, and a function for its gradient")
        result, rule = pair
        skeleton, results = tensors_of(result)
        inputs = [leaf.node for _, leaves in split for leaf in leaves]
        declared = {node for nodes in own for node in nodes}
        inner, _ = region((each.node for each in results), start)
        outside = [p for n in inner if n not in declared for p in n.operands if p.serial < start]

        def run(gradients: Gradients, wanted: list[bool]) -> Gradients:
            if any(wanted[len(inputs) :]):
                raise InputError(
                    f"{name} has a custom gradient, so pass it by position all that needs one"
                )
            filled = (
                zeros_like(r) if g is None else g for r, g in zip(results, gradients, strict=True)
            )
            returned = rule(trees.unflatten(skeleton, filled))
            returned = [returned] if len(args) == 1 else returned
            if not isinstance(returned, tuple | list) or len(returned) != len(args):
                raise InputError(f"{name}: the gradient must be a tuple of {len(args)}")
            return [g for pair in zip(split, returned, strict=True) for g in _checked(name, *pair)]

        return trees.unflatten(skeleton, iter(Rule(inputs + outside, run).attach(*results)))

    return _compiled(customized, function)


def _checked(name: str, argument: tuple[Any, list[Tensor]], gradient: Any) -> Gradients:
    if gradient is None:
        return [None] * len(argument[1])
    own, wanted = (
        [x.node.type.shape for x in each[1]] for each in (tensors_of(gradient), argument)
    )
    if len(own) != len(wanted) or not all(map(same_shape, own, wanted, strict=True)):
        raise ShapeError(f"{name}: a gradient has the shapes {own}, but its argument has {wanted}")
    return list(map(real, tensors_of(gradient)[1]))


def checkpoint(function: Function) -> Function:
    """The same function, but gradients compute its inner values again, and so do not keep them."""
    if isinstance(function, trees.Structure):
        from tilewright.lang.nn import Checkpointed

        return Checkpointed(function)

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if constants.get(None) is None:
            return function(*args, **kwargs)
        # A second run must see the same settings, such as dropout's seeds, and change no module.
        context, start = contextvars.copy_context(), next_serial()
        same_args, same_kwargs = trees.replace((args, kwargs), Tensor, lambda x: x)
        skeleton, results = tensors_of(function(*args, **kwargs))
        _, inputs = region((each.node for each in results), start)

        def run(gradients: Gradients, wanted: list[bool]) -> Gradients:
            restart = next_serial()
            again = apart(
                restart,
                lambda: tensors_of(context.copy().run(function, *same_args, **same_kwargs))[1],
            )
            seeds = [(r.node, g) for r, g in zip(again, gradients, strict=True) if g is not None]
            sources = [node for node, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
            if not set(sources) <= set(region((each.node for each in again), restart)[1]):
                raise InputError(
                    "checkpoint: a value that it closes over has changed since the call"
                )
            found = iter(backward(seeds, sources, restart))
            return [next(found) if is_wanted else None for is_wanted in wanted]

        return trees.unflatten(skeleton, iter(Rule(inputs, run).attach(*results)))

    return functools.update_wrapper(recomputed, function, updated=())


def reuse_tensor(old: Operand, new: Operand) -> Tensor:
    """`new`, stored over `old`: a donated argument or a temporary. Unsafe requests are refused."""
    return overwritten(old, new, may_stage=False)


def overwritten(old: Operand, new: Operand, may_stage: bool) -> Tensor:
    """`may_stage` allows computing `new` elsewhere first, where fusing it would be unsafe."""
    if constants.get(None) is None:
        raise InputError("reuse_tensor works inside a function that is decorated with tw.jit")
    target, node = to_node(old), apply("copy", to_node(new), may_stage=may_stage)
    while target.op == "alias":
        (target,) = target.operands
    if target.kind in (Kind.VIEW, Kind.LITERAL):
        raise InputError(
            "reuse_tensor: a view or a number has no memory of its own to reuse; "
            "an argument must be contiguous, and named in tw.jit(donate=...)"
        )
    if not same_shape(target.type.shape, node.type.shape) or target.type.dtype != node.type.dtype:
        raise ShapeError(f"reuse_tensor: {node.type} does not fit in the place of {target.type}")
    node.reuses = target
    return Tensor(node)
