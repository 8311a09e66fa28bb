import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import arranged, arrangements, values, wide
from support import relative_error

import tilewright as tw
from tilewright.blas import strassen


@pytest.fixture
def levels(monkeypatch):
    """The shapes that were halved."""
    seen, halve = [], strassen._halve
    monkeypatch.setattr(
        strassen, "_halve", lambda a, *rest, **more: seen.append(a.shape) or halve(a, *rest, **more)
    )
    return seen


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@settings(max_examples=25)
@given(st.tuples(*[st.integers(24, 70)] * 3), st.tuples(*[arrangements] * 3))
def test_every_level_is_exact_on_integers(monkeypatch, levels, dtype, shape, how):
    monkeypatch.setattr(strassen, "SMALLEST_HALF", 6)
    monkeypatch.setattr(strassen, "_cost", lambda a, b: 0)
    levels.clear()
    m, n, k = shape
    a, b, out = (
        arranged((values(size, "int8") // 16).astype(dtype), each)
        for size, each in zip([(m, k), (k, n), (m, n)], how, strict=True)
    )
    out = out if out.flags.writeable else None
    result = tw.matmul(a, b, out, bias=b[0], activation="relu", algorithm="strassen")
    np.testing.assert_array_equal(result, np.maximum(wide(a) @ wide(b) + b[0], 0))
    assert len(levels) >= 8


def test_it_is_a_candidate_only_when_fast_is_asked_for_and_the_product_is_large(levels):
    a, b = values((2049, 2050), "f"), values((2050, 2051), "f")
    tw.matmul(a, b)
    tw.matmul(a[:300], b, algorithm="fast")
    tw.matmul(a[:9], tw.pack(b), algorithm="fast")
    assert not levels
    result = tw.matmul(a, b, algorithm="strassen")
    assert levels == [a.shape]
    assert relative_error(result[::50], wide(a[::50]) @ wide(b)) < 2e-6


def test_the_cost_model_prefers_it_for_very_large_products(monkeypatch):
    ran = []
    monkeypatch.setattr(strassen.Strassen, "multiply", lambda *_: ran.append(True))
    a = np.empty((8192, 8192), "f")
    tw.matmul(a, a, algorithm="fast")
    assert ran
