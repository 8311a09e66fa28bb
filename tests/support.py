"""What tests of several layers share."""

import os
import shutil
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest

import tilewright as tw
from tilewright.formats import FORMATS
from tilewright.formats.packed import Packed
from tilewright.ir.evaluate import evaluate


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def relative_error(actual, expected):
    expected = np.asarray(expected, float)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def pack(matrix, isa):
    """A [K, N] matrix or a stack of them, in its own type, laid out for an instruction set."""
    layout = isa.layout(FORMATS[matrix.dtype.name])
    data = np.empty(layout.stack_shape(*matrix.shape), matrix.dtype)
    for number, each in enumerate(matrix if matrix.ndim > 2 else [matrix]):
        layout.arrange(each.T, data, number * layout.span(matrix.shape[-1]))
    return Packed(layout, matrix.shape, data)


def plan_of(function, *arguments, **options):
    return tw.jit(function, **options).executable(*arguments).plan


def assert_matches_evaluator(function, *arguments, tolerance=1e-5, **options):
    """Compile a function with one or more results, and compare them with the NumPy evaluator's."""
    compiled = tw.jit(function, **options)
    expected = evaluate(compiled.executable(*arguments).plan.graph, *arguments)
    results = compiled(*arguments)
    for actual, wanted in zip(
        results if isinstance(results, tuple) else [results], expected, strict=True
    ):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=1)
        np.testing.assert_allclose(
            actual.astype(float), wanted.astype(float), rtol=0, atol=tolerance * scale
        )
    return results


def require_tool(name):
    """The path of a program, by name or path. Without it the test is skipped, or in CI fails."""
    if path := shutil.which(name):
        return path
    stop = pytest.fail if os.environ.get("TILEWRIGHT_REQUIRE_TOOLS") == "1" else pytest.skip
    return stop(f"{name} is not installed: .ci/run lists the packages")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def run_python(source, *arguments, timeout=300, **environment):
    """Run a script in a new process, and return what it prints."""
    search_path = os.pathsep.join(
        filter(None, [os.path.dirname(__file__), os.getenv("PYTHONPATH")])
    )
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": search_path} | {k: str(v) for k, v in environment.items()},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
