"""A model's forward function, compiled and joined to a KV cache."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.backends.cpu.executable import Executable
from tilewright.engine.engine import Engine
from tilewright.errors import InputError
from tilewright.hardware.memory import lazy_zeros
from tilewright.ir.paged import PAGE, cache_shape
from tilewright.lang import Tensor, jit
from tilewright.models.base import Decoder
from tilewright.models.batch import Batch
from tilewright.sizes import format_size

_SHAPES: dict[str, list[Any]] = {
    "tokens": ["rows"],
    "positions": ["rows"],
    "sequences": ["rows"],
    "page_table": ["sequences", "pages"],
    "outputs": ["outputs"],
    "cache": ["capacity", ...],
}


def page_bytes(decoder: Decoder, cache_type: str) -> int:
    shape = cache_shape(1, decoder.layers, decoder.kv_heads, decoder.head_size, cache_type)
    return math.prod(shape) * np.dtype(cache_type).itemsize


class Runner:
    """One program serves every step: prompts and decoding, at any length and batch size."""

    def __init__(
        self,
        decoder: Decoder,
        forward: Callable[[Batch[Tensor], Tensor], tuple[Any, Tensor]],
        cache_type: str,
        page_count: int,
    ) -> None:
        def step(
            tokens: Tensor,
            positions: Tensor,
            sequences: Tensor,
            page_table: Tensor,
            outputs: Tensor,
            cache: Tensor,
        ) -> tuple[Any, Tensor]:
            return forward(Batch(tokens, positions, sequences, page_table, outputs), cache)

        shape = cache_shape(
            page_count, decoder.layers, decoder.kv_heads, decoder.head_size, cache_type
        )
        size = page_count * page_bytes(decoder, cache_type)
        try:
            memory = lazy_zeros(size)
        except OSError as error:  # a limit on address space, which memory in use does not show
            raise InputError(
                f"cannot reserve {format_size(size)}: set a smaller kv_memory"
            ) from error
        self.cache = memory.view(cache_type).reshape(shape)
        self.step = jit(step, donate="cache", shapes=_SHAPES)
        self._vocabulary = decoder.vocabulary

    def compile(self) -> Executable:
        row = np.zeros(1, np.int32)
        return self.step.executable(row, row, row, row[None], row, self.cache)

    def __call__(self, batch: Batch[np.ndarray]) -> Any:
        return self.step(*batch, self.cache)[0]

    def engine(
        self, max_context: int, forward: Callable[[Batch[np.ndarray]], Any] | None = None
    ) -> Engine:
        return Engine(
            forward or self,
            vocabulary=self._vocabulary,
            page_count=len(self.cache),
            page_size=PAGE,
            max_context=max_context,
        )
