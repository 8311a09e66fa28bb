"""Lets a kernel start while the one before it still runs: NVIDIA's programmatic dependent launch.

A decoding step is hundreds of kernels of a few microseconds each. Started early, each is in place
when its input is ready, and a product has asked for its first weights by then.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewright.backends.gpu.numbers import INTERPRETED

_PREFETCH = tl.constexpr("""{
    .reg .pred is_first; .reg .u32 thread;
    mov.u32 thread, %tid.x; setp.lt.u32 is_first, thread, $3;
    @is_first cp.async.bulk.prefetch.L2.global [$1], $2;
    mov.u32 $0, 0;
}""")


@triton.jit
def await_turn(IS_EARLY: tl.constexpr):
    """Before this, a kernel may touch no memory. Every program of it must come here."""
    if IS_EARLY and not INTERPRETED:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(lines, byte_count):
    """Into L2, from each of a vector of addresses. Both are multiples of 16.

    It is safe before `await_turn`, since L2 sees every write.
    """
    if not INTERPRETED:
        # Threads past the vector's length hold copies of it.
        operands = [lines, byte_count, lines.shape[0]]
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r,r", operands, tl.int32, False, 1)
