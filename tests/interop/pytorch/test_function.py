import copy

import devices
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import run_python
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import tilewright as tw
from tilewright.backends.cpu.executable import Executable
from tilewright.interop import to_torch


def dense(x: tw.Tensor["m", "n"], w: tw.Tensor["n", "k"]):
    return tw.gelu(x @ w)


def reference(x, w):
    return F.gelu(x @ w)


def operands(rows=5, dtype=torch.float32, device="cpu"):
    shapes = (rows, 7), (7, 3)
    return [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes]


def assert_same(function, other, *inputs):
    results = function(*inputs), other(*inputs)
    assert_close(*results)
    weights = torch.randn_like(results[0])
    assert_close(*(torch.autograd.grad(y, inputs, weights) for y in results))


def test_results_and_gradients_on_each_device(device):
    place = devices.TORCH_DEVICE if device == "cuda" else "cpu"
    layer = to_torch(tw.jit(dense))
    assert_same(layer, reference, *operands(device=place))
    x, w = operands(device=place)
    assert_same(
        lambda x, w: layer(x, w.T.contiguous().T).mul_(2), lambda *a: 2 * reference(*a), x, w
    )


def test_gradcheck_passes_to_second_order_and_finds_a_wrong_rule():
    layer, wide = to_torch(dense), operands(dtype=torch.float64)
    assert gradcheck(layer, wide) and gradgradcheck(layer, wide)
    assert gradcheck(layer, operands(), eps=1e-2, atol=1e-2)  # of the compiled kernels
    wrong = tw.custom_gradient(lambda x: (x * x, lambda g: g * x))
    assert not gradcheck(to_torch(wrong), wide[0], raise_exception=False)


def test_opcheck():
    assert set(torch.library.opcheck(to_torch(dense), operands()).values()) == {"SUCCESS"}

    def scaled(x, is_negated: bool, factor=2.0):
        return {"y": x * factor * (-1 if is_negated else 1), "places": tw.argmax(x, -1)}

    torch.library.opcheck(to_torch(scaled), (operands()[0], True))


def test_kernels_read_and_write_the_tensors_own_memory(monkeypatch):
    seen, run_at = [], Executable.run_at
    monkeypatch.setattr(Executable, "run_at", lambda s, a, *n: (seen.extend(a), run_at(s, a, *n)))
    x, w = torch.randn(5, 7), torch.randn(3, 7)
    y = to_torch(dense)(x, w.T)
    assert seen == [x.data_ptr(), w.data_ptr(), y.data_ptr()]
    assert_close(y, reference(x, w.T))
    assert x.resize_(99).numel() == y.resize_(99).numel()  # which a NumPy view would forbid


def test_gaps_and_lazy_negation_are_read_rightly():
    double = to_torch(lambda x: x * 2)
    negated = torch.randn(1, dtype=torch.complex64).conj().imag
    for x in torch.randn(6, 8)[::2, 1:], torch.randn(4).expand(3, 4), negated, torch.empty(0, 3):
        assert_close(double(x), x * 2)


def test_named_sizes_compile_once(programs):
    layer = to_torch(dense)
    for rows in 2, 9, 30:
        assert_same(layer, reference, *operands(rows))
    assert len(programs) == 2  # forward, and backward


def test_trees_settings_integers_and_unused_results():
    def function(weights, ids, scale, *, twice=False):
        rows = tw.take(weights["table"], ids) * scale + weights["bias"]
        return [rows * (1 + twice), {"total": tw.sum(rows), "best": tw.argmax(rows, -1)}]

    table, ids = torch.randn(9, 4, requires_grad=True), torch.tensor([3, 3, 8])
    weights = {"table": table, "bias": np.ones(4, np.float32)}
    rows, rest = to_torch(function)(weights, ids, scale=0.5, twice=True)
    expected = table[ids] * 0.5 + 1
    assert_close((rows, rest["best"].long()), (2 * expected, expected.argmax(-1)))
    assert_close(*(torch.autograd.grad(y, table) for y in (rest["total"], expected.sum())))


def test_bfloat16_gives_gradients_in_its_own_type():
    x = torch.randn(4, 8, dtype=torch.bfloat16, requires_grad=True)
    to_torch(lambda x: tw.sum(x * x))(x).backward()
    assert_close(x.grad, 2 * x)


@pytest.mark.parametrize("backend", ["aot_eager", "tilewright"])
def test_under_torch_compile_with_dynamic_shapes(backend):
    layer = to_torch(dense)
    compiled = torch.compile(
        lambda x, w: layer(x * 2, w) + 1, backend=backend, fullgraph=True, dynamic=True
    )
    with torch._dynamo.config.patch(error_on_recompile=True), tw.interop.report() as report:
        for rows in 5, 11:
            assert_same(compiled, lambda x, w: reference(x * 2, w) + 1, *operands(rows))
    assert not report.fallbacks
    assert report.operations["tilewright.call.default"] == 4 * (backend == "tilewright")


def test_an_unnamed_size_is_traced_again():
    flipped = to_torch(lambda x: tw.concat([x[::-1], x]))
    compiled = torch.compile(lambda x: flipped(x), backend="aot_eager", dynamic=True)
    for x in torch.randn(4), torch.randn(6):
        assert_close(compiled(x), torch.cat([x.flip(0), x]))


def test_numbers_may_change_inside_torch_compile():
    scaled = to_torch(lambda x, factor, count: x * factor + count)
    compiled = torch.compile(lambda x, s: scaled(x, s, len(x)), backend="tilewright", dynamic=True)
    for x, factor in (torch.randn(4), 2.0), (torch.randn(6), 3.0), (torch.randn(6), 0.5):
        assert_close(compiled(x, factor), x * factor + len(x))


def test_kernels_run_on_pytorchs_threads_and_leave_their_float_mode():
    script = """
        import os, torch, tilewright as tw
        x, tiny = torch.randn(512, 512), torch.full((1 << 20,), 1e-40)
        expected, threads = (x @ x).relu(), len(os.listdir("/proc/self/task"))
        layer = tw.interop.to_torch(lambda x: tw.relu(x @ x))
        for _ in range(20):
            torch.testing.assert_close(layer(x), expected, atol=1e-3, rtol=0)
        print(len(os.listdir("/proc/self/task")) - threads, bool((tiny * 2 > 0).all()))
    """
    assert run_python(script, OMP_NUM_THREADS=2, TILEWRIGHT_NUM_THREADS=2) == "0 True"


def test_a_module_that_holds_one_can_be_copied():
    module, (x, w) = torch.nn.Module(), operands()
    module.forward = to_torch(dense)
    assert_close(module(x, w), copy.deepcopy(module)(x, w))


def test_what_would_lose_a_gradient_is_refused():
    layer, (x, w) = to_torch(dense), operands()
    with forward_ad.dual_level(), pytest.raises(tw.InputError, match="not in forward mode"):
        layer(forward_ad.make_dual(x.detach(), torch.ones_like(x)), w.detach())
    with pytest.raises(tw.InputError, match=r"or under torch\.func"):
        torch.func.jvp(layer, (x, w), (x, w))
    changed = x * 1
    y = layer(changed, w)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def freed():
    x = torch.ones(5, 7)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(5, 8), r"dense: w is \(7, 3\), but must be \(n, k\), n = 8"),
        (lambda: torch.ones(5, 7).double(), "convert float64 to float32"),
        (lambda: torch.ones(5, 7).to_sparse(), "takes dense tensors"),
        (lambda: torch.ones(5, 7, dtype=torch.complex64), "complex64 is not one of"),
        (lambda: torch.ones(5, 7, device="meta"), "different devices: cpu, meta"),
        (freed, "has no memory"),
        (set, "takes arrays, numbers and settings"),
    ],
    ids=["shape", "float64", "sparse", "complex", "device", "freed", "set"],
)
def test_bad_operands_are_named(make, message):
    with pytest.raises(tw.InputError, match=message):
        to_torch(dense)(make(), torch.ones(7, 3))


def test_a_function_that_overwrites_is_refused():
    function = tw.jit(lambda x: tw.reuse_tensor(x, x + 1), donate="x")
    with pytest.raises(tw.InputError, match="overwrites its arguments"):
        to_torch(function)(torch.ones(3))
