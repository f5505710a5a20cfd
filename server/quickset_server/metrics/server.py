"""The server's own series, together with those of each model."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from quickset_engine.backends import machine

from ..config import Config
from .models import LanguageMetrics, ModelMetrics, gauge, memory_by_kind


class Metrics(Collector):
    """A model's series get the label `model` only where there are several to tell apart."""

    def __init__(self, models: Mapping[str, ModelMetrics], limit: int, config: Config) -> None:
        self._models, self._limit, self._config = models, limit, config
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.refusals = Counter(
            "quickset_requests_refused",
            "Answers with an error status",
            ["status"],
            registry=self.registry,
        )

    def collect(self) -> Iterator[Metric]:
        families = {family.name: family for family in self._of_the_server()}
        are_several = len(self._models) > 1
        can_unload = are_several or self._config.idle_unload_s is not None
        for name, model in self._models.items():
            label = {"model": name} if are_several else {}
            for family in *model.collect(), *(model.collect_loads() if can_unload else ()):
                samples = [s._replace(labels=s.labels | label) for s in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
        return iter(families.values())

    def _of_the_server(self) -> Iterator[Metric]:
        with_caches = [m for m in self._models.values() if isinstance(m, LanguageMetrics)]
        latest = max(with_caches, key=lambda model: model.updated_at, default=None)
        disk_bytes = latest.disk_bytes if latest else 0
        disk_limit = self._config.engine.disk_cache
        yield gauge("memory_limit_bytes", "The value of --memory", self._limit)
        yield gauge("disk_cache_bytes", "In the disk cache, of all models", disk_bytes)
        yield gauge("disk_cache_limit_bytes", "The value of --disk-cache", disk_limit)
        yield memory_by_kind(machine.memory_in_use())
