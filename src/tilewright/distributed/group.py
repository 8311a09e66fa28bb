"""Some ranks, and the exchanges among them. Tensors may have gaps, unless a method says not."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tilewright.errors import RankError

_FOREVER = timedelta(days=3650)


@contextmanager
def failing() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _lost(error) from error


def _lost(error: RuntimeError) -> RankError:
    """From the library's error, which starts with a place in its source."""
    cause = re.sub(r"^\[.*?\] ", "", str(error)).split(". ")[0].split("\n")[0]
    return RankError(f"another rank has ended, or does not answer: {cause}")


class Group:
    def __init__(self, backend: Any, rank: int, size: int) -> None:
        """`backend` is Gloo's or NCCL's process group, or None for a rank that is alone."""
        self._backend, self.rank, self.size = backend, rank, size

    def start_sum(self, flat: Tensor) -> Callable[[], None]:
        """In place, on a dense tensor. The result waits for the end."""
        with failing():
            work = self._backend and self._backend.allreduce([flat])

        def wait() -> None:
            with failing():
                if work:
                    work.wait()

        return wait

    def totals(self, *numbers: float) -> list[float]:
        self.start_sum(sums := torch.tensor(numbers, dtype=torch.float64))()
        return sums.tolist()

    def copy_from_first(self, dense: Tensor) -> None:
        if self._backend:
            with failing():
                self._backend.broadcast(dense.view(-1).view(torch.uint8), 0).wait()

    def swap(self, own: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Every rank's elements, flat, given how many each has. They may differ in number."""
        flat = own.reshape(-1)
        arriving = [count * (other != self.rank) for other, count in enumerate(counts)]
        leaving = [len(flat) * (other != self.rank) for other in range(self.size)]
        received = own.new_empty(sum(arriving))
        if self._backend and sum(counts):
            sent = flat.contiguous() if self.size == 2 else flat.repeat(self.size - 1)
            with failing():
                self._backend.alltoall_base(received, sent, arriving, leaving).wait()
        parts = list(received.split(arriving))
        parts[self.rank] = flat
        return parts

    def gatherer(
        self, whole: Tensor, own: Tensor, axis: int, bounds: Sequence[int]
    ) -> Callable[[], None]:
        """It fills `whole`, of which each rank has what lies between its `bounds` on an axis."""
        places = [whole.narrow(axis, start, stop - start) for start, stop in pairwise(bounds)]
        others = [rank for rank in range(self.size) if rank != self.rank]

        def through_a_buffer() -> None:
            parts = self.swap(own, [place.numel() for place in places])
            for place, part in zip(places, parts, strict=True):
                place.copy_(part.view(place.shape))

        def in_place() -> None:
            """As for one row. Gloo sends these on the caller's thread, which saves two wake-ups."""
            try:
                works = [self._backend.recv([places[rank]], rank, 0) for rank in others]
                sent = [places[self.rank].copy_(own)]
                works += [self._backend.send(sent, rank, 0) for rank in others]
                for work in works:
                    work.wait()
            except RuntimeError as error:
                raise _lost(error) from error

        is_dense = all(each.numel() and each.is_contiguous() for each in places)
        return in_place if own.is_cpu and is_dense else through_a_buffer

    def send(self, tensor: Tensor, target: int, *patience: timedelta) -> None:
        if tensor.numel():
            with failing():
                self._backend.send([tensor.contiguous()], target, 0).wait(*patience)

    def receive(self, dense: Tensor, source: int, *patience: timedelta) -> None:
        if dense.numel():
            with failing():
                self._backend.recv([dense], source, 0).wait(*patience)

    def post(self, message: Any, target: int, is_patient: bool = False) -> None:
        """As JSON, so that what a rank receives is never code."""
        data = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        for tensor in torch.tensor([len(data)]), data:
            self.send(tensor, target, *[_FOREVER] * is_patient)

    def collect(self, source: int) -> Any:
        """It waits for as long as the source lives."""
        self.receive(length := torch.zeros(1, dtype=torch.int64), source, _FOREVER)
        self.receive(data := torch.empty(int(length), dtype=torch.uint8), source)
        return json.loads(data.numpy().tobytes())
