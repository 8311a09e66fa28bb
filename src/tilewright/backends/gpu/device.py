"""A GPU: its memory, and graphs of launches. Under TRITON_INTERPRET=1, main memory stands in."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import triton

from tilewright import collector
from tilewright.backends.gpu.targets import TARGETS, Target, row_for
from tilewright.errors import DeviceError
from tilewright.hardware.resources import available_memory
from tilewright.sizes import format_size

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
_UPLOAD_BYTES = 64 << 20  # at a time, which bounds any copy on the host
_one_capture = threading.Lock()


def torch_type(dtype: str) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype)
    return found


def type_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class Device:
    def __init__(self, place: torch.device, target: Target) -> None:
        self.place, self.target = place, target

    @property
    def name(self) -> str:
        """As `device=` takes it."""
        return f"cuda:{self.place.index or 0}"

    def __str__(self) -> str:
        return f"{self.name} ({self.target.name})"

    def active(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device, in PyTorch's current stream for it."""
        return np.errstate(all="ignore")  # the interpreter computes in NumPy

    def free_bytes(self) -> int:
        return available_memory()

    def record(self, launch: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats these launches, on the same buffers. They have run before."""
        return launch

    def staging(self, byte_count: int) -> torch.Tensor:
        """Bytes on the host that the device can copy from while the host goes on."""
        pinned = self.place.type != "cpu"
        return torch.zeros(byte_count, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def synchronize(self) -> None:
        pass

    def empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        kind = torch_type(dtype)
        try:
            return torch.empty(shape, dtype=kind, device=self.place)
        except torch.OutOfMemoryError:
            raise DeviceError(
                f"{format_size(math.prod(shape) * kind.itemsize)} of memory is needed on {self}, "
                f"but {format_size(self.free_bytes())} is free"
            ) from None

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """As bytes, since PyTorch does not know NumPy's bfloat16 or float8."""
        tensor = self.empty(array.shape, array.dtype.name)
        if not array.ndim:  # unlike a copy, this does not wait, and can be captured
            tensor.fill_(array.item())
        elif array.size:
            native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
            source, target = native.reshape(-1).view(np.uint8), tensor.view(-1).view(torch.uint8)
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # it is only read
                for start in range(0, len(source), _UPLOAD_BYTES):
                    piece = slice(start, start + _UPLOAD_BYTES)
                    target[piece].copy_(torch.from_numpy(source[piece]))
        return tensor

    def upload_ahead(self, array: np.ndarray) -> Callable[[], torch.Tensor]:
        """Start copying. The result gives the tensor, and makes the current stream wait for it."""
        tensor = self.upload(array)
        return lambda: tensor


def download(tensor: torch.Tensor) -> np.ndarray:
    array = np.empty(tensor.shape, type_name(tensor))
    if array.size:
        target = torch.from_numpy(array.reshape(-1).view(np.uint8))
        target.copy_(tensor.contiguous().view(-1).view(torch.uint8))
    return array


class Accelerator(Device):
    def __init__(self, index: int, kind: str) -> None:
        self._module, self._index = torch.get_device_module(kind), index
        self._thread = threading.local()
        with self.active():
            # PyTorch lends 32 streams in turn, so new ones would soon be other threads' too.
            self._capturing, self._uploading = self._module.Stream(), self._module.Stream()
            driver = triton.runtime.driver.active
            found, counts = driver.get_current_target(), driver.utils.get_device_properties(index)
        target = row_for(found.backend, found.arch)._replace(
            arch=found.arch,
            warp_size=found.warp_size,
            units=counts["multiprocessor_count"],
            shared_bytes=counts["max_shared_mem"],
            name=self._module.get_device_name(index),
        )
        super().__init__(torch.device(kind, index), target)

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._module.device(self._index):
            # Triton describes tiles to the driver before it gives a new thread a context.
            if not hasattr(self._thread, "has_context"):
                if not self._module.is_current_stream_capturing():
                    self._module.mem_get_info(self._index)
                self._thread.has_context = True
            yield

    def free_bytes(self) -> int:
        gpu, index = self._module, self._index
        kept = gpu.memory_reserved(index) - gpu.memory_allocated(index)  # by PyTorch, for reuse
        return int(gpu.mem_get_info(index)[0] + kept)

    def record(self, launch: Callable[[], None]) -> Callable[[], None]:
        graph = self._module.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for every stream and empties PyTorch's cache.
        # A collection might free another graph, which would end the capture.
        with _one_capture, self._module.stream(self._capturing), collector.paused():
            try:
                graph.capture_begin(capture_error_mode="thread_local")
                launch()
            finally:
                if self._module.is_current_stream_capturing():
                    graph.capture_end()

        def replay(held: object = launch) -> None:  # the graph has only its buffers' addresses
            graph.replay()

        return replay

    def upload_ahead(self, array: np.ndarray) -> Callable[[], torch.Tensor]:
        gpu, pinned = self._module, self.staging(array.nbytes)
        pinned.numpy().view(array.dtype.name).reshape(array.shape)[...] = array
        with self.active(), gpu.stream(stream := self._uploading):
            tensor = pinned.to(self.place, non_blocking=True)

        def arrive() -> torch.Tensor:
            current = gpu.current_stream(self._index)
            current.wait_stream(stream)
            tensor.record_stream(current)
            return tensor.view(torch_type(array.dtype.name)).view(array.shape)

        return arrive

    def synchronize(self) -> None:
        self._module.current_stream(self._index).synchronize()


def open_device(index: int | None = None) -> Device:
    """The GPU with this number, or PyTorch's current one."""
    if IS_INTERPRETED:
        return _interpreter()
    for kind in {target.torch_device for target in TARGETS.values()}:
        module = torch.get_device_module(kind)
        if module.is_available():
            if index is not None and index >= (count := module.device_count()):
                raise DeviceError(f"there is no GPU {index}: PyTorch finds {count}")
            return _accelerator(module.current_device() if index is None else index, kind)
    is_built = torch.version.cuda or torch.version.hip
    cause = "finds none" if is_built else "was built for CPUs only"
    raise DeviceError(f"no GPU can be used: PyTorch {torch.__version__} {cause}")


_accelerator = cache(Accelerator)


@cache
def _interpreter() -> Device:
    # Programs run one after another, so more units would only add to their number.
    return Device(torch.device("cpu"), TARGETS["sm_90"]._replace(units=2, name="interpreter"))
