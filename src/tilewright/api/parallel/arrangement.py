"""How a model is cut up, and which part each rank has."""

import math
from dataclasses import dataclass

from tilewright.api.options import is_integer
from tilewright.errors import InputError
from tilewright.models.base import Family, Generator

MOST_RANKS = 1024
UNSHARDED_PRECISIONS = ("float8",)


@dataclass(frozen=True)
class Arrangement:
    """A stage's ranks are neighbours. The first ranks are the last stage, which has the logits."""

    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: bool = False

    def __post_init__(self) -> None:
        for name, count in self.counts.items():
            if not (is_integer(count) and count > 0):
                raise InputError(f"{name} is {count!r}, but must be a positive integer")
        if self.ranks > MOST_RANKS:
            raise InputError(f"that makes {self.ranks:,} ranks, and the most is {MOST_RANKS:,}")
        if self.expert_parallel and self.tensor_parallel == 1:
            raise InputError("expert_parallel spreads experts over tensor_parallel ranks: set that")

    def __str__(self) -> str:
        used = [f"{name}={count}" for name, count in self.counts.items() if count > 1]
        return ", ".join(used) or "one device"

    @property
    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("tensor_parallel", "pipeline_parallel")}

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    def check(self, family: Family) -> None:
        if (count := self.tensor_parallel) > family.heads:
            raise InputError(
                f"tensor_parallel is {count}, but the model has {family.heads} attention heads"
            )
        if (count := self.pipeline_parallel) > family.layers:
            raise InputError(
                f"pipeline_parallel is {count}, but the model has {family.layers} layers"
            )

    def kv_share(self, family: Generator) -> float:
        """Of each page, on the rank that has the most. Ranks that share a head each copy it."""
        heads = math.ceil(family.kv_heads / self.tensor_parallel) / family.kv_heads
        return heads * math.ceil(family.layers / self.pipeline_parallel) / family.layers

    def stage_mates(self, rank: int) -> range:
        first = rank - rank % self.tensor_parallel
        return range(first, first + self.tensor_parallel)

    def line_mates(self, rank: int) -> range:
        """Those that have the same place in each stage."""
        return range(rank % self.tensor_parallel, self.ranks, self.tensor_parallel)
