"""Models on the Hugging Face Hub, kept in the cache that every client of the Hub shares.

Importing the client takes longer than loading a prepared model, so a model that is already here is
found from the cache's layout alone: models--OWNER--NAME/{refs,snapshots,trees}.
"""

import glob
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from tilewright.errors import ModelError
from tilewright.progress import Progress
from tilewright.sizes import format_size

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
LONGEST_TIMEOUT = 2**31 // 1000  # seconds, which epoll takes as milliseconds in an int32
_ESSENTIAL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
SMALL_FILES = (
    *_ESSENTIAL_FILES,
    GENERATION_CONFIG,
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
    INDEX,
)
BARE_VOCABULARY = ("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json")


def is_model_name(name: str) -> bool:
    """Whether the Hub could have a model of this name."""
    pattern = r"(?!.*(--|\.\.))(\w[\w.-]*/)?\w([\w.-]{0,94}\w)?"
    return re.fullmatch(pattern, name, re.ASCII) is not None


def fetch_small_files(name: str) -> Path:
    """The folder of a snapshot that holds all that the model needs except its weights."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    snapshot = _cached_snapshot(repository)
    missing = _missing_small_files(snapshot, constants.HF_HUB_OFFLINE) if snapshot else []
    if snapshot is None or missing:
        snapshot = _download(name, snapshot, SMALL_FILES, missing[0] if missing else None)
    # Offline, a snapshot of unknown contents is taken as it is: a lack of these is never silent.
    is_known = _listing(snapshot) is not None
    if not (snapshot / "tokenizer.json").exists() and (is_known or not constants.HF_HUB_OFFLINE):
        fetch_files(name, snapshot, BARE_VOCABULARY)
    return snapshot


def fetch_files(name: str, snapshot: Path, files: Sequence[str]) -> None:
    """Add those of these small files that the snapshot lacks and its revision has."""
    listing = _listing(snapshot)
    refused = snapshot.parents[1] / ".no_exist" / snapshot.name  # other clients' note of a 404
    missing = [
        file
        for file in files
        if not (snapshot / file).exists()
        and (not (refused / file).exists() if listing is None else file in listing)
    ]
    if missing:
        # Once the listing is known, a later load would miss any of the usual files too.
        _download(name, snapshot, [*missing, *SMALL_FILES], missing[0])


def offered(snapshot: Path) -> set[str]:
    """The files of its revision, as far as they are known."""
    return set(_listing(snapshot) or (path.name for path in snapshot.iterdir()))


@cache
def weights_metadata(name: str, snapshot: Path, file: str) -> dict[str, str]:
    """From its header alone."""
    with _explained(name, file):
        from huggingface_hub import parse_safetensors_file_metadata

        return parse_safetensors_file_metadata(name, file, revision=snapshot.name).metadata


def checksums(snapshot: Path, files: Sequence[str]) -> dict[str, str | None]:
    """The SHA-256 of large files: from the listing, or else from the name of the model's blob."""

    def in_name(blob: Path) -> str | None:
        return blob.name if blob.parent.name == "blobs" and len(blob.name) == 64 else None

    if listing := _listing(snapshot):
        return {file: listing.get(file, {}).get("lfs_sha256") for file in files}
    return {file: in_name((snapshot / file).resolve()) for file in files}


def fetch_weights(name: str, snapshot: Path, files: list[str], progress: Progress) -> None:
    """Add the files that the snapshot lacks; or none, if its revision does not have them all."""
    missing = [file for file in files if not (snapshot / file).exists()]
    listing = _listing(snapshot) if missing else None
    if not missing or (listing is not None and not listing.keys() >= {*missing}):
        return
    with _explained(name, missing[0]):
        import shutil

        from huggingface_hub import hf_hub_download

        sizes = {}
        for file in missing:
            size = _remote_size(name, snapshot.name, file)
            if size is None:
                return
            sizes[file] = size
        total, free = sum(sizes.values()), shutil.disk_usage(snapshot).free
        if total > free:
            raise ModelError(
                f"{name} needs {format_size(total)} of disk and {format_size(free)} is free: "
                "make room, or set HF_HOME to a folder on another disk"
            )
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress("Downloading", done, total)

        advance(0)
        # One at a time and in this thread, so that Ctrl-C stops the transfer and removes its file.
        for file, size in sizes.items():
            end = done + size
            hf_hub_download(name, file, revision=snapshot.name, tqdm_class=_hidden_bar(advance))
            advance(end - done)  # another process or revision may have supplied the file


def _download(name: str, snapshot: Path | None, files: Sequence[str], missing: str | None) -> Path:
    """Fetch those of `files` that exist, and record the listing that says which do."""
    revision = snapshot.name if snapshot else "main"
    with _explained(name, missing):
        from huggingface_hub import snapshot_download

        if _remote_size(name, revision, "config.json") is None:
            raise ModelError(
                f"{name} has no config.json: choose a repository in transformers' format, "
                "not one of GGUF files or of an adapter"
            )
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=[glob.escape(file) for file in files],
            tqdm_class=_hidden_bar(lambda count: None),
        )
    return Path(folder)


def _cached_snapshot(repository: Path) -> Path | None:
    try:
        commit = (repository / "refs/main").read_text().strip()
        snapshot = repository / "snapshots" / commit
        return snapshot if commit and snapshot.is_dir() else None
    except OSError, ValueError:
        return None


def _listing(snapshot: Path) -> dict[str, Any] | None:
    """The files of the snapshot's revision, where snapshot_download has recorded them."""
    try:
        record = snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
        return dict(json.loads(record.read_bytes())["files"])
    except OSError, ValueError, KeyError, TypeError:
        return None


def _missing_small_files(snapshot: Path, offline: bool) -> list[str]:
    absent = [file for file in SMALL_FILES if not (snapshot / file).exists()]
    listing = _listing(snapshot)
    if listing is not None:
        return [file for file in absent if file in listing]
    # Another client cached this. If it took the tokenizer and the weights, it took their templates
    # and index; offline, what it took is all there is.
    missing = [file for file in absent if file in _ESSENTIAL_FILES]
    if offline:
        return [file for file in missing if file == "config.json"]
    return missing if any(snapshot.glob("*.safetensors")) else [*missing, WEIGHTS]


def _remote_size(name: str, revision: str, file: str) -> int | None:
    """The size of a file on the Hub; None if the model is there and the file is not."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(name, file, revision=revision)
    try:
        return get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size or 0
    except errors.RemoteEntryNotFoundError:
        return None


def _hidden_bar(advance: Callable[[int], None]) -> Any:
    """The client reports only to a tqdm class. This one draws nothing and passes the bytes on."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # no background thread

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        def update_transfer(self, *args: Any, **options: Any) -> None:
            """Without this, Xet counts each byte twice: as it arrives and as it is written."""

        set_transfer_postfix_str = update_transfer

    return Bar


@contextmanager
def _explained(name: str, missing: str | None) -> Iterator[None]:
    """Run the client without its log lines, and turn its failures into one line each."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        lack = f"is cached without {missing}" if missing else "is neither a folder nor cached"
        raise ModelError(f"{name} {lack}, and HF_HUB_OFFLINE is set: unset it to download")

    # The client's connections overflow a longer one, as set by those who mean to wait for ever.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT)

    import logging

    from huggingface_hub.utils.logging import get_verbosity, set_verbosity

    verbosity = get_verbosity()
    if verbosity >= logging.WARNING:  # leave HF_HUB_VERBOSITY=debug working
        set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), _time_limit(constants.HF_HUB_ETAG_TIMEOUT):
            warnings.filterwarnings("ignore", module="huggingface_hub")
            yield
    except ModelError:
        raise
    except Exception as error:  # the client, its HTTP library and Xet share no base class
        raise ModelError(_explanation(name, error)) from error
    finally:
        set_verbosity(verbosity)


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """For those of the client's requests that would wait for ever."""
    from huggingface_hub import get_session

    def limit(request: Any) -> None:
        given = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: own or seconds for phase, own in given.items()}

    (hooks := get_session().event_hooks["request"]).append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


def _explanation(name: str, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    hub = constants.ENDPOINT
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    match error:
        case errors.GatedRepoError():
            return f"{name} is gated: ask for access at {hub}/{name}, then run `hf auth login`"
        case errors.RepositoryNotFoundError():
            return (
                f"{name} is neither a folder nor a model at {hub}: "
                "check the spelling, or run `hf auth login` if it is private"
            )
        case errors.RevisionNotFoundError():
            return f"the cached revision of {name} has left {hub}: run `hf cache rm model/{name}`"
        case errors.HfHubHTTPError():
            return (
                f"{name} is not a folder, and {hub} answered HTTP {error.response.status_code} "
                "for it: check the name and your access, or try again later"
            )
        case OSError(strerror=str(reason)) if not isinstance(error, ConnectionError):
            return (
                f"cannot save {name} in {constants.HF_HUB_CACHE} ({reason}): "
                "set HF_HOME to a writable folder with free space"
            )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"cannot download {name} from {hub} ({reason}): "
        "check the connection, or give the path of a local folder"
    )
