from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

from tilewright import store
from tilewright.compiler.records import Records
from tilewright.hardware import processor


def test_records_belong_to_one_processor_instruction_set_and_thread_count(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "2")
    Records("avx2", "subject").put("shape", {"rows": 3})
    assert Records("avx2", "subject").read() == {"shape": {"rows": 3}}
    assert Records("avx512", "subject").read() == Records("avx2", "other").read() == {}
    with monkeypatch.context() as patch:
        patch.setattr(processor, "model_name", lambda: "another")
        assert Records("avx2", "subject").read() == {}
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "3")
    assert Records("avx2", "subject").read() == {}


def test_concurrent_tuners_lose_nothing():
    script = """
        import sys
        from tilewright.compiler.records import Records
        for number in range(100):
            Records("isa").put(f"{sys.argv[1]} {number}", number)
    """
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: run_python(script, name), "abcd"))
    assert len(Records("isa").read()) == 400


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: data.replace(b"3}", b"9}")]
)
def test_a_damaged_table_is_empty_and_can_be_filled_again(cache, damage):
    Records("isa").put("old", {"rows": 3})
    (path,) = cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert Records("isa").read() == {}
    Records("isa").put("new", {})
    assert Records("isa").read() == {"new": {}}


def test_without_a_writable_cache_they_last_for_the_process(cache, monkeypatch):
    cache.write_text("a file in the folder's place")
    monkeypatch.setattr(store, "_warned", False)
    with pytest.warns(UserWarning, match="cannot write to the cache") as warnings:
        for shape in "ab":
            Records("isa").put(shape, 1)
    assert len(warnings) == 1 and Records("isa").read() == {"a": 1, "b": 1}
