"""The real command line, loading a fake model: `python fake_cli.py generate FOLDER PROMPT`."""

import sys
import time
import types
from pathlib import Path

import numpy as np
from fake_model import answering, smol_copy, smol_model
from safetensors.numpy import save_file

from tilewright.cli import main

ANSWER = "[bold]Hi[/bold] :smile: 🦙"


def loader(load):
    """A module to stand in for `tilewright.api.load`."""
    return types.SimpleNamespace(load=load)


def smol_checkpoint(folder):
    """A tokenizer, and enough else for a job to take its fingerprint."""
    save_file({"w": np.zeros(1, np.float32)}, folder / "model.safetensors")
    return smol_copy(folder, config={})


def slow_load(name, progress, **settings):
    progress("Preparing [weights]", 1, 2)
    model, forward = smol_model(answering(ANSWER), Path(name), page_count=256, max_context=1024)
    forward.before_step = lambda batch: time.sleep(0.01)  # leaves time to interrupt
    model.name = name
    return model


if __name__ == "__main__":
    sys.modules["tilewright.api.load"] = loader(slow_load)
    main()
