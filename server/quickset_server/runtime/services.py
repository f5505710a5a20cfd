"""Finds the model that a request names. None of this waits for its weights."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeVar

from quickset_engine import RequestError
from quickset_engine.errors import one_line
from quickset_engine.models.encoders import Encoder
from quickset_engine.models.locating import offline

from ..http.errors import ApiError
from ..http.threads import off_loop
from .encoding import EncoderModel, Result, Steps, Task
from .language import LanguageModel
from .registry import load_failure
from .service import Service
from .sharing import Model
from .worker import Worker

Opened = TypeVar("Opened")
USES = {"language": "writing text", "embedding": "embeddings", "rerank": "reranking"}


class EncoderService:
    def __init__(self, worker: Worker, model: EncoderModel) -> None:
        self.name, self.checkpoint = model.name, model.checkpoint
        self._worker = worker

    def start(self, work: Callable[[Encoder], Steps[Result]], tokens: int) -> Task[Result]:
        self._worker.submit([task := Task(self.name, work, tokens)])
        return task


class Services:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._writers: dict[str, Service] = {}
        if isinstance(default := worker.default, LanguageModel):
            self._writers[default.name] = Service(worker, default)
        self._encoders: dict[str, EncoderService] = {}
        self._opening = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def find(self, name: str, kind: str = "language") -> Model:
        """A name that no model has means the first of the kind that is wanted."""
        models = self._worker.models
        if known := self._worker.names.get(name.strip().lower()):
            return models[known]
        for model in models.values():
            if model.offer.kind == kind:
                return model
        problem = f"this server offers no model for {USES[kind]}; see --offer"
        raise ApiError(404, problem, param="model", code="model_not_found")

    async def language(self, name: str) -> Service:
        if not isinstance(model := self.find(name), LanguageModel):
            raise _wrong_kind(model, "language")
        return await self._once(model, self._writers, partial(Service, self._worker, model))

    async def encoder(self, name: str, kind: Literal["embedding", "rerank"]) -> EncoderService:
        model = self.find(name, kind)
        if not (isinstance(model, EncoderModel) and model.offer.kind == kind):
            raise _wrong_kind(model, kind)
        return await self._once(model, self._encoders, partial(EncoderService, self._worker, model))

    async def _once(
        self, model: Model, opened: dict[str, Opened], read: Callable[[], Opened]
    ) -> Opened:
        """A model's tokenizer is read at its first request, and kept."""
        async with self._opening[model.name]:
            if model.name not in opened:
                opened[model.name] = await off_loop(_open, model, read)
        return opened[model.name]


def _open(model: Model, read: Callable[[], Opened]) -> Opened:
    try:
        with offline():
            return read()
    except Exception as error:
        model.state = "failed"  # it has had no request, so the engine thread leaves it alone
        model.metrics.count_load(None)
        raise load_failure(f"{model.name} could not be loaded: {one_line(error)}") from error


def _wrong_kind(model: Model, wanted: str) -> RequestError:
    problem = f"{model.name} is for {USES[model.offer.kind]}, not for {USES[wanted]}"
    return RequestError(f"{problem}; /v1/models gives the kind of each model", "model")
