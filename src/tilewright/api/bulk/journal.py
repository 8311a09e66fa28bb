"""Files that grow in step, and can be taken up again after a crash at any byte.

Beside them lies a journal in JSON Lines: the job's identity, and then a checkpoint for each block
that was written whole. A checkpoint counts only if the files still hold its bytes, so nothing
depends on the order in which writes reach the disk, and nothing has to be synced.
"""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.api.bulk.rows import Place
from tilewright.errors import InputError, TilewrightError

START_AGAIN = "pass --overwrite in place of --resume to start again"


class Tally(NamedTuple):
    """How far a job has come."""

    rows: int = 0
    bad: int = 0
    truncated: int = 0
    input: Place = Place()  # the end of the last of those rows


class Journal:
    """Appends to `files`. The first may begin with a header, which is rewritten for each block."""

    def __init__(self, path: Path, files: Sequence[Path], header_size: int, stack: ExitStack):
        self._names = [path, *files]
        self._descriptors = [_open(name, stack) for name in self._names]
        try:
            fcntl.flock(self._descriptors[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {files[0]}") from None
        except OSError:  # some network file systems have no locks
            pass
        self._places = [Place(), Place(header_size), *[Place()] * (len(files) - 1)]
        self._may_have_tails = False

    def start(self, identity: Mapping[str, Any], header: bytes) -> Tally:
        # The old journal goes first: it must never vouch for new files.
        for index in range(len(self._names)):
            self._truncate(index, 0)
        self._append(0, _line(identity))
        self._write(1, header, 0)
        return Tally()

    def resume(self, identity: Mapping[str, Any], header: bytes) -> Tally:
        """Find the last checkpoint that the files hold. Nothing changes until the next block."""
        tally = Tally()
        with self._names[0].open("rb") as lines:
            first = lines.readline()
            self._compare(first, identity)
            self._places[0] = Place().after(first)
            for line in lines:
                try:
                    *counts, input, places = json.loads(line)
                    ends = [self._places[0].after(line), *(Place(*place) for place in places)]
                except (ValueError, TypeError):
                    break
                if not line.endswith(b"\n") or not self._holds(ends):
                    break
                tally, self._places = Tally._make([*counts, Place(*input)]), ends
        if not tally.rows:
            self._write(1, header, 0)
        self._may_have_tails = True
        return tally

    def append(self, blocks: Sequence[bytes], header: bytes, tally: Tally) -> None:
        if self._may_have_tails:
            for index, place in enumerate(self._places):
                self._truncate(index, place.size)
            self._may_have_tails = False
        for index, block in enumerate(blocks, 1):
            self._append(index, block)
        self._write(1, header, 0)
        self._append(0, _line([*tally, self._places[1:]]))

    def _compare(self, first_line: bytes, identity: Mapping[str, Any]) -> None:
        earlier, now = None, json.loads(_line(identity))
        with suppress(ValueError):
            earlier = json.loads(first_line)
        if not isinstance(earlier, dict):
            raise InputError(f"cannot resume: {self._names[0]} is damaged; {START_AGAIN}")
        if changed := [name for name in now | earlier if now.get(name) != earlier.get(name)]:
            raise InputError(
                f"cannot resume: {self._names[1]} was begun with another {', '.join(changed)}; "
                + START_AGAIN
            )

    def _holds(self, ends: list[Place]) -> bool:
        """False if a file stops short of its end. One with other bytes is not ours to cut."""
        for index in range(1, len(self._names)):
            place, end = self._places[index], ends[index]
            data = os.pread(self._descriptors[index], end.size - place.size, place.size)
            if (reached := place.after(data)).size < end.size:
                return False
            if reached != end:
                raise InputError(f"cannot resume: {self._names[index]} was edited; {START_AGAIN}")
        return True

    def _append(self, index: int, data: bytes) -> None:
        self._write(index, data, self._places[index].size)
        self._places[index] = self._places[index].after(data)

    def _write(self, index: int, data: bytes, offset: int) -> None:
        done = 0
        with self._reporting(index):
            while done < len(data):
                done += os.pwrite(self._descriptors[index], data[done:], offset + done)

    def _truncate(self, index: int, size: int) -> None:
        with self._reporting(index):
            os.ftruncate(self._descriptors[index], size)

    @contextmanager
    def _reporting(self, index: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TilewrightError(
                f"cannot write {self._names[index]}: {error.strerror}; --resume continues from here"
            ) from error


def _open(path: Path, stack: ExitStack) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    stack.callback(os.close, descriptor)
    return descriptor


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
