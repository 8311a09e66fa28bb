"""Tuning real kernels of the library, under a fake clock."""

import inspect
import random

import numpy as np
import pytest
from fake_stopwatch import favouring
from support import normal, relative_error, run_python

import tilewright as tw
from tilewright import blas
from tilewright.backends.cpu import native
from tilewright.blas import kernels
from tilewright.blas.dense import Product
from tilewright.blas.symmetric import Symmetric
from tilewright.blas.tuned import Shape
from tilewright.tuning import library
from tilewright.tuning.library import LibraryProblem
from tilewright.tuning.operands import Operands, draw
from tilewright.tuning.results import shown

FLOATS = "float32", "float32"


def record(shape, point, is_packed=False):
    problem = LibraryProblem(Shape.parse(shape), FLOATS, None, is_packed)
    problem.save(problem.settings(point))
    return shown(problem.settings(point))


def planned(a, b, **options):
    plan = blas.plan(a, b, **options)._asdict()
    del plan["cycles"], plan["parts"]
    return plan


def builtin(a, b):
    return kernels.kernel(Product("test", a, b).recipe("float32"))


def test_a_later_process_uses_what_tuning_found(clock, monkeypatch):
    monkeypatch.setattr(library, "tile_knobs", lambda _: {"unroll": range(2)})  # each compiles
    a, b = normal(40, 300), normal(90, 300).T
    default = planned(a, b)
    clock(favouring(prefetch=2 * default["prefetch"], unroll=2 * default["unroll"]), sample=0.3)
    (outcome,) = tw.tune("40x90x300:NT", seconds=40).outcomes
    assert (outcome.status, outcome.default) == ("improved", default)
    assert outcome.speedup == pytest.approx(1 / 0.8**2)
    assert planned(a, b) == outcome.settings
    script = """
        import sys
        from support import normal
        from tilewright import blas
        print(blas.plan(normal(40, 300), normal(90, 300).T), "optuna" in sys.modules)
    """
    assert run_python(script) == f"{blas.plan(a, b)} False"


def test_only_a_recipe_with_an_improvement_is_wrapped(clock):
    a = normal(20, 20)
    clock(lambda _: 1e-3)
    assert tw.tune((20, 20, 20), seconds=3).outcomes[0].status == "default kept"
    assert inspect.isbuiltin(builtin(a, a))
    record("20x20x20", {"prefetch": 1})
    assert not inspect.isbuiltin(builtin(a, a))
    assert inspect.isbuiltin(builtin(a, tw.pack(a)))


def test_every_kind_of_call_gets_the_tuned_settings():
    """Blocks of another depth round differently, which shows in the bits."""
    a, b = normal(24, 700), normal(700, 50)
    before = tw.matmul(a, b)
    settings = record("24x50x700", {"block_depth": -2})
    after = tw.matmul(a, b)
    assert not np.array_equal(after, before) and relative_error(after, a.astype(float) @ b) < 1e-6
    for _ in range(2):  # the second time by a shortcut
        assert np.array_equal(tw.matmul(a, b), after)
        assert np.array_equal(tw.matmul(a.reshape(4, 6, 700), b), after.reshape(4, 6, 50))
        assert np.array_equal(tw.gemm(a, b, np.empty_like(after)), after)
        assert np.array_equal(tw.matmul(a, b, activation="relu"), np.maximum(after, 0))
        c = tw.gemm(a, b, np.ones_like(after), alpha=2, beta=1)
        assert relative_error(c, 2 * after + 1) < 1e-6
    assert planned(a, b) == settings


def test_other_shapes_layouts_and_named_algorithms_keep_their_defaults():
    a, b = normal(24, 700), normal(700, 50)
    others = (a[:23], b), (np.asfortranarray(a), b), (a, np.asfortranarray(b)), (a[::-1], b)

    def plans():
        named = (planned(a, b, algorithm=name) for name in ("streaming", "split"))
        return [*(planned(*each) for each in others), *named]

    before = plans()
    record("24x50x700", {"prefetch": 2})
    assert plans() == before
    for _ in range(2):
        with pytest.raises(tw.ShapeError, match="inner sizes differ"):
            tw.matmul(a.reshape(48, 350), b)
        tw.matmul(a, b)


def test_no_shape_compiles_after_the_first(monkeypatch):
    settings = record("24x50x700", {"unroll": 1})
    kernels.forget()
    tw.matmul(normal(3, 3), normal(3, 3))
    monkeypatch.setattr(native.Library, "__init__", None)
    a, b = normal(24, 700), normal(700, 50)
    assert relative_error(tw.matmul(a, b), a.astype(float) @ b) < 1e-6
    assert planned(a, b) == settings


def random_points(problem, count):
    rng, (run_time, compiled, _) = random.Random(0), problem.stages
    tile = {"rows": compiled.knobs["rows"][-1], "unroll": 1}
    return [{n: rng.choice(k) for n, k in run_time.knobs.items()} | tile for _ in range(count)]


@pytest.mark.parametrize("precision", [None, "int8"])
def test_tuning_never_changes_a_packed_product(precision):
    a, b = normal(37, 1300), tw.pack(normal(1300, 150), precision)
    before, problem = tw.matmul(a, b), LibraryProblem(Shape(37, 150, 1300), FLOATS, precision, True)
    for point in random_points(problem, 15):
        problem.save(settings := problem.settings(point))
        assert planned(a, b) == shown(settings)
        assert np.array_equal(tw.matmul(a, b), before) and problem.candidate(settings).is_correct()


@pytest.mark.parametrize(
    ("shape", "dtypes"),
    [("45x70x900:TN", FLOATS), ("3x200x130:NT", FLOATS), ("19x70x300:TT", ("uint8", "int8"))],
)
def test_points_all_over_the_space_are_correct(shape, dtypes):
    problem = LibraryProblem(Shape.parse(shape), dtypes, None, False)
    for point in random_points(problem, 40):
        assert problem.candidate(problem.settings(point)).is_correct(), point


def test_the_check_sees_a_kernel_that_writes_nothing(monkeypatch):
    problem = LibraryProblem(Shape(9, 9, 9), FLOATS, None, False)
    assert problem.candidate({}).is_correct()
    monkeypatch.setattr(kernels, "untuned_kernel", lambda recipe: lambda *arguments: None)
    assert not problem.candidate({}).is_correct()


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_the_check_sees_one_missing_term_in_one_element(dtype):
    operands = Operands(*draw(dtype, dtype, 2000), 50, 60)
    wide = "int32" if dtype == "int8" else dtype
    a, b = operands.a().astype(wide), operands.columns().T.astype(wide)
    result = a @ b
    assert operands.matches(result)
    result[49, 59] -= a[49, -1] * b[-1, 59]
    assert not operands.matches(result)


def test_a_large_shape_is_tuned_and_its_rivals_still_compete(monkeypatch):
    problem = LibraryProblem(Shape.parse("1024x1024x300:NT"), FLOATS, None, False)
    settings = problem.settings({"prefetch": 1})
    assert problem.candidate({}).is_correct() and problem.candidate(settings).is_correct()
    problem.save(settings)
    a, ran = normal(1024, 300), []
    monkeypatch.setattr(Symmetric, "cycles", lambda *_: 0)
    monkeypatch.setattr(Symmetric, "multiply", lambda *_: ran.append(True))
    for _ in range(3):
        tw.matmul(a, a.T)
    assert len(ran) == 3


def test_a_shape_that_matmul_refuses_is_not_tuned():
    with pytest.raises(tw.InputError, match="could pass int32"):
        tw.tune("2X2X140000:nt", dtype="int8", seconds=1)
