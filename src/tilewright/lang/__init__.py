"""The tensor language."""

from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.lang.attending import (
    attention,
    cached_attention,
    packed_attention,
    paged_attention,
    write_cache,
)
from tilewright.lang.autodiff import checkpoint, custom_gradient, grad, reuse_tensor, value_and_grad
from tilewright.lang.convolution import avg_pool, conv, max_pool
from tilewright.lang.einstein import einsum
from tilewright.lang.functions import (
    abs,
    add,
    asarray,
    astype,
    ceil,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    fmod,
    greater,
    greater_equal,
    isfinite,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    of_row,
    pow,
    remainder,
    round,
    sign,
    sin,
    sqrt,
    square,
    stop_gradient,
    subtract,
    tanh,
    where,
)
from tilewright.lang.hints import cuda
from tilewright.lang.indexing import scatter_add, take, take_along_axis
from tilewright.lang.layers import (
    batch_norm,
    cross_entropy,
    dropout,
    gelu,
    group_norm,
    layer_norm,
    log_softmax,
    relu,
    rms_norm,
    rope,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from tilewright.lang.loops import parallel_for, reduce
from tilewright.lang.products import hadamard, mixed_precision, routed_matmul
from tilewright.lang.reductions import (
    all,
    any,
    argmax,
    argmin,
    cumsum,
    logsumexp,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    top_k,
    var,
)
from tilewright.lang.shapes import (
    arange,
    broadcast_to,
    concat,
    expand_dims,
    eye,
    flip,
    full,
    moveaxis,
    ones,
    ones_like,
    pad,
    permute_dims,
    repeat,
    reshape,
    roll,
    split,
    squeeze,
    stack,
    swapaxes,
    tile,
    transpose,
    tril,
    triu,
    zeros,
    zeros_like,
)
from tilewright.lang.tensor import Tensor
from tilewright.lang.tracing import jit

concatenate, power = concat, pow  # NumPy has both names

__all__ = [
    "Tensor", "abs", "add", "all", "any", "arange", "argmax", "argmin", "asarray", "astype",
    "attention", "avg_pool", "batch_norm", "broadcast_to", "cached_attention", "ceil", "checkpoint",
    "clip", "concat", "concatenate", "conv", "cos", "cross_entropy", "cuda", "cumsum",
    "custom_gradient", "divide", "dropout", "einsum", "equal", "erf", "exp", "expand_dims", "expm1",
    "eye", "flip", "floor", "floor_divide", "fmod", "full", "gelu", "grad", "greater",
    "greater_equal",
    "group_norm", "hadamard", "isfinite", "isnan", "jit", "layer_norm", "less", "less_equal", "log",
    "log1p", "log_softmax", "logical_and", "logical_not", "logical_or", "logsumexp", "max",
    "max_pool", "maximum", "mean", "min", "minimum", "mixed_precision", "moveaxis", "multiply",
    "negative", "not_equal", "ones", "ones_like", "packed_attention", "pad", "paged_attention",
    "parallel_for", "permute_dims", "pow", "power", "prod", "reduce", "relu", "remainder", "repeat",
    "reshape", "reuse_tensor", "rms_norm", "roll", "rope", "round", "routed_matmul", "scatter_add",
    "sigmoid", "sign", "silu", "sin", "softmax", "softplus", "split", "sqrt", "square", "squeeze",
    "stack", "std", "stop_gradient", "subtract", "sum", "swapaxes", "take", "take_along_axis",
    "tanh", "tile", "top_k", "transpose", "tril", "triu", "value_and_grad", "var", "where",
    "write_cache", "zeros", "zeros_like",
]  # fmt: skip

# A row of the IR's table needs no line above, except to be seen by type checkers.
_rows = [name for name, row in ELEMENTWISE.items() if row.is_public and name not in __all__]
globals().update({name: of_row(name) for name in _rows})
__all__ += _rows
