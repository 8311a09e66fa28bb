"""Every rank runs this. The first saves each strategy's losses and state in a folder."""

import sys

import numpy as np

import tilewright as tw
from tilewright import distributed, nn, optim

RANDOM = np.random.default_rng(0)
POINTS, LABELS = RANDOM.standard_normal((50, 130), np.float32), RANDOM.integers(7, size=50)
LABELS[RANDOM.random(50) < 0.4] = -100  # so that ranks count different numbers of them
SETTINGS = {
    "data_parallel": (optim.SGD(0.05, momentum=0.9), {"accumulate": 2}),
    "sharded_optimizer": (optim.AdamW(0.01), {"max_norm": 0.5}),
}


def trainer(kind, strategy=None):
    nn.seed(distributed.rank())  # the first rank's parameters count
    model = nn.Sequential(nn.Linear(130, 150), tw.gelu, nn.Linear(150, 7))
    optimizer, options = SETTINGS[kind]

    def loss(model, points, labels):
        return tw.cross_entropy(model(points), labels)

    return optim.Trainer(loss, model, optimizer, sharding_strategy=strategy, **options)


def train(trainer, stop):
    shares = distributed.batches(POINTS, LABELS, size=11, start=trainer.batches, stop=stop)
    return list(trainer.run(shares))


def refused(message, function, *arguments):
    try:
        function(*arguments)
    except tw.RankError as error:
        assert message in str(error), error
    else:
        raise AssertionError(f"not refused: {message}")


if __name__ == "__main__":
    for kind in SETTINGS:
        own, path = trainer(kind, kind), f"{sys.argv[1]}/{kind}"
        losses = train(own, 5)
        own.save(path)
        own.load(path)
        losses += train(own, 10)
        if distributed.rank() == 0:
            np.save(path, losses)
    assert own._state["mean.layers.0.weight"].shape[0] <= -(-130 // distributed.world_size())

    refused("only some ranks have called", own.save if distributed.rank() else own.load, path)
    refused("different models or settings", trainer, [*SETTINGS][distributed.rank() % 2], kind)

    def weighted(w, factors, x):
        distributed.count_as(x.shape[0])
        return tw.mean(x * w * factors[0])

    part, w = np.full(1 + distributed.rank(), 1.0 + distributed.rank(), "f"), np.ones((), "f")
    value = optim.Trainer(weighted, w, optim.SGD(), sharding_strategy=kind).step(
        np.ones(9, "f"), part
    )
    assert abs(value - (2 * distributed.world_size() + 1) / 3) < 1e-5

    count, ones = distributed.world_size(), np.ones((3, 5), "f") * (1 + distributed.rank())
    sums = tw.jit(lambda x: distributed.all_reduce_fused({"a": x.T, "b": x[::-1] * 2}, 16))(ones)
    assert sums["a"].shape == (5, 3) and (sums["b"] == count * (count + 1)).all()
    assert distributed.measure_link().bandwidth > 0
