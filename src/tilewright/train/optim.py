"""`tw.optim`: optimisers and schedules, as PyTorch's, and the `Trainer` that runs them."""

from tilewright.train.optimizers import SGD, AdamW, Optimizer
from tilewright.train.schedules import cosine, linear, step_decay
from tilewright.train.trainer import Trainer

__all__ = ["SGD", "AdamW", "Optimizer", "Trainer", "cosine", "linear", "step_decay"]
