"""`tw.profile`: hears the calls of compiled programs, and keeps the latest."""

import atexit
import functools
import inspect
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from random import Random
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from tilewright.backends.cpu.stamps import now
from tilewright.backends.listening import Call, Launches, listener
from tilewright.compiler.plan import Plan
from tilewright.errors import InputError
from tilewright.profiling.kernels import checked_metric
from tilewright.profiling.timings import CpuCall, Heard

if TYPE_CHECKING:
    from tilewright.profiling.gpu_trace import GpuTrace
    from tilewright.profiling.profiles import Profile

MOST_CALLS, MOST_BYTES = 1000, 128 << 20  # that are kept
# Recording a call takes from 3 to 100 us, so after the first calls of a function, short ones are
# recorded only about so often.
UNSAMPLED, SAMPLE_NANOSECONDS = 100, 5e6


class Run:
    """One call of a profiled function, or one `with` block. It listens meanwhile."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._outer = recorder, listener.get()
        self._trace: GpuTrace | None = None
        self._thread = threading.get_ident()
        self._unrun: set[int] = set()  # plans that it has seen compiled
        self.calls = self.inside = self.end = 0  # `inside` is nanoseconds in the CPU's calls
        self.has_compiled = self.has_missed = False
        self._token, self.start = listener.set(self), now()

    def close(self) -> None:
        self.end = now()
        listener.reset(self._token)
        if self._trace:
            self._trace.stop()

    def on_compile(self, plan: Plan | None) -> None:
        if plan:
            self._unrun.add(id(plan))
        self.has_compiled = True
        if self._outer:
            self._outer.on_compile(plan)

    def on_cpu(
        self, call: Call, kernels: Sequence[int], log: np.ndarray, start: int, end: int
    ) -> None:
        if not self.end:  # a task that was made in a block can outlive it
            self.inside += end - start
            self._keep(CpuCall(call, kernels, log, start, end), log.nbytes)
        if self._outer:
            self._outer.on_cpu(call, kernels, log, start, end)

    def on_gpu(self, call: Call, launches: Launches, device: Any) -> AbstractContextManager[Any]:
        """PyTorch has one profiler, so all runs that are open share one trace."""
        from tilewright.profiling import gpu_trace

        # That crashes if it is stopped by another thread than the one that started it.
        listens = not self.end and self._thread == threading.get_ident()
        with ExitStack() as stack:
            if listens and (trace := self._trace or gpu_trace.start(device)):
                if heard := trace.hear(call, launches):
                    self._keep(heard, 0 if self._trace else gpu_trace.USUAL_BYTES)
                    stack.enter_context(heard.marked())
                else:
                    self.calls, self.has_missed = self.calls + 1, True
                self._trace = trace
            if self._outer:
                stack.enter_context(self._outer.on_gpu(call, launches, device))
            return stack.pop_all()

    def _keep(self, heard: Heard, size: int) -> None:
        if is_first := id(heard.call.plan) in self._unrun:
            self._unrun.remove(id(heard.call.plan))
        self.calls += 1
        self._recorder.keep(_Entry(self, heard, size, is_first))


class _Entry(NamedTuple):
    run: Run
    heard: Heard
    size: int
    is_first: bool  # of its program's calls, which pays for page faults


_open_runs: ContextVar[tuple[Run, ...]] = ContextVar("runs", default=())


class Recorder:
    def __init__(self, metric: str, name: str = "the block") -> None:
        self._metric, self._name, self._lock = checked_metric(metric), name, threading.Lock()
        self._entries: deque[_Entry] = deque()
        self._bytes = self._count = 0

    def keep(self, entry: _Entry) -> None:
        with self._lock:
            self._entries.append(entry)
            self._bytes, self._count = self._bytes + entry.size, self._count + 1
            while len(self._entries) > MOST_CALLS or (self._bytes > MOST_BYTES > entry.size):
                self._bytes -= self._entries.popleft().size

    def __enter__(self) -> Self:
        _open_runs.set((*_open_runs.get(), Run(self)))
        return self

    def __exit__(self, *_: object) -> None:
        *outer, run = _open_runs.get()
        _open_runs.set(tuple(outer))
        run.close()

    def __call__(self, function: Callable[..., Any]) -> Profiled:
        return Profiled(function, self._metric)

    def latest(self) -> list[tuple[Run, Heard]]:
        """A program's first call is left out, if it has others."""
        with self._lock:
            ended = [entry for entry in self._entries if entry.run.end]
        if not ended:
            raise InputError(
                f"{self._name} has run no compiled program: call it first, put tw.profile above "
                "tw.jit, and ask for a block's report after it has ended"
            )
        repeated = {entry.heard.call.kind for entry in ended if not entry.is_first}
        kept = (e for e in ended if not (e.is_first and e.heard.call.kind in repeated))
        return [(entry.run, entry.heard) for entry in kept]

    def report(self, where: Callable[[Mapping[str, int]], bool] | None = None) -> Profile:
        """Of the latest calls, or of those whose named sizes pass a test."""
        from tilewright.profiling.profiles import Profile

        kept = self.latest()
        runs, notes, around = {run for run, _ in kept if not run.has_compiled}, [], None
        calls = [heard for _, heard in kept if not where or where(heard.call.sizes)]
        if self._count > len(self._entries):
            notes.append(
                f"Only the last {len(self._entries):,} of {self._count:,} calls were kept."
            )
        if any(run.has_missed for run, _ in kept):
            notes.append("The GPU's trace became full, so the calls after that are left out.")
        if runs:
            outside = sum(run.end - run.start - run.inside for run in runs) / 1e9
            around = outside * len(calls) / sum(run.calls for run in runs)
        else:
            notes.append("Python's time is left out, since it includes compiling.")
        return Profile.of(self._name, calls, self._metric, around, notes)


class Profiled:
    """A function that records its calls. Its other attributes are the function's."""

    __array_ufunc__ = None  # so that `array | function` comes here

    def __init__(self, function: Callable[..., Any], metric: str) -> None:
        deferred = (
            inspect.iscoroutinefunction,
            inspect.isgeneratorfunction,
            inspect.isasyncgenfunction,
        )
        if not callable(function) or any(is_so(function) for is_so in deferred):
            raise InputError(
                'tw.profile takes a plain function, or metric="time"; '
                "around anything else, use it in a with block"
            )
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._recorder = Recorder(metric, getattr(function, "__name__", "the function"))
        self._recorded, self._skipped, self._usual, self._random = 0, 0, 1.0, Random(0)
        _unreported.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._skipped > 0:
            self._skipped -= 1
            return self._function(*args, **kwargs)
        run = Run(self._recorder)
        try:
            return self._function(*args, **kwargs)
        finally:
            run.close()
            self._plan_next(run.end - run.start)

    def _plan_next(self, nanoseconds: int) -> None:
        """A random gap, so that calls which come in a pattern are sampled fairly."""
        self._recorded += 1
        self._usual += (nanoseconds - self._usual) / min(self._recorded, 8)
        if self._recorded >= UNSAMPLED:
            self._skipped = self._random.randint(0, int(2 * SAMPLE_NANOSECONDS / self._usual))

    def __ror__(self, x: Any) -> Any:
        return self(x)

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)

    def report(self) -> Profile:
        _unreported.discard(self)
        report = self._recorder.report()
        if self._recorded >= UNSAMPLED and self._usual < 2 * SAMPLE_NANOSECONDS:
            report.notes.append(f"After the first {UNSAMPLED} calls, only a sample was recorded.")
        return report


_unreported: weakref.WeakSet[Profiled] = weakref.WeakSet()


@atexit.register
def _report_the_rest() -> None:
    for function in list(_unreported):
        try:
            print(function.report(), file=sys.stderr)
        except InputError as error:
            print(f"tw.profile: {error}", file=sys.stderr)


def profile(function: Callable[..., Any] | None = None, /, *, metric: str = "time") -> Any:
    """Record every kernel that runs: as a decorator, or in a `with` block.

    `report()` on the result gives the table, in the order of `metric`, and advice. A decorated
    function whose report was never asked for prints it when the program ends.
    """
    return Recorder(metric) if function is None else Profiled(function, metric)
