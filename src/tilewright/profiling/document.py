"""A report as headings, sentences, tables and charts. It is shown as text or as one HTML file."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.errors import InputError, require_extra
from tilewright.units import printable

BUSY = (
    "The threads had to share cores while the machine was measured, so its limits may be too low."
)


class Heading(NamedTuple):
    text: str


class Table(NamedTuple):
    """A column whose title starts with ">" is aligned to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    shown: int | None = None  # rows, in text

    @property
    def is_numeric(self) -> list[bool]:
        return [title.startswith(">") for title in self.header]

    @property
    def titles(self) -> list[str]:
        return [title.removeprefix(">") for title in self.header]

    def __str__(self) -> str:
        rows = [list(map(printable, row)) for row in (self.titles, *self.rows[: self.shown])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{'<>'[right]}{w}" for right, w in zip(self.is_numeric, widths, strict=True)]
        lines = ["  ".join(map(format, row, formats, strict=True)).rstrip() for row in rows]
        hidden = len(self.rows) + 1 - len(rows)
        return "\n".join(lines + [f"and {hidden} more, in JSON and HTML"] * bool(hidden))


class Chart(NamedTuple):
    """Only in HTML."""

    caption: str
    draw: Callable[[Any], None]  # on Matplotlib's axes


Block = Heading | Table | Chart | str


class Report(ABC):
    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def blocks(self) -> Iterator[Block]: ...

    @abstractmethod
    def as_dict(self) -> dict[str, Any]: ...

    def __str__(self) -> str:
        parts = [printable(self.title)]
        for block in self.blocks():
            if isinstance(block, Heading):
                parts += ["", printable(block.text), "-" * len(printable(block.text))]
            elif isinstance(block, str):
                parts.append(printable(block))
            elif isinstance(block, Table) and block.shown != 0:
                parts += ["", str(block), ""]
        return "\n".join(parts).replace("\n\n\n", "\n\n").replace("-\n\n", "-\n").rstrip()

    def __repr__(self) -> str:
        return str(self)

    def html(self) -> str:
        """It loads nothing else, and has no scripts."""
        require_charts()
        import jinja2

        from tilewright.profiling.charts import as_svg

        source = files(__package__).joinpath("page.html").read_text()
        page = jinja2.Template(source, autoescape=True, finalize=_finished)
        blocks = [(type(block).__name__, block) for block in self.blocks()]
        return str(page.render(title=self.title, blocks=blocks, as_svg=as_svg))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.html(), encoding="utf-8")


def check_writable(path: str | os.PathLike[str]) -> None:
    """Before anything is measured."""
    if Path(path).is_dir() or not Path(path).parent.is_dir():
        raise InputError(f"cannot write {os.fspath(path)!r}: give a file in a folder that exists")


def require_charts() -> None:
    require_extra("viz", "an HTML report", "matplotlib")


def _finished(value: Any) -> Any:
    return printable(value) if type(value) is str else value
