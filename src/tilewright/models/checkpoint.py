"""A checkpoint in transformers' format: its folder, its config, and its safetensors files."""

import hashlib
import json
import math
import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tilewright.errors import ModelError
from tilewright.models import hub
from tilewright.models.config import Config
from tilewright.progress import Progress, silent

Rename = Callable[[str], str | None]
"""The name by which a stored tensor is asked for, or None to hide it."""

QUANTIZED, FORMAT_VERSION = "tilewright.safetensors", 1  # as `tilewright quantize` writes it

_DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_INTEGERS: dict[str, np.dtype] = {"I8": np.dtype(np.int8), "I16": np.dtype(np.int16)}
_MAX_HEADER = 100_000_000  # the format's own limit
_LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from error
    _refuse_lfs_pointer(path, content)
    return content


def read_json_value(path: Path) -> Any:
    """What a JSON file holds, with or without a byte order mark."""
    content = read_bytes(path)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    """The object in a JSON file."""
    if optional and not path.is_file():
        return {}
    values = read_json_value(path)
    if not isinstance(values, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return values


class Checkpoint:
    """A local folder or a model on the Hub. Its weights are fetched only when asked for."""

    def __init__(self, name: str | os.PathLike[str], progress: Progress = silent) -> None:
        self.name = os.fspath(name)
        self._progress = progress
        path = os.path.expanduser(self.name)
        self._on_hub = not os.path.isdir(path)
        if not self._on_hub:
            self.folder = Path(path).absolute()
        elif path.lower().endswith(".gguf"):
            raise ModelError(
                f"{self.name} is a GGUF file, which Tilewright does not read: "
                "give the Hub name or the folder of the original model"
            )
        elif os.path.exists(path):
            raise ModelError(
                f"{self.name} is a file: give the folder that holds config.json and the weights"
            )
        elif isinstance(name, str) and hub.is_model_name(name):
            self.folder = hub.fetch_small_files(name)
        else:
            raise ModelError(
                f"there is no folder {self.name!r}: give a model's folder, "
                "or its name on the Hub as in HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        if not os.path.exists(self.folder / "config.json"):
            raise ModelError(
                f"{self.name} has no config.json: give the folder of a model in transformers' "
                "format, not one of GGUF files or of an adapter"
            )
        self.config = Config(read_json(self.folder / "config.json"))

    def stored_precision(self) -> str | None:
        """If the folder is one that `tilewright quantize` wrote."""
        if not self._offers(QUANTIZED):
            return None
        if self._offers(hub.WEIGHTS) or self._offers(hub.INDEX):
            if self._on_hub:
                return None
            raise ModelError(
                f"{self.name} has both original weights and {QUANTIZED}: move one away"
            )
        if self._has(QUANTIZED):
            metadata = _Shard(self.folder / QUANTIZED).metadata
        else:
            metadata = hub.weights_metadata(self.name, self.folder, QUANTIZED)
        if not {"tilewright_format", "precision"} <= metadata.keys():
            raise ModelError(f"{self.folder / QUANTIZED} is damaged: it lacks its metadata")
        if (version := metadata["tilewright_format"]) != str(FORMAT_VERSION):
            raise ModelError(
                f"{self.name} has the format {version!r}, and this Tilewright reads up to "
                f"{FORMAT_VERSION}: upgrade it"
            )
        return str(metadata["precision"])

    def fetch(self, files: Sequence[str]) -> None:
        """Download these small files too. Afterwards, one that `folder` lacks does not exist."""
        if self._on_hub:
            hub.fetch_files(self.name, self.folder, files)

    def weights(self, rename: Rename = str) -> Weights:
        """Map the weights, after downloading those that are not here yet."""
        if precision := self.stored_precision():
            homes, rename = {}, str  # its names are already the family's
        else:
            # transformers would read the file that this names, whatever else is there.
            self.config.require("transformers_weights", hub.WEIGHTS, hub.INDEX)
            homes = self._shard_index()
        files = sorted(set(homes.values())) or [QUANTIZED if precision else hub.WEIGHTS]
        if self._on_hub:
            hub.fetch_weights(self.name, self.folder, files, self._progress)
        missing = [file for file in files if not self._has(file)]
        if missing and homes:
            raise ModelError(f"{self.name} lacks {', '.join(missing[:3])}, named in {hub.INDEX}")
        if missing:
            raise ModelError(
                f"{self.name} has neither {hub.WEIGHTS} nor {hub.INDEX}, and Tilewright reads only "
                "safetensors: save the model again with transformers' save_pretrained"
            )
        checksums = hub.checksums(self.folder, files) if self._on_hub else {}
        shards = {file: _Shard(self.folder / file, checksums.get(file)) for file in files}
        return Weights(self.name, shards, homes, rename, precision)

    def _has(self, file: str) -> bool:
        return os.path.exists(self.folder / file)

    def _offers(self, file: str) -> bool:
        return file in hub.offered(self.folder) if self._on_hub else self._has(file)

    def _shard_index(self) -> dict[str, str]:
        """The file of each tensor; nothing for a checkpoint in one file.

        Saving one file over a sharded checkpoint can leave the old ones behind, so it comes first,
        as in transformers.
        """
        if self._has(hub.WEIGHTS) or not self._has(hub.INDEX):
            return {}
        index = self.folder / hub.INDEX
        homes = read_json(index).get("weight_map")
        if not isinstance(homes, dict) or not homes:
            raise ModelError(f"{index} has no weight_map")
        for file in homes.values():
            # Judged by name, not by where it resolves: the Hub's cache is made of links.
            if not isinstance(file, str) or file.startswith("/") or ".." in file.split("/"):
                raise ModelError(f"{index} names {file!r}, which is not a file inside its folder")
        is_unbegun = not any(map(self._has, set(homes.values())))
        return {} if is_unbegun and self._offers(hub.WEIGHTS) else homes


class Weights:
    """A checkpoint's tensors by name, as views of its files."""

    def __init__(
        self,
        model: str,
        shards: Mapping[str, _Shard],
        homes: Mapping[str, str],
        rename: Rename,
        precision: str | None = None,
    ) -> None:
        self._model, self.precision = model, precision  # of a quantised folder
        self._shards = list(shards.values())
        self._places = {
            known_as: (shard, name)
            for file, shard in shards.items()
            for name in shard.tensors
            if homes.get(name, file) == file and (known_as := rename(name))
        }

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def read(self, name: str, shape: Sequence[int]) -> np.ndarray:
        """A read-only view in the file's own type. Its address need not be aligned."""
        if name not in self:
            raise ModelError(f"{self._model} has no tensor {name}")
        shard, stored_as = self._places[name]
        return shard.view(stored_as, tuple(shape))

    def stored_name(self, name: str) -> str:
        return str(self._places[name][1])

    def as_stored(self) -> dict[str, np.ndarray]:
        """Views of all tensors of floats and of 8- or 16-bit integers."""
        types = _DTYPES | _INTEGERS
        return {
            name: np.ndarray(tensor.shape, types[tensor.dtype], shard.mapping, tensor.start)
            for shard in self._shards
            for name, tensor in shard.tensors.items()
            if tensor.dtype in types
        }

    def release(self) -> None:
        """Drop the pages read so far from the resident set. Views stay valid."""
        for shard in self._shards:
            with suppress(OSError):  # refused in a process that locks its memory
                shard.mapping.madvise(mmap.MADV_DONTNEED)

    def verify(self) -> None:
        """Read all of each file whose checksum the Hub gave. `fingerprint` takes that on trust."""
        for shard in self._shards:
            shard.verify()

    def fingerprint(self) -> str:
        """A hash that changes when the weights do, without reading them all."""
        digest = hashlib.sha256()
        for shard in self._shards:
            for evidence in shard.evidence():
                digest.update(evidence)
        return digest.hexdigest()[:32]


class _Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


class _Shard:
    """One safetensors file: the header's length, a JSON header, then the tensors' bytes.

    The safetensors package copies each tensor that it reads, so the file is mapped here instead.
    """

    def __init__(self, path: Path, sha256: str | None = None) -> None:
        self.path, self._sha256 = path, sha256
        try:
            with path.open("rb") as file:
                self._status = os.fstat(file.fileno())
                opening = file.read(len(_LFS_POINTER))
                _refuse_lfs_pointer(path, opening)
                header_size = int.from_bytes(opening[:8], "little")
                if header_size > _MAX_HEADER:
                    raise self._damaged("is not a safetensors file")
                self._require_size(8 + header_size)
                self._header = os.pread(file.fileno(), header_size, 8)
                self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise _unreadable(path, error) from error
        try:
            entries = json.loads(self._header)
            self.metadata = dict(entries.pop("__metadata__", None) or {})
            self.tensors = {
                name: _parse_tensor(entry, 8 + header_size) for name, entry in entries.items()
            }
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self._damaged("has a damaged header") from error
        spans = sorted((tensor.start, tensor.stop) for tensor in self.tensors.values())
        starts, stops = (
            [start for start, _ in spans],
            [8 + header_size, *(stop for _, stop in spans)],
        )
        self._require_size(max(stops))
        # The format leaves no byte over. One that was inserted would shift all that follows it.
        if stops != [*starts, self._status.st_size]:
            raise self._damaged("has tensors that overlap, or bytes that belong to none")

    def view(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor = self.tensors[name]
        if tensor.dtype not in _DTYPES:
            raise ModelError(
                f"{name} in {self.path} is {tensor.dtype}: "
                "Tilewright reads checkpoints in float32, float16 or bfloat16"
            )
        if tensor.shape != shape:
            raise ModelError(
                f"{name} in {self.path} has shape {tensor.shape}, but config.json implies {shape}"
            )
        return np.ndarray(shape, _DTYPES[tensor.dtype], self.mapping, tensor.start)

    def verify(self) -> None:
        if self._sha256:
            with self.path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != self._sha256:
                    raise self._damaged("differs from the file on the Hub")
            self._sha256 = None  # once is enough

    def evidence(self) -> Iterator[bytes]:
        """Size, time, header, and samples, which tell fine-tunes apart where times are fixed.

        Samples are read, not taken from the map, where each would make many pages resident.
        """
        # The Hub's cache names a file by its hash: in a model's blobs, or for Xet's files in
        # blobs/PREFIX, which all models share. Times change in a container image.
        target = self.path.resolve()
        folders = target.parts[-3:-1]
        is_blob = folders[-1] == "blobs" or folders == ("blobs", target.name[:2])
        stamp = target.name if is_blob else self._status.st_mtime_ns
        yield f"{self._status.st_size} {stamp}".encode() + self._header
        try:
            with self.path.open("rb", buffering=0) as file:
                for _, _, start, stop in self.tensors.values():
                    count = min(256, stop - start)
                    yield os.pread(file.fileno(), count, (start + stop - count) // 2)
        except OSError as error:
            raise _unreadable(self.path, error) from error

    def _require_size(self, size: int) -> None:
        if self._status.st_size < size:
            raise self._damaged(f"is truncated to {self._status.st_size:,} bytes of {size:,}")

    def _damaged(self, problem: str) -> ModelError:
        if self.path.name == QUANTIZED and not self._sha256:
            return ModelError(f"{self.path} {problem}: copy it or quantise it again")
        # In the Hub's cache, deleting only the link would bring the same damaged file back.
        target = self.path.resolve() if self.path.is_symlink() else "it"
        return ModelError(f"{self.path} {problem}: delete {target} and download it again")


def _parse_tensor(entry: dict[str, Any], data_start: int) -> _Tensor:
    dtype, shape, (start, stop) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(n) is int and n >= 0 for n in (*shape, start, stop)) or start > stop:
        raise ValueError("sizes and offsets must be natural numbers, in order")
    known = _DTYPES.get(dtype, _INTEGERS.get(dtype))
    if known is not None and stop - start != math.prod(shape) * known.itemsize:
        raise ValueError("the offsets do not match the shape")
    return _Tensor(dtype, shape, data_start + start, data_start + stop)


def _refuse_lfs_pointer(path: Path, opening: bytes) -> None:
    if opening.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer: run `git lfs pull` in its folder")


def _unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"cannot read {path}: {error.strerror}")
