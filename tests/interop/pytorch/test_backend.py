import copy
import math

import devices
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import tilewright as tw
from tilewright.interop.pytorch import tensors
from tilewright.interop.pytorch.lowering import reducing


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", fullgraph=True, **options)


@pytest.mark.parametrize("rows", [1, 5])
def test_repeated_keys_and_values_are_not_copied(rows):
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    heads = torch.randn(2, 6, rows, 8), torch.randn(2, 2, 40, 8), torch.randn(2, 2, 40, 8)
    with tw.profile() as run:
        assert_close(compiled(attend, dynamic=False)(*heads), attend(*heads))
    assert not any("broadcast" in row.name for row in run.report().kernels)


def test_weights_changed_in_place_are_never_stale():
    model, x = nn.Linear(16, 8).eval(), torch.randn(3, 16)
    fast = compiled(model)
    changes = [
        lambda: None,
        lambda: model.load_state_dict(nn.Linear(16, 8).state_dict()),
        lambda: model.weight.data.mul_(2),
        lambda: model.weight.detach().numpy().fill(3),
        lambda: setattr(model.weight, "data", torch.randn(8, 16)),
    ]
    with torch.no_grad():
        for change in changes:
            change()
            assert_close(fast(x), model(x))


@pytest.mark.parametrize("first", [6, 3], ids=["separate", "overlapping"])
def test_a_changed_input_may_overlap_another_in_any_call(first):
    def function(x, y):
        x.mul_(2)
        return x + y

    def run(function, second):
        memory = torch.arange(12.0)
        return function(memory[:6], memory[second : second + 6]), memory

    fast = compiled(function)
    for second in first, 6, 3, 0, 2:
        assert_close(run(fast, second), run(function, second))


def test_results_share_memory_as_in_eager_mode():
    def function(x):
        y = x + 1
        x[0] += 5
        return x[1:], y, y.T, y.clone(), x.clone()

    outcomes = []
    for each in function, compiled(function):
        results = each(x := torch.arange(6.0).view(3, 2))
        for number, result in enumerate(results):
            result.add_(10**number)
        outcomes.append((x, results))
    assert_close(*outcomes, check_stride=True)


@pytest.mark.parametrize("index", [-1, 10])
def test_an_index_out_of_range_raises_as_in_eager_mode(index):
    fast = compiled(nn.Embedding(10, 4))
    with pytest.raises(IndexError, match="index out of range in self"):
        fast(torch.tensor([2, index]))


def test_new_batch_sizes_and_lengths_compile_nothing(programs):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    fast = compiled(layer, dynamic=True)
    for number, shape in enumerate([(3, 5), (4, 9), (2, 33)]):
        x = torch.randn(*shape, 16, requires_grad=True)
        weights, sources = torch.randn_like(x), [x, *layer.parameters()]
        ours, theirs = (
            [y := f(x), torch.autograd.grad(y, sources, weights)] for f in (fast, layer)
        )
        assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        if not number:
            first = len(programs)
    assert len(programs) == first


def test_a_convolution_follows_the_size_of_its_images():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True))
    fast = compiled(model, dynamic=True)
    with torch.no_grad(), tw.interop.report() as report:
        for shape in (2, 3, 11, 13), (4, 3, 17, 13):
            assert_close(fast(x := torch.randn(shape)), model(x), check_stride=True)
    assert not report.fallbacks


def test_training_follows_eager_mode_with_dropout_and_running_statistics():
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    first = nn.Sequential(*layers, nn.Dropout(0.3), nn.Flatten(), nn.Linear(72, 5))
    second, x, labels = copy.deepcopy(first), torch.randn(4, 3, 8, 8), torch.arange(4)
    for model in compiled(first), second:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(1)
        for _ in range(5):
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(first.state_dict(), second.state_dict(), rtol=1e-4, atol=1e-5)


def test_what_we_lack_runs_in_pytorch_and_is_reported():
    def function(x):
        return torch.sort(x * 2).values.exp() + x.double().sum().float()

    fast, x = compiled(function), torch.randn(4, 6)
    with tw.interop.report() as report:
        assert_close(fast(x), function(x))
    reasons = {each.operation: each.reason for each in report.fallbacks}
    assert reasons["aten.sort.default"] == "not in the table"
    assert reasons["aten.sum.dim_IntList"] == "float64"
    assert report.operations["aten.exp.default"] == 1 and 0 < report.share < 1
    assert f"aten.sort.default: not in the table ({__file__}:" in str(report)


def test_sizes_that_depend_on_the_data():
    def function(x):
        return (x[x > 0] * 2).sum() + x.exp()

    for x in torch.randn(7), -torch.ones(7):
        assert_close(compiled(function)(x), function(x))


def test_a_size_past_a_limit_goes_to_pytorch(monkeypatch):
    def function(x):
        return (F.max_pool2d(x, 2) > 0).sum()

    def limited(x, dim, axes=reducing._axes):
        if math.prod(map(int, x.tensor.shape)) > 30:
            raise reducing.Unsupported("so many")
        return axes(x, dim)

    monkeypatch.setattr(reducing, "_axes", limited)
    fast = compiled(function, dynamic=True)
    for shape, is_ours in ((1, 1, 6, 8), True), ((1, 1, 20, 18), False):
        with tw.interop.report() as report:
            assert_close(fast(x := torch.randn(shape)), function(x))
        assert bool(report.fallbacks) != is_ours


def test_an_operation_that_breaks_its_promise_reaches_no_kernel():
    @torch.library.custom_op("tests::short", mutates_args=())
    def short(x: torch.Tensor) -> torch.Tensor:
        return x[:1].clone()

    short.register_fake(torch.empty_like)
    with pytest.raises(tw.InputError, match=r"tests.short.default gave .*\[1\].* promised"):
        compiled(lambda x: short(x) * 2)(torch.ones(100))


def test_autocast_and_changing_numbers():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)

    def function(x, scale, shift):
        return layer(x).float() * scale + shift

    fast = compiled(function)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad(), tw.interop.report() as report:
        for numbers in (0.5, 2), (0.25, 3), (1.5, 7):
            assert_close(fast(x, *numbers), function(x, *numbers), rtol=0.02, atol=0.02)
    assert report.operations["prims.convert_element_type.default"]


def test_a_boolean_power_of_booleans_is_boolean():
    x = torch.tensor([True, False])
    assert_close(compiled(lambda x: x**True)(x), x**True)


def test_a_profile_has_no_line_of_the_bridge():
    model, x = (
        compiled(torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.GELU())),
        torch.ones(3, 8),
    )
    with tw.profile() as run:
        model(x).sum().backward()
    files = {row.origin.file for row in run.report().kernels if row.origin}
    assert files and not any(file.startswith(tw.__path__[0]) for file in files)


def test_padding_keeps_large_integers():
    x = torch.tensor([2**53 + 1, 123456789])
    assert compiled(lambda x: F.pad(x, (1, 0), value=-100))(x).tolist() == [-100, *x.tolist()]


def test_dropout_draws_as_in_eager_mode_whatever_the_strides():
    def function(x):
        return F.dropout(x, 0.5) - 2 * F.dropout(x, 0.5)

    x, results = torch.randn(3, 4, 5).permute(1, 2, 0), []
    for each in function, compiled(function):
        torch.manual_seed(1)
        results.append(each(x))
    assert_close(*results)


def test_options_are_refused_by_name():
    with pytest.raises(Exception, match=r"takes no mode, so leave that out"):
        compiled(torch.relu, mode="max-autotune")(torch.ones(2))


@pytest.mark.gpu
def test_on_a_gpu(gpu, monkeypatch):
    monkeypatch.setattr(tensors, "device_name", lambda _: "cuda")
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16)).to(devices.TORCH_DEVICE)
    x = torch.randn(2, 9, 8, device=devices.TORCH_DEVICE, requires_grad=True)
    weights = torch.randn(2, 9, 16, device=x.device)
    with tw.interop.report() as report:
        ours, theirs = (
            [y := f(x), torch.autograd.grad(y, [x, *model.parameters()], weights)]
            for f in (compiled(model, dynamic=True), model)
        )
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert report.operations and not report.fallbacks


STEPS = {
    "permute": lambda x, n: x.movedim(n % x.ndim, n // 5 % x.ndim),
    "flatten": lambda x, n: x.flatten(n % x.ndim, min(n % x.ndim + 1, x.ndim - 1)),
    "split": lambda x, n: x.unflatten(-1, (2, -1)) if x.shape[-1] % 2 == 0 else x[..., None],
    "interlock": lambda x, n: x.reshape(x.shape[::-1]),
    "mean": lambda x, n: x - x.mean(n % x.ndim, keepdim=True),
    "sum": lambda x, n: x.sum(n % x.ndim) if x.ndim > 1 else x,
    "softmax": lambda x, n: x.softmax(n % x.ndim),
    "norm": lambda x, n: F.layer_norm(x, x.shape[-1 - n % x.ndim :], eps=0.1),
    "slice": lambda x, n: x.narrow(n % x.ndim, x.shape[n % x.ndim] // 2, 1) * x,
    "cat": lambda x, n: torch.cat([x, x.flip(0).tanh()], n % x.ndim),
    "contiguous": lambda x, n: x + x.contiguous().sin(),
    "product": lambda x, n: x @ torch.arange(x.shape[-1] * 4.0).view(-1, 4).cos(),
    "gram": lambda x, n: (x @ x.mT).tanh() if x.ndim > 1 else x,
    "expand": lambda x, n: x[None].expand(2, *x.shape),
}
CHAINS = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 24)), min_size=4, max_size=8
)


@settings(max_examples=6)
@given(CHAINS, st.permutations(range(3)), st.booleans())
def test_random_chains_of_views_agree_with_eager_mode(chain, order, is_dynamic):
    def function(x):
        for name, number in chain:
            x = STEPS[name](x, number)
        return x * 2

    torch.compiler.reset()
    x = torch.randn(4, 6, 3).permute(order).requires_grad_()
    results = compiled(function, dynamic=is_dynamic)(x), function(x)
    weights = torch.randn_like(results[0])
    gradients = [torch.autograd.grad(y, x, weights) for y in results]
    assert_close(*zip(results, gradients, strict=True), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("axes", [(1,), (2, 3), (0, 2), (0, 1, 2, 3)], ids=str)
def test_values_are_added_along_any_axes(axes):
    def function(x, values, *given):
        indices = [given[axes.index(n)] if n in axes else None for n in range(max(axes) + 1)]
        return torch.ops.aten.index_put(x, indices, values, True)

    x = torch.randn(3, 4, 5, 6)
    given = [torch.randint(-3, 3, (7, 1) if n % 2 else (9,)) for n in axes]
    shape = x[tuple(given[axes.index(n)] if n in axes else slice(None) for n in range(4))].shape
    fast, values = compiled(function, dynamic=False), torch.randn(shape[1:])
    with tw.interop.report() as report:
        assert_close(fast(x, values, *given), function(x, values, *given))
    assert not report.fallbacks
    given[-1][0] = x.shape[axes[-1]]  # which is still inside the table as a whole
    with pytest.raises(IndexError):
        fast(x, values, *given)
