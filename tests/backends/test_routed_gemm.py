import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_matches_evaluator, normal, pack, plan_of, relative_error

import tilewright as tw

SHAPES = {"x": ["rows", ...], "choices": ["rows", ...]}


def choose(rows, count, experts):
    """Expert 0 is never chosen, and the last is by half of all rows."""
    picks = np.random.default_rng(rows).integers(1, 2 * experts, (rows, count))
    return np.minimum(picks, experts - 1).astype("i")


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_gated_expert_layer_is_two_kernels_and_the_same_in_any_company(isa, dtype):
    gate, up = (normal(5, 70, 37, seed=seed).astype(dtype) for seed in (0, 1))
    down = normal(5, 37, 70).astype(dtype)
    gate[0] = np.nan
    packed = [pack(stack, isa) for stack in (gate, up, down)]

    def layer(x, choices):
        x = x[:, None]
        gated, plain = (tw.routed_matmul(x, weights, choices) for weights in packed[:2])
        return tw.routed_matmul(tw.silu(gated) * plain, packed[2], choices)

    x, choices = normal(900, 70), choose(900, 2, 5)
    compiled = tw.jit(layer, shapes=SHAPES)
    whole = compiled(x, choices)
    gated, plain = (np.einsum("rk,rckn->rcn", x, w.astype(float)[choices]) for w in (gate, up))
    hidden = gated / (1 + np.exp(-gated)) * plain
    assert (
        relative_error(whole, np.einsum("rck,rckn->rcn", hidden, down.astype(float)[choices]))
        < 1e-6
    )
    for count in (0, 1, 3):
        np.testing.assert_array_equal(compiled(x[:count], choices[:count]), whole[:count])
    kernels = compiled.executable(x, choices).plan.kernels
    assert [len(kernel.products) for kernel in kernels] == [2, 1]
    assert_matches_evaluator(layer, x[:9], choices[:9])


@pytest.mark.parametrize(("rows", "depth"), [(7, 33), (250, 1100)])
def test_plain_weights_with_a_bias_for_each_expert(backend, rows, depth):
    def layer(x, weights, biases, choices):
        return tw.routed_matmul(x, weights, choices) + tw.take(biases, choices)

    arguments = normal(rows, depth), normal(3, depth, 19), normal(3, 19), choose(rows, 1, 3)[:, 0]
    assert_matches_evaluator(layer, *arguments)
    assert len(plan_of(layer, *arguments).kernels) == 1


@pytest.mark.parametrize(("count", "choice"), [(3, -1), (3, 3), (0, 0)])
def test_a_choice_outside_the_stack_raises(device, count, choice):
    with pytest.raises(IndexError, match="past the end"):
        tw.jit(tw.routed_matmul)(normal(2, 4), normal(count, 4, 5), np.array([0, choice]))


def test_shapes_are_checked():
    with pytest.raises(tw.ShapeError, match="a stack of matrices"):
        tw.jit(tw.routed_matmul)(normal(2, 4), normal(4, 5), np.zeros(2, "i"))
    with pytest.raises(tw.ShapeError, match="do not broadcast"):
        tw.jit(tw.routed_matmul)(normal(2, 4), normal(3, 4, 5), np.zeros(3, "i"))


@pytest.mark.parametrize(("width", "count"), [(1, 1), (8, 2), (131, 8), (40, 40)])
def test_top_k(backend, width, count):
    x = normal(300, width)
    values, indices = tw.jit(lambda x: tw.top_k(x * 2, count))(x)
    expected = torch.topk(torch.tensor(x * 2), count)
    np.testing.assert_array_equal(values, expected.values)
    np.testing.assert_array_equal(indices, expected.indices)


def test_top_k_puts_earlier_ties_first_and_nan_last(device):
    x = np.array([[np.nan, 1, -np.inf, 1, np.nan], [np.nan] * 5], "f")
    _, indices = assert_matches_evaluator(lambda x: tw.top_k(x, 4), x)
    assert indices.tolist() == [[1, 3, 2, 0], [0, 1, 2, 3]]
    with pytest.raises(tw.ShapeError, match="cannot take 6"):
        tw.jit(lambda x: tw.top_k(x, 6))(x)
