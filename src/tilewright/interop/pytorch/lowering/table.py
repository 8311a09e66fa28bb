"""Every operation of PyTorch's that we run. Others are decomposed into these, or left to PyTorch.

A name without an overload stands for all of them. A row is given what PyTorch expects of its first
result, and then the operation's arguments in order, without those that describe that result.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import lang as tw
from tilewright.interop.pytorch.lowering import layers, moving, pointwise, reducing
from tilewright.interop.pytorch.lowering.pointwise import arithmetic, comparison, reading, rounding


class Row(NamedTuple):
    lower: Callable[..., Any]
    weight: int | None = None  # the argument that freezing prepares
    # Whether it is worth compiling for each value of a size. PyTorch runs any other that needs one.
    specializes: bool = False


_SAME_NAME = "abs cos erf exp expm1 gelu log log1p maximum minimum relu sigmoid silu sin sqrt tanh"

_ROWS: dict[str, Any] = {
    # Element by element
    **{name: arithmetic(getattr(tw, name)) for name in _SAME_NAME.split()},
    "add": arithmetic(pointwise.add),
    "sub": arithmetic(pointwise.subtract),
    "mul": arithmetic(tw.multiply),
    "div": arithmetic(pointwise.divide),
    "remainder": arithmetic(pointwise.remainder),
    "fmod": arithmetic(pointwise.fmod),
    "pow": arithmetic(pointwise.power),
    "neg": arithmetic(tw.negative),
    "reciprocal": arithmetic(lambda x: 1 / x),
    "rsqrt": arithmetic(lambda x: 1 / tw.sqrt(x)),
    "log2": arithmetic(lambda x: tw.log(x) / math.log(2)),
    "log10": arithmetic(lambda x: tw.log(x) / math.log(10)),
    "sign": arithmetic(pointwise.sign),
    "clamp hardtanh": arithmetic(pointwise.clamp),
    "leaky_relu": arithmetic(lambda x, slope: tw.where(x > 0, x, x * slope)),
    "elu": arithmetic(pointwise.elu),
    "floor": rounding(tw.floor),
    "ceil": rounding(tw.ceil),
    "round.default": rounding(tw.round),
    "trunc": rounding(pointwise.trunc),
    **{name: comparison(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "bitwise_and": arithmetic(operator.and_),
    "bitwise_or": arithmetic(operator.or_),
    "bitwise_xor": arithmetic(operator.xor),
    "bitwise_not": arithmetic(operator.invert),
    "logical_and": reading(tw.logical_and),
    "logical_or": reading(tw.logical_or),
    "logical_xor": reading(lambda a, b: (a == 0) ^ (b == 0)),
    "logical_not": reading(tw.logical_not),
    "isnan": reading(tw.isnan),
    "isinf": reading(pointwise.is_infinite),
    "where.self": pointwise.where,
    "_to_copy clone prims::convert_element_type": pointwise.convert,
    "copy": pointwise.copy,
    # New tensors
    "full.default full_like": lambda out, _, value: pointwise.filled(out, value),
    "scalar_tensor": pointwise.filled,
    "arange.start_step": pointwise.arange,
    # Views and moves
    "alias view.default squeeze unsqueeze": moving.view,
    "permute": moving.permute,
    "expand": moving.expand,
    "slice.Tensor": moving.slice_,
    "select.int": moving.select,
    "split_with_sizes": moving.split,
    "flip": moving.flip,
    "cat.default": moving.concat,
    "constant_pad_nd": moving.pad,
    "repeat": moving.repeat,
    "slice_scatter": moving.slice_scatter,
    "embedding": moving.embedding,
    "embedding_dense_backward": moving.embedding_gradient,
    "index_select.default": moving.index_select,
    "index.Tensor": moving.index,
    "index_put": moving.index_put,
    "gather.default": moving.gather,
    "scatter.value scatter.src": moving.scatter,
    "scatter_add.default": moving.scatter_add,
    # Reductions and norms
    "sum.dim_IntList": reducing.sum_,
    "mean.default mean.dim": reducing.reduction(tw.mean),
    "prod.default prod.dim_int": reducing.reduction(tw.prod),
    "amax": reducing.reduction(tw.max),
    "amin": reducing.reduction(tw.min),
    "any.default any.dim any.dims": reducing.any_,
    "var.correction": reducing.variance,
    "var_mean.correction": reducing.variance_and_mean,
    "argmax": reducing.place_of(1),
    "argmin": reducing.place_of(-1),
    "max.dim": reducing.extreme_and_place(1),
    "min.dim": reducing.extreme_and_place(-1),
    "cumsum.default": reducing.along_a_line(tw.cumsum),
    "_softmax": reducing.along_a_line(tw.softmax),
    "_log_softmax": reducing.along_a_line(tw.log_softmax),
    "native_layer_norm": reducing.layer_norm,
    "_native_batch_norm_legit_no_training": reducing.batch_norm,
    # Layers
    "mm.default": Row(layers.product, weight=1),
    "bmm.default": layers.product,
    "addmm.default": Row(layers.biased_product, weight=2),
    "convolution": Row(layers.convolution, weight=1, specializes=True),
    "convolution_backward": Row(layers.convolution_gradients, specializes=True),
    "max_pool2d_with_indices": Row(layers.max_pool, specializes=True),
    "tilewright::max_pool2d_backward": Row(layers.max_pool_gradient, specializes=True),
    "avg_pool2d": Row(layers.avg_pool, specializes=True),
    "avg_pool2d_backward": Row(layers.avg_pool_gradient, specializes=True),
    "_scaled_dot_product_flash_attention_for_cpu": layers.attention,
    "tilewright::attention_backward": layers.attention_gradients,
    "tilewright::call": Row(layers.bridged, specializes=True),
}

TABLE = {
    name: row if isinstance(row, Row) else Row(row)
    for names, row in _ROWS.items()
    for name in names.split()
}


def row_name(operation: Any) -> str | None:
    """The table's name for one of PyTorch's overloads, if it has a row."""
    if not hasattr(operation, "_schema") or operation._schema.is_mutable:
        return None
    name = operation._schema.name.removeprefix("aten::")
    return next((n for n in (f"{name}.{operation._overloadname}", name) if n in TABLE), None)
