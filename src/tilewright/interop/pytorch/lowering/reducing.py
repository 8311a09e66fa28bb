"""Reductions, softmaxes and norms."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang as tw
from tilewright.interop.pytorch.lowering.arranged import Arranged, Spec, Unsupported, flat, merged
from tilewright.interop.pytorch.lowering.pointwise import Lower
from tilewright.ir.types import INDEX_TYPES
from tilewright.lang import Tensor, reductions
from tilewright.lang.functions import real
from tilewright.lang.layers import moments
from tilewright.lang.rules import apart


def _floats(x: Arranged) -> Tensor:
    if "float" not in x.dtype:
        raise Unsupported(f"a reduction of {x.dtype}")
    return real(x.tensor)


def _axes(x: Arranged, dim: Any) -> tuple[int, ...]:
    """No dims, as a list too, means all of them."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return flat(x.axes[each] for each in dims) if x.ndim else ()


def reduction(function: Callable[..., Tensor]) -> Lower:
    def lower(out: Spec, x: Arranged, dim: Any = None, *_: Any) -> Arranged:
        _floats(x)
        x = x.holding(tw.astype(x.tensor, out.dtype))
        return x.holding(function(_floats(x), _axes(x, dim), True)).reshaped(out.dims)

    return lower


def sum_(out: Spec, x: Arranged, dim: Any = None, *_: Any) -> Arranged:
    if x.dtype in ("bool", *INDEX_TYPES) and out.dtype in INDEX_TYPES:
        return x.holding(tw.sum(x.tensor, _axes(x, dim), True)).reshaped(out.dims)
    return reduction(tw.sum)(out, x, dim)  # type: ignore[no-any-return]


def any_(out: Spec, x: Arranged, dim: Any = None, *_: Any) -> Arranged:
    axes = () if dim == [] else _axes(x, dim)
    return x.holding(tw.any(x.tensor, axes, True)).reshaped(out.dims)


def variance(out: Spec, x: Arranged, dim: Any, correction: Any, *_: Any) -> Arranged:
    return variance_and_mean(out, x, dim, correction)[0]


def variance_and_mean(out: Spec, x: Arranged, dim: Any, correction: Any, *_: Any) -> list[Arranged]:
    axes, correction = _axes(x, dim), 1 if correction is None else correction
    centre, spread = moments(_floats(x), axes)
    if isinstance(correction, Arranged) or correction:
        count = reductions.count(x.tensor, axes)
        correction = correction.spelled(()) if isinstance(correction, Arranged) else correction
        spread = spread * (count / tw.maximum(real(count - correction), 0))
    return [x.holding(each).reshaped(out.dims) for each in (spread, centre)]


def _place_of(sign: int, out: Spec, x: Arranged, dim: int | None) -> Arranged:
    """Of the first of the largest, or the smallest. NaN outranks both."""
    x = x.reshaped([flat(x.dims)]) if dim is None else x
    x, _ = x.lined(dim or 0, is_last=True)
    keys = _floats(x) * sign
    keys = tw.where(tw.any(tw.isnan(keys), -1, True), real(tw.isnan(keys)), keys)
    return x.holding(tw.top_k(keys, 1)[1]).reshaped(out.dims)


def place_of(sign: int) -> Lower:
    return lambda out, x, dim, _: _place_of(sign, out, x, dim)


def extreme_and_place(sign: int) -> Lower:
    extreme = reduction(tw.max if sign > 0 else tw.min)
    return lambda out, x, dim, _: [extreme(out, x, dim), _place_of(sign, out, x, dim)]


def along_a_line(function: Callable[[Tensor, int], Tensor]) -> Lower:
    def lower(out: Spec, x: Arranged, dim: int, *_: Any) -> Arranged:
        x, axis = x.lined(dim)
        return x.holding(function(tw.astype(x.tensor, out.dtype), axis))

    return lower


def _lines(x: Arranged, count: int) -> Arranged:
    """With the last dims as one, which is innermost."""
    dims = x.dims
    return x.reshaped([*dims[:-count], flat(dims[-count:])]).lined(-1, is_last=True)[0]


def _vector(x: Arranged | None, default: float) -> Tensor | float:
    return default if x is None else real(x.spelled([merged(flat(x.dims))]))


def layer_norm(
    out: Spec, x: Arranged, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> list[Arranged]:
    lines = _lines(x, len(shape))
    values, ones = _floats(lines), [*x.dims[: -len(shape)], *[()] * len(shape)]
    result = tw.layer_norm(values, _vector(weight, 1), _vector(bias, 0), eps)
    centre, spread = apart("saved", lambda: moments(values, -1))
    statistics = (
        lines.holding(each).reshaped(ones) for each in (centre, 1 / tw.sqrt(spread + eps))
    )
    return [lines.holding(result).reshaped(out.dims), *statistics]


def batch_norm(
    out: Spec, x: Arranged, weight: Any, bias: Any, mean: Any, variance: Any, _: Any, eps: float
) -> list[Arranged | None]:
    """With the running statistics."""
    x, axis = x.lined(1)
    channels = (slice(None), *[None] * (x.tensor.ndim - 1 - axis))
    vectors = _vector(weight, 1), _vector(bias, 0), _vector(mean, 0), _vector(variance, 1)
    weight, bias, mean, variance = (v[channels] if isinstance(v, Tensor) else v for v in vectors)
    return [x.holding(tw.batch_norm(x.tensor, weight, bias, mean, variance, eps)), None, None]
