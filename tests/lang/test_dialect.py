import math
from pathlib import Path

import numpy as np
import pytest
from support import normal

import tilewright as tw
from tilewright.cli.app import run

EXAMPLE = Path(__file__).parents[2] / "examples/dense.tw"


@pytest.fixture
def load(tmp_path):
    def load(source, **options):
        (tmp_path / "own.tw").write_text(source, **options)
        return tw.import_file(tmp_path / "own.tw")

    return load


@pytest.mark.parametrize("saving", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_the_example_is_one_kernel_with_its_hint(load, saving):
    module, x, w = load(EXAMPLE.read_text(), **saving), normal(5, 7), normal(7, 3)
    expected = x @ w * (1 + np.vectorize(math.erf)(x @ w / 2**0.5)) / 2
    np.testing.assert_allclose(module.dense(x, w), expected, atol=1e-5)
    (kernel,) = module.dense.executable(x, w).plan.kernels
    assert kernel.hint == {"block_size": 256}
    distances = np.linalg.norm(x[:, None] - w.T, axis=-1)
    np.testing.assert_allclose(module.distances(x, w.T), distances, atol=1e-5)


def test_pipes_take_arguments_and_leave_the_rest_of_python_alone(load):
    module = load("""
from dataclasses import dataclass
WIDTH = 3
@dataclass
class Note:
    text: "str" = "é |> b"  # |>
def is_positive(x: Tensor[n]):
    def inner(y: Tensor[k]):
        return y * k
    return inner(x) > 0 @cuda(stages=3)
bits = (len("éé") | 4) + 1 |> max(0) |> str
def f(x: Tensor[..., n, WIDTH]):
    return (x + n
        |> tw.sum(axis=-1)  # |> exp
        |> relu @cuda(stages=2))
""")
    assert (module.Note().text, module.bits) == ("é |> b", "7")
    assert module.is_positive(np.float32([1, -1])).tolist() == [True, False]
    x = normal(4, 2, 3)
    np.testing.assert_allclose(module.f(x), np.maximum((x + 2).sum(-1), 0), atol=1e-5)
    assert module.f.executable(x).plan.kernels[-1].hint == {"stages": 2}
    with pytest.raises(tw.ShapeError, match=r"must be \(\.\.\., n, 3\)"):
        module.f(normal(2, 4))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("    return x |> relu |> reshape((5,))", "own.tw:3:25: reshape"),
        ("    return x |> relu + * 2", "own.tw:3:24: invalid syntax"),
        ("    return x if x else x", "own.tw:3:17: a traced tensor"),
    ],
)
def test_errors_point_at_the_files_own_line_and_column(
    tmp_path, capsys, monkeypatch, line, message
):
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.syspath_prepend(tmp_path)
    source = f"import sys\ndef f(x: Tensor[m]):\n{line}\nf(zeros(int(sys.argv[2])))\n"
    (tmp_path / "own.tw").write_text(source)
    assert run(["run", str(tmp_path / "own.tw"), "--size", "3"]) == 1
    assert message in capsys.readouterr().err
