"""Lowers plans and products to Triton. PyTorch supplies device memory, streams and graphs.

Every module here needs the `gpu` extra, so callers go through `require_extra` and import late.
"""

from functools import cache

from tilewright import errors


@cache
def require_extra() -> None:
    errors.require_extra("gpu", "the GPU back end", "torch", "triton", error=errors.DeviceError)
