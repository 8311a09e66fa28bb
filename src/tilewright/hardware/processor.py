"""What the processor can run."""

import ctypes
import platform
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import takewhile
from typing import NamedTuple, Self

import llvmlite.binding as llvm

ARCHITECTURE = platform.machine().replace("arm64", "aarch64")  # as LLVM calls it

# From Linux's headers.
AT_HWCAP = 16
_ARCH_PRCTL, _REQ_XCOMP_PERM, _XTILEDATA = 158, 0x1023, 18

EAX, EBX, ECX = range(3)
YMM, ZMM = 0x06, 0xE6  # registers, as bits of XCR0
EXTENDED_LEAVES = 0x8000_0000  # the first of cpuid's second range


class Cpuid(NamedTuple):
    leaf: int
    subleaf: int
    register: int
    bit: int
    state: int = 0  # the registers that the operating system must save


class Capability(NamedTuple):
    """A bit of Linux's auxiliary vector, on Arm."""

    entry: int
    bit: int


class Feature(str):
    """LLVM's name for an extension, and where it is announced, for the C library to look."""

    place: Cpuid | Capability

    def __new__(cls, name: str, place: Cpuid | Capability) -> Self:
        feature = super().__new__(cls, name)
        feature.place = place
        return feature


def supports(wanted: Iterable[str]) -> bool:
    """Whether the processor has all these extensions, and the operating system enables them."""
    return all(map(_has_capability, set(wanted) - features()))


@cache
def features() -> frozenset[str]:
    """Those that are known to be usable without asking for each."""
    if ARCHITECTURE == "aarch64":  # where LLVM does not look for dot products; every Mac has them
        return frozenset(("neon", "dotprod") if sys.platform == "darwin" else ())
    try:
        return frozenset(name for name, usable in llvm.get_host_cpu_features().items() if usable)
    except RuntimeError:  # LLVM cannot tell on this architecture
        return frozenset()


def _has_capability(name: str) -> bool:
    place = name.place if isinstance(name, Feature) else None
    if not isinstance(place, Capability) or (sys.platform, ARCHITECTURE) != ("linux", "aarch64"):
        return False
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return bool(getauxval(ctypes.c_ulong(place.entry)) >> place.bit & 1)


def request_tiles() -> bool:
    """Ask Linux for AMX's registers. All threads get them, later ones and forked children too."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQ_XCOMP_PERM, _XTILEDATA))
    is_linux = (sys.platform, ARCHITECTURE) == ("linux", "x86_64")
    return is_linux and ctypes.CDLL(None).syscall(*arguments) == 0


@cache
def model_name() -> str:
    """Virtual machines give only a vague name, so LLVM's name for the core goes with it."""
    name = ""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        first = (line.partition(":") for line in takewhile(str.strip, lines))
        name = next((value.strip() for key, _, value in first if key.strip() == "model name"), "")
    core = str(llvm.get_host_cpu_name())
    return f"{name} ({core})" if name else core
