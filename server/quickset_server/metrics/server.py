"""The server's own series, together with those of each model."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from quickset_engine.api import Host, LanguageModel, ServedModel, Update, machine

from .models import Counted, LanguageMetrics, ModelMetrics, gauge, memory_by_kind


class Metrics(Collector):
    """Each series of a model has the label `model`."""

    def __init__(self, host: Host, num_unfinished: Callable[[str], int]) -> None:
        self._host, self._num_unfinished = host, num_unfinished
        self._models: dict[ServedModel[Any], ModelMetrics] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.refusals = Counter(
            "quickset_requests_refused",
            "Answers with an error status",
            ["status"],
            registry=self.registry,
        )

    def observe(self, job: Counted, update: Update) -> None:
        if model := self._host.models.get(job.model):
            self._of(model).observe(update, job)

    def collect(self) -> Iterator[Metric]:
        families = {family.name: family for family in self._of_the_server()}
        for name, model in self._host.models.items():
            for family in self._of(model).collect(self._num_unfinished(name)):
                samples = [s._replace(labels=s.labels | {"model": name}) for s in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
        return iter(families.values())

    def _of(self, model: ServedModel[Any]) -> ModelMetrics:
        if known := self._models.get(model):
            return known
        new = LanguageMetrics(model) if isinstance(model, LanguageModel) else ModelMetrics(model)
        return self._models.setdefault(model, new)

    def _of_the_server(self) -> Iterator[Metric]:
        models = [m for m in self._host.models.values() if isinstance(m, LanguageModel)]
        _, disk_bytes = max((model.disk_bytes for model in models), default=(0, 0))
        disk_limit = self._host.default.options.disk_cache
        yield gauge("memory_limit_bytes", "The value of --memory", self._host.limit)
        yield gauge("disk_cache_bytes", "In the disk cache, of all models", disk_bytes)
        yield gauge("disk_cache_limit_bytes", "The value of --disk-cache", disk_limit)
        yield memory_by_kind(machine.memory_in_use())
