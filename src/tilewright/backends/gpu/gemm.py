"""The GEMM template. One kernel serves plans and the library, every type, batches and groups."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.backends.gpu import numbers
from tilewright.backends.gpu.encoding import Matrix
from tilewright.backends.gpu.frame import Size
from tilewright.backends.gpu.launch import Launch, ceil_div, power_of_two
from tilewright.backends.gpu.targets import Target
from tilewright.backends.gpu.tiles import FEW_ROWS, Tiles, Work, choose_tiles
from tilewright.formats import int4
from tilewright.formats.float8 import BLOCK

BAND = tl.constexpr(8)  # blocks of rows that go through the columns together, and share B in L2
_BLOCK = tl.constexpr(BLOCK)
_GROUP, _RUN, _ZERO = map(tl.constexpr, (int4.GROUP, int4.RUN, int4.ZERO))
# How an operand's tile is fetched: by the copy engine, in the order of its memory; or by pointers,
# whose offsets within the tile take half the registers unless they are far apart; or decoded.
BY_LINE, BY_DEPTH, POINTERS, FAR_POINTERS, CODES = map(tl.constexpr, range(5))


@triton.jit
def _decode_int4(lines, is_wanted, start, depth, LINES: tl.constexpr, DEPTH: tl.constexpr):
    """[LINES, DEPTH] of codes times multipliers, from where each line begins."""
    run = start // _RUN + tl.arange(0, DEPTH // _RUN)[None, :]
    group = start // _GROUP + tl.arange(0, DEPTH // _GROUP)[None, :]
    words = tl.load(lines.to(tl.pointer_type(tl.int32)) + run, is_wanted & (run < depth // _RUN), 0)
    multipliers = tl.load(lines + depth // 2 + group, is_wanted & (group < depth // _GROUP), 0)
    member = tl.arange(0, _RUN)[None, None, :]
    codes = words[:, :, None] >> member % 4 * 8 + member // 4 * 4 & 15
    # In the low bits of 2^23 a code is a float already. Converting would outlast the loads.
    values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + _ZERO)
    values = values.reshape(LINES, DEPTH // _GROUP, _GROUP) * multipliers.to(tl.float32)[:, :, None]
    return values.reshape(LINES, DEPTH)


@triton.jit
def _fetch(
    matrix, strides, group, first, stop, start, depth,
    LINES: tl.constexpr, DEPTH: tl.constexpr, HOW: tl.constexpr, IS_LEFT: tl.constexpr,
    context=None, GATHER: tl.constexpr = None,
):  # fmt: skip
    """[LINES, DEPTH] of A or [DEPTH, LINES] of B: zeros past the depth, anything past `stop`."""
    if HOW == BY_LINE:
        tile = matrix.load([group * strides[0], first, start]).reshape(LINES, DEPTH)
        tile = tile if IS_LEFT else tile.T
    elif HOW == BY_DEPTH:
        tile = matrix.load([group * strides[0], start, first]).reshape(DEPTH, LINES)
        tile = tile.T if IS_LEFT else tile
    elif HOW == CODES:
        line = first + tl.arange(0, LINES)[:, None]
        lines = matrix + group.to(tl.int64) * strides[0] + line.to(tl.int64) * strides[1]
        tile = _decode_int4(lines, line < stop, start, depth, LINES, DEPTH).T
    else:
        line, step = tl.arange(0, LINES), tl.arange(0, DEPTH)
        line = line[:, None] if IS_LEFT else line[None, :]
        step = step[None, :] if IS_LEFT else step[:, None]
        mask = (line < stop - first) & (step < depth - start)
        if GATHER is not None:
            tile = GATHER(context, group, first + line, start + step, mask)
        else:
            if HOW == FAR_POINTERS:
                line, step = line.to(tl.int64), step.to(tl.int64)
            corner = group.to(tl.int64) * strides[0] + first.to(tl.int64) * strides[1]
            corner += tl.cast(start, tl.int64) * strides[2]
            tile = tl.load(matrix + corner + (line * strides[1] + step * strides[2]), mask, 0.0)
    return tile


@triton.jit
def _scales(scales, strides, group, line, stop, block):
    place = group.to(tl.int64) * strides[0] + line * strides[1] + block * strides[2]
    return tl.load(scales + place, line < stop, 0)


@triton.jit
def _step(sums, x, y, scale, DOT: tl.constexpr, IS_TF32: tl.constexpr):
    """Add the product of [rows, depth] and [depth, columns]."""
    if scale is not None:
        if not DOT.is_fp8():
            x, y = numbers.convert(x, DOT), numbers.from_float8(y, DOT)
        # Hopper sums float8 products in about 14 bits, so each block starts from zero.
        sums = tl.fma(numbers.dot(x, y, tl.full(sums.shape, 0, tl.float32), False), scale, sums)
    elif tl.int8 == DOT:
        # The units take signed bytes. Unsigned ones give up 128, and its products are added.
        if x.dtype == tl.uint8:
            x = (x ^ 0x80).to(tl.int8, bitcast=True)
            sums += 128 * tl.sum(y.to(tl.int32), 0)[None, :]
        if y.dtype == tl.uint8:
            y = (y ^ 0x80).to(tl.int8, bitcast=True)
            sums += 128 * tl.sum(x.to(tl.int32), 1)[:, None]
        sums = numbers.dot(x, y, sums, False)
    else:
        sums = numbers.dot(numbers.convert(x, DOT), numbers.convert(y, DOT), sums, IS_TF32)
    return sums


@triton.jit
def _read_sizes(group_sizes, groups, rows, SLOTS: tl.constexpr, IS_MASKED: tl.constexpr):
    """Sizes that do not fit the rows are replaced by ones that cover them all."""
    slot = tl.arange(0, SLOTS)
    sizes = tl.load(group_sizes + slot, slot < groups, 0)
    is_valid = (tl.min(sizes) >= 0) & (tl.max(sizes) <= rows)
    if not IS_MASKED:
        is_valid &= tl.sum(sizes.to(tl.int64)) == rows
    covering = tl.where(slot < (groups if IS_MASKED else 1), rows, 0)
    return tl.where(is_valid, sizes.to(tl.int32), covering), is_valid


@triton.jit(do_not_specialize=["rows", "groups"])
def gemm(
    context, a, b, twin, a_strides, b_strides, twin_strides,
    a_scales, b_scales, twin_scales, a_scale_strides, b_scale_strides,
    group_sizes, groups, rows, columns, depth,
    FINISH: tl.constexpr, DOT: tl.constexpr, SUM: tl.constexpr, IS_TF32: tl.constexpr,
    FLOAT8_GAIN: tl.constexpr, SLOTS: tl.constexpr, IS_MASKED: tl.constexpr,
    FETCH_A: tl.constexpr, FETCH_B: tl.constexpr, OVERLAPS: tl.constexpr,
    GATHER_A: tl.constexpr, GATHER_B: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, num_stages: tl.constexpr,
):  # fmt: skip
    """Each program takes tiles until none is left. `twin` is a second B for the same A.

    Without `group_sizes`, each group has all the `rows`. With them, the groups either lie end to
    end in one A, or are masked: each has an A of its own, and uses the first rows.
    """
    rows = numbers.size(rows)
    across, each = tl.cdiv(columns, COLUMNS), tl.cdiv(rows, ROWS)
    down = groups * each
    if group_sizes is not None:
        sizes, is_valid = _read_sizes(group_sizes, groups, rows, SLOTS, IS_MASKED)
        blocks = tl.cdiv(sizes, ROWS)
        block_ends, down = tl.cumsum(blocks), tl.sum(blocks)

    # Hoisting a tile's addresses out of this loop would keep them in registers that the sums need.
    own, programs = tl.program_id(0), tl.num_programs(0)
    for tile in tl.range(own, down * across, programs, flatten=OVERLAPS, disable_licm=not OVERLAPS):
        band, within = tile // (across * BAND) * BAND, tile % (across * BAND)
        height = tl.minimum(down - band, BAND)
        block, left = band + within % height, within // height * COLUMNS
        if group_sizes is None:
            group, top, bottom = block // each, block % each * ROWS, rows
        else:
            before = block_ends <= block
            group = tl.sum(before.to(tl.int32))
            top = (block - tl.sum(tl.where(before, blocks, 0))) * ROWS
            bottom = tl.sum(tl.where(tl.arange(0, SLOTS) == group, sizes, 0))
            if not IS_MASKED:
                first = tl.sum(tl.where(before, sizes, 0))
                top, bottom = top + first, bottom + first
        row, column = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]

        sums, twin_sums = tl.zeros((ROWS, COLUMNS), SUM), tl.zeros((ROWS, COLUMNS), SUM)
        # Only a loop that has stages of its own fetches ahead what is no operand, as scales are.
        for start in tl.range(0, depth, DEPTH, num_stages=num_stages if FLOAT8_GAIN else None):
            strip = group, top, bottom, start, depth
            x = _fetch(a, a_strides, *strip, ROWS, DEPTH, FETCH_A, True, context, GATHER_A)
            place = group, left, columns, start, depth
            y = _fetch(b, b_strides, *place, COLUMNS, DEPTH, FETCH_B, False, context, GATHER_B)
            if twin is not None:
                z = _fetch(twin, twin_strides, *place, COLUMNS, DEPTH, FETCH_B, False)
            if FLOAT8_GAIN:
                step, panel, gain = start // _BLOCK, left // _BLOCK, 1.0 * FLOAT8_GAIN
                if a_scales is not None:
                    gain *= _scales(a_scales, a_scale_strides, group, row, bottom, step)
                scale = _scales(b_scales, b_scale_strides, group, panel, columns, step)
                sums = _step(sums, x, y, gain * scale, DOT, IS_TF32)
                if twin is not None:
                    scale = _scales(twin_scales, b_scale_strides, group, panel, columns, step)
                    twin_sums = _step(twin_sums, x, z, gain * scale, DOT, IS_TF32)
            else:
                sums = _step(sums, x, y, None, DOT, IS_TF32)
                if twin is not None:
                    twin_sums = _step(twin_sums, x, z, None, DOT, IS_TF32)

        results, twin_results = sums, twin_sums
        if not FLOAT8_GAIN:
            if a_scales is not None:
                factors = _scales(a_scales, a_scale_strides, group, row, bottom, 0)
                results, twin_results = results * factors, twin_results * factors
            if b_scales is not None:  # only the library has these, and it has no twins
                results *= _scales(b_scales, b_scale_strides, group, column, columns, 0)
        if group_sizes is not None and results.dtype.is_floating():
            results = tl.where(is_valid, results, float("nan"))
        live, inside = row < bottom, column < columns
        row, column = tl.where(live, row, 0).to(tl.int64), column.to(tl.int64)
        FINISH(context, group.to(tl.int64), row, live, column, inside, results, twin_results)


class Product(NamedTuple):
    """`kind` is the type that the matrix units multiply, "tf32" or "float8"."""

    kind: str
    a: Matrix
    bs: Sequence[Matrix]
    rows: Size  # `a.shape` has only a bound
    out_bytes: int  # of one result
    group_sizes: torch.Tensor | None = None
    is_masked: bool = False

    @property
    def groups(self) -> int:
        return max(self.a.shape[0], self.bs[0].shape[0])

    @property
    def is_ragged(self) -> bool:
        """Whether the groups share the rows of one A."""
        return self.group_sizes is not None and not self.is_masked

    @property
    def work(self) -> Work:
        (_, rows, depth), b, groups = self.a.shape, self.bs[0], self.groups
        if self.is_ragged:
            rows, groups = ceil_div(rows, groups), min(groups, rows)
        widths = self.a.values.itemsize, b.values.itemsize, self.out_bytes
        sizes = max(power_of_two(rows), FEW_ROWS), b.shape[1], depth, power_of_two(groups)
        kinds = b.is_float8, b.strides[2] != 1
        return Work(self.kind, *widths, *kinds, *sizes, len(self.bs), b.is_int4)


def multiply(
    product: Product, target: Target, finish: Any, context: Any, tiles: Tiles | None = None
) -> Launch:
    """`finish(context, group, row, live, column, inside, sums, twin_sums)` stores each tile."""
    kind, a, bs, rows, _, group_sizes, is_masked = product
    b, work, groups = bs[0], product.work, product.groups
    tiles = tiles or choose_tiles(work, target)
    blocks = ceil_div(a.shape[1], tiles.rows)
    blocks = min(blocks + groups, a.shape[1]) if product.is_ragged else blocks * groups
    programs = blocks * ceil_div(b.shape[1], tiles.columns)

    fetch_a, fetch_b, *others = orders = list(map(_engine_order, (a, *bs)))
    # A tile of few rows is mostly padding, which pointers leave out and the copy engine does not.
    uses_tma = target.has_tma and tiles.rows > FEW_ROWS and max(tiles[:3]) <= 256
    uses_tma = uses_tma and None not in orders and others in ([], [fetch_b]) and not b.is_int4
    # The copy engine starts on 16 bytes of the dense axis, and a group may start on any row.
    uses_tma = uses_tma and not (product.is_ragged and fetch_a == BY_DEPTH.value)
    if uses_tma:
        resident = target.shared_bytes // (tiles.stages * work.stage_bytes(*tiles[:3]))
        programs = min(programs, target.units * min(max(resident, 1), 2))
    else:
        steps = [abs(step) for each in (a, *bs) for step in each.strides[1:]]
        fetch_a = fetch_b = (FAR_POINTERS if max(steps) * sum(tiles[:3]) >> 31 else POINTERS).value
        fetch_b = CODES.value if b.is_int4 else fetch_b
    operands = [_operand(a, tiles.rows, tiles.depth, fetch_a)]
    operands += [_operand(each, tiles.columns, tiles.depth, fetch_b) for each in bs]
    values, strides = zip(*operands, *[(None, None)] * (2 - len(bs)), strict=True)

    is_fnuz = [each.values.dtype == torch.float8_e4m3fnuz for each in (a, b)]
    return Launch(
        gemm, (programs,), context, *values, *strides,
        a.scales, b.scales, bs[1].scales if bs[1:] else None, _scale_strides(a), _scale_strides(b),
        group_sizes, groups, rows, b.shape[1], a.shape[2],
        FINISH=finish,
        DOT=_dot_type(kind, b),
        SUM={"float64": tl.float64, "int8": tl.int32}.get(kind, tl.float32),
        IS_TF32=kind == "tf32" and target.has_tf32,
        FLOAT8_GAIN=2 ** sum(is_fnuz) * b.is_float8,
        SLOTS=0 if group_sizes is None else power_of_two(max(groups, 16)),
        IS_MASKED=is_masked, FETCH_A=fetch_a, FETCH_B=fetch_b,
        GATHER_A=a.gather, GATHER_B=b.gather,
        OVERLAPS=uses_tma and group_sizes is None and not b.is_float8,
        ROWS=tiles.rows, COLUMNS=tiles.columns, DEPTH=tiles.depth,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def _dot_type(kind: str, b: Matrix) -> Any:
    if kind == "float8":
        return tl.float8e4b8 if b.values.dtype == torch.float8_e4m3fnuz else tl.float8e4nv
    return tl.float32 if kind == "tf32" else getattr(tl, kind)


def _engine_order(matrix: Matrix) -> int | None:
    """The copy engine needs one dense axis, and the others on multiples of 16 bytes."""
    group, line, step = matrix.strides
    steps = [max(line, step), *[group] * (matrix.shape[0] > 1)]
    is_aligned = all(each > 0 and each * matrix.values.itemsize % 16 == 0 for each in steps)
    if min(line, step) != 1 or not is_aligned or matrix.values.data_ptr() % 16 or 0 in matrix.shape:
        return None
    return int((BY_LINE if step == 1 else BY_DEPTH).value)


def _operand(
    matrix: Matrix, lines: int, depth: int, how: int | None
) -> tuple[Any, tuple[int, ...]]:
    (groups, *shape), (group, *strides) = matrix.shape, matrix.strides
    if how not in (BY_LINE.value, BY_DEPTH.value):
        return matrix.values, (group * (groups > 1), *strides)
    order = slice(None, None, 1 if how == BY_LINE.value else -1)
    shape, strides, block = shape[order], strides[order], [lines, depth][order]
    group = group if groups > 1 else shape[0] * strides[0]
    descriptor = TensorDescriptor(matrix.values, [groups, *shape], [group, *strides], [1, *block])
    return descriptor, (int(groups > 1),)


def _scale_strides(matrix: Matrix) -> tuple[int, ...] | None:
    if matrix.scales is None:
        return None
    group, *others = matrix.scales.stride()
    return group * (len(matrix.scales) > 1), *others
