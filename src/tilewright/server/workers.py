"""Each model's thread, and how requests on the event loop hand it work and hear back."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple, Self

from tilewright.api.encoding import Work
from tilewright.api.generation import Transcript
from tilewright.api.model import Model
from tilewright.api.reading import Step
from tilewright.engine.requests import Request
from tilewright.engine.scheduler import MAX_RUNNING
from tilewright.errors import TextError
from tilewright.server.errors import Refusal

MOST_OF_ONE_JOB = MAX_RUNNING * 3 // 4  # sequences, which leaves room for whoever comes next


class Job(ABC):
    """One HTTP request's work. Its worker answers with events, or with an exception."""

    def __init__(self) -> None:
        self.events: asyncio.Queue[Any] = asyncio.Queue()

    async def next_event(self) -> Any:
        event = await self.events.get()
        if isinstance(event, Exception):
            raise event
        return event

    @abstractmethod
    def cancel(self) -> None:
        """Stop what the worker has already taken."""


class Worker[AnyJob: Job](ABC):
    """Jobs take turns, so a large batch holds up no small request behind it."""

    def __init__(self, name: str, model: Model, max_queue: int) -> None:
        self.name, self.model, self.max_queue = name, model, max_queue
        self.requests = 0  # that have been let in and not yet answered
        self.prompt_tokens = 0
        self._line: OrderedDict[AnyJob, None] = OrderedDict()
        self._changed = threading.Condition()
        self._is_closed = False
        self._outbox: deque[tuple[Job, Any]] = deque()
        self._is_delivery_due = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    @contextmanager
    def place(self) -> Iterator[None]:
        if self.requests >= self.max_queue:
            message = f"{self.name} has {self.max_queue} requests already, which is its limit"
            raise Refusal(429, message, code="queue_full")
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    @contextmanager
    def running(self, job: AnyJob) -> Iterator[None]:
        self._loop = asyncio.get_running_loop()
        with self._changed:
            self._line[job] = None
            self._changed.notify()
        try:
            yield
        finally:
            self._dismiss(job)
            job.cancel()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    @abstractmethod
    def _work(self) -> None:
        """Do some of what is in line. It never raises."""

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._line or self._is_closed)
            if self._is_closed:
                return
            self._work()

    def _next_in_line(self, may_go: Callable[[AnyJob], bool] = bool) -> AnyJob | None:
        with self._changed:
            if (job := next(filter(may_go, self._line), None)) is not None:
                self._line.move_to_end(job)
            return job

    def _dismiss(self, job: AnyJob) -> None:
        with self._changed:
            self._line.pop(job, None)

    def _post(self, job: Job, event: Any) -> None:
        """All of a step's events usually cost one wake-up of the loop."""
        self._outbox.append((job, event))
        if not self._is_delivery_due and not self._is_closed:
            self._is_delivery_due = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_delivery_due = False
        while self._outbox:
            job, event = self._outbox.popleft()
            job.events.put_nowait(event)


class Writing(Job):
    """An event is a prompt's index and its updates. Unless it streams, only the last comes."""

    def __init__(self, transcripts: list[Transcript], streams: bool, arrived: float) -> None:
        super().__init__()
        self.transcripts, self.streams, self.arrived = transcripts, streams, arrived
        self.backlog = deque(range(len(transcripts)))

    def cancel(self) -> None:
        for transcript in self.transcripts:
            transcript.request.cancel()


class Tally:
    """A count, and how fast it has grown lately."""

    SECONDS = 5

    def __init__(self) -> None:
        self.total = 0
        self._marks = deque([(0, 0)], self.SECONDS + 1)  # a second, and the total when it began

    def add(self, amount: int) -> None:
        if (second := int(time.monotonic())) != self._marks[-1][0]:
            self._marks.append((second, self.total))
        self.total += amount

    def rate(self) -> float:
        now = time.monotonic()
        start = int(now) - self.SECONDS
        before = next((total for at, total in list(self._marks) if at >= start), self.total)
        return (self.total - before) / (now - start)


class Writer(Worker[Writing]):
    """Feeds the engine, whose scheduler batches whatever is running at each step."""

    def __init__(self, name: str, model: Model, max_queue: int) -> None:
        self.cached_tokens, self.new_tokens = 0, Tally()
        self.on_first_token: Callable[[float], None] = lambda seconds: None
        self._active: dict[int, _Prompt] = {}  # by the engine's index
        super().__init__(name, model, max_queue)

    @property
    def waiting(self) -> int:
        """The prompts that have no pages yet."""
        with self._changed:
            backlog = sum(len(job.backlog) for job in self._line)
        return backlog + max(len(self._active) - self.model.engine.scheduler.running, 0)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Request:
        """The engine asks before every step that has room, so running dry is only for now."""
        job = self._next_in_line(self._has_room) if self._line else None
        if job is None:
            raise StopIteration
        prompt = self._active[self._taken] = _Prompt(job, job.backlog.popleft())
        self._taken += 1
        if not job.backlog:
            self._dismiss(job)
        return prompt.transcript.request

    def _has_room(self, job: Writing) -> bool:
        """The engine's own queue is first come, first served, so it gets no more than can run."""
        total, own = 0, job.transcripts[job.backlog[0]].request.width
        for prompt in self._active.values():
            total += (width := prompt.transcript.request.width)
            own += width * (prompt.job is job)
        # A wide newcomer does not count to the total, or narrow ones could pass it for ever.
        return total < MAX_RUNNING and own <= MOST_OF_ONE_JOB

    def _work(self) -> None:
        self._taken = 0
        try:
            for index in self.model.engine.run(self):
                prompt = self._active.get(index)
                if prompt and self._read(prompt):
                    del self._active[index]
        except BaseException as error:  # a whole step failed, as when memory runs out
            refusal = Refusal.of(error, is_running=True)
            for prompt in self._active.values():
                self._post(prompt.job, refusal)
        self._active.clear()

    def _read(self, prompt: _Prompt) -> bool:
        """Whether the prompt is done with."""
        job, transcript = prompt.job, prompt.transcript
        request, seconds = transcript.request, time.perf_counter() - job.arrived
        try:
            updates = transcript.read(seconds)
        except Exception as error:
            request.error, updates = error, []
        if updates and not prompt.has_begun:
            prompt.has_begun = True
            self.on_first_token(seconds)
            self.prompt_tokens += request.input_length
            self.cached_tokens += request.reused or 0
        self.new_tokens.add(sum([update.tokens for update in updates]))
        if updates and (job.streams or transcript.generation):
            self._post(job, (prompt.index, updates))
        if request.error and not transcript.generation:
            self._post(job, Refusal.of(request.error, is_running=True))
        return request.finished


class _Prompt:
    def __init__(self, job: Writing, index: int) -> None:
        self.job, self.index, self.transcript = job, index, job.transcripts[index]
        self.has_begun = False


class Reading(Job):
    """An event is a step's rows of results and its count of tokens."""

    def __init__(self, work: Work, count: int) -> None:
        super().__init__()
        self.work, self.unread = work, count

    def cancel(self) -> None:
        """Only one step is ever taken at a time."""


class _Share(NamedTuple):
    job: Reading
    step: Step


class Encoder(Worker[Reading]):
    """Joins the texts that arrived during one step into the next."""

    def _work(self) -> None:
        batches: dict[bool, list[_Share]] = {}
        room = self.model.encoder.device.encoder_step_tokens
        while room > 0 and (job := self._next_in_line()):
            try:
                step = next(job.work.steps)
            except BaseException as error:  # a panic in the tokenizer is no `Exception`
                self._fail(job, error if isinstance(error, TextError) else Refusal.of(error))
                continue
            job.unread -= len(step.ids)
            if not job.unread:
                self._dismiss(job)
            room -= step.tokens
            batches.setdefault(job.work.first_only, []).append(_Share(job, step))
        for first_only, shares in batches.items():
            self._compute(shares, first_only)

    def _compute(self, shares: list[_Share], first_only: bool) -> None:
        try:
            states = self.model.encoder(*Step.joined([step for _, step in shares]), first_only)
            sizes = [len(step.ids) if first_only else step.tokens for _, step in shares]
            for (job, step), size, end in zip(shares, sizes, accumulate(sizes), strict=True):
                self._post(job, (job.work.finish(states[end - size : end], step), step.tokens))
                self.prompt_tokens += step.tokens
        except BaseException as error:
            refusal = Refusal.of(error, is_running=True)
            for job, _ in shares:
                self._fail(job, refusal)

    def _fail(self, job: Reading, error: Exception) -> None:
        self._dismiss(job)
        self._post(job, error)
