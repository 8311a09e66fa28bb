"""Loading on every rank, and starting the others where torchrun has not."""

import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from tilewright import __version__, errors
from tilewright.api.devices import open_device
from tilewright.api.load import opened, plan
from tilewright.api.model import Model
from tilewright.api.parallel.arrangement import Arrangement
from tilewright.api.parallel.shards import rounded
from tilewright.distributed.world import (
    LONGEST_SECONDS,
    STORE_VARIABLE,
    TIMEOUT_VARIABLE,
    World,
    own_world,
    world_size,
)
from tilewright.errors import InputError, RankError, TilewrightError, require_extra
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.families import family_for

# A started rank leaves time limits to its parent, which may be suspended with Ctrl-Z.
_PATIENT = {TIMEOUT_VARIABLE: str(LONGEST_SECONDS)}


def load_on_ranks(arrangement: Arrangement, prefix_bytes: int, **settings: Any) -> Model:
    """Under torchrun, every rank but the first serves until that one is done, and then exits."""
    require_extra("torch", "a model on several ranks", "torch")
    if world_size() == 1:
        # Each rank takes hundreds of megabytes, so a mistyped count must not start them.
        arrangement.check(family_for(Checkpoint(settings["name"]).config))
        with _followers(arrangement, settings) as (world, end):
            return joined(world, arrangement, prefix_bytes, settings, end)
    if world_size() != arrangement.ranks:
        raise InputError(
            f"torchrun started {world_size()} ranks, "
            f"but tensor_parallel times pipeline_parallel is {arrangement.ranks}"
        )
    model = joined(own_world(), arrangement, prefix_bytes, settings)
    if own_world().rank:
        sys.exit()
    return model


def joined(
    world: World,
    arrangement: Arrangement,
    prefix_bytes: int,
    settings: Mapping[str, Any],
    end: Callable[[], None] | None = None,
) -> Model:
    """The first rank returns the model. The others return once that has been dropped."""
    from tilewright.api.parallel.team import Team

    device = open_device(world.own_device(settings.get("device", "cpu")))
    team = Team(world, arrangement, device, end)
    settings = {**settings, "device": team, **({"progress": None} if world.rank else {})}

    def agreed(work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If one fails, all do."""
        try:
            outcomes = [{"result": work()}]
        except (TilewrightError, OSError) as error:
            outcomes = [{"error": type(error).__name__, "message": str(error)}]
        others = range(1, world.size)
        if world.rank:
            team.control.post(outcomes, 0, is_patient=True)
            outcomes = _interruptibly(partial(team.control.collect, 0))
        else:
            outcomes += [
                _interruptibly(partial(team.control.collect, other))[0] for other in others
            ]
            for other in others:
                team.control.post(outcomes, other)
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                kind = getattr(errors, outcome["error"], None)
                kind = kind if kind in (errors.InputError, errors.ModelError) else RankError
                raise kind(f"rank {rank}: " * bool(rank) + outcome["message"])
        return [outcome["result"] for outcome in outcomes]

    held: dict[str, Any] = {}

    def prepare() -> int:
        chosen, weights, _, pages, *_ = held["plan"] = held.get("plan") or plan(**settings)
        arrangement.check(chosen.family)
        if chosen.rounded:
            rounded(chosen, weights)
        elif not world.local_rank:
            weights.verify()
        return int(pages)

    def shard(pages: int) -> tuple[str, str]:
        planned = held["plan"]._replace(page_count=pages)
        held["model"] = opened(planned, prefix_bytes, team.rank.shards.outline)
        return __version__, team.rank.shards.digest

    try:
        agreed(lambda: world.local_rank or prepare())  # one on each host downloads and quantises
        pages = min(agreed(prepare))
        if len(set(map(tuple, agreed(lambda: shard(pages))))) > 1:
            raise RankError(
                "the ranks have different weights or releases of Tilewright. "
                "For int8 or int4, give all a copy of one folder from `tilewright quantize`"
            )
    except BaseException:
        if not world.rank:
            team.close.detach()
        raise
    model: Model = held.pop("model")
    model.ranks = team
    team.follow() if world.rank else team.watch()
    return model


def _interruptibly(wait: Callable[[], Any]) -> Any:
    """Gloo does not hear Ctrl-C. Loading has no time limit, since a download may take hours."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(wait())
        except RankError as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result()


@contextmanager
def _followers(
    arrangement: Arrangement, settings: Mapping[str, Any]
) -> Iterator[tuple[World, Callable[[], None]]]:
    """They meet through a private file, and talk over loopback."""
    folder, processes = tempfile.mkdtemp(), list[subprocess.Popen[bytes]]()
    count = str(arrangement.ranks)
    job = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, STORE_VARIABLE: f"{folder}/ranks"}
    plain = {name: value for name, value in settings.items() if name != "progress"}
    is_file = isinstance(plain.get("calibration"), os.PathLike)
    request = json.dumps([asdict(arrangement), plain, is_file], default=_as_json, skipkeys=True)

    def end() -> None:
        for process in processes:
            with process:
                process.kill()

    def watch() -> None:
        if ended := [process for process in processes if process.poll() is not None]:
            raise RankError(f"a rank ended with status {ended[0].returncode} as it started")

    with ExitStack() as undo:
        undo.callback(end)
        try:
            for rank in map(str, range(1, arrangement.ranks)):
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    env=os.environ | job | _PATIENT | {"RANK": rank, "LOCAL_RANK": rank},
                    start_new_session=True,  # Ctrl-C is for the first rank
                )
                processes.append(process)
                assert process.stdin
                process.stdin.write(f"{request}\n".encode())
                process.stdin.flush()
            yield World(job, watch), end
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        undo.pop_all()


def _as_json(value: Any) -> Any:
    """What makes no sense is left for the first rank to refuse."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return int(value) if isinstance(value, Integral) else str(value)


def _follow() -> None:
    """A started rank's whole life, which ends with its parent's."""
    arrangement, settings, is_file = json.loads(sys.stdin.readline())
    if is_file:
        settings["calibration"] = Path(settings["calibration"])

    def end_with_parent(parent: int = os.getppid()) -> None:
        # A fork of the parent would keep the pipe open.
        while not select.select([0], [], [], 1)[0] and os.getppid() == parent:
            pass
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        joined(World(os.environ), Arrangement(**arrangement), 0, settings)
    except TilewrightError:  # the first rank reports it
        os._exit(1)


if __name__ == "__main__":
    _follow()
