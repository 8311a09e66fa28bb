import pytest
from fake_stopwatch import FakeStopwatch

from tilewright.blas import kernels
from tilewright.compiler import records
from tilewright.tuning import session


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Records must not reach other tests."""
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(records, "_unsaved", {})
    kernels.reread_records()
    yield tmp_path / "cache"
    kernels.reread_records()


@pytest.fixture
def clock(monkeypatch):
    """Gives the tuner a fake clock, made from these arguments."""

    def install(*arguments, **options):
        watch = FakeStopwatch(*arguments, **options)
        monkeypatch.setattr(session, "Stopwatch", lambda: watch)
        return watch

    return install
