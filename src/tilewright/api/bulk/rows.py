"""The rows of an input file: lines of text, or JSON Lines."""

import codecs
import hashlib
import json
import os
import re
import reprlib
import stat
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, BinaryIO, Literal, NamedTuple

from tilewright.errors import InputError
from tilewright.sizes import format_size

Format = Literal["lines", "jsonl"]

MAX_LINE_BYTES = 16 << 20
JSON_SUFFIXES = {".jsonl", ".ndjson", ".jsonlines", ".json"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet", ".arrow", ".npy", ".npz"}
_ARCHIVE_SUFFIXES = {".gz", ".bz2", ".xz", ".zst", ".zip"}
_SPLIT_ARRAY = "write one object a line, as `jq -c '.[]'` does"
_OBJECT = re.compile(rb'\s*\{\s*"')
_ARRAY = re.compile(rb'\s*\[\s*(\{\s*"|".*"\s*\]\s*$)')  # of objects, or of strings


class Place(NamedTuple):
    """A point in a file: the count of the bytes before it, and their CRC-32."""

    size: int = 0
    checksum: int = 0

    def after(self, data: bytes) -> Place:
        return Place(self.size + len(data), zlib.crc32(data, self.checksum))


class Row(NamedTuple):
    """A line that is not blank."""

    line: int  # from 1, as an editor counts
    end: Place
    value: Any = None  # the text, or whatever else its field holds
    id: Any = None
    error: str | None = None  # why there is no value
    tools: Any = None  # that its chat may call


class Input:
    """Reads rows in bounded memory. A file of the wrong kind is refused at once, as a whole."""

    def __init__(
        self,
        file: BinaryIO,
        name: str,
        usual_fields: Sequence[str],
        format: Format | None = None,
        field: str | None = None,
        id_field: str | None = None,
    ) -> None:
        self.name, self.status = name, os.fstat(file.fileno())
        self._file = file
        self._fields = list(usual_fields) if field is None else [field]
        self._id_field = id_field
        names_a_field = field is not None or id_field is not None
        if names_a_field and format == "lines":
            raise InputError("--field and --id-field are for JSON Lines, not --format lines")
        stated = format or _format_of(name) or ("jsonl" if names_a_field else None)
        self._is_json = stated == "jsonl"

        self.size, digest = _measure(file) if stat.S_ISREG(self.status.st_mode) else (0, None)
        self.identity = {
            "input": digest,  # a pipe is known only by the places of its rows
            "--format": stated or "lines",
            "--field": field,
            "--id-field": id_field,
        }
        lines = self._lines()
        first = list(islice(lines, 2))
        for _, _, line in first[:1]:
            if problem := _opening_problem(line, stated, is_alone=len(first) == 1):
                raise InputError(f"{name} {problem}")
        self.rows = (self._row(*line) for line in chain(first, lines))

    def _lines(self) -> Iterator[tuple[int, Place, bytes]]:
        """Only a line feed ends a line. A line past the limit is cut, and stays past it."""
        number, place = 0, Place()
        while line := self._file.readline(2 * MAX_LINE_BYTES):
            number, place, rest = number + 1, place.after(line), line
            while not rest.endswith(b"\n") and (rest := self._file.readline(MAX_LINE_BYTES)):
                place = place.after(rest)
            # Files joined by `cat` have a byte-order mark wherever one of them began.
            line = line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
            if line.decode(errors="replace").strip() or len(line) > MAX_LINE_BYTES:
                yield number, place, line

    def _row(self, number: int, end: Place, line: bytes) -> Row:
        id = tools = None
        try:
            value: Any = _decode(line)
            if self._is_json and isinstance(value := _parse(value), dict):
                id, tools = self._id(value), value.get("tools")
                value = self._field(value)
            elif not isinstance(value, str):
                raise InputError(
                    f"{reprlib.repr(value)} is no object or string: "
                    f"put it under {self._fields[0]!r}, or if it holds rows, {_SPLIT_ARRAY}"
                )
        except InputError as error:
            return Row(number, end, id=id, error=str(error))
        return Row(number, end, value, id, tools=tools)

    def _id(self, fields: dict[str, Any]) -> Any:
        if self._id_field is not None and self._id_field not in fields:
            raise _missing([self._id_field], fields, "--id-field")
        id = fields.get(self._id_field or "id")
        if not isinstance(id, str | int | None):
            try:
                json.dumps(id, allow_nan=False)
            except ValueError, RecursionError:
                raise InputError(f"the id {reprlib.repr(id)} cannot be written as JSON") from None
        return id

    def _field(self, fields: dict[str, Any]) -> Any:
        present = [name for name in self._fields if fields.get(name) is not None]
        if not present:
            if nulls := [name for name in self._fields if name in fields]:
                raise InputError(f"the value under {nulls[0]!r} is null")
            raise _missing(self._fields, fields, "--field")
        if len(present) > 1:
            raise InputError(f"there is {' and '.join(map(repr, present))}: choose with --field")
        return fields[present[0]]


def _format_of(name: str) -> Format | None:
    suffix = PurePath(name).suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise InputError(
            f"{name} is a {suffix} table, and only lines and JSON Lines are read: "
            "convert it, as pandas does with to_json(FILE, orient='records', lines=True); "
            "or pass --format lines if each whole line is a text"
        )
    if suffix in _ARCHIVE_SUFFIXES:
        raise InputError(f"{name} is compressed: unpack it, or pipe it in and give - as the file")
    return "jsonl" if suffix in JSON_SUFFIXES else None


def _measure(file: BinaryIO) -> tuple[int, str]:
    """The size and the hash of what is left to read."""
    start = file.tell()
    digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    size = file.tell() - start
    file.seek(start)
    return size, digest


def _opening_problem(line: bytes, format: Format | None, is_alone: bool) -> str | None:
    """What the first row shows to be wrong with the whole file."""
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in line:
        return "is UTF-16, UTF-32 or binary, or has NUL bytes: save it as UTF-8 text"
    if format != "lines" and b"\r" in line.strip():
        return "ends its lines with CR alone: save it with LF or CRLF, or pass --format lines"
    is_indented = line.strip() in (b"[", b"{", b"[{")
    is_array = (format is None or is_alone) and _ARRAY.match(line)
    if format != "lines" and (is_indented or is_array):
        return f"is one JSON document: {_SPLIT_ARRAY}; or pass --format lines to read it as text"
    if format is None and _OBJECT.match(line):
        return "looks like JSON Lines: pass --format jsonl, or --format lines to read it as text"
    return None


def _decode(line: bytes) -> str:
    if len(line) > MAX_LINE_BYTES:
        raise InputError(f"the line is longer than the limit of {format_size(MAX_LINE_BYTES)}")
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start + 1} is not UTF-8: save the file as UTF-8") from None


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON at column {error.colno}: {error.msg}") from None
    except ValueError, RecursionError:
        raise InputError("the JSON is nested too deeply, or has a huge number") from None


def _missing(names: Sequence[str], fields: dict[str, Any], option: str) -> InputError:
    wanted = " or ".join(map(repr, names))
    return InputError(f"no value under {wanted}; {option} takes one of {reprlib.repr([*fields])}")
