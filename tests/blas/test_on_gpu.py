"""What `matmul` and its kin do only on a GPU: its tensors, precisions, groups and sparsity."""

import weakref

import numpy as np
import pytest
import torch
from devices import HAS_GPU, TORCH_DEVICE, stand_in_for_cusparselt
from matrices import assert_product
from support import relative_error

import tilewright as tw
from tilewright.backends.gpu import gemm, library

pytestmark = pytest.mark.gpu
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
ERRORS = {"tf32": 1e-3, "bfloat16": 3e-3, "float16": 4e-4, "int8": 0.014, "float8": 0.045}


def random(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(TORCH_DEVICE, dtype)


def wide(tensor):
    return tensor.double().cpu().numpy()


def test_float32_is_not_narrowed_unasked(gpu):
    a, b = random(70, 512), random(512, 71)
    assert relative_error(wide(tw.matmul(a, b)), wide(a) @ wide(b)) < 1e-6


@pytest.mark.parametrize("precision", ERRORS)
def test_lower_precisions(target, precision):
    b = random(272, 130)
    packed = tw.pack(b, precision)
    assert packed.nbytes < b.nbytes * {"tf32": 1.1, "int8": 0.3, "float8": 0.3}.get(precision, 0.6)
    for a in random(5, 272), random(2, 9, 272):
        for result in (tw.matmul(a, b, precision=precision), tw.matmul(a, packed)):
            assert (result.dtype, result.device) == (torch.float32, a.device)
            assert relative_error(wide(result), wide(a) @ wide(b)) < ERRORS[precision]
    with pytest.raises(tw.InputError, match="but b was packed with"):
        tw.matmul(a, tw.pack(b), precision=precision)


@pytest.mark.parametrize("orders", ["NN", "NT", "TN", "TT"])
def test_the_copy_engine_takes_aligned_operands_in_either_order(gpu, monkeypatch, orders):
    a = random(2, 80, 72, dtype=torch.half).mT if orders[0] == "T" else random(2, 72, 80).half()
    b = random(2, 40, 80, dtype=torch.half).mT if orders[1] == "T" else random(2, 80, 40).half()
    seen = []
    monkeypatch.setattr(library, "multiply", lambda *x: seen.append(gemm.multiply(*x)) or seen[-1])
    for left, right in ((a, b), (a, b[0]), (a[:, :, 1:], b[:, 1:])):
        assert_product(tw.matmul(left, right).cpu().numpy(), wide(left), wide(right))
    if gpu.target.has_tma:
        assert [not torch.is_tensor(each.arguments[1]) for each in seen] == [
            True,
            True,
            orders == "TN",
        ]


def test_groups_may_start_on_any_row_of_a_transposed_x(gpu):
    x, weights = random(32, 80, dtype=torch.half).T, random(2, 32, 48, dtype=torch.half)
    result = tw.grouped_matmul(x, weights, torch.tensor([37, 43], device=TORCH_DEVICE))
    assert_product(result[37:].cpu().numpy(), wide(x[37:]), wide(weights[1]))


@pytest.mark.parametrize(("a", "a_type"), [(255, torch.uint8), (-128, torch.int8)])
@pytest.mark.parametrize(("b", "b_type"), [(-128, torch.int8), (255, torch.uint8)])
def test_extreme_bytes_are_exact(gpu, a, a_type, b, b_type):
    left = torch.full((7, 3001), a, dtype=a_type, device=TORCH_DEVICE)
    right = torch.full((3001, 9), b, dtype=b_type, device=TORCH_DEVICE)
    assert (tw.matmul(left, right) == a * b * 3001).all()
    with pytest.raises(tw.InputError, match="could pass int32"):
        tw.matmul(left.repeat(1, 50), right.repeat(50, 1))


@pytest.mark.parametrize("precision", [None, "float8"])
@pytest.mark.parametrize("is_masked", [False, True], ids=["contiguous", "masked"])
def test_group_sizes_stay_on_the_device(gpu, monkeypatch, precision, is_masked):
    sizes, weights = [0, 70, 3, 0, 140], random(5, 48, 24, dtype=torch.bfloat16)
    x = random(*((5, 140) if is_masked else (213,)), 48, dtype=torch.bfloat16)
    packed, given = tw.pack(weights, precision), torch.tensor(sizes, device=TORCH_DEVICE)
    with monkeypatch.context() as patch:
        for name in ("cpu", "item", "tolist", "numpy"):
            patch.setattr(
                torch.Tensor,
                name,
                getattr(torch.Tensor, name) if name == "cpu" and not HAS_GPU else None,
            )
        result = tw.grouped_matmul(x, packed, given)
    for group in (1, 2, 4):
        rows = (
            (group, slice(sizes[group]))
            if is_masked
            else slice(sum(sizes[:group]), sum(sizes[: group + 1]))
        )
        expected = wide(x[rows]) @ wide(weights[group])
        assert relative_error(wide(result[rows]), expected) < ERRORS[precision or "bfloat16"]
    for wrong in ([0, 70, 3, 0, 141], [-1, 71, 3, 0, 140]):
        result = tw.grouped_matmul(
            x, packed, torch.tensor(wrong, device=TORCH_DEVICE), activation="relu"
        )
        assert result.isnan().all()


@pytest.mark.parametrize("precision", [None, "float8"])
def test_a_repeated_call_plans_nothing_and_keeps_no_tensor(gpu, monkeypatch, precision):
    def multiply(scale):
        a, b, bias = random(40, 32) * scale, random(2, 32, 48) + scale, random(48) - scale
        sizes, c = (
            torch.tensor([scale, 40 - scale], device=TORCH_DEVICE),
            torch.zeros_like(a @ b[0]),
        )
        for result, expected in (
            (tw.matmul(a, b[1], bias=bias, precision=precision), a @ b[1] + bias),
            (tw.gemm(a, tw.pack(b[0], precision), c, 2), 2 * a @ b[0]),
            (tw.grouped_matmul(a, b, sizes), torch.cat([a[:scale] @ b[0], a[scale:] @ b[1]])),
        ):
            assert relative_error(wide(result), wide(expected)) < ERRORS.get(precision, 1e-6)
        return weakref.ref(a)

    assert multiply(1)() is None
    monkeypatch.setattr(library, "prepare", None)
    multiply(3)


def test_a_repeated_call_still_sees_overlaps_and_gradients(gpu):
    a, b = random(40, 40), random(40, 40) + 1
    tw.matmul(a, b, out=torch.empty_like(a))
    expected = wide(a) @ wide(b)
    assert relative_error(wide(tw.matmul(a, b, out=b)), expected) < 1e-6
    with pytest.raises(tw.InputError, match="requires a gradient"):
        tw.matmul(a.requires_grad_(), b, out=torch.empty_like(b))


def test_an_out_is_written_in_place_whatever_it_overlaps(gpu):
    m = random(40, 40)
    before, version = wide(m), m._version
    assert tw.matmul(m[:20], m, out=m[20:]).data_ptr() == m[20:].data_ptr()
    assert_product(m[20:].cpu().numpy(), before[:20], before)
    assert m._version > version
    out = random(9, 3, 40).permute(1, 0, 2)[:, ::2]
    tw.matmul(m[:15].view(3, 5, 40), m, out=out)
    assert_product(out.cpu().numpy(), wide(m[:15].view(3, 5, 40)), wide(m))
    with pytest.raises(tw.InputError, match="is broadcast"):
        tw.matmul(m, m, out=m[:1].expand(40, 40))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: tw.matmul(m, m, precision="int16"), "on a GPU: precision is 'int16'"),
        (lambda m: tw.matmul(m, m, algorithm="fast"), "only for the CPU"),
        (lambda m: tw.matmul(m, m[:3]), "inner sizes differ"),
        (lambda m: tw.matmul(m, m.int()), "b has the type int32"),
        (lambda m: tw.matmul(m, m.clone().requires_grad_()), "requires a gradient"),
        (lambda m: tw.matmul(m, m.to_sparse()), "2:4 sparse weights"),
        (lambda m: tw.matmul(m, m, bias=m[0, :3]), "does not broadcast"),
        (lambda m: tw.matmul(m, m, device="tpu"), "'tpu' is not supported"),
        (lambda m: tw.pack(m.half(), sparse=True), "two zeros in each four"),
        (lambda m: tw.pack(m, sparse=True), "one float16 or bfloat16 matrix"),
    ],
)
def test_errors_name_the_cause(gpu, call, message):
    with pytest.raises(tw.InputError, match=message):
        call(random(16, 16))


def test_operands_on_different_devices_are_refused():
    packed = tw.pack(np.ones((2, 2), "f"), device="cuda")
    with pytest.raises(tw.InputError, match="a is on cpu, b is on cuda:0"):
        np.ones((2, 2), "f") @ packed
    with pytest.raises(tw.InputError, match="device is 'cpu', but b is on cuda:0"):
        tw.matmul(np.ones((2, 2), "f"), packed, device="cpu")
    here, there = np.ones((2, 2), "f"), torch.ones((2, 2), device="cuda" if HAS_GPU else "meta")
    for call in (
        lambda: tw.matmul(here, there),
        lambda: tw.matmul(here, here, bias=there),
        lambda: tw.gemm(there, there, here),
        lambda: tw.grouped_matmul(here, there[None], [2]),
        lambda: tw.jit(lambda x, y: x + y)(there, here),
    ):
        with pytest.raises(tw.InputError, match=f"different devices: .* is on {there.device}"):
            call()
    with pytest.raises(tw.InputError, match="device is 'cpu', but the operands are on"):
        tw.matmul(there, there, device="cpu")
    with pytest.raises(
        tw.InputError, match=f"uses a tensor on {there.device}, but runs on the CPU"
    ):
        tw.jit(lambda x: x @ there)(here)


def test_two_of_four_sparse_weights(gpu, monkeypatch):
    stand_in_for_cusparselt(monkeypatch)
    a, b, bias = (random(*s, dtype=torch.half) for s in ((2, 9, 128), (128, 64), (64,)))
    b[::4], b[3::4] = 0, 0
    result = tw.matmul(a, tw.pack(b, sparse=True), bias=bias, activation="relu")
    assert relative_error(wide(result), np.maximum(wide(a) @ wide(b) + wide(bias), 0)) < 1e-3


def test_offsets_past_32_bits(gpu):
    memory = torch.empty((4 << 30) + 64, dtype=torch.int8, device=TORCH_DEVICE)
    a, b = memory.as_strided((5, 64), (1 << 30, 1)), random(64, 5).mul(30).to(torch.int8)
    a.copy_(b.T)
    assert_product(tw.matmul(a, b).cpu().numpy(), wide(a), wide(b))
    assert_product(tw.matmul(b, a).cpu().numpy(), wide(b), wide(a))


@needs_gpu
def test_a_result_of_more_than_two_billion_elements(gpu):
    a, b = random(70_000, 16, dtype=torch.half), random(16, 32_000, dtype=torch.half)
    assert_product(tw.matmul(a, b)[-2:].cpu().numpy(), wide(a[-2:]), wide(b))


@needs_gpu
def test_calls_follow_the_current_stream_and_can_be_captured(gpu):
    x, w, layer = random(64, 256), random(256, 256), tw.jit(lambda x, w: tw.relu(x @ w))
    expected = layer(tw.matmul(2 * x, w), w)
    graph, given = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):  # which refuses work on any other stream
        result = layer(tw.matmul(given, w), w)
    given.copy_(2 * x)
    graph.replay()
    assert torch.equal(result, expected)
