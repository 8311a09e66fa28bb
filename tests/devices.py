"""Runs tests on the GPU back end: on a GPU if there is one, and else in Triton's interpreter."""

import os
from dataclasses import replace
from functools import cache, partial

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


def stand_in_for_cusparselt(monkeypatch):
    """With no GPU, a dense transpose takes the place of its matrix."""

    def from_dense(transpose):
        transpose.packed = transpose
        return transpose

    if not HAS_GPU:
        monkeypatch.setattr(torch.backends.cusparselt, "is_available", lambda: True)
        sparse = torch.sparse.SparseSemiStructuredTensorCUSPARSELT
        monkeypatch.setattr(sparse, "from_dense", from_dense)


def hasten_interpreter():
    if HAS_GPU:
        return
    _patch_once_a_launch()
    _remember_shapes()
    # It repeats all integer arithmetic in 64 bits, for an assertion that only debugging makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once_a_launch():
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


def _remember_shapes():
    """It builds and checks shapes anew for each value, which takes far longer than NumPy's work."""
    make_type, make_tensor, types, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, type(shape), *map(repr, shape)
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key], element_ty=element_ty)

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor
    np_dtype = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: np_dtype(
        tl.uint64 if kind.scalar.is_ptr() else kind.scalar
    )
