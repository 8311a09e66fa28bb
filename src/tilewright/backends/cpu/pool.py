"""The process's one thread pool and arena. Calls take turns on them."""

import ctypes
import os
import signal
import threading
from functools import cache

import numpy as np

from tilewright.backends.cpu import walker
from tilewright.backends.cpu.isa import PORTABLE
from tilewright.backends.cpu.native import Library
from tilewright.hardware.memory import lazy_zeros
from tilewright.hardware.resources import thread_count

KEPT_ARENA_BYTES = 256 << 20  # a larger arena is returned to the system after its call
_STACK_BYTES = 8 << 20
_WORD = ctypes.c_void_p


def address(array: np.ndarray) -> int:
    return int(array.ctypes.data)


@cache
def _walker() -> Library:
    return Library("walker", PORTABLE, walker.EXPORTS, walker.emit_walker)


class Pool:
    """Workers run generated code only, for the life of the process, and never take the GIL."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._lock = threading.Lock()
        self._arena, self._arena_address = np.empty(0, np.uint8), 0
        library, libc = _walker(), ctypes.CDLL(None)
        self._run = ctypes.CFUNCTYPE(None, _WORD, _WORD, ctypes.c_int64, _WORD)(
            library.address("run")
        )
        words = walker.CLAIMS + threads * walker.APART
        self._state = lazy_zeros(8 * (words + 2 * threads)).view(np.int64)
        self._state[walker.THREAD_COUNT] = threads
        self._address = address(self._state)
        ctypes.CFUNCTYPE(None, _WORD)(library.address("initialize"))(self._address)
        # The workers outlive the interpreter's shutdown, so their code and state are never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._state, library)))

        attributes = ctypes.create_string_buffer(128)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
        # Workers inherit this mask, which leaves Ctrl-C to threads that can act on it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            for thread, start in enumerate(self._state[words:].reshape(-1, 2)[1:], 1):
                start[:] = self._address, thread
                entry = _WORD(library.address("work"))
                # If the system refuses a thread, the others take its tiles.
                libc.pthread_create(ctypes.byref(_WORD()), attributes, entry, _WORD(address(start)))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            libc.pthread_attr_destroy(attributes)

    def run(
        self, steps: int, count: int, frame: np.ndarray, arena_slot: int, arena_bytes: int
    ) -> None:
        """Walk `count` steps from the address `steps`, with the GIL released."""
        with self._lock:
            arena, frame[arena_slot] = self._arena, self._arena_address
            if arena_bytes > len(arena):
                arena = lazy_zeros(arena_bytes)
                frame[arena_slot] = address(arena)
                if arena_bytes <= KEPT_ARENA_BYTES:
                    self._arena, self._arena_address = arena, address(arena)
            self._run(self._address, steps, count, address(frame))


_pool: Pool | None = None
_starting = threading.Lock()


def shared_pool() -> Pool:
    global _pool
    if _pool is None:
        with _starting:
            _pool = _pool or Pool(thread_count())
    return _pool


def _forget_pool() -> None:
    """A forked child has none of the workers, and may have a lock that nobody will release."""
    global _pool, _starting
    _pool, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_pool)
