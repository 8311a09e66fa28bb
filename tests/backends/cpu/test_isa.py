import platform
import re

import ml_dtypes
import numpy as np
import pytest
from support import pack

import tilewright as tw
from tilewright.backends.cpu import isa as isas
from tilewright.backends.cpu.builder import Module
from tilewright.backends.cpu.codegen import Code
from tilewright.backends.cpu.native import assembly
from tilewright.compiler.plan import make_plan
from tilewright.hardware import processor
from tilewright.ir.graph import Graph, Node, ancestry, apply
from tilewright.ir.paged import cache_shape
from tilewright.ir.types import Type


@pytest.mark.parametrize(
    ("features", "setting", "expected"),
    [
        (isas.AVX512.features, "", "avx512"),
        (isas.AVX512.features, "amx", "avx512"),
        (isas.AVX512.features, " AVX2 ", "avx2"),
        (isas.AVX512.features, "portable", "portable"),
        (set(isas.AVX512.features) - {"avx512vnni"}, "", "avx2"),
        (isas.AVX2.features, "avx512", "avx2"),
        (set(isas.AVX2.features) - {"f16c"}, "", "portable"),
        ((), "avx2", "portable"),
    ],
)
def test_the_choice_never_exceeds_the_processor_or_the_setting(
    monkeypatch, features, setting, expected
):
    monkeypatch.setattr(processor, "features", lambda: frozenset(features))
    monkeypatch.setenv("TILEWRIGHT_ISA", setting)
    assert isas.choose_isa().name == expected


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ISA", "sse9")
    with pytest.raises(tw.InputError, match="TILEWRIGHT_ISA is 'sse9'"):
        isas.choose_isa()


def parameter(dtype, *shape):
    return Node("input", (), Type(shape, dtype), {"name": "x"})


def assembly_of(isa, result):
    inputs = tuple(node for node in ancestry([result]) if node.op == "input")
    module = Module(isa)
    Code(make_plan(Graph(inputs, (result,))), isa).emit(module)
    return assembly(module)


def kernel_assembly(isa, dtype):
    """Attention for int16, and a GEMM for the types of weights."""
    if dtype is np.int16:
        cache = parameter("int16", *cache_shape(2, 1, 1, 64, "int16"))
        place = [parameter("int32", *shape) for shape in [(), ("m",), ("m",), (1, 2)]]
        heads = parameter("float32", "m", 1, 64)
        cache = apply("write_cache", cache, heads, heads, *place)
        return assembly_of(isa, apply("attention", cache, heads, *place, scale=1.0))
    packed = pack(np.zeros((256, 256), dtype), isa)
    w = Node(
        "constant", (), Type(packed.shape, packed.data.dtype.name, packed.layout), {"value": packed}
    )
    return assembly_of(isa, apply("matmul", parameter("float32", "m", 256), w))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for the host's architecture")
@pytest.mark.parametrize(
    ("isa", "dtype", "instruction"),
    [
        (isas.AVX512, np.int8, r"vpdpbusd.*zmm"),
        (isas.AVX512, np.int16, r"vpdpwssd.*zmm"),
        (isas.AVX2, np.int16, r"vpmaddwd.*ymm"),
        (isas.AVX512, np.float32, r"vfmadd.*zmm"),
        (isas.AVX512, ml_dtypes.bfloat16, r"vfmadd.*zmm"),
        (isas.AVX512, np.float16, r"vfmadd.*zmm"),
        (isas.AVX2, np.int8, r"vpmaddubsw.*ymm"),
        (isas.AVX2, np.float32, r"vfmadd.*ymm"),
        (isas.AVX2, ml_dtypes.bfloat16, r"vfmadd.*ymm"),
    ],
)
def test_inner_loops_use_the_instruction_and_keep_their_sums_in_registers(isa, dtype, instruction):
    function = re.search(
        r"\nmicrokernel_\d+:.*?\.Lfunc_end", kernel_assembly(isa, dtype), re.DOTALL
    )
    blocks = function[0].split("\n.LBB")
    loops = [block for block in blocks if "prefetcht" in block]
    assert len(loops) >= 4
    for loop in loops:
        body = re.split(r"\tj\w+\t", loop)[0]
        assert re.search(instruction, body)
        assert not re.search(r"[yz]mm\d+, -?\d*\(%r[sb]p\)", body)
