"""Whether the processor and the operating system can run an instruction set, asked at run time."""

import operator
from functools import reduce
from typing import NamedTuple

from llvmlite import ir

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.values import Value, llvm_type
from tilewright.hardware.processor import ARM_CAPABILITIES, AT_HWCAP
from tilewright.interop.clib import libc

EAX, EBX, ECX, EDX = range(4)
# The registers that the operating system must save, as bits of XCR0.
YMM, ZMM = 0x06, 0xE6
_EXTENDED = 0x8000_0000  # the first of cpuid's second range of leaves


class Flag(NamedTuple):
    leaf: int
    subleaf: int
    register: int
    bit: int
    state: int = 0


_OSXSAVE = Flag(1, 0, ECX, 27)
# By LLVM's names, as in `Isa.features`.
X86_FLAGS = {
    "fma": Flag(1, 0, ECX, 12, YMM),
    "movbe": Flag(1, 0, ECX, 22),
    "f16c": Flag(1, 0, ECX, 29, YMM),
    "bmi": Flag(7, 0, EBX, 3),
    "avx2": Flag(7, 0, EBX, 5, YMM),
    "bmi2": Flag(7, 0, EBX, 8),
    "avx512f": Flag(7, 0, EBX, 16, ZMM),
    "avx512dq": Flag(7, 0, EBX, 17, ZMM),
    "avx512cd": Flag(7, 0, EBX, 28, ZMM),
    "avx512bw": Flag(7, 0, EBX, 30, ZMM),
    "avx512vl": Flag(7, 0, EBX, 31, ZMM),
    "avx512vnni": Flag(7, 0, ECX, 11, ZMM),
    "avxvnni": Flag(7, 1, EAX, 4, YMM),
    "avx512bf16": Flag(7, 1, EAX, 5, ZMM),
    "lzcnt": Flag(_EXTENDED + 1, 0, ECX, 5),
}


def can_run(k: Builder, isa: Isa) -> Value:
    answers = (has_feature(k, name) for name in isa.features)
    return reduce(operator.and_, answers, k.value(True, "bool"))


def has_feature(k: Builder, feature: str) -> Value:
    if k.isa.architecture == "aarch64":
        return libc.call(k, "getauxval", AT_HWCAP) & ARM_CAPABILITIES[feature] > 0
    flag, saved = X86_FLAGS[feature], k.variable(0)
    if flag.state:
        with k.when(_is_set(k, _OSXSAVE)):  # without which xgetbv traps
            saved.value = _instruction(k, "xgetbv", "={ax},={dx},{cx}", 0)[0]
    return _is_set(k, flag) & (saved.value & flag.state).equals(flag.state)


def _is_set(k: Builder, flag: Flag) -> Value:
    """A leaf beyond the last of its range answers with another leaf's bits."""
    last = _cpuid(k, flag.leaf & _EXTENDED, 0)[EAX]
    bits = _cpuid(k, flag.leaf, flag.subleaf)[flag.register]
    return (last >= flag.leaf) & (bits >> flag.bit & 1 > 0)


def _cpuid(k: Builder, leaf: int, subleaf: int) -> list[Value]:
    return _instruction(k, "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}", leaf, subleaf)


def _instruction(k: Builder, name: str, registers: str, *inputs: int) -> list[Value]:
    """One that LLVM's baseline has no intrinsic for. Its registers are 32 bits wide."""
    half, outputs = llvm_type("int32"), registers.count("=")
    signature = ir.FunctionType(ir.LiteralStructType([half] * outputs), [half] * len(inputs))
    results = k.llvm.asm(signature, name, registers, [half(each) for each in inputs], True)
    halves = (Value(k, k.llvm.extract_value(results, index), "int32") for index in range(outputs))
    return [each.cast("zext", "int64") for each in halves]
