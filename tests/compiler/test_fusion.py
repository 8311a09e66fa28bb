import numpy as np
import pytest
from support import assert_matches_evaluator, normal, plan_of

import tilewright as tw
from tilewright.ir.paged import cache_shape

X, W, V, B = normal(7, 40), normal(40, 40), normal(40, 40, seed=1), normal(40)


def long_chain(x, w, v, b):
    for _ in range(500):
        x = x * 0.999
    return x


@pytest.mark.parametrize(
    ("function", "templates"),
    [
        (lambda x, w, v, b: tw.gelu(x @ w + b) + x, ["gemm"]),
        (lambda x, w, v, b: tw.rms_norm(x, b) @ w, ["gemm"]),
        (lambda x, w, v, b: tw.silu(tw.rms_norm(x, b) @ w) * (tw.rms_norm(x, b) @ v), ["gemm"]),
        (lambda x, w, v, b: tw.softmax(tw.layer_norm(x, b, b)), ["map"]),
        (lambda x, w, v, b: tw.relu(x @ w.T) @ v, ["gemm", "gemm"]),
        (lambda x, w, v, b: x @ w + tw.exp(x) @ v, ["gemm", "gemm"]),
        (lambda x, w, v, b: tw.softmax(x @ w), ["gemm", "map"]),
        (lambda x, w, v, b: x @ w / tw.sum(x * x, -1, keepdims=True), ["map", "gemm"]),
        (lambda x, w, v, b: x * tw.exp(b), ["map", "map"]),  # exp is not redone for each row
        (lambda x, w, v, b: x - tw.mean(x, 0), ["map", "map", "map"]),
        (lambda x, w, v, b: (tw.exp(w), x * 2)[1], ["map"]),  # unused work is dropped
        (long_chain, ["map"] * 8),
    ],
)
def test_kernels(function, templates):
    assert [kernel.template for kernel in plan_of(function, X, W, V, B).kernels] == templates
    assert_matches_evaluator(function, X, W, V, B)


def update(cache, heads):
    place = np.arange(3, dtype="i"), np.zeros(3, "i"), np.zeros((1, 1), "i")
    return tw.paged_attention(heads, heads, heads, cache, 0, *place)[1]


def test_a_donated_cache_is_updated_in_place():
    cache = np.zeros(cache_shape(1, 1, 1, 8), "f")
    result = assert_matches_evaluator(update, cache, normal(3, 1, 8), donate="cache")
    assert result is cache
    assert cache.any()


def test_a_cache_that_is_not_donated_is_left_alone():
    cache = np.zeros(cache_shape(1, 1, 1, 8), "f")
    assert assert_matches_evaluator(update, cache, normal(3, 1, 8)).any()
    assert not cache.any()


def test_a_donated_cache_is_copied_if_its_old_value_is_read_later():
    def change(cache, heads):
        old = cache * 2
        return update(cache, heads) - old

    assert_matches_evaluator(
        change, normal(*cache_shape(1, 1, 1, 8)), normal(3, 1, 8), donate="cache"
    )
