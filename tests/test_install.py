"""The package as users get it: outside the checkout, with no PyTorch and no compiler."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from llamas import SMOL_135M

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (path,) = folder.glob("*.whl")
    code = [name for name in zipfile.ZipFile(path).namelist() if name.startswith("tilewright/")]
    exported = {name for name in code if name.startswith("tilewright/interop/clib/files/")}
    assert {Path(name).suffix for name in set(code) - exported} == {".py", ".typed", ".html"}
    assert {Path(name).suffix for name in exported} == {".h", ".hpp", ".pc", ".cmake"}
    return path


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_the_installed_command_answers(scripts, tmp_path, source):
    run(scripts / "pip", "uninstall", "--yes", "tilewright")
    run(scripts / "pip", "install", source(tmp_path))
    assert "torch" not in run(scripts / "pip", "list")
    environment = os.environ | {"PATH": str(scripts), "TILEWRIGHT_CACHE": str(scripts / "cache")}
    question = "What is the capital of France?"
    assert "Paris" in run(
        "tilewright", "generate", SMOL_135M, question, cwd=tmp_path, env=environment
    )
