"""The generated code with which every thread walks a plan.

A step is one stage of one kernel. Its tiles are dealt to the threads in runs of neighbours, so that
each thread streams through memory; a thread that finishes its own run takes from the others'.
Whoever finishes a step's last tile opens the next step. Nobody waits for a thread to arrive, so a
descheduled worker delays nothing but the tile that it holds.

A step is announced by its ticket: a serial number and a count of tiles. Serial numbers only grow,
so a late worker's claim fails, and a worker reads the plan only while it holds a claim.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.backends.cpu.builder import Builder, Module, Variable
from tilewright.backends.cpu.frame import STATUS
from tilewright.backends.cpu.values import Int, Pointer, Value

# The pool's state in 64-bit words. Words that different threads write are 128 bytes apart.
APART = 16
TICKET, STEP, FRAME, END, THREAD_COUNT, FINISHED = range(6)
UNFINISHED, SLEEPERS, MUTEX, CONDITION, CLAIMS = range(APART, 6 * APART, APART)
# A step is two functions and the address of its list of buffers.
COUNT_FUNCTION, TILE_FUNCTION, BUFFERS, STEP_WORDS = range(4)

TILE_BITS = 26  # of a ticket or a claim; the serial number has the rest and may wrap around
MAX_TILES = (1 << TILE_BITS) - 1
SPINS = 256  # before a waiting thread starts to offer its core to others
YIELDS = 2000  # before a worker sleeps: about a millisecond, which spans the gap between two tokens

EXPORTS = ("initialize", "work", "run")
_IS_X86 = platform.machine() in ("x86_64", "AMD64")
_INT = ("int32", 1)


def emit_walker(module: Module) -> None:
    module.define("advance", "int64* int64* int64", _advance, export=False)
    module.define("help", "int64* int64 int64", _help, export=False)
    module.define("initialize", "int64*", _initialize)
    module.define("work", "int64*", _work)
    module.define("run", "int64* int64* int64 int64", _run)


def _initialize(k: Builder, pool: Pointer) -> None:
    k.call("pthread_mutex_init", pool + MUTEX, 0, returns=_INT)
    k.call("pthread_cond_init", pool + CONDITION, 0, returns=_INT)


@contextmanager
def _locked(k: Builder, pool: Pointer) -> Iterator[None]:
    k.call("pthread_mutex_lock", pool + MUTEX, returns=_INT)
    yield
    k.call("pthread_mutex_unlock", pool + MUTEX, returns=_INT)


@contextmanager
def _denormals_flushed(k: Builder) -> Iterator[None]:
    """x86 takes a hundred cycles over a denormal. The caller's mode is restored afterwards."""
    if not _IS_X86:
        yield
        return
    modes = k.stack("int32", 2)
    k.call("llvm.x86.sse.stmxcsr", modes)
    modes[1] = 0x9FC0  # round to nearest, no exceptions, denormals read and written as zero
    k.call("llvm.x86.sse.ldmxcsr", modes + 1)
    yield
    k.call("llvm.x86.sse.ldmxcsr", modes)


def _poll(k: Builder, pool: Pointer, thread: Int, seen: Variable, waited: Variable) -> None:
    """Help with the open step if it is new, then pause."""
    ticket = (pool + TICKET).load_atomic()
    with k.when(~ticket.equals(seen.value)):
        k.call("help", pool, ticket, thread)
        seen.value, waited.value = ticket, 0
    if _IS_X86:
        k.call("llvm.x86.sse2.pause")
    with k.when(waited.value >= SPINS):
        k.call("sched_yield", returns=_INT)
    waited.value += 1


def _run_tile(k: Builder, pool: Pointer, step: Pointer, *tile: Value | int) -> None:
    k.call_address(step[TILE_FUNCTION], pool[FRAME], step[BUFFERS], *tile)


def _advance(k: Builder, pool: Pointer, first: Pointer, thread: Value) -> None:
    """Open the next step that is worth sharing, and run those before it."""
    with k.loop(first.address, pool[END], 8 * STEP_WORDS) as address:
        step = k.pointer(address, "int64")
        with k.when(k.pointer(pool[FRAME], "int64")[STATUS].equals(0)):
            tiles = k.call_address(step[COUNT_FUNCTION], pool[FRAME], step[BUFFERS])
            shared = (tiles > 1) & (tiles <= MAX_TILES) & (pool[THREAD_COUNT] > 1)
            with k.when(shared):
                pool[STEP], pool[UNFINISHED] = address, tiles
                (pool + TICKET).atomic("xchg", (pool[TICKET] | MAX_TILES) + 1 + tiles)
                with k.when((pool + SLEEPERS).load_atomic() > 0), _locked(k, pool):
                    k.call("pthread_cond_broadcast", pool + CONDITION, returns=_INT)
            k.return_if(shared)
            with k.loop(0, tiles) as tile:
                _run_tile(k, pool, step, tile, thread, tile.equals(0).astype("int64"))
    (pool + FINISHED).atomic("xchg", 1)


def _help(k: Builder, pool: Pointer, ticket: Value, thread: Value) -> None:
    """Run tiles of the ticket's step until none is left to claim."""
    threads, tiles, serial = pool[THREAD_COUNT], ticket & MAX_TILES, ticket & ~MAX_TILES
    is_first = k.variable(1)
    with k.loop(thread, thread + threads) as turn:
        owner = turn % threads
        start, stop = owner * tiles // threads, (owner + 1) * tiles // threads
        claim, done = pool + CLAIMS + owner * APART, k.variable(0)
        with k.repeat() as leave_if:
            seen = claim.load_atomic()
            # A claim from an earlier step counts as none; one from a later step exceeds any run.
            taken = (seen - serial < 0).select(0, seen - serial)
            leave_if(taken >= stop - start)
            with k.when(claim.replace(seen, serial + taken + 1)):
                step = k.pointer(pool[STEP], "int64")
                _run_tile(k, pool, step, start + taken, thread, is_first.value)
                is_first.value, done.value = 0, done.value + 1
        with k.when(done.value > 0):
            was_last = (pool + UNFINISHED).atomic("sub", done.value).equals(done.value)
            with k.when(was_last):
                k.call("advance", pool, k.pointer(pool[STEP], "int64") + STEP_WORDS, thread)
        k.return_if(~(pool + TICKET).load_atomic().equals(ticket))


def _work(k: Builder, start: Pointer) -> None:
    """A worker's whole life. `start` holds the pool's address and the worker's number."""
    pool, thread = k.pointer(start[0], "int64"), start[1]
    seen, waited = k.variable(0), k.variable(0)
    with _denormals_flushed(k), k.repeat():
        _poll(k, pool, thread, seen, waited)
        with k.when(waited.value > SPINS + YIELDS), _locked(k, pool):
            (pool + SLEEPERS).atomic("add", 1)
            with k.repeat() as leave_if:
                leave_if(~(pool + TICKET).load_atomic().equals(seen.value))
                k.call("pthread_cond_wait", pool + CONDITION, pool + MUTEX, returns=_INT)
            (pool + SLEEPERS).atomic("sub", 1)


def _run(k: Builder, pool: Pointer, steps: Pointer, count: Value, frame: Value) -> None:
    """Run a plan to its end, with the caller as thread 0."""
    pool[FRAME], pool[END], pool[FINISHED] = frame, (steps + count * STEP_WORDS).address, 0
    seen, waited = k.variable(pool[TICKET]), k.variable(0)
    with _denormals_flushed(k):
        k.call("advance", pool, steps, 0)
        with k.repeat() as leave_if:
            leave_if((pool + FINISHED).load_atomic() > 0)
            _poll(k, pool, 0, seen, waited)
