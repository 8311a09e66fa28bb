import functools

import numpy as np
import pytest
import torch
from support import assert_matches_evaluator, normal, plan_of
from torch.nn.functional import scaled_dot_product_attention

import tilewright as tw
from tilewright.ir.evaluate import evaluate
from tilewright.ir.paged import PAGE, cache_shape, copy_slots

SHAPES = {name: ["rows", ...] for name in ("q", "k", "v", "positions", "sequences")}
SHAPES["table"] = ["sequences", "pages"]


def attend(q, k, v, cache, positions, sequences, table):
    return tw.paged_attention(q, k, v, cache, 1, positions, sequences, table)


def batch(lengths, heads, kv_heads, size, dtype):
    """Whole sequences on shuffled pages of a cache that is full of NaN."""
    rows, width = sum(lengths), -(-max(lengths) // PAGE)
    table = (
        np.random.default_rng(0).permutation(len(lengths) * width).astype("i").reshape(-1, width)
    )
    return (
        normal(rows, heads, size) * 3,
        normal(rows, kv_heads, size, seed=1),
        normal(rows, kv_heads, size, seed=2),
        np.full(
            cache_shape(table.size, 2, kv_heads, size, dtype), -1, f"i{np.dtype(dtype).itemsize}"
        ).view(dtype),
        np.concat([np.arange(length, dtype="i") for length in lengths]),
        np.repeat(np.arange(len(lengths), dtype="i"), lengths),
        table,
    )


LENGTHS = [1, 530, 65, 2]


@functools.cache
def evaluated(heads, kv_heads, size, dtype):
    """The context and the cache. The evaluator is slow, and the same for every instruction set."""
    arguments = batch(LENGTHS, heads, kv_heads, size, dtype)
    return evaluate(plan_of(attend, *arguments, shapes=SHAPES, donate="cache").graph, *arguments)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype"),
    [
        (9, 3, 64, "int16"),
        (2, 2, 10, "float32"),
        (5, 1, 2, "int16"),
        (4, 2, 128, "float32"),
        (7, 1, 80, "int16"),
        (4, 2, 64, "int8"),
        (3, 1, 10, "int8"),
        (50, 1, 2, "float32"),
    ],
)
def test_results_are_right_and_do_not_depend_on_chunks(isa, heads, kv_heads, size, dtype):
    arguments = batch(LENGTHS, heads, kv_heads, size, dtype)
    # Int8 is compared with the same rounding in NumPy. Its cost is measured on a trained model.
    expected = evaluated(heads, kv_heads, size, "int8" if dtype == "int8" else "float32")[0]
    whole, _ = tw.jit(attend, shapes=SHAPES, donate="cache")(*arguments)
    # In int16, each of a segment's weights is rounded to 1/32,000 of their sum.
    np.testing.assert_allclose(whole, expected, rtol=0, atol=1e-5 if dtype == "float32" else 2e-3)
    if dtype == "int16":
        stored = evaluated(heads, kv_heads, size, dtype)
        np.testing.assert_allclose(stored[0], expected, rtol=0, atol=2e-3)
        assert np.abs(stored[1].astype(int) - arguments[3])[..., : -2 * PAGE].max() <= 1

    q, k, v, cache, positions, sequences, table = batch(LENGTHS, heads, kv_heads, size, dtype)
    step = tw.jit(attend, shapes=SHAPES, donate="cache")
    for rows in np.split(
        np.arange(len(q)), [3, 250, 255, 256, 257, 258, 261, 512, 513, 514, 530, 533]
    ):
        part, _ = step(q[rows], k[rows], v[rows], cache, positions[rows], sequences[rows], table)
        np.testing.assert_array_equal(part, whole[rows])


def test_huge_scores_and_values_stay_finite(backend):
    q, k, v, *rest = batch([300], 2, 1, 16, "int16")
    context, _ = tw.jit(attend)(q * 1e4, k * 1e5, v * 1e5, *rest)
    assert np.isfinite(context).all()


@pytest.mark.parametrize(
    ("operand", "value"), [(4, -1), (4, 2 * PAGE), (5, 1), (5, -1), (6, 2), (6, -1)]
)
def test_indices_outside_the_cache_raise(device, operand, value):
    arguments = batch([70], 2, 1, 8, "float32")
    arguments[operand].flat[-1] = value
    with pytest.raises(IndexError, match="outside the KV cache"):
        tw.jit(attend, shapes=SHAPES)(*arguments)


def test_shapes_that_do_not_fit_the_cache_are_refused():
    q, k, v, _, *place = batch([3], 2, 1, 8, "float32")
    with pytest.raises(tw.ShapeError, match="do not fit"):
        tw.jit(attend)(q, k, v, np.zeros(cache_shape(1, 2, 1, 4), "f"), *place)
    with pytest.raises(IndexError, match="outside the KV cache"):
        tw.jit(attend)(q, k, v, np.zeros(cache_shape(1, 1, 1, 8), "f"), *place)


def with_options(q, k, v, cache, positions, sequences, table, bias, window):
    place = positions, sequences, table
    return tw.paged_attention(q, k, v, cache, 1, *place, scale=0.3, window=window, bias=bias.T)


@pytest.mark.parametrize(("window", "dtype"), [(1, "float32"), (100, "int16"), (300, "float32")])
def test_a_window_and_a_bias_do_not_depend_on_chunks(isa, window, dtype):
    q, k, v, cache, positions, sequences, table = batch([3, 700], 4, 2, 16, dtype)
    bias, step = normal(41, 4), tw.jit(with_options, shapes=SHAPES, donate="cache")
    whole, _ = step(q, k, v, cache.copy(), positions, sequences, table, bias, window)
    distances = np.arange(700) - np.arange(700)[:, None]
    mask = np.where((distances <= 0) & (distances > -window), 0, -np.inf)
    expected = textbook(q[3:], k[3:], v[3:], 0.3, mask + bias.T[:, distances.clip(-20, 20) + 20])
    np.testing.assert_allclose(
        whole[3:], expected, rtol=0, atol=1e-5 if dtype == "float32" else 2e-3
    )
    for rows in np.split(np.arange(len(q)), [250, 258, 259, 357, 358, 359, 362, 557, 559, 700]):
        heads, place = (q[rows], k[rows], v[rows]), (positions[rows], sequences[rows], table)
        np.testing.assert_array_equal(step(*heads, cache, *place, bias, window)[0], whole[rows])


def textbook(q, k, v, scale, added):
    q, k, v = (torch.tensor(heads, dtype=float).transpose(0, 1) for heads in (q, k, v))
    mask = torch.tensor(added, dtype=float)
    context = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return context.transpose(0, 1).numpy()


def test_the_evaluator_agrees_on_windows_and_biases(device):
    arguments = *batch([70, 9], 2, 1, 8, "float32"), normal(5, 2)
    assert_matches_evaluator(lambda *x: with_options(*x, 7)[0], *arguments)


@pytest.mark.parametrize("dtype", ["float32", "int16", "int8"])
@pytest.mark.parametrize(("start", "stop"), [(0, PAGE), (3, 4), (4, 9), (5, 5)])
def test_copied_slots_are_as_if_written_there(dtype, start, stop):
    q, k, v, cache, *place = batch([PAGE], 2, 2, 6, dtype)
    step = tw.jit(attend, shapes=SHAPES)
    source, target = step(q, k, v, cache, *place)[1], step(q, -v, k, cache, *place)[1]
    mixed_k, mixed_v = -v, k.copy()
    mixed_k[start:stop], mixed_v[start:stop] = k[start:stop], v[start:stop]
    copy_slots(source[0], target[0], 6, start, stop)
    assert target.tobytes() == step(q, mixed_k, mixed_v, cache, *place)[1].tobytes()


def attend_packed(q, k, v, starts, bias):
    return tw.packed_attention(q, k, v, starts, bias=bias)


PACKED_SHAPES = {name: ["rows", ...] for name in "qkv"} | {"starts": ["texts"]}


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(1, 1, 32), (6, 2, 10)])
def test_packed_texts_attend_within_themselves_in_any_company(backend, heads, kv_heads, size):
    lengths = [1, 17, 0, 530 if backend == "cpu" else 130, 64]
    q, k, v, *_ = batch(lengths, heads, kv_heads, size, "float32")
    bounds, bias = np.cumsum([0, *lengths], dtype="i"), normal(heads, 9)
    step = tw.jit(attend_packed, shapes=PACKED_SHAPES)
    whole = step(q, k, v, bounds[:-1], bias)
    for rows in map(np.arange, bounds[:-1], bounds[1:], strict=True):
        added = bias[:, (rows - rows[:, None]).clip(-4, 4) + 4]
        expected = textbook(q[rows], k[rows], v[rows], size**-0.5, added)
        np.testing.assert_allclose(whole[rows], expected, rtol=0, atol=1e-5)
        if backend == "cpu":
            alone = step(q[rows], k[rows], v[rows], bounds[:1], bias)
            np.testing.assert_array_equal(alone, whole[rows])
    assert_matches_evaluator(attend_packed, q[:40], k[:40], v[:40], bounds[:3], bias)


@pytest.mark.parametrize("own", [0, -np.inf], ids=["neighbours", "only the next"])
def test_minus_infinity_hides_keys_and_a_row_that_sees_none_gives_zeros(device, own):
    q, k, v, cache, *place = batch([600], 1, 1, 8, "float32")
    bias, rows = np.array([[-np.inf, own, own, 0, -np.inf]], "f"), np.arange(600)
    expected = textbook(q, k, v, 8**-0.5, bias[:, (rows - rows[:, None]).clip(-2, 2) + 2])
    actual = tw.jit(attend_packed)(q, k, v, np.zeros(1, "i"), bias)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)
    assert actual[-1].any() == (own == 0)
    assert_matches_evaluator(lambda *x: with_options(*x, None)[0], q, k, v, cache, *place, bias.T)


def test_what_is_not_finite_stays_within_its_sequence(device):
    q, k, v, cache, *place = batch([2] * 10, 1, 1, 4, "float32")
    v[2], starts = np.inf, np.arange(0, 20, 2, dtype="i")
    for context in (
        tw.jit(attend_packed)(q, k, v, starts, None),
        tw.jit(attend)(q, k, v, cache, *place)[0],
    ):
        assert np.flatnonzero(~np.isfinite(context).all((1, 2))).tolist() == [2, 3]


@pytest.mark.parametrize("starts", [[], [1], [-1], [0, 9], [0, 5, 3], [0, -2], [0, 2**31 - 1, 4]])
def test_starts_that_do_not_cover_each_row_once_raise(device, starts):
    q = normal(8, 1, 4)
    with pytest.raises(IndexError, match="starts must begin at 0"):
        tw.jit(attend_packed, shapes=PACKED_SHAPES)(q, q, q, np.array(starts, "i"), None)


@pytest.mark.parametrize(
    ("keys", "bias", "message"),
    [((7, 2, 4), (2, 3), "do not fit"), ((8, 2, 4), (2, 4), "odd"), ((8, 3, 4), (2, 3), "evenly")],
)
def test_packed_shapes_are_checked(keys, bias, message):
    with pytest.raises(tw.ShapeError, match=message):
        tw.jit(attend_packed)(
            normal(8, 2, 4), *[normal(*keys)] * 2, np.zeros(1, "i"), normal(*bias)
        )
