import numpy as np
import pytest
from support import normal, plan_of

import tilewright as tw
from tilewright.ir.evaluate import evaluate
from tilewright.ir.paged import PAGE, cache_shape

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


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype"),
    [
        (9, 3, 64, "int16"),
        (2, 2, 10, "float32"),
        (5, 1, 2, "int16"),
        (4, 2, 128, "float32"),
        (7, 1, 80, "int16"),
        (50, 1, 2, "float32"),
    ],
)
def test_results_are_right_and_do_not_depend_on_chunks(isa, heads, kv_heads, size, dtype):
    arguments = batch([1, 530, 65, 2], heads, kv_heads, size, dtype)
    exact = batch([1, 530, 65, 2], heads, kv_heads, size, "float32")
    expected = evaluate(plan_of(attend, *exact).graph, *exact)[0]
    whole, _ = tw.jit(attend, shapes=SHAPES, donate="cache")(*arguments)
    # In int16, each of a segment's weights is rounded to 1/32,000 of their sum.
    np.testing.assert_allclose(whole, expected, rtol=0, atol=1e-5 if dtype == "float32" else 2e-3)
    if dtype == "int16":
        stored = evaluate(plan_of(attend, *arguments).graph, *arguments)
        np.testing.assert_allclose(stored[0], expected, rtol=0, atol=2e-3)
        assert np.abs(stored[1].astype(int) - arguments[3])[..., : -2 * PAGE].max() <= 1

    q, k, v, cache, positions, sequences, table = batch(
        [1, 530, 65, 2], heads, kv_heads, size, dtype
    )
    step = tw.jit(attend, shapes=SHAPES, donate="cache")
    for rows in np.split(
        np.arange(len(q)), [3, 250, 255, 256, 257, 258, 261, 512, 513, 514, 530, 533]
    ):
        part, _ = step(q[rows], k[rows], v[rows], cache, positions[rows], sequences[rows], table)
        np.testing.assert_array_equal(part, whole[rows])


def test_huge_scores_and_values_stay_finite(isa):
    q, k, v, *rest = batch([300], 2, 1, 16, "int16")
    context, _ = tw.jit(attend)(q * 1e4, k * 1e5, v * 1e5, *rest)
    assert np.isfinite(context).all()


@pytest.mark.parametrize(
    ("operand", "value"), [(4, -1), (4, 2 * PAGE), (5, 1), (5, -1), (6, 2), (6, -1)]
)
def test_indices_outside_the_cache_raise(operand, value):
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
