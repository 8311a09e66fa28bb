"""Checks and clocks. Without a GPU, main memory and plain calls stand in, to test the harness."""

import math
from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter
from types import EllipsisType
from typing import Any, NamedTuple

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WARM_UPS = 3 if ON_GPU else 0  # for compiling, growing buffers and capturing graphs
LEAST_CALLS = 8 if ON_GPU else 1  # in a graph, so that its launch counts for little
TURN_SECONDS = 0.03


class Entrant(NamedTuple):
    """A contender that is warm, and has given the right result."""

    turn: Callable[[], float]  # gives the seconds of one call, token or batch
    python: float | None = None  # seconds that a call takes on the host


class Field(NamedTuple):
    """A case that is set up."""

    enter: Callable[[str], Entrant]  # by the contender's name
    flops: float = 0
    bytes: float = 0


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def require(what: str, error: float, limit: float) -> None:
    if not error <= limit:  # NaN fails too
        raise ArithmeticError(f"wrong result: {what} is {error:.3g}, over {limit:g}")


def check(actual: torch.Tensor, expected: torch.Tensor, limit: float) -> None:
    error = (actual.float() - expected).norm() / expected.float().norm()
    require("the relative error", error.item(), limit)


def host_seconds(run: Callable[[], object]) -> float:
    start = perf_counter()
    run()
    return perf_counter() - start


def device_seconds(run: Callable[[], object], repeats: int) -> float:
    if not ON_GPU:
        return host_seconds(run)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # so that the device is busy when the clock starts
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def captured(run: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """A function that replays `run` as a graph. Until then, the result is NaN."""
    if not ON_GPU:
        return run
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        result = run()
    result.fill_(math.nan)

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    replay.run = run  # a graph holds addresses only, so something must keep the operands alive
    return replay


def replayed(
    call: Callable[[Any], torch.Tensor],
    weights: Sequence[Any],
    expected: torch.Tensor,
    limit: float,
    live: torch.Tensor | EllipsisType = ...,
) -> Entrant:
    """Time a graph that calls `call` on each of the weights. `live` picks the rows to check."""
    operands = [*weights] * math.ceil(LEAST_CALLS / len(weights))

    def run() -> torch.Tensor:
        for operand in operands:
            result = call(operand)
        return result

    replay = captured(run)
    check(replay()[live], expected, limit)
    # The host does not wait for the device, so this is Python's time alone.
    python = median(host_seconds(run) for _ in range(1 + WARM_UPS)) / len(operands)
    repeats = math.ceil(TURN_SECONDS / device_seconds(replay, 1)) if ON_GPU else 1
    return Entrant(lambda: device_seconds(replay, repeats) / len(operands), python)
