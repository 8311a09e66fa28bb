"""What would make a profiled program faster. Each rule says what it would save."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.compiler.fusion import COSTLY
from tilewright.ir.graph import is_contiguous
from tilewright.ir.ops import GATHERS, SCATTERS
from tilewright.profiling.kernels import KernelProfile
from tilewright.sizes import format_size
from tilewright.units import amount, duration

BUSY, SATURATED = 0.8, 0.9  # of the matrix units, and of the bandwidth
WAITING = 0.15  # of the threads' time, at barriers
SHORT = 20  # times what an empty kernel takes
WORTH = 0.01  # of all the time, to be mentioned
_BLOCKS = "Each stored value takes loads of its own: larger blocks, as BSR has, share them"
_PYTHON = (
    "It is outside the kernels. Make fewer calls: larger batches, or one tw.jit for all. "
    "An argument with gaps, such as x[:, ::2], is copied there: take that slice inside tw.jit."
)

Finding = tuple[float, str] | None  # the share of the kernel's time that it would save


class Advice(NamedTuple):
    seconds: float  # that it would save, by the model
    rule: str
    subject: str
    text: str


def matrix_units(row: KernelProfile) -> Finding:
    products = row.total(lambda cost: cost.core.arithmetic_seconds(row.hardware)) / row.seconds
    if not products or products >= BUSY * (1 - row.waiting) or row.bound != "compute":
        return None
    if "attention" in row.name:
        remedy = "Its softmax takes much of the rest; a window or a shorter context cuts both"
    elif row.name.startswith("sparse"):
        remedy = _BLOCKS
    elif row.samples[0].kernel.products[0].operands[1].type.layout:
        remedy = "Give it more rows at a time, or try `tilewright tune`"
    else:
        remedy = "It packs its right operand on every call, which more rows at a time would repay"
    return 1 - products / BUSY, f"The matrix units are {products:.0%} busy. {remedy}."


def arithmetic(row: KernelProfile) -> Finding:
    if row.bound != "compute":
        return None
    kernel = row.samples[0].kernel
    if costly := sorted({node.op for node in kernel.nodes} & {*COSTLY}) * (not kernel.products):
        return 0.25, f"Its time goes to {' and '.join(costly)}: compute fewer, or fewer times."
    gain = row.hardware.rate("int8") / row.hardware.rate(row.kind)
    has_weights = kernel.products and kernel.products[0].operands[1].type.layout
    if has_weights and row.compute_share >= BUSY and gain > 1.2:
        text = (
            f"It is at {row.compute_share:.0%} of the {row.kind} peak. Int8's is {gain:.1f}x that."
        )
        return row.compute_share * (1 - 1 / gain), text
    return None


def bandwidth(row: KernelProfile) -> Finding:
    if row.bound != "bandwidth":
        return None
    used = f"It uses {row.bandwidth_share:.0%} of the bandwidth of {row.level}"
    if "attention" in row.name:
        remedy = 'kv_precision="int8" or a shorter context'
    elif row.samples[0].kernel.products:
        remedy = "narrower weights, or more rows for each reading of them"
    else:
        remedy = "a narrower type, or one tw.jit around it and its neighbours, which fuses them"
    if row.bandwidth_share > SATURATED:
        return 0.5, f"{used}, so only fewer bytes help. Halve them with {remedy}."
    return row.bandwidth_share / 2, f"{used}. Halve its bytes with {remedy}."


def cache_misses(row: KernelProfile) -> Finding:
    """Weights and arguments have to be read. Temporaries could have stayed near."""
    hardware, saved, largest = row.hardware, 0.0, 0.0
    if not hardware.caches or row.bound == "compute":
        return None
    last = hardware.caches[-1]
    near = hardware.stair(last.total / 2).read
    for sample in row.samples:
        for access in sample.cost.accesses:
            if access.is_temporary and access.working_set > last.total:
                far = hardware.stair(access.working_set).read
                saved += sample.runs * access.bytes * (1 / far - 1 / near)
                largest = max(largest, access.working_set)
    if not largest:
        return None
    return min(saved / row.seconds / row.roof_share, 0.9), (
        f"Its temporaries have a working set of {format_size(round(largest))}, which misses "
        f"{last.name}'s {format_size(last.total)}. Work in slices that fit, or avoid storing them."
    )


def barriers(row: KernelProfile) -> Finding:
    if row.waiting < WAITING or _is_short(row):
        return None
    return min(row.waiting, 1 - row.roof_share), (
        f"Threads wait at barriers for {row.waiting:.0%} of its time. It has too few or uneven "
        "tiles, or other programs take the cores: give it more rows, or use fewer threads."
    )


def stalls(row: KernelProfile) -> Finding:
    if row.bound != "latency":
        return None
    kernel = row.samples[0].kernel
    nodes = kernel.nodes if kernel.template in ("map", *SCATTERS) else []
    if _is_short(row):
        cause = f"It is over in {duration(row.seconds / row.runs)}: do more in each call"
    elif any(node.op in GATHERS + SCATTERS for node in nodes):
        cause = "It waits for scattered rows: sort the indices, or make the rows longer"
    elif not all(is_contiguous(node) for node in nodes):
        cause = "It goes through a strided view: keep the array in the order in which it is read"
    elif kernel.template == "cumsum":
        cause = "Each sum waits for the last, and a line takes one thread: use more, shorter lines"
    elif row.waiting >= 2 * WAITING:
        return None  # `barriers` has the cause
    elif row.name.startswith("sparse"):
        cause = _BLOCKS
    elif not nodes:
        cause = "It has too little work to hide its waits for memory: give it more rows at a time"
    else:
        cause = "Its lines are short, or each step waits for the last: make the last axis longer"
    rate = amount(row.bytes / row.seconds, "B/s")
    return 1 - 2 * row.roof_share, f"Neither arithmetic nor bandwidth ({rate}) bounds it. {cause}."


def _is_short(row: KernelProfile) -> bool:
    return row.seconds / row.runs < SHORT * row.hardware.kernel_seconds


RULES: Sequence[Callable[[KernelProfile], Finding]] = (
    matrix_units,
    arithmetic,
    bandwidth,
    cache_misses,
    barriers,
    stalls,
)


def advise(rows: Sequence[KernelProfile], seconds: float, in_python: float) -> list[Advice]:
    """The greatest saving first. Savings on one kernel overlap, and cannot be added."""
    advice = [
        Advice(found[0] * row.seconds, rule.__name__, f"{row.name}, {row.origin or '-'}", found[1])
        for row in rows
        for rule in RULES
        if (found := rule(row))
    ]
    if in_python > seconds / 10:
        advice.append(Advice(in_python, "python", "Python", _PYTHON))
    return sorted((each for each in advice if each.seconds >= WORTH * seconds), reverse=True)
