"""The real command line, loading a fake model: `python fake_cli.py generate FOLDER PROMPT`."""

import sys
import time
import types
from pathlib import Path

from fake_model import answering, smol_model

from tilewright.cli import main

ANSWER = "[bold]Hi[/bold] :smile: 🦙"


def loader(load):
    """A module to stand in for `tilewright.api.load`."""
    return types.SimpleNamespace(load=load)


def slow_load(name, progress, **settings):
    progress("Preparing [weights]", 1, 2)
    model, forward = smol_model(answering(ANSWER), Path(name), page_count=256, max_context=1024)
    forward.before_step = lambda batch: time.sleep(0.01)  # leaves time to interrupt
    return model


if __name__ == "__main__":
    sys.modules["tilewright.api.load"] = loader(slow_load)
    main()
