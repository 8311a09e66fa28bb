import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import normal

import tilewright as tw
from tilewright.cli.app import run
from tilewright.lang.dialect import translate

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
        ("    match 1:\n        case 1 |> 2: pass", "own.tw:4:16: |> is only for expressions"),
        ("    pass\ndef g(x: Tensor[[m]]): pass\ng(zeros(1))", "a size is a number or a name"),
        pytest.param("    return " + "-" * 10_000 + "x", "too deep for Python", id="deep"),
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


def test_a_programs_own_mistake_shows_only_its_own_lines(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own.tw").write_text("def f(x: Tensor[m]): return x |> rleu\nf(zeros(3))\n")
    with pytest.raises(SystemExit, match="1"):
        run(["run", str(tmp_path / "own.tw")])
    printed = capsys.readouterr().err
    assert "NameError" in printed and printed.count("File") == printed.count("own.tw") == 2


def test_a_chain_may_be_longer_than_the_limit_on_recursion(load):
    assert load("def up(n): return n + 1\nlast = 0" + " |> up" * 1500).last == 1500


def test_a_size_is_read_from_a_parameter_that_has_a_shape(load):
    source = "def f(*rest: Tensor[n], x: Tensor[n], g=lambda n: n): return g(x) * n"
    assert load(source).f(x=np.float32([1, 2])).tolist() == [2, 4]


def pipes_and_calls(inner):
    """The same expression as a `.tw` file spells it, and as Python does."""
    forms = [
        ("({} |> g)", "g({})"),
        ("({}  # é |>\n\t|> f({}))", "f({}, {})"),
        ("({} + {}|>g|>f('é |>'))", "f(g({} + {}), 'é |>')"),
        ("({} |> g @cuda())", "(g({}) @ cuda())"),
        ("({} | {} |> g)", "g({} | {})"),
        ("({} < {} |> g)", "({} < g({}))"),
        ("(-{} * {} @cuda())", "((-{} * {}) @ cuda())"),
    ]
    return st.builds(
        lambda form, a, b: tuple(map(str.format, form, a, b, strict=True)),
        st.sampled_from(forms),
        inner,
        inner,
    )


@settings(max_examples=100)
@given(st.recursive(st.sampled_from([("x", "x"), ("é", "é")]), pipes_and_calls))
def test_nested_pipes_and_hints_compile_as_their_calls_do(pair):
    ours, python = translate(pair[0], "own.tw"), compile(pair[1], "own.py", "exec")
    assert (ours.co_code, ours.co_names) == (python.co_code, python.co_names)


PIECES = [
    *"|>@()[]{}*,:=#'\"\\ \t\n\f\0é\u2028\ufeff",
    *(
        "|>",
        " |> f",
        "@cuda()",
        "Tensor",
        "Tensor[n]",
        "...",
        "N",
        "n + 1",
        "None",
        "f'{",
        "lambda",
    ),
    *("*x: Tensor[n], ", " if x else ", "not ", "\n    global b\n", "\nN = 1\n", "\n@jit\n"),
]
EDITS = st.tuples(st.integers(0, 999), st.integers(0, 3), st.sampled_from(PIECES))


@settings(max_examples=200)
@given(st.lists(EDITS, min_size=1, max_size=4))
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_a_damaged_file_compiles_or_is_refused_by_name(edits):
    source = EXAMPLE.read_text()
    for place, length, piece in edits:
        start = place % len(source)
        source = source[:start] + piece + source[start + length :]
    try:
        translate(source, "own.tw")
    except SyntaxError as error:
        assert error.filename == "own.tw" and error.lineno >= 1
    except tw.InputError as error:
        assert str(error).startswith("own.tw has zero bytes")
