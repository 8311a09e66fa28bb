"""The library inside a program: its choice of instruction set, its threads and its memory."""

import ctypes
import os
import signal
from functools import partial

import pytest
from c_library import Exported, run
from support import require_tool

from tilewright.backends.cpu.isa import HOST, PORTABLE, allowed, choose_isa
from tilewright.backends.cpu.native import Library
from tilewright.hardware import processor
from tilewright.hardware.resources import thread_count
from tilewright.interop.clib import cores, detect
from tilewright.interop.clib.export import export_blas, instruction_sets

x86_only = pytest.mark.skipif(HOST != "x86_64", reason="needs x86-64")


@pytest.fixture(scope="module")
def check(exported, tmp_path_factory):
    return exported.build("check.c", tmp_path_factory.mktemp("check"))


@pytest.fixture(scope="module")
def process(exported, tmp_path_factory):
    return exported.build("process.c", tmp_path_factory.mktemp("process"))


def evaluate(body):
    """What a function of the builder returns in this process."""
    library = Library(None, PORTABLE, ["entry"], lambda module: module.define("entry", "", body))
    return ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("entry"))()


@pytest.mark.parametrize("ceiling", [*(isa.name for isa in allowed("")), "", " AVX2 "])
def test_the_defaults_are_python_s(check, monkeypatch, ceiling):
    monkeypatch.setenv("TILEWRIGHT_ISA", ceiling)
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)
    done = run(check, TILEWRIGHT_ISA=ceiling)
    assert (done.stdout, done.stderr) == (f"{choose_isa().name} {thread_count()}\n", "")


def test_amx_as_a_ceiling_allows_all_the_rest(check):
    expected = run(check, TILEWRIGHT_ISA="avx512bf16").stdout
    assert run(check, TILEWRIGHT_ISA="amx").stdout == expected


@x86_only
@pytest.mark.parametrize(
    ("cpu", "isa"),
    [
        ("Nehalem", "portable"),
        ("Haswell", "avx2"),
        ("Haswell,-fma", "portable"),
        ("Haswell,-xsave", "portable"),  # cpuid offers AVX2, but nothing would save its registers
        ("Haswell,level=6", "portable"),
    ],
)
def test_older_processors(check, cpu, isa):
    assert run("qemu-x86_64", "-cpu", cpu, check).stdout.split()[0] == isa


@x86_only
def test_cpuid_is_read_as_llvm_reads_it():
    names = sorted({name for isa in instruction_sets("x86_64") for name in isa.features})

    def flags(k):
        answers = (detect.has_feature(k, name).astype("int64") for name in names)
        return sum(answer << bit for bit, answer in enumerate(answers))

    bits = evaluate(flags)
    found = {name for bit, name in enumerate(names) if bits >> bit & 1}
    assert found == processor.features() & set(names)


@x86_only
@pytest.mark.slow
def test_a_cross_compiler_gives_a_library_for_arm(tmp_path, monkeypatch):
    compiler = require_tool("aarch64-linux-gnu-gcc")
    monkeypatch.setenv("CC", compiler)
    export_blas(tmp_path)
    check = Exported(tmp_path).build("check.c", tmp_path, compiler=compiler)
    for cpu, isa in [("cortex-a53", "portable"), ("neoverse-n1", "neon")]:
        done = run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu, check)
        assert done.stdout.split()[0] == isa


@pytest.mark.parametrize(
    "setting",
    [{"TILEWRIGHT_ISA": "sse"}, *({"TILEWRIGHT_NUM_THREADS": n} for n in ("0", "2 x", "1025"))],
    ids=str,
)
def test_a_bad_setting_is_reported_and_ignored(check, setting):
    ((name, value),), done = setting.items(), run(check, **setting)
    assert done.stdout == run(check).stdout
    assert done.stderr.startswith(f"tilewright: ignoring {name}='{value}': ")
    assert done.stderr.count("\n") == 1


def test_affinity_limits_the_threads(check):
    assert run("taskset", "-c", max(os.sched_getaffinity(0)), check).stdout.split()[1] == "1"


VERSION_2 = "0::/pod/app", "30 24 0:26 / /groups rw shared:4 - cgroup2 cgroup2 rw"
# Docker without a cgroup namespace: the container's own group is the root of each mount.
VERSION_1 = (
    "5:cpuset:/docker/c1/other\n3:cpu,cpuacct:/docker/c1/app\n0::/",
    "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
    "31 30 0:27 /docker/c1 /groups ro - cgroup cgroup rw,cpu,cpuacct",
)


def version_1_quota(group, quota):
    return {f"groups/{group}/cpu.cfs_quota_us": quota, f"groups/{group}/cpu.cfs_period_us": 1000}


@pytest.mark.parametrize(
    ("version", "files", "is_limited"),
    [
        (VERSION_2, {}, False),
        (VERSION_2, {"groups/pod/app/cpu.max": "max 1000"}, False),
        (VERSION_2, {"groups/pod/app/cpu.max": "1999 1000"}, True),
        (VERSION_2, {"groups/pod/app/cpu.max": "9000 1000", "groups/pod/cpu.max": "5 1000"}, True),
        (VERSION_2, {"groups/cpu.max": "1000 1000"}, True),
        (VERSION_2, {"groups/pod/other/cpu.max": "1000 1000"}, False),
        (VERSION_1, version_1_quota("app", 1000), True),
        (VERSION_1, version_1_quota("app", -1) | version_1_quota("other", 1000), False),
        (VERSION_1, version_1_quota("app", -1) | version_1_quota(".", 1000), True),
        (
            VERSION_2,
            {
                f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": "0-8191"
                for cpu in range(os.cpu_count())
            },
            True,
        ),
    ],
)
def test_quotas_and_siblings_count_as_in_python(tmp_path, monkeypatch, version, files, is_limited):
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)
    own = {"proc/self/cgroup": version[0], "proc/self/mountinfo": version[1]}
    for name, text in (own | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    threads = evaluate(partial(cores.thread_count, root=str(tmp_path)))
    assert threads == thread_count(tmp_path) == (1 if is_limited else len(os.sched_getaffinity(0)))


@pytest.mark.parametrize(
    "scenario", ["lazy", "settings", "small stack", "callers", "forks", "starved"]
)
def test_threads_forks_and_memory(process, scenario):
    run(process, scenario, TILEWRIGHT_NUM_THREADS=" 3 ")


def test_blas_aborts_rather_than_return_a_wrong_result(process):
    done = run(process, "starved blas", status=-signal.SIGABRT)
    assert done.stderr == "tilewright: cblas_sgemm ran out of memory\n"


def test_dlclose_leaves_the_workers_their_code(exported, tmp_path):
    program = exported.build("unload.c", tmp_path, link=False)
    run(program, exported.path, TILEWRIGHT_NUM_THREADS=2)
