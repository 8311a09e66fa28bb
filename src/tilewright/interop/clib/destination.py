"""Puts files in a folder that may hold others, and that running programs may be using."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath

from tilewright.errors import TilewrightError


def prepare(folder: Path, names: Iterable[str]) -> None:
    """Make the files' folders, and fail now if `publish` is bound to."""
    with _explained(folder):
        for path in (folder / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
            if path.is_dir():
                raise TilewrightError(f"cannot write {path}: it is a folder")


def publish(folder: Path, files: Mapping[str, bytes | PurePath]) -> None:
    """Write them all and then rename them all. A path stands for a symbolic link to it.

    A full disk then changes nothing, and a process that has mapped an old file keeps it whole.
    """
    staged: dict[Path, Path] = {}
    with _explained(folder):
        try:
            for name, content in files.items():
                path = folder / name
                staged[path] = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
                if isinstance(content, PurePath):
                    staged[path].symlink_to(content)
                else:
                    staged[path].write_bytes(content)
            for path, partial in staged.items():
                partial.replace(path)
        finally:
            for partial in staged.values():
                partial.unlink(missing_ok=True)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TilewrightError(f"cannot write to {folder}: {error.strerror}") from None
