import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tilewright import store
from tilewright.errors import InputError
from tilewright.sizes import format_size, parse_size

MIB = 1 << 20
PRELUDE = "import os, sys, numpy as np\nfrom tilewright import store\n"
# Stops a writer with its file written and not yet renamed.
PAUSED_WRITER = """
import pathlib
rename = pathlib.Path.replace
pathlib.Path.replace = lambda *paths: (print(flush=True), input(), rename(*paths))
assert store.write("paused", {"a": np.ones(100)})
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TILEWRIGHT_CACHE_SIZE", raising=False)
    monkeypatch.setattr(store, "_warned", False)
    return tmp_path / "cache"


def start(code, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", PRELUDE + code], text=True, **pipes, **options)


def noise(nbytes):
    return {"a": np.frombuffer(np.random.default_rng(0).bytes(nbytes), np.uint8)}


def names(folder):
    return sorted(path.stem for path in folder.iterdir())


def test_arrays_come_back_equal_aligned_and_read_only():
    grid = np.arange(3000 * 1001, dtype=np.float32).reshape(3000, 1001)
    arrays = {
        "code": np.frombuffer(b"\x90\x90\xc3", np.uint8),
        "several chunks": grid,
        "transposed": grid.T,
        "strided bfloat16": grid.astype(ml_dtypes.bfloat16)[::-7, 1::3],
        "broadcast": np.broadcast_to(np.int8(3), (5, 7)),
        "scalar": np.array(2.5),
        "big-endian": np.arange(5, dtype=">i4"),
        "flags": np.array([True, False]),
        "empty": np.zeros((4, 0), np.float16),
    }
    assert store.write("k", arrays)
    found = store.read("k")
    assert list(found) == list(arrays)
    for name, array in arrays.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
        assert found[name].tobytes() == array.tobytes()
        assert found[name].ctypes.data % 64 == 0
        assert not found[name].flags.writeable


@pytest.mark.parametrize("nbytes", [0, 4096 - 64, 4097, 8 * MIB - 65, 8 * MIB - 64, 8 * MIB - 63])
def test_entries_that_end_on_a_boundary(nbytes):
    assert store.write("k", noise(nbytes) | {"z": np.zeros(0)})
    assert np.array_equal(store.read("k")["a"], noise(nbytes)["a"])


def test_an_empty_entry_is_not_a_missing_one():
    assert store.read("k") is None
    store.write("k", {})
    assert store.read("k") == {}


def test_keys_tell_parts_apart():
    parts = [("ab", "c"), ("a", "bc"), (1,), ("1",), (1.0,), ((1,),), ()]
    assert len({store.key(*each) for each in parts}) == len(parts)


def test_source_digest_follows_every_layer_but_the_command_line(tmp_path, monkeypatch):
    original = store.source_digest.__wrapped__()
    copy = shutil.copytree(Path(store.__file__).parent, tmp_path / "tilewright")
    monkeypatch.setattr(store, "__file__", str(copy / "store.py"))
    (copy / "cli/__init__.py").write_text("edited")
    assert store.source_digest.__wrapped__() == original
    (copy / "backends/cpu/__init__.py").write_text("edited")
    assert store.source_digest.__wrapped__() != original


@pytest.mark.parametrize("nbytes", [5000, 9 * MIB])
def test_any_flipped_bit_or_truncation_is_a_miss_and_can_be_rebuilt(cache, nbytes):
    store.write("k", noise(nbytes))
    (path,) = cache.iterdir()
    size = path.stat().st_size
    with path.open("r+b", buffering=0) as file:
        for offset in [0, 7, 12, *range(64, size, size // 23), size - 33, size - 1]:
            byte = os.pread(file.fileno(), 1, offset)
            os.pwrite(file.fileno(), bytes([byte[0] ^ 0x80]), offset)
            assert store.read("k") is None, offset
            os.pwrite(file.fileno(), byte, offset)
    assert store.read("k") is not None
    for length in [size + 4096, size - 1, size - 4096, 32, 0]:
        os.truncate(path, length)
        assert store.read("k") is None
    assert store.write("k", noise(nbytes))
    assert store.read("k") is not None


@pytest.mark.parametrize(("nbytes", "span"), [(5000, 8), (2 * MIB, 4096)])
def test_swapped_spans_are_a_miss(cache, nbytes, span):
    store.write("k", noise(nbytes))
    (path,) = cache.iterdir()
    spans = np.memmap(path, np.uint8, "r+", shape=(20, span))
    spans[[10, 11]] = spans[[11, 10]]
    assert store.read("k") is None


def test_threads_share_the_check_of_a_large_entry(cache, monkeypatch):
    monkeypatch.setattr(store, "_READER_BYTES", MIB)
    store.write("k", noise(25 * MIB))
    assert store.read("k") is not None
    np.memmap(next(cache.iterdir()), np.uint8, "r+")[9 * MIB] ^= 1
    assert store.read("k") is None


def test_an_entry_under_another_key_is_a_miss(cache):
    store.write("one", noise(10))
    (path,) = cache.iterdir()
    path.rename(path.with_stem("two"))
    assert store.read("two") is None


def test_writing_makes_no_whole_copy():
    transposed = np.ones((4096, 4096), np.float32).T
    tracemalloc.start()
    try:
        store.write("k", {"a": transposed})
        assert tracemalloc.get_traced_memory()[1] < transposed.nbytes // 3
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_verifying_leaves_nothing_resident(cache):
    store.write("k", noise(32 * MIB))
    arrays = store.read("k")
    region = Path("/proc/self/smaps").read_text().partition(str(cache))[2]
    resident_kib = int(region.partition("Rss:")[2].split()[0])
    assert resident_kib * 1024 < arrays["a"].nbytes // 4


def test_arrays_outlive_their_entry():
    store.write("k", noise(5000))
    old = store.read("k")
    store.write("k", {"a": np.zeros(1)})
    assert np.array_equal(old["a"], noise(5000)["a"])


def test_racing_processes_all_succeed_and_leave_whole_entries(cache):
    code = """
print(flush=True), input()
for _ in range(30):
    assert store.write("k", {"a": np.full(50_000, os.getpid())})
    assert np.ptp(store.read("k")["a"]) == 0
"""
    # A small limit makes every write sweep the folder while the others are writing.
    racers = [start(code, env=os.environ | {"TILEWRIGHT_CACHE_SIZE": "1MB"}) for _ in range(8)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert [racer.communicate()[1] for racer in racers] == [""] * 8
    assert [racer.returncode for racer in racers] == [0] * 8
    assert names(cache) == ["k"]


def test_a_killed_writers_file_is_swept_and_a_live_writers_is_not(cache):
    killed, live = start(PAUSED_WRITER), start(PAUSED_WRITER)
    killed.stdout.readline(), live.stdout.readline()
    killed.kill()
    killed.communicate()
    assert len(names(cache)) == 2
    store.write("k", noise(10))
    live.communicate("\n")
    assert live.returncode == 0
    assert names(cache) == ["k", "paused"]


def test_ctrl_c_leaves_no_file(cache):
    writer = start("import signal; signal.signal(2, signal.default_int_handler)" + PAUSED_WRITER)
    writer.stdout.readline()
    writer.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in writer.communicate()[1]
    assert names(cache) == []


def test_a_full_disk_leaves_no_file_and_warns_once(cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
        try:
            results = [store.write(key, noise(2 * MIB)) for key in "ab"]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert results == [False, False]
    assert names(cache) == []
    (warning,) = caught
    assert os.strerror(errno.EFBIG) in str(warning.message)


def test_a_read_only_cache_still_reads(cache):
    store.write("k", noise(10))
    cache.chmod(0o555)
    # Root ignores permissions, so it becomes another user, after entering the folder.
    code = """
if os.getuid() == 0:
    os.setuid(54321)
print(store.read("k")["a"].size, store.write("a", {}), store.write("b", {}))
"""
    output, errors = start(
        code, cwd=cache, env=os.environ | {"TILEWRIGHT_CACHE": "."}
    ).communicate()
    assert output == "10 False False\n"
    assert errors.count("cannot write to the cache") == 1


def test_a_user_without_a_home_gets_one_warning_and_no_stray_folder(tmp_path, monkeypatch):
    for name in ("TILEWRIGHT_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="no home.*TILEWRIGHT_CACHE") as caught:
        assert [store.write(key, noise(10)) for key in "ab"] == [False, False]
    assert len(caught) == 1
    assert store.read("a") is None
    assert names(tmp_path) == []


def test_the_default_folder_is_in_the_users_caches(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    store.write("k", {})
    assert names(tmp_path / "tilewright") == ["k"]


def test_eviction_takes_the_least_recently_used_and_only_our_files(cache, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE", "350kB")
    for key in "abc":
        store.write(key, noise(100_000))
    (cache / "thesis.tw").write_bytes(bytes(MIB))
    for age, path in enumerate(sorted(cache.iterdir())):
        os.utime(path, (age, age))
    store.read("a")
    store.write("d", noise(100_000))
    assert names(cache) == ["a", "c", "d", "thesis"]
    monkeypatch.setattr(store, "_warned", False)
    with pytest.warns(UserWarning, match=r"keep weights \(1\.0 MiB.*TILEWRIGHT_CACHE_SIZE"):
        assert store.write("oversized", noise(MIB), "weights") and store.read("oversized")
    store.write("e", {})
    assert names(cache) == ["a", "c", "d", "e", "thesis"]


def test_a_full_cache_stays_under_its_limit_with_few_scans(cache, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE", "4MB")
    scans, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    for index in range(2000):
        store.write(str(index), {})
    assert len(scans) < 50
    assert 3_500_000 < sum(path.stat().st_size for path in cache.iterdir()) <= 4_000_000


def test_listing_names_entries_and_is_not_a_use(cache, monkeypatch):
    store.write("new", noise(5000), "code")
    with monkeypatch.context() as patch:
        patch.setattr(store, "source_digest", lambda: "an earlier one")
        store.write("old", noise(9000), "weights")
    for path in cache.iterdir():
        os.utime(path, (7, 7))
    expected = [("old", "weights", 12288 + 32, 7, False), ("new", "code", 8192 + 32, 7, True)]
    assert store.entries() == store.entries() == expected


@pytest.mark.parametrize("data", [b"", b"\xff" * 99, b"\2\0\0\0\0\0\0\0[]", b"\2\0\0\0\0\0\0\0{}"])
def test_a_damaged_header_is_listed(cache, data):
    (store.made_folder() / "k.twentry").write_bytes(data)
    assert [(entry.about, entry.current) for entry in store.entries()] == [("unknown", False)]


def test_clearing_takes_only_our_files(cache):
    store.write("k", noise(10))
    (cache / "folder.twentry").mkdir()
    for name in ("thesis.tw", "k.twentry.bak", "folder.twentry/inner.twentry"):
        (cache / name).write_text("mine")
    theirs = set(cache.rglob("*")) - {cache / "k.twentry"}
    assert store.clear() == (1, 4096 + 32)
    assert set(cache.rglob("*")) == theirs


def test_clearing_spares_readers_and_live_writers(cache):
    store.write("k", noise(5000))
    mapped = store.read("k")
    with start(PAUSED_WRITER) as live:
        live.stdout.readline()
        (cache / "dead.0.twpartial").write_bytes(b"half")
        store.clear()
        live.communicate("\n")
    assert (live.returncode, names(cache)) == (0, ["paused"])
    assert np.array_equal(mapped["a"], noise(5000)["a"])


def test_a_bad_size_limit_is_named(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE", "lots")
    with pytest.raises(InputError, match="TILEWRIGHT_CACHE_SIZE: 'lots'"):
        store.write("k", {})


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        (7, 7),
        ("1000", 1000),
        ("2GiB", 2 << 30),
        (" 512 mb ", 512 * 10**6),
        ("4.35K", 4350),
        (".5tIb", 1 << 39),
        ("0B", 0),
    ],
)
def test_parse_size(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "GiB", "-1", -1, True, None, "1e3", "nan", "2 iB", "1,000"])
def test_parse_size_refuses(text):
    with pytest.raises(InputError, match="is not a size"):
        parse_size(text)


def test_format_size():
    sizes = [0, 1023, 1536, MIB - 1, 5 << 30, 1 << 51]
    expected = ["0 B", "1023 B", "1.5 KiB", "1.0 MiB", "5.0 GiB", "2048.0 TiB"]
    assert [format_size(size) for size in sizes] == expected
