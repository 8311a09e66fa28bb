"""Views, concatenation, padding, gathers and scatters."""

from collections.abc import Sequence
from typing import Any

from tilewright import lang as tw
from tilewright.interop.pytorch.lowering.arranged import Arranged, Spec, Unsupported, flat, merged
from tilewright.interop.pytorch.lowering.pointwise import mapped
from tilewright.ir.graph import apply
from tilewright.ir.types import known, volume
from tilewright.lang import Tensor
from tilewright.lang.functions import real
from tilewright.lang.indexing import as_one_axis, scattered
from tilewright.lang.orders import inverse
from tilewright.lang.shapes import along
from tilewright.lang.tensor import take_rows
from tilewright.lang.views import padded, sliced

ALL = 2**62  # PyTorch ends an open slice beyond this


def view(out: Spec, x: Arranged, *_: Any) -> Arranged:
    return x.reshaped(out.dims)


def permute(out: Spec, x: Arranged, order: Sequence[int]) -> Arranged:
    return x.permuted(order)


def expand(out: Spec, x: Arranged, *_: Any) -> Arranged:
    return mapped(out, tw.asarray, x)


def _cut(x: Arranged, dim: int, part: slice) -> Arranged:
    x, axis = x.lined(dim)
    (size,) = known(x.tensor.node.type.shape[axis])
    return x.holding(Tensor(sliced(x.tensor.node, axis, range(size)[part])))


def _constants(*numbers: Any) -> None:
    if any(isinstance(number, Arranged) for number in numbers):
        raise Unsupported("a position that varies")


def slice_(out: Spec, x: Arranged, dim: int, start: Any, end: Any, step: Any) -> Arranged:
    _constants(start, end, step)
    if not start and step == 1 and (end is None or end >= ALL):
        return x
    return _cut(x, dim, slice(start, end, step))


def select(out: Spec, x: Arranged, dim: int, index: Any) -> Arranged:
    _constants(index)
    return _cut(x, dim, slice(index, index + 1 or None)).reshaped(out.dims)


def split(out: Spec, x: Arranged, sizes: Sequence[int], dim: int) -> list[Arranged]:
    starts = [sum(sizes[:count]) for count in range(len(sizes) + 1)]
    return [_cut(x, dim, slice(*starts[n : n + 2])) for n in range(len(sizes))]


def flip(out: Spec, x: Arranged, dims: Sequence[int]) -> Arranged:
    for dim in dims:
        x = _cut(x, dim, slice(None, None, -1))
    return x


def concat(out: Spec, parts: Sequence[Arranged | None], dim: int) -> Arranged:
    """The axes inside the joined one are merged into it, so that whole lines are copied."""
    filled = [x.holding(tw.astype(x.tensor, out.dtype)) for x in parts if x is not None]
    if len(filled) == 1:
        return filled[0]
    dim, first = dim % len(out.dims), filled[0]
    order = first.order if first.dims[dim] else list(range(first.ndim))
    place = order.index(dim)
    outer, inner = (
        flat(first.dims[n] for n in part) for part in (order[:place], order[place + 1 :])
    )
    if not all(isinstance(size, int) for size in inner):
        order, outer, inner = [*order[:place], *order[place + 1 :], dim], outer + inner, ()
    lines = [x.permuted(order).spelled((*outer, merged(x.dims[dim] + inner))) for x in filled]
    joined = Arranged.of(tw.concat(lines, -1)).reshaped([out.dims[each] for each in order])
    return joined.permuted(inverse(order))


def pad(out: Spec, x: Arranged, widths: Sequence[int], value: Any) -> Arranged:
    _constants(value)
    pairs = [*zip(widths[::2], widths[1::2], strict=True)]
    if x.dtype != "float32" and value:
        return Arranged.of(tw.pad(x.plain(), [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1], value))
    for dim, (before, after) in enumerate(pairs, 1):
        if before or after:
            x, axis = x.lined(-dim)
            x = x.holding(Tensor(padded(x.tensor.node, axis, before, after, float(value))))
    return x.holding(Tensor(apply("copy", x.tensor.node)))


def repeat(out: Spec, x: Arranged, counts: Sequence[int]) -> Tensor:
    return tw.tile(x.plain(), counts)


def slice_scatter(
    out: Spec, x: Arranged, part: Arranged, dim: int, start: Any, end: Any, step: Any
) -> Arranged:
    _constants(start, end, step)
    if step != 1:
        raise Unsupported("a step")
    if not start and (end is None or end >= ALL):
        return part
    chosen = range(*known(merged(x.dims[dim])))[start:end]
    around = _cut(x, dim, slice(chosen.start)), part, _cut(x, dim, slice(chosen.stop, None))
    return concat(out, [None if 0 in each.dims[dim] else each for each in around], dim)


def _rows(table: Arranged, dim: int, indices: Arranged) -> Arranged:
    """The indices' axes take the place of the table's `dim`."""
    others = [each for each in range(table.ndim) if each != dim]
    rest = [table.dims[each] for each in others]
    source = table.permuted([dim, *others]).spelled((merged(table.dims[dim]), *flat(rest)))
    rows = take_rows(source, indices.spelled(flat(indices.dims)))
    count = indices.ndim
    order = [*range(count, count + dim), *range(count), *range(count + dim, count + len(rest))]
    return Arranged.of(rows, [*indices.dims, *rest]).permuted(order)


def embedding(out: Spec, table: Arranged, ids: Arranged, *_: Any) -> Arranged:
    return _rows(table, 0, ids)


def index_select(out: Spec, x: Arranged, dim: int, indices: Arranged) -> Arranged:
    if not x.ndim:
        raise Unsupported("an axis of a single number")
    return _rows(x, dim % x.ndim, indices).reshaped(out.dims)


def _from_the_end(indices: Arranged, size: int | str) -> Arranged:
    if indices.dtype == "bool":
        raise Unsupported("a mask as an index")
    i = indices.tensor
    return indices.holding(tw.where(i < 0, i + known(size)[0], i))


def index(out: Spec, x: Arranged, indices: Sequence[Arranged | None]) -> Tensor | Arranged:
    given = {
        dim: _from_the_end(each, merged(x.dims[dim]))
        for dim, each in enumerate(indices)
        if each is not None
    }
    if len(given) == 1:
        return _rows(x, *given.popitem())
    return x.plain()[tuple(given[n].plain() if n in given else slice(None) for n in range(x.ndim))]


def gather(out: Spec, x: Arranged, dim: int, indices: Arranged, *_: Any) -> Tensor:
    if not x.ndim or x.ndim != indices.ndim:
        raise Unsupported("an axis of a single number")
    own = indices.plain()
    return x.plain()[tuple(own if n == dim % x.ndim else along(own, n) for n in range(x.ndim))]


def scatter(out: Spec, x: Arranged, dim: int, indices: Arranged, new: Any) -> Arranged:
    """Into one place of each line, as in the gradients of losses and maxima."""
    one_each = [volume(() if n == dim % x.ndim else each) for n, each in enumerate(x.dims)]
    is_tensor = isinstance(new, Arranged)
    given = [indices, new] if is_tensor and new.ndim else [indices]
    if not x.ndim or any(list(map(volume, each.dims)) != one_each for each in given):
        raise Unsupported("other than one index for each line")
    x, axis = x.lined(dim)
    checked = tw.arange(x.tensor.shape[axis])[indices.beside(x)]
    fill = tw.astype(new.beside(x) if is_tensor else new, x.dtype)
    return x.holding(tw.where(along(x.tensor, axis) == checked, fill, x.tensor))


def scatter_add(out: Spec, x: Arranged, dim: int, indices: Arranged, values: Arranged) -> Tensor:
    if "float" not in x.dtype or not 0 < x.ndim == indices.ndim == values.ndim:
        raise Unsupported("other than adding floats along an axis")
    table, own = x.plain(), tw.astype(indices.plain(), "int64")
    places = tw.zeros_like(own)
    for axis, size in enumerate(known(*table.node.type.shape)):
        places = places * size + (own if axis == dim % x.ndim else along(own, axis))
    places = tw.where((own >= 0) & (own < table.shape[dim]), places, -1)
    added = values.plain()[tuple(map(slice, own.shape))]
    return tw.reshape(tw.scatter_add(tw.reshape(table, -1), places, added), table.shape)


def _added_rows(out: Spec, ids: Arranged, rows: Arranged) -> Arranged:
    """Zeros, with each row added at its id."""
    outer, inner = flat(ids.dims), flat(out.dims[1:])
    values = real(rows.spelled(outer + inner))
    table = scattered(ids.spelled(outer), values, merged(out.dims[0]), is_checked=False)
    return Arranged.of(table, [(merged(out.dims[0]),), *out.dims[1:]])


def embedding_gradient(
    out: Spec, g: Arranged, ids: Arranged, _: Any, padding: int, by_frequency: bool
) -> Arranged:
    if by_frequency:
        raise Unsupported("scaling by frequency")
    if padding >= 0:
        lines = Spec(g.dims, g.dtype)
        g = mapped(
            lines, lambda g, i: tw.where(i == padding, 0, g), g, ids.reshaped([*ids.dims, ()])
        )
    return _added_rows(out, ids, g)


def _added_along_several(x: Arranged, indices: Sequence[Arranged | None], values: Tensor) -> Tensor:
    given = {
        dim: _from_the_end(each, merged(x.dims[dim])).plain()
        for dim, each in enumerate(indices)
        if each is not None
    }
    # As in NumPy, the indices' axes stay in place only if the indexed ones are neighbours.
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [dim for dim in range(x.ndim) if dim not in given]
    order = [*others[:first], *given, *others[first:]]
    table = tw.permute_dims(x.plain(), order)
    ids, rows = as_one_axis(table, [*given.values()], first)
    added = tw.reshape(tw.scatter_add(rows, ids, values, first), table.shape)
    return tw.permute_dims(added, inverse(order))


def index_put(
    out: Spec, x: Arranged, indices: Sequence[Arranged | None], values: Arranged, adds: bool
) -> Tensor | Arranged:
    if not adds or "float" not in x.dtype:
        raise Unsupported("other than adding floats")
    if len(indices) != 1 or indices[0] is None:
        return _added_along_several(x, indices, values.plain())
    ids = _from_the_end(indices[0], merged(x.dims[0]))
    rows = expand(Spec([*ids.dims, *out.dims[1:]], values.dtype), values)
    return mapped(out, tw.add, x, _added_rows(out, ids, rows))
