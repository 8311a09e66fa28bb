"""From a kernel's counts and a device's description to time: the least, and the likely."""

from typing import NamedTuple

from tilewright.compiler.costs import KernelCost
from tilewright.compiler.fusion import Kernel
from tilewright.hardware.description import Hardware


class Times(NamedTuple):
    """Seconds for a kernel's arithmetic and for its bytes, each as if the other were free."""

    compute: float
    memory: float


class Likely(NamedTuple):
    """The same two times at the rates that kernels reach, and the time for both together."""

    compute: float
    memory: float
    seconds: float


class Shares(NamedTuple):
    """What a kind of kernel reaches of the peak and of the bandwidth."""

    compute: float
    memory: float
    overlap: float = 2.5  # the norm that joins both times: 1 adds them, infinity takes the longer


# Set on Zen 3, from SmolLM2-135M alone.
PRODUCTS, OTHERS = Shares(0.96, 0.87), Shares(0.5, 0.8)
ATTENTION = Shares(0.72, 0.58, overlap=1)  # nothing is fetched during its softmax
INTEGERS = 0.87  # of that again, since rows are quantised first and sums converted afterwards
UNPACKED = 0.87  # likewise, where both operands are gathered first, as in training
ELEMENTWISE = 0.3  # of the float32 peak: few of these operations are fused multiply-adds
STAGES = 2  # in a typical kernel, each of which costs what an empty kernel does
# Memory could have sent this much while a kernel's first loads waited and its last tile ran alone.
IDLE_BYTES = 128 << 10


def floors(cost: KernelCost, hardware: Hardware) -> Times:
    compute = cost.core.arithmetic_seconds(hardware) + cost.other_flops / hardware.rate("float32")
    return Times(compute, max(memory_floors(cost, hardware)))


def memory_floors(cost: KernelCost, hardware: Hardware) -> tuple[float, float]:
    """For reading, and for writing. A byte that is written is read first, so it counts in both."""
    reading = writing = 0.0
    for size, is_written, working_set, _ in cost.accesses:
        stair = hardware.stair(working_set)
        reading, writing = reading + size / stair.read, writing + is_written * size / stair.update
    return reading, writing


def fixed_seconds(cost: KernelCost, hardware: Hardware) -> float:
    """What a kernel takes however small it is."""
    idle = IDLE_BYTES / hardware.memory_bandwidth / hardware.usual.memory if cost.core.ops else 0
    return STAGES * hardware.kernel_seconds + idle


def likely_times(cost: KernelCost, kernel: Kernel, hardware: Hardware) -> Likely:
    shares = ATTENTION if "attention" in kernel.template else PRODUCTS if cost.core.ops else OTHERS
    products = cost.core.arithmetic_seconds(hardware) / shares.compute
    products /= UNPACKED if any(not each.operands[1].type.layout for each in kernel.products) else 1
    products /= INTEGERS if any(kind.startswith("int") for kind in cost.core.products) else 1
    others = cost.other_flops / hardware.rate("float32") / ELEMENTWISE
    memory = floors(cost, hardware).memory / shares.memory
    usual = hardware.usual.compute(next(iter(cost.core.products), "float32"))
    times = (products + others) / usual, memory / hardware.usual.memory
    return Likely(*times, sum(each**shares.overlap for each in times) ** (1 / shares.overlap))
