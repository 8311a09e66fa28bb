"""Keeping a quantised model: as a folder of the user's, or in the cache."""

import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from tilewright import store
from tilewright.api import portable
from tilewright.api.devices import CPU
from tilewright.api.load import load, plan
from tilewright.api.preparing import cache_keys, plain_leaves, prepared
from tilewright.api.sentence_files import settings_files
from tilewright.errors import InputError, TilewrightError
from tilewright.models.checkpoint import FORMAT_VERSION, QUANTIZED
from tilewright.progress import Progress


def quantize(name: str, precision: str, out: Path, progress: Progress, **settings: Any) -> None:
    """`out` appears whole or not at all, and takes the place of nothing but an empty folder."""
    from safetensors.numpy import save_file

    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder: choose a new one")
    if out == Path.cwd() or out.is_mount():
        raise InputError(f"{out} cannot be replaced in one step: name a new folder inside it")
    if precision.lower() not in CPU.precisions:
        raise InputError(f"the precision is {precision!r}: use {', '.join(CPU.precisions)}")
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = out.with_name(f".{out.name}.{os.urandom(4).hex()}.partial")
    partial.mkdir()  # now, so that a place that cannot be written costs no work
    try:
        if out.exists():
            shutil.copymode(out, partial)
        chosen, weights, *_ = plan(name, precision, progress=progress, **settings)
        tensors = portable.export(chosen, prepared(chosen, weights))
        for leaf in chosen.leaves if chosen.needs_exact_copy else plain_leaves(chosen, weights):
            for part, values in zip(leaf.parts, leaf.tensors(weights), strict=True):
                tensors[part] = np.ascontiguousarray(values.T if leaf.transposed else values)
        metadata = {"tilewright_format": str(FORMAT_VERSION), "precision": precision.lower()}
        save_file(tensors, partial / QUANTIZED, metadata)
        (partial / QUANTIZED).chmod(partial.stat().st_mode & 0o666)  # the library makes it private
        source = chosen.checkpoint.folder  # which may hold anything else of the user's
        for file in (*settings_files(source), *filter(Path.is_file, source.glob("LICENSE*"))):
            copy = partial / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        plan(partial)  # it must open without the original
        for path in (*partial.rglob("*"), partial):
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        partial.rename(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def fill_cache(name: str, progress: Progress, **settings: Any) -> None:
    """Leave all that a later load needs, here or after repacking on another processor."""
    load(name, progress=progress, **settings).warm_up()
    chosen, weights, *_ = plan(name, progress=progress, **settings)
    portable_key, *keys = cache_keys(chosen, weights)
    if chosen.calibrates and not weights.precision:
        store.write(portable_key, portable.export(chosen, prepared(chosen, weights)))
        keys.append(portable_key)
    if any(store.read(each) is None for each in keys):
        raise TilewrightError(
            "the cache does not hold the model: set TILEWRIGHT_CACHE to a writable folder with "
            "free space, and TILEWRIGHT_CACHE_SIZE high enough"
        )
