"""`matmul`, `gemm` and `grouped_matmul`."""

import copy
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from tilewright.backends.devices import gpu_for, is_on_gpu, is_tensor
from tilewright.backends.listening import listener
from tilewright.blas import algorithms, foreign, kernels, rules
from tilewright.blas.dense import Product
from tilewright.blas.kernels import ActivationChoice, heard_shortcuts, latest, shortcuts
from tilewright.blas.options import for_groups, options, options_for
from tilewright.blas.packed import PackedMatrix
from tilewright.blas.planning import plan_into
from tilewright.blas.right_operand import RightOperand
from tilewright.blas.sparse import is_sparse, sparse_matmul
from tilewright.errors import InputError
from tilewright.lang import Tensor

profiler = listener.get


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    bias: Any = None,
    activation: ActivationChoice = None,
    precision: str | None = None,
    algorithm: str | None = None,
    device: object = None,
) -> Any:
    """`activation(a @ b + bias)`, by NumPy's rules, for NumPy, PyTorch, JAX and SciPy arrays.

    `b` may come from `pack`. `precision` ("bfloat16", "int16" or "int8") trades accuracy for speed,
    and so does `algorithm="fast"`. A GPU's tensors are multiplied there, and with `device="cuda"`
    so are arrays in main memory; docs/gpu.md has its precisions.
    """
    # A call like an earlier one goes straight to its kernel, which checks the arrays itself.
    # Even finding that kernel takes as long as a small product, so plain calls try the latest.
    is_plain, is_heard = activation is precision is algorithm is device is None, profiler()
    if is_plain and not is_heard and (result := latest[0](a, b, out, bias, None)) is not None:
        return result
    if callable(activation):
        activation = kernels.settled(activation)
    try:
        right, kind = (b.facade, b.token) if type(b) is PackedMatrix else (b, b.dtype)
        key: Any = a.dtype, kind, out is None or out.dtype, activation, precision
        table = heard_shortcuts if is_heard else shortcuts
        kernel = table.get(key) if algorithm is device is None else None
    except AttributeError, TypeError:
        key = kernel = None
    if kernel is None or (result := kernel(a, right, out, bias, None)) is None:
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            if not is_plain or out is not None or bias is not None:
                raise InputError("matmul: inside tw.jit it takes no options; write a @ b + bias")
            if isinstance(b, RightOperand) or is_sparse(a) or is_sparse(b):
                raise InputError("matmul: inside tw.jit it takes no packed or sparse matrix")
            return a @ b
        if run := _on_gpu("matmul", device, a, b, out=out, bias=bias):
            if algorithm is not None:
                raise InputError("matmul: algorithm is only for the CPU")
            return run(out, a, b, precision, activation, bias)
        return _matmul(key, a, b, out, bias, activation, precision, algorithm)
    # Without an `out`, a kernel makes one of its own type, which must then be the usual one.
    if is_plain and not is_heard and right is b and (out is None or out.dtype is a.dtype is kind):
        latest[0] = kernel
    return result


def _shortcut(key: Any) -> Callable[..., Any] | None:
    return (heard_shortcuts if profiler() else shortcuts).get(key)


def _on_gpu(name: str, device: object, a: Any, b: Any, **others: Any) -> Callable[..., Any] | None:
    """`gpu.calls.call` for this call's GPU, if it has one."""
    if device is None and not any(map(is_on_gpu, (a, b, *others.values()))):
        return None
    names = ("x", "weights") if name == "grouped_matmul" else ("a", "b")
    # A plain number goes wherever it is needed.
    arrays = [(key, value) for key, value in others.items() if not isinstance(value, int | float)]
    # Once the device is named, arrays in main memory may meet a matrix that was packed there.
    is_placed = device is not None and isinstance(b, RightOperand) and is_on_gpu(b)
    gpu = gpu_for(name, device, [(names[0], a), (names[1], None if is_placed else b), *arrays])
    if is_placed and gpu is not b.gpu:
        raise InputError(f"{name}: device is {str(device)!r}, but {names[1]} is on {b.device}")
    if gpu is None:
        return None
    import tilewright.blas.gpu.calls as calls

    return partial(calls.call, gpu, name, names)


def _matmul(
    key: Any,
    a: Any,
    b: Any,
    out: Any,
    bias: Any,
    activation: ActivationChoice,
    precision: str | None,
    algorithm: str | None,
) -> Any:
    """Mend or refuse what a kernel would not take, and leave a shortcut for the next call."""
    if is_tensor(a) or is_tensor(b):
        left, right = foreign.unwrapped("matmul: a", a), foreign.unwrapped("matmul: b", b)
        target = None if out is None else foreign.writable("matmul: out", out)
        bias = foreign.unwrapped("matmul: bias", bias)
        result = matmul(left, right, target, bias, activation, precision, algorithm)
        return foreign.like(np.asarray(result), a, b) if out is None else out
    if is_sparse(a) or is_sparse(b):
        return _sparse(a, b, out, bias, activation, precision or algorithm)

    # The kernel may have declined only because the product is large. With options it will not.
    is_plain = algorithm is precision is None and type(a) is type(b) is np.ndarray
    kernel = _shortcut(key) if is_plain else None
    if kernel and not algorithms.candidates(a, b, None):
        result = kernel(a, b, out, bias, options())
        if result is not None:
            return result

    algorithms.check_name(algorithm)
    product = Product("matmul", a, b, precision, activation)
    shape = rules.result_shape("matmul", product.a.shape, product.b.shape)
    result = _into(product, shape, out, bias, partial(_compete, product, algorithm), (a, b))
    if key and algorithm is None and type(a) is np.ndarray:
        out_type = product.result_type if out is None else rules.type_name(out)
        if out_type in (*rules.FLOATS, "int32"):
            product.remember(key, out_type)
    return result


def _compete(
    product: Product, choice: str | None, out: np.ndarray, bias: np.ndarray | None
) -> None:
    """Run the cheapest rival, if it is cheaper than the kernels or was asked for by name."""
    has_rivals = product.recipe(rules.type_name(out)).has_rivals
    if has_rivals and (rivals := algorithms.candidates(product.a, product.b, choice)):
        a, b = algorithms.as_matrices(product.a, product.b)
        cycles, rival = min(((each.cycles(a, b), each) for each in rivals), key=itemgetter(0))
        if rival.name == choice or cycles < plan_into(product, out).cycles:
            rival.run(a, b, out.reshape(len(a), b.shape[1]))
            if bias is not None or product.activation:  # an empty product runs just the epilogue
                empty = copy.copy(product)
                empty.a, empty.b = product.a[..., :0], product.b[:0]
                empty.run(out, bias, options(beta=1))
            return
    product.run(out, bias, options_for(choice))


def gemm(
    a: Any, b: Any, c: Any, alpha: float = 1.0, beta: float = 0.0, device: object = None
) -> Any:
    """Set `c` to `alpha * a @ b + beta * c`, and return it.

    As in BLAS, a term whose factor is zero is left out, even if it holds NaN.
    """
    try:
        factors = options(alpha, beta)
    except struct.error:
        raise InputError(f"gemm: alpha and beta must be real, not {alpha!r} and {beta!r}") from None
    key, right = None, b.facade if type(b) is PackedMatrix else b
    if type(a) is type(right) is type(c) is np.ndarray and device is None:
        key = a.dtype, b.dtype if right is b else b.token, c.dtype
        if (kernel := _shortcut(key)) and kernel(a, right, c, None, factors) is not None:
            return c
    if run := _on_gpu("gemm", device, a, b, c=c):
        if c is None:
            raise InputError("gemm: c must be an array, not None")
        return run(c, a, b, None, None, None, float(alpha), float(beta))
    if is_tensor(a) or is_tensor(b):
        operands = foreign.unwrapped("gemm: a", a), foreign.unwrapped("gemm: b", b)
        gemm(*operands, foreign.writable("gemm: c", c), alpha, beta)
        return c
    product = Product("gemm", a, b)
    shape = rules.result_shape("gemm", product.a.shape, product.b.shape)
    target = _checked_target("gemm: c", c, shape, product)
    with _apart(target, product.a, product.b) as own:
        product.run(own, None, factors)
    if key:
        product.remember(key, rules.type_name(target))
    return c


def grouped_matmul(
    x: Any,
    weights: Any,
    group_sizes: Any,
    out: Any = None,
    bias: Any = None,
    activation: ActivationChoice = None,
    precision: str | None = None,
    device: object = None,
) -> Any:
    """Multiply each group of neighbouring rows of `x` by its own matrix, as experts do.

    `weights` is [groups, K, N], packed or not, and `bias` is [groups, N] or [N].

    An `x` of [groups, rows, K] is masked: each group uses its first rows. The result's other rows
    are zeros, or in `out` are left as they were.
    """
    name, activation = "grouped_matmul", kernels.settled(activation)
    if isinstance(weights, list | tuple):
        raise InputError(f"{name}: weights is one array of [groups, K, N]: stack it, and pack that")
    key, right = None, weights.facade if type(weights) is PackedMatrix else weights
    is_plain = type(x) is type(right) is np.ndarray and x.ndim == 2 and bias is device is None
    if is_plain and isinstance(out, np.ndarray | None) and isinstance(precision, str | None):
        kind = weights.dtype if right is weights else weights.token
        key = x.dtype, kind, out is None or out.dtype, activation, precision  # as `matmul`'s
        # A profiler must be told which matrices are used.
        if not profiler() and (kernel := shortcuts.get(key)):
            shape = rules.grouped_shape(x.shape, right.shape)
            grouping = for_groups(_group_counts(group_sizes, len(right), shape))
            if (result := kernel(x, right, out, None, grouping)) is not None:
                return result
    if run := _on_gpu(name, device, x, weights, out=out, bias=bias):
        return run(out, x, weights, precision, activation, bias, group_sizes)
    product = Product(name, x, weights, precision, activation, ("x", "weights"))
    shape = rules.grouped_shape(product.a.shape, product.b.shape)
    (groups, _, columns), is_masked = product.b.shape, len(shape) == 3
    counts = _group_counts(group_sizes, groups, shape)
    product.used_groups = groups - counts.count(0)
    if bias is not None:
        bias = foreign.to_numpy(f"{name}: bias", bias)
        bias = rules.checked_bias(name, bias, (groups, columns), product.result_type)
        bias = bias[:, None] if bias.ndim == 2 else bias

    def compute(target: np.ndarray, _: None) -> None:
        if target.dtype == np.int64:
            raise InputError(f"{name}: out has the type int64, but must be int32")
        own_bias = None if bias is None else bias.copy()  # it may overlap `out`
        product.run(target, own_bias, for_groups(counts))
        if key:
            product.remember(key, rules.type_name(target))

    def compute_masked(target: np.ndarray, _: None) -> None:
        used = np.arange(shape[1]) < np.array(counts)[:, None]
        product.a, rows = product.a[used], np.empty((sum(counts), columns), target.dtype)
        compute(rows, None)
        if out is None:
            target.fill(0)
        target[used] = rows

    return _into(product, shape, out, None, compute_masked if is_masked else compute, (x, weights))


def _group_counts(sizes: Any, groups: int, shape: rules.Shape) -> list[int]:
    sizes = foreign.to_numpy("grouped_matmul: group_sizes", sizes)
    return rules.group_sizes(sizes, groups, shape[-2], is_masked=len(shape) == 3)


def _into(
    product: Product,
    shape: rules.Shape,
    out: Any,
    bias: Any,
    compute: Callable[[np.ndarray, Any], None],
    operands: tuple[Any, ...],
) -> Any:
    """Check `out` and `bias`, and let `compute` write memory that overlaps nothing."""
    name = product.name
    if bias is not None:
        bias = foreign.to_numpy(f"{name}: bias", bias)
        bias = rules.checked_bias(name, bias, shape, product.result_type)
    if out is None:
        result = foreign.empty(shape, product.result_type, *operands)
        compute(result, bias)
        return foreign.like(result, *operands)
    target = _checked_target(f"{name}: out", out, shape, product)
    with _apart(target, product.a, product.b, bias) as own:
        compute(own, bias)
    return out


def _checked_target(where: str, out: Any, shape: rules.Shape, product: Product) -> np.ndarray:
    target = foreign.writable(where, out)
    rules.check_out(where, target.shape, rules.type_name(target), shape, product.result_type)
    return target


@contextmanager
def _apart(target: np.ndarray, *others: np.ndarray | None) -> Iterator[np.ndarray]:
    """The target, or if it overlaps anything a copy, which is then written back."""
    own = target.copy("K") if rules.overlaps(target, *others) else target
    yield own
    if own is not target:
        target[...] = own


def _sparse(
    a: Any, b: Any, out: Any, bias: Any, activation: ActivationChoice, option: str | None
) -> Any:
    if option is not None:
        raise InputError("matmul: a sparse product takes neither a precision nor an algorithm")
    if isinstance(b, PackedMatrix):
        raise InputError("matmul: a is sparse, so b must be a plain array, and not packed")
    left, right = (x if is_sparse(x) else foreign.to_numpy("matmul: an operand", x) for x in (a, b))
    target = None if out is None else foreign.writable("matmul: out", out)
    bias = None if bias is None else foreign.to_numpy("matmul: bias", bias)
    result = sparse_matmul(left, right, target, bias, kernels.traced(activation))
    return foreign.like(np.asarray(result), a, b) if out is None else out
