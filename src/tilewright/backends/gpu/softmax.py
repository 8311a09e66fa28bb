"""The online softmax that both attention kernels run, one block of keys at a time."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.backends.gpu import numbers
from tilewright.backends.gpu.frame import Frame
from tilewright.backends.gpu.launch import power_of_two
from tilewright.backends.gpu.lines import Lines
from tilewright.backends.gpu.targets import Target
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.strides import view_of
from tilewright.ir.attention import LOWEST_PEAK
from tilewright.ir.graph import Node
from tilewright.ir.paged import PAGE
from tilewright.ir.types import ITEM_BYTES, known

LOWEST, _LOG2_E = tl.constexpr(LOWEST_PEAK), tl.constexpr(math.log2(math.e))
FEWEST_QUERIES = 16


class Blocks(NamedTuple):
    queries: int
    keys: int
    channels: int
    warps: int
    stages: int

    def named(self) -> dict[str, int]:
        return {
            "QUERIES": self.queries, "KEYS": self.keys, "CHANNELS": self.channels,
            "num_warps": self.warps, "num_stages": self.stages,
        }  # fmt: skip


def choose_blocks(target: Target, wanted_queries: int, size: int, dtype: str) -> Blocks:
    """As large as registers and shared memory allow. A block of keys lies within a page."""
    channels, item = max(power_of_two(size), 16), ITEM_BYTES[dtype]
    most = 128 * 128 // channels // (item // 2) ** 2
    queries = max(min(power_of_two(wanted_queries), most, 128), FEWEST_QUERIES)
    line_bytes, keys = channels * item, PAGE // (item // 2)
    while keys > 16 and (queries + 4 * keys) * line_bytes > target.shared_bytes:
        keys //= 2
    room = (target.shared_bytes // line_bytes - 2 * queries) // (2 * keys)
    warps = 8 if queries * channels * item > 128 * 64 * 2 else 4
    return Blocks(queries, keys, channels, warps, max(min(room, target.stages, 3), 1))


def head_reader(kernel: Kernel, operand: int, rows: int) -> Any:
    """Reads an operand's heads. A row is a token's number times the heads, plus a head's."""
    return Lines(kernel, rows).whole("heads", kernel.root.operands[operand])


def bias_arguments(frame: Frame, *bias: Node) -> tuple[Any, int]:
    """The table, and the distance at which it ends."""
    if not bias or len(bias[0].type.shape) > 2:  # a mask has a reader
        return None, 0
    base = view_of(bias[0], frame.sizes.bounds).base
    return frame.buffers[base], known(bias[0].type.shape[1])[0] // 2


@triton.jit
def begin(QUERIES: tl.constexpr, CHANNELS: tl.constexpr):
    """For each query: the sum of weighted values, the peak score, and the sum of weights."""
    peak = tl.full((QUERIES, 1), LOWEST, tl.float32)
    return tl.zeros((QUERIES, CHANNELS), tl.float32), peak, tl.zeros((QUERIES, 1), tl.float32)


@triton.jit
def score(queries, keys, sees, scale, bias, reach, head, distance):
    """`keys` is [channels, keys], and `sees` is [queries, keys]."""
    scores = numbers.dot(queries, keys, tl.full(sees.shape, 0, tl.float32), False) * scale
    if bias is not None:
        entry = tl.minimum(tl.maximum(distance, -reach), reach) + reach
        scores += tl.load(bias + head * (2 * reach + 1) + entry)
    return tl.where(sees, scores, float("-inf"))


@triton.jit
def weight(scores, peak):
    """`tl.exp` spends three more instructions on denormal results, which add nothing here."""
    return tl.exp2((scores - peak) * _LOG2_E)


@triton.jit
def attend(sums, peak, total, scores, values):
    """`values` is [keys, channels]."""
    higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
    weights, decay = weight(scores, higher), weight(peak, higher)
    sums = numbers.dot(numbers.convert(weights, values.dtype), values, sums * decay, False)
    return sums, higher, total * decay + tl.sum(weights, 1, keep_dims=True)


@triton.jit
def finish(out, sums, total, mask):
    """A query that saw nothing gets zeros."""
    context = sums / tl.where(total == 0, 1, total)
    tl.store(out, numbers.convert(context, out.dtype.element_ty), mask)
