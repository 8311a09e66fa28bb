"""What is particular to the GPU's kernels, against the IR's evaluator."""

import numpy as np
import pytest
from support import assert_matches_evaluator, normal, relative_error

import tilewright as tw
from tilewright.api.on_gpu import Gpu
from tilewright.formats import FLOAT8, INT4, INT8
from tilewright.formats.float8 import BlockScaled
from tilewright.formats.packed import Packed, by_columns
from tilewright.ir.evaluate import evaluate
from tilewright.ir.paged import PAGE, cache_shape

pytestmark = pytest.mark.gpu
# What rounding normally distributed rows to each type costs, with a little room.
ERRORS = {"float32": 1e-6, "float16": 4e-4, "bfloat16": 3e-3, "int8": 0.012, "float8": 0.04}


def pack(gpu, stack, kind):
    """From [..., K, N]."""
    columns = stack.mT.reshape(-1, *stack.shape[:-3:-1])
    layout = by_columns(FLOAT8.dtype if kind == "float8" else kind)
    shape = layout.stack_shape(*stack.shape)
    if kind == "float8":
        values, scales = map(np.stack, zip(*map(Gpu(gpu).to_float8, columns), strict=True))
        return BlockScaled(layout, stack.shape, values.reshape(shape), scales)
    values = np.round(columns * 30).clip(-127, 127) if kind == "int8" else columns
    return Packed(layout, stack.shape, values.astype(kind).reshape(shape))


def error_of(function, *arguments, **options):
    compiled = tw.jit(function, **options)
    expected = evaluate(compiled.executable(*arguments).plan.graph, *arguments)[0]
    result = compiled(*arguments)
    return relative_error(result[0] if isinstance(result, tuple) else result, expected)


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("kind", ERRORS)
def test_twin_products_with_a_prologue_and_an_epilogue(gpu, target, kind, rows):
    gate, up = (pack(gpu, normal(272, 150, seed=seed), kind) for seed in (0, 1))
    weight, bias = normal(272), normal(150)

    def layer(x, residual):
        h = tw.rms_norm(x, weight)
        return (h @ gate + bias) - 2 * (h @ up) + residual

    arguments = normal(rows, 272), normal(rows, 150)
    is_decoded = kind in ("int8", "float8") and (
        rows < 16 or (kind, target.float8) == ("float8", None)
    )
    assert error_of(layer, *arguments) < ERRORS["bfloat16" if is_decoded else kind]
    assert tw.jit(layer).inspect(*arguments).kernel_count == 1


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize(("kind", "arithmetic"), [("int4", "bfloat16"), ("int16", "float16")])
def test_integers_that_no_unit_multiplies_are_decoded(gpu, target, kind, arithmetic, rows):
    random = np.random.default_rng(0)
    codes, multipliers = random.integers(-8, 8, (150, 192)), random.integers(-63, 64, (150, 3))
    values = codes * multipliers.repeat(64, 1)
    layout = Gpu(gpu).layout(kind)
    data = np.zeros(layout.stack_shape(2, 192, 75), layout.format.dtype)
    layout.arrange(INT4.join(codes, multipliers) if kind == "int4" else values.astype(kind), data)
    stack, x, choices = Packed(layout, (2, 192, 75), data), normal(rows, 192), np.arange(rows) % 2
    actual = tw.jit(lambda x, choices: tw.routed_matmul(x, stack, choices))(x, choices)
    expected = np.einsum("rk,rnk->rn", x, values.reshape(2, 75, 192)[choices])
    assert relative_error(actual, expected) < ERRORS[arithmetic]
    np.testing.assert_array_equal(stack.unpack(), values.reshape(2, 75, 192).mT)


@pytest.mark.parametrize(("rows", "depth"), [(1, 64), (2, 2368)])
def test_a_row_or_two_meet_int4_weights_as_bytes(gpu, rows, depth):
    random, layout, matrices = np.random.default_rng(0), Gpu(gpu).layout("int4"), []
    for _ in range(2):
        codes = random.integers(-8, 8, (13, depth))
        data = np.zeros(layout.stack_shape(depth, 13), layout.format.dtype)
        layout.arrange(INT4.join(codes, random.integers(-63, 64, (13, depth // 64))), data)
        matrices.append(Packed(layout, (depth, 13), data))
    # Each 32 values are whole multiples of a scale of their own, so rounding loses nothing.
    x = random.integers(-127, 128, (rows, depth))
    x[:, ::32] = 127
    x = (x * 2.0 ** random.integers(-9, 9, (rows, depth // 32)).repeat(32, 1)).astype("f")
    twins = tw.jit(lambda x: x @ matrices[0] - x @ matrices[1] / 2)
    expected = x.astype("d") @ (matrices[0].unpack() - matrices[1].unpack() / 2)
    assert relative_error(twins(x), expected) < 1e-6
    assert ("multiply_nibbles" in twins.inspect(x).triton()) or gpu.target.backend != "cuda"
    x[-1, 40] = np.nan
    assert np.isnan(twins(x)).all(1).tolist() == [False, True][-rows:]


def test_float8_weights_are_rounded_to_nearest_in_their_blocks(gpu, target):
    w = normal(200, 300) * np.geomspace(1e-3, 1e3, 300, dtype="f")
    w[:9, :9] = -0.0
    values, scales = Gpu(gpu).to_float8(w)
    blocks = np.pad(abs(w), [(0, 56), (0, 84)]).reshape(2, 128, 3, 128)
    np.testing.assert_allclose(scales, blocks.max((1, 3)) / 448, rtol=1e-6)
    scaled = w * (1 / scales).repeat(128, 0).repeat(128, 1)[:200, :300]
    differs = values.astype("f") != scaled.clip(-448, 448).astype(FLOAT8.dtype).astype("f")
    assert differs.mean() < 1e-4  # a GPU's division can move a tie


@pytest.mark.parametrize("rows", [2, 60])
@pytest.mark.parametrize("kind", ["bfloat16", "int8", "float8"])
def test_a_gated_expert_layer(gpu, kind, rows):
    gate, up = (pack(gpu, normal(3, 64, 140, seed=seed) / 8, kind) for seed in (0, 1))
    down = pack(gpu, normal(3, 140, 64), kind)

    def layer(x, choices):
        gated, plain = (tw.routed_matmul(x[:, None], weights, choices) for weights in (gate, up))
        return tw.routed_matmul(gated + plain, down, choices)

    choices = np.random.default_rng(0).integers(1, 3, (rows, 2), np.int32)
    assert error_of(layer, normal(rows, 64), choices) < 1.5 * ERRORS[kind]


def test_rows_beyond_float16_do_not_overflow(gpu):
    w = pack(gpu, normal(64, 20), "float16")
    for size in (1e-9, 1e9):
        assert error_of(lambda x: x @ w, normal(5, 64) * np.float32(size)) < ERRORS["float16"]


@pytest.mark.parametrize("kind", ["int8", "float8", "float16"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_is_not_hidden(gpu, kind, poison):
    w, x = pack(gpu, normal(64, 20), kind), normal(20, 64)
    x[2, 7], x[3] = poison, 0
    assert np.isfinite(tw.jit(lambda x: x @ w)(x)).all(1).tolist() == [i != 2 for i in range(20)]


def test_a_line_too_long_for_one_tile_is_scaled_whole(gpu):
    w = Packed(
        by_columns("int8"), (8256, 2), INT8.quantize(np, normal(2, 8256))[0].reshape(1, 2, -1, 1, 1)
    )
    assert error_of(lambda x: tw.hadamard(x) @ w, normal(17, 8250)) < ERRORS["int8"]


def test_a_value_that_only_a_product_reads_is_stored_in_its_type(gpu):
    first, second = pack(gpu, normal(32, 48), "bfloat16"), pack(gpu, normal(48, 48), "bfloat16")

    def launches(function):
        schedule = tw.jit(function).executable(normal(40, 32)).schedule({})
        assert error_of(function, normal(40, 32)) < 2 * ERRORS["bfloat16"]
        return [len(launches) for _, launches in schedule.rehearsals.values()]

    assert launches(lambda x: tw.relu(x @ first) @ second) == [2, 1]
    assert launches(lambda x: (h := tw.relu(x @ first)) @ second + h) == [2, 2]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_operands_lose_nothing_on_the_matrix_units(gpu, dtype):
    x, w = normal(40, 70).astype(dtype), normal(33, 70).astype(dtype)
    assert error_of(lambda x, w: x @ w.T, x, w) < 1e-6
    assert error_of(lambda x, w: (x * 1.001) @ w[::-1].T, x, w) < 1e-6
    assert f"'DOT': triton.language.{dtype}" in tw.jit(lambda x, w: x @ w.T).inspect(x, w).triton()


def attend(q, k, v, cache, positions, sequences, table, bias, window):
    place = positions, sequences, table
    return tw.paged_attention(q, k, v, cache, 1, *place, window=window, bias=bias)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype", "window"),
    [
        (6, 2, 64, "bfloat16", None),
        (2, 2, 10, "float32", 70),
        (5, 1, 6, "int16", None),
        (4, 2, 10, "int8", None),
        (70, 1, 128, "float16", 3),
    ],
)
def test_prompts_and_then_decoding(gpu, monkeypatch, heads, kv_heads, size, dtype, window):
    monkeypatch.setattr(gpu, "target", gpu.target._replace(units=16))  # so that contexts are split
    lengths = [1, 130 if heads < 70 else 5, 66 if heads < 70 else 1, 2]
    table = np.random.default_rng(0).permutation(20).astype("i").reshape(4, 5)
    cache = np.full(cache_shape(20, 2, kv_heads, size, dtype), -1, f"i{np.dtype(dtype).itemsize}")
    cache, bias = cache.view(dtype), normal(heads, 9) if window else None  # full of NaN
    step = tw.jit(attend)
    prompts = np.concat([np.arange(n) for n in lengths]), np.repeat(np.arange(4), lengths)
    for positions, sequences in (
        prompts,
        ([lengths[1]], [1]),
        (np.add(lengths, [0, 1, 0, 0]), range(4)),
    ):
        q, k, v = (
            normal(len(positions), n, size, seed=i)
            for i, n in enumerate((heads, kv_heads, kv_heads))
        )
        arrays = [q, k, v, cache, np.array(positions, "i"), np.array(sequences, "i"), table]
        graph = step.executable(*arrays, bias, window).plan.graph
        expected, expected_cache = evaluate(graph, *arrays, *[bias] * (bias is not None))
        context, cache = step(*arrays, bias, window)
        assert relative_error(context, expected) < 2 * ERRORS.get(
            dtype.replace("int8", "float16"), 1e-4
        )
        if not dtype.startswith("int"):
            np.testing.assert_array_equal(cache.astype("f"), expected_cache.astype("f"))


def test_a_long_context_is_split_when_decoding(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "target", gpu.target._replace(units=100))
    q, cache = normal(1, 2, 8), normal(*cache_shape(16, 2, 2, 8))
    arrays = (
        q,
        q,
        q,
        cache,
        np.int32([15 * PAGE + 3]),
        np.int32([0]),
        np.arange(16, dtype="i")[None],
    )
    assert error_of(lambda *x: attend(*x, None, None), *arrays) < 1e-6
    source = tw.jit(lambda *x: attend(*x, None, None)).inspect(*arrays).triton()
    assert "attention, on a grid of (1, 2, 16)" in source


def test_rows_of_sequences_may_come_in_any_order(gpu):
    random, cache = np.random.default_rng(0), normal(*cache_shape(6, 1, 1, 8))
    place = random.integers(2 * PAGE, size=50, dtype="i"), random.integers(3, size=50, dtype="i")
    arrays = normal(50, 3, 8), cache, *place, np.arange(6, dtype="i").reshape(3, 2)
    assert_matches_evaluator(lambda q, cache, *x: tw.cached_attention(q, cache, 0, *x), *arrays)


@pytest.mark.parametrize("shape", [(40_000,), (2, 5000, 3), (3, 70, 2, 5)])
def test_long_reductions_are_shared_out(gpu, shape):
    axis = int(np.argmax(shape))
    assert_matches_evaluator(lambda x: (tw.sum(x * x, axis), tw.max(-x, axis)), normal(*shape))


def test_a_rotation_under_a_concatenation(gpu):
    assert_matches_evaluator(lambda x: tw.concat([x, tw.hadamard(x) + 1], -1), normal(5, 70))
