"""Matrix products: `@`, routed ones, and the choice of their operands' precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, runtime_checkable

from tilewright.errors import InputError
from tilewright.formats.packed import Packed
from tilewright.ir.graph import Node, apply
from tilewright.ir.ops import Kind
from tilewright.ir.types import HALF_TYPES
from tilewright.lang.attending import recognized
from tilewright.lang.eager import eager
from tilewright.lang.tensor import Operand, Tensor, constants, converted, to_node, widened
from tilewright.lang.views import reshaped

_product_type: ContextVar[str | None] = ContextVar("product_type", default=None)


@contextmanager
def mixed_precision(dtype: str | None) -> Iterator[None]:
    """Within this, products and their gradients round their operands to a 16-bit float."""
    if dtype not in (None, *HALF_TYPES):
        raise InputError(f'mixed precision is "bfloat16", "float16" or None, not {dtype!r}')
    if constants.get(None) is None:
        raise InputError("mixed_precision works inside a function that is decorated with tw.jit")
    with _product_type.set(dtype):
        yield


def factor(x: Operand) -> Tensor:
    """As a product takes it: it widens 16-bit floats itself, with no copy."""
    node = to_node(x)
    node = node if node.type.dtype in HALF_TYPES else widened(x)
    dtype = _product_type.get()
    return Tensor(_rounded(node, dtype) if dtype and node.type.dtype == "float32" else node)


def _rounded(node: Node, dtype: str) -> Node:
    """Under any views, so that a matrix and its transpose share one copy."""
    if node.kind is not Kind.VIEW or node.op == "alias":
        return converted(node, dtype)
    return apply(node.op, _rounded(node.operands[0], dtype), **node.attributes)


def like_factors(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A product's gradient, rounded if both its operands were."""
    is_half = a.dtype == b.dtype and a.node.type.dtype in HALF_TYPES
    return Tensor(_rounded(g.node, a.node.type.dtype)) if is_half else g


def contract(a: Tensor, b: Tensor, batch: int = 0, depth: int = 1) -> Tensor:
    """[*batch, *rows, *depth] times [*batch, *depth, columns]."""
    return Tensor(apply("matmul", a.node, b.node, batch=batch, depth=depth))


def _right(b: Operand | Packed) -> Node:
    node = to_node(b)
    return node if node.type.layout else factor(Tensor(node)).node


def matmul(a: Tensor, b: Operand | Packed) -> Tensor:
    """By NumPy's rules."""
    if not isinstance(b, Packed) and (tiled := recognized(a, Tensor(to_node(b)))):
        return tiled[0]
    left, right = widened(a), _right(b)
    if (
        right.type.shape[1:] in ((), (1,))
        and not right.type.layout
        and left.type.shape[-1:] == right.type.shape[:1] != ()
    ):
        # One column would fill a whole panel with padding.
        products = apply("multiply", left, reshaped(widened(Tensor(right)), right.type.shape[:1]))
        total = apply("sum", products, axis=len(left.type.shape) - 1, is_product=True)
        return Tensor(reshaped(total, left.type.shape[:-1] + right.type.shape[1:]))
    if a.ndim == 1 and right.type.shape:
        result = matmul(a[None], b)
        return result[0] if len(right.type.shape) == 1 else result[..., 0, :]
    if len(right.type.shape) == 1:
        return matmul(a, Tensor(right)[:, None])[..., 0]
    is_batched = len(right.type.shape) > 2
    if right.type.layout or not (
        a.ndim and right.type.shape and (is_batched or _product_type.get())
    ):
        return Tensor(apply("matmul", left, right))
    if not is_batched:
        return contract(factor(a), Tensor(right))
    rank = max(a.ndim, len(right.type.shape))
    first, second = (x[(None,) * (rank - x.ndim)] for x in (factor(a), Tensor(right)))
    return contract(first, second, rank - 2)


@runtime_checkable
class Routable(Protocol):
    """Stands in for a stack of matrices, as an object with `__rmatmul__` does for one."""

    def routed(self, x: Tensor, choices: Tensor) -> Tensor: ...


@eager
def routed_matmul(x: Tensor, weights: Operand | Packed | Routable, choices: Tensor) -> Tensor:
    """Multiply each row of `x` by its choice among the matrices in `weights`, [matrices, K, N].

    The rows broadcast against the choices: [tokens, 1, K] and [tokens, k] give [tokens, k, N].
    """
    if isinstance(weights, Routable):
        return weights.routed(x, choices)
    return Tensor(apply("matmul", widened(x), _right(weights), to_node(choices, "int64")))


@eager
def hadamard(x: Operand) -> Tensor:
    """Rotate each block of 64 along the last axis, which is first padded with zeros."""
    return Tensor(apply("hadamard", widened(x)))
