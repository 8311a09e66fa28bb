import gc
import os
from collections import Counter

import devices
import pytest
import repetitions
from hypothesis import HealthCheck, settings
from processors import emulation

from tilewright.backends.cpu import isa as isas
from tilewright.backends.gpu.device import open_device
from tilewright.backends.gpu.targets import TARGETS
from tilewright.blas import kernels
from tilewright.blas.gpu import calls
from tilewright.models.hub import LONGEST_TIMEOUT
from tilewright.tuning import machine
from tilewright.tuning.probes import loops

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
devices.hasten_interpreter()
if (
    int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > LONGEST_TIMEOUT
):  # for the references' downloads
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(LONGEST_TIMEOUT)
# Compiling makes many objects that live until it ends. At the default threshold, searching them and
# PyTorch's for cycles takes a sixth of the tests' time. A GPU's memory cannot wait as long.
if not devices.HAS_GPU:
    gc.set_threshold(1_000_000, 1, 1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Empty at the start of each run, and shared by its workers."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    os.environ["TILEWRIGHT_CACHE"] = str(folder / "cache")


@pytest.fixture(scope="session", autouse=True)
def brief_probes():
    """No test depends on what they find."""
    machine.SECONDS, loops.MOST_BYTES = 0.02, 32 << 20


@pytest.fixture(scope="module", autouse=True)
def collected_garbage():
    """The threshold counts objects, but a few in a cycle may hold a model."""
    yield
    gc.collect()


# Every test of kernels runs on these, which have one vector width each.
WIDTHS = ["portable", "avx2", "avx512"]
# These repeat only the tests whose parameters name a type for which they have their own step.
OWN_TYPES = {
    "avxvnni": {"int8", "uint8", "int16"},
    "avx512bf16": {"bfloat16"},
    "amx": {"int8", "uint8", "bfloat16"},
    "neon": {"int8", "uint8", "int16"},
}


def label(name):
    if name in ("cpu", "cuda"):
        return devices.GPU if name == "cuda" else name
    is_real = name == "avx2" or emulation.runs_here(isas.ISAS[name])  # AVX2 has no emulation
    return name if is_real else f"{name}-emulated"


# Few tests, but long ones. Started last, they would leave the other workers idle.
SLOW_FILES = {
    "test_compile", "test_encoders", "test_gpt2", "test_gpu_benchmarks",
    "test_docs", "test_inference", "test_t5", "test_training", "test_transformers",
    "test_install", "test_random_programs", "test_runtime", "test_smollm2",
}  # fmt: skip


@pytest.hookimpl(tryfirst=True)  # before tests are chosen by their marks
def pytest_collection_modifyitems(config, items):
    def is_repetition(item):
        name = item.callspec.params.get("library_isa") if hasattr(item, "callspec") else None
        return name in OWN_TYPES and OWN_TYPES[name].isdisjoint(item.callspec.id.split("-"))

    items[:] = [item for item in items if not is_repetition(item)]
    for item in items:
        if repetitions.is_slow(item.nodeid):
            item.add_marker(pytest.mark.slow)
    if not config.getoption("loadscopereorder", True):
        sizes = Counter(item.path for item in items)
        items.sort(key=lambda item: (item.path.stem not in SLOW_FILES, -sizes[item.path]))


def pytest_collectstart():
    settings.load_profile("seeded")  # importing PyTorch's test helpers loads its own


def pytest_collection_finish():
    settings.load_profile("seeded")
    gc.collect()
    gc.freeze()  # what is imported by now stays


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaks


def chosen(name, monkeypatch):
    """Choose a set through TILEWRIGHT_ISA. After the test, the emulation must have no complaint."""
    expected = label(name)
    if expected != name:
        monkeypatch.setitem(isas.ISAS, name, emulation.emulated(isas.ISAS[name], monkeypatch))
    elif not emulation.runs_here(isas.ISAS[name]):
        pytest.skip(f"this processor has no {name}")
    monkeypatch.setenv("TILEWRIGHT_ISA", name)
    assert isas.choose_isa().name == expected
    yield isas.choose_isa()
    if expected == "amx-emulated":
        for total in ("faults", "configured_threads"):
            count, emulation.counter(total).value = emulation.counter(total).value, 0
            assert count == 0, total


SETS = WIDTHS + ["neon"] * emulation.runs_here(isas.NEON)


@pytest.fixture(params=SETS, ids=label)
def isa(request, monkeypatch):
    """Runs a test once per instruction set. Other sets can be asked for with `indirect`."""
    yield from chosen(request.param, monkeypatch)


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", CUDA], ids=label)
def device(request, monkeypatch):
    """Runs a test on each device, as if all its calls said so."""
    if request.param == "cuda":
        devices.default_to_gpu(monkeypatch)
    return request.param


@pytest.fixture(params=[*SETS, CUDA], ids=label)
def backend(request, monkeypatch):
    """The same, with each instruction set for the CPU."""
    if request.param == "cuda":
        devices.default_to_gpu(monkeypatch)
        yield "cuda"
    else:
        yield from ("cpu" for _ in chosen(request.param, monkeypatch))


@pytest.fixture(params=list(dict.fromkeys([*WIDTHS, *OWN_TYPES, *isas.ISAS])), ids=label)
def library_isa(request, monkeypatch):
    """The same, for `matmul`, whose shortcuts would lead to the last instruction set's kernels."""
    kernels.forget_shortcuts()
    yield from chosen(request.param, monkeypatch)
    kernels.forget_shortcuts()


@pytest.fixture
def gpu(monkeypatch):
    devices.default_to_gpu(monkeypatch)
    calls.recordings.clear()
    return open_device()


@pytest.fixture(params=["own"] if devices.HAS_GPU else ["sm_80", "sm_90", "gfx942"])
def target(request, gpu, monkeypatch):
    """The interpreter takes each target's tiles, loads and 8-bit floats."""
    if not devices.HAS_GPU:
        monkeypatch.setattr(gpu, "target", TARGETS[request.param]._replace(units=2))
    return gpu.target
