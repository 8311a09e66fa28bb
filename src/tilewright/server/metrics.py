"""/metrics. Workers keep plain counts, which are read only when Prometheus asks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tilewright.server.workers import Tally, Worker, Writer

_FIRST_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

_Figure = tuple[str, str, Callable[[Any], float]]
_OF_ALL: list[_Figure] = [
    ("requests", "Requests that are waiting or running.", lambda w: w.requests),
    ("prompt_tokens_total", "Tokens read.", lambda w: w.prompt_tokens),
]
_OF_WRITERS: list[_Figure] = [
    ("prompts_waiting", "Prompts in the queue.", lambda w: w.waiting),
    ("prompts_running", "Prompts in the batch.", lambda w: w.model.engine.scheduler.running),
    ("cached_tokens_total", "Prompt tokens found in the KV cache.", lambda w: w.cached_tokens),
    ("generated_tokens_total", "Tokens written.", lambda w: w.new_tokens.total),
    (
        "generated_tokens_per_second",
        f"Over the last {Tally.SECONDS} seconds.",
        lambda w: w.new_tokens.rate(),
    ),
    ("kv_pages", "Pages in the KV cache.", lambda w: w.model.engine.scheduler.pool.count),
    ("kv_pages_in_use", "Pages that running prompts hold.", lambda w: w.model.engine.pages_in_use),
    (
        "kv_pages_cached",
        "Free pages that still hold a prefix.",
        lambda w: w.model.engine.scheduler.pool.idle,
    ),
    (
        "preemptions_total",
        "Prompts that gave up their pages.",
        lambda w: w.model.engine.scheduler.preemptions,
    ),
]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._workers: Sequence[Worker[Any]] = ()
        self.responses = Counter(
            "tilewright_responses", "Replies by status.", ["status"], registry=registry
        )
        self._first_token = Histogram(
            "tilewright_time_to_first_token_seconds",
            "From a request's arrival.",
            ["model"],
            registry=registry,
            buckets=_FIRST_TOKEN_SECONDS,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def watch(self, workers: Sequence[Worker[Any]]) -> None:
        self._workers = workers
        for worker in workers:
            if isinstance(worker, Writer):
                worker.on_first_token = self._first_token.labels(worker.name).observe

    def collect(self) -> Iterator[Metric]:
        writers = [worker for worker in self._workers if isinstance(worker, Writer)]
        for figures, workers in ((_OF_ALL, self._workers), (_OF_WRITERS, writers)):
            for name, meaning, read in figures:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"tilewright_{name}", meaning, labels=["model"])
                for worker in workers:
                    family.add_metric([worker.name], read(worker))
                yield family
