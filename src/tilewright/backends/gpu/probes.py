"""Kernels that measure a GPU."""

import torch
import triton
import triton.language as tl

from tilewright.backends.gpu.launch import Launch
from tilewright.backends.gpu.targets import Target

BLOCK = 4096  # words
PROGRAMS_EACH = 4  # that a unit holds at once: a second wave would find the first one's data in L2


@triton.jit
def _sweep(words, totals, blocks, turns, BLOCK: tl.constexpr, WRITES: tl.constexpr):
    """The programs take the blocks in turn, round and round. Loads go past L1."""
    total = tl.zeros((BLOCK,), tl.int32)
    for turn in range(turns):
        block = (tl.program_id(0) + turn * tl.num_programs(0)) % blocks
        at = words + block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(at, cache_modifier=".cg")
        if WRITES:
            tl.store(at, values + 1)
        else:
            total += values
    tl.store(totals + tl.program_id(0), tl.sum(total))


def sweep(
    words: torch.Tensor, totals: torch.Tensor, moved: int, writes: bool
) -> tuple[Launch, int]:
    """Goes through at least `moved` bytes, with a program for each total. Says how many."""
    step = 4 * BLOCK * len(totals)
    turns, options = -(-moved // step), {"BLOCK": BLOCK, "WRITES": writes, "num_warps": 8}
    launch = Launch(_sweep, (len(totals),), words, totals, len(words) // BLOCK, turns, **options)
    return launch, turns * step


def programs(target: Target) -> int:
    return PROGRAMS_EACH * target.units
