"""Threads, interrupts, finalisers and forks."""

import gc
import itertools
import multiprocessing
import random
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from fake_model import fake_engine, forgetful, greedy, outcome, scrambled

import tilewright.engine
from tilewright.engine.sampling import Sampling

RULE = scrambled(50)
PATIENCE = 30  # seconds before a test counts as deadlocked


def started(engine, prompt, count):
    """A request that has had its first token, and the generator that runs it."""
    request = engine.completion(prompt, Sampling(count))
    run = engine.run([request])
    next(run)
    return request, run


@contextmanager
def another_thread_in_mid_step(engine, forward):
    entered, resume = threading.Event(), threading.Event()

    def pause(batch):
        forward.before_step = lambda batch: None
        entered.set()
        assert resume.wait(PATIENCE)

    forward.before_step = pause
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(engine.complete, [[9]], [Sampling(6)])
        assert entered.wait(PATIENCE)
        try:
            yield
        finally:
            resume.set()
        assert other.result(PATIENCE) == [greedy(RULE, [9], 6)]


@contextmanager
def at_line(number, action, modules=("",)):
    """Call `action` just before the engine runs its `number`th line. Yields whether it did."""
    paths = tuple(str(Path(tilewright.engine.__file__).parent / module) for module in modules)
    lines, fired = itertools.count(), []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(paths):
            return None
        if event == "line" and next(lines) == number:
            fired.append(frame.f_lineno)
            action(frame)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield fired
    finally:
        sys.settrace(previous)


def test_threads_are_batched_together_and_get_their_own_results():
    engine, forward = fake_engine(page_count=24)
    forward.before_step = lambda batch: time.sleep(0.0005)  # releases the GIL, as a model does
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: engine.complete([[n]], [Sampling(20)])[0], range(32))
        assert list(results) == [greedy(RULE, [n], 20) for n in range(32)]
    assert max(len(batch.page_table) for batch in forward.batches) > 3
    assert engine.pages_in_use == 0


def test_a_huge_call_does_not_make_others_wait_for_all_of_it():
    engine, forward = fake_engine(page_count=256)
    huge = engine.run([engine.completion([1], Sampling(3)) for _ in range(2000)])
    next(huge)
    assert engine.complete([[2]], [Sampling(3)]) == [greedy(RULE, [2], 3)]
    assert len(forward.batches) <= 6


def test_a_dropped_run_frees_its_pages_at_once():
    engine, _ = fake_engine()
    _, run = started(engine, [1] * 10, 50)
    assert engine.pages_in_use == 3
    del run
    assert engine.pages_in_use == 0


def test_closing_does_not_wait_for_another_threads_step():
    engine, forward = fake_engine()
    request, run = started(engine, [1] * 10, 50)
    with another_thread_in_mid_step(engine, forward):
        run.close()
    assert len(request.tokens) == 12
    assert engine.pages_in_use == 0


def test_a_finaliser_may_cancel_at_any_line():
    for line in itertools.count():
        engine, _ = fake_engine()
        abandoned = [started(engine, [1] * 10, 50)[1]]
        with at_line(line, lambda frame, runs=abandoned: runs.clear()) as fired:
            result = engine.complete([[2]], [Sampling(2)])
        if not fired:
            break
        assert result == [greedy(RULE, [2], 2)]
        engine.complete([[2]], [Sampling(1)])
        assert engine.pages_in_use == 0, fired
    assert line > 100


def interrupt(frame):
    # Real signals never land between the end of a `with` block and its exit; tracing can.
    if frame.f_code.co_name != "_take_turn":
        raise KeyboardInterrupt


def test_an_interrupt_at_any_line_of_a_step_harms_no_other_request():
    interrupts = 0
    for line in itertools.count():
        engine, _ = fake_engine(page_count=5)
        bystander, run = started(engine, [1, 2, 3], 8)
        try:
            with at_line(line, interrupt) as fired:
                engine.complete([[2]], [Sampling(2)])
        except KeyboardInterrupt:
            interrupts += 1
        if not fired:
            break
        list(run)
        assert bystander.tokens[3:] == greedy(RULE, [1, 2, 3], 8), fired
        assert engine.pages_in_use == 0, fired
    assert interrupts > 100


@pytest.mark.parametrize(
    "method",
    [
        {"num_beams": 2, "num_return_sequences": 2, "end_tokens": {1}},
        {"num_return_sequences": 2, "temperature": 1, "seed": 0},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=["beams", "samples", "drafts"],
)
def test_an_interrupt_while_a_request_takes_its_logits_changes_none_of_its_results(method):
    def in_accept(frame):
        while frame and frame.f_code.co_name != "accept":
            frame = frame.f_back
        if frame:
            raise KeyboardInterrupt

    engine, _ = fake_engine(forgetful(scrambled(4)), vocabulary=4, start_token=0)
    source = [0, *greedy(forgetful(scrambled(4)), [0], 6)]
    sampling = Sampling(3, frequency_penalty=0.1, logprobs=0, **method)
    results = []
    for line in itertools.count():
        bystander = engine.completion(source, sampling)
        run = engine.run([bystander])
        next(run)
        with (
            suppress(KeyboardInterrupt),
            at_line(line, in_accept, ("requests", "beams", "rules")) as fired,
        ):
            engine.complete([[2]], [Sampling(2)])
        list(run)
        results.append(outcome(bystander))
        if not fired:
            break
    assert results == results[-1:] * len(results)
    assert engine.pages_in_use == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_storm_of_real_interrupts_harms_no_other_thread():
    engine, _ = fake_engine(page_count=12)
    calm, results, delays = threading.Event(), [], random.Random(0)

    def keep_generating():
        while not calm.is_set():
            results.extend(engine.complete([[1]], [Sampling(15)]))

    threads = [threading.Thread(target=keep_generating, daemon=True) for _ in range(2)]
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        for thread in threads:
            thread.start()
        for _ in range(2000):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 1e-3))
                for _ in range(1000):  # bounded, since finalisers swallow interrupts
                    engine.complete([[9]], [Sampling(3)])
    finally:
        calm.set()
        sys.setswitchinterval(interval)
        signal.signal(signal.SIGALRM, handler)
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive()
    assert set(map(tuple, results)) == {tuple(greedy(RULE, [1], 15))}


def test_waiting_threads_survive_the_drivers_failure():
    engine, forward = fake_engine()
    others = []

    def fail_while_others_wait(batch):
        forward.before_step = lambda batch: None
        others.extend(pool.submit(engine.complete, [[n]], [Sampling(40)]) for n in (2, 3))
        time.sleep(0.1)
        raise KeyboardInterrupt

    forward.before_step = fail_while_others_wait
    with ThreadPoolExecutor(2) as pool:
        with pytest.raises(KeyboardInterrupt):
            engine.complete([[1]], [Sampling(5)])
        results = [other.result(PATIENCE)[0] for other in others]
    assert results == [greedy(RULE, [n], 40) for n in (2, 3)]
    assert engine.pages_in_use == 0


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_child_forked_during_another_threads_step_carries_on():
    engine, forward = fake_engine()
    request, run = started(engine, [1], 8)

    def in_child():
        list(run)
        assert request.tokens[1:] == greedy(RULE, [1], 8)
        assert engine.complete([[2]], [Sampling(4)]) == [greedy(RULE, [2], 4)]
        assert engine.pages_in_use == 0

    with another_thread_in_mid_step(engine, forward):
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(PATIENCE)
    assert child.exitcode == 0


def test_a_dropped_engine_frees_its_model_without_the_collector():
    engine, forward = fake_engine()
    engine.complete([[1]], [Sampling(2)])
    reference = weakref.ref(forward)
    gc.disable()
    try:
        del engine, forward
        assert reference() is None
    finally:
        gc.enable()
