"""The derivative of each operation that is not in the table of element-wise ones.

Each takes the result's gradient, the result, and the operands and attributes.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate
from typing import Any, cast

from tilewright import lang as tw
from tilewright.errors import InputError
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.graph import Node, apply
from tilewright.ir.types import known
from tilewright.lang.attending import spelled_out
from tilewright.lang.backward import pull_back
from tilewright.lang.indexing import scattered, scattered_along
from tilewright.lang.orders import inverse
from tilewright.lang.products import contract, like_factors
from tilewright.lang.reductions import max_gradient
from tilewright.lang.rules import Gradients, remembered
from tilewright.lang.tensor import Tensor, take_rows, taken_along
from tilewright.lang.views import padded, sliced

RADIX = 4  # neighbours that each level of a product's tree multiplies


def derivative(node: Node, g: Tensor, wanted: list[bool]) -> Gradients:
    operands = list(map(Tensor, node.operands))
    if row := ELEMENTWISE.get(node.op):
        return row.derivative(tw, g, Tensor(node), *operands) if row.derivative else []
    if node.op == "attention_gradient" or (node.op == "packed_attention" and any(wanted[3:])):
        whole = _attention_gradient if "of" in node.attributes else spelled_out
        return pull_back(partial(whole, **node.attributes), node.operands, g, wanted)
    if any(operand.type.layout for operand in node.operands):
        raise InputError("gradients do not pass through packed weights: use a plain array")
    if node.op not in _RULES:
        raise InputError(f"{node.op} on a KV cache has no gradient: train with tw.attention")
    return _RULES[node.op](g, Tensor(node), *operands, **node.attributes)


def _slice(
    g: Tensor, y: Tensor, x: Tensor, axis: int, start: int, step: int, count: int
) -> Gradients:
    if not count:
        return []
    if step < 0:
        g, start, step = tw.flip(g, axis), start + step * (count - 1), -step
    if step > 1 and count > 1:
        gaps = Tensor(
            apply("copy", padded(tw.expand_dims(g, axis + 1).node, axis + 1, 0, step - 1))
        )
        g = tw.reshape(gaps, (*g.shape[:axis], count * step, *g.shape[axis + 1 :]))
    return [
        Tensor(apply("copy", padded(g.node, axis, start, x.shape[axis] - start - g.shape[axis])))
    ]


def _pad(g: Tensor, y: Tensor, x: Tensor, axis: int, before: int, **_: Any) -> Gradients:
    return [Tensor(sliced(g.node, axis, range(before, before + x.shape[axis])))]


def _window(
    g: Tensor, y: Tensor, x: Tensor, axis: int, taps: int, stride: int, dilation: int
) -> Gradients:
    def spread(tap: int) -> Any:
        own = g[(*[slice(None)] * (axis + 1), tap)]
        return _slice(own, own, x, axis, tap * dilation, stride, g.shape[axis])[0]

    return [reduce(operator.add, map(spread, range(taps)))]


def _prod(g: Tensor, y: Tensor, x: Tensor, axis: int) -> Gradients:
    """`y / x`, or where that would lose all, as at a zero, through a tree of multiplications."""

    def tree(x: Tensor) -> Tensor:
        (size,) = known(x.node.type.shape[axis])
        whole = size - size % RADIX
        factors = [Tensor(sliced(x.node, axis, range(at, at + 1))) for at in range(whole, size)]
        if whole:
            parts = (Tensor(sliced(x.node, axis, range(at, whole, RADIX))) for at in range(RADIX))
            factors.insert(0, tree(reduce(operator.mul, parts)))
        return reduce(operator.mul, factors)

    if not x.node.type.shape[axis]:
        return []
    divides = (y != 0) & tw.isfinite(y)
    (otherwise,) = pull_back(tree, [tw.where(divides, 1, x).node], g, [True])
    quotient = tw.where(divides, y, 0) / tw.where(divides, x, 1)
    return [tw.where(divides, g * quotient, cast(Tensor, otherwise))]


def _concat(g: Tensor, y: Tensor, *parts: Tensor, axis: int = -1) -> Gradients:
    return tw.split(g, list(accumulate(part.shape[axis] for part in parts[:-1])), axis)


def _matmul(g: Tensor, y: Tensor, a: Tensor, b: Tensor, *choices: Tensor, **axes: int) -> Gradients:
    if choices:
        return _routed(g, a, b, *choices)
    g, batch, depth = like_factors(g, a, b), axes.get("batch", 0), axes.get("depth", 1)
    outer, rows, inner = range(batch), range(batch, a.ndim - depth), range(a.ndim - depth, a.ndim)
    if batch and a.ndim == batch + 2 and set(a.node.type.shape[:batch]) == {1}:
        # All the batch shares it, so the batch joins the sum, and is never stored.
        d_a = contract(tw.moveaxis(g, -2, 0), b.mT, 0, batch + 1)[(None,) * batch]
    elif depth == 1:
        d_a = contract(g, b.mT, batch)
    elif len(rows) == 1:
        d_a = tw.moveaxis(contract(b, g.mT, batch), -1, batch)
    else:
        flat = contract(g, tw.reshape(b, (*b.shape[:batch], -1, b.shape[-1])).mT, batch)
        d_a = tw.reshape(flat, flat.shape[:-1] + a.shape[-depth:])
    if b.ndim == 2 and b.node.op == "permute":  # so that it lies as the matrix itself does
        return [d_a, contract(tw.moveaxis(g, -1, 0), remembered(a), 0, len(rows)).mT]
    return [
        d_a,
        contract(tw.permute_dims(remembered(a), [*outer, *inner, *rows]), g, batch, len(rows)),
    ]


def _routed(g: Tensor, a: Tensor, stack: Tensor, choices: Tensor) -> Gradients:
    """Each matrix's gradient goes through all the rows, with zeros for those of the others."""
    rank, rows = g.ndim - 1, tw.broadcast_to(a, (*g.shape[:-1], a.shape[-1]))
    numbers = tw.arange(stack.shape[0])[(slice(None), *[None] * g.ndim)]
    own = tw.where(numbers == choices[..., None], g, 0)
    return [
        tw.routed_matmul(g, stack.mT, choices),
        contract(tw.moveaxis(rows, -1, 0)[None], own, 1, rank),
    ]


def _attention(g: Tensor, y: Tensor, *operands: Tensor, **options: Any) -> Gradients:
    nodes = [each.node for each in (g, *operands)]
    return [Tensor(apply("attention_gradient", *nodes, **options, of=of)) for of in range(3)]


def _attention_gradient(g: Tensor, *operands: Tensor, of: int, **options: Any) -> Any:
    nodes, wanted = [x.node for x in operands], [n == of for n in range(len(operands))]
    return pull_back(partial(spelled_out, **options), nodes, g, wanted)[of]


_RULES: dict[str, Callable[..., Gradients]] = {
    **dict.fromkeys(("alias", "copy", "astype", "broadcast", "sum"), lambda g, y, x, **_: [g]),
    "where": lambda g, y, condition, a, b: [
        None,
        tw.where(condition, g, 0),
        tw.where(condition, 0, g),
    ],
    "reshape": lambda g, y, x, shape: [tw.reshape(g, x.shape)],
    "permute": lambda g, y, x, axes: [tw.permute_dims(g, inverse(axes))],
    "slice": _slice,
    "pad": _pad,
    "window": _window,
    "prod": _prod,
    "max": max_gradient,
    "cumsum": lambda g, y, x, axis: [tw.flip(tw.cumsum(tw.flip(g, axis), axis), axis)],
    **dict.fromkeys(("concat", "join"), _concat),
    "take": lambda g, y, table, rows: [scattered(rows, g, table.node.type.shape[0], True)],
    "scatter_add": lambda g, y, indices, rows, **_: [None, take_rows(g, indices)],
    "take_along": lambda g, y, x, at: [scattered_along(at, g, x.node.type.shape[-1], True)],
    "scatter_along": lambda g, y, indices, values, **_: [None, taken_along(g, indices)],
    "hadamard": lambda g, y, x: [tw.hadamard(g)[..., : x.shape[-1]]],
    "matmul": _matmul,
    "packed_attention": _attention,
}
