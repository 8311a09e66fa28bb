"""What the processor can run."""

from functools import cache

import llvmlite.binding as llvm


@cache
def features() -> frozenset[str]:
    """LLVM's names of the extensions that the processor has and the operating system enables."""
    return frozenset(name for name, usable in llvm.get_host_cpu_features().items() if usable)
