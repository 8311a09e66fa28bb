"""`tilewright plan`: where a model fits, and how fast it would be, from its config alone."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product as combinations
from typing import Any

from tilewright.api import outlines
from tilewright.api.devices import CPU, AnyGpu, Device
from tilewright.backends.devices import open_gpu
from tilewright.engine.scheduler import MAX_RUNNING
from tilewright.errors import InputError
from tilewright.formats import CODED
from tilewright.hardware.catalog import CATALOG, Product, product_named
from tilewright.hardware.resources import available_memory
from tilewright.models.base import EncoderDecoder, Generator
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.families import family_for
from tilewright.profiling import charts
from tilewright.profiling.document import BUSY, Block, Chart, Heading, Report, Table
from tilewright.profiling.forecast import Forecast, Inference, Training, TrainingForecast
from tilewright.progress import Progress, silent
from tilewright.sizes import format_size
from tilewright.tuning import machine
from tilewright.units import amount, digits, duration

PRECISIONS, BATCHES, CONTEXTS = ("lossless", "int8", "int4"), (1, 16), (256, 4096)
MOST_BATCH, MOST_CASES = 65536, 256
MOST_EXACT = "lossless", "int16", "float16", "bfloat16", "int8", "float8", *CODED, "int4"
GPU = AnyGpu()


@dataclass(repr=False)
class Planning(Report):
    model: str
    parameters: int
    products: dict[str, Product]
    detailed: list[str]  # the devices whose every case is shown in text
    inference: list[Forecast]
    training: list[TrainingForecast]
    goal: float | None
    ranking: list[Forecast]  # for each batch and context, the best first
    notes: list[str]

    @property
    def title(self) -> str:
        return f"{self.model}: {amount(self.parameters)} parameters"

    def blocks(self) -> Iterator[Block]:
        yield "Every speed is modelled. Rates are tokens a second, for the whole batch."
        yield "Memory is what one device would need alone. A layout shares that out."
        yield from self.notes
        yield from (BUSY for each in self.products.values() if each.hardware.was_busy)
        if self.goal:
            yield from self._ranking()
        for name in self.detailed:
            if own := [each for each in self.inference if each.device == name]:
                yield Heading(
                    f"{name}, with {format_size(round(self.products[name].memory_bytes))}"
                )
                yield _cases(own)
        if len(self.products) > len(self.detailed):
            yield from self._overview()
        yield from self._training()
        yield Heading("The devices")
        yield "Devices from the catalog have published peaks, scaled down. Others are measured."
        listed = {name: each for name, each in self.products.items() if each.sources}
        for name, each in listed.items():
            if each.note and (name in self.detailed or not each.is_supported):
                yield f"{name}: {each.note}"
        rows = [[name, each.note, " ".join(each.sources)] for name, each in listed.items()]
        if rows:
            yield Table(["device", "note", "sources"], rows, shown=0)
        if others := [each for each in self.inference if each.device not in self.detailed]:
            yield "Name a device to see all its cases. JSON and HTML have them for every device."
            yield _cases(others, with_devices=True)._replace(shown=0)

    def _ranking(self) -> Iterator[Block]:
        yield Heading(f"Devices that reach {self.goal:,g} tokens a second")
        if self.ranking:
            yield "The fewest devices first, then the fastest; each at its most exact precision."
            yield _cases(self.ranking, with_devices=True)
        else:
            sizes = dict.fromkeys(each.sizes for each in self.inference)
            tried = " or ".join(f"batch {batch} and context {n:,}" for batch, n in sizes)
            yield f"None does at {tried}. A larger batch may, and copies of the model add up."
        if left_out := [name for name, each in self.products.items() if not each.is_supported]:
            yield f"Tilewright does not run on {' or '.join(left_out)}, which is left out here."

    def _overview(self) -> Iterator[Block]:
        first = self.inference[0]
        cases = [each for each in self.inference if each.sizes == first.sizes]
        work = "Decoding" if any(each.decode_rate for each in cases) else "Reading"
        yield Heading(
            f"{work} on every device, at batch {first.batch} and context {first.context:,}"
        )
        precisions = list(dict.fromkeys(each.precision for each in cases))
        cells = {(each.device, each.precision): _summary(each) for each in cases}
        rows = [[name, *(cells.get((name, p), "-") for p in precisions)] for name in self.products]
        yield Table(["device", *(f">{each or 'lossless'}" for each in precisions)], rows)
        if drawn := [each for each in cases if each.precision == precisions[0] and each.layout]:
            drawn.sort(key=lambda each: -each.rate)
            labels = [f"{each.device} ({each.layout})" for each in drawn]
            bounds = [str(each.decode_bound or each.prompt_bound) for each in drawn]
            chart = partial(charts.rates, labels, [each.rate for each in drawn], bounds)
            yield Chart(f"{work}, {precisions[0] or 'lossless'}, by its bound.", chart)

    def _training(self) -> Iterator[Block]:
        yield Heading("Training with AdamW, in float32 on a CPU and mixed bfloat16 on a GPU")
        if not self.training:
            yield "Tilewright does not train encoder-decoders."
            return
        first = self.training[0]
        ordered = sorted(
            self.training,
            key=lambda each: (each.batch, each.context) != (first.batch, first.context),
        )
        rows = [
            [each.device, f"{each.batch:,}", f"{each.context:,}", *_outcome(each)]
            for each in ordered
        ]
        header = [
            "device",
            ">batch",
            ">context",
            ">memory",
            ">activations",
            "layout",
            ">rate",
            "bound",
        ]
        is_all = len(self.products) == len(self.detailed)
        yield Table(header, rows, None if is_all else len(self.products))
        yield (
            "Here the batch is each device's, and the rate is that of all. A device holds all the "
            "activations of its batch. If those do not fit, take a shorter context, or a smaller "
            "batch and accumulate gradients."
        )
        if any("full sharding" in cell for row in rows for cell in row):
            yield "Full sharding cuts the parameters and gradients too. tw.optim.Trainer does not."

    def as_dict(self) -> dict[str, Any]:
        def plain(each: Forecast) -> dict[str, Any]:
            return each._asdict() | {"layout": each.layout and each.layout.counts}

        devices = {
            name: each._asdict() | {"hardware": each.hardware.as_dict()}
            for name, each in self.products.items()
        }
        return {
            "model": self.model,
            "parameters": self.parameters,
            "inference": list(map(plain, self.inference)),
            "training": [each._asdict() for each in self.training],
            "goal": self.goal,
            "notes": self.notes,
            "ranking": list(map(plain, self.ranking)),
            "devices": devices,
        }


def _cases(cases: Sequence[Forecast], with_devices: bool = False) -> Table:
    header = "precision,>batch,>context,>memory,layout,>first token,>prompt,bound,>decode,bound"
    rows = [
        [each.device] * with_devices
        + [each.precision or "lossless", f"{each.batch:,}", f"{each.context:,}"]
        + [format_size(each.memory_bytes), str(each.layout or "does not fit")]
        + [duration(each.first_token_seconds) if each.first_token_seconds else ""]
        + [digits(each.prompt_rate) if each.prompt_rate else "", each.prompt_bound or ""]
        + [digits(each.decode_rate) if each.decode_rate else "", each.decode_bound or ""]
        for each in cases
    ]
    return Table(["device"] * with_devices + header.split(","), rows)


def _summary(case: Forecast) -> str:
    if not case.layout:
        return "does not fit"
    return digits(case.rate) + f" on {case.layout.ranks}" * (case.layout.ranks > 1)


def _outcome(case: TrainingForecast) -> list[str]:
    layouts = [f"{case.strategy} on {case.devices} devices"] * bool(case.devices)
    if case.devices == 1:
        layouts = ["one device", *filter(None, [case.strategy])]
    elif case.fully_sharded and case.fully_sharded < (case.devices or math.inf):
        layouts.append(f"full sharding on {case.fully_sharded} devices")
    sizes = map(format_size, (case.memory_bytes, case.activation_bytes))
    rate = digits(case.rate) if case.rate else ""
    return [*sizes, ", or ".join(layouts) or "does not fit", rate, case.bound or ""]


def plan(
    name: str | os.PathLike[str],
    precisions: Sequence[str] = (),
    batches: Sequence[int] = (),
    contexts: Sequence[int] = (),
    devices: Sequence[str] = (),
    goal: float | None = None,
    kv_precision: str | None = None,
    progress: Progress = silent,
) -> Planning:
    """`devices` are "cpu" or "cuda" for this machine's, or names in the catalog: by default all."""
    checkpoint = Checkpoint(name, progress)
    family = family_for(checkpoint.config)
    wanted = _precisions(checkpoint, precisions)
    if goal is not None and not 0 < goal < math.inf:
        raise InputError(f"the goal is {goal!r}, but must be a positive number of tokens a second")
    longest = family.context - isinstance(family, Generator)  # which needs room for a new token
    if not longest:
        raise InputError(f"{checkpoint.name} has a context of 1 token, and so can write none")
    usual = 1 if goal else None
    batches = _counts("batch", batches or BATCHES[:usual], MOST_BATCH)
    lengths = _counts("context", contexts, family.context) or CONTEXTS[:usual]
    contexts, trained = (
        list(dict.fromkeys(min(each, most) for each in lengths))
        for most in (longest, family.context)
    )
    if len(wanted) * len(batches) * len(contexts) > MOST_CASES:
        raise InputError(f"that makes more than {MOST_CASES} cases: give fewer values")
    named = [_product(each, progress) for each in sorted(devices or ["cpu"], key=_is_own)]
    products = {each.hardware.name: each for each in named} | ({} if devices else CATALOG)

    outline = cache(partial(outlines.inference, checkpoint, family, kv_precision=kv_precision))
    training_plan = cache(partial(outlines.training, family))
    parameters = outlines.parameter_count(family)

    @cache
    def inference(kind: Device, precision: str | None, batch: int, context: int) -> Inference:
        return Inference(family, outline(kind, precision), kind, precision, batch, context)

    @cache
    def training(on_gpu: bool, batch: int, context: int) -> Training:
        gradients = training_plan("bfloat16" if on_gpu else None)
        return Training(gradients, parameters, on_gpu, batch, context)

    # The engine decodes only so many sequences at once, and the others wait.
    widest = MAX_RUNNING if isinstance(family, Generator) else MOST_BATCH
    running = list(dict.fromkeys(min(batch, widest) for batch in batches))
    notes = [f"The engine decodes at most {widest} sequences at once."] * (max(batches) > widest)
    cases, lessons, reaching = [], [], []
    for done, (title, product) in enumerate(products.items()):
        progress("Planning", done, len(products))
        kind = GPU if product.hardware.is_gpu else CPU
        lacking = {"float8"} - product.hardware.rates.keys() | set(CODED if kind is GPU else ())
        own = [each for each in wanted if each not in lacking]
        notes += [f"{title} has no {' or '.join(wanted)}."] * (not own)
        for precision, batch, context in combinations(own, running, contexts):
            work = inference(kind, None if precision == "lossless" else precision, batch, context)
            layouts = list(work.layouts(product))
            cases.append(work.on(product, next(iter(layouts), None)))
            if goal and product.is_supported:
                options = (work.on(product, layout) for layout in layouts[:4])
                reaching += [case for case in options if case.rate >= goal]
        if not isinstance(family, EncoderDecoder):
            sizes = combinations(batches, trained)
            lessons += [training(kind is GPU, *each).on(product) for each in sizes]
    progress("Planning", len(products), len(products))
    if not cases:
        raise InputError(f"none of those devices has {' or '.join(wanted)}")
    detailed = list(dict.fromkeys(each.hardware.name for each in named))
    found = cases, lessons, goal, _ranked(reaching), notes
    return Planning(checkpoint.name, parameters, products, detailed, *found)


def _ranked(cases: Sequence[Forecast]) -> list[Forecast]:
    def count(case: Forecast) -> int:
        return case.layout.ranks if case.layout else 0

    best: dict[object, Forecast] = {}
    for case in sorted(
        cases, key=lambda c: (count(c), MOST_EXACT.index(c.precision or "lossless"))
    ):
        best.setdefault((case.device, case.sizes), case)
    return sorted(best.values(), key=lambda case: (case.sizes, count(case), -case.rate))


def _precisions(checkpoint: Checkpoint, names: Sequence[str]) -> list[str]:
    stored = checkpoint.stored_precision()
    wanted = list(dict.fromkeys(map(str.lower, names or ([stored] if stored else PRECISIONS))))
    if unknown := [each for each in wanted if each not in MOST_EXACT]:
        raise InputError(f"the precision {unknown[0]!r} is not one of {', '.join(MOST_EXACT)}")
    if stored and wanted != [stored]:
        raise InputError(f"{checkpoint.name} is already in {stored}: plan the original model")
    return wanted


def _counts(name: str, values: Sequence[int], most: int) -> list[int]:
    if wrong := [each for each in values if not 1 <= each <= most]:
        raise InputError(f"the {name} is {wrong[0]:,}, but must be from 1 to {most:,}")
    return list(dict.fromkeys(values))


def _is_own(device: str) -> bool:
    return device.lower().partition(":")[0] in ("cpu", "cuda")


def _product(device: str, progress: Progress) -> Product:
    if not _is_own(device):
        return product_named(device)
    gpu = open_gpu(device)
    progress("Measuring", 0, 1)
    hardware = machine.measure(gpu)
    progress("Measuring", 1, 1)
    return Product(hardware, gpu.free_bytes() if gpu else available_memory(), most=1)
