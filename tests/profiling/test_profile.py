import contextvars
import gc
import inspect
import json
import subprocess
import sys
import threading
import weakref
from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse
from support import normal, run_python

import tilewright as tw
from tilewright.profiling import recording

pytestmark = pytest.mark.usefixtures("hardware")
X, W = normal(96, 200), normal(200, 300)


def layer(x: tw.Tensor["m", 200], w):
    hidden = x @ w
    return tw.softmax(hidden)


LINE = inspect.getsourcelines(layer)[1]


def test_each_kernel_has_its_line_its_counts_and_its_time():
    compiled = tw.jit(layer)
    profiled = tw.profile(metric="flops_per_byte")(compiled)
    for _ in range(4):
        np.testing.assert_array_equal(profiled(X, W), compiled(X, W))
    report = profiled.report()
    product, softmax = report.kernels
    assert [row.origin[:2] for row in report.kernels] == [(__file__, LINE + n) for n in (1, 2)]
    assert (product.name, product.runs) == ("gemm 96x300x200 float32", 3)  # the first compiled
    assert product.flops == 3 * 2 * 96 * 300 * 200 and softmax.bytes == 3 * 2 * 4 * 96 * 300
    assert product.flops_per_byte > softmax.flops_per_byte
    assert 0 < report.kernel_seconds < report.step_seconds < report.seconds
    assert f"test_profile.py:{LINE + 1}" in str(report) and "Modelled:" in str(report)
    assert (
        json.loads(json.dumps(report.as_dict()))["kernels"][0]["source"]["text"] == "hidden = x @ w"
    )


def test_the_librarys_products_are_heard_even_after_they_have_shortcuts():
    packed, out, stack = tw.pack(W, "int8"), X @ W, np.stack([W] * 4)

    def products():
        tw.matmul(X, W)
        tw.matmul(X, packed)
        tw.gemm(X, W, out, alpha=2)
        tw.grouped_matmul(X, stack, [90, 0, 6, 0])
        tw.matmul(X[0].astype(float), stack.astype(float))
        tw.matmul(X[:0], W)

    products(), products()
    with tw.profile() as run:
        products()
    rows = sorted(run.report().kernels, key=lambda row: row.origin.line)
    assert [row.name for row in rows] == [
        *(f"matmul 96x300x200 {kind}" for kind in ("float32", "int8", "float32", "float32")),
        "matmul 4x300x200 float64",
    ]
    assert [row.flops for row in rows] == [2 * m * W.size for m in (96, 96, 96, 96, 4)]
    weights = [row.bytes - X.nbytes - out.nbytes for row in rows[:4]]
    assert weights == [W.nbytes, W.size, W.nbytes, 2 * W.nbytes]
    assert "tw.matmul(X, packed)" in json.dumps(run.report().as_dict())


def test_a_gradient_is_charged_to_the_line_that_it_is_of():
    with tw.profile() as run:
        tw.grad(lambda w, x: tw.sum(layer(x, w) ** 2))(W, X)
    origins = {row.origin for row in run.report().kernels}
    assert {(__file__, LINE + 1, False), (__file__, LINE + 1, True)} <= origins


def test_a_function_outside_jit_is_charged_to_each_line_that_calls_it():
    with tw.profile() as run:
        tw.exp(X)
        tw.exp(X)
    line = inspect.currentframe().f_lineno
    assert sorted(row.origin.line for row in run.report().kernels) == [line - 2, line - 1]


def test_loading_a_librarys_kernel_is_not_counted_as_python():
    with tw.profile() as run:
        tw.matmul(X, W, activation=lambda x: x * 1.75)
    report = run.report()
    assert "includes compiling" in str(report) and report.seconds == report.step_seconds
    assert "python" not in [each.rule for each in report.advice]


def test_short_calls_are_sampled_after_the_first_hundred():
    profiled = tw.profile(tw.jit(lambda x: x + 1))
    for _ in range(300):
        profiled(X[0])
    report = profiled.report()
    assert 99 <= len(report.calls) < 299 and "only a sample" in str(report)


def test_it_changes_no_code_and_hears_nothing_when_off():
    compiled = tw.jit(layer)
    executable = compiled.executable(X, W)
    with tw.profile() as run:
        compiled(X, W)
    compiled(X, W)
    assert compiled.executable(X, W) is executable and len(run.report().calls) == 1


def test_blocks_nest_and_threads_keep_apart():
    compiled = tw.jit(layer)
    compiled(X, W)
    inner = tw.profile(compiled)
    with tw.profile() as outer:
        inner(X, W)
        (other := threading.Thread(target=inner, args=(X[:5], W))).start()
        other.join()
        compiled(X[:7], W)
    assert [heard.call.sizes["m"] for heard in outer.report().calls] == [96, 7]
    assert [heard.call.sizes["m"] for heard in inner.report().calls] == [96, 5]


def test_a_rare_program_is_not_lost_and_a_copy_has_no_line_of_ours():
    usual, rare = tw.jit(layer), tw.jit(lambda x: tw.transpose(x * 2))
    step = tw.profile(lambda number: rare(X) if number == 2 else usual(X, W))
    for number in range(5):
        step(number)
    rows = step.report().kernels
    assert sorted(row.runs for row in rows) == [1, 1, 3, 3]
    assert all(not row.origin or row.origin.file == __file__ for row in rows)


def test_work_that_outlives_a_block_is_not_counted():
    (compiled := tw.jit(layer))(X, W)
    with tw.profile() as run:
        compiled(X, W)
        later = contextvars.copy_context()
    later.run(compiled, X, W)
    report = run.report()
    assert len(report.calls) == 1 and report.seconds > report.step_seconds


def test_a_failed_call_leaves_it_off():
    profiled = tw.profile(tw.jit(tw.take))
    with pytest.raises(IndexError):
        profiled(X, np.array([500], np.int32))
    assert recording.listener.get() is None


def test_it_keeps_only_the_latest_calls_and_none_of_their_arrays(monkeypatch):
    monkeypatch.setattr(recording, "MOST_CALLS", 5)
    profiled, x = tw.profile(tw.jit(layer)), X.copy()
    for _ in range(12):
        profiled(x, W)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None and "last 5 of 12" in str(profiled.report())


def test_mistakes_are_named():
    with pytest.raises(tw.InputError, match="flops_per_byte"):
        tw.profile(metric="speed")
    with pytest.raises(tw.InputError, match="metric="):
        tw.profile("time")
    with pytest.raises(tw.InputError, match="with block"):
        tw.profile(lambda: (yield))
    inside = tw.profile(layer)
    tw.jit(inside)(X, W)
    with pytest.raises(tw.InputError, match=r"put tw\.profile above"):
        inside.report()


def test_a_report_that_nobody_asked_for_is_printed_at_the_end():
    program = """if True:
        import numpy as np, tilewright as tw
        from tilewright.tuning import machine
        machine.SECONDS = 0.02
        f = tw.profile(tw.jit(lambda x: x + 1))
        f(np.ones(9, "f"))"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert not done.stdout and "map add 9" in done.stderr


def test_a_timeline_has_a_lane_for_each_thread_that_worked(tmp_path):
    compiled = tw.jit(layer)
    result = tw.viz.timeline(compiled, X, W, path=tmp_path / "trace.json")
    np.testing.assert_array_equal(result, compiled(X, W))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    (call,) = (e for e in events if e["name"] == "call")
    # On a busy machine any one thread may get no tile, even the caller's.
    assert {name.split()[0] for name in lanes.values()} == {"calls", "thread"}
    for lane in lanes.keys() - {call["tid"]}:
        own = [e for e in events if e["ph"] == "X" and e["tid"] == lane]
        edges = [call["ts"], *(t for e in own for t in (e["ts"], e["ts"] + e["dur"])), call["dur"]]
        assert all(a <= b + 1e-6 for a, b in pairwise(edges))
    assert any("hidden = x @ w" in e["args"].get("source", "") for e in events)
    with pytest.raises(tw.InputError, match="nothing ran on a GPU"):
        tw.viz.gpu_timeline(compiled, X, W, path=tmp_path / "trace.json")


def test_a_sparse_product_counts_only_what_is_stored():
    pruned = W * (abs(W) > 1)
    packed, left = tw.pack(pruned, sparse=True), scipy.sparse.csr_array(pruned)
    with tw.profile() as run:
        tw.matmul(X, packed)
        tw.matmul(left, W.T[:, :7].copy())
    rows = sorted(run.report().kernels, key=lambda row: row.origin.line)
    names = [f"sparse matmul {shape} float32" for shape in ("96x300x200", "200x7x300")]
    assert [row.name for row in rows] == names
    assert [row.flops for row in rows] == pytest.approx([2 * n * left.nnz for n in (96, 7)])
    assert rows[0].bytes == X.nbytes + packed.nbytes + 4 * 96 * 300


def test_the_first_profile_of_a_warm_function_compiles_nothing():
    script = """
        import numpy as np, tilewright as tw
        function, x = tw.jit(tw.exp), np.ones(64, "f")
        function(x)
        with tw.profile() as run:
            function(x)
        assert not run.latest()[0][0].has_compiled
    """
    run_python(script)
