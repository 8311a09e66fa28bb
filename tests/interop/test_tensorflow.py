"""TensorFlow 2.22 cannot be imported beside NumPy 2.6, so it gets a process with an older one."""

import gc
import os
import platform
import subprocess
import sys

import pytest


@pytest.mark.skipif(platform.machine() != "x86_64", reason="tensorflow-cpu is built only for it")
def test_in_another_process(tmp_path):
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"
    subprocess.run([*pip, "--target", tmp_path, "numpy<2.6"], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def check_modes(tf, tw, np):
    @tw.interop.to_tensorflow
    def dense(x: tw.Tensor["m", "n"], w: tw.Tensor["n", "k"]):
        return tw.tanh(x @ w)

    w = tf.Variable(tf.random.normal([7, 3], seed=0))

    def derivatives(layer, x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x, w)
                assert y.shape.as_list() == [x.shape[0], 3]
                loss = tf.reduce_sum(tf.sin(tf.gather(y, [0, 1, 1])))
            first = tape.gradient(loss, [x, w])
            size = tf.reduce_sum(first[0] ** 2)
        return y, *first, outer.gradient(size, w)

    unknown = [tf.TensorSpec([None, 7])]
    modes = [lambda f: f, tf.function, lambda f: tf.function(f, input_signature=unknown)]
    for mode in modes:
        ours = mode(lambda x: derivatives(dense, x))
        for x in tf.random.normal([5, 7], seed=1), tf.random.normal([9, 7], seed=2):
            for a, b in zip(ours(x), derivatives(lambda x, w: tf.tanh(x @ w), x), strict=True):
                np.testing.assert_allclose(a, b, 1e-4, 1e-5)
    with pytest.raises(tw.ShapeError, match=r"dense: w is \(7, 3\)"):
        dense(tf.ones([2, 6]), w)


def check_trees_and_sizes_that_are_compiled_in(tf, tw, np):
    @tw.interop.to_tensorflow
    def lookup(weights, ids, scale=2.0):
        rows = tw.take(weights["table"], tw.concat([ids, ids])) * scale
        return {"rows": rows, "best": tw.argmax(rows, -1)}

    table = tf.Variable(tf.ones([4, 2], tf.bfloat16))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def gradient(ids):
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(lookup({"table": table}, ids)["rows"])
        return tape.gradient(total, table)

    assert tf.cast(gradient([1, 1, 3])[:, 0], tf.int32).numpy().tolist() == [0, 8, 0, 4]


def check_known_sizes_need_no_python(tf, tw, np):
    lookup = tw.interop.to_tensorflow(lambda table, ids: (tw.take(table, ids), tw.sum(ids) > 2))
    table, function = tf.reshape(tf.range(8, dtype=tf.float16), [4, 2]), tf.function(lookup)
    for ids in ([3, 0], [1, 1], []):
        rows, is_large = function(table, given := tf.constant(ids, tf.int32))
        assert (rows.numpy().tolist(), is_large) == (table.numpy()[ids].tolist(), sum(ids) > 2)
        graph = function.get_concrete_function(table, given).graph
        assert not any("PyFunc" in each.type for each in graph.get_operations())
    with pytest.raises(tf.errors.InvalidArgumentError, match="past the end"):
        function(table, tf.constant([0, 4]))

    @tf.function
    def misdeclared(count):
        ids = tf.range(count)
        ids.set_shape([3])
        return lookup(table, ids)

    with pytest.raises(tf.errors.InvalidArgumentError, match="traced for other arrays"):
        misdeclared(tf.constant(2))
    sums = tf.data.Dataset.range(50).map(lambda i: lookup(table, i[None] % 4)[0], 4)
    gc.collect()
    assert [x[0, 0] for x in sums] == [2 * (i % 4) for i in range(50)]


def check_an_array_that_is_closed_over_may_change(tf, tw, np):
    factors = np.ones(3, "f")
    scaled = tw.interop.to_tensorflow(lambda x: x * factors)
    function = tf.function(lambda x: x + scaled(tf.ones(3)))
    for factors[:] in 1, 5:
        assert function(tf.zeros(3)).numpy().tolist() == factors.tolist()


def check_a_keras_layer_learns(tf, tw, np):
    product = tw.interop.to_tensorflow(lambda x, w: x @ w)

    class Layer(tf.keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight((shape[-1], 2), "zeros")

        def call(self, x):
            return product(x, self.w)

    model, x = tf.keras.Sequential([Layer()]), np.eye(4, dtype="f")
    model.compile(tf.keras.optimizers.SGD(2.0), "mse")
    losses = model.fit(x, np.ones((4, 2)), epochs=8, verbose=0).history["loss"]
    assert losses[-1] < 1e-3 * losses[0]


def check_a_trial_size_reaches_no_result(tf, tw, np):
    def with_unknown_rows(function, *known):
        bridged = tw.interop.to_tensorflow(function)
        return tf.function(lambda x: bridged(x, *known), input_signature=[tf.TensorSpec([None, 3])])

    for function in (
        lambda x: {"total": tw.sum(x), "count": x.shape[0]},
        lambda x: {"a": x} if x.shape[0] > 10 else {"b": x * 2},
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match="leaves unknown"):
            with_unknown_rows(function)(tf.ones([2, 3]))
    table = tf.random.normal([16, 3], seed=0)
    first = with_unknown_rows(lambda x, table: x + table[: x.shape[0]], table)
    np.testing.assert_array_equal(first(tf.zeros([5, 3])), table[:5])
    np.testing.assert_array_equal(with_unknown_rows(lambda x: x[:10])(table[:2]), table[:2])
    with pytest.raises(tw.OutOfRangeError, match="were tried as 24"):
        with_unknown_rows(lambda x: x[30])(table)


def check_known_sizes_stay_known(tf, tw, np):
    traced = []

    @tw.interop.to_tensorflow
    def add(a, b):
        traced.append(a)
        return a + b

    inputs = tf.keras.Input((3,))
    assert tf.keras.layers.Lambda(lambda x: add(x, x))(inputs).shape == (None, 3)
    function, before = tf.function(add, input_signature=[tf.TensorSpec([None, 3])] * 2), len(traced)
    for rows in 2, 5, 7:
        np.testing.assert_array_equal(function(*tf.ones([2, rows, 3])), np.full((rows, 3), 2))
    assert len(traced) == before
    assert function(tf.ones([1, 3]), tf.ones([4, 3])).shape == (4, 3)


def check_tapes_outside_a_graph(tf, tw, np):
    cube, x = tw.interop.to_tensorflow(lambda x: x * x * x), tf.Variable([1.0, 2.0])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as tape:
            y = tf.function(cube)(x + 0)
        first = tape.gradient(y, x)
    assert outer.gradient(first, x).numpy().tolist() == [6, 12]
    scaled = tw.interop.to_tensorflow(lambda x, factor: x * factor)
    assert scaled(tf.ones([], tf.float64), 0.1).numpy() == 0.1


def check_a_graph_never_runs_another_function(tf, tw, np):
    """As if it were saved and loaded where its Python function's number means another."""
    spec = [tf.TensorSpec([None])]
    graphs = [
        tf.function(tw.interop.to_tensorflow(f), input_signature=spec).get_concrete_function().graph
        for f in (lambda x: x * 2, lambda x: x + 100)
    ]
    saved, other = (graph.as_graph_def() for graph in graphs)
    own, foreign = (next(n for n in each.node if "PyFunc" in n.op) for each in (saved, other))
    own.attr["token"].s = foreign.attr["token"].s

    @tf.function
    def loaded(x):
        return tf.import_graph_def(saved, {graphs[0].inputs[0].name: x}, [f"{own.name}:0"])

    with pytest.raises(tf.errors.InvalidArgumentError, match="another process"):
        loaded(tf.ones(2))


if __name__ == "__main__":
    import numpy
    import tensorflow

    import tilewright

    for check in (
        check_modes,
        check_trees_and_sizes_that_are_compiled_in,
        check_known_sizes_need_no_python,
        check_an_array_that_is_closed_over_may_change,
        check_a_keras_layer_learns,
        check_a_trial_size_reaches_no_result,
        check_known_sizes_stay_known,
        check_tapes_outside_a_graph,
        check_a_graph_never_runs_another_function,
    ):
        check(tensorflow, tilewright, numpy)
