"""`tw.load`."""

import os

from tilewright import store
from tilewright.api.devices import open_device
from tilewright.api.encoding import EncoderSettings
from tilewright.api.generating import TextSettings
from tilewright.api.memory import count_pages
from tilewright.api.model import Model
from tilewright.api.options import is_integer
from tilewright.api.precisions import PRECISIONS, Lossless
from tilewright.api.runner import EncoderRunner, ExactWhenShort, Runner
from tilewright.errors import InputError
from tilewright.hardware.resources import thread_count
from tilewright.ir.types import HALF_TYPES
from tilewright.models.base import Encoder, Generator
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.families import family_for
from tilewright.progress import Progress, silent
from tilewright.sizes import parse_size


def load(
    name: str | os.PathLike[str],
    precision: str | None = None,
    device: str = "cpu",
    max_context: int | None = None,
    kv_memory: int | str | None = None,
    progress: Progress | None = None,
    prefix_memory: int | str = "512MiB",
    company: int = 1,
) -> Model:
    """Open a model by its name on the Hugging Face Hub, or from a folder.

    `precision` is None, which loses nothing, or "int8". On `device="cuda"` it may also be
    "bfloat16", "float16" or "float8". `max_context` (tokens per sequence) and `kv_memory` (bytes,
    or a size such as "2GiB") default to what the model allows and what fits. Up to
    `prefix_memory` of that keeps finished texts, for later prompts that begin as they do.

    `company` is how many models the process will hold. With several, each takes its share of the
    default `kv_memory`, and one whose context is under `max_context` keeps its own.
    """
    precision = precision.lower() if isinstance(precision, str) else precision
    place = open_device(device)
    if precision not in [None, *place.precisions]:
        raise InputError(
            f"the precision {precision!r} is not supported on {place.name}: "
            f"use {', '.join(place.precisions)}, or leave it out for lossless"
        )
    kv_bytes = None if kv_memory is None else parse_size(kv_memory)
    prefix_bytes = parse_size(prefix_memory)

    progress = progress or silent
    # A bad environment variable should fail now, not after a download.
    thread_count()
    store.size_limit()

    checkpoint = Checkpoint(name, progress)
    family = family_for(checkpoint.config)
    text = (
        EncoderSettings.read(checkpoint, family)
        if isinstance(family, Encoder)
        else TextSettings.read(checkpoint.folder)
    )
    limit = family.context
    if not (is_integer(company) and company > 0):
        raise InputError(f"company is {company!r}, but must be a positive integer")
    if company > 1 and is_integer(max_context) and max_context and max_context >= limit:
        max_context = None
    if max_context is not None and not (is_integer(max_context) and 0 < max_context <= limit):
        raise InputError(
            f"max_context is {max_context!r}, but this model takes 1 to {limit} tokens"
        )

    # Memory is checked before the download by what the config says, and after it by the files.
    chosen = PRECISIONS[precision](checkpoint, family, text.tokenizer, place, progress)
    stated_type = checkpoint.config.get("dtype", checkpoint.config.get("torch_dtype"))
    expected_type = stated_type if stated_type in ("float32", *HALF_TYPES) else "bfloat16"
    count_pages(chosen, str(expected_type), kv_bytes, max_context, company)
    weights = checkpoint.weights(family.rename)
    stored_type = chosen.matrices[0].tensors(weights)[0].dtype.name
    page_count = count_pages(chosen, stored_type, kv_bytes, max_context, company)

    parameters, weight_bytes = chosen.load(weights)
    if isinstance(family, Encoder):
        assert isinstance(text, EncoderSettings)
        if chosen.needs_exact_copy:
            exact, _ = Lossless(checkpoint, family, None, place, progress).load(weights)
            encoder: EncoderRunner = ExactWhenShort(family, parameters, exact, place)
        else:
            encoder = EncoderRunner(family, parameters, place)
        encoder.compile()
        model = Model.encoding(checkpoint.name, text, encoder, precision, weight_bytes, max_context)
    else:
        assert isinstance(family, Generator) and isinstance(text, TextSettings)
        runner = Runner(family, parameters, chosen.cache_type(stored_type), page_count, place)
        runner.compile()
        page_bytes = runner.cache[0].nbytes
        engine = runner.engine(int(max_context or limit), prefix_bytes // page_bytes)
        text = text._replace(defaults={**text.defaults, **place.generation_defaults})
        model = Model.generating(checkpoint.name, text, engine, precision, weight_bytes, page_bytes)
    model.device = place.name
    return model
