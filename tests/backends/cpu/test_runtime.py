"""The thread pool, the walker and the object cache, mostly in processes of their own."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import normal, pack, run_python

import tilewright as tw
from tilewright.backends.cpu.isa import PORTABLE, choose_isa
from tilewright.backends.cpu.native import Library

PRELUDE = """
    import os, sys, time
    import numpy as np
    import tilewright as tw
    from support import normal
    x, w = normal(90, 200), normal(200, 200) / 14
    layers = tw.jit(lambda x: tw.softmax(tw.relu(x @ w) @ w) @ w)
"""


def test_results_do_not_depend_on_the_number_of_threads():
    script = (
        PRELUDE
        + """
    import hashlib
    print(*{hashlib.sha256(layers(x)).hexdigest() for _ in range(300)})
    tall, wide = normal(1500, 200), normal(600, 1000)
    few = tw.jit(lambda tall, wide: (tw.sum(tall), tw.sum(tall, 0), wide.T[:1] * 2 @ wide))
    print(*(hashlib.sha256(each).hexdigest() for each in few(tall, wide)))
    """
    )
    assert len({run_python(script, TILEWRIGHT_NUM_THREADS=count) for count in (1, 2, 7, 40)}) == 1


def test_concurrent_callers_from_a_cold_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    multiply = tw.jit(lambda x, w: x @ w, shapes={"x": ["m", "k"], "w": ["k", "n"]})
    operands = [(normal(20 + seed, 70, seed=seed), normal(70, 90, seed=seed)) for seed in range(8)]
    with ThreadPoolExecutor(8) as threads:
        runs = list(threads.map(lambda pair: [multiply(*pair) for _ in range(200)], operands))
    for pair, results in zip(operands, runs, strict=True):
        assert (np.array(results) == multiply(*pair)).all()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_the_pool_follows_the_affinity_mask_and_leaves_it_alone():
    script = (
        PRELUDE
        + """
    from tilewright.backends.cpu.pool import shared_pool
    mask = {max(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, mask)
    assert np.allclose(tw.matmul(x, w), x @ w, atol=1e-4)
    tokens = tw.load(sys.argv[1]).generate([1, 2], max_new_tokens=4).token_ids
    print(tokens, shared_pool().threads, os.sched_getaffinity(0) == mask)
    """
    )
    folder = Path(__file__).parents[2] / "api/version_1"
    tokens = tw.load(folder).generate([1, 2], max_new_tokens=4).token_ids
    assert run_python(script, folder, TILEWRIGHT_NUM_THREADS="") == f"{tokens} 1 True"


@pytest.mark.skipif((sys.platform, os.uname().machine) != ("linux", "x86_64"), reason="seccomp")
def test_small_products_take_no_longer_with_threads_and_make_no_system_call():
    script = """
    import ctypes, os, struct, timeit
    import numpy as np
    import tilewright as tw
    def multiply():
        for a, b, out in operands * 100:
            tw.matmul(a, b, out)
    operands = [tuple(np.ones((3, size, size), "f")) for size in (4, 8, 16, 32)]
    multiply()
    best = (min(timeit.repeat(lambda: tw.matmul(*x), number=10, repeat=500)) for x in operands)
    print(*best, flush=True)
    # From here on, Linux kills this process at any call of this thread's but exit_group.
    steps = (0x20, 0, 0, 0), (0x15, 0, 1, 231), (6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x80000000)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    prctl, program = ctypes.CDLL(None).prctl, struct.pack("HP", 4, ctypes.addressof(code))
    assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, program) == 0
    multiply()
    os._exit(0)
    """
    one, two = (np.float64(run_python(script, TILEWRIGHT_NUM_THREADS=n).split()) for n in (1, 2))
    assert (two < 3 * one).all()  # a busy sibling of the core can halve its speed


@pytest.mark.parametrize("home", [{}, {"HOME": "/"}], ids=["unset", "read-only"])
def test_a_user_without_a_home_compiles_in_memory_after_one_warning(home, tmp_path):
    script = f"""
    import os, warnings
    import numpy as np
    import tilewright as tw
    tw.sqrt(np.zeros(1, "f"))  # imports all, since the other user may not be able to read it
    os.environ.clear()
    os.environ.update({home})
    if os.getuid() == 0:
        os.setuid(54321)
    os.getuid = lambda: 54321
    with warnings.catch_warnings(record=True, action="always") as caught:
        print(tw.exp(np.zeros(1, "f")), tw.abs(np.float32([-2])), len(caught))
    """
    assert run_python(script, TILEWRIGHT_CACHE=tmp_path) == "[1.] [2.] 1"


def test_idle_workers_sleep_and_wake():
    script = (
        PRELUDE
        + """
    expected = layers(x)
    time.sleep(0.5)
    start = time.process_time()
    time.sleep(0.5)
    print(time.process_time() - start < 0.05, (layers(x) == expected).all())
    """
    )
    assert run_python(script, TILEWRIGHT_NUM_THREADS=3) == "True True"


def test_a_forked_child_gets_its_own_pool_while_the_parent_is_busy():
    script = (
        PRELUDE
        + """
    import threading
    expected = layers(x)
    threading.Thread(target=lambda: [layers(x) for _ in iter(int, 1)], daemon=True).start()
    for _ in range(10):
        if not (child := os.fork()):
            os._exit(0 if (layers(x) == expected).all() else 1)
        assert os.waitpid(child, 0)[1] == 0
    print("done")
    """
    )
    assert run_python(script, timeout=60, TILEWRIGHT_NUM_THREADS=2) == "done"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86 flushes")
def test_denormals_are_zero_on_every_thread_and_only_inside_kernels():
    tiny = np.full((400, 400), 1e-40, "f")
    assert not tw.jit(lambda x: x * 1e10)(tiny).any()
    weights = pack(tiny, choose_isa())  # as a model's are
    assert not tw.jit(lambda x: x @ weights)(np.full((400, 400), 1e10, "f")).any()
    assert np.float32(1e-40) * np.float32(1) > 0


def test_object_code_is_reused_and_rebuilt_when_damaged(tmp_path):
    script = (
        PRELUDE
        + """
    from tilewright.backends.cpu import native
    built, build = [], native.compile_object
    native.compile_object = lambda *arguments: built.append(1) or build(*arguments)
    print(layers(x).sum(), len(built))
    """
    )
    first, second = (run_python(script, TILEWRIGHT_CACHE=tmp_path).split() for _ in range(2))
    assert (first[1], second) == ("3", [first[0], "0"])
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        damaged = bytearray(path.read_bytes())
        damaged[len(damaged) // 2 : len(damaged) // 2 + 8] = b"\xcc" * 8
        path.write_bytes(damaged)
    assert run_python(script, TILEWRIGHT_CACHE=tmp_path).split() == first


def test_processes_may_race_on_an_empty_cache(tmp_path):
    script = PRELUDE + "    print(layers(x).sum())"
    with ThreadPoolExecutor(8) as threads:
        assert (
            len(set(threads.map(lambda _: run_python(script, TILEWRIGHT_CACHE=tmp_path), range(8))))
            == 1
        )


def test_an_unresolved_symbol_raises_before_anything_runs():
    def emit(module):
        module.define("entry", "", lambda k: k.call("no_such_function", returns=("int64", 1)))

    with pytest.raises(tw.TilewrightError, match="does not link"):
        Library("unresolved", PORTABLE, ["entry"], emit)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
@pytest.mark.slow
def test_dropped_programs_are_unloaded():
    script = (
        PRELUDE
        + """
    import gc
    def use(first, count):
        for number in range(first, first + count):
            assert tw.jit(lambda x: x + number)(np.zeros(8, "f"))[0] == number
        gc.collect()
        resident = int(open("/proc/self/statm").read().split()[1])
        return len(open("/proc/self/maps").readlines()), resident
    before, after = use(0, 300), use(300, 850)
    print(after[0] - before[0], (after[1] - before[1]) * os.sysconf("SC_PAGESIZE") >> 20)
    """
    )
    mappings, mebibytes = map(int, run_python(script).split())
    assert mappings < 10
    assert mebibytes < 4


def test_a_program_can_be_collected_before_a_traceback_that_holds_its_entry():
    script = """
    import gc
    import numpy as np
    import tilewright as tw
    def fail():
        gather, table = tw.jit(lambda table, ids: table[ids]), np.ones((3, 2), "f")
        gather(table, np.int32([0]))
        try:
            gather(table, np.int32([9]))
        except IndexError as error:
            cycle = error
    gc.disable()
    for _ in range(20):
        fail()
    gc.collect()
    """
    # With these, glibc overwrites all memory that is freed.
    tunables = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    run_python(script, MALLOC_PERTURB_=255, GLIBC_TUNABLES=tunables)
