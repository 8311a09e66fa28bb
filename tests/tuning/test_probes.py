import math
import os
import socket

import pytest

from tilewright import InputError
from tilewright.hardware.description import Cache
from tilewright.hardware.resources import reported_caches
from tilewright.profiling.probe import compared
from tilewright.tuning import machine
from tilewright.tuning.probes import arithmetic, latency, system

KIB, MIB = 1 << 10, 1 << 20
ZEN = [Cache("L1", 32 * KIB, 0), Cache("L2", 512 * KIB, 0), Cache("L3", 32 * MIB, 0)]


def test_the_limits_are_those_of_some_real_machine(isa):
    measured = machine.measure()
    # A kernel that the compiler had optimised away would beat any hardware.
    most = {"float64": 2.5e11, "float32": 5e11, "bfloat16": 1e12, "int16": 1e12, "int8": 2e12}
    for kind, rate in measured.rates.items():
        assert 1e8 < rate < most[kind] * measured.threads
    for stair in measured.stairs:
        assert all(1e8 < rate < 1e12 * measured.threads for rate in stair[1:])
    assert all(0 < each <= 1 for each in (*measured.usual.rates.values(), measured.usual.memory))
    assert machine.remembered() == measured or measured.was_busy


@pytest.mark.parametrize("isa", ["amx"], indirect=True)
def test_tiles_have_peaks_of_their_own(isa, monkeypatch):
    monkeypatch.setattr(arithmetic, "CALLS", 1)
    assert arithmetic.kinds()[-2:] == ["bfloat16 in AMX", "int8 in AMX"]
    for kind in arithmetic.kinds()[-2:]:
        assert 0 < arithmetic.rate(kind, 0.01) < 1e13 * os.cpu_count()


def curve(sizes, nanoseconds, disturbed=()):
    """Random loads, where a cache holds as much of the working set as it can."""
    points = []
    for step in range(35):
        size = round(4 * KIB * 2 ** (step / 2))
        hits = [0, *(min(each / size, 1) ** 2 for each in sizes), 1]
        time = sum((b - a) * n for a, b, n in zip(hits, hits[1:], nanoseconds, strict=False))
        points.append(latency.Point(size, 1e-9 * time * (3 if step in disturbed else 1)))
    return points


@pytest.mark.parametrize("disturbed", [(), (2, 12, 13, 20)])
@pytest.mark.parametrize(
    "sizes, nanoseconds",
    [
        ((32 * KIB, 512 * KIB, 32 * MIB), (1.5, 4, 15, 120)),
        ((48 * KIB, 2 * MIB, 60 * MIB), (1.6, 5, 33, 130)),
        ((128 * KIB, 16 * MIB), (1, 5.5, 100)),
    ],
)
def test_the_steps_of_latency_give_the_caches(sizes, nanoseconds, disturbed):
    *caches, memory = latency.levels(curve(sizes, nanoseconds, disturbed))
    assert memory.size is None
    for level, size in zip(caches, sizes, strict=True):
        assert abs(math.log2(level.size / size)) < 0.6


def test_a_cache_that_is_not_as_reported_gets_a_reason():
    def reasons(*sizes, reach=512 * MIB):
        levels = latency.levels(curve(sizes, (1.5, 4, 15, 120)[-1 - len(sizes) :]))
        return [cache.discrepancy for cache in compared(levels, ZEN, reach)]

    assert reasons(32 * KIB, 512 * KIB, 32 * MIB) == ["", "", ""]
    assert "only a part" in reasons(32 * KIB, 512 * KIB, 8 * MIB)[2]
    assert "no step" in reasons(32 * KIB, 512 * KIB)[2]
    assert "too small" in reasons(32 * KIB, 512 * KIB, reach=32 * MIB)[2]
    levels = latency.levels(curve([32 * KIB], (1, 100)))
    assert [cache.name for cache in compared(levels, [], 512 * MIB)] == ["L1"]


def test_shared_caches_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    for cpu in range(4):
        core = f"{cpu % 2},{cpu % 2 + 2}"
        rows = [(1, "Data", 48, core), (1, "Instruction", 32, core), (3, "Unified", 8192, "0-3")]
        for index, (level, kind, size, shared) in enumerate(rows):
            folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/cache/index{index}"
            folder.mkdir(parents=True)
            files = {"level": level, "type": kind, "size": f"{size}K", "shared_cpu_list": shared}
            for name, text in files.items():
                (folder / name).write_text(f"{text}\n")
    assert reported_caches(2, tmp_path) == (("L1", 48 * KIB, 96 * KIB), ("L3", 8 * MIB, 8 * MIB))
    assert reported_caches(2, tmp_path / "none") == ()


def test_the_scratch_file_is_gone_even_after_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "FILE_BYTES", 2 * MIB)
    assert system.disk(tmp_path, 0.01).sequential > 0
    monkeypatch.setattr(os, "pread", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        system.disk(tmp_path, 0.01)
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="no folder"):
        system.disk(tmp_path / "none", 0.01)


@pytest.mark.parametrize("protocol", ["TCP", "UDP"])
def test_round_trips_stay_on_loopback(protocol, monkeypatch):
    bound, bind = [], socket.socket.bind
    monkeypatch.setattr(socket.socket, "bind", lambda s, to: (bound.append(to[0]), bind(s, to)))
    assert system.round_trip(protocol, 0.01) > 0
    assert set(bound) == {"127.0.0.1"}
