"""Products, convolution, pooling and attention, and the gradients that PyTorch keeps whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang as tw
from tilewright.interop.bridge import results_of
from tilewright.interop.pytorch.function import traced_operation
from tilewright.interop.pytorch.lowering.arranged import Arranged, Spec, Unsupported, flat, merged
from tilewright.interop.pytorch.lowering.pointwise import mapped, scaled
from tilewright.ir.graph import apply
from tilewright.ir.types import known, volume
from tilewright.lang import Tensor
from tilewright.lang.backward import pull_back
from tilewright.lang.functions import real
from tilewright.lang.products import contract, factor
from tilewright.lang.shapes import along
from tilewright.lang.windows import each_tap, parse

FEW_ROWS = 16  # up to here, it is cheaper to pad them to a panel than to transpose the weights


class Frozen(NamedTuple):
    """A weight that was prepared beforehand: to be the right operand of `@`, or of `tw.conv`."""

    value: Any


def product(out: Spec, a: Arranged, b: Arranged | Frozen) -> Arranged:
    if "float" not in a.dtype:
        raise Unsupported(f"a product of {a.dtype}")
    *outer, rows, depth = a.dims
    if isinstance(b, Frozen):
        result = real(a.spelled((*(rows or [1]), merged(depth)))) @ b.value
        return Arranged.of(result, [rows or (1,), (1,)])
    batch, columns = flat(outer), merged(b.dims[-1])
    depth, rows = max(depth, b.dims[-2], key=len) or (1,), rows or (1,)
    left = a.reshaped([(n,) for n in batch + rows + depth]).spelled(batch + rows + depth)
    right = b.reshaped([*((n,) for n in batch + depth), b.dims[-1]]).spelled(
        (*batch, *depth, columns)
    )
    count, names = volume(rows)
    if not (outer or names) and count <= FEW_ROWS and len(depth) == 1 and b.order == [1, 0]:
        left, weights = tw.reshape(left, (count, -1)), right.T
        if count == 1:
            result = tw.sum(real(weights) * real(left), -1)
        else:
            result = Tensor(apply("copy", contract(factor(weights), factor(left.T)).T.node))
        result = tw.reshape(result, (*rows, -1))
    else:
        result = contract(factor(left), factor(right), len(batch), len(depth))
    return Arranged.of(result, [*outer, rows, (columns,)])


def biased_product(
    out: Spec, bias: Arranged, a: Arranged, b: Arranged | Frozen, beta: Any, alpha: Any
) -> Arranged:
    def add(y: Tensor, bias: Tensor, beta: Any, alpha: Any) -> Tensor:
        if isinstance(beta, Tensor):
            raise Unsupported("a factor that varies")
        return scaled(y, alpha) + scaled(real(bias), beta) if beta else scaled(y, alpha)  # type: ignore[no-any-return]

    if not isinstance(alpha, Arranged) and not alpha:
        raise Unsupported("a factor of zero")  # which ignores NaN in the operands
    return mapped(out, add, product(out, a, b), bias, beta, alpha)


def _channels_last(x: Arranged) -> Tensor:
    """Each pixel's channels are made dense, unless there are few."""
    tensor = x.permuted([0, *range(2, x.ndim), 1]).plain()
    is_dense = not x.dims[1] or x.order[-1] == 1
    return tensor if is_dense else Tensor(apply("copy", tensor.node))


def _channels_first(x: Tensor) -> Arranged:
    return Arranged.of(x).permuted([0, x.ndim - 1, *range(1, x.ndim - 1)])


def _taps_first(weight: Arranged | Frozen) -> Tensor:
    if isinstance(weight, Frozen):
        return tw.asarray(weight.value)
    return tw.moveaxis(_channels_last(weight), 0, -1)


def _weight_of(taps: Tensor) -> Arranged:
    return Arranged.of(taps).permuted([taps.ndim - 1, taps.ndim - 2, *range(taps.ndim - 2)])


def _each(setting: Sequence[int], rank: int) -> list[int]:
    return list(setting) * (rank // len(setting))


def _convolver(
    rank: int, stride: Any, padding: Any, dilation: Any, is_transposed: bool, _: Any, groups: int
) -> Callable[[Tensor, Tensor], Tensor]:
    if is_transposed:
        raise Unsupported("a transposed convolution")
    stride, padding, dilation = (_each(each, rank) for each in (stride, padding, dilation))
    return lambda x, weight: tw.conv(x, weight, None, stride, padding, dilation, groups)


def convolution(out: Spec, x: Arranged, weight: Any, bias: Any, *settings: Any) -> Arranged:
    if "float" not in x.dtype:
        raise Unsupported(f"a convolution of {x.dtype}")
    result = _convolver(x.ndim - 2, *settings)(_channels_last(x), _taps_first(weight))
    return _channels_first(result if bias is None else result + bias.plain())


def convolution_gradients(
    out: Spec, g: Arranged, x: Arranged, weight: Arranged, _: Any, *settings: Any
) -> list[Arranged | None]:
    convolve, gradient = _convolver(x.ndim - 2, *settings[:-1]), real(_channels_last(g))
    operands = _channels_last(x).node, _taps_first(weight).node
    by_x, by_weight = pull_back(convolve, operands, gradient, [True, True])
    assert by_x is not None and by_weight is not None
    by_bias = tw.sum(gradient, range(g.ndim - 1))
    return [_channels_first(by_x), _weight_of(by_weight), Arranged.of(by_bias)]


def _images(x: Arranged) -> Tensor:
    """The batch is optional."""
    if "float" not in x.dtype:
        raise Unsupported(f"pooling {x.dtype}")
    return real(_channels_last(x.reshaped([(), *x.dims][-4:])))


def _pooling(
    images: Tensor, result: Sequence[Any], size: Any, stride: Any, padding: Any
) -> tuple[list[int], list[int], list[tuple[int, int]]]:
    """The result's size tells how far `ceil_mode` reaches past the padding."""
    size, stride, padding = _each(size, 2), _each(stride or size, 2), _each(padding, 2)
    sides = zip(
        images.shape[1:3], known(*map(merged, result[-2:])), size, stride, padding, strict=True
    )
    pairs = [(pad, max((n - 1) * step + taps - pad - old, 0)) for old, n, taps, step, pad in sides]
    return size, stride, pairs


def _undilated(dilation: Sequence[int]) -> None:
    if set(dilation) != {1}:
        raise Unsupported("dilation")


def max_pool(
    out: Spec, x: Arranged, size: Any, stride: Any, padding: Any, dilation: Any, _: bool
) -> list[Arranged]:
    _undilated(dilation)
    images = _images(x)
    settings = _pooling(images, out.dims, size, stride, padding)
    result, windows = tw.max_pool(images, *settings), parse("max_pool", images, *settings, 1)
    # The first of the largest, or the last NaN. They are computed only if they are used.
    numbers = (along(images, 1) * images.shape[2] + along(images, 2) + 1)[None]
    places = (place for _, place in each_tap(numbers, windows))
    taps = [*zip((seen for _, seen in each_tap(images, windows)), places, strict=True)]
    found: Any = 0
    for seen, place in reversed(taps):
        found = tw.where((seen == result) & (place > 0), place, found)
    for seen, place in taps:
        found = tw.where(tw.isnan(seen), place, found)
    return [_channels_first(each).reshaped(out.dims) for each in (result, found - 1)]


def _averager(
    images: Tensor, result: Any, size: Any, stride: Any, padding: Any, *options: Any
) -> Callable[[Tensor], Tensor]:
    (is_ceiled, counts_padding, divisor), settings = options, (size, stride, padding)
    if is_ceiled or divisor or (any(padding) and not counts_padding):
        raise Unsupported("a divisor other than the window's size")
    return lambda x: tw.avg_pool(x, *_pooling(images, result, *settings))


def avg_pool(out: Spec, x: Arranged, *settings: Any) -> Arranged:
    images = _images(x)
    return _channels_first(_averager(images, out.dims, *settings)(images)).reshaped(out.dims)


def _pulled_back(
    out: Spec, pool: Callable[[Tensor], Tensor], images: Tensor, g: Arranged
) -> Arranged:
    (gradient,) = pull_back(pool, [images.node], _images(g), [True])
    assert gradient is not None
    return _channels_first(gradient).reshaped(out.dims)


def avg_pool_gradient(out: Spec, g: Arranged, x: Arranged, *settings: Any) -> Arranged:
    images = _images(x)
    return _pulled_back(out, _averager(images, g.dims, *settings), images, g)


def max_pool_gradient(
    out: Spec,
    g: Arranged,
    x: Arranged,
    size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    _: bool,
) -> Arranged:
    _undilated(dilation)
    images = _images(x)
    settings = _pooling(images, g.dims, size, stride, padding)
    return _pulled_back(out, lambda x: tw.max_pool(x, *settings), images, g)


def _by_rows(x: Arranged) -> Tensor:
    """Heads as [batch, heads, rows, size], in the view that the kernel undoes."""
    return tw.swapaxes(real(x.permuted([0, 2, 1, 3]).plain()), 1, 2)


def _unrepeated(x: Arranged) -> Arranged:
    """transformers copies each KV head for all its queries' heads, which the kernel needs not."""
    node, heads = x.tensor.node, x.axes[1]
    if node.op != "broadcast" or len(heads) != 2:
        return x
    shared = tuple(1 if axis == heads[1] else size for axis, size in enumerate(node.type.shape))
    return x.holding(Tensor(node.operands[0])) if node.operands[0].type.shape == shared else x


def _attender(is_causal: bool, mask: Arranged | None, scale: float | None) -> Callable[..., Tensor]:
    added = None if mask is None else mask.plain()
    return lambda q, k, v: tw.attention(q, k, v, mask=added, causal=is_causal, scale=scale)


def attention(
    out: Spec, q: Arranged, k: Arranged, v: Arranged, dropout: float, *options: Any
) -> list[Tensor]:
    if dropout:
        raise Unsupported("dropout")
    keys, values = _unrepeated(k), _unrepeated(v)
    heads = list(map(_by_rows, (q, keys, values) if keys.dims == values.dims else (q, k, v)))
    # PyTorch's gradient would read the scores' log-sum. Ours does not, so it is seldom computed.
    return [_attender(*options)(*heads), _log_sums(heads[0], heads[1], *options)]


def _log_sums(q: Tensor, k: Tensor, is_causal: bool, mask: Any, scale: float | None) -> Tensor:
    keys = tw.repeat(k, q.shape[1] // k.shape[1], 1)
    scores = contract(q, keys.mT, 2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if mask is None else scores + mask.plain()
    if is_causal:
        scores = tw.where(along(scores, -1) <= along(scores, -2), scores, -math.inf)
    sums = tw.logsumexp(scores, -1)
    return tw.where(sums == -math.inf, 0, sums)


def attention_gradients(
    out: Spec, g: Arranged, q: Arranged, k: Arranged, v: Arranged, *options: Any
) -> Sequence[Tensor | None]:
    heads = [_by_rows(x).node for x in (q, k, v)]
    return pull_back(_attender(*options), heads, _by_rows(g), [True] * 3)


def bridged(out: Spec, handle: str, operands: Sequence[Arranged]) -> list[Tensor]:
    """What `to_torch` made is traced again here, so that it fuses with its neighbours."""
    return results_of(traced_operation(handle)[0].function, [x.plain() for x in operands])
