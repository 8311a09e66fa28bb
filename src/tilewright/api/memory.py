"""Whether a model fits in memory, and how many KV pages fit beside it."""

from tilewright.api.calibration import page_count
from tilewright.api.precisions import Int8, Precision
from tilewright.api.runner import page_bytes
from tilewright.errors import InputError, ModelError
from tilewright.hardware.resources import address_space_left, available_memory
from tilewright.ir.paged import PAGE
from tilewright.models.base import Generator
from tilewright.progress import silent
from tilewright.sizes import format_size

WORKING_BYTES = 128 << 20  # compiling, converting a chunk of weights, one step's activations
KV_SHARE = 0.8  # of the memory left over, by default; a page costs nothing until it is used


def count_pages(
    precision: Precision, item_bytes: int, kv_bytes: int | None, max_context: int | None
) -> int:
    """The size of the KV pool, for a checkpoint whose values take `item_bytes` each."""
    spare, family = _spare_bytes(precision, item_bytes), precision.family
    if not isinstance(family, Generator):
        return 0
    page, tokens = page_bytes(family, precision.cache_type), max_context or PAGE
    wanted = -(-tokens // PAGE) * page
    # The weights, the libraries and the threads' stacks need address space too.
    default = min(spare * KV_SHARE, address_space_left() / 8)
    budget = max(int(default), min(wanted, spare)) if kv_bytes is None else kv_bytes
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


def _needed_bytes(precision: Precision, item_bytes: int) -> int:
    """The embedding table is left out: it stays on disk, but for the rows that are looked up."""
    family, pages = precision.family, 0
    if isinstance(family, Generator):
        pages = page_count(family) * page_bytes(family, precision.cache_type)
    return precision.matrix_bytes(item_bytes) + pages + WORKING_BYTES


def _spare_bytes(precision: Precision, item_bytes: int) -> int:
    needed, available = _needed_bytes(precision, item_bytes), available_memory()
    if needed <= available:
        return available - precision.matrix_bytes(item_bytes) - WORKING_BYTES
    least = _needed_bytes(Int8(precision.checkpoint, precision.family, None, silent), item_bytes)
    verdict = "would fit" if least <= available else "is the smallest, and does not fit either"
    advice = f"precision int8 ({format_size(least)}) {verdict}"
    raise ModelError(
        f"{precision.checkpoint.name} needs {format_size(needed)} of memory, "
        f"but {format_size(available)} is available; "
        + ("no precision is smaller" if least >= needed else advice)
    )
