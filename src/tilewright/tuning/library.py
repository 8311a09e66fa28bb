"""One shape of `tw.matmul`, as a problem to search."""

import math
from functools import partial

import numpy as np

from tilewright.backends.cpu.matmul.job import ALGORITHMS, AS_GIVEN, TRANSPOSED, is_large
from tilewright.backends.cpu.pool import shared_pool
from tilewright.blas import kernels, pack, tuned
from tilewright.blas.dense import Product
from tilewright.blas.options import options
from tilewright.blas.planning import plan_into
from tilewright.blas.tuned import Shape
from tilewright.compiler.records import Settings
from tilewright.tuning.operands import Operands, draw
from tilewright.tuning.problem import (
    Candidate,
    Knob,
    Point,
    Problem,
    Stage,
    scaled,
    tile_knobs,
    tile_settings,
)

CALL_CYCLES = 900  # from Python
ROUTE = ("algorithm", "orientation", "threads")  # the planner's other choices follow from these
BLOCKING = ("block_depth", "group_columns", "prefetch")
PLANNED = (*ROUTE, "tile_rows", "tile_columns", *BLOCKING, "rows", "unroll")


class LibraryProblem(Problem):
    def __init__(
        self, shape: Shape, dtypes: tuple[str, str], precision: str | None, is_packed: bool
    ) -> None:
        m, n, k, layout = self._shape = shape
        self._operands, self._precision = Operands(*draw(*dtypes, k), m, n), precision
        a = np.asarray(self._operands.a(), order="F" if layout[0] == "T" else "C")
        b = np.asarray(self._operands.columns().T, order="F" if layout[1] == "T" else "C")
        product = Product("tune", a, pack(b, precision) if is_packed else b, precision)
        self._out = np.empty((m, n), product.result_type)
        plan_into(product, self._out)  # refuses what `matmul` would
        self._arguments = product.a, product.b, self._out, None
        self._recipe = product.recipe(product.result_type)

        self.name, self.records, self.workloads = str(shape), tuned.records(self._recipe), [m]
        run_time, tile = self._run_time_knobs(), tile_knobs(self._recipe.microkernel())
        # Another register tile may want other blocks, so those are searched again after it.
        self.stages = Stage(run_time), Stage(tile, compile_seconds=2), Stage(run_time, weight=0.4)
        self.cost = self._plan({}, "cycles")["cycles"] + CALL_CYCLES
        sizes = [math.log2(size) / 3 for size in (m, n, k, self.cost)]
        self.features = [*sizes, *(0.3 * (order == "T") for order in layout)]

    def _run_time_knobs(self) -> dict[str, Knob]:
        knobs: dict[str, Knob] = {}
        if self._recipe.reads_b_in_place:
            knobs["algorithm"] = tuple(range(len(ALGORITHMS) + 1))
        if self._recipe.a == self._recipe.b:
            knobs["orientation"] = 0, AS_GIVEN, TRANSPOSED
        if (threads := shared_pool().threads) > 1:  # a product runs on one thread or on them all
            knobs["threads"] = 0, 1, threads
        knobs |= {"tiles_down": range(-2, 4), "tiles_across": range(-2, 4)}
        if self._recipe.b is not None:  # a packed matrix has fixed blocks, and so fixed bits
            knobs["block_depth"] = range(-2, 3)
        return knobs | {"group_columns": range(-3, 3), "prefetch": range(-2, 4)}

    def settings(self, point: Point) -> Settings:
        tile = tile_settings(self._recipe.microkernel(), point)
        route = self._plan(tile | {name: point.get(name, 0) for name in ROUTE}, *ROUTE)
        base = self._plan(tile | route, *PLANNED)
        m, n = self._shape[:2] if route["orientation"] == AS_GIVEN else self._shape[1::-1]

        def cut(size: int, length: int, knob: str, multiple: int) -> int:
            if not point.get(knob):
                return length
            tiles = scaled(math.ceil(size / length), point[knob])
            return math.ceil(size / tiles / multiple) * multiple

        wanted = tile | route
        wanted["tile_rows"] = cut(m, base["tile_rows"], "tiles_down", tile["rows"])
        wanted["tile_columns"] = cut(n, base["tile_columns"], "tiles_across", 1)
        for name in BLOCKING:  # in turn, as the default group depends on the depth
            if point.get(name):
                wanted[name] = scaled(self._plan(wanted, name)[name], point[name])
        return self._plan(wanted, *PLANNED)

    def _plan(self, wanted: Settings, *fields: str) -> Settings:
        record = options(settings=wanted)
        record["only_plan"] = 1
        kernels.untuned_kernel(tuned.variant(self._recipe, wanted))(*self._arguments, record)
        return {name: int(record["job"]["settings"][name]) for name in fields}

    def candidate(self, settings: Settings) -> Candidate:
        kernel = default = kernels.untuned_kernel(self._recipe)
        if settings:  # it has to pay for its own look-up
            kernel = tuned.dispatcher(self._recipe, {self._shape: settings}, kernels.untuned_kernel)
        # As `matmul` does, which gives options only to a product that would be declined without.
        declines = self._recipe.has_rivals and is_large(*self._shape[:3])
        run = partial(kernel, *self._arguments, options() if declines else None)

        def is_correct() -> bool:
            self._out.view(np.uint8).fill(0xFF)  # NaN, so that no earlier result shows through
            run()
            if self._recipe.b is None and settings:
                expected = default(*self._arguments[:2], None, None, None)
                if expected is None or expected.tobytes() != self._out.tobytes():
                    return False
            return self._operands.matches(self._out, self._precision)

        return Candidate(settings, [run], is_correct)

    def save(self, settings: Settings) -> None:
        super().save(settings)
        kernels.reread_records()
