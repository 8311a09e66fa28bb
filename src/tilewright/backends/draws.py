"""What a device needs to choose a token by itself, as `engine.sampling.choose` would."""

from collections.abc import Sequence
from typing import Any, NamedTuple

MOST_CHANGES = 8


class Change(NamedTuple):
    """Of some different tokens' scores: each is penalised, and then has its offset added."""

    tokens: Any
    offsets: Any = 0.0
    penalty: float = 1.0  # divides a positive score, and multiplies a negative one


class Draw(NamedTuple):
    temperature: float  # 0 is greedy
    top_k: int
    top_p: float
    min_p: float
    uniform: float
    changes: Sequence[Change]  # made first, in this order
