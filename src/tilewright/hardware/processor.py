"""What the processor can run."""

import ctypes
import platform
import sys
from contextlib import suppress
from functools import cache
from itertools import takewhile

import llvmlite.binding as llvm

ARCHITECTURE = platform.machine().replace("arm64", "aarch64")  # as LLVM calls it

# From Linux's headers.
AT_HWCAP, ARM_CAPABILITIES = 16, {"neon": 1 << 1, "dotprod": 1 << 20}
_ARCH_PRCTL, _REQ_XCOMP_PERM, _XTILEDATA = 158, 0x1023, 18


@cache
def features() -> frozenset[str]:
    """LLVM's names of the extensions that the processor has and the operating system enables."""
    if ARCHITECTURE == "aarch64":  # where LLVM does not look for dot products
        return _arm_features()
    try:
        return frozenset(name for name, usable in llvm.get_host_cpu_features().items() if usable)
    except RuntimeError:  # LLVM cannot tell on this architecture
        return frozenset()


def _arm_features() -> frozenset[str]:
    if sys.platform == "darwin":  # every Mac with an Arm processor has them
        return frozenset(ARM_CAPABILITIES)
    bits = ctypes.CDLL(None).getauxval(ctypes.c_ulong(AT_HWCAP))
    return frozenset(name for name, bit in ARM_CAPABILITIES.items() if bits & bit)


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
