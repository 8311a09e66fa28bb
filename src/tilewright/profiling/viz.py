"""`tw.viz`: pictures of programs, and timelines of their calls."""

import os
import shutil
from collections.abc import Callable
from inspect import unwrap
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.api.limits import plans_of
from tilewright.api.model import Model
from tilewright.compiler.plan import Plan
from tilewright.errors import InputError, TilewrightError, require_extra
from tilewright.lang.tracing import Jitted, jit
from tilewright.profiling.document import check_writable
from tilewright.profiling.recording import Recorder
from tilewright.profiling.timeline import save_timeline

__all__ = ["gpu_timeline", "show_graph", "timeline"]

FORMATS = "svg", "png", "pdf"
File = str | os.PathLike[str]


class Picture:
    """It shows in a notebook, and `save` writes it."""

    def __init__(self, graph: Any) -> None:
        self.source: str = graph.source  # in Graphviz's language
        self._graph = graph

    def render(self, format: str = "svg") -> bytes:
        if format not in FORMATS:
            raise InputError(f"a picture is one of {', '.join(FORMATS)}, not {format!r}")
        if not shutil.which("dot"):
            raise TilewrightError(
                "drawing needs Graphviz's program `dot`: install it, as with "
                "apt install graphviz or brew install graphviz"
            )
        return bytes(self._graph.pipe(format=format, quiet=True))

    def save(self, path: File) -> None:
        """In the format that its extension names."""
        Path(path).write_bytes(self.render(Path(path).suffix.lower().removeprefix(".")))

    def _repr_svg_(self) -> str:
        return self.render().decode()

    def __repr__(self) -> str:
        return "<a picture of a graph: show it in a notebook, or call save('graph.svg')>"


def show_graph(subject: Any, /, *args: Any, path: File | None = None, **kwargs: Any) -> Picture:
    """A function or a model, before and after fusion.

    A function needs arguments, unless it has been called or all its parameters state shapes.
    """
    require_extra("viz", "show_graph", "graphviz")
    from tilewright.profiling.graphs import fusion_graph

    is_model = isinstance(subject, Model)
    plan, *encoder = plans_of(subject) if is_model else [_plan(subject, args, kwargs)]
    plans = {"Encoder. ": encoder[0], "Decoder. ": plan} if encoder else {"": plan}
    picture = Picture(fusion_graph(plans))
    if path is not None:
        picture.save(path)
    return picture


def _plan(subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
    if not callable(subject):
        raise InputError(f"show_graph takes a function or a model, not {type(subject).__name__}")
    function = unwrap(subject, stop=lambda each: isinstance(each, Jitted))
    function = function if isinstance(function, Jitted) else jit(subject)
    if args or kwargs:
        return function.plan(*args, **kwargs)
    if latest := function.latest_plan():
        return latest
    if (shapes := function.stated_shapes()) is None:
        raise InputError("show_graph: call the function first, or pass example arguments after it")
    names = [size for shape in shapes.values() for size in shape]
    examples = {
        name: np.zeros([2 + names.index(n) if isinstance(n, str) else n for n in shape], np.float32)
        for name, shape in shapes.items()
    }
    return function.plan(**examples)


def timeline(
    function: Callable[..., Any], /, *args: Any, path: File = "timeline.json", **kwargs: Any
) -> Any:
    """Call a function once and return its result. `path` gets a lane for each thread."""
    return _traced(function, args, kwargs, path, needs_gpu=False)


def gpu_timeline(
    function: Callable[..., Any], /, *args: Any, path: File = "timeline.json", **kwargs: Any
) -> Any:
    """The same, with lanes for a GPU's kernels and copies."""
    return _traced(function, args, kwargs, path, needs_gpu=True)


def _traced(function: Any, args: Any, kwargs: Any, path: File, needs_gpu: bool) -> Any:
    check_writable(path)
    with Recorder("time", getattr(function, "__name__", "the function")) as recorder:
        result = function(*args, **kwargs)
    calls = [heard for _, heard in recorder.latest() if heard.gpu or not needs_gpu]
    if not calls:
        raise InputError("gpu_timeline: nothing ran on a GPU; tw.viz.timeline shows the CPU")
    save_timeline(calls, path)
    return result
