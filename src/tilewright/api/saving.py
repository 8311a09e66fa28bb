"""Keeping a quantised model: as a folder of the user's, or in the cache."""

from pathlib import Path
from typing import Any

import numpy as np

from tilewright import store
from tilewright.api import portable
from tilewright.api.devices import CPU
from tilewright.api.folders import new_folder, write_model
from tilewright.api.load import opened, plan
from tilewright.api.preparing import cache_keys, cache_label, plain_leaves, prepared
from tilewright.errors import InputError, TilewrightError
from tilewright.models.checkpoint import FORMAT_VERSION, QUANTIZED
from tilewright.progress import Progress
from tilewright.sizes import format_size


def quantize(name: str, precision: str, out: Path, progress: Progress, **settings: Any) -> str:
    """Returns a line about what it wrote."""
    if precision.lower() not in CPU.precisions:
        raise InputError(f"the precision is {precision!r}: use {', '.join(CPU.precisions)}")
    with new_folder(out) as partial:
        chosen, weights, *_ = plan(name, precision, progress=progress, **settings)
        tensors = portable.export(chosen, prepared(chosen, weights))
        for leaf in chosen.leaves if chosen.needs_finer_copy else plain_leaves(chosen, weights):
            for part, values in zip(leaf.parts, leaf.tensors(weights), strict=True):
                tensors[part] = np.ascontiguousarray(values.T if leaf.transposed else values)
        metadata = {"tilewright_format": str(FORMAT_VERSION), "precision": precision.lower()}
        write_model(partial / QUANTIZED, tensors, metadata, chosen.checkpoint.folder)
        plan(partial)  # it must open without the original
    size = format_size((out / QUANTIZED).stat().st_size)
    return size + ", with the original weights for the shortest texts" * chosen.needs_finer_copy


def fill_cache(name: str, progress: Progress, **settings: Any) -> None:
    """Leave all that a later load needs, here or after repacking on another processor."""
    chosen, weights, *_ = planned = plan(name, progress=progress, **settings)
    opened(planned, prefix_bytes=0).warm_up()
    portable_key, *keys = cache_keys(chosen, weights)
    if chosen.calibrates and not weights.precision:
        stored = portable.export(chosen, prepared(chosen, weights))
        store.write(portable_key, stored, cache_label(chosen, packed=False))
        keys.append(portable_key)
    if any(store.read(each) is None for each in keys):
        raise TilewrightError(
            "the cache does not hold the model: set TILEWRIGHT_CACHE to a writable folder with "
            "free space, and TILEWRIGHT_CACHE_SIZE high enough"
        )
