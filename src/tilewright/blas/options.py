"""The last argument of a kernel, for the calls that need more than operands."""

import struct
from collections.abc import Mapping

import numpy as np

from tilewright.backends.cpu.matmul.binding import Options
from tilewright.backends.cpu.matmul.job import ALGORITHMS, MOST_PARTS, Job

_DTYPE = Options.dtype()
_ALPHA_OFFSET = 8 * (Options.index("job") + Job.index("alpha"))  # beta follows it
NAMED_SETTINGS = {name: {"algorithm": number} for number, name in enumerate(ALGORITHMS, 1)}
NAMED_SETTINGS["split"] = {"parts": MOST_PARTS}


def options(
    alpha: float = 1.0, beta: float = 0.0, settings: Mapping[str, int] | None = None
) -> np.ndarray:
    memory = bytearray(_DTYPE.itemsize)
    struct.pack_into("dd", memory, _ALPHA_OFFSET, alpha, beta)
    record = np.ndarray((), _DTYPE, memory)
    for name, value in settings.items() if settings else ():
        record["job"]["settings"][name] = value
    return record


def options_for(algorithm: str | None) -> np.ndarray:
    """Asks for one of the kernels' own algorithms. Any other name leaves the choice to them."""
    return options(settings=NAMED_SETTINGS.get(algorithm or ""))
