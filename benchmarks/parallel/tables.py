"""The measured tables, and the simulated ones that follow from them."""

from bisect import bisect
from statistics import median
from typing import Any

import numpy as np

from tilewright.distributed import Link, StepTimes, balance, predict
from tilewright.distributed.buckets import BUCKET_BYTES

from ..tables import MIB, rate, table
from .work import INFERENCE, TRAINING

NETWORKS = {"25 Gb/s, 30 µs": Link(30e-6, 25e9 / 8), "100 Gb/s, 10 µs": Link(10e-6, 100e9 / 8)}
NETWORKS["400 Gb/s, 5 µs"] = Link(5e-6, 400e9 / 8)
DEVICES = 8, 64, 256, 1024
PARAMETERS, TOKENS = 1e9, 16384  # of the assumed GPT, and on each GPU
GPU_FLOPS, GPU_BYTES, GPU_JITTER = 400e12, 3e12, 0.01


def _training(results: dict[str, Any]) -> tuple[str, str]:
    speed, checks = [], []
    for name in (name for name in TRAINING if name in results):
        result, title = results[name], TRAINING[name].title
        t = {kind: median(each) for kind, each in result["seconds"].items()}
        own = t["data_parallel"]
        cells = [
            f"{rate(1e3 * t[k])} (**{t['one'] / t[k]:.0%}**)"
            for k in ("data_parallel", "sharded_optimizer", "apart")
        ]
        speed.append(
            [
                title,
                rate(1e3 * t["one"]),
                *cells,
                f"{rate(1e3 * t['ddp'])} (**{t['ddp'] / own:.2f}x**)",
            ]
        )
        link = Link(*result["link"])
        expected = predict(StepTimes(*result["times"]), link, 2).seconds
        figures = rate(1e6 * link.latency), rate(link.bandwidth / 1e9), rate(1e3 * expected)
        checks.append([title, *figures, rate(1e3 * own), f"{expected / own - 1:+.0%}"])
    header = (
        "milliseconds",
        "one rank",
        "data parallel",
        "sharded optimiser",
        "two apart",
        "PyTorch's DDP",
    )
    others = "2 ranks", "latency, µs", "GB/s", "predicted, ms", "measured, ms", "error"
    return table(list(header), speed, labels=1), table(list(others), checks, labels=1)


def _inference(results: dict[str, Any]) -> str:
    body = []
    for name in (name for name in INFERENCE if name in results):
        row, result = INFERENCE[name], results[name]
        one, two, threads = (median(result["seconds"][kind]) for kind in ("1", "2", "threads"))
        tokens, memory = row.requests * max(row.prompt, row.new), result["memory"]
        sizes = f"{memory['1'] / MIB:,.0f}", f"{memory['2'] / MIB:,.0f}"
        speeds = (
            rate(tokens / one),
            rate(tokens / two),
            f"**{one / two:.2f}x**",
            f"{one / threads:.2f}x",
        )
        body.append([row.title, row.option.partition("_")[0], *speeds, row.target, *sizes])
    header = ["tokens/s", "parallelism", "one rank", "two", "gain", "two threads", "target"]
    return table([*header, "peak MiB, one", "the larger of two"], body, labels=2)


def _balance() -> str:
    body = []
    for experts, ranks in (8, 2), (64, 8), (128, 16), (256, 32):
        random = np.random.default_rng(1)
        chances = random.permutation(1 / np.arange(1, experts + 1))
        before, after = random.multinomial(200 * experts, chances / chances.sum(), 2)
        in_order = after.reshape(ranks, -1).sum(1)
        ratios = (
            in_order.max() / in_order.mean(),
            balance.imbalance(after, balance.place(before, ranks)),
        )
        body.append([f"{experts} experts on {ranks} ranks", *(f"{each:.2f}" for each in ratios)])
    return table(["busiest rank over the mean", "in order", "balanced"], body, labels=1)


def _on_gpus(measured: StepTimes) -> StepTimes:
    """The measured GPT's order of events, for a larger one at a GPU's assumed rates."""
    count, seconds = round(4 * PARAMETERS / BUCKET_BYTES), 6 * PARAMETERS * TOKENS / GPU_FLOPS
    ready = np.linspace(measured.buckets[0][0] / measured.buckets[-1][0], 1, count) * seconds
    return StepTimes([(at, BUCKET_BYTES) for at in ready], 28 * PARAMETERS / GPU_BYTES, GPU_JITTER)


def _scaling(results: dict[str, Any]) -> str:
    body = []
    if "gpt" in results:
        times = _on_gpus(StepTimes(*results["gpt"]["times"]))
        for name, link in NETWORKS.items():
            sizes = range(1024, 1 << 20, 1024)
            least = bisect(sizes, 0.92, key=lambda n: predict(times, link, 1000, n / TOKENS)[1])
            shares = (f"{predict(times, link, count).efficiency:.0%}" for count in DEVICES)
            body.append([name, *shares, f"{sizes[least]:,}"])
    header = (
        "simulated",
        *(f"{count:,} GPUs" for count in DEVICES),
        "tokens on each of 1,000, for 92%",
    )
    return table(list(header), body, labels=1)


def render(results: dict[str, Any]) -> dict[str, str]:
    speed, checks = _training(results)
    return {
        "parallel-training": speed,
        "parallel-inference": _inference(results),
        "parallel-balance": _balance(),
        "parallel-checks": checks,
        "parallel-scaling": _scaling(results),
    }
