"""Functions of arrays. Each is written once, in NumPy's names, and every library runs it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tilewright.compiler.costs import Cost
from tilewright.hardware.description import Hardware

from ..training.work import normal
from .job import OURS, Call, Job, Turn, roofline, timed

TOLERANCE = 1e-3  # it is there to catch a wrong answer, not to grade rounding

type Function = Callable[..., Any]


class Indices(NamedTuple):
    shape: tuple[int, ...]
    below: int


@dataclass(frozen=True)
class Operation(Job):
    """`function` takes a library's namespace, then random arrays of the `operands`' shapes."""

    name: str
    function: Function
    operands: tuple[tuple[int, ...] | Indices, ...]
    flops: float = 0  # of its products
    gathers: bool = False  # it reads only as much as it writes
    view: Callable[[np.ndarray], np.ndarray] = np.asarray  # of each operand, before the call

    @property
    def title(self) -> str:
        return f"{self.name}, {'x'.join(map(str, self.operands[0]))}"

    def arrays(self) -> list[np.ndarray]:
        return [
            np.random.default_rng(seed).integers(each.below, size=each.shape)
            if isinstance(each, Indices)
            else self.view(normal(*each, seed=seed))
            for seed, each in enumerate(self.operands)
        ]

    def expected(self) -> np.ndarray:
        wide = (x.astype(float) if x.dtype.kind == "f" else x for x in self.arrays())
        return np.asarray(self.function(numpy_names(), *wide))

    def prepare(self, contender: str, cleanup: ExitStack) -> Turn:
        expected, call = self.expected(), CALLERS[contender](self.function, self.arrays())
        check(np.asarray(call()), expected)
        return timed(call)

    def limit(self, hardware: Hardware) -> float:
        written = 4 * self.expected().size
        read = written if self.gathers else sum(x.nbytes for x in self.arrays())
        return roofline(Cost({"float32": self.flops}, read + written), hardware)


def check(actual: np.ndarray, expected: np.ndarray) -> None:
    if actual.shape != expected.shape:
        raise ArithmeticError(f"wrong result, of shape {actual.shape} and not {expected.shape}")
    error = np.sqrt(
        np.square(actual - expected, dtype=float).sum() / np.square(expected, dtype=float).sum()
    )
    if not error <= TOLERANCE:
        raise ArithmeticError(f"wrong result, with an error of {error:.1e}")


def _names(library: Any, **own: Function) -> Any:
    return SimpleNamespace(**vars(library) | own)


def _layer_norm(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred**2, axis=-1, keepdims=True) + 1e-5) * weight + bias


def _attention(xp: Any, softmax: Function, queries: Any, keys: Any, values: Any) -> Any:
    scores = queries @ xp.swapaxes(keys, -1, -2) * queries.shape[-1] ** -0.5
    return softmax(scores, axis=-1) @ values


def numpy_names() -> Any:
    from scipy import special

    def scatter_add(table: Any, indices: Any, values: Any) -> Any:
        np.add.at(table := table.copy(), indices, values)
        return table

    return _names(
        np,
        attention=partial(_attention, np, special.softmax),
        conv=lambda x, w: np.tensordot(
            sliding_window_view(x, w.shape[:2], (1, 2)), w, ((4, 5, 3), (0, 1, 2))
        ),
        gelu=lambda x: x * special.ndtr(x),
        layer_norm=partial(_layer_norm, np),
        scatter_add=scatter_add,
        softmax=special.softmax,
        top_k=lambda x, k: [np.sort(np.partition(x, -k)[..., -k:])[..., ::-1]],
    )


def _in_numpy(function: Function, arrays: list[np.ndarray]) -> Call:
    """A view is copied, here and in PyTorch, since that is the work."""
    names = numpy_names()
    return lambda: np.asarray(function(names, *arrays), order="C")


def _in_torch(prepare: Function, function: Function, arrays: list[np.ndarray]) -> Call:
    import torch
    from torch.nn import functional

    names = _names(
        torch,
        attention=functional.scaled_dot_product_attention,
        astype=lambda x, dtype: x.to(getattr(torch, dtype)),
        conv=lambda x, w: functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1)).permute(
            0, 2, 3, 1
        ),
        gelu=functional.gelu,
        layer_norm=lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        max=torch.amax,
        permute_dims=torch.permute,
        scatter_add=lambda table, indices, values: table.index_add(0, indices, values),
        take=lambda x, indices, axis: x.index_select(axis, indices),
        take_along_axis=lambda x, indices, axis: x.gather(axis, indices),
        top_k=torch.topk,
        var=partial(torch.var, correction=0),
    )
    prepared = prepare(lambda *tensors: function(names, *tensors).contiguous())
    return partial(prepared, *map(torch.tensor, arrays))


def compiled(backend: str, function: Function) -> Function:
    import torch

    torch.compiler.reset()  # the rows share one wrapper, which would soon count as too changeable
    return torch.compile(function, backend=backend)


def _in_jax(function: Function, arrays: list[np.ndarray], bridged: bool = False) -> Call:
    import jax

    names = _names(
        jax.numpy,
        attention=partial(_attention, jax.numpy, jax.nn.softmax),
        conv=lambda x, w: jax.lax.conv_general_dilated(
            x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        ),
        gelu=partial(jax.nn.gelu, approximate=False),
        layer_norm=partial(_layer_norm, jax.numpy),
        scatter_add=lambda table, indices, values: table.at[indices].add(values),
        softmax=jax.nn.softmax,
        top_k=jax.lax.top_k,
    )
    jitted = jax.jit(tw.interop.to_jax(_ours(function)) if bridged else partial(function, names))
    operands = list(map(jax.numpy.asarray, arrays))
    return lambda: jitted(*operands).block_until_ready()


def _in_tensorflow(
    function: Function, arrays: list[np.ndarray], bridged: bool = False, xla: bool = False
) -> Call:
    import tensorflow as tf

    own = tw.interop.to_tensorflow(_ours(function)) if bridged else partial(function, tf.nn)
    traced = tf.function(own, autograph=False, jit_compile=xla)
    return partial(traced, *map(tf.constant, arrays))


def _ours(function: Function) -> Function:
    return tw.jit(lambda *tensors: function(tw, *tensors))


def _to_torch(function: Function, arrays: list[np.ndarray]) -> Call:
    import torch

    return partial(tw.interop.to_torch(_ours(function)), *map(torch.tensor, arrays))


CALLERS: dict[str, Callable[[Function, list[np.ndarray]], Call]] = {
    OURS: lambda function, arrays: partial(_ours(function), *arrays),
    "backend": partial(_in_torch, partial(compiled, OURS)),
    "to_torch": _to_torch,
    "to_jax": partial(_in_jax, bridged=True),
    "to_tensorflow": partial(_in_tensorflow, bridged=True),
    "numpy": _in_numpy,
    "torch": partial(_in_torch, lambda eager: eager),
    "inductor": partial(_in_torch, partial(compiled, "inductor")),
    "jax": _in_jax,
    "tensorflow": _in_tensorflow,
    "tensorflow-xla": partial(_in_tensorflow, xla=True),
}
