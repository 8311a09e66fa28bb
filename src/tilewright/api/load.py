"""`tw.load`."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import store
from tilewright.api.devices import open_device
from tilewright.api.encoding import EncoderSettings
from tilewright.api.generating import TextSettings
from tilewright.api.int4 import Int4
from tilewright.api.int8 import Int8
from tilewright.api.memory import count_pages
from tilewright.api.model import Model
from tilewright.api.options import is_integer
from tilewright.api.own_text import Text, calibration_ids
from tilewright.api.parallel.arrangement import Arrangement
from tilewright.api.precisions import (
    Arrays,
    BFloat16,
    Float8,
    Float16,
    Int16,
    Lossless,
    Precision,
    checked_kv_precision,
    coded,
    stated_type,
)
from tilewright.api.preparing import prepared
from tilewright.api.runner import EncoderRunner, FinerWhenShort, Runner
from tilewright.errors import InputError
from tilewright.formats import CODED
from tilewright.hardware.resources import thread_count
from tilewright.models.base import Encoder, EncoderDecoder, Generator
from tilewright.models.checkpoint import Checkpoint, Weights, read_json
from tilewright.models.config import Config
from tilewright.models.families import family_for
from tilewright.models.hub import GENERATION_CONFIG
from tilewright.progress import Progress, silent
from tilewright.sizes import parse_size

PRECISIONS: dict[str | None, type[Precision]] = {
    None: Lossless,
    "bfloat16": BFloat16,
    "float16": Float16,
    "float8": Float8,
    "int16": Int16,
    "int8": Int8,
    "int4": Int4,
    **{name: coded(format) for name, format in CODED.items()},
}


def load(
    name: str | os.PathLike[str],
    precision: str | None = None,
    device: str = "cpu",
    max_context: int | None = None,
    kv_memory: int | str | None = None,
    progress: Progress | None = None,
    prefix_memory: int | str = "512MiB",
    company: int = 1,
    calibration: Text | None = None,
    kv_precision: str | None = None,
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
    expert_parallel: bool = False,
) -> Model:
    """Open a model by its name on the Hugging Face Hub, or from a folder.

    `precision` is None, which loses nothing, or "int16", "bfloat16", "float16", "int8" or "int4".
    The last two take `calibration`: a text, a list of them or a file's Path. `device="cuda"` has
    "float8" too. `kv_precision="int8"` makes the KV cache smaller.

    `max_context` (tokens per sequence) and `kv_memory` (bytes,
    or a size such as "2GiB") default to what the model allows and what fits. Up to
    `prefix_memory` of that keeps finished texts, for later prompts that begin as they do.

    `company` is how many models the process will hold. With several, each takes its share of the
    default `kv_memory`, and one whose context is under `max_context` keeps its own.

    `tensor_parallel` and `pipeline_parallel` cut the model over so many processes, by columns and
    by layers. `expert_parallel` gives each of the former whole experts.
    """
    prefix_bytes = parse_size(prefix_memory)
    arrangement = Arrangement(tensor_parallel, pipeline_parallel, expert_parallel)
    settings: dict[str, Any] = {
        "name": name,
        "precision": precision,
        "device": device,
        "max_context": max_context,
        "kv_memory": kv_memory,
        "progress": progress,
        "company": company,
        "calibration": calibration,
        "kv_precision": kv_precision,
    }
    if arrangement.ranks == 1:
        return opened(plan(**settings), prefix_bytes)
    from tilewright.api.parallel.loading import load_on_ranks

    return load_on_ranks(arrangement, prefix_bytes, **settings)


def opened(
    planned: Plan, prefix_bytes: int, prepared: Callable[[Precision, Weights], Arrays] = prepared
) -> Model:
    chosen, weights, text, page_count, cache_type, max_context, precision = planned
    checkpoint, family, place = chosen.checkpoint, chosen.family, chosen.device
    arrays = prepared(chosen, weights)
    parameters, weight_bytes = chosen.tree(arrays), sum(array.nbytes for array in arrays.values())
    if isinstance(family, Encoder):
        assert isinstance(text, EncoderSettings)
        if chosen.needs_finer_copy:
            copy = chosen.finer_copy()
            finer = copy.tree(prepared(copy, weights))
            encoder: EncoderRunner = FinerWhenShort(family, parameters, finer, place)
        else:
            encoder = EncoderRunner(family, parameters, place)
        encoder.compile()
        model = Model.encoding(checkpoint.name, text, encoder, precision, weight_bytes, max_context)
    else:
        assert isinstance(family, Generator) and isinstance(text, TextSettings)
        runner = Runner(family, parameters, cache_type, page_count, place)
        runner.compile()
        page_bytes = runner.cache[0].nbytes
        engine = runner.engine(int(max_context or family.context), prefix_bytes // page_bytes)
        text = text._replace(defaults={**text.defaults, **place.generation_defaults})
        model = Model.generating(checkpoint.name, text, engine, precision, weight_bytes, page_bytes)
    model.device = place.name
    return model


class Plan(NamedTuple):
    precision: Precision
    weights: Weights
    text: EncoderSettings | TextSettings
    page_count: int
    cache_type: str
    max_context: int | None
    precision_name: str | None


def plan(
    name: str | os.PathLike[str],
    precision: str | None = None,
    *,
    device: str = "cpu",
    max_context: int | None = None,
    kv_memory: int | str | None = None,
    progress: Progress | None = None,
    company: int = 1,
    calibration: Text | None = None,
    kv_precision: str | None = None,
) -> Plan:
    """All of `load`'s checks and downloads, which come before any slow work."""
    place, progress = open_device(device), progress or silent
    precision = place.checked(precision)
    checked_kv_precision(kv_precision)
    if not (is_integer(company) and company > 0):
        raise InputError(f"company is {company!r}, but must be a positive integer")
    kv_bytes = None if kv_memory is None else parse_size(kv_memory)
    # A bad environment variable should fail now, not after a download.
    thread_count()
    store.size_limit()

    checkpoint = Checkpoint(name, progress)
    if stored := checkpoint.stored_precision():
        if precision not in (None, stored) or calibration is not None:
            raise InputError(
                f"{checkpoint.name} is already in {stored}: for another precision or calibration, "
                "start from the original model"
            )
        precision = place.checked(stored)
    if calibration is not None and not PRECISIONS[precision].calibrates:
        raise InputError(f"calibration is for int8 and int4, not for {precision or 'lossless'}")
    family = family_for(checkpoint.config)
    text = (
        EncoderSettings.read(checkpoint, family)
        if isinstance(family, Encoder)
        else TextSettings.fetch(checkpoint)
    )
    if isinstance(family, EncoderDecoder):  # as in transformers, this file overrules the config
        path = checkpoint.folder / GENERATION_CONFIG
        writing = Config(read_json(path, optional=True), path.name)
        family.start_token = int(writing.number("decoder_start_token_id", family.start_token))
    limit = family.context
    if company > 1 and is_integer(max_context) and max_context and max_context >= limit:
        max_context = None
    if max_context is not None and not (is_integer(max_context) and 0 < max_context <= limit):
        raise InputError(
            f"max_context is {max_context!r}, but this model takes 1 to {limit} tokens"
        )

    # Memory is checked before the download by what the config says, and after it by the files.
    own = None if calibration is None else calibration_ids(calibration, family, text.tokenizer)
    chosen = PRECISIONS[precision](
        checkpoint, family, text.tokenizer, place, progress, own, kv_precision
    )
    stored_type = stated_type(checkpoint, "bfloat16")
    count_pages(chosen, stored_type, kv_bytes, max_context, company)
    weights = checkpoint.weights(family.rename)
    if not stored:
        stored_type = chosen.matrices[0].tensors(weights)[0].dtype.name
    page_count = count_pages(chosen, stored_type, kv_bytes, max_context, company)
    cache_type = chosen.cache_type(stored_type)
    return Plan(chosen, weights, text, page_count, cache_type, max_context, precision)
