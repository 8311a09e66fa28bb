"""All that is particular to a vendor or a generation of GPU. Another is one more row."""

import re
from typing import NamedTuple

from tilewright.errors import DeviceError


class Target(NamedTuple):
    backend: str  # as Triton names them
    arch: int | str
    serves: str  # the architectures that take this row, as a pattern
    warp_size: int
    units: int  # multiprocessors, or compute units
    shared_bytes: int  # for one program
    stages: int  # the deepest pipeline of loads that pays
    float8: str | None  # PyTorch's name for the 8-bit floats that its matrix units take
    has_tma: bool  # a copy engine for tiles, with which persistent programs overlap their tiles
    assembly: str
    matrix_instruction: str
    torch_device: str = "cuda"
    name: str = ""  # of a real device, which has its own counts


E4M3, E4M3_FNUZ = "float8_e4m3fn", "float8_e4m3fnuz"
TARGETS = {
    "sm_80": Target("cuda", 80, "8[0-8]", 32, 108, 163 << 10, 5, None, False, "ptx", "mma.sync"),
    "sm_89": Target("cuda", 89, "89", 32, 58, 99 << 10, 4, E4M3, False, "ptx", "mma.sync"),
    "sm_90": Target("cuda", 90, r"9\d|\d{3}", 32, 132, 227 << 10, 6, E4M3, True, "ptx", "wgmma"),
    "gfx942": Target(
        "hip", "gfx942", "gfx942", 64, 304, 64 << 10, 2, E4M3_FNUZ, False, "amdgcn", "v_mfma"
    ),
    "gfx90a": Target(
        "hip", "gfx90a", "gfx.*", 64, 104, 64 << 10, 2, None, False, "amdgcn", "v_mfma"
    ),
}


def row_for(backend: str, arch: int | str) -> Target:
    for target in TARGETS.values():
        if target.backend == backend and re.fullmatch(target.serves, str(arch)):
            return target
    raise DeviceError(
        f"this GPU ({backend} {arch}) is not supported: "
        "it takes NVIDIA's from compute capability 8.0, or AMD's"
    )
