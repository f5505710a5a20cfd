"""Prometheus metrics, read off the engine's updates and stats. docs/metrics.md explains each."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from quickset_engine import ModelInfo, Stats, Update

SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
ROWS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64)
TOKENS = tuple(4**power for power in range(1, 10))
MEMORY_KINDS = "weights", "running_caches", "parked_caches", "mlx_active", "mlx_cached", "mlx_peak"


class Metrics(Collector):
    def __init__(
        self,
        info: ModelInfo,
        stats: Callable[[], Stats],
        occupancy: Callable[[], tuple[int, int]],
    ) -> None:
        self._info, self._stats, self._occupancy = info, stats, occupancy
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        histogram, counter = self._histogram, self._counter
        self._accepted = histogram("accepted_tokens_per_round", "The target's own included", ROWS)
        self._rows = histogram("budget_rows", "Rows of a request's tree in a round", ROWS)
        self._decode_ms = histogram("decode_ms", "First token to last", [s * 1e3 for s in SECONDS])
        self._first_token = histogram("time_to_first_token_seconds", "Arrival to first token")
        self._queue_time = histogram("request_queue_time_seconds", "Arrival to joining the batch")
        self._prefill_time = histogram("request_prefill_time_seconds", "Prefill")
        self._latency = histogram("e2e_request_latency_seconds", "Arrival to last token")
        self._prompt_size = histogram("request_prompt_tokens", "Length of the prompt", TOKENS)
        self._reply_size = histogram("request_generation_tokens", "Length of the reply", TOKENS)
        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts, cached or computed")
        self._tokens = counter("generation_tokens", "Tokens generated")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked for in the cache")
        self._hits = counter("prefix_cache_hits", "Prompt tokens that needed no prefill")
        self._drafted = counter("spec_decode_num_draft_tokens", "Guesses verified")
        self._guessed = counter("spec_decode_num_accepted_tokens", "Guesses accepted")
        self._finished = counter("request_success", "Requests ended", "finished_reason")
        for reason in "stop", "length", "abort", "error":
            self._finished.labels(reason)
        self.refusals = counter("requests_refused", "Answers with an error status", "status")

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
        """What is read at the time of a scrape."""
        stats, (running, waiting) = self._stats(), self._occupancy()
        usage = (stats.running_caches + stats.parked_caches) / stats.cache_limit
        for name, text, value in (
            ("num_requests_running", "Requests in the batch", running),
            ("num_requests_waiting", "Requests in the queue", waiting),
            ("num_parked_sequences", "Sequences kept for their prefixes", stats.parked),
            ("kv_cache_usage_perc", "Share of the memory for caches in use, 0 to 1", usage),
            ("memory_limit_bytes", "The value of --memory", stats.memory_limit),
            ("kernel_fallbacks", "Backend whose kernel failed", len(self._info.fallbacks)),
            ("disk_cache_bytes", "In the disk cache, of all models", stats.disk_bytes),
            ("disk_cache_limit_bytes", "The value of --disk-cache", stats.disk_limit),
        ):
            yield GaugeMetricFamily(f"quickset_{name}", text, value)
        memory = GaugeMetricFamily("quickset_memory_bytes", "Memory by kind", labels=["kind"])
        for kind in MEMORY_KINDS:
            memory.add_metric([kind], getattr(stats, kind))
        yield memory
        for name, text, value in (
            ("num_preemptions", "Running requests sent back to the queue", stats.preemptions),
            ("disk_cache_hit_tokens", "Prompt tokens that came from disk", stats.disk_tokens),
            ("disk_cache_read_bytes", "Read from the disk cache", stats.disk_read),
            ("disk_cache_written_bytes", "Written to the disk cache", stats.disk_written),
            ("disk_cache_errors", "Files that were damaged or not written", stats.disk_errors),
        ):
            yield CounterMetricFamily(f"quickset_{name}", text, value)

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = SECONDS) -> Histogram:
        return Histogram(name, text, namespace="quickset", registry=self.registry, buckets=buckets)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, namespace="quickset", registry=self.registry)
