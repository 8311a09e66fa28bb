import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llamas import save_llama
from support import require_tool
from t5s import save_t5

import tilewright as tw
from tilewright.profiling.graphs import repeats


@pytest.fixture(autouse=True)
def dot():
    require_tool("dot")


def texts(picture):
    root = ElementTree.fromstring(picture._repr_svg_())
    return [each.text for each in root.iter("{http://www.w3.org/2000/svg}text")]


def stack(x: tw.Tensor["m", 8], w: tw.Tensor[8, 8]):
    for _ in range(12):
        x = tw.tanh(x @ w) + x
    return x


def test_layers_are_folded_on_both_sides():
    found = texts(tw.viz.show_graph(stack))
    assert {"Before fusion: 36 operations", "After fusion: 12 kernels"} <= set(found)
    assert found.count("12 times") == 2 and found.count("matmul tanh add") == 1


def test_a_models_picture_does_not_grow_with_its_depth(tmp_path):
    few, many = (
        texts(tw.viz.show_graph(tw.load(save_llama(tmp_path / str(n), num_hidden_layers=n))))
        for n in (4, 9)
    )
    assert len(few) == len(many) and many.count("8 times") == 2


def test_an_encoder_and_its_decoder_are_both_drawn(tmp_path):
    found = " ".join(texts(tw.viz.show_graph(tw.load(save_t5(tmp_path)))))
    assert "Encoder. After fusion" in found and "Decoder. After fusion" in found
    assert "packed_attention" in found


@pytest.mark.parametrize(
    "name, start", [("a.svg", b"<?xml"), ("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")]
)
def test_the_extension_gives_the_format(tmp_path, name, start):
    tw.viz.show_graph(stack, path=tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_function_needs_shapes_from_somewhere(tmp_path):
    function = tw.jit(lambda x: tw.exp(x))
    with pytest.raises(tw.InputError, match="call the function first"):
        tw.viz.show_graph(function)
    function(np.ones(3, "f"))
    assert "map exp 3" in texts(tw.viz.show_graph(tw.profile(function)))
    assert "map exp 5" in texts(tw.viz.show_graph(function, np.ones(5, "f")))
    with pytest.raises(tw.InputError, match="svg, png, pdf"):
        tw.viz.show_graph(function, path=tmp_path / "a.gif")


def test_names_stay_text():
    name = '<b>"\\N&lt;}'
    function = tw.jit(lambda x: x + 1, shapes={"x": [name]})
    assert f"float32[{name}]" in texts(tw.viz.show_graph(function))


@given(st.lists(st.tuples(st.text("abc", min_size=1, max_size=4), st.integers(1, 6)), max_size=5))
def test_folds_are_true_and_leave_no_long_repeat(parts):
    text, done = "".join(part * count for part, count in parts), 0
    for start, period, count in [*repeats(text), (len(text), 0, 0)]:
        assert start >= done and not re.search(r"(...+)\1|(.)\2{3}", text[done:start])
        done = start + period * count
        assert text[start:done] == text[start : start + period] * count
