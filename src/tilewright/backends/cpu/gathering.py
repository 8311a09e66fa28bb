"""Copies a block of a product's operand into rows or panels, through any view of it.

The block is taken in runs along whichever side is dense in memory. For each run, a table has the
address of every line of the other side, or that of some zeros where the line is padding.
"""

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.frame import Frame
from tilewright.backends.cpu.matmul.staging import LANE_BYTES, Target, transpose
from tilewright.backends.cpu.nest import Span
from tilewright.backends.cpu.values import Int, Pointer, Value, item_bytes, minimum
from tilewright.compiler.products import Axis, Operand, moved

LONGEST = 512  # of either side of a block
AHEAD = 4  # lines to prefetch
SPARE = 32  # entries after a table's last


def gather(
    frame: Frame, operand: Operand, batch: Int, lines: Span, depth: Span, target: Target
) -> None:
    """As [lines, depth], or into panels as [depth, lines]. Either may overrun by a vector."""
    k, base = frame.k, frame.start(operand.base)
    unit = Axis(1, (1, *[0] * len(operand.limits)))
    sides = [(operand.lines, lines), (operand.depth, depth)][:: -1 if target.panel else 1]
    is_dense = [bool(axes) and axes[-1].steps == unit.steps for axes, _ in sides]
    transposes = not is_dense[1] and (is_dense[0] or bool(target.panel))
    (outer_axes, outer), (inner_axes, inner) = sides[:: -1 if transposes else 1]
    inner_axes = inner_axes if any(is_dense) else [*inner_axes, unit]

    origin = moved(operand.origin, operand.batch, batch)
    firsts = [k.stack("int64", LONGEST) for _ in origin]
    with k.loop(0, outer.length) as line:
        for table, value in zip(firsts, moved(origin, outer_axes, outer.start + line), strict=True):
            table[line] = value
    addresses, zeros = k.stack("int64", LONGEST + SPARE), k.stack("float32", LONGEST)
    zeros.clear(inner.length)
    with k.loop(outer.length, outer.length + SPARE) as line:
        addresses[line] = zeros.address
    done = k.variable(0)
    with k.repeat() as leave_if:
        leave_if(done.value >= inner.length)
        first, run = inner.start + done.value, inner_axes[-1].size
        length = minimum(run - first % run, inner.length - done.value)
        shift, *shifts = moved([0] * len(origin), inner_axes, first)
        with k.loop(0, outer.length) as line:
            address = (base + (firsts[0][line] + shift)).address
            for table, more, limit in zip(firsts[1:], shifts, operand.limits, strict=True):
                bound = table[line] + more
                address = ((bound >= 0) & (bound < limit)).select(address, zeros.address)
            addresses[line] = address
        corner = target.at(done.value, 0) if transposes else target.at(0, done.value)
        sizes = k.value(outer.length), k.value(length)
        copy = _transposed if transposes else _copied
        k.outline(copy, addresses, base.dtype, *sizes, target._replace(start=corner))
        done.value += length


def _copied(
    k: Builder, addresses: Pointer, dtype: str, count: Value, length: Value, target: Target
) -> None:
    chunk = max(target.panel, CACHE_LINE // 4)
    whole = length - length % chunk
    with k.loop(0, count) as row:
        line, later = (k.pointer(addresses[at], dtype) for at in (row, row + AHEAD))
        with k.loop(0, whole, chunk) as column:
            for offset in range(0, chunk, k.lanes):
                if offset * item_bytes(dtype) % CACHE_LINE == 0:
                    (later + column + offset).prefetch()
                values = (line + column + offset).load(k.lanes).astype("float32")
                target.at(row, column + offset).store(values)
        with k.loop(whole, length, k.lanes) as column:
            values = (line + column).load(k.lanes, length - column).astype("float32")
            target.at(row, column).store(values)


def _transposed(
    k: Builder, addresses: Pointer, dtype: str, count: Value, length: Value, target: Target
) -> None:
    whole = length - length % (LANE_BYTES // 4)
    with k.loop(0, count, k.lanes) as column:
        lines = [k.pointer(addresses[column + lane], dtype) for lane in range(k.lanes)]
        later = [k.pointer(addresses[column + k.lanes + lane], dtype) for lane in range(k.lanes)]
        with k.blocks(0, whole, CACHE_LINE // 4) as (first, rows):
            for line in later:
                (line + first).prefetch()
            part = target._replace(start=target.at(first, 0))
            transpose([line + first for line in lines], rows, part, column)
        with k.loop(whole, length) as row, k.loop(0, k.lanes) as lane:
            value = k.pointer(addresses[column + lane], dtype)[row]
            target.at(row, column + lane).store(value.astype("float32"))
