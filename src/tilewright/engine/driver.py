"""How callers on several threads share one scheduler.

There is no background thread. A caller with nothing to collect becomes the driver and runs one
step for everybody, so a lone caller pays for no hand-off, and Ctrl-C lands in the caller's code.

Nothing here repairs a step that was cut short, by an exception or by a fork. The scheduler is
thrown away, and each caller that is still alive submits its requests to the new one. On the CPU,
results do not depend on batching, so recomputing gives the same tokens.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable

from tilewright.engine.requests import Request
from tilewright.engine.scheduler import MAX_RUNNING, Scheduler

_NOW = "now"


def _await_end(turn: threading.Lock) -> None:
    """The time limit is for a lock that an interrupted waiter has left taken."""
    if turn.acquire(timeout=0.1):
        turn.release()


class _Call:
    """The requests of one caller. Only that caller uses it, apart from posts to the inbox."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self.backlog = enumerate(requests)
        self.active: dict[int, Request] = {}
        self.inbox: deque[int] = deque()  # indices of requests that have changed
        self.scheduler: Scheduler | None = None

    def submit_to(self, scheduler: Scheduler) -> None:
        if scheduler is not self.scheduler:
            self.scheduler = scheduler
            for request in self.active.values():
                scheduler.submit(request)
                request.report()  # the step that was cut short may not have got to this
        # Only a step's worth is queued at a time, so other callers need not wait for the rest.
        while len(self.active) < MAX_RUNNING and (entry := next(self.backlog, None)):
            index, request = entry
            self.active[index] = request
            request.report_to(self.inbox, index)
            if request.finished:
                request.report()
            scheduler.submit(request)


class Driver:
    """Runs requests to their end, batching those of all threads together."""

    def __init__(
        self, new_scheduler: Callable[[], Scheduler], step: Callable[[Scheduler], None]
    ) -> None:
        self._new_scheduler = new_scheduler
        self._step = step
        self.restart()
        _drivers.add(self)

    def restart(self) -> None:
        """Forget all work in progress. No other thread may be using the driver."""
        self._turns: dict[str, threading.Lock] = {}  # that of whoever may change the scheduler
        self._retire_due = False
        self._torn = False  # set while the scheduler is changing, so it stays set if that fails
        self.scheduler = self._new_scheduler()

    def run(self, requests: Iterable[Request]) -> Generator[int]:
        """Yield a request's index whenever it may have changed, until all have finished.

        A request is taken only when there is room for it. An iterator that has run dry is asked
        again before each step. Closing or dropping the generator cancels what is left.
        """
        call = _Call(requests)
        try:
            while True:
                call.submit_to(self.scheduler)
                if not call.active:
                    return
                if not call.inbox and (other_turn := self._take_turn(call)):
                    _await_end(other_turn)
                while call.inbox:
                    index = call.inbox.popleft()
                    if index in call.active:
                        if call.active[index].finished:
                            del call.active[index]
                        yield index
        finally:
            # This never waits for a step, so it is safe in a finaliser on any thread.
            for request in call.active.values():
                request.cancel()
            self._take_turn(None)

    def _take_turn(self, call: _Call | None) -> threading.Lock | None:
        """Run a step if `call` needs one, then free the pages of finished requests.

        If someone else has the turn, they will free the pages, and their turn is returned.

        No lock guards the turn: under Python 3.14, an interrupt that arrives as `with` takes a
        lock leaves it taken. `setdefault` is atomic, and safe in a finaliser too.
        """
        turn = threading.Lock()
        with turn:
            try:
                self._retire_due = True
                if (held := self._turns.setdefault(_NOW, turn)) is not turn:
                    return held
                if self._torn:
                    self.scheduler = self._new_scheduler()
                self._torn = True
                if call and call.scheduler is self.scheduler and not call.inbox:
                    self._step(self.scheduler)
                self._retire_due = False
                self.scheduler.retire()
                self._torn = False
                del self._turns[_NOW]
            finally:  # no calls here: Python checks for signals at each one
                if _NOW in self._turns and self._turns[_NOW] is turn:
                    del self._turns[_NOW]
        if self._retire_due:  # someone asked meanwhile, and left it to us
            self._take_turn(None)
        return None


_drivers: weakref.WeakSet[Driver] = weakref.WeakSet()


def _restart_drivers() -> None:
    """A forked child has one thread. Another may have held a lock, or been in mid-step."""
    for driver in _drivers:
        driver.restart()


os.register_at_fork(after_in_child=_restart_drivers)
