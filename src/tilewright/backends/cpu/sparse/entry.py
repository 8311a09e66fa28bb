"""The function that Python calls, and the two stages that it runs on the pool."""

from collections.abc import Callable

from tilewright.backends.cpu import walker
from tilewright.backends.cpu.builder import Builder, Module
from tilewright.backends.cpu.matmul.binding import Array
from tilewright.backends.cpu.sparse.job import BAD_START, NO_MEMORY, Call, Job, Variant
from tilewright.backends.cpu.sparse.panel import Panel
from tilewright.backends.cpu.values import Pointer, Value, ceil_div

ENTRY = "sparse_product"
ARRAYS = ("starts", "indices", "values", "dense", "out", "bias")


def emit_entry(variant: Variant, module: Module) -> None:
    def count_parts(k: Builder, call: Pointer, job: Pointer) -> Value:
        return _panels(Job(job)) * Job(job).parts

    def multiply(
        k: Builder, call: Pointer, job: Pointer, tile: Value, thread: Value, is_first: Value
    ) -> None:
        parts = Job(job).parts
        panel = Panel(k, variant, Call(call), Job(job), tile // parts)
        if variant.scatters:
            panel.scatter(tile % parts, thread)
        else:
            panel.gather(tile % parts, thread, is_first)

    def count_merges(k: Builder, call: Pointer, job: Pointer) -> Value:
        return (Job(job).parts > 1).select(_panels(Job(job)), 0)

    def merge(k: Builder, call: Pointer, job: Pointer, tile: Value, *_: Value) -> None:
        Panel(k, variant, Call(call), Job(job), tile).merge()

    stages: list[tuple[Callable[..., Value], Callable[..., None]]] = [(count_parts, multiply)]
    if variant.scatters:
        stages.append((count_merges, merge))
    for count, tile in stages:
        module.define(count.__name__, "int64* int64*", count, export=False)
        module.define(tile.__name__, "int64* int64* int64 int64 int64", tile, export=False)

    def entry(k: Builder, pool: Value, words: Pointer, *arrays: Value) -> Value:
        """Takes NumPy's objects, as Python needs a microsecond to find an array's address."""
        job, call = Job(words), Call.on_stack(k)
        for name, array in zip(ARRAYS, arrays, strict=True):
            if name != "bias" or variant.has_bias:
                call.set(**{name: Array(k, array).data})
        k.return_if(~k.pointer(call.starts, variant.index_type)[0].equals(0), BAD_START)
        steps = k.stack("int64", len(stages) * walker.STEP_WORDS)
        for number, (count, tile) in enumerate(stages):
            step = steps + number * walker.STEP_WORDS
            step[walker.COUNT_FUNCTION] = k.function_address(count.__name__)
            step[walker.TILE_FUNCTION] = k.function_address(tile.__name__)
            step[walker.BUFFERS] = words.address
        scratch = Call.index("scratch"), job.slots * job.slot_bytes
        plan = steps, len(stages), call.words
        failed = k.call(walker.RUN, pool, *plan, *scratch, job.options, returns=("int64", 1))
        return failed.equals(0).select(call.status, NO_MEMORY)

    module.define(ENTRY, "int64 int64*" + " int64" * len(ARRAYS), entry)


def _panels(job: Job) -> Value:
    panels: Value = job.batches * ceil_div(job.columns, job.width)
    return panels
