"""A compiled plan that can be called on arrays."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilewright.backends.cpu import stamps
from tilewright.backends.cpu.codegen import Code
from tilewright.backends.cpu.cpython import decline
from tilewright.backends.cpu.direct import FRAME_WORDS, Direct, Kind, Shortcut
from tilewright.backends.cpu.frame import FIRST_SIZE, STATUS, THREADS
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.native import Library
from tilewright.backends.cpu.pauses import Pause, walk
from tilewright.backends.cpu.pool import Pool, address, shared_pool
from tilewright.backends.cpu.scratch import KEPT_BYTES
from tilewright.backends.cpu.walker import BUFFERS, STEP_WORDS
from tilewright.backends.faults import check_overlaps, fault
from tilewright.backends.listening import Call, announce, listener
from tilewright.compiler.arena import ALIGNMENT, Placement, bucket, place
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.plan import Plan
from tilewright.compiler.records import Settings
from tilewright.errors import InputError
from tilewright.hardware.memory import lazy_zeros
from tilewright.ir.graph import Node
from tilewright.ir.ops import COLLECTIVES
from tilewright.ir.types import resolve

_KEPT_SCHEDULES = 64
_SMALL_SIZE, _SMALL_ARENA = 32, 32 << 20
PAIR_BYTES = 16  # a frame slot and an offset


class Schedule(NamedTuple):
    """The steps of a plan, with buffers placed for one bucket of sizes."""

    placement: Placement
    steps: np.ndarray
    steps_address: int
    buffers: np.ndarray  # which the steps point into
    pauses: list[Pause]
    kernels: list[int]  # of each step, by its place in the plan
    blank_log: np.ndarray


class Launch(NamedTuple):
    """What all calls with the same sizes share."""

    schedule: Schedule
    sizes: dict[str, int]
    frame: np.ndarray  # complete but for the addresses of inputs and results
    allocated: list[Kind]
    outputs: list[tuple[int, tuple[int, ...] | None]]  # among the arrays, and any other shape
    direct: Direct | None


def _kind(node: Node, sizes: dict[str, int]) -> Kind:
    return Kind(resolve(node.type.shape, sizes), np.dtype(node.type.dtype))


def _heard(plan: Plan, launch: Launch, pool: int, *inputs: Any) -> list[np.ndarray] | None:
    """A shortcut that tells the profiler."""
    schedule, hearing = launch.schedule, listener.get()
    assert launch.direct and hearing
    logged = launch.direct.logged  # which may compile, so it comes before the clock is read
    log, start = schedule.blank_log.copy(), stamps.now()
    if results := logged(pool, log, *inputs):
        end, indices = stamps.now(), {n: inputs[at].tobytes() for n, at in plan.steering.items()}
        hearing.on_cpu(Call.of(plan, launch.sizes, indices), schedule.kernels, log, start, end)
    return results


class Executable:
    def __init__(self, plan: Plan, isa: Isa, tuned: Mapping[str, Settings] | None = None) -> None:
        announce(plan)
        self.plan, self.code = plan, Code(plan, isa, tuned)
        self._library = Library(self.code.identity, isa, self.code.exports, self.code.emit)
        graph = plan.graph
        self._results = [plan.buffer(node) for node in plan.results]
        self._donated = [index for index, node in enumerate(graph.inputs) if node in graph.donated]
        constants = {
            node: node.attributes["value"].data if node.type.layout else node.attributes["value"]
            for node in graph.nodes
            if node.op == "constant"
        }
        # A constant is read where it lies, so changes to it are seen. One with gaps is copied on
        # every call, as an input would be.
        strided = {n: array for n, array in constants.items() if not array.flags.c_contiguous}
        self._strided = list(strided.values())
        self._allocated = [node for node in self._results if node not in graph.inputs]
        per_call = [*graph.inputs, *self._allocated, *strided]
        self._arena_slot = FIRST_SIZE + len(graph.sizes)
        self._slots = {
            node: self._arena_slot + 1 + index
            for index, node in enumerate(dict.fromkeys([*per_call, *constants]))
        }
        self._frame = np.zeros(self._arena_slot + 2 + len(self._slots), np.int64)
        for node, array in constants.items():
            self._frame[self._slots[node]] = address(array)
        self._constants = list(constants.values())
        # The pool gives a large arena back after each call. Faulting it in again would cost a step
        # of training a tenth of its time, so a program that updates in place keeps its own.
        self._is_iterated, self._own_arena = any(n.reuses for n in plan.owners), np.empty(0)
        self._ready: tuple[Launch | None, dict[Kernel, Any]] = None, {}  # see `pauses.walk`
        self._checked_donations: list[tuple[int, int]] = []
        self._schedules: dict[tuple[int, ...], Schedule] = {}
        self._launches: dict[tuple[int, ...], Launch] = {}

    def schedule(self, sizes: dict[str, int], threads: int) -> Schedule:
        key = (threads, *map(bucket, sizes.values()))
        schedule = self._schedules.get(key)
        if schedule is None:
            if len(self._schedules) >= _KEPT_SCHEDULES:
                self._schedules = {}
            schedule = self._make_schedule(dict(zip(sizes, key[1:], strict=True)), threads)
            self._schedules[key] = schedule
        return schedule

    def _make_schedule(self, sizes: dict[str, int], threads: int) -> Schedule:
        needs = {
            template: cast(int, template.workspace(sizes, threads))
            for template in self.code.functions
        }
        placement = place(self.plan, sizes, [needs[each] for each in self.code.templates])

        def locate(owner: Node | Kernel) -> tuple[int, int]:
            owner = self.plan.buffer(owner) if isinstance(owner, Node) else owner
            if owner in placement.offsets:
                return self._arena_slot, placement.offsets[owner]
            return self._slots[cast(Node, owner)], 0

        pairs: list[tuple[int, int]] = []
        rows: list[tuple[int, ...]] = []
        pauses: list[Pause] = []
        owners: list[int] = []
        for number, kernel in enumerate(self.plan.kernels):
            stages = self.code.functions[self.code.templates[number]]
            owners += [number] * len(stages)
            if kernel.template in COLLECTIVES:
                places = {node: locate(node) for node in (kernel.root, *kernel.reads)}
                pauses.append(Pause(len(rows), kernel, places))
            for names in stages:
                rows.append((*map(self._library.address, names), PAIR_BYTES * len(pairs)))
            pairs += [locate(kernel), *map(locate, (kernel.root, *kernel.reads, *kernel.extras))]
        steps, buffers = np.array(rows, np.int64).reshape(-1, STEP_WORDS), np.array(pairs, np.int64)
        steps[:, BUFFERS] += address(buffers)
        log = stamps.new_log(threads, len(steps), address(steps))
        return Schedule(placement, steps, address(steps), buffers, pauses, owners, log)

    def _make_launch(self, sizes: dict[str, int], threads: int) -> Launch:
        # Placing takes as long as a decoding step, so small sizes all share one placement.
        schedule = self.schedule({n: max(size, _SMALL_SIZE) for n, size in sizes.items()}, threads)
        if schedule.placement.byte_count > _SMALL_ARENA:
            schedule = self.schedule(sizes, threads)
        frame = self._frame.copy()
        frame[THREADS : self._arena_slot] = threads, *sizes.values()
        allocated = [_kind(node, sizes) for node in self._allocated]
        outputs = [
            (
                self._slots[buffer] - self._arena_slot - 1,
                None if buffer.type is output.type else resolve(output.type.shape, sizes),
            )
            for buffer, output in zip(self._results, self.plan.graph.outputs, strict=True)
        ]
        return Launch(
            schedule, dict(sizes), frame, allocated, outputs, self._direct(schedule, frame, sizes)
        )

    def _direct(
        self, schedule: Schedule, frame: np.ndarray, sizes: dict[str, int]
    ) -> Direct | None:
        graph, arena = self.plan.graph, (self._arena_slot, schedule.placement.byte_count)
        needs_python = self._donated or self._strided or schedule.pauses or self._is_iterated
        if needs_python or len({*self._allocated}) < len(graph.outputs) or len(frame) > FRAME_WORDS:
            return None
        inputs, results = (
            [_kind(n, sizes) for n in each] for each in (graph.inputs, graph.outputs)
        )
        owner = self._library, self._constants, schedule
        return Direct(schedule.steps, frame, arena, inputs, results, owner)

    def direct(self, sizes: dict[str, int]) -> Direct | None:
        """For the shared pool. No profiler hears of its calls."""
        return self._launch(sizes, shared_pool().threads).direct

    def shortcuts(
        self, sizes: dict[str, int], views: Sequence[np.ndarray | None]
    ) -> tuple[Shortcut, Shortcut]:
        """For the shared pool: the usual one, and one for when a profiler listens.

        `views` are as for `Direct.taking`, or empty.
        """
        launch = self._launch(sizes, shared_pool().threads)
        if not (direct := launch.direct):
            return decline, decline
        direct = direct.taking(views) if views else direct
        return direct.on_arrays, partial(_heard, self.plan, launch._replace(direct=direct))

    def _launch(self, sizes: dict[str, int], threads: int) -> Launch:
        if (launch := self._launches.get(key := (threads, *sizes.values()))) is None:
            launch = self._make_launch(sizes, threads)
            kept = self._launches if len(self._launches) < _KEPT_SCHEDULES else {}
            self._launches = kept | {key: launch}
        return launch

    def __call__(
        self, inputs: Sequence[np.ndarray], sizes: dict[str, int], pool: Pool | None = None
    ) -> list[np.ndarray]:
        """Run on arrays that have the graph's input types under these sizes."""
        if self._donated:
            self._check_donations(inputs)
        pool = pool or shared_pool()
        launch = self._launch(sizes, pool.threads)
        if launch.direct:
            if listener.get():
                results = _heard(self.plan, launch, pool.address, *inputs)
            else:
                results = launch.direct.on_arrays(pool.address, *inputs)
            if results:
                return results
        arrays = [np.asarray(array, order="C") for array in inputs]
        arrays += [np.empty(kind.shape, kind.dtype) for kind in launch.allocated]
        self._run(launch, [*map(address, arrays)], pool)
        return [arrays[i] if to is None else arrays[i].reshape(to) for i, to in launch.outputs]

    def run_at(self, addresses: list[int], sizes: dict[str, int], pool: Pool) -> None:
        """On dense memory that the caller vouches for: the inputs', and then the results'."""
        assert not self._donated
        launch = self._launch(sizes, pool.threads)
        if (
            listener.get()
            or not launch.direct
            or launch.direct.at(pool.address, *addresses) is None
        ):
            self._run(launch, addresses, pool)

    def _run(self, launch: Launch, addresses: list[int], pool: Pool) -> None:
        if not (hearing := listener.get()):
            return self._walk(launch, addresses, pool)
        schedule, sizes = launch.schedule, launch.sizes
        indices = {
            node: ctypes.string_at(addresses[place], node.type.byte_count(sizes))
            for node, place in self.plan.steering.items()
        }
        log, start = schedule.blank_log.copy(), stamps.now()
        self._walk(launch, addresses, pool, address(log))
        end, call = stamps.now(), Call.of(self.plan, sizes, indices)
        return hearing.on_cpu(call, schedule.kernels, log, start, end)

    def _walk(self, launch: Launch, addresses: list[int], pool: Pool, log: int = 0) -> None:
        schedule, frame, first = launch.schedule, launch.frame.copy(), self._arena_slot + 1
        if copies := [np.ascontiguousarray(array) for array in self._strided]:
            addresses = [*addresses, *map(address, copies)]
        frame[first : first + len(addresses)] = addresses
        arena = self._arena_slot, schedule.placement.byte_count
        if schedule.pauses or (self._is_iterated and arena[1] > KEPT_BYTES):
            if len(own := self._own_arena) <= arena[1]:
                own = self._own_arena = lazy_zeros(arena[1] + ALIGNMENT)
            frame[self._arena_slot], arena = address(own), (len(frame) - 1, 0)
        if schedule.pauses:
            if self._ready[0] is not launch:
                self._ready = launch, {}
            ready = self._ready[1]
            walk(pool, schedule.steps, schedule.pauses, frame, own, launch.sizes, ready, log)
        else:
            pool.run(schedule.steps_address, len(schedule.steps), frame, *arena, log=log)
        if status := frame[STATUS]:
            raise fault(status)

    def _check_donations(self, inputs: Sequence[np.ndarray]) -> None:
        # Constants never move, and a model has hundreds, so they are compared once per address.
        spans = [(address(inputs[index]), inputs[index].nbytes) for index in self._donated]
        constants = self._constants if spans != self._checked_donations else []
        names = {index: self.plan.graph.inputs[index].attributes["name"] for index in self._donated}
        for index, name in names.items():
            if not (inputs[index].flags.c_contiguous and inputs[index].flags.writeable):
                raise InputError(f"{name} is donated, so it must be contiguous and writable")
        arrays = [*inputs, *constants]
        if (
            len(names) > 1
            or any(
                np.may_share_memory(inputs[index], other)  # quicker than finding addresses
                for index in names
                for other in (*arrays[:index], *arrays[index + 1 :])
            )
        ):
            check_overlaps(map(byte_bounds, arrays), names)
        self._checked_donations = spans
