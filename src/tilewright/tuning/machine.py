"""This machine's description, which the cost model works from."""

import time
from collections.abc import Callable
from statistics import fmean, median
from typing import TYPE_CHECKING

import numpy as np

from tilewright.backends.cpu.isa import choose_isa
from tilewright.backends.cpu.pool import shared_pool
from tilewright.compiler.records import Records
from tilewright.hardware import processor
from tilewright.hardware.description import Hardware, Usual
from tilewright.hardware.resources import reported_caches
from tilewright.tuning.probes import arithmetic, bandwidth
from tilewright.tuning.probes.loops import Loop, scratch_memory

if TYPE_CHECKING:
    from tilewright.backends.gpu.device import Device

SECONDS = 2.0


def measure(gpu: Device | None = None, seconds: float | None = None) -> Hardware:
    """Time the probes now, and keep the result for `remembered`."""
    if gpu:
        from tilewright.tuning.probes import on_gpu

        hardware = on_gpu.measure(gpu)
    else:
        hardware = _processor(seconds or SECONDS)
    if not (hardware.was_busy and _records(gpu).read()):
        _records(gpu).put("hardware", hardware.as_dict())
    return hardware


def remembered(gpu: Device | None = None) -> Hardware:
    """The last measurement that was not disturbed, or else the first."""
    saved = _records(gpu).read().get("hardware")
    return Hardware.from_dict(saved) if saved else measure(gpu)


def _records(gpu: Device | None) -> Records:
    return Records(choose_isa().name, "hardware", gpu and gpu.target.name)


def _processor(seconds: float) -> Hardware:
    threads, kinds = shared_pool().threads, arithmetic.kinds()

    def rates_by(pick: Callable[[list[float]], float]) -> list[float]:
        return [arithmetic.rate(kind, seconds / 6 / len(kinds), pick=pick) for kind in kinds]

    # Far apart, since a neighbour may take a share of the cores for a while.
    best, means, (each, was_busy) = rates_by(min), [rates_by(fmean)], _empty_kernel(seconds)
    stairs = bandwidth.staircase(memory := scratch_memory(), seconds * 3 / 4)
    means.append(rates_by(fmean))
    usual_bandwidth = bandwidth.usual_rate(memory, seconds / 3)
    means.append(rates_by(fmean))
    peaks = np.max([best, *means], axis=0)
    rates, shares = (
        dict(zip(kinds, row.tolist(), strict=True)) for row in (peaks, np.mean(means / peaks, 0))
    )
    return Hardware(
        f"{processor.model_name()}, {choose_isa().name} x {threads}",
        threads,
        rates,
        stairs,
        reported_caches(threads),
        each,
        was_busy=was_busy or is_busy(),
        usual=Usual(shares, min(usual_bandwidth / stairs[-1].read, 1)),
    )


def is_busy() -> bool:
    """Whether the threads have to share cores just now."""
    return _empty_kernel(SECONDS)[1]


def _empty_kernel(seconds: float) -> tuple[float, bool]:
    """Its time. All threads spin meanwhile, which shows whether other programs take their cores."""
    threads, idle = shared_pool().threads, Loop("nothing", lambda *_: None)
    start, used = time.perf_counter(), time.process_time()
    each = idle.seconds(np.zeros(1), 2 * threads, budget=seconds / 20, times=1000, pick=median)
    return each, (time.process_time() - used) / (time.perf_counter() - start) < 0.8 * threads
