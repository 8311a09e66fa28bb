"""Launches with their tensors taken out, to run again on others that are laid out alike.

Choosing tiles and making views takes Python several times as long as Triton takes to launch.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.backends.gpu.device import Device
from tilewright.backends.gpu.launch import Launch


class _Slot(NamedTuple):
    owner: int
    offset: int  # in bytes
    dtype: torch.dtype


class _Allocation(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    is_zeroed: bool

    def make(self, device: Device) -> torch.Tensor:
        tensor = device.empty(self.shape, self.dtype)
        return tensor.zero_() if self.is_zeroed else tensor


class Recording(NamedTuple):
    allocations: list[_Allocation]
    launches: list[Launch]

    def run(self, device: Device, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns what it allocated."""
        made = [each.make(device) for each in self.allocations]
        owners = [*given, *made]

        def tensor(slot: _Slot) -> torch.Tensor:
            owner = owners[slot.owner]
            if not slot.offset and slot.dtype == owner.dtype:
                return owner
            memory = owner.view(-1).view(torch.uint8)
            return memory[slot.offset : slot.offset + slot.dtype.itemsize].view(slot.dtype)

        for launch in self.launches:
            _rebound(launch, _Slot, tensor).run()
        return made


class Recorder:
    """Allocates and launches for a call on the `given` tensors, and remembers how."""

    def __init__(self, device: Device, given: Sequence[torch.Tensor]) -> None:
        self.device, self._owners, self._done = device, [*given], Recording([], [])

    def allocate(self, shape: tuple[int, ...], dtype: str, is_zeroed: bool = False) -> torch.Tensor:
        self._done.allocations.append(_Allocation(shape, dtype, is_zeroed))
        self._owners.append(self._done.allocations[-1].make(self.device))
        return self._owners[-1]

    def run(self, launches: Iterable[Launch]) -> None:
        for launch in launches:
            launch.run()
            self._done.launches.append(launch)

    def recording(self) -> Recording | None:
        """None if a launch had a tensor that was made some other way, or that two could hold."""
        storages = [owner.untyped_storage().data_ptr() for owner in self._owners]
        numbers = {at: index for index, at in enumerate(storages) if at and storages.count(at) == 1}

        def slot(tensor: torch.Tensor) -> _Slot:
            number = numbers[tensor.untyped_storage().data_ptr()]
            owner = self._owners[number]
            offset = tensor.data_ptr() - owner.data_ptr()
            if (offset or tensor.dtype != owner.dtype) and not owner.is_contiguous():
                raise KeyError(number)
            return _Slot(number, offset, tensor.dtype)

        try:
            launches = [_rebound(launch, torch.Tensor, slot) for launch in self._done.launches]
        except KeyError:
            return None
        return self._done._replace(launches=launches)


def arrangement(tensor: torch.Tensor) -> Hashable:
    """All of a tensor that launches depend on."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16


def _rebound(launch: Launch, kind: type, replace: Callable[[Any], Any]) -> Launch:
    def visit(value: Any) -> Any:
        if type(value) is tuple:
            return tuple([replace(each) if isinstance(each, kind) else each for each in value])
        if type(value) is TensorDescriptor:
            value = copy.copy(value)
            value.base = replace(value.base)
        return replace(value) if isinstance(value, kind) else value

    other = object.__new__(Launch)  # it shares `named`, and so any depth that was found too great
    other.kernel, other.grid, other.named = launch.kernel, launch.grid, launch.named
    other.arguments = tuple(map(visit, launch.arguments))
    return other
