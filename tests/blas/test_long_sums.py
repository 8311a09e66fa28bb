import numpy as np
import pytest
from matrices import arranged, assert_product, values

import tilewright as tw
from tilewright.blas import plan


@pytest.mark.parametrize(("left", "right"), [((), ()), ((3,), ()), ((), (5,)), ((19,), (37,))])
@pytest.mark.parametrize("how", ["rows", "columns", "reversed"])
@pytest.mark.parametrize("dtype", "fd")
def test_a_long_sum_is_cut_and_finished_once(left, right, how, dtype):
    depth = 70_003
    a, b = (arranged(values(shape, dtype), how) for shape in [(*left, depth), (depth, *right)])
    assert plan(a, b).parts == 4
    assert_product(tw.matmul(a, b), a, b)
    out, addend = arranged(np.full(left + right, np.nan, dtype), how), values(left + right, dtype)
    assert_product(tw.matmul(a, b, out, bias=addend), a, b, addend)
    out[...] = addend
    assert_product(tw.gemm(a, b, out, 0.5, -2), a, b, -2 * addend, 0.5)


@pytest.mark.parametrize(("depth", "parts"), [(0, 1), (64, 1), (65, 2), (4033, 64), (4097, 33)])
def test_every_term_counts_once_when_parts_are_asked_for(depth, parts):
    a, b = np.ones((2, depth)), np.arange(3.0 * depth).reshape(depth, 3)
    assert plan(a, b, algorithm="split").parts == parts
    assert (tw.matmul(a, b, algorithm="split") == b.sum(0)).all()


def test_parts_that_are_asked_for_take_no_more_memory_than_an_operand():
    a = np.empty((1500, 4096), "f")
    assert plan(a, a.T, algorithm="split").parts == 2


def test_a_stack_and_an_activation_see_whole_sums():
    a, b = values((2, 3, 40_000), "f"), values((2, 40_000, 3), "f")
    assert_product(tw.matmul(a, b), a, b)
    assert_product(tw.matmul(a, b[0]), a, b[0])
    expected = np.maximum(a[0].astype("d") @ b[0], 0)
    np.testing.assert_allclose(tw.matmul(a[0], b[0], activation="relu"), expected, atol=1e-2)
