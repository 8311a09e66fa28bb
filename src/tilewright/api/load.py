"""`tw.load`."""

import os
from functools import partial

from tilewright.api.calibration import SEQUENCES
from tilewright.api.model import Model
from tilewright.api.precisions import PRECISIONS, Precision
from tilewright.api.runner import Runner, page_bytes
from tilewright.errors import InputError, ModelError
from tilewright.hardware.resources import available_memory
from tilewright.ir.paged import PAGE
from tilewright.ir.types import ITEM_BYTES
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.families import decoder_for
from tilewright.progress import Progress, silent
from tilewright.sizes import format_size, parse_size

WORKING_BYTES = 128 << 20  # compiling, converting a chunk of weights, one step's activations
KV_SHARE = 0.8  # of the memory left over, by default; a page costs nothing until it is used


def load(
    name: str | os.PathLike[str],
    precision: str | None = None,
    device: str = "cpu",
    max_context: int | None = None,
    kv_memory: int | str | None = None,
    progress: Progress = silent,
) -> Model:
    """Open a model by its name on the Hugging Face Hub, or from a folder.

    `precision` is None, which loses nothing, or "int8". `max_context` (tokens per sequence) and
    `kv_memory` (bytes, or a size such as "2GiB") default to what the model allows and what fits.
    """
    precision = precision.lower() if isinstance(precision, str) else precision
    if precision not in list(PRECISIONS):
        raise InputError(
            f"the precision {precision!r} is not supported: use int8, or leave it out for lossless"
        )
    if device != "cpu":
        raise InputError(f"the device {device!r} is not supported: use cpu")
    kv_bytes = None if kv_memory is None else parse_size(kv_memory)

    checkpoint = Checkpoint(name, progress)
    decoder = decoder_for(checkpoint.config)
    chosen = PRECISIONS[precision](checkpoint, decoder, progress)
    available = available_memory()

    def count_pages(item_bytes: int) -> int:
        spare = _spare_memory(chosen, item_bytes, available)
        return _count_pages(page_bytes(decoder, chosen.cache_type), spare, kv_bytes, max_context)

    if max_context is not None and not (
        isinstance(max_context, int) and 0 < max_context <= decoder.context
    ):
        raise InputError(
            f"max_context is {max_context!r}, but this model takes 1 to {decoder.context} tokens"
        )
    # Memory is checked before the download, by the config's word, and again by the files'.
    stated_type = checkpoint.config.get("dtype", checkpoint.config.get("torch_dtype"))
    count_pages(ITEM_BYTES.get(str(stated_type), 2))
    weights = checkpoint.weights()
    page_count = count_pages(chosen.matrices[0].tensors(weights)[0].itemsize)

    parameters, weight_bytes = chosen.load(weights)
    runner = Runner(decoder, partial(decoder.forward, parameters), chosen.cache_type, page_count)
    runner.compile()
    engine = runner.engine(max_context or decoder.context)
    return Model(
        checkpoint.name, checkpoint.folder, engine, precision, weight_bytes, runner.cache[0].nbytes
    )


def _needed_memory(precision: Precision, item_bytes: int) -> int:
    pages = SEQUENCES * page_bytes(precision.decoder, precision.cache_type)
    return precision.matrix_bytes(item_bytes) + pages + WORKING_BYTES


def _spare_memory(chosen: Precision, item_bytes: int, available: int) -> int:
    """What is left for the KV cache. A model that does not fit is refused."""
    needed = _needed_memory(chosen, item_bytes)
    if needed <= available:
        return available - chosen.matrix_bytes(item_bytes) - WORKING_BYTES
    smallest = PRECISIONS["int8"](chosen.checkpoint, chosen.decoder, silent)
    least = _needed_memory(smallest, item_bytes)
    verdict = "would fit" if least <= available else "is the smallest, and does not fit either"
    advice = "" if least == needed else f"; precision int8 ({format_size(least)}) {verdict}"
    raise ModelError(
        f"{chosen.checkpoint.name} needs {format_size(needed)} of memory, "
        f"but {format_size(available)} is available{advice or '; no precision is smaller'}"
    )


def _count_pages(page: int, spare: int, kv_bytes: int | None, max_context: int | None) -> int:
    wanted = -(-(max_context or 1) // PAGE) * page
    budget = kv_bytes if kv_bytes is not None else max(int(spare * KV_SHARE), min(wanted, spare))
    if budget > spare:
        raise InputError(
            f"kv_memory is {format_size(budget)}, but {format_size(spare)} is left beside the weights"
        )
    if budget < wanted:
        tokens = max_context or PAGE
        raise InputError(
            f"{tokens} tokens of context need {format_size(wanted)} of kv_memory, but there is {format_size(budget)}"
        )
    return budget // page
