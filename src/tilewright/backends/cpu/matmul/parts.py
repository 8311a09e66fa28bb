"""A long sum with a small result has too few tiles for the threads, so they share out K.

The job becomes a batch of shallower products, whose results are then added. Only the shape decides
on the parts, so the number of threads does not change how they round.
"""

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.matmul import epilogue
from tilewright.backends.cpu.matmul.job import MOST_PARTS, Job
from tilewright.backends.cpu.matmul.recipe import Recipe
from tilewright.backends.cpu.microkernel import Rows
from tilewright.backends.cpu.record import Record
from tilewright.backends.cpu.values import (
    Int,
    Pointer,
    Value,
    ceil_div,
    item_bytes,
    maximum,
    minimum,
    round_up,
)

SHALLOWEST = 16_384  # of a part
DEPTH_PER_SIDE = 128  # so that the parts' results are under 1% of either operand


class Parts(Record):
    """What the batch's job points to, and the job that it replaced."""

    count: Value
    a_stride: Value
    b_stride: Value
    c_stride: Value
    bias_stride: Value
    whole: Job

    def address_of(self, field: str) -> Value:
        return (self.words + self.index(field)).address


def can_cut(recipe: Recipe) -> bool:
    return recipe.has_rivals and recipe.activation is None  # which would be applied to each part


def cut(k: Builder, recipe: Recipe, job: Job, parts: Parts) -> None:
    """Rewrite the job, if it gains or its settings say so. Its c then needs memory."""
    most = job.k // maximum(SHALLOWEST, DEPTH_PER_SIDE * maximum(job.m, job.n))
    # Even when asked for, the parts' results take no more memory than an operand.
    wanted = k.variable(maximum(minimum(job.settings.parts, job.k // minimum(job.m, job.n)), 1))
    with k.repeat() as leave_if:  # a power of two, as threads mostly are
        leave_if((job.settings.parts > 0) | (2 * wanted.value > minimum(most, MOST_PARTS)))
        wanted.value *= 2
    job.settings.set(parts=1)
    with k.when((wanted.value > 1) & (job.k > CACHE_LINE) & (job.axes | job.groups).equals(0)):
        depth, item = round_up(ceil_div(job.k, wanted.value), CACHE_LINE), item_bytes(recipe.c)
        parts.whole.copy_from(job)
        parts.set(
            count=ceil_div(job.k, depth),
            a_stride=depth * job.a.column_stride,
            b_stride=depth * job.b.row_stride,
            c_stride=round_up(job.m * job.n * item, 2 * CACHE_LINE),
            bias_stride=0,
        )
        for name in ("a", "b", "c", "bias"):
            getattr(job, name).set(batch_strides=parts.address_of(f"{name}_stride"))
        job.c.set(row_stride=job.n * item, column_stride=item)
        job.bias.set(address=0)
        job.settings.set(parts=parts.count)
        job.set(shortfall=parts.count * depth - job.k, k=depth, axes=1, beta=0)
        job.set(alpha=k.value(1.0, "float64").view("int64"), batch_sizes=parts.address_of("count"))


def add_up(k: Builder, recipe: Recipe, words: Pointer, address: Value) -> None:
    """From the parts' results at this address to the whole job's."""
    parts = Parts(words)
    job, count, stride = parts.whole, parts.count, parts.c_stride
    first, lanes = k.pointer(address, recipe.c), k.lanes_of(recipe.c)
    results = Rows(first, stride)

    def add(at: Int, mask: Int | None) -> None:
        total = k.variable((first + at).load(lanes, mask))
        with k.loop(1, count) as part:
            total.value += results.at(part, at).load(lanes, mask)
        (first + at).store(total.value, mask)

    k.sweep(0, job.m * job.n, lanes, add)
    totals = Rows(first, job.n * item_bytes(recipe.c))
    addends = epilogue.Addends.of(job, job.c.view(recipe.c), job.bias.view(recipe.final), job.beta)
    k.outline(epilogue.finish, None, totals, addends, job.m, job.n)
