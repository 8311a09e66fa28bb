"""The times of a GPU's kernels and copies, from PyTorch's profiler, which sees inside graphs."""

import json
import tempfile
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.backends.gpu.device import IS_INTERPRETED, Device
from tilewright.backends.listening import Call, Launches
from tilewright.errors import DeviceError, InputError
from tilewright.profiling.timings import Span, Timing

Event = dict[str, Any]  # in Chrome's format, with times in microseconds
_MARK, _WORK = "tilewright call ", ("kernel", "gpu_memcpy", "gpu_memset")
_numbers, _starting = count(), threading.Lock()
USUAL_BYTES = 1 << 20  # of a trace
MOST_LAUNCHES = 100_000  # PyTorch's profiler drops all that comes after its buffers are full


class GpuTrace:
    """It runs until all who started it have stopped it."""

    def __init__(self, device: Device) -> None:
        if IS_INTERPRETED:
            raise DeviceError("Triton's interpreter cannot be profiled: that takes a GPU")
        if torch._C._autograd._profiler_enabled():
            raise DeviceError("tw.profile needs PyTorch's profiler for a GPU, and that is in use")
        activities = torch.profiler.ProfilerActivity
        self._profiler = torch.profiler.profile(activities=[activities.CPU, activities.CUDA])
        self._device, self._text, self.users, self.thread = device, b"", 0, threading.get_ident()
        self._launches = 0
        self._profiler.start()

    def hear(self, call: Call, launches: Launches) -> GpuCall | None:
        """None once the trace is full."""
        if self._launches >= MOST_LAUNCHES:
            return None
        self._launches += len(launches) if launches else 1
        return GpuCall(call, launches, self._device, self, next(_numbers))

    def stop(self) -> None:
        self.users -= 1
        if not self.users:
            self._device.synchronize()
            self._profiler.stop()
            _running.clear()
            # The next trace would take the place of this one.
            with tempfile.TemporaryDirectory() as folder:
                self._profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
                self._text = path.read_bytes()

    @cached_property
    def work(self) -> dict[int, list[Event]]:
        if not self._text:
            raise InputError("a GPU's times are known only once the outermost profile has ended")
        return work_by_call(json.loads(self._text)["traceEvents"])


_running: list[GpuTrace] = []


def start(device: Device) -> GpuTrace | None:
    """None while another thread has the profiler."""
    with _starting:
        _running[:] = _running or [GpuTrace(device)]
        if (trace := _running[0]).thread != threading.get_ident():
            return None
    trace.users += 1
    return trace


def work_by_call(events: Sequence[Event]) -> dict[int, list[Event]]:
    """The device's events in order, by the marked call during which the host asked for them."""
    caused, requests = defaultdict(list), defaultdict(list)
    for event in events:
        if event.get("cat") in _WORK:
            caused[event["args"]["correlation"]].append(event)
        elif event.get("cat") in ("cuda_runtime", "cuda_driver"):
            requests[event["tid"]].append((event["ts"], event["args"]["correlation"]))
    # NVIDIA's tracer may number a thread otherwise than PyTorch does. Then only the times tell.
    everyones = list(chain.from_iterable(requests.values()))
    for each in (everyones, *requests.values()):
        each.sort()
    work = {}
    for mark in events:
        if mark.get("cat") == "user_annotation" and mark["name"].startswith(_MARK):
            own = requests.get(mark["tid"], everyones)
            first, last = (bisect_right(own, (mark["ts"] + way * mark["dur"],)) for way in (0, 1))
            found = (event for _, cause in own[first:last] for event in caused[cause])
            work[int(mark["name"].removeprefix(_MARK))] = sorted(found, key=lambda e: e["ts"])
    return work


class GpuCall(NamedTuple):
    call: Call
    launches: Launches
    gpu: Device
    trace: GpuTrace
    number: int

    def marked(self) -> AbstractContextManager[Any]:
        return torch.profiler.record_function(f"{_MARK}{self.number}")

    def spans(self) -> Iterator[Span]:
        """Launches come in the plan's order. What does not match, as sampling, keeps its name."""
        expected = iter(self.launches or ())
        place, name = next(expected, (0, None))
        for event in self.trace.work.get(self.number, ()):
            subject: int | str = event["name"]
            if self.launches is None and event["cat"] == "kernel":
                subject = 0
            elif subject == name:
                subject, (place, name) = place, next(expected, (0, None))
            lane = f"{'kernels' if event['cat'] == 'kernel' else 'copies'}, stream {event['tid']}"
            start, end = (round(1000 * (event["ts"] + way * event["dur"])) for way in (0, 1))
            details = {key: event["args"][key] for key in ("grid", "bytes") if key in event["args"]}
            yield Span(lane, subject, start, end, details)

    def timing(self) -> Timing:
        """A kernel that starts early, and waits for the one before, counts from that one's end."""
        spans = list(self.spans())
        if not spans and self.launches:
            raise DeviceError("PyTorch's profiler saw no kernels: is another profiler running?")
        elapsed = np.zeros(len(self.call.plan.kernels))
        reached = first = spans[0].start if spans else 0
        for span in spans:
            if isinstance(span.subject, int):
                elapsed[span.subject] += max(span.end - max(span.start, reached), 0) / 1e9
            reached = max(reached, span.end)
        return Timing((reached - first) / 1e9, elapsed, elapsed)
