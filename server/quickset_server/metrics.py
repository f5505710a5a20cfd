"""Prometheus metrics, read off the engine's updates. docs/metrics.md explains each."""

from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from quickset_engine import ModelInfo, Update

SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64)


class Metrics:
    def __init__(self, info: ModelInfo) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._decode_ms = self._histogram(
            "decode_ms", "From a request's first token to its last", [s * 1000 for s in SECONDS]
        )
        self._first_token = self._histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token", SECONDS
        )
        self._accepted = self._histogram(
            "accepted_tokens_per_round", "Tokens emitted, the target's own included", COUNTS
        )
        self._rows = self._histogram("budget_rows", "Rows of a request's tree in a round", COUNTS)
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of the prompts that were read")
        self._tokens = self._counter("generation_tokens", "Tokens generated")
        self._finished = self._counter("request_success", "Requests ended", "finished_reason")
        for reason in "stop", "length", "abort", "error":
            self._finished.labels(reason)
        self.gauge(
            "kernel_fallbacks", "Ops whose kernel failed to build or check", info.fallbacks.__len__
        )

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(name, text, namespace="quickset", registry=self.registry).set_function(read)

    def first_token(self, prompt_tokens: int, update: Update) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        self._first_token.observe(update.timings.ttft_ms / 1e3)

    def observe(self, update: Update) -> None:
        self._tokens.inc(len(update.tokens))
        if update.rows:
            self._accepted.observe(len(update.tokens))
            self._rows.observe(update.rows)
        if update.finish_reason:
            self._finished.labels(update.finish_reason).inc()
        if update.finish_reason in ("stop", "length"):
            self._decode_ms.observe(update.timings.decode_ms)

    def _histogram(self, name: str, text: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(name, text, namespace="quickset", registry=self.registry, buckets=buckets)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, namespace="quickset", registry=self.registry)
