"""Recognises a call that is like an earlier one, in a fraction of the time that binding takes."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from tilewright.backends.devices import is_tensor
from tilewright.lang.orders import how_stored
from tilewright.lang.trees import setting

_SETTINGS = {bool, int, float, str, type(None)}
_OTHER = object()  # stands for what only binding can describe


def describe_call(
    args: Iterable[Any], kwargs: dict[str, Any], takes_floats: bool, arrays: list[Any]
) -> Hashable:
    """A key that is equal for calls of one program with the same sizes, or None.

    The operands are appended to `arrays`. Keywords may come in any order, so they must have none.
    """
    key: list[Hashable] = []
    _describe(args, takes_floats, arrays, key)
    if kwargs:
        count = len(arrays)
        _describe([kwargs], takes_floats, arrays, key)
        key.append("keywords" if len(arrays) == count else _OTHER)
    return None if _OTHER in key else tuple(key)


def _describe(values: Iterable[Any], takes_floats: bool, arrays: list[Any], key: list[Any]) -> None:
    for value in values:
        if (kind := type(value)) is np.ndarray:
            arrays.append(value)
            key.append((value.shape, value.dtype, how_stored(value, with_gaps=True)))
        elif kind is float and takes_floats:
            arrays.append(np.asarray(value, np.float32))
            key.append(kind)
        elif kind in _SETTINGS:
            key.append(setting(value))
        elif kind is dict:
            key.append((kind, *value))
            _describe(value.values(), takes_floats, arrays, key)
        elif isinstance(value, tuple | list):
            key.append((kind, len(value)))
            _describe(value, takes_floats, arrays, key)
        elif is_tensor(value) and not value.requires_grad:
            arrays.append(value)
            key.append((value.shape, value.dtype, value.device))
        else:
            key.append(_OTHER)
