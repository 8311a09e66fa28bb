import pytest
from matrices import arranged, assert_product, values

import tilewright as tw
from tilewright.blas.symmetric import Symmetric


@pytest.fixture
def ran(monkeypatch):
    names = []

    def multiply(self, *operands, own=Symmetric.multiply):
        names.append(self.name)
        own(self, *operands)

    monkeypatch.setattr(Symmetric, "multiply", multiply)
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
