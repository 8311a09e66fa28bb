import numpy as np
import pytest
from support import assert_matches_evaluator, normal

import tilewright as tw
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
        np.full(cache_shape(table.size, 2, kv_heads, size), np.nan, dtype),
        np.concat([np.arange(length, dtype="i") for length in lengths]),
        np.repeat(np.arange(len(lengths), dtype="i"), lengths),
        table,
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype"),
    [(9, 3, 64, "float16"), (2, 2, 10, "float32"), (7, 1, 80, "float16"), (50, 1, 2, "float32")],
)
def test_results_are_right_and_do_not_depend_on_chunks(isa, heads, kv_heads, size, dtype):
    arguments = batch([1, 530, 65, 2], heads, kv_heads, size, dtype)
    whole, _ = assert_matches_evaluator(attend, *arguments, shapes=SHAPES, donate="cache")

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
    q, k, v, *rest = batch([300], 2, 1, 16, "float16")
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
