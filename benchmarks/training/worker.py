"""One row on one engine, in a process of its own."""

import sys
from functools import partial

from ..worker import Requests, seconds, serve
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

    return {"seconds": partial(seconds, call)}


if __name__ == "__main__":
    serve(load)
