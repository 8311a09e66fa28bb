"""What Triton's compiler makes of the kernels for each target, which needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import run_python

from tilewright.backends.gpu.targets import TARGETS, row_for
from tilewright.errors import DeviceError

pytestmark = pytest.mark.gpu
MULTIPLYING = ("gemm", "attention", "packed_attention")


@pytest.fixture(scope="module", params=["sm_80", "sm_90", "gfx942"])
def compiled(request):
    """The target, and for each launch its case's name and its facts."""
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("compiling.py"), request.param],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    cases = json.loads(done.stdout)
    return TARGETS[request.param], [(name, facts) for name in cases for facts in cases[name]]


def test_every_kernel_compiles_and_fits(compiled):
    target, launches = compiled
    others = ["choose", "reduce_along", "reduce_across", "store_zeros", "add_lines", "scan_lines"]
    assert {facts["kernel"] for _, facts in launches} == {
        *MULTIPLYING, "merge_parts", "write_cache", "sort_rows",
        "store_lines", "scale_lines", "scale_blocks",
        *others * (target.arch != 80),
        *["scale_pieces", "multiply_nibbles"] * (target.backend == "cuda"),
    }  # fmt: skip
    for name, facts in launches:
        assert facts["shared_bytes"] <= target.shared_bytes, name
        assert facts["spills"] == 0, name
        assert facts["stack_bytes"] <= 512 or facts["kernel"] not in MULTIPLYING, name


def test_attention_loads_its_keys_and_values_widely(compiled):
    target, launches = compiled
    for name, facts in launches:
        if "attention" in facts["kernel"] and "training" not in name:
            assert facts["fetches_widely"] or target.backend != "cuda", name


def test_no_product_is_fused_unasked(compiled):
    """`softmax(x * 0.3)` would give NaN for a row of -1e30."""
    assert not [name for name, facts in compiled[1] if facts["may_fuse"]]


def test_products_use_the_matrix_units(compiled):
    target, launches = compiled
    for name, facts in launches:
        if "training" in name:  # its attention is float32, and its windows are gathered
            assert facts["matrix"] or facts["kernel"] != "gemm"
        if facts["kernel"] not in MULTIPLYING or "training" in name:
            continue
        instructions = " ".join(facts["matrix"])
        if "float32 product" in name:  # NVIDIA's units would round it
            assert not instructions if target.backend == "cuda" else "_f32" in instructions
            continue
        # Hopper's own instruction takes 64 rows, and no float64.
        is_older = target.has_tma and (facts["rows"] < 64 or name == "float64 product")
        assert instructions.startswith("mma" if is_older else target.matrix_instruction), name
        assert facts["is_pipelined"] or target.backend != "cuda", name
        if facts["kernel"] == "gemm":
            assert facts["has_tma"] == (
                target.has_tma and facts["rows"] > 16 and "int4" not in name
            ), name
            is_narrow = any(kind in instructions for kind in ("s8", "i8", "e4m3", "fp8"))
            can_be = "int8" in name or ("float8" in name and target.float8 is not None)
            assert is_narrow == (can_be and facts["rows"] > 16), name


def test_inspect_shows_source_and_assembly_with_no_gpu():
    script = """
        import numpy as np, tilewright as tw
        x = np.ones((2048, 2048), np.float16)
        report = tw.jit(lambda x: x @ x | tw.relu | tw.cuda(block_size=256)).inspect(x)
        assert "def gemm(" in report.triton() and "tl.maximum" in report.triton()
        assert ".reqntid 256" in report.assembly("sm_80") and "wgmma" in report.assembly()
        assert "v_mfma" in report.assembly("gfx942")
    """
    assert "1 kernel" in run_python(script, TRITON_INTERPRET=0)


def test_each_gpu_finds_its_row():
    rows = {("cuda", 86): "sm_80", ("cuda", 120): "sm_90", ("hip", "gfx1100"): "gfx90a"}
    for (backend, arch), name in rows.items():
        assert row_for(backend, arch) is TARGETS[name]
    with pytest.raises(DeviceError, match=r"\(cuda 75\) is not supported"):
        row_for("cuda", 75)
