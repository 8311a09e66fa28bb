"""`tw.distributed`: many devices, on `torch.distributed`. It needs the `torch` extra."""

from tilewright.distributed.buckets import all_reduce_fused, count_as
from tilewright.distributed.data import batches
from tilewright.distributed.scaling import Link, Prediction, StepTimes, measure_link, predict
from tilewright.distributed.world import rank, world_size

__all__ = [
    "Link",
    "Prediction",
    "StepTimes",
    "all_reduce_fused",
    "batches",
    "count_as",
    "measure_link",
    "predict",
    "rank",
    "world_size",
]
