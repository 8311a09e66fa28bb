"""Whole programs, drawn at random, against the same steps in NumPy."""

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import assert_matches_evaluator, normal

import tilewright as tw


def axis_of(x, n):
    return n % x.ndim


def strided(x, n):
    part = [slice(None, None, -1), slice(1, None), slice(None, None, 2), slice(None, 9)][n % 4]
    return x[(slice(None),) * axis_of(x, n // 4) + (part,)]


def product(xp, x, n):
    return x @ (normal(int(x.shape[-1]), n % 70 + 1) / 4)


# Each step takes the namespace, the latest value, an earlier one of that shape, and a number.
STEPS = [
    lambda xp, x, y, n: x + y,
    lambda xp, x, y, n: xp.tanh(x) * y,
    lambda xp, x, y, n: xp.maximum(x, 0.5 - y),
    lambda xp, x, y, n: x / xp.sqrt(1 + y * y),
    lambda xp, x, y, n: x * normal(int(x.shape[-1])),
    lambda xp, x, y, n: x - xp.sum(y, axis=axis_of(x, n), keepdims=True) / 16,
    lambda xp, x, y, n: xp.sum(x, axis=axis_of(x, n), keepdims=x.ndim == 1),
    lambda xp, x, y, n: (
        x - xp.max(xp.concat([y, 0 * xp.sum(x, -1, keepdims=True)], axis=-1), -1, keepdims=True)
    ),
    lambda xp, x, y, n: xp.concat([x, xp.cos(y)], axis=axis_of(x, n)),
    lambda xp, x, y, n: strided(x, n),
    lambda xp, x, y, n: x.T,
    lambda xp, x, y, n: x[:, None] if x.ndim < 4 else x,
    lambda xp, x, y, n: xp.reshape(x, (x.shape[0], int(np.prod([int(s) for s in x.shape[1:]])))),
    lambda xp, x, y, n: x[np.arange(n % 5 * int(x.shape[0])) % max(int(x.shape[0]), 1)],
    lambda xp, x, y, n: product(xp, x, n),
    lambda xp, x, y, n: xp.where(np.arange(int(x.shape[-1])) % 3 > 0, x, xp.log(1 + y * y)),
    lambda xp, x, y, n: xp.pad(x, (n % 2, n % 3)),
    lambda xp, x, y, n: xp.einsum("{0}i,{0}j->ij".format("abcde"[: x.ndim - 1]), x, xp.tanh(y)),
    lambda xp, x, y, n: x[..., None] @ xp.tanh(y)[..., None, :3] if x.ndim < 3 else x,
    lambda xp, x, y, n: (
        xp.sin(product(xp, x, n)) * (x @ normal(int(x.shape[-1]), n % 70 + 1, seed=1))
    ),
]


@settings(max_examples=36)
@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 8, 17, 40]), min_size=1, max_size=3),
    named=st.lists(st.booleans(), min_size=3, max_size=3),
    steps=st.lists(
        st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 999)), min_size=2, max_size=8
    ),
)
def test_compiled_programs_agree_with_numpy_and_the_evaluator(backend, shape, named, steps):
    def concrete(x):
        values = [x]
        earlier.clear()
        for step, number in steps:
            alike = [index for index, value in enumerate(values) if value.shape == values[-1].shape]
            earlier.append(alike[number % len(alike)])
            values.append(STEPS[step](np, values[-1], values[earlier[-1]], number))
        return values[-1], values[len(values) // 2]

    def traced(x):
        values = [x]
        for (step, number), other in zip(steps, earlier, strict=True):
            values.append(STEPS[step](tw, values[-1], values[other], number))
        return values[-1], values[len(values) // 2]

    earlier, x = [], normal(*shape)
    expected = concrete(x.astype(float))
    # Nested sines of large products are chaotic: no float32 arithmetic could agree on those.
    nudged = x * (1 + 2.0**-24 * normal(*shape, seed=1).astype(float))
    for other in (concrete(x), concrete(nudged)):
        for each, wanted in zip(other, expected, strict=True):
            assume(np.allclose(each, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max(initial=1)))
    pattern = [name if use else size for name, use, size in zip("abc", named, shape, strict=False)]
    results = assert_matches_evaluator(traced, x, tolerance=1e-4, shapes={"x": pattern})
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(
            actual, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max(initial=1)
        )
