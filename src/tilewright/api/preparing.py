"""A model's prepared weights: from the cache, from a quantised folder, or made anew."""

import warnings
from collections.abc import Mapping

import numpy as np

from tilewright import store
from tilewright.api import portable
from tilewright.api.precisions import Arrays, Precision
from tilewright.models.checkpoint import Weights
from tilewright.models.weights import Matrix, Table, Vector, Weight


def prepared(precision: Precision, weights: Weights) -> Arrays:
    # Every name and shape is checked before any slow work starts.
    leaves = plain_leaves(precision, weights) if weights.precision else precision.leaves
    tensors = {leaf: leaf.tensors(weights) for leaf in leaves}
    if not weights.precision:
        _warn_of_unused(precision, weights)
    key = store.key(portable_key(precision, weights), precision.device.key)
    if (cached := store.read(key)) is not None:
        return cached

    arrays: Arrays = {}
    for leaf, parts in tensors.items():
        if isinstance(leaf, Table):
            (arrays[leaf.name],) = parts
        elif isinstance(leaf, Vector):
            arrays[leaf.name] = np.concat([part.astype(np.float32) for part in parts])
    stored: Mapping[str, np.ndarray] | None = store.read(portable_key(precision, weights))
    if weights.precision:
        stored = weights.as_stored()
    if stored is None or not precision.rounded:
        precision.prepare(weights, arrays)
    else:
        for matrix in precision.matrices:
            if not precision.rounds(matrix):
                precision.pack(matrix, weights, arrays)
        portable.unpack(precision, stored, arrays)
    precision.add_tied_tables(weights, arrays)
    precision.progress("Saving", 0, 1)
    arrays = (store.write(key, arrays) and store.read(key)) or arrays
    precision.progress("Saving", 1, 1)
    weights.release()
    return arrays


def portable_key(precision: Precision, weights: Weights) -> str:
    """Of the cache's entry that any processor can repack."""
    checkpoint = precision.checkpoint
    return store.key(
        type(precision).__name__,
        store.source_digest(),
        checkpoint.folder.resolve(),
        checkpoint.config.values,
        weights.fingerprint(),
        precision.texts,
    )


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
        warnings.warn(f"{precision.checkpoint.name}: {message}", stacklevel=5)
