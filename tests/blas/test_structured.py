import numpy as np
import pytest
from matrices import arranged, assert_product, values

import tilewright as tw
from tilewright.blas.structured import SplitDepth, Symmetric


@pytest.fixture
def ran(monkeypatch):
    names = []
    for kind in (SplitDepth, Symmetric):

        def multiply(self, *operands, own=kind.multiply):
            names.append(self.name)
            own(self, *operands)

        monkeypatch.setattr(kind, "multiply", multiply)
    return names


@pytest.mark.parametrize("how", ["rows", "columns", "reversed"])
def test_a_matrix_times_its_own_transpose_takes_half_the_work(ran, how):
    a, bias = arranged(values((901, 700), "f"), how), values((901,), "f")
    result = tw.matmul(a, a.T)
    assert_product(result, a, a.T)
    assert (result == result.T).all()
    assert_product(tw.matmul(a, a.T, result.T, bias), a, a.T, bias)
    assert ran == ["symmetric"] * 2
    twin = arranged(values((901, 700), "f", seed=1), how).T
    assert_product(tw.matmul(a, twin), a, twin)


@pytest.mark.parametrize(("left", "right"), [((), ()), ((3,), ()), ((), (5,)), ((3,), (5,))])
@pytest.mark.parametrize("how", ["rows", "columns", "reversed"])
def test_a_long_sum_is_split(ran, left, right, how):
    depth = (1 << 20) + 3
    a, b = (arranged(values(shape, "d"), how) for shape in [(*left, depth), (depth, *right)])
    out = arranged(np.empty(left + right), how)
    assert_product(tw.matmul(a, b, out, bias=1, algorithm="split"), a, b, 1)
    assert ran == ["split"]
