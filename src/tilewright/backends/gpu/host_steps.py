"""Collectives among a plan's launches. NCCL's follow the current stream, as kernels do."""

from tilewright.backends.collectives import prepared
from tilewright.backends.gpu.frame import Frame
from tilewright.backends.gpu.launch import Launch


class _Collective:
    """Stands in for a kernel."""

    @staticmethod
    def run(frame: Frame, **_: object) -> None:
        prepared(frame.kernel, frame.sizes.current, frame.buffers.__getitem__)()


def launches(frame: Frame) -> list[Launch]:
    return [Launch(_Collective, (1,), frame)]
