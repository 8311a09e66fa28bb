"""The state of a loaded library: its instruction set, its thread count and its pools.

It takes no lock of its own, so a fork can never catch one held.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.backends.cpu import walker
from tilewright.backends.cpu.builder import Builder, Module
from tilewright.backends.cpu.isa import ISAS, Isa, allowed
from tilewright.backends.cpu.matmul.job import Job
from tilewright.backends.cpu.values import Int, Pointer, Value
from tilewright.hardware.resources import MAX_THREADS
from tilewright.interop.clib import cores, detect, libc
from tilewright.interop.clib.kernels import Kernel, owner
from tilewright.interop.clib.status import Status, refuse


class Entry(NamedTuple):
    """A public function, as `Module.define` takes it."""

    parameters: str
    body: Callable[..., Int | None]


@dataclass(frozen=True)
class Runtime:
    isas: tuple[Isa, ...]  # best first; the last runs everywhere

    def emit(self, module: Module) -> None:
        module.define("forget_pools", "", _forget_pools, export=False)
        module.define("start", "", self._start, export=False)
        module.define("chosen_isa", "", _chosen_isa, export=False)
        libc.run_on_load(module, "chosen_isa")

    def entries(self) -> dict[str, Entry]:
        return {
            "tilewright_isa": Entry("", self._isa_name),
            "tilewright_get_num_threads": Entry("", _threads),
            "tilewright_set_num_threads": Entry("int32", _set_threads),
        }

    def run(self, k: Builder, job: Job, *choices: Kernel, which: Int = 0) -> Value:
        """Run one of these kernels. Returns whether memory ran out."""
        symbols = [
            each.symbol(owner(each, isa, self.isas)) for each in choices for isa in self.isas
        ]
        table = libc.function_table(k, f"table_{symbols[0]}", symbols)
        kernel, failed = table[which * len(self.isas) + k.call("chosen_isa")], k.variable(1)
        pool = k.outline(_pool)
        with k.when(~pool.equals(0)):
            failed.value = k.call_address(kernel, pool, job.words)
        return failed.value > 0

    def _start(self, k: Builder) -> None:
        libc.call(k, "pthread_atfork", 0, 0, k.function_address("forget_pools"))
        ceiling, permitted = libc.setting(k, "TILEWRIGHT_ISA"), k.variable(0)
        for name in ("", *ISAS):
            with k.when(libc.call_int(k, "strcasecmp", ceiling, name).equals(0)):
                permitted.value = self._mask(name)
        with k.when(permitted.value.equals(0)):
            libc.complain(k, f"ignoring TILEWRIGHT_ISA='%s': use one of {', '.join(ISAS)}", ceiling)
            permitted.value = self._mask("")
        for index, isa in reversed(list(enumerate(self.isas))):
            with k.when((permitted.value >> index & 1 > 0) & detect.can_run(k, isa)):
                libc.static(k, "isa")[0] = index

    def _mask(self, ceiling: str) -> int:
        """A bit for each of `isas` that this value of TILEWRIGHT_ISA allows."""
        names = {isa.name for isa in allowed(ceiling)}
        return sum(1 << index for index, isa in enumerate(self.isas) if isa.name in names)

    def _isa_name(self, k: Builder) -> Value:
        *better, least = (isa.name for isa in self.isas)
        return libc.text_at(k, k.call("chosen_isa"), better, least)


def _chosen_isa(k: Builder) -> Value:
    """Its index. When preloaded, we may be called by a library that is initialised before us."""
    libc.call(k, "pthread_once", libc.static(k, "once"), k.function_address("start"))
    return libc.static(k, "isa")[0]


def _threads(k: Builder) -> Value:
    """The default is worked out late, so that it sees an affinity that the program has set."""
    threads = libc.static(k, "threads")
    with k.repeat() as leave_if:
        count = threads.load_atomic()
        leave_if(count > 0)
        threads.replace(count, k.outline(cores.thread_count))
    return count


def _set_threads(k: Builder, count: Value) -> None:
    refuse(k, Status.BAD_OPTION, (count < 0) | (count > MAX_THREADS))
    new = count.astype("int64")
    old = libc.static(k, "threads").atomic("xchg", new)
    pool = (_pools(k) + old).load_atomic()
    with k.when(~(pool.equals(0) | old.equals(new))):
        libc.call(k, walker.REST, pool)


def _pools(k: Builder) -> Pointer:
    """One for each thread count, as a product under way was planned for its own."""
    return libc.static(k, "pools", MAX_THREADS + 1)


def _pool(k: Builder) -> Value:
    """Its address, or 0. Its workers start with the first product that is worth sharing."""
    threads = k.outline(_threads)
    slot = _pools(k) + threads
    with k.when(slot.load_atomic().equals(0)):
        fresh = libc.call(k, walker.CREATE, threads)
        with k.when(~slot.replace(k.value(0), fresh)):  # another caller was faster
            libc.call(k, "free", fresh)
    return slot.load_atomic()


def _forget_pools(k: Builder) -> None:
    """A forked child has none of the workers, and may have a lock that nobody will release."""
    _pools(k).clear(MAX_THREADS + 1)
