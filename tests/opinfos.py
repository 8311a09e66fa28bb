"""Runs PyTorch's own OpInfo samples through the back end, with eager mode as the reference.

The tests take a few samples for each row of the table. Run this file for all of them, in all types:
it prints what passed in our kernels, what fell back to PyTorch, and what was wrong.
"""

import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context

import torch
from torch import fx
from torch._guards import TracingContext, tracing
from torch._subclasses import fake_tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tilewright as tw
from tilewright.interop.pytorch.backend import compile_graph

INFOS = {info.full_name: info for info in op_db}
_SAME_NAME = """
    abs add amax amin argmax argmin bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clone
    constant_pad_nd cos eq erf exp expand expm1 flip floor full_like ge gt index_put isinf isnan le
    log log10 log1p log2 logical_and logical_not logical_or logical_xor lt maximum minimum mul ne
    neg native_layer_norm permute reciprocal remainder repeat rsqrt scalar_tensor sigmoid sign sin
    slice_scatter split_with_sizes sqrt squeeze sub tanh trunc unsqueeze addmm.default any.default
    any.dim any.dims arange.start_step bmm.default cat.default cumsum.default full.default
    gather.default index_select.default mean.default mean.dim mm.default round.default select.int
    slice.Tensor sum.dim_IntList var.correction var_mean.correction view.default where.self
    prod.default prod.dim_int
"""
_LAYERS = "avg_pool2d elu embedding gelu hardtanh leaky_relu relu silu"
# For each row of the table, an OpInfo whose samples reach it.
ROWS = {
    **{row: row.partition(".")[0] for row in _SAME_NAME.split()},
    **{row: f"nn.functional.{row}" for row in _LAYERS.split()},
    "div": "div.no_rounding_mode",
    "fmod": "roll",
    "scatter.src": "max.reduction_with_dim",
    "scatter_add.default": "scatter_add",
    "scatter.value": "nn.functional.nll_loss",
    "pow": "square",
    "alias": "transpose",
    "_to_copy": "half",
    "copy": "nn.functional.pad.circular",
    "index.Tensor": "__getitem__",
    "max.dim": "max.reduction_with_dim",
    "min.dim": "min.reduction_with_dim",
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "embedding_dense_backward": "nn.functional.embedding",
    "_native_batch_norm_legit_no_training": "nn.functional.batch_norm",
    "convolution": "nn.functional.conv2d",
    "convolution_backward": "nn.functional.conv1d",
    "max_pool2d_with_indices": "nn.functional.max_pool2d",
    "tilewright::max_pool2d_backward": "nn.functional.max_pool2d",
    "avg_pool2d_backward": "nn.functional.avg_pool2d",
    "_scaled_dot_product_flash_attention_for_cpu": "nn.functional.scaled_dot_product_attention",
    "tilewright::attention_backward": "nn.functional.scaled_dot_product_attention",
}
# These reach the same rows with other arguments, or through decompositions.
OTHERS = """
    div.floor_rounding div.trunc_rounding rsub to bool int long float bfloat16 matmul baddbmm stack
    narrow unbind chunk reshape tril roll masked_fill index_add take_along_dim std logsumexp all
    softmax.with_dtype nn.functional.linear nn.functional.conv3d nn.functional.layer_norm
    nn.functional.rms_norm nn.functional.cross_entropy nn.functional.nll_loss nn.functional.mse_loss
    nn.functional.adaptive_avg_pool2d nn.functional.max_pool1d nn.functional.dropout
    nn.functional.pad.constant nn.functional.interpolate.nearest nn.functional.softplus
"""
_ENDING_GRAPHS = fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException
DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool
# Relative, and absolute beside the largest expected value. 16-bit sums differ by eager's roundings.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def samples(info, dtype, is_thorough=False):
    if is_thorough:
        return list(info.reference_inputs("cpu", dtype))
    has_gradient = dtype.is_floating_point and dtype in info.supported_backward_dtypes("cpu")
    return list(info.sample_inputs("cpu", dtype, has_gradient and info.supports_autograd))


def size(sample):
    return sum(
        x.numel() for x in pytree.tree_leaves([sample.input, sample.args]) if torch.is_tensor(x)
    )


def _outcome(function, tensors):
    """The results, the inputs afterwards, and the gradients."""
    sources = [x.detach().requires_grad_(x.requires_grad) for x in tensors]
    own = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in sources]
    own = [y.copy_(x) if 0 not in x.stride() else x for x, y in zip(sources, own, strict=True)]
    run = function(own)
    torch.manual_seed(42)  # as OpInfo does for random operations, but outside the graph
    results = list(run(*own))
    wanted = [x for x in sources if x.requires_grad]
    reals = [y for y in results if y.requires_grad]
    weights = [torch.linspace(0.5, 2, y.numel()).view(y.shape).to(y.dtype) for y in reals]
    gradients = reals and torch.autograd.grad(reals, wanted, weights, materialize_grads=True)
    return [*results, *own, *gradients]


def check(info, sample):
    """The report, or None if eager mode refuses the sample too."""
    leaves, tree = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = [x for x in leaves if torch.is_tensor(x)]

    def function(*given):
        supply = iter(given)
        args, kwargs = tree.unflatten([next(supply) if torch.is_tensor(x) else x for x in leaves])
        results = [y for y in pytree.tree_leaves(info.op(*args, **kwargs)) if torch.is_tensor(y)]
        # A view that nothing reads would never enter a kernel.
        return [y.clone() if y._is_view() else y for y in results]

    def compiled(examples):
        graph = fx.Graph()
        inputs = [graph.placeholder(f"x{number}") for number in range(len(examples))]
        graph.output(graph.call_function(function, tuple(inputs)))
        with tracing(TracingContext(fake_tensor.FakeTensorMode())):  # as Dynamo would
            return compile_graph(fx.GraphModule({}, graph), examples)

    actual = None
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = _outcome(lambda _: function, tensors)
        except RuntimeError:
            return None
        # Dynamo would end the graph at such an operation, and never show it to a back end.
        with tw.interop.report() as report, suppress(*_ENDING_GRAPHS):
            actual = _outcome(compiled, tensors)
    if actual is None:
        return None
    try:
        _compare(actual, expected, sample)
    except AssertionError:
        # Where terms cancel, eager's own rounding may be the larger. float64 decides.
        wide = [x.double() if x.is_floating_point() else x for x in tensors]
        exact = _outcome(lambda _: function, wide)
        _compare(actual, [x.to(y.dtype) for x, y in zip(exact, expected, strict=True)], sample)
    return report


def _compare(actual, expected, sample):
    tolerance = max((TOLERANCES.get(x.dtype, 0) for x in expected), default=0)
    for number, (own, theirs) in enumerate(zip(actual, expected, strict=True)):
        finite = theirs.detach()[theirs.isfinite()].to(torch.complex128).abs()
        relative = tolerance * theirs.is_floating_point()
        absolute = relative * min(max(finite.max().item() if len(finite) else 0, 1), 10)
        where = f"array {number} of {sample.summary()}"
        options = {"equal_nan": True, "msg": lambda text, where=where: f"{where}: {text}"}
        torch.testing.assert_close(own, theirs, rtol=relative, atol=absolute, **options)


def _tally(name, most):
    info, counts, reasons = INFOS[name], Counter(), Counter()
    for dtype in filter(info.supported_dtypes("cpu").__contains__, DTYPES):
        own = samples(info, dtype)
        # Its reference inputs add infinities, NaN, huge values and gaps, but run to thousands.
        more = samples(info, dtype, is_thorough=True)[len(own) :] * (dtype is torch.float32)
        limit = most * (4 if dtype is torch.float32 else 1)
        for sample in own[:: len(own) // limit + 1] + more[:: len(more) // most + 1]:
            try:
                report = check(info, sample)
            except Exception as error:
                counts["wrong" if isinstance(error, AssertionError) else "failed"] += 1
                print(
                    name,
                    dtype,
                    type(error).__name__,
                    " ".join(str(error).split())[:600],
                    flush=True,
                )
                continue
            if report and (report.fallbacks or report.operations):
                counts["fell back" if report.fallbacks else "passed"] += 1
                reasons.update({f"{each.operation}: {each.reason}" for each in report.fallbacks})
    return counts, reasons


if __name__ == "__main__":
    most, *names = sys.argv[1:] or ["1000000"]
    names = names or sorted({*ROWS.values(), *OTHERS.split()})
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        tallies, reasons = zip(*pool.map(_tally, names, [int(most)] * len(names)), strict=True)
    for name, counts in zip(names, tallies, strict=True):
        print(name, dict(counts))
    for reason, count in sum(reasons, Counter()).most_common():
        print(f"{count:5} x {reason}")
    print(dict(total := sum(tallies, Counter())))
    sys.exit(bool(total["wrong"] or total["failed"]))
