"""The instruction sets that kernels are generated for, and the choice among them."""

import os
import platform
from dataclasses import dataclass

from tilewright.backends.cpu.dots import (
    FLOAT_DOT,
    Avx2Int16Dot,
    ByteDot,
    DotStep,
    Int16Dot,
    ShortSumDot,
    VnniDot,
    VnniInt16Dot,
)
from tilewright.errors import InputError
from tilewright.formats import INT8, Format
from tilewright.formats.packed import Layout
from tilewright.hardware import processor

STREAMS = 4  # on Zen 3, half as much bandwidth again as one; eight gain nothing more
HOST = platform.machine().replace("arm64", "aarch64")  # as LLVM calls it


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # of float32 in a vector
    registers: int
    rows: int  # the most in a register tile
    panel: int  # columns in a panel of packed weights
    int8_dot: DotStep
    int16_dot: Int16Dot
    cpu: str = "generic"  # LLVM's name for the baseline
    features: tuple[str, ...] = ()  # all that the baseline implies and the code may use
    hints: tuple[str, ...] = ()  # for LLVM; harmless on a processor that lacks them
    fma: bool = False
    converts_float16: bool = False
    architecture: str = HOST
    l2_bytes: int = 512 << 10  # in each core of a typical processor
    byte_dot: ByteDot | None = None  # for exact 8-bit products, which otherwise widen to int16
    bfloat16_dot: DotStep | None = None

    def dot(self, format: Format) -> DotStep:
        return self.int8_dot if format == INT8 else FLOAT_DOT

    def layout(self, format: Format) -> Layout:
        return self.dot(format).layout(Layout(format, self.panel, self.lanes, STREAMS))


_X86_V3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_X86_V4 = (*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

PORTABLE = Isa(
    "portable", lanes=4, registers=16, rows=4, panel=16, int8_dot=FLOAT_DOT, int16_dot=Int16Dot()
)
AVX2 = Isa(
    "avx2",
    lanes=8,
    registers=16,
    rows=6,
    panel=32,
    int8_dot=ShortSumDot(),
    int16_dot=Avx2Int16Dot(),
    cpu="x86-64-v3",
    features=_X86_V3,
    hints=("prfchw",),
    fma=True,
    converts_float16=True,
    architecture="x86_64",
)
AVX512 = Isa(
    "avx512",
    lanes=16,
    registers=32,
    rows=6,
    panel=64,
    int8_dot=VnniDot(),
    int16_dot=VnniInt16Dot(),
    cpu="x86-64-v4",
    features=(*_X86_V4, "avx512vnni"),
    hints=("prfchw", "fast-dpwssd"),  # without the second, LLVM splits vpdpwssd in two
    l2_bytes=1 << 20,
    byte_dot=VnniDot(),
    fma=True,
    converts_float16=True,
    architecture="x86_64",
)

# What each value of TILEWRIGHT_ISA allows, best first. AMX and NEON have no kernels of their own.
_CEILINGS = {
    "amx": (AVX512, AVX2, PORTABLE),
    "avx512": (AVX512, AVX2, PORTABLE),
    "avx2": (AVX2, PORTABLE),
    "neon": (PORTABLE,),
    "portable": (PORTABLE,),
}


def choose_isa() -> Isa:
    """The best instruction set that this processor runs and TILEWRIGHT_ISA allows."""
    ceiling = os.environ.get("TILEWRIGHT_ISA", "").strip().lower() or "amx"
    if ceiling not in _CEILINGS:
        raise InputError(f"TILEWRIGHT_ISA is {ceiling!r}; use one of {', '.join(_CEILINGS)}")
    return next(isa for isa in _CEILINGS[ceiling] if processor.features().issuperset(isa.features))
