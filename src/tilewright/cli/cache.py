"""`tilewright cache`. Its commands import late, so that --help needs no compiler."""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from tilewright.cli import arguments as arg
from tilewright.cli.help import Group
from tilewright.cli.loading import given
from tilewright.cli.output import notify
from tilewright.progress import ProgressDisplay
from tilewright.sizes import format_size
from tilewright.units import printable

if TYPE_CHECKING:
    from tilewright.store import Entry


@arg.command(arg.JSON, name="list")
def list_entries(as_json: bool) -> None:
    """Show what the cache holds, with its size, its limit and its folder."""
    from tilewright import store

    folder, limit, entries = store.folder().absolute(), store.size_limit(), store.entries()
    total = sum(entry.nbytes for entry in entries)
    if as_json:
        whole = {"folder": str(folder), "limit_bytes": limit, "total_bytes": total}
        print(json.dumps(whole | {"entries": [*map(_as_dict, entries)]}), flush=True)
        return
    if entries:
        print(_table(entries), end="\n\n")
    print(f"{_amount(len(entries), total)} of {format_size(limit)}, in {folder}", flush=True)


@arg.command()
def clear() -> None:
    """Remove every entry, tuning records too. Other files and downloaded checkpoints stay."""
    from tilewright import store

    notify(f"[removed {_amount(*store.clear())}, from {store.folder().absolute()}]")


@arg.command(arg.MODEL, *arg.LOADING, *arg.KV_PRECISION)
def fill(model: str, **shared: Any) -> None:
    """Download, prepare and compile a model, so that it starts offline from a read-only cache."""
    from tilewright.api.saving import fill_cache

    with closing(ProgressDisplay()) as progress:
        fill_cache(model, progress, **given(shared, arg.LOADING + arg.KV_PRECISION))


cache = Group(
    "cache",
    [list_entries, clear, fill],
    help="List, clear or fill the cache of machine code and prepared weights.",
)


def _amount(count: int, nbytes: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}, {format_size(nbytes)}"


def _as_dict(entry: Entry) -> dict[str, Any]:
    return {
        "key": entry.key,
        "about": entry.about,
        "bytes": entry.nbytes,
        "last_used": datetime.fromtimestamp(entry.last_used, UTC).isoformat(timespec="seconds"),
        "current": entry.current,
    }


def _table(entries: Iterable[Entry]) -> str:
    """Like entries share a row, since there may be thousands of kernels."""
    groups = defaultdict(list)
    for entry in entries:
        about = printable(entry.about) + ("" if entry.current else " (another version)")
        groups[about].append(entry)
    sizes = {about: sum(entry.nbytes for entry in group) for about, group in groups.items()}
    lines = [f"{'size':>10}  entries  last used   what"]
    for about in sorted(sizes, key=lambda about: -sizes[about]):
        used = datetime.fromtimestamp(max(entry.last_used for entry in groups[about])).date()
        lines.append(f"{format_size(sizes[about]):>10}  {len(groups[about]):7,}  {used}  {about}")
    return "\n".join(lines)
