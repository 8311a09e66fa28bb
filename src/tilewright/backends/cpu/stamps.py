"""A profiler's log of when each thread worked on each step. The walker fills it in."""

import time
from functools import partial

import numpy as np

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.values import Int, Pointer, Value

START, END, TILES, ENTRY_WORDS = range(4)  # entries are [threads, steps, ENTRY_WORDS]
_FIRST_STEP, _THREAD_WORDS = range(2)  # in its head
_SPARE = 6  # entries before each thread's, which keep cache lines apart and hold the head

now = partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)


def new_log(threads: int, steps: int, first_step: int) -> np.ndarray:
    """For the table of steps at an address."""
    log = np.zeros((threads, _SPARE + steps, ENTRY_WORDS), np.int64)
    log[0, 0, _FIRST_STEP], log[0, 0, _THREAD_WORDS] = first_step, (_SPARE + steps) * ENTRY_WORDS
    return log


def of_one_step(start: int, end: int) -> np.ndarray:
    log = np.empty((1, _SPARE + 1, ENTRY_WORDS), np.int64)
    log[0, _SPARE] = start, end, 1
    return log


def entries(log: np.ndarray) -> np.ndarray:
    return log[:, _SPARE:]


def stamp(log: Value, step: Value, step_bytes: int, thread: Int, tiles: Value | None) -> None:
    """That a thread starts on a step, or has run some of its tiles. A `log` of 0 is none."""
    k = log.k
    with k.when(log > 0):
        head = k.pointer(log, "int64")
        number = (step - head[_FIRST_STEP]) // step_bytes
        entry: Pointer = head + thread * head[_THREAD_WORDS] + (_SPARE + number) * ENTRY_WORDS
        entry[START if tiles is None else END] = _nanoseconds(k)
        if tiles is not None:
            entry[TILES] += tiles


def _nanoseconds(k: Builder) -> Value:
    timespec, clock = k.stack("int64", 2), k.value(time.CLOCK_MONOTONIC, "int32")
    k.call("clock_gettime", clock, timespec, returns=("int32", 1))
    return timespec[0] * 10**9 + timespec[1]
