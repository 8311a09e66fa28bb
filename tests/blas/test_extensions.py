"""The examples that extend the library from outside, and the checks on what they supply."""

import contextlib
import runpy
from pathlib import Path

import numpy as np
import pytest
from matrices import assert_product, values

import tilewright as tw
from tilewright.blas import Format, Layout, Strides, algorithms, register_algorithm

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, run_name=None):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=run_name)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(algorithms, "registered", dict(algorithms.registered))


@pytest.mark.parametrize(
    ("name", "output"),
    [("lookup_format", "4.1"), ("panel_layout", "layout: True"), ("repeated_rows", "NumPy: 0.00")],
)
def test_the_examples_run(capsys, name, output):
    example(name, "__main__")
    assert output in capsys.readouterr().out


def test_a_lookup_format_multiplies_by_the_values_that_its_codes_stand_for(isa):
    module = example("lookup_format")
    format = module["Lookup4"]()
    for m, n, k in [(1, 70, 256), (7, 5, 31), (40, 133, 768)]:
        a, b = values((m, k), "f"), values((k, n), "f")
        blocks = [format.quantize(np, b[top : top + 256].T) for top in range(0, k, 256)]
        meant = np.hstack(
            [np.float32(module["LEVELS"])[codes] * scales for codes, scales in blocks]
        )
        assert_product(tw.matmul(a, tw.pack(b, format), bias=b[0]), a, meant.T, b[0])


def test_formats_that_differ_only_in_their_state_get_their_own_kernels():
    class Times(Format):
        def __init__(self, factor):
            super().__init__("int8")
            self.factor = factor

        def decode(self, load, vector):
            return load("int8", vector).astype("float32") * self.factor

    a, b = values((3, 20), "f"), values((20, 9), "int8")
    for factor in (2, 3):
        assert_product(a @ tw.pack(b, Times(factor)), a, b, factor=factor)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_layout_changes_where_values_lie_and_nothing_else(precision):
    layout = example("panel_layout")["WholePanels"]
    a, b = values((9, 1100), "f"), values((1100, 70), "f")
    own, usual = tw.pack(b, precision, layout=layout), tw.pack(b, precision)
    np.testing.assert_array_equal(a @ own, a @ usual)
    assert own.facade.base.base.tobytes() != usual.facade.base.base.tobytes()


@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_every_panel_that_is_accepted_is_right(dtype):
    a, b, accepted = values((3, 70), dtype), values((70, 83), dtype).copy("F"), []
    for panel in (2, 4, 8, 16, 64, 128):
        with contextlib.suppress(tw.InputError):
            accepted.append(
                tw.pack(b, layout=lambda p=panel, **fields: Layout(**fields | {"panel": p}))
            )
    assert 0 < len(accepted) < 6
    for packed in accepted:
        assert_product(a @ packed, a, b)


class Overlapping(Layout):
    def strides(self, depth, columns):
        return Strides(64, 64, 64)


class Shapeless(Format):
    def quantize(self, xp, columns):
        return columns, 1.0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": Overlapping}, "strides overlap"),
        ({"layout": lambda **fields: Layout(**fields | {"panel": 24})}, "a power of two"),
        ({"layout": lambda **fields: Layout(**fields | {"run": 3})}, "may change only"),
        ({"precision": Shapeless("int8")}, r"quantize gave \(70, 50\) and scales of \(\)"),
    ],
)
def test_what_would_mislead_a_kernel_is_refused(options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.pack(values((50, 70), "f"), **options)


def test_an_algorithm_that_forgets_out_is_an_error():
    class Returning(example("repeated_rows")["RepeatedRows"]):
        def multiply(self, a, b, out):
            return a @ b

    register_algorithm(Returning())
    a = np.broadcast_to(np.float32(1), (3, 3))
    with pytest.raises(tw.InputError, match="must fill `out`"):
        tw.matmul(a, a, algorithm="repeated")


def test_a_format_of_two_bits_gets_panels_that_are_wide_enough():
    class Ternary(Format):
        values_per_item = fewest_vectors = 4

        def column_order(self, panel, lanes):
            return np.arange(panel).reshape(-1, 4, lanes).transpose(0, 2, 1).ravel()

        def decode(self, load, vector):
            return load("int8", vector // 4).astype("int32") << 30 - 2 * (vector % 4) >> 30

    a, b = values((7, 90), "f"), np.sign(values((90, 75), "f"))
    assert_product(a @ tw.pack(b, Ternary("int8")), a, b)


def test_an_algorithm_joins_the_selection_and_runs_where_it_is_cheaper():
    ran = []

    class Watched(example("repeated_rows")["RepeatedRows"]):
        def multiply(self, a, b, out):
            ran.append(a.shape)
            super().multiply(a, b, out)

    class Dear(Watched):
        name = "dear"

        def cycles(self, a, b):
            return 1e18

    b = values((400, 400), "f")
    large, small = (np.broadcast_to(b[0], (rows, 400)) for rows in (400, 3))
    for algorithm in (Dear(), Watched()):
        register_algorithm(algorithm)
        for a in (small, small, large.copy(), large):
            assert_product(tw.matmul(a, b, bias=b[1]), a, b, b[1])
    assert_product(tw.matmul(small, b, algorithm="dear"), small, b)
    assert ran == [large.shape, small.shape]
