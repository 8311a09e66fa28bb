"""How a model would run on a device: the layout that fits, and its modelled speed."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from tilewright.api.devices import Device
from tilewright.api.limits import Step, decoding_step
from tilewright.api.memory import GPU_WORKING_BYTES, WORKING_BYTES
from tilewright.api.outlines import Outline
from tilewright.api.parallel.arrangement import UNSHARDED_PRECISIONS, Arrangement
from tilewright.compiler import arena, estimates
from tilewright.compiler.costs import KernelCost
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.plan import Plan
from tilewright.distributed.scaling import Link
from tilewright.hardware.catalog import NETWORK, Product
from tilewright.hardware.description import Hardware
from tilewright.ir.graph import Node
from tilewright.ir.paged import PAGE
from tilewright.models.base import Encoder, Family, Generator

# The engine's own time on a quiet Zen 3: for a step, and for each logit that it looks through.
STEP_SECONDS, LOGIT_SECONDS = 1.6e-4, 8e-10
LINK_SECONDS = 1e-5  # assumed, for one message between devices
GATHERS = 4  # in each layer of a tensor-parallel model
SAMPLED_STEPS = 4  # of a long prompt, whose cost grows evenly with the position


class Seconds(NamedTuple):
    """Time, by what bounds it."""

    compute: float = 0
    bandwidth: float = 0
    latency: float = 0
    links: float = 0

    @property
    def total(self) -> float:
        return sum(self)

    @property
    def bound(self) -> str:
        return self._fields[self.index(max(self))]


class Work:
    """Steps, each with the number of times that it runs."""

    def __init__(self, steps: Sequence[tuple[Step, float]], on_gpu: bool) -> None:
        self.steps, self._on_gpu = steps, on_gpu

    @cached_property
    def kernels(self) -> list[tuple[KernelCost, Kernel, float]]:
        """Layers are alike, so there are few."""
        distinct, runs = {}, Counter[object]()
        for step, times in self.steps:
            costs = step.counting(self._on_gpu).kernels()
            for kernel, cost in zip(step.plan.kernels, costs, strict=True):
                if cost.bytes:
                    distinct[key := (kernel.template, id(cost.core), cost.accesses)] = cost, kernel
                    runs[key] += times  # type: ignore[assignment]
        return [(*pair, runs[key]) for key, pair in distinct.items()]

    def seconds(self, hardware: Hardware, split: int = 1) -> Seconds:
        """With every kernel shared out among `split` devices."""
        compute = bandwidth = latency = 0.0
        for cost, kernel, runs in self.kernels:
            times = estimates.likely_times(cost, kernel, hardware)
            seconds = runs * times.seconds / split
            compute += seconds * (times.compute > times.memory)
            bandwidth += seconds * (times.compute <= times.memory)
            latency += runs * estimates.fixed_seconds(cost, hardware)
        return Seconds(compute, bandwidth, latency)


class Forecast(NamedTuple):
    """Rates are for the whole batch. They are None if no layout fits."""

    device: str
    precision: str | None
    batch: int
    context: int
    memory_bytes: int  # on one device: the weights, the KV cache, and room to work
    layout: Arrangement | None
    first_token_seconds: float | None = None  # until every prompt is read
    prompt_rate: float | None = None
    prompt_bound: str | None = None
    decode_rate: float | None = None  # None for an encoder too
    decode_bound: str | None = None

    @property
    def sizes(self) -> tuple[int, int]:
        return self.batch, self.context

    @property
    def rate(self) -> float:
        return self.decode_rate or self.prompt_rate or 0.0


class Inference:
    """`batch` prompts of `context` tokens are read, and then decode side by side."""

    def __init__(
        self,
        family: Family,
        outline: Outline,
        device: Device,
        precision: str | None,
        batch: int,
        context: int,
    ) -> None:
        self._family, self._outline, self._device = family, outline, device
        self.precision, self.batch, self.context = precision, batch, context
        on_gpu = device.name != "cpu"
        self._reading = Work(list(self._prompt_steps()), on_gpu)
        # An encoder-decoder's output starts empty, and its cost is taken a page into it.
        step = decoding_step(outline.plans, context, PAGE if outline.plans[1:] else 1, batch)
        self._decoding = Work([(step, 1)], on_gpu) if outline.page_bytes else None
        self._kv_bytes = batch * (context // PAGE + len(outline.plans)) * outline.page_bytes
        self.memory_bytes = outline.taken(1) + self._kv_bytes

    def _prompt_steps(self) -> Iterator[tuple[Step, float]]:
        plans, context, writes = self._outline.plans, self.context, self._outline.page_bytes > 0
        most = self._device.step_tokens if writes else self._device.encoder_step_tokens
        if context <= most or not writes or plans[1:]:  # whole texts, as many as fit
            each = min(max(most // context, 1), self.batch)
            has_head = isinstance(self._family, Encoder) and self._family.label_count
            outputs = 1 if writes or has_head else context
            yield Step(plans[-1], each, range(context), outputs, context), self.batch / each
        else:
            count, samples = context / most, min(context // most, SAMPLED_STEPS)
            for sample in range(samples):
                start = round((sample + 0.5) * context / samples - most / 2)
                rows = range(start, start + most)
                yield Step(plans[0], 1, rows, 0, context), self.batch * count / samples
        if plans[1:]:
            yield decoding_step(plans, context, 0, self.batch), 1

    def layouts(self, product: Product) -> Iterator[Arrangement]:
        """Those that fit, with the fewest devices first. Stages start where a host is full."""
        family, most = self._family, 1 if self.precision in UNSHARDED_PRECISIONS else product.most
        heads, layers = family.heads, family.layers
        widest = 1 << min(product.in_host, heads, most).bit_length() - 1
        wanted = [Arrangement(1 << n) for n in range(widest.bit_length())]
        wanted += [Arrangement(widest, n) for n in range(2, min(layers, most // widest) + 1)]
        for layout in wanted:
            share = layout.kv_share(family) if isinstance(family, Generator) else 0
            needed = self._outline.taken(1 / layout.ranks) + share * self._kv_bytes
            if needed <= product.memory_bytes:
                yield layout

    def on(self, product: Product, layout: Arrangement | None) -> Forecast:
        known = product.hardware.name, self.precision, self.batch, self.context, self.memory_bytes
        if layout is None:
            return Forecast(*known, None)
        reading = self._seconds(self._reading, product, layout)
        prompt = reading.total, self.batch * self.context / reading.total, reading.bound
        if not self._decoding:
            return Forecast(*known, layout, *prompt)
        step = self._seconds(self._decoding, product, layout)
        return Forecast(*known, layout, *prompt, self.batch / step.total, step.bound)

    def _seconds(self, work: Work, product: Product, layout: Arrangement) -> Seconds:
        """A pipeline is taken to add room, and no speed."""
        family, hardware = self._family, product.hardware
        split, stages = layout.tensor_parallel, layout.pipeline_parallel
        host = links = 0.0
        for step, times in work.steps:
            logits = step.sizes["outputs"] * family.vocabulary * bool(self._decoding)
            host += times * (STEP_SECONDS + LOGIT_SECONDS * logits * (not hardware.is_gpu))
            size = 4 * step.sizes["rows"] * getattr(family, "width", 0)
            gather = LINK_SECONDS + 1.7 * size * (split - 1) / split / product.link
            gathers = GATHERS * family.layers * (split > 1)
            links += times * (gathers * gather + (stages - 1) * (LINK_SECONDS + size / NETWORK))
        seconds = work.seconds(hardware, split)
        return seconds._replace(latency=seconds.latency + host, links=links)


class TrainingForecast(NamedTuple):
    device: str
    batch: int  # on each device
    context: int
    memory_bytes: int  # on one device, with nothing sharded
    activation_bytes: int  # of that, which no sharding cuts
    fully_sharded: int | None  # the fewest devices, if parameters and gradients were sharded too
    strategy: str | None = None  # the trainer's, if one fits; one device needs none
    devices: int | None = None  # the fewest, with that strategy
    rate: float | None = None  # tokens a second, on all of them
    bound: str | None = None


def _grows(buffer: Node) -> bool:
    """With the batch or the context."""
    return any(isinstance(size, str) for size in buffer.type.shape)


class Training:
    """Steps of AdamW, on `batch` texts of `context` tokens for each device."""

    def __init__(self, plan: Plan, parameters: int, on_gpu: bool, batch: int, context: int) -> None:
        step = Step(plan, batch, range(context), context, context)
        self._work, self._parameters = Work([(step, 1)], on_gpu), parameters
        self._batch, self._context = batch, context
        place = partial(arena.place, plan, step.sizes, [0] * len(plan.kernels))
        self._arena = place().byte_count
        self._activations = place(_grows).byte_count
        self._gradients = place(lambda buffer: not _grows(buffer)).byte_count

    def on(self, product: Product) -> TrainingForecast:
        """One device frees each gradient as it goes. Several hold them all, to sum them."""
        hardware, values = product.hardware, 4 * self._parameters
        # On a CPU, the trainer's copy lies beside the caller's parameters.
        fixed = GPU_WORKING_BYTES if hardware.is_gpu else WORKING_BYTES + values
        room = product.memory_bytes - self._arena - fixed
        for_shards = product.memory_bytes - self._activations - fixed
        fewest = math.ceil((4 * values + self._gradients) / for_shards) if for_shards > 0 else 0
        sizes = 3 * values + self._arena + fixed, self._activations
        sharded = fewest if 1 < fewest <= product.most else None
        known = hardware.name, self._batch, self._context, *sizes, sharded
        spare = room - 2 * values  # for a share of AdamW's two moments
        devices = 1 if 3 * values <= room else math.ceil(2 * values / spare) if spare > 0 else 0
        if not 0 < devices <= product.most:
            return TrainingForecast(*known)
        seconds = self._work.seconds(hardware)
        link = Link(LINK_SECONDS, product.link if devices <= product.in_host else NETWORK)
        # The sums overlap the backward pass, but gathering the new parameters does not.
        summing = link.all_reduce(values, devices)
        seconds = seconds._replace(links=max(summing - seconds.total * 2 / 3, 0) + summing / 2)
        copied = "data_parallel" if 4 * values <= room else None
        strategy = "sharded_optimizer" if devices > 1 else copied
        rate = devices * self._batch * self._context / seconds.total
        return TrainingForecast(*known, strategy, devices, rate, seconds.bound)
