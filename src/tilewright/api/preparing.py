"""A model's prepared weights: from the cache, from a quantised folder, or made anew."""

import warnings
from collections.abc import Mapping
from copy import copy

import numpy as np

from tilewright import store
from tilewright.api import portable
from tilewright.api.devices import CPU
from tilewright.api.precisions import Arrays, Precision
from tilewright.models.checkpoint import Weights
from tilewright.models.weights import Matrix, Table, Vector, Weight


def prepared(precision: Precision, weights: Weights) -> Arrays:
    tensors = _checked(precision, weights)
    portable_key, key = cache_keys(precision, weights)
    if (cached := store.read(key)) is not None:
        return cached

    weights.verify()  # what is made of a damaged file would outlast a new download
    arrays = _small_arrays(tensors)
    stored: Mapping[str, np.ndarray] | None = store.read(portable_key)
    if weights.precision and not precision.is_copy:
        stored = weights.as_stored()
    elif stored is None and precision.has_int4 and precision.device is not CPU:
        stored = stored_form(precision, weights)  # probing changes weights under a compiled model
    if stored is None or not precision.rounded:
        precision.prepare(weights, arrays)
    else:
        for matrix in precision.matrices:
            if not precision.rounds(matrix):
                precision.pack(matrix, weights, arrays)
        portable.unpack(precision, stored, arrays)
    precision.add_tied_tables(weights, arrays)
    precision.progress("Saving", 0, 1)
    saved = store.write(key, arrays, cache_label(precision)) and store.read(key)
    # What cannot be written to is a view of the checkpoint, which may be overwritten later.
    arrays = saved or {name: np.require(each, requirements="W") for name, each in arrays.items()}
    precision.progress("Saving", 1, 1)
    weights.release()
    return arrays


def stored_form(precision: Precision, weights: Weights) -> Arrays:
    """The rounded matrices as a quantised folder has them, made on the CPU."""
    on_cpu = copy(precision)
    on_cpu.device = CPU
    return portable.export(on_cpu, prepared(on_cpu, weights))


def plain_arrays(precision: Precision, weights: Weights) -> Arrays:
    """All but the matrices."""
    return _small_arrays(_checked(precision, weights))


def _checked(precision: Precision, weights: Weights) -> dict[Weight, list[np.ndarray]]:
    """Every name and shape is checked before any slow work starts."""
    leaves = plain_leaves(precision, weights) if weights.precision else precision.leaves
    tensors = {leaf: leaf.tensors(weights) for leaf in leaves}
    if not weights.precision:
        _warn_of_unused(precision, weights)
    return tensors


def _small_arrays(tensors: Mapping[Weight, list[np.ndarray]]) -> Arrays:
    arrays: Arrays = {}
    for leaf, parts in tensors.items():
        if isinstance(leaf, Table):
            (arrays[leaf.name],) = parts
        elif isinstance(leaf, Vector):
            arrays[leaf.name] = np.concat([part.astype(np.float32) for part in parts])
    return arrays


def cache_keys(precision: Precision, weights: Weights) -> tuple[str, str]:
    """Of the entry that any processor can repack, and of the one that is packed for this one."""
    checkpoint = precision.checkpoint
    portable_key = store.key(
        type(precision).__name__,
        store.source_digest(),
        checkpoint.folder.resolve(),
        checkpoint.config.values,
        weights.fingerprint(),
        precision.texts,
    )
    return portable_key, store.key(portable_key, precision.device.key)


def cache_label(precision: Precision, packed: bool = True) -> str:
    """What `tilewright cache list` calls either entry."""
    name, device = (
        type(precision).__name__.lower(),
        precision.device.key if packed else "any device",
    )
    return f"{precision.checkpoint.name}: {name} weights for {device}"


def plain_leaves(precision: Precision, weights: Weights) -> list[Weight]:
    """Those that a quantised folder holds as the checkpoint did."""
    derived = precision.tied_tables(weights)
    return [
        leaf
        for leaf in precision.leaves
        if not (isinstance(leaf, Matrix) and precision.rounds(leaf)) and leaf not in derived
    ]


def _warn_of_unused(precision: Precision, weights: Weights) -> None:
    used = {name for leaf in precision.leaves for name in leaf.names}
    if unused := [name for name in weights if name not in used]:
        message = f"config.json leaves {len(unused)} tensors unused, such as {unused[0]}"
        warnings.warn(f"{precision.checkpoint.name}: {message}", stacklevel=6)
