"""What LLVM makes of the kernels for each instruction set, whichever this machine has."""

import re
import subprocess

import ml_dtypes
import numpy as np
import pytest
from support import pack, require_tool

from tilewright.backends.cpu import isa as isas
from tilewright.backends.cpu import walker
from tilewright.backends.cpu.builder import Module
from tilewright.backends.cpu.codegen import Code
from tilewright.backends.cpu.matmul import driver
from tilewright.backends.cpu.matmul.recipe import Recipe, choose_arithmetic
from tilewright.backends.cpu.native import assembly, compile_object
from tilewright.compiler.plan import make_plan
from tilewright.formats import INT4, NATIVE_BFLOAT16
from tilewright.ir.graph import Graph, Node, ancestry, apply
from tilewright.ir.paged import cache_shape
from tilewright.ir.types import Type

SPILL = r"[yz]mm\d+, -?\d*\(%r[sb]p\)|\tst(p|u?r)\tq"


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
        return assembly_of(isa, apply("attention", cache, heads, *place, scale=1.0, window=None))
    packed = pack(np.zeros((256, 256), dtype), isa)
    w = Node(
        "constant", (), Type(packed.shape, packed.data.dtype.name, packed.layout), {"value": packed}
    )
    return assembly_of(isa, apply("matmul", parameter("float32", "m", 256), w))


def library(isa, dtype, precision, is_packed=False):
    """What emits the library's kernels for one type."""
    arithmetic = choose_arithmetic(isa, dtype, dtype, precision, is_packed)
    result = "int32" if "int" in dtype else dtype
    recipe = Recipe(isa, arithmetic, dtype, None if is_packed else dtype, result)
    return lambda module: module.define(
        "multiply", "int64* int64*", lambda k, *rest: driver.multiply(k, recipe, *rest)
    )


def library_assembly(isa, dtype, precision):
    module = Module(isa)
    library(isa, dtype, precision, is_packed=True)(module)
    return assembly(module)


def function(text, name):
    return re.search(rf"\n{name}_\d+:.*?\.Lfunc_end", text, re.DOTALL)[0]


def assert_loops_use(instruction, text, spill=SPILL):
    """The main loops are the blocks that prefetch for reading."""
    blocks = function(text, "microkernel").split("\n.LBB")
    loops = [block for block in blocks if re.search("prefetcht|prfu?m\tpld", block)]
    assert len(loops) >= 4
    for loop in loops:
        body = re.split(r"\t(?:j\w+|b\.\w+)\t", loop)[0]
        assert re.search(instruction, body)
        assert not re.search(spill, body)


@pytest.mark.parametrize(
    ("name", "dtype", "instruction"),
    [
        ("amx", np.int8, r"vpdpbusd.*zmm"),
        ("avx512bf16", ml_dtypes.bfloat16, r"vfmadd.*zmm"),
        ("avx512", np.int8, r"vpdpbusd.*zmm"),
        ("avx512", np.int16, r"vpdpwssd.*zmm"),
        ("avx512", np.float32, r"vfmadd.*zmm"),
        ("avx512", ml_dtypes.bfloat16, r"vfmadd.*zmm"),
        ("avx512", np.float16, r"vfmadd.*zmm"),
        ("avxvnni", np.int8, r"{vex}\svpdpbusd.*ymm"),
        ("avxvnni", np.int16, r"{vex}\svpdpwssd.*ymm"),
        ("avx2", np.int8, r"vpmaddubsw.*ymm"),
        ("avx2", np.int16, r"vpmaddwd.*ymm"),
        ("avx2", np.float32, r"vfmadd.*ymm"),
        ("avx2", ml_dtypes.bfloat16, r"vfmadd.*ymm"),
        ("neon", np.int8, r"sdot.*4b\[3\]"),
        ("neon", np.int16, r"smlal2.*h\[1\]"),
        ("neon", np.float32, r"fmla.*s\[0\]"),
        ("neon", ml_dtypes.bfloat16, r"fmla.*s\[0\]"),
        ("neon", np.float16, r"fcvtl"),
    ],
)
def test_the_models_use_the_instruction_and_keep_their_sums_in_registers(name, dtype, instruction):
    assert_loops_use(instruction, kernel_assembly(isas.ISAS[name], dtype))


@pytest.mark.parametrize(
    ("name", "format", "instruction"),
    [
        ("avx2", INT4, r"vpmaddubsw.*ymm"),
        ("avx512", INT4, r"vpdpbusd.*zmm"),
        ("neon", INT4, r"sdot"),
        ("amx", NATIVE_BFLOAT16, r"vdpbf16ps.*zmm"),
    ],
    ids=str,
)
def test_so_do_the_other_formats(name, format, instruction):
    """Not int4 on AVX-VNNI, which spills up to nine vectors for each 128 products."""
    w = Node(
        "input", (), Type((256, 256), format.dtype, isas.ISAS[name].layout(format)), {"name": "w"}
    )
    product = apply("matmul", parameter("float32", "m", 256), w)
    # Int4 stores its totals after each group, so only a store to the stack is a spill.
    assert_loops_use(instruction, assembly_of(isas.ISAS[name], product), SPILL + r".*\[(sp|x29)")


@pytest.mark.parametrize(
    ("name", "dtype", "precision", "instruction"),
    [
        ("avx512bf16", "float32", "bfloat16", r"vdpbf16ps.*zmm"),
        ("avx512", "uint8", None, r"vpdpbusd.*zmm"),
        ("avx512", "float64", None, r"vfmadd\d+pd.*zmm"),
        ("avxvnni", "uint8", None, r"{vex}\svpdpbusd.*ymm"),
        ("avxvnni", "float32", "int16", r"{vex}\svpdpwssd.*ymm"),
        ("neon", "uint8", None, r"sdot.*4b\[3\]"),
        ("neon", "float32", "int16", r"smlal2.*h\[1\]"),
        ("neon", "float64", None, r"fmla.*2d"),
    ],
)
def test_so_does_the_library(name, dtype, precision, instruction):
    assert_loops_use(instruction, library_assembly(isas.ISAS[name], dtype, precision))


@pytest.mark.parametrize(
    ("dtype", "precision", "product"),
    [
        ("uint8", None, "tdpbsud"),
        ("float32", "int8", "tdpbsud"),
        ("float32", "bfloat16", "tdpbf16ps"),
    ],
)
def test_amx_loads_four_tiles_for_four_products_and_releases_them(dtype, precision, product):
    text = function(library_assembly(isas.AMX, dtype, precision), "tiles")
    blocks = [re.findall(r"\t(t(?:ile|dp)\w+)", block) for block in text.split("\n.LBB")]
    loads = "tileloadd", "tileloaddt1"
    assert [*loads, product, loads[1], product, loads[0], product, product] in blocks
    assert f"{product}\t%tmm7, %tmm5, %tmm3" in text  # in reverse: sums, rows, panel
    assert text.count("ldtilecfg") == 2
    assert text.count("tilerelease") == text.count("\tretq") > 0


@pytest.mark.parametrize(
    ("architecture", "dtype", "precision"),
    [
        ("riscv64", "float64", None),
        ("riscv64", "float16", None),
        ("riscv64", "bfloat16", "int16"),
        ("riscv64", "float32", "int8"),
        ("riscv64", "uint8", None),
        ("aarch64", "float16", "int8"),
    ],
)
def test_portable_kernels_need_no_compilers_runtime(tmp_path, architecture, dtype, precision):
    isa = isas.portable(architecture)

    def emit(module):
        walker.emit_walker(module)
        library(isa, dtype, precision)(module)

    code = compile_object(isa, emit)
    assert code[18] == {"riscv64": 243, "aarch64": 183}[architecture]  # ELF's e_machine
    (tmp_path / "kernels.o").write_bytes(code)
    command = require_tool("nm"), "--undefined-only", "--format=just-symbols", "kernels.o"
    needed = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert "pthread_create" in needed
    assert not [name for name in needed if name.startswith("__")]
