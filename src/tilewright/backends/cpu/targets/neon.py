"""Arm's NEON, with the dot products of Armv8.2."""

from tilewright.backends.cpu.dots import ByteDot, Int16Dot
from tilewright.backends.cpu.targets.base import Isa
from tilewright.backends.cpu.values import Value


class SignedDot(ByteDot):
    def instruction(self, total: Value, weights: Value, activations: Value) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return total.k.call(name, total, weights, activations, returns=("int32", 4))


NEON = Isa(
    "neon",
    lanes=4,
    registers=32,
    rows=6,
    panel=16,
    int8_dot=SignedDot(),
    int16_dot=Int16Dot(),
    byte_dot=SignedDot(),
    features=("neon", "dotprod"),
    fma=True,
    converts_float16=True,
    architecture="aarch64",
)
