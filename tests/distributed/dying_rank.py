"""Runs examples/elastic.py, in which each of three ranks' deaths happens once."""

import os
import runpy
import signal
import sys
from pathlib import Path

from tilewright import distributed, optim
from tilewright.distributed import buckets
from tilewright.train import saved

EXAMPLES, MARKS = Path(__file__).parents[2] / "examples", Path(sys.argv[2]).parent
step, wait, save_file, run = 0, buckets._Exchange.wait, saved.save_file, optim.Trainer._train


def die_once(name, *others):
    if not (MARKS / name).exists():
        (MARKS / name).touch()
        for pid in *others, os.getpid():
            os.kill(pid, signal.SIGKILL)


def counted(trainer, *arguments):
    global step
    step = trainer.batches + 1
    return run(trainer, *arguments)


def waiting(*arguments):
    if distributed.rank() == 1 and step == 8:
        die_once("host, in a step", os.getppid())
    wait(*arguments)


def saving(state, path, metadata):
    save_file(state, path, metadata)
    if step == 6 and not (MARKS / "in a save").exists():
        os.truncate(path, 1000)
        die_once("in a save")


optim.Trainer._train, buckets._Exchange.wait, saved.save_file = counted, waiting, saving
sys.path.insert(0, str(EXAMPLES))
runpy.run_path(str(EXAMPLES / "elastic.py"))
