"""Runs tests on the GPU back end: on a GPU if there is one, and else in Triton's interpreter."""

import os
from functools import partial

import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is first imported

import triton.language as tl  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright.backends.gpu.device import Device  # noqa: E402

GPU = "cuda" if HAS_GPU else "cuda-interpreted"
TORCH_DEVICE = "cuda" if HAS_GPU else "cpu"


def examples(device, count):
    """How many random cases to draw. The interpreter is slow, and a GPU compiles for each."""
    return count if device == "cpu" else max(count // 8, 6)


def default_to_gpu(monkeypatch):
    for name in ("jit", "load", "matmul", "gemm", "pack", "grouped_matmul"):
        monkeypatch.setattr(tw, name, partial(getattr(tw, name), device="cuda"))
    # Whatever a kernel reads that none has written is then NaN, or -1.
    empty = Device.empty

    def poisoned(*arguments):
        tensor = empty(*arguments)
        tensor.view(-1).view(torch.uint8).fill_(0xFF)
        return tensor

    monkeypatch.setattr(Device, "empty", poisoned)


def hasten_interpreter():
    """It patches Triton's modules again for each call of a function, which is most of its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        modules = tuple(function.__globals__.get(name) in (tl, tl.core) for name in ("tl", "core"))
        if modules not in patched:
            patched.add(modules)
            return patch(function)
        return None

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
