"""The last argument of a kernel, for the calls that need more than operands."""

from collections.abc import Mapping

import numpy as np

from tilewright.backends.cpu.matmul.binding import Options


def options(
    alpha: float = 1.0, beta: float = 0.0, settings: Mapping[str, int] | None = None
) -> np.ndarray:
    record = np.zeros((), Options.dtype())
    job = record["job"]
    job["alpha"], job["beta"] = np.array([float(alpha), float(beta)]).view(np.int64)
    for name, value in settings.items() if settings else ():
        job["settings"][name] = value
    return record
