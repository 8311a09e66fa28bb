"""What loading and running a model need to know of its device."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.backends.cpu.isa import choose_isa
from tilewright.backends.devices import open_gpu
from tilewright.engine.step import Choose
from tilewright.errors import InputError
from tilewright.formats import FORMATS, NATIVE_BFLOAT16
from tilewright.formats.packed import Layout
from tilewright.hardware.memory import lazy_zeros
from tilewright.lang import jit
from tilewright.sizes import format_size


class Device:
    """The CPU. `on_gpu.py` has the other."""

    name = "cpu"
    precisions: tuple[str, ...] = "int16", "bfloat16", "float16", "int8", "int4"
    step_tokens, encoder_step_tokens = 256, 1024
    generation_defaults: Mapping[str, Any] = {}

    @property
    def key(self) -> str:
        """Prepared weights suit the devices that have the same."""
        return choose_isa().name

    def checked(self, precision: str | None) -> str | None:
        precision = precision.lower() if isinstance(precision, str) else precision
        if precision not in [None, *self.precisions]:
            raise InputError(
                f"the precision {precision!r} is not supported on {self.name}: "
                f"use {', '.join(self.precisions)}, or leave it out for lossless"
            )
        return precision

    def layout(self, dtype: str, may_round: bool = False) -> Layout:
        """`may_round` allows instructions that round the activations to that type too."""
        isa = choose_isa()
        is_native = may_round and dtype == "bfloat16" and isa.bfloat16_dot
        return isa.layout(NATIVE_BFLOAT16 if is_native else FORMATS[dtype])

    def cache_type(self, weights_type: str) -> str:
        return "int16" if weights_type.startswith("int") else "float32"

    def own_memory(self) -> int | None:
        """The free bytes, if the device does not use main memory."""
        return None

    def cache(self, shape: tuple[int, ...], dtype: str) -> Any:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            return lazy_zeros(size).view(dtype).reshape(shape)
        except OSError as error:  # a limit on address space, which memory in use does not show
            raise InputError(
                f"cannot reserve {format_size(size)}: set a smaller kv_memory"
            ) from error

    def compile(self, function: Callable[..., Any], **options: Any) -> Any:
        """As `jit` does, for a function of NumPy's indices and perhaps a `cache`."""
        return jit(function, **options)

    def chooser(self, step: Any, vocabulary: int, pages: int) -> Choose | None:
        """Runs a compiled step, and chooses tokens too. None leaves that to the engine."""
        return None


CPU = Device()


def open_device(name: object) -> Device:
    gpu = open_gpu(name)
    if gpu is None:
        return CPU
    from tilewright.api.on_gpu import Gpu

    return Gpu(gpu)
