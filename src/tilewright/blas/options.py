"""The last argument of a kernel, for the calls that need more than operands."""

import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from tilewright.backends.cpu.matmul.binding import Options
from tilewright.backends.cpu.matmul.job import ALGORITHMS, MOST_PARTS, Job
from tilewright.backends.cpu.pool import address

_DTYPE = Options.dtype()
_ALPHA_OFFSET = 8 * (Options.index("job") + Job.index("alpha"))  # beta follows it
NAMED_SETTINGS = {name: {"algorithm": number} for number, name in enumerate(ALGORITHMS, 1)}
NAMED_SETTINGS["split"] = {"parts": MOST_PARTS}


def options(
    alpha: float = 1.0,
    beta: float = 0.0,
    settings: Mapping[str, int] | None = None,
    tail: bytes = b"",
) -> np.ndarray:
    memory = bytearray(_DTYPE.itemsize) + tail
    struct.pack_into("dd", memory, _ALPHA_OFFSET, alpha, beta)
    record = np.ndarray((), _DTYPE, memory)
    for name, value in settings.items() if settings else ():
        record["job"]["settings"][name] = value
    return record


def for_groups(counts: Sequence[int]) -> np.ndarray:
    """Each matrix of b takes so many rows. Their bounds follow the record, and live as long."""
    bounds = struct.pack(f"{len(counts) + 1}q", *accumulate(counts, initial=0))
    record = options(tail=bounds)
    job = record["job"]
    job["groups"], job["m"] = address(record) + _DTYPE.itemsize, max(counts, default=0)
    return record


def options_for(algorithm: str | None) -> np.ndarray:
    """Asks for one of the kernels' own algorithms. Any other name leaves the choice to them."""
    return options(settings=NAMED_SETTINGS.get(algorithm or ""))
