import dataclasses
import os

import pytest
from hypothesis import HealthCheck, settings

from tilewright.backends.cpu import isa as isas
from tilewright.backends.cpu.dots import Int16Dot
from tilewright.backends.cpu.targets.vnni import VnniDot, VnniInt16Dot
from tilewright.blas import kernels
from tilewright.hardware import processor

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TILEWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


class EmulatedVnni(VnniDot):
    """`vpdpbusd` as Intel's manual defines it, in portable operations."""

    def instruction(self, total, unsigned, signed):
        lanes = total.lanes

        def vpdpbusd(k, sums, first, second):
            products = first.load(4 * lanes).cast("zext", "int32") * second.load(4 * lanes).astype(
                "int32"
            )
            sums.store(
                sum((products.shuffle(range(n, 4 * lanes, 4)) for n in range(4)), sums.load(lanes))
            )

        # As a function, because thousands of inlined copies take minutes to compile.
        slots = [total.k.stack(value.dtype, value.lanes) for value in (total, unsigned, signed)]
        for slot, value in zip(slots, (total, unsigned, signed), strict=True):
            slot.store(value)
        total.k.call(total.k.module.shared("vpdpbusd", "int32* int8* int8*", vpdpbusd), *slots)
        return slots[0].load(lanes)


class EmulatedVnniInt16(VnniInt16Dot):
    instruction = Int16Dot.instruction


def runs_here(isa):
    return processor.features().issuperset(isa.features)


def emulated_avx512():
    """The AVX-512 kernels, with their own width, tiles and layouts, in this machine's code."""
    host = isas.AVX2 if runs_here(isas.AVX2) else isas.PORTABLE
    return dataclasses.replace(
        isas.AVX512,
        name="avx512-emulated",
        int8_dot=EmulatedVnni(),
        byte_dot=EmulatedVnni(),
        int16_dot=EmulatedVnniInt16(),
        **{
            name: getattr(host, name)
            for name in ("cpu", "features", "hints", "fma", "converts_float16")
        },
    )


@pytest.fixture(
    params=["portable", "avx2", "avx512" if runs_here(isas.AVX512) else "avx512-emulated"]
)
def isa(request, monkeypatch):
    """Runs a test once per instruction set, chosen through TILEWRIGHT_ISA."""
    if request.param == "avx512-emulated":
        monkeypatch.setitem(isas.ISAS, "avx512", emulated_avx512())
    elif request.param == "avx2" and not runs_here(isas.AVX2):
        pytest.skip("this processor has no AVX2")
    monkeypatch.setenv("TILEWRIGHT_ISA", request.param.removesuffix("-emulated"))
    chosen = isas.choose_isa()
    assert chosen.name == request.param
    return chosen


@pytest.fixture
def library_isa(isa):
    """The same, for `matmul`, whose shortcuts would lead to the last instruction set's kernels."""
    kernels.shortcuts.clear()
    yield isa
    kernels.shortcuts.clear()
