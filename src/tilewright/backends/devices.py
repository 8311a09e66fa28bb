"""Which device a call runs on. PyTorch is imported only if that is a GPU."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tilewright.backends.gpu import require_extra
from tilewright.errors import InputError

if TYPE_CHECKING:
    from tilewright.backends.gpu.device import Device


def is_instance(value: object, module: str, kind: str) -> bool:
    """With no import: whoever has such a value has imported its module."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def refuse_mask(where: str, value: object) -> None:
    """Kernels would read the values that the mask hides."""
    if is_instance(value, "numpy.ma", "MaskedArray"):
        raise InputError(f"{where} is a masked array: fill it first")


def is_on_gpu(value: object) -> bool:
    """For a tensor, or a matrix that was packed on a device."""
    return not getattr(value, "is_cpu", True)


def open_gpu(name: object) -> Device | None:
    """For "cpu", "cuda" or "cuda:N", or PyTorch's objects for them. None is the CPU."""
    kind, colon, number = str(name).lower().partition(":")
    if (kind, colon) == ("cpu", ""):
        return None
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise InputError(f"the device {str(name)!r} is not supported: use cpu, cuda or cuda:N")
    require_extra()
    import tilewright.backends.gpu.device as gpu

    return gpu.open_device(int(number) if number else None)


def gpu_for(call: str, device: object, operands: Iterable[tuple[str, Any]]) -> Device | None:
    """The GPU that the operands are on, or else the one that is asked for. They must all agree."""
    places = {
        str(value.device) if is_on_gpu(value) else "cpu": name
        for name, value in operands
        if value is not None
    }
    if len(places) > 1:
        listed = ", ".join(f"{name} is on {place}" for place, name in places.items())
        raise InputError(f"{call}: the operands are on different devices: {listed}")
    place = next(iter(places), "cpu")
    is_vague = device is None or (str(device).lower() == "cuda" and place != "cpu")
    gpu = open_gpu(place if is_vague else device)
    if place not in ("cpu", str(gpu and gpu.place)):
        raise InputError(f"{call}: device is {str(device)!r}, but the operands are on {place}")
    return gpu


def detached(where: str, tensor: Any) -> Any:
    if tensor.requires_grad:
        if sys.modules["torch"].is_grad_enabled():
            raise InputError(f"{where} requires a gradient, which would be lost: detach it")
        return tensor.detach()
    return tensor


def span(tensor: Any) -> tuple[int, int]:
    """The addresses of its first byte, and of the one after its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return start, start + (sum((size - 1) * stride for size, stride in axes) + 1) * tensor.itemsize
