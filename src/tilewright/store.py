"""The disposable cache: named arrays on disk, under a hash of everything that shaped them.

An entry is one file: the header's length, a JSON header, the arrays, zeros up to a whole block,
and a checksum of all that. Nothing is synced to disk: the checksum catches what a crash tears.
"""

import fcntl
import functools
import hashlib
import json
import mmap
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from tilewright.errors import InputError
from tilewright.hardware.resources import thread_count
from tilewright.sizes import format_size, parse_size

# The folder may be one that the user keeps other things in. Only these suffixes are ours.
_ENTRY, _PARTIAL = ".twentry", ".twpartial"
_ALIGNMENT = 64
_BLOCK = 4096
_CHUNK = 8 << 20  # whole huge pages, so that the page cache can keep the file in them
_CHECKSUM_SIZE = 32
_HASHED_WHOLE = 1 << 20
_READER_BYTES, _MOST_READERS = 64 << 20, 8  # that repay a thread to check them
_LONGEST_HEADER = 64 << 20  # a damaged length must not make a listing read gigabytes

# By folder and size limit: the bytes that this process may add before it looks at the folder again.
_allowance: dict[tuple[Path, int], int] = {}
_warned = False


class Entry(NamedTuple):
    key: str
    about: str
    nbytes: int
    last_used: float  # in seconds since the epoch
    current: bool  # whether this version of the code wrote it, and so can use it


def key(*parts: object) -> str:
    """A key for these parts. Their reprs must be complete and the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def source_digest() -> str:
    """A hash of the code that makes entries, so that no edit or upgrade meets a stale one."""
    package = os.path.dirname(__file__)
    digest = hashlib.sha256()
    for parent, folders, files in os.walk(package):
        folders[:] = sorted(set(folders) - {"cli", "__pycache__"})
        for name in sorted(name for name in files if name.endswith(".py")):
            with open(os.path.join(parent, name), "rb", buffering=0) as file:
                digest.update(f"\0{parent.removeprefix(package)}/{name}\0".encode() + file.read())
    return digest.hexdigest()[:32]


def folder() -> Path:
    """Where the entries live. Raises OSError for a user who has no home."""
    chosen = os.environ.get("TILEWRIGHT_CACHE")
    if chosen:
        return Path(os.path.expanduser(chosen))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    for caches in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser(usual)):
        if os.path.isabs(caches):
            return Path(caches, "tilewright")
    raise OSError("this user has no home folder")


def read(key: str) -> dict[str, np.ndarray] | None:
    """An entry's arrays, read-only over one memory map; None if it is missing or damaged."""
    try:
        path = folder() / (key + _ENTRY)
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size - _CHECKSUM_SIZE
            if size <= 0 or size % _BLOCK:
                return None
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        return None
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel built without huge pages refuses the advice
            mapping.madvise(mmap.MADV_HUGEPAGE)
    if _checksum(key, _mapped_summaries(mapping, size)) != mapping[size:]:
        return None
    with suppress(OSError):  # the cache may be read-only
        os.utime(path)
    offset = 8 + int.from_bytes(mapping[:8], "little")
    arrays = {}
    for name, dtype, shape in json.loads(mapping[8:offset])["arrays"]:
        offset = _round_up(offset, _ALIGNMENT)
        arrays[name] = np.ndarray(shape, dtype, mapping, offset)
        offset += arrays[name].nbytes
    return arrays


def write(key: str, arrays: Mapping[str, np.ndarray], about: str = "arrays") -> bool:
    """Store an entry whole or not at all. After False, callers go on with their own arrays.

    `about` says what it is, to someone who lists the cache.
    """
    layout = [(name, str(a.dtype), a.shape) for name, a in arrays.items()]
    header = json.dumps({"about": about, "source": source_digest(), "arrays": layout}).encode()
    parts = [np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8), *arrays.values()]
    size = _round_up(sum(_round_up(part.nbytes, _ALIGNMENT) for part in parts), _BLOCK)
    try:
        path = made_folder() / (key + _ENTRY)
        if size + _CHECKSUM_SIZE <= size_limit():
            _make_room(path, size + _CHECKSUM_SIZE)
        else:  # other ranks may need it now, but it is the first to go
            _warn(
                f"the cache cannot keep {about} ({format_size(size)})",
                "raise TILEWRIGHT_CACHE_SIZE",
            )
            _allowance.clear()
        _publish(path, key, size, _packed_chunks(parts, size))
    except OSError as error:
        _warn(
            f"cannot write to the cache ({error})",
            "set TILEWRIGHT_CACHE to a writable folder with free space",
        )
        return False
    return True


def _warn(cause: str, remedy: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        problem = f"{cause}, so each start repeats its preparation"
        warnings.warn(f"{problem}: {remedy}", stacklevel=3)


def entries() -> list[Entry]:
    """The largest first. It reads only headers, and does not count as a use."""
    found = []
    for path, status in _files(folder(), _ENTRY):
        about, current = _label(path)
        found.append(Entry(path.stem, about, status.st_size, status.st_mtime, current))
    return sorted(found, key=lambda entry: (-entry.nbytes, entry.key))


def clear() -> tuple[int, int]:
    """Remove every entry, and return their count and bytes.

    Running processes lose nothing: a mapped file outlives its name, and a live writer's is spared.
    """
    sizes = []
    for path, status in _swept(folder()):
        with suppress(FileNotFoundError):  # another process was quicker
            path.unlink()
            sizes.append(status.st_size)
    return len(sizes), sum(sizes)


@contextmanager
def locked() -> Iterator[None]:
    """Take turns with other threads and processes, to read an entry and write it back."""
    with ExitStack() as stack:
        with suppress(OSError):  # `write` reports a folder that cannot be used
            descriptor = os.open(made_folder(), os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def made_folder() -> Path:
    path = folder()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that we run
    return path


def _files(place: Path, *suffixes: str) -> list[tuple[Path, os.stat_result]]:
    found = []
    with suppress(FileNotFoundError), os.scandir(place) as files:
        for file in files:
            with suppress(OSError):  # another process removed it
                if os.path.splitext(file.name)[1] in suffixes and file.is_file():
                    found.append((Path(file.path), file.stat()))
    return found


def _label(path: Path) -> tuple[str, bool]:
    """What an entry says that it is, and whether this code wrote it. It may be damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length if length <= _LONGEST_HEADER else 0))
        return str(header["about"]), header["source"] == source_digest()
    return "unknown", False


def _round_up(value: int, step: int) -> int:
    return value + -value % step


def _checksum(key: str, summaries: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256(key.encode())
    for summary in summaries:
        digest.update(summary)
    return digest.digest()


def _summary(chunk: np.ndarray, size: int) -> bytes:
    """Every byte of a small entry, such as code, and the sum of each block of a large one.

    Summing runs at the speed of memory, ten times that of hashing. It sees any change within one
    word, and lost or misplaced blocks; it misses only changes that cancel within a block.
    """
    blocks = chunk.view(np.uint64).reshape(-1, _BLOCK // 8)
    return (chunk if size <= _HASHED_WHOLE else blocks.sum(axis=1)).tobytes()


def _mapped_summaries(mapping: mmap.mmap, size: int) -> list[bytes]:
    """Each chunk leaves the resident set after its turn: most embeddings are never read again."""
    starts = range(0, size, _CHUNK)
    summaries, unread = [b""] * len(starts), iter(starts)
    wanted = min(1 + size // _READER_BYTES, _MOST_READERS)
    readers = min(wanted, thread_count()) if wanted > 1 else 1

    def read_some() -> None:
        for start in unread:
            count = min(_CHUNK, size - start)
            chunk = np.frombuffer(mapping, np.uint8, count, start)
            summaries[start // _CHUNK] = _summary(chunk, size)
            with suppress(OSError):  # refused in a process that locks its memory
                mapping.madvise(mmap.MADV_DONTNEED, start, count)

    # Not an executor, which refuses work once the main thread has ended.
    others = []
    with suppress(RuntimeError):  # the system allows no more threads
        for thread in (threading.Thread(target=read_some) for _ in range(1, readers)):
            thread.start()
            others.append(thread)
    read_some()
    for thread in others:
        thread.join()
    return summaries


def _packed_chunks(parts: list[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The parts end to end, each aligned, through one buffer that is reused for every chunk."""
    chunk = np.empty(min(size, _CHUNK), np.uint8)
    filled = 0
    for piece in _pieces(parts):
        while piece.size:
            count = min(piece.size, chunk.size - filled)
            chunk[filled : filled + count] = piece[:count]
            piece, filled = piece[count:], (filled + count) % chunk.size
            if not filled:
                yield chunk
    if filled:
        chunk[filled:] = 0
        yield chunk[: _round_up(filled, _BLOCK)]


def _pieces(parts: list[np.ndarray]) -> Iterator[np.ndarray]:
    """The bytes of each part in C order, whatever its strides, and then its padding."""
    for part in parts:
        for run in np.nditer(
            part,
            flags=["external_loop", "buffered", "zerosize_ok"],
            order="C",
            buffersize=_CHUNK // 8,
        ):
            yield np.ascontiguousarray(run).view(np.uint8)
        yield np.zeros(-part.nbytes % _ALIGNMENT, np.uint8)


def _publish(path: Path, key: str, size: int, chunks: Iterable[np.ndarray]) -> None:
    """Write beside the entry and rename, so that readers and rival writers see only whole files."""

    def written() -> Iterator[bytes]:
        for chunk in chunks:
            file.write(chunk.data)
            yield _summary(chunk, size)

    partial = path.with_name(f"{key}.{os.urandom(8).hex()}{_PARTIAL}")
    try:
        with partial.open("xb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # held until the rename, or until this process dies
            file.write(_checksum(key, written()))
            file.flush()
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def size_limit() -> int:
    try:
        return parse_size(os.environ.get("TILEWRIGHT_CACHE_SIZE") or "32GiB")
    except InputError as error:
        raise InputError(f"TILEWRIGHT_CACHE_SIZE: {error}") from None


def _make_room(path: Path, incoming: int) -> None:
    """Remove the least recently used entries until `incoming` bytes fit under the size limit.

    Looking costs a stat of every entry, so a process looks on its first write, and then only when
    it has used the room that it saw, or a sixteenth of the limit, as others may be writing too.
    """
    limit = size_limit()
    place, slack = (path.parent, limit), limit // 16
    _allowance[place] = _allowance.get(place, 0) - incoming
    if _allowance[place] >= 0:
        return
    others = [
        (0 if status.st_size > limit else status.st_mtime_ns, status.st_size, other)
        for other, status in _swept(path.parent)
        if other.name != path.name
    ]
    room = limit - incoming - sum(size for _, size, _ in others)
    if room < 0:
        for _, size, oldest in sorted(others):
            # Free some slack too, or a full cache is scanned on every write; but not at the price
            # of a large entry.
            if room >= slack or (room >= 0 and size > slack):
                break
            with suppress(OSError):
                os.unlink(oldest)
            room += size
    _allowance[place] = min(room, slack)


def _swept(place: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """The entries. On the way, it removes what dead writers have left."""
    for path, status in _files(place, _ENTRY, _PARTIAL):
        if path.suffix == _ENTRY:
            yield path, status
        else:
            with suppress(OSError):  # another process removed it, or is still writing it
                _remove_if_abandoned(path)


def _remove_if_abandoned(partial: Path) -> None:
    with open(partial, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # raises while its writer lives
        status = os.fstat(file.fileno())
        # A new empty file may belong to a writer that is about to lock it.
        if status.st_size or time.time() - status.st_mtime > 60:
            os.unlink(partial)
