"""Real code for other processors, run by qemu."""

import os
import platform
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from llamas import divergence, reference, reference_logits, save_llama
from matrices import BFLOAT16, arranged, assert_product, values, wide
from processors import arm
from support import relative_error, require_tool, run_python

import tilewright as tw
from tilewright.backends.cpu import isa as isas
from tilewright.backends.cpu.matmul import driver
from tilewright.backends.cpu.matmul.job import Job
from tilewright.backends.cpu.matmul.packing import packed_bytes
from tilewright.backends.cpu.matmul.recipe import Recipe, choose_arithmetic
from tilewright.hardware import processor

ARM = {"neon": isas.NEON, "portable": arm.PORTABLE}
# Sizes, and the arrangements of a and b. Among them they reach each algorithm, and the threads.
CASES = [
    ((1, 70, 33), "rows", "rows"),
    ((3, 300, 700), "rows", "rows"),
    ((5, 67, 1100), "sliced", "columns"),
    ((8, 19, 5), "unaligned", "reversed"),
    ((101, 131, 90), "columns", "padded"),
]


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    return arm.Guest(tmp_path_factory.mktemp("guest"))


class ArmLibrary:
    """Both ways to multiply, with a job filled in as a C caller would."""

    def __init__(self, guest, isa, a, b, precision, is_packed):
        self.guest, self.is_packed = guest, is_packed
        self.arithmetic = arithmetic = choose_arithmetic(isa, a, b, precision, is_packed)
        self.result = a if a in ("float16", "bfloat16") else arithmetic.result
        recipe = Recipe(isa, arithmetic, a, None if is_packed else b, self.result)

        def emit(module):
            define = partial(module.define, parameters="int64* int64*")
            define("multiply", body=lambda k, *rest: driver.multiply(k, recipe, *rest))
            if is_packed:
                define("pack", body=lambda k, *rest: driver.pack(k, arithmetic, b, *rest))

        self.program = arm.Program(guest, None, isa, (), emit)

    def multiply(self, a, b):
        (m, k), n = a.shape, b.shape[1]
        if self.is_packed:
            source, b = b, np.zeros((1, packed_bytes(self.arithmetic, k, n)), np.uint8)
            self._call("pack", (m, n, k), b=source, c=b)
        c = np.empty((m, n), self.result)
        self.threads = self._call("multiply", (m, n, k), a=a, b=b, c=c)["settings"]["threads"]
        return c

    def _call(self, name, sizes, **matrices):
        job = np.zeros((), Job.dtype())
        job["m"], job["n"], job["k"], job["alpha"] = *sizes, np.float64(1).view(np.int64)
        for field, matrix in matrices.items():
            job[field] = self.guest.address(matrix), *matrix.strides, 0
        self.guest.call(self.program, name, self.guest.address(job))
        return job


@pytest.mark.parametrize(
    ("name", "a_type", "b_type", "precision", "packing"),
    [
        ("neon", "float32", "float32", None, "plain"),
        ("neon", "float32", "float32", None, "packed"),
        ("neon", "float64", "float64", None, "plain"),
        ("neon", "float16", "float16", None, "plain"),
        ("neon", "bfloat16", "bfloat16", None, "packed"),
        ("neon", "int8", "int8", None, "plain"),
        ("neon", "uint8", "int8", None, "packed"),
        ("neon", "uint8", "uint8", None, "plain"),
        ("neon", "float32", "float32", "bfloat16", "plain"),
        ("neon", "float32", "float32", "int16", "plain"),
        ("neon", "float32", "float32", "int8", "packed"),
        ("portable", "float32", "float32", None, "plain"),
        ("portable", "float64", "float64", None, "packed"),
        ("portable", "float16", "float16", None, "packed"),
        ("portable", "bfloat16", "bfloat16", None, "packed"),
        ("portable", "uint8", "int8", None, "plain"),
        ("portable", "float32", "float32", "int16", "packed"),
        ("portable", "float32", "float32", "int8", "plain"),
    ],
)
def test_the_library_on_arm(guest, name, a_type, b_type, precision, packing):
    library = ArmLibrary(guest, ARM[name], a_type, b_type, precision, packing == "packed")
    for (m, n, k), *how in CASES:
        a, b = map(arranged, (values((m, k), a_type), values((k, n), b_type, 1)), how, strict=True)
        result = library.multiply(a, b)
        if precision in ("int16", "int8"):
            error = relative_error(result, wide(a) @ wide(b))
            assert error < {"int16": 3e-4, "int8": 2e-2}[precision]
        else:
            assert_product(result, *(x.astype(BFLOAT16) if precision else x for x in (a, b)))
    assert library.threads > 1
    if library.result == "int32":
        extremes = (np.iinfo(dtype) for dtype in (a_type, b_type))
        a, b = (np.full((64, 64), each.min or each.max, each.dtype) for each in extremes)
        assert_product(library.multiply(a, b), a, b)


@pytest.mark.parametrize(
    ("name", "precision"), [("neon", None), ("neon", "int8"), ("portable", None)]
)
@pytest.mark.slow
def test_a_llama_on_arm(guest, monkeypatch, tmp_path, name, precision):
    monkeypatch.setattr(processor, "features", lambda: frozenset(isas.NEON.features))
    monkeypatch.setitem(isas.ISAS, name, ARM[name])
    monkeypatch.setenv("TILEWRIGHT_ISA", name)
    guest.take_over_programs(monkeypatch)
    save_llama(tmp_path, torch.bfloat16, num_hidden_layers=1)
    tokens = np.random.default_rng(0).integers(211, size=70).tolist()
    logits = tw.load(tmp_path, precision, max_context=128, kv_memory="1MiB").logits(tokens)
    expected = reference_logits(reference(tmp_path), tokens)
    assert divergence(expected, logits) < 0.002
    assert precision or relative_error(logits, expected) < 1e-4


SCRIPT = """
import numpy as np
import tilewright as tw
from tilewright.backends.cpu.isa import choose_isa

a = np.random.default_rng(0).integers(-128, 128, (70, 70), np.int8)
exact = a.astype(int) @ a
assert (tw.matmul(a, a) == exact).all()
assert (tw.matmul(a.astype("f"), tw.pack(a.astype("e"))) == exact).all()
assert (tw.jit(lambda x: x @ x)(a.astype("f")) == exact).all()
print(choose_isa().name)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs this machine's Python")
@pytest.mark.parametrize(("cpu", "expected"), [("Haswell", "avx2"), ("Nehalem", "portable")])
@pytest.mark.slow
def test_the_package_on_older_x86(cpu, expected):
    """LLVM is slow under qemu, so all but the last kernel come from a cache that is filled here."""
    qemu = require_tool("qemu-x86_64")
    run_python(SCRIPT, TILEWRIGHT_ISA=expected)
    fresh = "assert tw.jit(lambda x: tw.exp(x * 0))(a.astype('e')).sum() == a.size"
    environment = os.environ | {"TILEWRIGHT_ISA": "amx"}
    environment.pop("OPENBLAS_CORETYPE", None)  # which would kill NumPy there
    command = qemu, "-cpu", cpu, sys.executable, "-c", SCRIPT + fresh
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.strip()) == (0, expected), done.stderr
