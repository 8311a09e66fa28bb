"""How many threads to use: `hardware.resources.thread_count`, for a process without Python."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.backends.cpu.builder import Argument, Builder
from tilewright.backends.cpu.values import Pointer, Value, maximum, minimum
from tilewright.hardware.resources import MAX_THREADS
from tilewright.interop.clib import libc
from tilewright.interop.clib.libc import LINE_BYTES

_MAX_CPUS = 8192  # the most that Linux can be built for


def thread_count(k: Builder, root: str = "") -> Value:
    """TILEWRIGHT_NUM_THREADS, or else the physical cores that affinity and cgroup quotas allow."""
    setting, end = libc.setting(k, "TILEWRIGHT_NUM_THREADS"), k.stack("int64", 1)
    with k.when(~setting[0].equals(0)):
        count = libc.call(k, "strtol", setting, end, 10)
        is_number = k.pointer(end[0], "int8")[0].equals(0)
        k.return_if(is_number & (count >= 1) & (count <= MAX_THREADS), count)
        rule = f"it must be a whole number from 1 to {MAX_THREADS}"
        libc.complain(k, f"ignoring TILEWRIGHT_NUM_THREADS='%s': {rule}", setting)
    allowed = k.variable(minimum(k.outline(_physical_cores, root), MAX_THREADS))
    with _cgroups(k, root) as group:
        allowed.value = minimum(allowed.value, k.outline(_quota, group))
    threads: Value = maximum(allowed.value, 1)
    return threads


def _physical_cores(k: Builder, root: str) -> Value:
    """A core goes by the first of its hardware threads: hybrid CPUs have SMT on only some."""
    allowed, seen = k.stack("int8", _MAX_CPUS // 8), k.stack("int8", _MAX_CPUS)
    allowed.clear(_MAX_CPUS // 8)
    seen.clear(_MAX_CPUS)
    libc.call(k, "sched_getaffinity", 0, _MAX_CPUS // 8, allowed)
    count = k.variable(0)
    with k.loop(0, _MAX_CPUS) as cpu, k.when(allowed[cpu // 8].astype("int64") >> cpu % 8 & 1 > 0):
        siblings = "%s/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list"
        core = _number(k, libc.formatted(k, siblings, root, cpu), "%ld", cpu) % _MAX_CPUS
        count.value += seen[core].equals(0).astype("int64")
        seen[core] = 1
    return count.value


def _quota(k: Builder, group: Pointer) -> Value:
    """In whole cores, rounded down. No quota reads "max" or "-1"."""

    def read(version_1: str, version_2: str) -> Value:
        old = _number(k, libc.formatted(k, f"%s/{version_1}", group), "%ld", k.value(0))
        return _number(k, libc.formatted(k, "%s/cpu.max", group), version_2, old)

    quota, period = read("cpu.cfs_quota_us", "%ld"), read("cpu.cfs_period_us", "%*s %ld")
    return ((quota > 0) & (period > 0)).select(quota // maximum(period, 1), MAX_THREADS)


@contextmanager
def _cgroups(k: Builder, root: str) -> Iterator[Pointer]:
    """A loop over the folders of this process's CPU cgroup and of its visible ancestors."""
    subtree, mount_point, kind, options = (k.stack("int8", LINE_BYTES) for _ in range(4))
    with libc.lines(k, libc.formatted(k, "%s/proc/self/mountinfo", root)) as line:
        filesystem = libc.call(k, "strstr", line, " - cgroup")
        with (
            k.when(~filesystem.equals(0)),
            k.when(libc.scan(k, filesystem, " - %s %*s %s", kind, options)),
            k.when(libc.scan(k, line, "%*s %*s %*s %s %s", subtree, mount_point)),
        ):
            is_version_2 = libc.call_int(k, "strcmp", kind, "cgroup2").equals(0)
            with k.when(is_version_2 | _lists_cpu(k, options)):
                inner = _within(k, _membership(k, root, is_version_2), subtree)
                with k.repeat() as leave_if:
                    yield libc.formatted(k, "%s%s/%s", root, mount_point, inner)
                    leave_if(inner[0].equals(0))
                    slash = libc.call(k, "strrchr", inner, ord("/"))
                    k.pointer(slash.equals(0).select(inner.address, slash), "int8")[0] = 0


def _membership(k: Builder, root: str, is_version_2: Value) -> Pointer:
    """The path of this process's CPU cgroup in one version's hierarchy."""
    own, controllers = libc.formatted(k, "/"), k.stack("int8", LINE_BYTES)
    with libc.lines(k, libc.formatted(k, "%s/proc/self/cgroup", root)) as line:
        is_version_1 = libc.scan(k, line, "%*d:%[^:]", controllers)
        with k.when(is_version_2):
            libc.scan(k, line, "%*d::%[^\n]", own)
        with k.when(is_version_1 & ~is_version_2), k.when(_lists_cpu(k, controllers)):
            libc.scan(k, line, "%*d:%*[^:]:%[^\n]", own)
    return own


def _within(k: Builder, path: Pointer, subtree: Pointer) -> Pointer:
    """A container mounts only its own part of the hierarchy. A path outside that becomes empty."""
    length = libc.call(k, "strlen", subtree)
    is_inside = libc.call_int(k, "strncmp", path, subtree, length).equals(0)
    return path + is_inside.select(length, libc.call(k, "strlen", path))


def _lists_cpu(k: Builder, names: Argument) -> Value:
    return ~libc.call(k, "strstr", libc.formatted(k, ",%s,", names), ",cpu,").equals(0)


def _number(k: Builder, path: Pointer, template: str, default: Value) -> Value:
    """From a kernel file. Which ones exist depends on the kernel and the container."""
    number = k.stack("int64", 1)
    number[0] = default
    with libc.lines(k, path) as line:
        libc.scan(k, line, template, number)
    return number[0]
