"""Each operation's values and gradients, against PyTorch's in float64."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import normal

import tilewright as tw
from tilewright.lang import winograd

IDS, LABELS = np.array([[3, 0], [3, 4]]), np.array([[1, -100, 6], [0, 6, 2]])
SEEN = np.tril(np.ones((5, 7), bool), 1) & (np.arange(5) > 0)[:, None]  # the first row sees nothing


def both(function):
    """For a function of the namespace that both libraries spell alike."""
    return (lambda *x: function(tw, *x)), (lambda *x: function(torch, *x))


def channels_last(function):
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


def convolution(x, w, **options):
    def theirs(x, w):
        return getattr(F, f"conv{x.ndim - 2}d")(x, w.movedim((-1, -2), (0, 1)), **options)

    return (lambda x, w: tw.conv(x, w, **options)), channels_last(theirs), x, w


def attention(q, k, **options):
    def theirs(q, k, v):
        distance = torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None]
        seen = torch.tensor(options["mask"]) if "mask" in options else distance == distance
        if options.get("causal"):
            seen = (distance <= 0) & (distance > -options.get("window", 999))
        return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=q.ndim == 4)

    return (lambda *x: tw.attention(*x, **options)), theirs, q, k, k


def texts_apart(q, k, v, bias):
    distance = torch.arange(9) - torch.arange(9)[:, None]
    text = torch.arange(9) >= 4
    mask = bias[:, distance.clip(-2, 2) + 2].masked_fill(text[:, None] != text, -math.inf)
    return F.scaled_dot_product_attention(*(x.movedim(1, 0) for x in (q, k, v)), mask).movedim(0, 1)


def each(names, *arguments, theirs=torch, **options):
    def apply(library):
        return lambda *x: [getattr(library, n)(*x, *arguments, **options) for n in names.split()]

    return apply(tw), apply(theirs)


CASES = {
    "arithmetic": (*both(lambda xp, a, b: [a / b - b * -a, xp.maximum(a, b), xp.minimum(a, a)]), (3, 1, 19), (4, 19)),
    "smooth": (*each("exp tanh erf sin cos abs square expm1 sigmoid relu sign floor ceil"), (2, 19)),
    "positive": (*both(lambda xp, x: [f(x * x + 0.1) for f in (xp.log, xp.sqrt, xp.log1p)]), (21,)),
    "powers": (*both(lambda xp, x, p: [x**3, x**-2.0, abs(x) ** p, x**5.0, 2**x, x % 0.7]), (9,), (9,)),
    "choices": (*both(lambda xp, a, b: [xp.where((a > b) | ~(a >= 0), a, 2 * b), xp.clip(a, -0.5, 1), xp.tril(a, 1)]), (5, 6), (6,)),
    "activations": (*each("silu gelu softplus", theirs=F), (40,)),
    "tanh gelu": (*each("gelu", approximate="tanh", theirs=F), (40,)),
    "softmax": (*each("softmax log_softmax logsumexp", -1), (3, 37)),
    "softmax across": (*each("softmax log_softmax", 0), (6, 5)),
    "sums": (*each("sum mean", (0, 2)), (3, 4, 5)),
    "spread": (*both(lambda xp, x: [xp.var(x, 1, **{"ddof" if xp is tw else "correction": 1}), xp.std(x, 0, **{"ddof" if xp is tw else "correction": 0})]), (3, 20)),
    "extremes": (lambda x: [tw.max(x, 0), tw.min(x, -1), tw.top_k(x, 2)[0]], lambda x: [x.amax(0), x.amin(-1), x.topk(2)[0]], (4, 6)),
    "views": (*both(lambda xp, x: [x[1:, ::3, None].mT, xp.flip(x, (0,))[::2], xp.reshape(x.T, (-1,)), xp.broadcast_to(x[2], (3, 8))]), (5, 8)),
    "scans and copies": (*both(lambda xp, x: [xp.cumsum(x, 1), xp.prod(x, 0), xp.roll(x, 2, 1), xp.tile(x, (2, 1, 2)), xp.swapaxes(x, 0, 1)]), (3, 5)),
    "hidden by hand": (*both(lambda xp, q, k, v: xp.softmax(xp.where(xp.asarray(SEEN), q @ k.T / 3, -1e9), -1) @ v), (5, 8), (7, 8), (7, 8)),
    "expansions": (*both(lambda xp, x, w, c: xp.softmax(x @ w + c, -1)), (1, 3), (3, 4), (5, 1)),
    "joins": (*both(lambda xp, a, b: [xp.concat([a, b], 0), xp.stack([a, b], -1)]), (2, 3), (2, 3)),
    "pad": (lambda x: tw.pad(x, [(1, 0), (2, 19)], 1.5), lambda x: F.pad(x, (2, 19, 1, 0), value=1.5), (2, 3)),
    "gathers": (*both(lambda xp, x: [x[IDS], x[:, IDS[0]], x[IDS, :, IDS.T], x[..., 1, IDS]]), (5, 5, 5)),
    "along an axis": (lambda x: tw.take_along_axis(x, IDS, 1), lambda x: x.gather(1, torch.tensor(IDS)), (2, 5)),
    "scatter": (lambda t, v: tw.scatter_add(t, IDS.ravel(), v, 1), lambda t, v: t.index_add(1, torch.tensor(IDS.ravel()), v), (2, 5), (2, 4)),
    "products": (*both(lambda xp, a, b: [xp.tanh(a) @ b, a[0, 0] @ b, a @ b[:, 0]]), (2, 7, 19), (19, 21)),
    "batched products": (*both(lambda xp, a, b: a @ b.mT), (2, 1, 7, 9), (3, 18, 9)),
    "einsum": (*both(lambda xp, a, b: [xp.einsum("bhij,jbhk->kib", a, b), xp.einsum("...ij,j...k", a, b), xp.einsum("bhij,xbyk->ijxk", a, b), xp.einsum("bhii->h", a), xp.einsum("bhij,jbhk,ibhk->", a, b, b)]), (2, 3, 4, 4), (4, 2, 3, 5)),
    "layer norm": (tw.layer_norm, lambda x, w, b: F.layer_norm(x, (21,), w, b), (2, 3, 21), (21,), (21,)),
    "rms norm": (tw.rms_norm, lambda x, w: F.rms_norm(x, (21,), w, 1e-6), (3, 21), (21,)),
    "batch norm": (tw.batch_norm, channels_last(lambda x, w, b: F.batch_norm(x, None, None, w, b, True)), (3, 4, 5), (5,), (5,)),
    "group norm": (lambda x, w, b: tw.group_norm(x, 2, w, b), channels_last(lambda x, w, b: F.group_norm(x, 2, w, b)), (2, 4, 6), (6,), (6,)),
    "cross entropy": (lambda x: [tw.cross_entropy(x, LABELS), tw.cross_entropy(x, LABELS, "none", label_smoothing=0.1)], lambda x: [F.cross_entropy(x.mT, torch.tensor(LABELS), **o) for o in ({}, {"reduction": "none", "label_smoothing": 0.1})], (2, 3, 7)),
    "conv": convolution((2, 6, 5, 9), (3, 2, 9, 17), padding=(1, 2)),
    "strided conv": convolution((1, 9, 8, 3), (3, 3, 3, 5), stride=2, padding=1),
    "patches": convolution((2, 9, 6, 3), (4, 3, 3, 5), stride=(4, 3)),
    "shared left operand": (*both(lambda xp, a, b: a @ b), (7, 9), (2, 3, 9, 5)),
    "sparse conv": convolution((2, 17, 8), (3, 8, 4), stride=4, dilation=2),
    "grouped conv": convolution((2, 7, 16), (2, 8, 6), groups=2, dilation=3, padding="same"),
    "conv in wide groups": convolution((1, 5, 34), (2, 17, 4), groups=2, padding=1),
    "conv in narrow groups": convolution((2, 5, 4, 16), (3, 2, 2, 24), groups=8, stride=(2, 1), padding=1),
    "depthwise conv": convolution((1, 5, 4, 6), (2, 2, 1, 6), groups=6, stride=(1, 2)),
    "3-d conv": convolution((1, 3, 4, 3, 1), (2, 2, 1, 1, 2)),
    "wide depthwise conv": convolution((2, 5, 4, 8), (3, 5, 1, 8), groups=8, padding=(1, 2)),
    "max pool": (lambda x: tw.max_pool(x, 3, 2, 1), channels_last(lambda x: F.max_pool2d(x, 3, 2, 1)), (1, 5, 6, 3)),
    "average pool": (lambda x: tw.avg_pool(x, 2, padding=1), channels_last(lambda x: F.avg_pool2d(x, 2, padding=1)), (2, 5, 4, 3)),
    "attention": attention((2, 53, 10), (2, 70, 10)),
    "causal attention": attention((2, 4, 60, 16), (2, 2, 60, 16), causal=True, window=20),
    "masked attention": attention((5, 8), (7, 8), mask=SEEN),
    "one query": attention((2, 6, 1, 8), (2, 2, 7, 8), mask=SEEN[:2, None, None]),
    "few queries": attention((2, 4, 3, 8), (2, 2, 70, 8), mask=np.tile(SEEN[:3], 10)),
    "one query, masked by head": attention((1, 4, 1, 8), (1, 2, 7, 8), mask=SEEN[:4, None]),
    "attention's bias": (lambda q, k, v, b: tw.packed_attention(q, k, v, np.int32([0, 4]), bias=b), texts_apart, *[(9, 2, 4)] * 3, (2, 5)),
    "attention by hand": (*both(lambda xp, q, k, v: xp.softmax(q @ k.mT / 3, -1) @ v), (2, 5, 8), (7, 8), (2, 7, 8)),
    "experts": (lambda x, w: tw.routed_matmul(x[:, None], w, IDS), lambda x, w: (x[:, None, None] @ w[IDS])[:, :, 0], (2, 6), (5, 6, 3)),
    "distances": (lambda x, y: tw.parallel_for((5, 19), lambda i, j: tw.reduce(3, lambda c: (x[i, c] - y[j, c]) ** 2)), lambda x, y: torch.cdist(x, y) ** 2, (5, 3), (19, 3)),
    "stencil": (lambda x: tw.parallel_for((3, 2), lambda i, j: x[i, 2 * j] * i - x[4 - i, (j + i) % 4]), lambda x: torch.stack([torch.stack([x[i, 2 * j] * i - x[4 - i, (j + i) % 4] for j in range(2)]) for i in range(3)]), (5, 4)),
}  # fmt: skip


def assert_close(actual, expected, tolerance=2e-5):
    for own, other in zip(actual, expected, strict=True):
        other = other.detach().numpy()
        assert own.shape == other.shape
        np.testing.assert_allclose(own, other, rtol=0, atol=tolerance * max(abs(other).max(), 1))


def weighed(function, convert):
    """One number that depends on every result, and the results."""

    def loss(*x):
        results = function(*x)
        results = results if isinstance(results, list) else [results]
        terms = (y * convert(normal(*map(int, y.shape), seed=9)) for y in results)
        return sum(tw.sum(t) if isinstance(t, tw.Tensor) else t.sum() for t in terms), results

    return loss


def operands(shapes):
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    return arrays, [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]


def check(ours, theirs, *shapes):
    arrays, tensors = operands(shapes)
    loss, expected = weighed(theirs, torch.tensor)(*tensors)
    differentiated = tw.grad(weighed(ours, np.asarray), range(len(shapes)), has_aux=True)
    gradients, results = tw.jit(differentiated)(*arrays)
    assert_close([*results, *gradients], [*expected, *torch.autograd.grad(loss, tensors)])


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(device, name):
    check(*CASES[name])


@pytest.mark.parametrize("name", ["conv", "causal attention"])
def test_on_every_vector_width(isa, name):
    check(*CASES[name])


@pytest.mark.parametrize("padding", [0, 1])
def test_winograd(monkeypatch, padding):
    monkeypatch.setattr(winograd, "wins", lambda *_: True)
    check(*convolution((2, 9, 6, 17), (3, 3, 17, 5), padding=padding))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1000, 300, 800), (19, 2100, 790)])
def test_products_of_many_tiles_and_of_a_shared_depth(rows, depth, columns):
    check(*both(lambda xp, a, b: a @ b), (rows, depth), (depth, columns))


@pytest.mark.parametrize(
    "name", ["tanh gelu", "layer norm", "strided conv", "masked attention", "softmax", "gathers"]
)
def test_second_derivatives(name):
    ours, theirs, *shapes = CASES[name]
    numbers = range(len(shapes))

    def first_ours(*x):
        return list(tw.grad(lambda *x: weighed(ours, np.asarray)(*x)[0] ** 2 / 9, numbers)(*x))

    def first_theirs(*x):
        loss = weighed(theirs, torch.tensor)(*x)[0] ** 2 / 9
        return list(torch.autograd.grad(loss, x, create_graph=True))

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        check(first_ours, first_theirs, *shapes)


def test_activations_stay_finite_far_from_zero(device):
    x = np.float32([-1e4, -100, -11, 11, 100, 1e4])
    pairs = [(getattr(tw, n), getattr(F, n)) for n in ("tanh", "sigmoid", "silu", "gelu")]
    pairs.append((lambda x: tw.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh")))
    results = tw.jit(lambda x: [(f(x), tw.grad(lambda x, f=f: tw.sum(f(x)))(x)) for f, _ in pairs])(
        x
    )
    for ours, (_, theirs) in zip(results, pairs, strict=True):
        y = theirs(tensor := torch.tensor(x, requires_grad=True))
        expected = y.detach(), *torch.autograd.grad(y.sum(), tensor)
        np.testing.assert_allclose(ours, expected, rtol=1e-6, atol=1e-6)


def test_of_equal_values_in_a_pool_the_first_gets_the_gradient():
    gradient = tw.grad(lambda x: tw.sum(tw.max_pool(x, 2)))(np.ones((1, 4, 1), "f"))
    assert gradient.ravel().tolist() == [1, 0, 1, 0]
