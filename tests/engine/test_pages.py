import pytest

from tilewright.engine.pages import PagePool


def test_the_lowest_free_page_goes_first():
    pool = PagePool(10**12)  # would not fit in memory if pages were listed up front
    assert [pool.allocate() for _ in range(5)] == [0, 1, 2, 3, 4]
    pool.release([3, 1, 4])
    assert [pool.allocate() for _ in range(4)] == [1, 3, 4, 5]


def test_a_shared_page_is_freed_by_its_last_holder():
    pool = PagePool(2)
    pages = [pool.allocate()]
    pool.retain(pages)
    pool.release(pages)
    assert (pool.in_use, pool.free) == (1, 1)
    pool.release(pages)
    assert (pool.in_use, pool.free) == (0, 2)
    with pytest.raises(AssertionError, match="page 0 is free"):
        pool.release(pages)
