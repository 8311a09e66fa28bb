import numpy as np
import pytest

from tilewright.ir.graph import Graph, InvalidGraphError, Node, apply, verify
from tilewright.ir.types import Type, split_axes


def parameter(*shape):
    return Node("input", (), Type(shape, "float32"), {"name": "x"})


def test_a_well_formed_graph_passes_and_lists_its_sizes():
    x, w = parameter("m", "n"), parameter("n", 3)
    graph = Graph((x, w), (apply("exp", apply("matmul", x, w)),))
    verify(graph)
    assert graph.sizes == ["m", "n"]
    assert graph.outputs[0].type == Type(("m", 3), "float32")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: Node("exp", (x,), Type((2, 4), "float32")), "should have the type"),
        (lambda x: Node("gamma", (x,), x.type), "unknown operation"),
        (lambda x: Node("exp", (x,), x.type, serial=-1), "comes after it"),
        (lambda x: apply("add", x, parameter(2, 3)), "another traced function"),
        (lambda x: apply("size", name="q"), "no input supplies"),
        (
            lambda x: Node("constant", (), x.type, {"value": np.ones(2, "f")}),
            "differs from its array",
        ),
        (lambda x: apply("reshape", apply("permute", x, axes=(1, 0)), shape=(6,)), "needs a copy"),
    ],
)
def test_the_verifier_names_what_is_wrong(build, message):
    x = parameter(2, 3)
    with pytest.raises(InvalidGraphError, match=message):
        verify(Graph((x,), (build(x),)))


def test_only_reshapes_that_split_axes_keep_strides():
    assert split_axes(("m", 12), ("m", 3, 4, 1)) == [0, 1, 1, 1]
    assert split_axes((1, 6), (6,)) == [1]
    assert split_axes((2, 6), (4, 3)) is None
