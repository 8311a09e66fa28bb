"""`jit` on a GPU's tensors, launch hints, and looking at the generated code."""

import numpy as np
import pytest
import torch
from devices import TORCH_DEVICE
from support import normal

import tilewright as tw
from tilewright.ir.paged import cache_shape

pytestmark = pytest.mark.gpu


def tensor(array):
    return torch.tensor(array, device=TORCH_DEVICE)


def test_tensors_in_tensors_out_and_captured_ones_are_read_where_they_lie(gpu):
    x, w = tensor(normal(5, 8)), tensor(normal(6, 8))
    layer = tw.jit(lambda x, gain: {"y": [x @ w.T * gain]}, shapes={"x": ["m", 8]})
    for rows in (5, 1, 0):
        (y,) = layer(x[:rows].T.contiguous().T, 2.0)["y"]
        torch.testing.assert_close(y, x[:rows] @ w.T * 2)
        w += 1
    with pytest.raises(tw.InputError, match="x requires a gradient"):
        layer(x.clone().requires_grad_(), 2.0)
    w.requires_grad_()
    with pytest.raises(tw.InputError, match="uses requires a gradient"):
        tw.jit(lambda x: w @ x.T)(x)


def test_a_donated_cache_is_written_in_place(gpu):
    cache, heads = tensor(np.zeros(cache_shape(1, 1, 1, 4), "f")), tensor(normal(1, 1, 4))
    zero = tensor(np.zeros(1, "i"))

    def write(cache, heads, zero):
        return tw.write_cache(heads, heads, cache, 0, zero, zero, zero[None])

    assert tw.jit(write)(cache, heads, zero).any() and not cache.any()
    assert tw.jit(write, donate="cache")(cache, heads, zero).data_ptr() == cache.data_ptr()
    assert cache.any()
    with pytest.raises(tw.InputError, match="cannot overlap"):
        tw.jit(write, donate="cache")(cache, cache.view(-1)[:4].view(1, 1, 4), zero)


def dense(x, w):
    return tw.softmax(x @ w | tw.gelu)


@pytest.mark.parametrize(
    ("hinted", "warps"),
    [
        (lambda: tw.jit(lambda x, w: dense(x, w) @ tw.cuda(block_size=512)), [4, 16]),
        (
            lambda: tw.jit(lambda x, w: tw.softmax((x @ w | tw.cuda(block_size=64)) | tw.gelu)),
            [2, 4],
        ),
        (lambda: tw.jit(tw.cuda(block_size=256, stages=2)(dense)), [8, 8]),
        (lambda: tw.cuda(block_size=256)(tw.jit(dense)), [8, 8]),
    ],
)
def test_hints_set_launches_and_change_no_result(device, hinted, warps):
    x, w = normal(9, 20), normal(20, 30)
    np.testing.assert_allclose(hinted()(x, w), tw.jit(dense)(x, w), rtol=1e-5)
    report = hinted().inspect(x, w)
    settings = [line for line in report.triton("sm_90").splitlines() if "num_warps" in line]
    assert report.kernel_count == 2
    assert [
        f"'num_warps': {count}" in line for count, line in zip(warps, settings, strict=True)
    ] == [True] * 2


@pytest.mark.parametrize("settings", [{"block_size": 100}, {"block_size": 2048}, {"stages": 0}])
def test_bad_hints_are_refused(settings):
    with pytest.raises(tw.InputError, match="must be one of"):
        tw.cuda(**settings)
