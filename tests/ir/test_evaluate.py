"""The evaluator is the other tests' oracle, so its own operations are checked against PyTorch."""

import numpy as np
import torch
from support import normal, plan_of
from torch.nn import functional

import tilewright as tw
from tilewright.ir.evaluate import evaluate
from tilewright.ir.paged import cache_shape


def evaluated(function, *arrays):
    return evaluate(plan_of(function, *arrays).graph, *arrays)[0]


def test_layers():
    x, w, b = normal(5, 33), normal(33), normal(33, seed=1)
    result = evaluated(lambda x, w, b: tw.layer_norm(x, w, b) | tw.gelu | tw.softmax, x, w, b)
    x, w, b = map(torch.tensor, (x, w, b))
    expected = functional.gelu(functional.layer_norm(x, [33], w, b)).softmax(-1)
    np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_paged_attention_is_causal_attention_with_grouped_heads():
    q, k, v = normal(150, 6, 10), normal(150, 2, 10), normal(150, 2, 10, seed=1)
    cache = np.zeros(cache_shape(4, 2, 2, 10), np.float32)
    place = np.arange(150, dtype="i"), np.zeros(150, "i"), np.array([[3, 0, 2]], "i")
    result = evaluated(
        lambda q, k, v, cache: tw.paged_attention(q, k, v, cache, 1, *place), q, k, v, cache
    )
    heads = (torch.tensor(each).transpose(0, 1) for each in (q, k, v))
    expected = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    np.testing.assert_allclose(result, expected.transpose(0, 1), atol=1e-5)


def test_hadamard_is_sylvesters_matrix_in_blocks():
    block = np.ones((1, 1))
    for _ in range(6):
        block = np.block([[block, block], [block, -block]])
    expected = np.kron(np.eye(2), block / 8)[:100]
    np.testing.assert_array_equal(evaluated(tw.hadamard, np.eye(100, dtype="f")), expected)
