"""How callers on several threads share one scheduler.

There is no background thread. A caller with nothing to collect becomes the driver and runs one
step for everybody, so a lone caller pays for no hand-off, and Ctrl-C lands in the caller's code.

Nothing here repairs a step that was cut short, by an exception or by a fork. The scheduler is
thrown away, and each caller that is still alive submits its requests to the new one. The model's
results do not depend on batching, so recomputing gives the same tokens.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Sequence

from tilewright.engine.requests import Request
from tilewright.engine.scheduler import MAX_RUNNING, Chunk, Scheduler


class _Call:
    """The requests of one caller. Only that caller uses it, apart from posts to the inbox."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.backlog = deque(enumerate(requests))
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
        while self.backlog and len(self.active) < MAX_RUNNING:
            index, request = self.backlog.popleft()
            self.active[index] = request
            request.report_to(self.inbox, index)
            if request.finished:
                request.report()
            scheduler.submit(request)


class Driver:
    """Runs requests to their end, batching those of all threads together."""

    def __init__(
        self, new_scheduler: Callable[[], Scheduler], step: Callable[[list[Chunk]], None]
    ) -> None:
        self._new_scheduler = new_scheduler
        self._step = step
        self.restart()
        _drivers.add(self)

    def restart(self) -> None:
        """Forget all work in progress. No other thread may be using the driver."""
        # Re-entrant, since the garbage collector can close a stream on a thread that holds it.
        # `with` goes on the lock itself: an interrupt can split the condition's Python wrapper.
        self._lock = threading.RLock()
        self._turn_over = threading.Condition(self._lock)
        self._turn: _Call | None = None  # whoever may change the scheduler
        self._retire_due = False
        self._torn = False  # set while the scheduler is changing, so it stays set if that fails
        self.scheduler = self._new_scheduler()

    def run(self, requests: Sequence[Request]) -> Generator[int, None, None]:
        """Yield a request's index whenever it may have changed, until all have finished.

        Closing or dropping the generator cancels what is left.
        """
        call = _Call(requests)
        try:
            while call.active or call.backlog:
                call.submit_to(self.scheduler)
                if not call.inbox:
                    self._advance(call)
                while call.inbox:
                    index = call.inbox.popleft()
                    if index in call.active:
                        if call.active[index].finished:
                            del call.active[index]
                        yield index
        finally:
            self._leave(call)

    def _advance(self, call: _Call) -> None:
        """Wait for another caller's step, or else run one."""
        try:
            with self._lock:
                if call.inbox or call.scheduler is not self.scheduler:
                    return
                if self._turn is not None:
                    self._turn_over.wait()
                    return
                self._turn = call
            if not self._torn:
                self._torn = True
                if chunks := self.scheduler.schedule():
                    self._step(chunks)
                self._retire_due = True
                self._torn = False
        finally:
            self._end_turn(call)

    def _leave(self, call: _Call) -> None:
        """Cancel a call's requests. This never waits for a step, so a finaliser may do it."""
        for request in call.active.values():
            request.cancel()
        with self._lock:
            self._retire_due = True  # if a step is under way, its driver sees to this
            if self._turn is None:
                self._turn = call
            self._end_turn(call)

    def _end_turn(self, call: _Call) -> None:
        with self._lock:
            if self._turn is not call:
                return
            try:
                if self._torn:
                    self.scheduler = self._new_scheduler()
                self._torn = True
                while self._retire_due:  # a finaliser on this thread can ask again meanwhile
                    self._retire_due = False
                    self.scheduler.retire()
                self._torn = False
            finally:
                self._turn = None
                self._turn_over.notify_all()


_drivers: weakref.WeakSet[Driver] = weakref.WeakSet()


def _restart_drivers() -> None:
    """A forked child has one thread. Another may have held a lock, or been in mid-step."""
    for driver in _drivers:
        driver.restart()


os.register_at_fork(after_in_child=_restart_drivers)
