"""Training state on disk. docs/training.md specifies the format."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tilewright.errors import InputError

KEY, VERSION = "tilewright_training", "1"


def _version(path: Path) -> str | None:
    try:
        with safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get(KEY)
    except SafetensorError:
        return None


def write(path: Path, state: Mapping[str, np.ndarray]) -> None:
    """It appears whole or not at all, and takes the place of nothing but an earlier state."""
    path = path.resolve()
    if path.is_dir() or (path.exists() and path.stat().st_size and not _version(path)):
        raise InputError(f"{path} exists and is no training state: choose another name")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode
        try:
            save_file(dict(state), partial, {KEY: VERSION})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        partial.chmod(mode)  # the library makes it private
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
        for killed in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
            killed.unlink(missing_ok=True)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path, expected: Mapping[str, tuple[tuple[int, ...], str]]) -> dict[str, np.ndarray]:
    """`expected` has each entry's shape and type."""
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if (version := _version(path)) is None:
        raise InputError(f"{path} is damaged, or is no training state")
    if version != VERSION:
        raise InputError(
            f"{path} has the format {version!r}, and this Tilewright reads {VERSION}: upgrade it"
        )
    with safe_open(path, "numpy") as file:
        state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    found = {name: (array.shape, array.dtype.name) for name, array in state.items()}
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name):
            raise InputError(
                f"{path} is from another model or other settings: {name} is "
                f"{found.get(name, 'absent')} there, and {expected.get(name, 'absent')} here"
            )
    return state
