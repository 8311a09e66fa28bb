import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import normal

import tilewright as tw
from tilewright.testing import compare_with_pytorch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_equal_functions_pass_in_each_type(dtype):
    x, w = (torch.from_numpy(each).to(dtype) for each in (normal(9, 300), normal(300, 5)))
    found = compare_with_pytorch(lambda x, w: tw.gelu(x @ w), lambda x, w: F.gelu(x @ w), x, w)
    assert {each.name for each in found.differences} == {
        "the result",
        "the gradient by input 0",
        "the gradient by input 1",
    }
    assert found.worst.excess <= 1 and x.grad is None


def test_the_worst_place_is_named():
    def reference(x):
        x[2, 1] += 0.5
        x[0, 3] += 0.01
        return {"y": x}

    x = np.ones((3, 4), np.float32)
    with pytest.raises(AssertionError, match=r"\nthe result y at \(2, 1\): 1, and 1.5 in PyTorch"):
        compare_with_pytorch(lambda x: {"y": x + 0}, reference, x)
    assert (x == 1).all()


def test_an_error_that_bfloat16_would_hide_fails_in_float32():
    x, functions = torch.from_numpy(normal(99)), (lambda x: tw.gelu(x, "tanh"), F.gelu)
    compare_with_pytorch(*functions, x.bfloat16())
    compare_with_pytorch(*functions, x, tolerance=0.01)
    with pytest.raises(AssertionError, match="at a tolerance of 2e-05"):
        compare_with_pytorch(*functions, x)


def test_a_mask_hides_no_difference():
    x, mask = normal(3, 4), np.triu(np.full((3, 4), -1e9, "f"), 1)
    with pytest.raises(AssertionError, match="times the tolerance"):
        compare_with_pytorch(lambda x, m: 5 * x + m, lambda x, m: x + m, x, mask, gradients=False)


def test_a_wrong_gradient_is_found_where_the_results_agree():
    functions = lambda p: tw.softmax(tw.stop_gradient(p["x"])), lambda p: p["x"].softmax(-1)
    compare_with_pytorch(*functions, {"x": normal(4, 5)}, gradients=False)
    with torch.no_grad(), pytest.raises(AssertionError, match=r":\nthe gradient by input 0\.x"):
        compare_with_pytorch(*functions, {"x": normal(4, 5)})


@pytest.mark.parametrize(
    ("function", "reference", "message"),
    [
        (lambda x: x * np.nan, lambda x: x, "nan, and"),
        (lambda x: x[None], lambda x: x, r"is \(1, 3\), and \(3,\)"),
        (lambda x: (x, x), lambda x: x, "it gives the result 0, the result 1, and PyTorch"),
        (lambda x: tw.argmin(x), lambda x: x.argmax(), "inf times"),
    ],
)
def test_other_differences(function, reference, message):
    with pytest.raises(AssertionError, match=message):
        compare_with_pytorch(function, reference, normal(3))
