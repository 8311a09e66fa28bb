"""The processes of one job, and how they find each other."""

import atexit
import ctypes
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from tilewright.errors import InputError, RankError, require_extra

if TYPE_CHECKING:
    from tilewright.distributed.group import Group

STORE_VARIABLE = "TILEWRIGHT_RANKS_FILE"  # for local ranks, in place of a store on the network
TIMEOUT_VARIABLE = "TILEWRIGHT_RANK_TIMEOUT"
MEETING_SECONDS, TRAINING_SECONDS, LONGEST_SECONDS = 300, 1800, 10**8 - 1
_LOOPBACK = None, "localhost", "127.0.0.1", "::1"  # without an address, ranks meet in a file


def rank() -> int:
    """This process's number under torchrun, or 0."""
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    """How many processes torchrun started, or 1."""
    return int(os.environ.get("WORLD_SIZE", 1))


def timeout(default: float) -> float:
    """The seconds for which a rank waits for another."""
    setting = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    if setting and not (setting.isdecimal() and 0 < int(setting) <= LONGEST_SECONDS):
        raise InputError(f"{TIMEOUT_VARIABLE} must be a whole number of seconds, not {setting!r}")
    return int(setting or default)


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads started here do not preempt others when they wake.

    Gloo's reader would preempt the thread that holds its lock, and then spin for a whole time
    slice. With every core busy, that triples the time of a small exchange.
    """
    is_usual = sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER
    with ExitStack() as stack:
        if is_usual:
            with suppress(OSError):  # some sandboxes forbid it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


_gloo_groups = WeakSet[Any]()


@atexit.register
def _keep_gloo_groups() -> None:
    """Their destructor joins their threads, and would wait for ever while Python shuts down.

    A thread needs the GIL to let go of its last tensor, and is then never given it.
    """
    for backend in _gloo_groups:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


class World:
    """Read from torchrun's variables. `watch` may raise, to end the wait for the other ranks."""

    def __init__(self, variables: Mapping[str, str], watch: Callable[[], None] = lambda: None):
        require_extra("torch", "work on several ranks", "torch")
        import torch.distributed as dist

        self.rank, self.size = int(variables.get("RANK", 0)), int(variables.get("WORLD_SIZE", 1))
        self.local_rank = int(variables.get("LOCAL_RANK", self.rank))
        self.local_size = int(variables.get("LOCAL_WORLD_SIZE", self.size))
        # Launchers other than torchrun need not say how many ranks share a host.
        is_known = "LOCAL_WORLD_SIZE" in variables or variables.get("MASTER_ADDR") in _LOOPBACK
        self._is_one_host = is_known and self.local_size == self.size
        self._groups = itertools.count()
        if self.size == 1:
            self._store: Any = dist.HashStore()
        elif path := variables.get(STORE_VARIABLE):
            self._store = dist.FileStore(path, -1)
        else:
            try:
                self._store, _, _ = next(dist.rendezvous("env://", self.rank, self.size))
            except ValueError as error:  # a variable is missing
                raise RankError(f"{error}: use torchrun, or unset WORLD_SIZE") from None
        self._session = self._meet(watch)

    def _meet(self, watch: Callable[[], None]) -> str:
        """A name that is new, since torchrun keeps its store, and the keys in it, over restarts."""
        store, own = self._store, os.urandom(8).hex()
        deadline = time.monotonic() + MEETING_SECONDS
        store.set(f"tilewright/token/{self.rank}", own)
        while not store.check([f"tilewright/session/{own}"]):
            if self.rank == 0:
                keys = [f"tilewright/token/{other}" for other in range(1, self.size)]
                for key in (key for key in keys if store.check([key])):
                    store.set(f"tilewright/session/{store.get(key).decode()}", own)
                if store.add(f"tilewright/met/{own}", 0) == self.size - 1:
                    return own
            watch()
            if time.monotonic() > deadline:
                raise RankError(f"the {self.size} ranks did not meet within {MEETING_SECONDS} s")
            time.sleep(0.02)
        session: str = store.get(f"tilewright/session/{own}").decode()
        store.add(f"tilewright/met/{session}", 1)
        return session

    def group(self, members: Sequence[int], seconds: float, on_gpu: bool = False) -> Group:
        """Every rank calls this in the same order, each with the members of its own group."""
        import torch.distributed as dist

        from tilewright.distributed.group import Group, failing

        name = f"tilewright/{self._session}/{next(self._groups)}/{members[0]}"
        place = dist.PrefixStore(name, self._store), members.index(self.rank), len(members)
        if len(members) == 1:
            return Group(None, 0, 1)
        gloo: Any = dist.ProcessGroupGloo
        options: Any = dist.ProcessGroupNCCL.Options() if on_gpu else gloo._Options()
        options._timeout = timedelta(seconds=seconds)
        with failing():
            if on_gpu:
                return Group(dist.ProcessGroupNCCL(*place, options), *place[1:])
            with _starting_patient_threads():
                options._devices = [self._network(gloo)]
                _gloo_groups.add(backend := gloo(*place, options))
                return Group(backend, *place[1:])

    def _network(self, gloo: Any) -> Any:
        if self._is_one_host:
            return gloo.create_device(hostname="127.0.0.1")
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            return gloo.create_device(interface=interface.split(",")[0])
        return gloo.create_default_device()

    def own_device(self, device: str) -> str:
        """Each rank of a host takes its own GPU."""
        name = str(device).lower()
        if name.startswith("cuda:") and self.local_size > 1:
            raise InputError(
                f"with several ranks, use the device cuda and not {name}: "
                "CUDA_VISIBLE_DEVICES chooses among the GPUs"
            )
        if name != "cuda":
            return device
        import torch

        return f"cuda:{self.local_rank}" if torch.cuda.is_available() else device


@cache
def own_world() -> World:
    """The job that this process was started in."""
    return World(os.environ)


@cache
def everyone(on_gpu: bool, /) -> Group:
    """For training. A rank may pause for long there, to evaluate or to read data."""
    world = own_world()
    return world.group(range(world.size), timeout(TRAINING_SECONDS), on_gpu)
