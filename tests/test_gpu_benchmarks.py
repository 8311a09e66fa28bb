"""The GPU benchmarks' harness: toy shapes in the interpreter, and made-up workers for the rest."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
FAKE_WORKER = """
import os, time
from benchmarks.worker import serve

def measure(title, **_):
    if title == "GEMM 8192x8192x8192":
        os._exit(3)
    if title.startswith("128 experts"):
        time.sleep(60)
    samples = {"device copy": [1.0], "cuBLAS bfloat16": [3.0, 2.0, 9.0], "bfloat16": [2.0]}
    return {"samples": samples | {"PyTorch eager": [1.0]}, "flops": 6e12, "bytes": 4e9}

serve(lambda: {"device": lambda: "a made-up GPU", "measure": measure})
"""


def benchmarks(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", "gpu", *arguments],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.fixture
def run_faked(module, monkeypatch, tmp_path):
    command, main = module("gpu.command"), module("__main__")
    spawn, page = command.spawn, shutil.copy(ROOT / "docs/performance.md", tmp_path)
    monkeypatch.setattr(
        command, "spawn", lambda *_, **__: spawn([sys.executable, "-c", FAKE_WORKER])
    )

    monkeypatch.setattr(main.traffic, "render", str)  # it compiles ResNet's convolutions

    def run(*arguments: str) -> None:
        files = "--page", page, "--gpu-results", str(tmp_path / "results.json")
        monkeypatch.setattr(sys, "argv", ["benchmarks", "gpu", *files, *arguments])
        main.measure_and_check(main.parse())

    return run


@pytest.mark.slow
def test_every_contender_runs_on_toy_shapes():
    done = benchmarks("--tiny", "--rounds", "1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "NOT A MEASUREMENT" in done.stdout
    assert "| decode, Llama 8B | float8 |" in done.stdout
    assert "| decode, Llama 8B | int4 |" in done.stdout
    assert "skipped" not in done.stdout


def test_without_a_gpu_nothing_is_measured_or_saved():
    assert "not allowed with argument --tiny" in benchmarks("--tiny", "--save").stderr
    assert "PyTorch finds no GPU" in benchmarks("--save").stderr


def test_the_page_shows_the_saved_results(module):
    results, page = module("gpu.results"), (ROOT / "docs/performance.md").read_text()
    assert all(
        part in page for part in module("gpu.tables").render(results.read(results.FILE)).values()
    )


def test_a_crash_fails_one_case_and_the_others_are_saved(run_faked, tmp_path, capsys):
    with pytest.raises(SystemExit, match="some contenders failed"):
        run_faked("--rows", "gemm", "--save")
    assert "| **failed** | **failed** |" in capsys.readouterr().out
    page = (tmp_path / "performance.md").read_text()
    assert "a made-up GPU" in page and "copy moves 4 GB/s" in page
    assert "| 0.95x | **1.50x** | yes | 3.0 TFLOP/s | 2.0 TFLOP/s |" in page
    assert "| 1.1x | **0.50x** | **no** |" in page
    assert "| GEMM 8192x8192x8192 | bfloat16 | cuBLAS bfloat16 | 0.95x | unmeasured |" in page


def test_what_might_overrun_is_skipped_and_what_does_is_stopped(
    run_faked, module, monkeypatch, capsys
):
    cases = module("gpu.cases")
    hanging = cases.Case("grouped", "128 experts", "µs", "", {}, (cases.AT_BANDWIDTH,), reserve=-99)
    monkeypatch.setattr(module("gpu.command"), "FULL", (hanging, cases.FULL[-1]))
    with pytest.raises(SystemExit, match="some contenders failed"):
        run_faked("--budget", "1")
    output = capsys.readouterr().out
    assert "the time budget ran out" in output
    assert "| skipped | skipped |" in output


@pytest.mark.parametrize("wrong", [1.1, float("nan")])
def test_a_wrong_contender_gets_no_time_and_the_others_go_on(module, monkeypatch, tmp_path, wrong):
    products, worker, cases = (module(f"gpu.{name}") for name in ("products", "worker", "cases"))
    monkeypatch.setattr(products, "matmul", lambda a, b, out: torch.mm(a, b, out=out).mul_(wrong))
    outcome = worker.contest(cases.large("8x8x8"), tmp_path, rounds=2, deadline=float("inf"))
    assert "wrong result" in outcome.failures["bfloat16"]
    assert {name: len(each) for name, each in outcome.samples.items()} == {"cuBLAS bfloat16": 2}
