"""Finds the model that a request names. None of this waits for its weights."""

import asyncio
from collections import defaultdict

from quickset_engine import RequestError
from quickset_engine.errors import one_line
from quickset_engine.models.locating import offline

from ..http.threads import off_loop
from .language import LanguageModel
from .registry import load_failure
from .service import Service
from .sharing import Model
from .worker import Worker


class Services:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._services = {worker.default.name: Service(worker, worker.default)}
        self._opening = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def find(self, name: str) -> Model:
        """The default serves every name that no other model has."""
        known = self._worker.names.get(name.strip().lower())
        return self._worker.models[known] if known else self._worker.default

    async def language(self, name: str) -> Service:
        model = self.find(name)
        if not isinstance(model, LanguageModel):
            problem = f"{model.name} is for {model.offer.kind}, and writes no text"
            raise RequestError(problem, "model")
        async with self._opening[model.name]:
            if model.name not in self._services:
                self._services[model.name] = await off_loop(self._open, model)
        return self._services[model.name]

    def _open(self, model: LanguageModel) -> Service:
        try:
            with offline():
                return Service(self._worker, model)
        except Exception as error:
            model.state = "failed" if model.state == "unloaded" else model.state
            model.metrics.count_load(None)
            raise load_failure(f"{model.name} could not be loaded: {one_line(error)}") from error
