"""What a task makes of each row, and the bytes that stand for it."""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tilewright.api.bulk.floats import json_arrays
from tilewright.api.bulk.rows import Row


class Result(NamedTuple):
    row: Row
    fields: dict[str, Any]  # for JSON, but for an "embedding", which is an array

    @classmethod
    def of(cls, row: Row) -> Self:
        """With no fields yet, unless the row could not be read."""
        return cls(row, {"error": row.error} if row.error else {})


class Task(NamedTuple):
    name: str
    options: Mapping[str, Any]  # all that shapes the results, apart from the model and the rows
    results: Callable[[Iterator[Row]], Iterator[list[Result]]]  # one a row, in order, in blocks
    width: int = 0  # of an embedding


def json_lines(results: list[Result], with_embeddings: bool = True) -> bytes:
    """In ASCII, so that no reader can mistake the encoding, or split a line at U+2028."""
    vectors = [result.fields["embedding"] for result in results if "embedding" in result.fields]
    arrays = iter(json_arrays(np.array(vectors)) if with_embeddings else [])
    lines = []
    for row, fields in results:
        record = (
            {"line": row.line} if row.id is None else {"line": row.line, "id": row.id}
        ) | fields
        if record.pop("embedding", None) is not None and with_embeddings:
            lines.append(
                b'%b, "embedding": %b}\n' % (json.dumps(record).encode()[:-1], next(arrays))
            )
        else:
            lines.append(json.dumps(record).encode() + b"\n")
    return b"".join(lines)


def npy_rows(results: list[Result], width: int) -> bytes:
    """A bad row is NaN, so that the rows after it keep their numbers."""
    missing = np.full(width, np.nan, np.float32)
    return np.array([fields.get("embedding", missing) for _, fields in results], "<f4").tobytes()


def npy_header(rows: int, width: int) -> bytes:
    """NumPy pads it to the same length for any number of rows, so it can be rewritten in place."""
    header = io.BytesIO()
    description = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()
