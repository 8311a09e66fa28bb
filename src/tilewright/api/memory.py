"""Whether a model fits in memory, and how many KV pages fit beside it."""

import math
from collections.abc import Callable

import numpy as np

from tilewright.api.calibration import page_count
from tilewright.api.int8 import Int8
from tilewright.api.precisions import Precision
from tilewright.api.runner import page_bytes
from tilewright.engine.scheduler import MAX_RUNNING
from tilewright.errors import InputError, ModelError
from tilewright.hardware.resources import address_space_left, available_memory
from tilewright.ir.paged import PAGE
from tilewright.models.base import EncoderDecoder, Generator
from tilewright.models.weights import Table
from tilewright.progress import silent
from tilewright.sizes import format_size

WORKING_BYTES = 128 << 20  # compiling, converting a chunk of weights, one step's activations
GPU_WORKING_BYTES = 1 << 30  # its steps are longer
KV_SHARE = 0.8  # of the memory left over, by default; a page costs nothing until it is used
GPU_KV_SHARE = 0.5  # there the pool is taken at once, and other programs may need room


def count_pages(
    precision: Precision,
    stored_type: str,
    kv_bytes: int | None,
    max_context: int | None,
    company: int = 1,
) -> int:
    """The size of the KV pool, for a checkpoint whose values have this type."""
    family, own = precision.family, precision.device.own_memory()
    spare = _spare_bytes(precision, stored_type, in_main_memory, available_memory(), "memory")
    if own is not None:
        place = f"memory on {precision.device.name}"
        spare = _spare_bytes(precision, stored_type, on_device, own, place)
    if not isinstance(family, Generator):
        return 0
    page, tokens = page_bytes(family, precision.cache_type(stored_type)), max_context or PAGE
    wanted = -(-tokens // PAGE) * page
    if own is None:  # the weights, the libraries and the threads' stacks need address space too
        default = min(spare * KV_SHARE, address_space_left() / 8)
    else:  # an encoder-decoder's sequence has a source too
        spare = int(spare / precision.device.kv_share(family))  # for all the ranks
        usable = 2 * MAX_RUNNING * -(-(max_context or family.context) // PAGE) * page
        default = min(spare * GPU_KV_SHARE, usable)
    budget = max(int(default / company), min(wanted, spare)) if kv_bytes is None else kv_bytes
    if budget > spare:
        raise InputError(
            f"kv_memory is {format_size(budget)}, "
            f"but {format_size(spare)} is left beside the weights"
        )
    if budget < wanted:
        raise InputError(
            f"{tokens} tokens of context need {format_size(wanted)} of kv_memory, "
            f"but there is {format_size(budget)}"
        )
    return budget // page


def in_main_memory(precision: Precision, stored_type: str, share: float | None = None) -> int:
    """The embedding table is left out: it stays on disk, but for the rows that are looked up."""
    share = share or precision.device.host_share
    return round(precision.matrix_bytes(stored_type) * share) + WORKING_BYTES


def on_device(precision: Precision, stored_type: str, share: float | None = None) -> int:
    tables = sum(math.prod(leaf.shape) for leaf in precision.leaves if isinstance(leaf, Table))
    programs = 1 + (precision.needs_finer_copy or isinstance(precision.family, EncoderDecoder))
    table_bytes = programs * tables * np.dtype(stored_type).itemsize  # each has its own copy
    matrix_bytes = round(
        precision.matrix_bytes(stored_type) * (share or precision.device.own_share)
    )
    return matrix_bytes + table_bytes + GPU_WORKING_BYTES


def _spare_bytes(
    precision: Precision,
    stored_type: str,
    taken: Callable[[Precision, str], int],
    available: int,
    place: str,
) -> int:
    family = precision.family

    def needed_by(each: Precision) -> int:
        if not isinstance(family, Generator):
            return taken(each, stored_type)
        pages = page_count(family) * page_bytes(family, each.cache_type(stored_type))
        return taken(each, stored_type) + pages

    if (needed := needed_by(precision)) <= available:
        return available - taken(precision, stored_type)
    least = needed_by(Int8(precision.checkpoint, family, None, precision.device, silent))
    verdict = "would fit" if least <= available else "is the smallest, and does not fit either"
    advice = f"precision int8 ({format_size(least)}) {verdict}"
    raise ModelError(
        f"{precision.checkpoint.name} needs {format_size(needed)} of {place}, "
        f"but {format_size(available)} is available; "
        + ("no precision is smaller" if least >= needed else advice)
    )
