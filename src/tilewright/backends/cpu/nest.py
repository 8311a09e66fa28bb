"""The one loop nest around the microkernel, for the models' GEMMs and the library's alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.microkernel import Microkernel, Panels, Pieces, Rows, Share, Strip
from tilewright.backends.cpu.values import Int, Value, ceil_div, maximum, minimum

_COUNTLESS = 1 << 30  # a share among so many is nothing, and its fetches stand still


class Span(NamedTuple):
    """Some rows, some columns, or a part of K."""

    start: Int
    length: Int

    @property
    def stop(self) -> Int:
        return self.start + self.length


class Place(NamedTuple):
    """Where one strip lies in its product."""

    rows: Span
    columns: Span
    depth: Span
    encoded: Rows  # its rows, as the dot step reads them


class Nest(ABC):
    """Computes one tile of a result. Subclasses say where operands and sums are.

    For each block of K the tile's rows are made ready. For each group of columns its panels are,
    and they stay in L2 while strips of a few rows go past.
    """

    def __init__(self, k: Builder, microkernel: Microkernel) -> None:
        self.k, self.microkernel = k, microkernel

    @abstractmethod
    def rows(self, rows: Span, depth: Span) -> Rows: ...

    @abstractmethod
    def panels(self, columns: Span, depth: Span) -> list[Panels]:
        """One for each product that the rows take part in."""

    @abstractmethod
    def begin(self, place: Place) -> tuple[list[Rows], Int]:
        """Where each product's sums go, and whether they are added to what is there."""

    @abstractmethod
    def finish(self, place: Place, sums: list[Rows], is_last: Value) -> None:
        """Use a strip's sums. `is_last` tells whether K is now complete."""

    def multiply(self, strip: Strip) -> None:
        self.microkernel(self.k, strip)

    def prefetch(
        self, panels: Panels, place: Place, rows: Span, height: Int, ahead: Int
    ) -> Share | Pieces | Int:
        """The strips of one group each fetch their share of the next.

        A lone strip that reads a panel in a single pass fetches just `ahead` bytes ahead. One that
        reads several side by side leaves it to the hardware.
        """
        layout, strips = self.microkernel.layout, ceil_div(rows.length, height)
        group_bytes = ceil_div(place.columns.length, layout.panel) * panels.strides.panel
        share = (place.rows.start - rows.start) // height * (group_bytes // strips)
        length = self.k.value(rows.length)
        is_one_pass = length <= self.microkernel.tallest(layout.panel)
        spans_panels = length <= self.microkernel.tallest(2 * layout.panel)
        start = panels.start + is_one_pass.select(ahead, group_bytes + share)
        return Share(start, spans_panels.select(_COUNTLESS, strips))

    def run(
        self, rows: Span, columns: Span, depth: Int, height: Int, group: Int, block: Int, ahead: Int
    ) -> None:
        """Strips are `height` rows by `group` columns by `block` of K."""
        k = self.k
        with _parts(k, Span(0, depth), block) as part:
            encoded = self.rows(rows, part)
            with _parts(k, columns, group) as across:
                rights = self.panels(across, part)
                with k.blocks(rows.start, rows.stop, height) as (top, count):
                    place = Place(Span(top, count), across, part, encoded.moved(top - rows.start))
                    sums, accumulate = self.begin(place)
                    for panels, out in zip(rights, sums, strict=True):
                        sizes = count, across.length, part.length
                        prefetch = self.prefetch(panels, place, rows, height, ahead)
                        self.multiply(
                            Strip(place.encoded, panels, out, *sizes, prefetch, accumulate)
                        )
                    self.finish(place, sums, k.value(part.stop) >= depth)


@contextmanager
def _parts(k: Builder, span: Span, most: Int) -> Iterator[Span]:
    """At least one, so that an empty sum is stored too. A lone part keeps sizes compiled in."""
    if isinstance(span.length, int) and isinstance(most, int) and span.length <= most:
        yield span
        return
    with k.loop(span.start, span.start + maximum(span.length, 1), most) as start:
        yield Span(start, minimum(span.stop - start, most))
