"""One row on one engine, in a process of its own."""

import sys
from time import perf_counter

from ..worker import Requests, serve
from .work import ROWS


def load() -> Requests:
    name, engine = sys.argv[1:]
    row, shape = name.partition("-")[0], ROWS[name].shape
    if engine == "tilewright":
        from . import ours

        call = getattr(ours, row)(*shape)
    else:
        import torch

        from . import peers

        prepare = torch.compile if engine == "compile" else lambda function: function
        is_onnx = engine == "onnxruntime"
        call = peers.resnet_in_onnxruntime() if is_onnx else getattr(peers, row)(prepare, *shape)

    def seconds(calls: int) -> float:
        start = perf_counter()
        for _ in range(calls):
            call()
        return (perf_counter() - start) / calls

    return {"seconds": seconds}


if __name__ == "__main__":
    serve(load)
