"""One tile of one product. Each thread prepares its own operands, so no tile waits for another."""

from itertools import accumulate
from typing import NamedTuple

from tilewright.backends.cpu.builder import CACHE_LINE, Builder
from tilewright.backends.cpu.matmul import epilogue, inner, packing
from tilewright.backends.cpu.matmul.arithmetic import Arithmetic
from tilewright.backends.cpu.matmul.job import BLOCKED, INNER, STREAMING, Job, View
from tilewright.backends.cpu.matmul.packing import Block
from tilewright.backends.cpu.matmul.recipe import Recipe
from tilewright.backends.cpu.matmul.staging import Target, stage
from tilewright.backends.cpu.microkernel import Panels, Pieces, Rows, Share, Strip, row_stride
from tilewright.backends.cpu.nest import Nest, Place, Span
from tilewright.backends.cpu.values import Int, Pointer, Value, item_bytes, round_up
from tilewright.formats import Format
from tilewright.formats.packed import Strides

STAGED_ROWS = 16


class Route(NamedTuple):
    """Which copies a job can do without."""

    a_in_place: Value
    sums_in_c: Value  # the totals build up in c itself
    has_epilogue: Value
    adds_to_c: Value

    @staticmethod
    def of(k: Builder, recipe: Recipe, job: Job, algorithm: int = 0) -> Route:
        """For an algorithm, or for the one in the job's settings."""
        alpha, beta = job.alpha.view("float64"), job.beta.view("float64")
        is_sum = alpha.equals(1) & (beta.equals(0) | beta.equals(1))
        # Streaming revisits its sums so often that they must not share cache lines or sets.
        is_sum &= ~k.value(algorithm or job.settings.algorithm).equals(STREAMING)
        in_c = job.c.view(recipe.c).has_dense_rows & is_sum & (recipe.c == recipe.arithmetic.result)
        return Route(
            job.a.view(recipe.a).has_dense_rows & recipe.reads_a_in_place,
            in_c,
            ~in_c | ~job.bias.address.equals(0) | (recipe.activation is not None),
            in_c & beta.equals(1),
        )


class Buffers(NamedTuple):
    """A thread's scratch memory."""

    rows: Pointer
    panels: Pointer
    staging: Pointer
    sums: Pointer
    totals: Pointer

    @staticmethod
    def offsets(k: Builder, recipe: Recipe, job: Job) -> list[Int]:
        """Of each buffer, and then of their end."""
        arithmetic, settings, route = recipe.arithmetic, job.settings, Route.of(k, recipe, job)
        height = max(recipe.microkernel().height, inner.STRIP)
        depth, group = settings.block_depth, settings.group_columns
        packs = settings.algorithm.equals(BLOCKED) & (recipe.b is not None)
        rows = (settings.tile_rows + height) * row_stride(arithmetic.dot, depth)
        whole = settings.tile_rows * _sums_stride(recipe, settings.tile_columns)
        strip = height * _sums_stride(recipe, group)
        sizes = (
            route.a_in_place.select(0, rows),
            packs.select(Block.of(arithmetic, depth | 1, group).total_bytes, 0),
            0 if arithmetic.is_plain else packing.staging_bytes(arithmetic, depth),
            strip if arithmetic.folds else 0,
            route.sums_in_c.select(0, (job.k > depth).select(whole, strip)),
        )
        return list(accumulate((round_up(size, 2 * CACHE_LINE) for size in sizes), initial=0))


def _sums_stride(recipe: Recipe, columns: Int) -> Int:
    """With room for a lead, and so that rows fall in different cache sets."""
    padded = round_up(columns, recipe.arithmetic.layout.panel)
    size: Int = padded * item_bytes(recipe.arithmetic.result) + 2 * CACHE_LINE
    return size


class Operands(NamedTuple):
    """Of one matrix of a batch, from the tile's first row and column."""

    a: View
    b: View
    c: View
    bias: View


class LibraryNest(Nest):
    """Rows and columns are counted from the tile's corner."""

    def __init__(
        self,
        k: Builder,
        recipe: Recipe,
        job: Job,
        operands: Operands,
        left: Value,
        scratch: Pointer,
    ) -> None:
        super().__init__(k, recipe.microkernel())
        self.recipe, self.arithmetic, self.job = recipe, recipe.arithmetic, job
        self.a, self.b, self.c, self.bias = operands
        self.left, self.route, self.settings = left, Route.of(k, recipe, job), job.settings
        self.buffers = Buffers._make(scratch + at for at in Buffers.offsets(k, recipe, job)[:-1])
        self.lead = self._lead() if recipe.b == self.arithmetic.result else 0

    def _lead(self) -> Value:
        """Columns before the tile that streaming computes too, and drops, to start on a line.

        NumPy's arrays do not start on one, and loads that straddle two cost a tenth of the speed.
        """
        settings, item = self.settings, item_bytes(self.b.start.dtype)
        is_one_group = settings.group_columns >= settings.tile_columns
        is_regular = self.k.value(self.b.row_stride & CACHE_LINE - 1).equals(0)
        applies = settings.algorithm.equals(STREAMING) & is_one_group & is_regular
        return applies.select(self.b.start.address % CACHE_LINE // item, 0)

    def rows(self, rows: Span, depth: Span) -> Rows:
        k, source, in_place = self.k, self.a.moved(rows.start, depth.start), self.route.a_in_place
        encoded = Rows(
            self.buffers.rows, row_stride(self.arithmetic.dot, self.settings.block_depth)
        )
        with k.when(~in_place):
            if self.arithmetic.is_plain:
                target = Target(encoded.start.view(self.arithmetic.staged), encoded.stride)
                stage(source, rows.length, depth.length, target)
            else:
                sizes = rows.length, depth.length
                k.outline(
                    _encode_rows, self.arithmetic, source, *sizes, encoded, self.buffers.staging
                )
        return _either(in_place, Rows(source.start, source.row_stride), encoded)

    def panels(self, columns: Span, depth: Span) -> list[Panels]:
        k, arithmetic, layout = self.k, self.arithmetic, self.arithmetic.layout
        block_depth = self.settings.block_depth
        if self.recipe.b is None:
            block, left = Block.of(arithmetic, block_depth, self.job.n), self.left + columns.start
            start = self.b.start + depth.start // block_depth * block.total_bytes
            panels, self.terms = block.parts(arithmetic, start, left)
            return [panels]
        self.source, start = self.b.moved(depth.start, columns.start), self.buffers.panels
        if not arithmetic.is_plain:
            block = Block.of(arithmetic, block_depth, columns.length)
            panels, self.terms = block.parts(arithmetic, start, 0)
            work = self.source, depth.length, columns.length, panels, self.terms
            k.outline(packing.encode_columns, arithmetic, *work, self.buffers.staging)
            return [panels]
        run = layout.run_bytes(layout.panel)
        stride = (block_depth | 1) * run  # an odd length keeps panels out of each other's sets
        with k.when(self.settings.algorithm.equals(BLOCKED)):
            target = Target(start.view(arithmetic.staged), run, stride, layout.panel)
            stage(self.source, depth.length, columns.length, target)
        return [Panels(start, Strides(run, stride, layout.streams * run))]

    def prefetch(
        self, panels: Panels, place: Place, rows: Span, height: Int, ahead: Int
    ) -> Share | Pieces | Int:
        if self.recipe.b is None:
            return super().prefetch(panels, place, rows, height, ahead)
        return 0  # panels that were just packed are in L2, and in order

    def begin(self, place: Place) -> tuple[list[Rows], Int]:
        if self.arithmetic.folds:
            stride = _sums_stride(self.recipe, self.settings.group_columns)
            return [Rows(self.buffers.sums.view(self.arithmetic.dot.sum_type), stride)], 0
        return [self._totals(place)], self._continues(place)

    def multiply(self, strip: Strip) -> None:
        k, recipe, algorithm = self.k, self.recipe, self.settings.algorithm
        if not recipe.reads_b_in_place:
            depth = round_up(strip.depth, self.arithmetic.depth_multiple)
            self.microkernel(k, strip._replace(depth=depth))
            return
        source, in_place = self.source, recipe.microkernel(Format(self.source.start.dtype))
        with k.when(algorithm.equals(BLOCKED)):
            self.microkernel(k, strip)
        with k.when(algorithm < INNER):  # a matrix with dense rows is a layout like any other
            layout, step = in_place.layout, source.row_stride
            strides = Strides(step, layout.run_bytes(layout.panel), layout.streams * step)
            panels = Panels(source.at(0, -self.lead).view("int8"), strides)
            wider = strip._replace(
                out=strip.out.moved(0, -self.lead), columns=strip.columns + self.lead
            )
            in_place(k, wider._replace(panels=panels, prefetch=self.settings.prefetch))
        with k.when(algorithm.equals(INNER)):
            rows = Rows(strip.rows.start.view(self.arithmetic.staged), strip.rows.stride)
            operands = rows, Rows(source.start, source.column_stride), strip.out
            sizes = strip.height, strip.columns, strip.depth, strip.accumulate
            with k.when(is_dot := (self.job.m * self.job.n).equals(1)):
                k.outline(inner.dot, *operands, strip.depth, strip.accumulate)
            with k.when(~is_dot):
                k.outline(inner.InnerProducts(recipe.isa).multiply, *operands, *sizes)

    def finish(self, place: Place, sums: list[Rows], is_last: Value) -> None:
        k, job, totals = self.k, self.job, self._totals(place)
        sizes = place.rows.length, place.columns.length
        corner = place.rows.start, place.columns.start
        if self.arithmetic.folds:
            parts = place.encoded, *sums, self.terms, totals
            k.outline(epilogue.fold, self.arithmetic, *parts, *sizes, self._continues(place))
        with k.when(is_last & self.route.has_epilogue):
            beta = self.route.sums_in_c.select(0, job.beta)
            addends = epilogue.Addends.of(
                job, self.c.moved(*corner), self.bias.moved(*corner), beta
            )
            k.outline(epilogue.finish, self.recipe.activation, totals, addends, *sizes)

    def _totals(self, place: Place) -> Rows:
        """Where the sums of all blocks so far lie. With one block, strips share one buffer."""
        settings, corner = self.settings, (place.rows.start, place.columns.start)
        start = self.buffers.totals.view(self.arithmetic.result) + self.lead
        whole = Rows(start, _sums_stride(self.recipe, settings.tile_columns)).moved(*corner)
        strip = Rows(start, _sums_stride(self.recipe, settings.group_columns))
        own = _either(self.job.k > settings.block_depth, whole, strip)
        return _either(self.route.sums_in_c, Rows(self.c.at(*corner), self.c.row_stride), own)

    def _continues(self, place: Place) -> Value:
        return (self.route.adds_to_c | (place.depth.start > 0)).astype("int64")


def _either(condition: Value, first: Rows, second: Rows) -> Rows:
    address = condition.select(first.start.address, second.start.address)
    start = condition.k.pointer(address, second.start.dtype)
    return Rows(start, condition.select(first.stride, second.stride))


def _encode_rows(
    k: Builder,
    arithmetic: Arithmetic,
    source: View,
    count: Value,
    depth: Value,
    encoded: Rows,
    staging: Pointer,
) -> None:
    padded, staging = round_up(depth, arithmetic.depth_multiple), staging.view(arithmetic.staged)
    stride = round_up(padded * item_bytes(staging.dtype), CACHE_LINE)
    is_ready = source.has_dense_rows & depth.equals(padded) & (source.start.dtype == staging.dtype)
    with k.when(depth < padded):
        staging.view("int8").clear(STAGED_ROWS * stride)
    with k.blocks(0, count, STAGED_ROWS) as (top, rows):
        with k.when(~is_ready):
            stage(source.moved(top, 0), rows, depth, Target(staging, stride))
        values = _either(
            is_ready, Rows(source.at(top, 0), source.row_stride), Rows(staging, stride)
        )
        with k.loop(0, rows) as row:
            arithmetic.encode_row(k, values.at(row), padded, encoded.at(top + row))
