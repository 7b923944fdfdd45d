"""What Prometheus reads."""

from collections.abc import Iterator, Mapping

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_GAUGES = {
    "running": "Generations that the engine is working on",
    "waiting": "Generations that wait for a sequence or for room in the cache",
    "cache_tokens_used": "Positions of the key-value cache that running generations use",
    "cache_tokens_held": "Positions of the key-value cache that take memory",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts",
    "cached_tokens": "Tokens of prompts that were found in the cache",
    "generated_tokens": "Tokens generated",
    "drafted_tokens": "Tokens guessed from the context",
    "accepted_tokens": "Guessed tokens that were right",
    "preemptions": "Times that a generation gave up its place in a full cache",
    "calls": "Calls of the compiled model",
}
_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600


class Metrics(Collector):
    def __init__(self) -> None:
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._statistics: Mapping[str, int] = {}
        self.requests = prometheus_client.Counter(
            "quant_peft_requests", "Requests that ended", ["route", "status"], registry=registry
        )
        self.request_seconds = prometheus_client.Histogram(
            "quant_peft_request_seconds",
            "From a request's arrival to its end",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_token_seconds = prometheus_client.Histogram(
            "quant_peft_first_token_seconds",
            "From a generation's submission to its first token",
            buckets=_SECONDS,
            registry=registry,
        )
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        for name, value in self._statistics.items():
            if name in _GAUGES:
                yield GaugeMetricFamily(f"quant_peft_{name}", _GAUGES[name], value)
            elif name in _COUNTERS:
                yield CounterMetricFamily(f"quant_peft_{name}", _COUNTERS[name], value)

    def render(self, statistics: Mapping[str, int]) -> bytes:
        """`statistics` are the engine's."""
        self._statistics = statistics
        return prometheus_client.generate_latest(self._registry)
