"""The line of source that made each node, for profiles and pictures."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple

# The language, what lies below it and the bridges never count as a source.
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MACHINERY = tuple(
    os.path.join(_PACKAGE, each, "") for each in ("ir", "lang", "compiler", "formats", "interop")
)
_transparent: set[int] = set()  # identities of code, since hashing code is slow
_outermost: set[int] = set()


class Origin(NamedTuple):
    file: str
    line: int
    is_gradient: bool = False

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" + " (gradient)" * self.is_gradient


_imposed: ContextVar[Origin | None] = ContextVar("origin", default=None)


def current() -> Origin | None:
    """The innermost line of the traced function. None if that is one of the language's own."""
    if origin := _imposed.get():
        return origin
    frame: FrameType | None = sys._getframe(1)
    while frame and id(code := frame.f_code) not in _outermost:
        if not (code.co_filename.startswith(_MACHINERY) or id(code) in _transparent):
            return Origin(code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def caller() -> Origin | None:
    """The innermost line outside the package, for a program that has no lines of its own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_PACKAGE + os.sep):
        frame = frame.f_back
    return frame and Origin(frame.f_code.co_filename, frame.f_lineno)


def imposed(origin: Origin | None) -> AbstractContextManager[Any]:
    """For nodes that stand for a line which is not running now."""
    return _imposed.set(origin)


def transparent[Function: Callable[..., Any]](function: Function) -> Function:
    """For a helper whose caller's line says more than its own."""
    _transparent.add(id(_code(function)))
    return function


def outermost[Function: Callable[..., Any]](function: Function) -> Function:
    """For what starts a trace. Its program outlives the call, so no caller is a source."""
    _outermost.add(id(_code(function)))
    return function


def _code(function: Any) -> CodeType:
    code: CodeType = function.__code__
    return code
