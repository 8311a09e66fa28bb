"""Arrays in nameless files, which the system can drop from memory while they are not in use."""

import mmap
import os
import sys

import numpy as np

from tilewright import store
from tilewright.hardware.memory import lazy_zeros

FILE_BYTES = 128 << 20  # at least, since each holds a descriptor


class Spill:
    """Deals out zero bytes from the cache's folder, or from memory if that has no room."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def __call__(self, nbytes: int) -> np.ndarray:
        if nbytes > len(self._free):
            self._free = _mapped(max(nbytes, FILE_BYTES))
        taken, self._free = self._free[:nbytes], self._free[nbytes + -nbytes % 64 :]
        return taken


def _mapped(nbytes: int) -> np.ndarray:
    import tempfile

    try:
        with tempfile.TemporaryFile(dir=store.made_folder()) as file:
            # Blocks are taken now: on a full disk, writing to a map of holes would be fatal.
            if sys.platform == "linux":
                os.posix_fallocate(file.fileno(), 0, nbytes)
            else:
                file.writelines(bytes(1 << 20) for _ in range(0, nbytes, 1 << 20))
                file.flush()
            return np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.uint8)
    except OSError:
        return lazy_zeros(nbytes, huge_pages=False)
