import gc
import sys
import weakref
from subprocess import check_output

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal

import tilewright as tw
from tilewright.backends.cpu.executable import Executable
from tilewright.interop import to_jax


@to_jax
def dense(x: tw.Tensor["m", "n"], w: tw.Tensor["n", "k"]):
    return tw.tanh(x @ w)


def reference(x, w):
    return jnp.tanh(x @ w)


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), actual, expected)


def gradient(function, argnums):
    return jax.grad(lambda *args: jnp.sum(jnp.sin(function(*args))), argnums)


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "jit disabled": lambda f: jax.disable_jit()(f),
    "grad": lambda f: gradient(f, (0, 1)),
    "jit of grad": lambda f: jax.jit(gradient(f, 1)),
    "grad of jit": lambda f: gradient(jax.jit(f), 0),
    "grad of grad": lambda f: gradient(gradient(f, 0), 1),
    "vmap": lambda f: lambda x, w: jax.vmap(gradient(f, 1), (0, None))(x[:, None], w),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    x, w = jnp.asarray(normal(5, 7)), jnp.asarray(normal(7, 3))
    result = TRANSFORMS[name](dense)(x, w)
    assert all(isinstance(each, jax.Array) for each in jax.tree.leaves(result))
    assert_close(result, TRANSFORMS[name](reference)(x, w))


def test_trees_integers_and_bfloat16():
    @to_jax
    def lookup(weights, ids, scale, is_summed):
        rows = tw.take(weights["table"], ids) * scale
        return {"loss": tw.sum(rows) if is_summed else rows, "best": tw.argmax(rows, -1)}

    weights, ids = {"table": jnp.ones((4, 2), jnp.bfloat16)}, jnp.array([1, 1, 3])
    found = jax.jit(jax.grad(lambda w: lookup(w, ids, 0.5, is_summed=True)["loss"]))(weights)
    assert found["table"].dtype == jnp.bfloat16
    assert found["table"][:, 0].tolist() == [0, 1, 0, 0.5]
    with pytest.raises(Exception, match="past the end of its table"):
        jax.block_until_ready(lookup(weights, ids + 1, 0.5, True))


def test_a_wrong_shape_is_named_while_tracing():
    with pytest.raises(tw.ShapeError, match=r"dense: w is \(6, 3\)"):
        jax.jit(dense)(jnp.ones((5, 7)), jnp.ones((6, 3)))


def test_an_executable_runs_no_python_and_alone_keeps_its_program_alive(monkeypatch):
    weights, x = normal(7, 3), jnp.asarray(normal(5, 7))
    expected, alive = reference(x, weights.copy()), weakref.ref(weights)
    compiled = jax.jit(to_jax(lambda x, w=weights: tw.tanh(x @ w))).lower(x).compile()
    del weights
    jax.clear_caches()
    gc.collect()
    monkeypatch.delattr(Executable, "_launch")
    assert alive() is not None
    assert_close(compiled(x), expected)
    del compiled
    gc.collect()
    jax.block_until_ready(x + 1)  # XLA drops Python's objects only on a later call
    gc.collect()
    assert alive() is None


def test_a_constant_with_gaps_goes_through_a_callback():
    w, x = normal(7, 6)[:, ::2], jnp.asarray(normal(2, 5, 7))
    assert_close(jax.vmap(to_jax(lambda x: tw.tanh(x @ w)))(x), reference(x, w))


def test_jaxs_cache_serves_a_later_process(tmp_path):
    program = """
import gc, jax, numpy as np, sys, tilewright as tw
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x, w = np.ones(3, "f"), np.full(3, float(sys.argv[2]), "f")
compiled = jax.jit(tw.interop.to_jax(lambda x: x * w)).lower(x).compile()
jax.clear_caches(), gc.collect()
print(compiled(x)[0])
"""
    seen = []
    for factor in "2.0", "3.0":
        assert check_output([sys.executable, "-c", program, tmp_path, factor]).split() == [
            factor.encode()
        ]
        seen.append({path.name for path in tmp_path.iterdir()})
    assert seen[0] == seen[1] != set()


def test_a_count_has_the_type_of_jaxs_own():
    count = to_jax(lambda x: tw.sum(x > 0))
    for has_int64 in False, True:
        with jax.enable_x64(has_int64):
            x = jnp.asarray(normal(9))
            np.testing.assert_array_equal(jax.jit(count)(x), jnp.sum(x > 0), strict=True)
