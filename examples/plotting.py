"""What the training examples share. It needs the viz extra."""

import argparse
import time
from collections.abc import Iterable

import matplotlib.pyplot as plt


def options(description: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot", default="loss.png", help="where to draw the loss")
    return parser


def follow(losses: Iterable[float], path: str) -> None:
    """Print the loss now and then, and draw it at the end."""
    seen, start, shown = [], time.perf_counter(), 0.0
    for loss in losses:
        seen.append(loss)
        if len(seen) == 1 or time.perf_counter() > shown + 5:
            shown = time.perf_counter()
            print(f"step {len(seen)}: loss {loss:.3f} after {shown - start:.0f} s", flush=True)
    plt.plot(range(1, len(seen) + 1), seen)
    plt.gca().set(xlabel="step", ylabel="loss")
    plt.savefig(path)
    print(f"the loss went from {seen[0]:.3f} to {seen[-1]:.3f}, and is drawn in {path}")
