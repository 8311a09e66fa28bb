"""Run transformer models at the hardware's limit, from pure Python."""

from tilewright import lang
from tilewright.api.load import load
from tilewright.api.model import Generation, Model
from tilewright.errors import InputError, ModelError, OutOfRangeError, ShapeError, TilewrightError
from tilewright.lang import *  # noqa: F403

__all__ = [
    "Generation",
    "InputError",
    "Model",
    "ModelError",
    "OutOfRangeError",
    "ShapeError",
    "TilewrightError",
    "load",
]
__all__ += lang.__all__
