"""Lowers plans and products to Triton. PyTorch supplies device memory, streams and graphs.

Every module here needs the `gpu` extra, so callers go through `require_extra` and import late.
"""

from functools import cache
from importlib.util import find_spec

from tilewright.errors import DeviceError


@cache
def require_extra() -> None:
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        raise DeviceError(
            f"the GPU back end needs {' and '.join(missing)}: install the gpu extra, "
            'with pip install ".[gpu]" in the checkout'
        )
