"""The metrics of one model, read off its updates and stats. docs/metrics.md explains each."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from quickset_engine.api import LanguageModel, ServedModel, Update

SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
ROWS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64)
TOKENS = tuple(4**power for power in range(1, 10))
MEMORY_KINDS = "weights", "running_caches", "parked_caches"
COUNTED = {  # by their fields in `Stats`
    "preemptions": ("num_preemptions", "Running requests sent back to the queue"),
    "disk_tokens": ("disk_cache_hit_tokens", "Prompt tokens that came from disk"),
    "disk_read": ("disk_cache_read_bytes", "Read from the disk cache"),
    "disk_written": ("disk_cache_written_bytes", "Written to the disk cache"),
    "disk_errors": ("disk_cache_errors", "Files that were damaged or not written"),
}


class Counted(Protocol):
    """A job, before it is given an update."""

    model: str
    arrival: float
    prompt_tokens: int
    completion_tokens: int


def gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"quickset_{name}", text, value)


def counter(name: str, text: str, value: float) -> Metric:
    return CounterMetricFamily(f"quickset_{name}", text, value)


def memory_by_kind(sizes: dict[str, int]) -> Metric:
    memory = GaugeMetricFamily("quickset_memory_bytes", "Memory by kind", labels=["kind"])
    for kind, nbytes in sizes.items():
        memory.add_metric([kind], nbytes)
    return memory


class ModelMetrics:
    """Those that every kind of model has."""

    def __init__(self, model: ServedModel[Any]) -> None:
        self._model = model
        self._registry = CollectorRegistry()
        self._latency = self._histogram("e2e_request_latency_seconds", "Arrival to last token")
        self._prompt_tokens = self._counter(
            "prompt_tokens", "Tokens of prompts, cached or computed"
        )
        self._finished = self._counter("request_success", "Requests ended", "finished_reason")
        for reason in "stop", "length", "abort", "error":
            self._finished.labels(reason)

    def observe(self, update: Update, job: Counted) -> None:
        """Count a request to an encoder, whose one update ends it."""
        self._finished.labels(update.finish_reason).inc()
        if update.finish_reason == "stop":
            self._prompt_tokens.inc(job.prompt_tokens)
            self._latency.observe(time.perf_counter() - job.arrival)

    def collect(self, unfinished: int) -> Iterator[Metric]:
        model = self._model
        yield from self._registry.collect()
        running = min(model.num_running, unfinished)
        yield gauge("num_requests_running", "Requests in the batch", running)
        yield gauge("num_requests_waiting", "Requests in the queue", unfinished - running)
        yield memory_by_kind(self._memory())
        yield gauge("model_loaded", "1 while its weights are in memory", model.state == "loaded")
        yield counter("model_loads", "Loads for a request", model.loads)
        yield counter("model_load_seconds", "The time that they took", model.load_seconds)
        yield counter("model_load_failures", "Loads that failed", model.load_failures)

    def _memory(self) -> dict[str, int]:
        return {"weights": self._model.weights if self._model.state == "loaded" else 0}

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = SECONDS) -> Histogram:
        return Histogram(name, text, namespace="quickset", registry=self._registry, buckets=buckets)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, namespace="quickset", registry=self._registry)


class LanguageMetrics(ModelMetrics):
    _model: LanguageModel

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        histogram, counter = self._histogram, self._counter
        self._accepted = histogram("accepted_tokens_per_round", "The target's own included", ROWS)
        self._rows = histogram("budget_rows", "Rows of a request's tree in a round", ROWS)
        self._decode_ms = histogram("decode_ms", "First token to last", [s * 1e3 for s in SECONDS])
        self._first_token = histogram("time_to_first_token_seconds", "Arrival to first token")
        self._queue_time = histogram("request_queue_time_seconds", "Arrival to joining the batch")
        self._prefill_time = histogram("request_prefill_time_seconds", "Prefill")
        self._prompt_size = histogram("request_prompt_tokens", "Length of the prompt", TOKENS)
        self._reply_size = histogram("request_generation_tokens", "Length of the reply", TOKENS)
        self._tokens = counter("generation_tokens", "Tokens generated")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked for in the cache")
        self._hits = counter("prefix_cache_hits", "Prompt tokens that needed no prefill")
        self._drafted = counter("spec_decode_num_draft_tokens", "Guesses verified")
        self._guessed = counter("spec_decode_num_accepted_tokens", "Guesses accepted")

    def observe(self, update: Update, job: Counted) -> None:
        timings = update.timings
        prompt_tokens, earlier_tokens = job.prompt_tokens, job.completion_tokens
        self._tokens.inc(len(update.tokens))
        if update.tokens and not earlier_tokens:
            self._prompt_tokens.inc(prompt_tokens)
            self._queries.inc(prompt_tokens)
            self._hits.inc(update.cached_tokens)
            self._prompt_size.observe(prompt_tokens)
            self._queue_time.observe(timings.queue_ms / 1e3)
            self._prefill_time.observe(timings.prefill_ms / 1e3)
            self._first_token.observe(timings.ttft_ms / 1e3)
        if update.rows:
            self._accepted.observe(len(update.tokens))
            self._rows.observe(update.rows)
            self._drafted.inc(update.rows - 1)
            self._guessed.inc(len(update.tokens) - 1)
        if update.finish_reason:
            self._finished.labels(update.finish_reason).inc()
        if update.finish_reason in ("stop", "length"):
            self._decode_ms.observe(timings.decode_ms)
            self._latency.observe((timings.ttft_ms + timings.decode_ms) / 1e3)
            self._reply_size.observe(earlier_tokens + len(update.tokens))

    def collect(self, unfinished: int) -> Iterator[Metric]:
        yield from super().collect(unfinished)
        cached, usage, fallbacks = 0, 0.0, 0
        if stats := self._model.stats:
            fallbacks = len(self._model.info.fallbacks)
            in_use = stats.running_caches + stats.parked_caches
            cached, usage = stats.parked, in_use / max(stats.cache_limit, in_use, 1)
        yield gauge("num_parked_sequences", "Sequences kept for their prefixes", cached)
        yield gauge("kv_cache_usage_perc", "Share of the memory for caches in use, 0 to 1", usage)
        yield gauge("kernel_fallbacks", "Ops whose kernel failed", fallbacks)
        for key, count in self._model.counts.items():
            yield counter(*COUNTED[key], count)

    def _memory(self) -> dict[str, int]:
        stats = self._model.stats
        return {kind: getattr(stats, kind) if stats else 0 for kind in MEMORY_KINDS}
