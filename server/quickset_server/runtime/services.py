"""Finds the model that a request names. None of this waits for its weights."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

from quickset_engine.api import (
    EncoderModel,
    EncoderWork,
    LanguageModel,
    LoadError,
    RequestError,
    ServedModel,
)

from ..http.errors import ApiError
from ..http.threads import off_loop
from .job import Batch
from .names import named
from .service import Service
from .worker import Worker

Model = ServedModel[Any]
Opened = TypeVar("Opened")
USES = {"language": "writing text", "embedding": "embeddings", "rerank": "reranking"}


class EncoderService:
    def __init__(self, worker: Worker, model: EncoderModel) -> None:
        self.name, self.checkpoint = model.name, model.checkpoint
        self._worker = worker

    def start(self, work: EncoderWork, tokens: int) -> Batch:
        self._worker.submit([batch := Batch(self.name, work, tokens)])
        return batch


class Services:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._writers: dict[str, Service] = {}
        if isinstance(default := worker.host.default, LanguageModel):
            self._writers[default.name] = Service(worker, default)
        self._encoders: dict[str, EncoderService] = {}
        self._opening = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def find(self, name: str, kind: str = "language") -> Model:
        """A name that leaves the choice to the server means the first model of this kind."""
        if known := named(self._worker.host, name):
            return known
        for model in self._worker.host.models.values():
            if model.kind == kind:
                return model
        problem = f"this server offers no model for {USES[kind]}; see --offer"
        raise ApiError(404, problem, param="model", code="model_not_found")

    async def language(self, name: str) -> Service:
        if not isinstance(model := self.find(name), LanguageModel):
            raise _wrong_kind(model, "language")
        return await self._once(model, self._writers, partial(Service, self._worker, model))

    async def encoder(self, name: str, kind: Literal["embedding", "rerank"]) -> EncoderService:
        model = self.find(name, kind)
        if not (isinstance(model, EncoderModel) and model.kind == kind):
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
        return read()
    except LoadError as error:  # it has had no request, so the engine thread leaves it alone
        raise ApiError.of(model.failure(error)) from error


def _wrong_kind(model: Model, wanted: str) -> RequestError:
    problem = f"{model.name} is for {USES[model.kind]}, not for {USES[wanted]}"
    return RequestError(f"{problem}; /v1/models gives the kind of each model", "model")
