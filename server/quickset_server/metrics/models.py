"""The metrics of one model, read off its updates and stats. docs/metrics.md explains each."""

import time
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from quickset_engine import ModelInfo, Stats, Update

SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
ROWS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64)
TOKENS = tuple(4**power for power in range(1, 10))
MEMORY_KINDS = "weights", "running_caches", "parked_caches"
COUNTED = {  # fields of `Stats`, which start from zero at each load
    "preemptions": ("num_preemptions", "Running requests sent back to the queue"),
    "disk_tokens": ("disk_cache_hit_tokens", "Prompt tokens that came from disk"),
    "disk_read": ("disk_cache_read_bytes", "Read from the disk cache"),
    "disk_written": ("disk_cache_written_bytes", "Written to the disk cache"),
    "disk_errors": ("disk_cache_errors", "Files that were damaged or not written"),
}


def gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"quickset_{name}", text, value)


def memory_by_kind(sizes: dict[str, int]) -> Metric:
    memory = GaugeMetricFamily("quickset_memory_bytes", "Memory by kind", labels=["kind"])
    for kind, nbytes in sizes.items():
        memory.add_metric([kind], nbytes)
    return memory


class ModelMetrics:
    """Those that every kind of model has."""

    def __init__(self, num_unfinished: Callable[[], int]) -> None:
        self.num_running: Callable[[], int] = lambda: 0  # asked at a scrape, so also in mid-step
        self.memory = {"weights": 0}
        self._num_unfinished = num_unfinished
        self._registry, self._of_loads = CollectorRegistry(), CollectorRegistry()
        self._latency = self._histogram("e2e_request_latency_seconds", "Arrival to last token")
        self._prompt_tokens = self._counter(
            "prompt_tokens", "Tokens of prompts, cached or computed"
        )
        self._finished = self._counter("request_success", "Requests ended", "finished_reason")
        for reason in "stop", "length", "abort", "error":
            self._finished.labels(reason)
        self._loads, self._load_s, self._failures = (
            Counter(f"quickset_model_{name}", text, registry=self._of_loads)
            for name, text in (
                ("loads", "Loads for a request"),
                ("load_seconds", "The time that they took"),
                ("load_failures", "Loads that failed"),
            )
        )

    def count_load(self, seconds: float | None) -> None:
        """None is one that failed."""
        (self._failures if seconds is None else self._loads).inc()
        self._load_s.inc(seconds or 0)

    def count_batch(self, reason: str, tokens: int, seconds: float) -> None:
        """A request to an encoder."""
        self._finished.labels(reason).inc()
        if reason == "stop":
            self._prompt_tokens.inc(tokens)
            self._latency.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        yield from self._registry.collect()
        unfinished = self._num_unfinished()
        running = min(self.num_running(), unfinished)
        yield gauge("num_requests_running", "Requests in the batch", running)
        yield gauge("num_requests_waiting", "Requests in the queue", unfinished - running)
        yield memory_by_kind(self.memory)

    def collect_loads(self) -> Iterator[Metric]:
        yield gauge("model_loaded", "1 while its weights are in memory", self.memory["weights"] > 0)
        yield from self._of_loads.collect()

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = SECONDS) -> Histogram:
        return Histogram(name, text, namespace="quickset", registry=self._registry, buckets=buckets)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, namespace="quickset", registry=self._registry)


class LanguageMetrics(ModelMetrics):
    def __init__(self, num_unfinished: Callable[[], int]) -> None:
        super().__init__(num_unfinished)
        self.disk_bytes, self.updated_at = 0, 0.0
        self._fallbacks = 0
        self._stats: Stats | None = None
        self._counts = dict.fromkeys(COUNTED, 0)
        self.unloaded()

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

    def loaded(self, info: ModelInfo, stats: Stats) -> None:
        self._fallbacks = len(info.fallbacks)
        self.update(stats)

    def unloaded(self) -> None:
        self._stats, self._earlier_counts = None, self._counts
        self.memory = dict.fromkeys(MEMORY_KINDS, 0)

    def update(self, stats: Stats) -> None:
        self._stats, self.disk_bytes = stats, stats.disk_bytes
        self.updated_at = time.monotonic()
        self.memory = {kind: getattr(stats, kind) for kind in MEMORY_KINDS}
        self._counts = {key: n + getattr(stats, key) for key, n in self._earlier_counts.items()}

    def observe(self, update: Update, prompt_tokens: int, earlier_tokens: int) -> None:
        timings = update.timings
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

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        parked, usage = 0, 0.0
        if stats := self._stats:
            in_use = stats.running_caches + stats.parked_caches
            parked, usage = stats.parked, in_use / max(stats.cache_limit, in_use, 1)
        yield gauge("num_parked_sequences", "Sequences kept for their prefixes", parked)
        yield gauge("kv_cache_usage_perc", "Share of the memory for caches in use, 0 to 1", usage)
        yield gauge("kernel_fallbacks", "Ops whose kernel failed", self._fallbacks)
        for key, count in self._counts.items():
            name, text = COUNTED[key]
            yield CounterMetricFamily(f"quickset_{name}", text, count)
