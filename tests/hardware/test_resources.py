import os
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright.errors import InputError
from tilewright.hardware.memory import lazy_zeros
from tilewright.hardware.resources import available_memory, thread_count

GIB = 1 << 30
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "proc/self/mountinfo": "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
}
# Docker without a cgroup namespace: the container's own group is the root of each mount.
V1 = {
    "proc/self/cgroup": "5:cpuset:/other\n4:memory:/docker/c1/app\n3:cpu,cpuacct:/docker/c1/app\n",
    "proc/self/mountinfo": (
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        "31 30 0:27 /docker/c1 /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "32 30 0:28 /docker/c1 /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    ),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Make a file tree for 64 GiB of free memory and `cores`, each a tuple of its CPUs."""
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)

    def make(version=V2, cgroup=None, cores=tuple((n,) for n in range(64)), allowed=None):
        files = version | {"proc/meminfo": f"MemFree: 9 kB\nMemAvailable:   {64 << 20} kB\n"}
        files |= {f"sys/fs/cgroup/{name}": text for name, text in (cgroup or {}).items()}
        for core in cores:
            for cpu in core:
                name = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
                files[name] = ",".join(map(str, core))
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        mask = set(allowed or (cpu for core in cores for cpu in core))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: mask, raising=False)
        return tmp_path

    return make


def v1_quota(group, quota):
    folder = f"cpu,cpuacct/{group}"
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("version", "cgroup", "threads"),
    [
        (V2, {"pod/app/cpu.max": "100000 100000"}, 1),
        (V2, {"pod/app/cpu.max": "max 100000"}, 64),
        (V2, {"pod/app/cpu.max": "10000 100000"}, 1),
        (V2, {"pod/app/cpu.max": "125000 50000"}, 2),
        (V2, {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "300000 100000"}, 3),
        (V2, {"cpu.max": "400000 100000", "pod/other/cpu.max": "100000 100000"}, 4),
        (V1, v1_quota("app", 100000), 1),
        (V1, v1_quota("app", -1), 64),
        (V1, v1_quota("app", -1) | v1_quota(".", 600000), 6),
    ],
)
def test_the_tightest_cgroup_quota_caps_threads(machine, version, cgroup, threads):
    assert thread_count(machine(version, cgroup)) == threads


@pytest.mark.parametrize(
    ("cores", "allowed", "threads"),
    [
        ([(n,) for n in range(8 + 12)], None, 20),
        ([(2 * n, 2 * n + 1) for n in range(8)] + [(n,) for n in range(16, 28)], None, 20),
        ([(n, n + 4) for n in range(4)], None, 4),
        ([(n, n + 4) for n in range(4)], {0, 4}, 1),
        ([(n, n + 4) for n in range(4)], {5, 6}, 2),
        ([], {0, 1, 2}, 3),
    ],
    ids=["hybrid", "hybrid with SMT", "SMT", "one core", "second siblings", "no topology"],
)
def test_one_thread_for_each_allowed_physical_core(machine, cores, allowed, threads):
    assert thread_count(machine(cores=cores, allowed=allowed)) == threads


@linux_only
def test_a_real_affinity_mask(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(mask)})
    try:
        assert thread_count() == 1
    finally:
        os.sched_setaffinity(0, mask)


def test_the_setting_overrides_a_quota(machine, monkeypatch):
    root = machine(cgroup={"cpu.max": "100000 100000"})
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "7")
    assert thread_count(root) == 7


@pytest.mark.parametrize("setting", ["0", "-1", "1025", "two", "1.5", "²"])
def test_a_bad_setting_is_named(monkeypatch, setting):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", setting)
    with pytest.raises(InputError, match=f"TILEWRIGHT_NUM_THREADS .* 1 to 1024, not '{setting}'"):
        thread_count()


def v2_memory(group, limit, used, cached=0, high="max"):
    stat = f"anon 1\nfile {used}\nactive_file {cached // 2}\ninactive_file {cached // 2}"
    files = {"max": limit, "high": high, "current": used, "stat": stat}
    return {f"{group}/memory.{name}": text for name, text in files.items()}


def v1_memory(limit, inherited, used, cached):
    stat = f"hierarchical_memory_limit {inherited}\ntotal_inactive_file {cached}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"memory/app/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("version", "cgroup", "gib"),
    [
        (V2, v2_memory("pod/app", "max", GIB), 64),
        (V2, v2_memory("pod/app", 100 * GIB, GIB), 64),
        (V2, v2_memory("pod/app", 8 * GIB, 7 * GIB, cached=4 * GIB), 5),
        (V2, v2_memory("pod/app", 8 * GIB, GIB, high=4 * GIB), 3),
        (V2, v2_memory("pod/app", 8 * GIB, GIB) | v2_memory("pod", 16 * GIB, 14 * GIB), 2),
        (V2, v2_memory("pod/app", GIB, 2 * GIB), 0),
        (V1, v1_memory(2**63 - 4096, 2**63 - 4096, GIB, 0), 64),
        (V1, v1_memory(8 * GIB, 8 * GIB, 7 * GIB, 4 * GIB), 5),
        (V1, v1_memory(2**63 - 4096, 4 * GIB, GIB, 0), 3),
    ],
)
def test_memory_is_the_tightest_limit_less_unreclaimable_use(machine, version, cgroup, gib):
    assert available_memory(machine(version, cgroup)) == gib * GIB


def test_a_system_without_proc_still_answers(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert thread_count(tmp_path) == os.cpu_count()
    assert available_memory(tmp_path) >= available_memory() > 0


@pytest.mark.parametrize(("nbytes", "alignment"), [(0, 1), (5, 4096), ((2 << 20) + 1, 2 << 20)])
def test_lazy_zeros_are_aligned_and_writable(nbytes, alignment):
    array = lazy_zeros(nbytes)
    assert (array.shape, array.dtype, array.any()) == ((nbytes,), "uint8", False)
    assert array.ctypes.data % alignment == 0
    array[:] = 1


@linux_only
def test_lazy_zeros_cost_only_what_is_touched_and_are_freed_with_the_last_view():
    def mapped_and_resident():
        pages = Path("/proc/self/statm").read_text().split()[:2]
        return [int(count) * os.sysconf("SC_PAGE_SIZE") for count in pages]

    mapped, resident = mapped_and_resident()
    view = lazy_zeros(1024 * GIB, huge_pages=False)[:: 4 * GIB]
    view[:] = 1
    assert mapped_and_resident()[0] - mapped > 1023 * GIB
    assert mapped_and_resident()[1] - resident < 32 << 20
    del view
    assert mapped_and_resident()[0] - mapped < GIB


def test_a_forked_child_does_not_write_to_its_parents_zeros():
    code = """
import os
from tilewright.hardware.memory import lazy_zeros
array = lazy_zeros(10)
if os.fork() == 0:
    array[0] = 1
    os._exit(0)
print(os.wait()[1], array[0])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0 0\n"
