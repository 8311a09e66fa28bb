"""Other libraries' arrays, threads, and calls that are wrong."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from matrices import assert_product, values
from support import run_python

import tilewright as tw
from tilewright.blas import foreign, kernels, plan

A, B = values((3, 4), "f"), values((4, 2), "f")
BYTES = A.astype("int8"), B.astype("int8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: tw.matmul(A, np.ones((5, 2), "f")),
            r"matmul: inner sizes differ: a is \(3, 4\), b is \(5, 2\)",
        ),
        (lambda: tw.matmul(B, tw.pack(B)), "inner sizes differ"),
        (
            lambda: tw.matmul(np.ones((2, 3, 4), "f"), np.ones((3, 4, 2), "f")),
            "batches do not broadcast",
        ),
        (lambda: tw.matmul(np.ones((), "f"), B), "a scalar is not a matrix"),
        (lambda: tw.matmul(A.astype(int), B), "a has the type int64, which is not one of float64"),
        (lambda: tw.matmul(A, B.astype("F")), "b has the type complex64"),
        (lambda: tw.matmul(A, None), "b has the type object"),
        (lambda: tw.matmul([[1.0], []], B), "a is not an array"),
        (lambda: tw.matmul(np.ma.masked_less(A, 0), B), "a is a masked array"),
        (lambda: tw.matmul(tw.pack(A), B), "only be the right operand"),
        (
            lambda: tw.matmul(A, B, np.empty((2, 3), "f")),
            r"out is \(2, 3\), but the result is \(3, 2\)",
        ),
        (lambda: tw.matmul(A, B, np.empty((1, 3, 2), "f")), r"out is \(1, 3, 2\)"),
        (lambda: tw.matmul(A, B, np.broadcast_to(np.float32(0), (3, 2))), "out is read-only"),
        (lambda: tw.matmul(A, B, np.empty((3, 2), "i")), "out has the type int32"),
        (lambda: tw.matmul(A, B, [[0, 0]] * 3), "out must be a NumPy array"),
        (
            lambda: tw.matmul(A, B, bias=np.ones(3, "f")),
            r"bias is \(3,\), which does not broadcast",
        ),
        (lambda: tw.matmul(A, B, bias=np.ones(2, "F")), "a bias of the type complex64"),
        (lambda: tw.matmul(*BYTES, bias=np.ones(2)), "does not suit sums in int32"),
        (lambda: tw.matmul(*BYTES, activation="gelu"), "the only activation for integer"),
        (lambda: tw.matmul(A, B, activation="swish"), "activation is 'swish', but must be 'relu'"),
        (
            lambda: tw.matmul(A, B, activation=lambda x: tw.astype(x, "int8")),
            "element-wise arithmetic",
        ),
        (lambda: tw.matmul(A, B, precision="int4"), "precision is 'int4', but must be None"),
        (lambda: tw.matmul(A, B, precision=["int8"]), "but must be None"),
        (
            lambda: tw.matmul(A, B, algorithm="best"),
            "algorithm is 'best', but must be None, 'fast'",
        ),
        (lambda: tw.matmul(A, tw.pack(B), precision="int8"), "b was packed with None"),
        (
            lambda: tw.matmul(A.astype("d"), tw.pack(B)),
            "a is float64, but b was packed from float32",
        ),
        (lambda: tw.matmul(A, tw.pack(BYTES[1])), "packed for exact products"),
        (lambda: tw.matmul(torch.ones(3, 4, requires_grad=True), B), "requires a gradient"),
        (
            lambda: tw.matmul(torch.ones(3, 4, device="meta"), B),
            "different devices: a is on meta, b is on cpu",
        ),
        (lambda: tw.matmul(A, B, activation=np.tanh), "activation cannot be traced"),
        (lambda: tw.matmul(sp.csr_array(A), tw.pack(B)), "b must be a plain array"),
        (lambda: tw.grouped_matmul(sp.csr_array(A), B[None], [3]), "takes dense operands"),
        (lambda: tw.grouped_matmul(A.astype(int), B[None], [3]), "x has the type int64"),
        (lambda: tw.gemm(A, B, np.empty((3, 2), "f"), alpha="2"), "alpha and beta must be real"),
        (lambda: tw.pack(B, tw.blas.Format("int4")), "a format's dtype is one of"),
        (lambda: tw.pack(B[0]), "must be a matrix"),
        (lambda: tw.gemm(*BYTES, np.empty((3, 2), "i")), "gemm: takes floats"),
        (lambda: tw.gemm(A, B, np.empty((3, 3), "f")), r"gemm: c is \(3, 3\)"),
        (lambda: tw.gemm(A, B, np.empty((3, 2), "f"), alpha=1j), "alpha and beta must be real"),
        (lambda: tw.gemm(A, B, np.empty((3, 2), "f"), alpha=None), "alpha and beta must be real"),
        (lambda: tw.grouped_matmul(A, B, [3]), r"takes \[rows, K\] or .*, and \[groups, K, N\]"),
        (lambda: tw.grouped_matmul(A, B[None], [2]), "adds up to 2, but x has 3 rows"),
        (lambda: tw.grouped_matmul(A, np.stack([B, B]), [4, -1]), "the negative size -1"),
        (lambda: tw.grouped_matmul(A, B[None], [1.5, 1.5]), "must be 1 integers"),
    ],
)
def test_errors_name_the_cause(call, message):
    # Earlier calls leave shortcuts to the kernels, which must decline what is wrong.
    for operands in [(A, B), (A, B), (A, B, A @ B), (A, tw.pack(B)), BYTES]:
        tw.matmul(*operands)
    tw.gemm(A, B, A @ B)
    with pytest.raises(tw.InputError, match=message):
        call()


def test_an_algorithm_that_cannot_run_leaves_the_choice_to_the_cost_model():
    assert plan(A, tw.pack(B), algorithm="direct") == plan(A, tw.pack(B))


def test_packed_matrices_stand_on_the_right_of_the_operator():
    for packed in (tw.pack(B), tw.pack(B, sparse=True)):
        assert_product(A @ packed, A, B)


def test_operands_as_people_have_them():
    tw.matmul(A, B)
    for a in (pickle.loads(pickle.dumps(A)), A.astype(">f4"), A.view(np.recarray)):
        assert_product(tw.matmul(a, B), A, B)
    assert_product(tw.matmul(A.tolist(), B.tolist()), A, B)
    assert_product(tw.matmul(A, B, bias=2), A, B, 2)
    assert type(tw.matmul(A[0], B[:, 0])) is np.float32


def test_a_packed_matrix_copies_but_does_not_pickle():
    w = tw.pack(B)
    assert_product(A @ copy.deepcopy(w), A, B)
    with pytest.raises(TypeError, match="suits only this processor"):
        pickle.dumps(w)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_pytorch_tensors_go_in_and_come_out(dtype):
    a, b = (torch.from_numpy(values(s, "int8") // 32).to(dtype) for s in [(5, 7), (9, 7)])
    assert foreign.to_numpy("a", a).ctypes.data == a.data_ptr()
    expected = a.double() @ b.T.double()
    for right in (b.T, tw.pack(b.T)):
        result = tw.matmul(a, right)
        assert result.dtype == (torch.int32 if dtype is torch.int8 else dtype)
        assert torch.equal(result.double(), expected)
    out = torch.empty_like(result)
    assert tw.matmul(a, b.T, out) is out
    assert torch.equal(out, result)


def test_pytorch_sees_that_a_saved_tensor_was_overwritten():
    weight, saved = torch.nn.Parameter(torch.ones(3, 2)), torch.ones(3, 2)
    loss = (weight * saved).sum()
    tw.matmul(A, B, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.no_grad():
        assert tw.matmul(weight.T, tw.pack(weight)).tolist() == [[3, 3], [3, 3]]


def test_jax_arrays_go_in_and_come_out():
    script = """
        import jax, jax.numpy as jnp, numpy as np, tilewright as tw
        from tilewright.blas import foreign
        for dtype in (jnp.float32, jnp.bfloat16):
            a, b = jnp.arange(12, dtype=dtype).reshape(3, 4), jnp.ones((4, 2), dtype)
            result = tw.matmul(a, b)
            assert isinstance(result, jax.Array) and result.dtype == dtype
            assert (result == a @ b).all()
            assert foreign.to_numpy("a", a).ctypes.data == a.unsafe_buffer_pointer()
        memory = foreign.empty((40, 40), "float32", a)
        print(foreign.like(memory, a).unsafe_buffer_pointer() == memory.ctypes.data)
    """
    assert run_python(script, JAX_PLATFORMS="cpu") == "True"


def test_concurrent_callers_from_a_cold_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    kernels.forget()
    # Some run on their own thread, with their own scratch memory, and some share the pool.
    pairs = [
        (values((90, 9 + 30 * seed), "f", seed).T, values((90, 70), "f", seed)) for seed in range(8)
    ]
    with ThreadPoolExecutor(8) as threads:
        runs = list(threads.map(lambda pair: [tw.matmul(*pair) for _ in range(200)], pairs))
    for pair, results in zip(pairs, runs, strict=True):
        assert_product(results[0], *pair)
        assert (np.array(results) == tw.matmul(*pair)).all()


def test_the_gil_is_released():
    a, ran = values((1500, 1500), "f"), []
    out = tw.matmul(a, a, np.empty_like(a))
    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread runs only if this one lets go
    try:
        thread.start()
        go.set()
        tw.matmul(a, a, out)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_references_are_neither_leaked_nor_lost():
    out = tw.matmul(A, B, tw.matmul(A, B))
    square = values((4, 4), "f") / 9
    calls = [(A, B, out), (A, B), (A, B, out[::-1]), (A[0], B[:, 0]), (square, square, square)]
    watched = A, B, out, A.dtype
    for operands in calls:
        tw.matmul(*operands)
    before, nones = list(map(sys.getrefcount, watched)), sys.getrefcount(None)
    for _ in range(1000):
        for operands in calls:  # the kernel declines the last, and returns None
            tw.matmul(*operands)
    assert list(map(sys.getrefcount, watched)) == before
    assert abs(sys.getrefcount(None) - nones) < 500


def test_any_number_of_threads_and_a_forked_child():
    script = """
        import hashlib, os, tilewright as tw
        from matrices import assert_product, values
        a, b = values((333, 700), "f"), values((700, 555), "f")
        w = tw.pack(b)
        for left in (a, a[:3], a.reshape(9, 37, 700)[:, :30]):
            assert_product(tw.matmul(left, b), left, b)
        if not (child := os.fork()):
            assert_product(tw.matmul(a, b), a, b)
            os._exit(0)
        print(os.waitpid(child, 0)[1], hashlib.sha256(a @ w).hexdigest())
    """
    (output,) = {run_python(script, TILEWRIGHT_NUM_THREADS=count) for count in (1, 3, 12)}
    assert output.startswith("0 ")


def test_one_busy_expert_among_many_gets_all_the_threads():
    script = """
        import numpy as np, tilewright as tw
        from tilewright.blas.dense import Product
        run = Product.run

        def planned(self, out, bias, options):
            options["only_plan"] = 1
            run(self, out, bias, options)
            print(2048 // options["job"]["settings"]["tile_columns"] >= 8)

        Product.run = planned
        tw.grouped_matmul(np.ones((1, 2048), "f"), np.empty((16, 2048, 2048), "f"), [0] * 15 + [1])
    """
    assert run_python(script, TILEWRIGHT_NUM_THREADS=8) == "True"


def test_running_out_of_memory_raises():
    script = """
        import resource, numpy as np, pytest, tilewright as tw
        from tilewright.hardware.resources import _table, Path
        a, out = np.ones((2000, 2000), "e"), np.empty((2000, 2000), "e")
        huge = np.broadcast_to(a[0, 0], (1, 1 << 28, 1))
        tw.matmul(a[:9], a[:, :9]), tw.matmul(a[:9], a[:, :9], out[:9, :9])
        used = _table(Path("/proc/self/status"))["VmSize:"] << 10
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 20), resource.RLIM_INFINITY))
        for operands in [(huge, huge.mT), (a, a, out)]:  # for the result, and for scratch memory
            with pytest.raises(MemoryError):
                tw.matmul(*operands)
        with pytest.raises(MemoryError):
            tw.pack(a)
        resource.setrlimit(resource.RLIMIT_AS, [resource.RLIM_INFINITY] * 2)
        print(int(tw.matmul(a, a, out)[-1, -1]))
    """
    returning = {"MALLOC_TRIM_THRESHOLD_": 0, "MALLOC_MMAP_THRESHOLD_": 65536}  # what is freed
    assert run_python(script, TILEWRIGHT_NUM_THREADS=1, **returning) == "2000"


def test_forking_while_another_thread_compiles():
    script = """
        import os, signal, threading, time, numpy as np, tilewright as tw
        a = np.ones((8, 8), "f")
        tw.matmul(a, a)

        def compile_forever():
            for number in range(10**6):
                tw.jit(lambda x: tw.exp(x @ x) + number)(a)

        threading.Thread(target=compile_forever, daemon=True).start()
        for _ in range(12):
            time.sleep(0.03)
            if not (child := os.fork()):
                signal.alarm(30)
                os._exit(int(tw.matmul(a, a)[0, 0]))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 8
        os._exit(0)
    """
    run_python(script, timeout=60)
