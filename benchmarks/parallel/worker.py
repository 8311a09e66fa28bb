"""One rank of a contender in training, or the first rank of a model."""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from examples import gpt, resnet

from ..home import MODELS
from ..processes import peak_resident
from ..training.work import GPT, normal, tokens
from ..worker import Requests, seconds, serve
from .work import INFERENCE, TRAINING, Inference, Training


def training(row: Training, kind: str) -> Requests:
    if kind == "ddp":
        return {"seconds": partial(seconds, in_pytorch(row))}
    strategy = "data_parallel" if kind in ("one", "apart") else kind
    if row.model == "resnet":
        parts = resnet.loss, resnet.ResNet50(), tw.optim.SGD(1e-3, momentum=0.9)
        batch = normal(row.batch, 224, 224, 3), np.arange(row.batch)
    else:
        parts, batch = (gpt.loss, gpt.GPT(**GPT), tw.optim.AdamW()), (tokens()[: row.batch],)
    trainer = tw.optim.Trainer(*parts, sharding_strategy=None if kind == "one" else strategy)
    return {
        "seconds": partial(seconds, partial(trainer.step, *batch)),
        "times": lambda: trainer.measure(*batch, steps=3),
        "link": tw.distributed.measure_link,
    }


def in_pytorch(row: Training) -> object:
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    from ..training import peers

    store = f"file://{os.environ['TILEWRIGHT_RANKS_FILE']}"
    dist.init_process_group("gloo", store, rank=tw.distributed.rank(), world_size=2)
    wrap = partial(DistributedDataParallel, gradient_as_bucket_view=True, static_graph=True)
    return getattr(peers, f"{row.model}_training")(wrap, row.batch)


def inference(row: Inference, ranks: int) -> Requests:
    model = tw.load(MODELS / row.model / "hf", prefix_memory=0, **{row.option: ranks})
    prompts = np.random.default_rng(0).integers(1000, 9000, (row.requests, row.prompt)).tolist()
    options = {"ignore_eos": True, "temperature": 0, "prompt_lookup_num_tokens": 0}

    def memory() -> int:
        others = (
            int(p)
            for t in Path("/proc/self/task").glob("*/children")
            for p in t.read_text().split()
        )
        return max(map(peak_resident, [os.getpid(), *others]))

    generate = partial(model.generate, prompts, max_new_tokens=row.new, **options)
    return {
        "seconds": partial(seconds, generate),
        "memory": memory,
    }


def load() -> Requests:
    name, kind = sys.argv[1:]
    return (
        training(TRAINING[name], kind)
        if name in TRAINING
        else inference(INFERENCE[name], int(kind))
    )


if __name__ == "__main__":
    serve(load)
