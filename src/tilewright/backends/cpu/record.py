"""Structures of named 64-bit words, which generated code and Python both read and write."""

import functools
from collections.abc import Callable
from typing import Any, Self, get_type_hints

import numpy as np

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.values import Int, Pointer

_fields: Callable[[Any], dict[str, Any]] = functools.cache(get_type_hints)


class Record:
    """A subclass annotates its fields in order: `Value` for a word, or another record.

    Reading a field emits a load, so take what a loop needs into a local first.
    """

    def __init__(self, words: Pointer) -> None:
        self.words = words.view("int64")

    @classmethod
    @functools.cache
    def dtype(cls) -> np.dtype:
        """The same structure for NumPy."""
        fields = _fields(cls).items()
        return np.dtype(
            [(name, k.dtype() if issubclass(k, Record) else "i8") for name, k in fields]
        )

    @classmethod
    def size(cls) -> int:
        return cls.dtype().itemsize // 8

    @classmethod
    def index(cls, field: str) -> int:
        offsets = cls.dtype().fields
        assert offsets
        return offsets[field][1] // 8

    @classmethod
    def on_stack(cls, k: Builder) -> Self:
        """A new one, all zeros."""
        record = cls(k.stack("int64", cls.size()))
        record.words.clear(cls.size())
        return record

    def __getattr__(self, field: str) -> Any:
        kind = _fields(type(self)).get(field)
        if kind is None:
            raise AttributeError(field)
        place = self.words + self.index(field)
        return kind(place) if issubclass(kind, Record) else place.load()

    def set(self, **fields: Int) -> None:
        for field, value in fields.items():
            self.words[self.index(field)] = value

    def copy_from(self, other: Self) -> None:
        self.words.store(other.words.load(self.size()))
