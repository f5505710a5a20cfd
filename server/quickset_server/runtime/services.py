"""Finds the model that a request names. None of this waits for its weights."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar

from quickset_engine.api import (
    EncoderModel,
    EncoderWork,
    Host,
    LanguageModel,
    LoadError,
    Request,
    RequestError,
    ServedModel,
)

from ..http.errors import ApiError
from ..http.threads import off_loop
from .job import Batch
from .names import Offer, default_of, named, offers
from .service import Service
from .worker import Worker

Model = ServedModel[Any]
Opened = TypeVar("Opened")
USES = {"language": "writing text", "embedding": "embeddings", "rerank": "reranking"}


class EncoderService:
    def __init__(self, worker: Worker, model: EncoderModel) -> None:
        self.name, self.checkpoint = model.name, model.checkpoint
        self._worker, self.offer = worker, Offer(model)

    def start(self, work: EncoderWork, tokens: int) -> Batch:
        self._worker.submit([batch := Batch(self.name, work, tokens)])
        return batch


class Services:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._writers: dict[Offer, Service] = {}
        if isinstance(model := worker.host.default, LanguageModel):
            default = default_of(model)
            self._writers[default] = Service(worker, model, default.adapter)
        self._encoders: dict[Offer, EncoderService] = {}
        self._opening = defaultdict[Offer, asyncio.Lock](asyncio.Lock)

    async def offers(self) -> list[Offer]:
        await self._worker.refresh()
        return offers(self._worker.host)

    async def find(self, name: str, kind: str = "language") -> Offer:
        """A name that leaves the choice to the server means the first model of this kind."""
        host = self._worker.host
        if not _settled(host, name, kind):
            await self._worker.refresh()
        if offer := named(host, name) or _first(host, kind):
            return offer
        problem = f"this server offers no model for {USES[kind]}; see --offer"
        raise ApiError(404, problem, param="model", code="model_not_found")

    async def language(self, name: str) -> Service:
        model, adapter = offer = await self.find(name)
        if not isinstance(model, LanguageModel):
            raise _wrong_kind(model, "language")
        return await self._once(
            offer, self._writers, partial(Service, self._worker, model, adapter)
        )

    async def encoder(self, name: str, kind: Literal["embedding", "rerank"]) -> EncoderService:
        model, _ = offer = await self.find(name, kind)
        if not (isinstance(model, EncoderModel) and model.kind == kind):
            raise _wrong_kind(model, kind)
        return await self._once(offer, self._encoders, partial(EncoderService, self._worker, model))

    async def load(self, offer: Offer) -> None:
        """Load it by the smallest of requests, so that it waits for room as any other would."""
        if not offer.is_loaded:
            adapters = {offer.adapter: 1.0} if offer.adapter else {}
            is_language = isinstance(offer.model, LanguageModel)
            work = Request([0], max_tokens=1, adapters=adapters) if is_language else _nothing
            self._worker.submit([job := Batch(offer.model.name, work, 0)])
            await job.outcome()

    def keep_alive(self, offer: Offer, seconds: float | None) -> None:
        """Call it after submitting a request, so that the time counts from that one's end."""
        if seconds is not None:
            host = self._worker.host
            self._worker.call(partial(host.keep_alive, offer.model, seconds, offer.adapter))

    async def unload(self, offer: Offer) -> None:
        """Return once it is unloaded, or at once if it has requests to finish first."""
        self.keep_alive(offer, 0)
        await self._worker.ask(lambda: None)

    async def withdraw(self, model: Model) -> None:
        await self._worker.ask(partial(self._worker.host.withdraw, model))
        self._writers = {offer: s for offer, s in self._writers.items() if offer.model is not model}
        self._encoders.pop(Offer(model), None)

    async def _once(
        self, offer: Offer, opened: dict[Offer, Opened], read: Callable[[], Opened]
    ) -> Opened:
        """A model's tokenizer is read at its first request, and kept."""
        async with self._opening[offer]:
            if offer not in opened:
                opened[offer] = await off_loop(_open, offer.model, read)
        return opened[offer]


def _settled(host: Host, name: str, kind: str) -> Offer | None:
    """Find what a name means, unless a model that was pulled since could change that."""
    with suppress(ApiError):
        return named(host, name) or _first(host, kind)
    return None


def _first(host: Host, kind: str) -> Offer | None:
    return next((default_of(model) for model in host.models.values() if model.kind == kind), None)


def _nothing(_: object) -> Generator[None, None, None]:
    yield


def _open(model: Model, read: Callable[[], Opened]) -> Opened:
    try:
        return read()
    except LoadError as error:  # it has had no request, so the engine thread leaves it alone
        raise ApiError.of(model.failure(error)) from error


def _wrong_kind(model: Model, wanted: str) -> RequestError:
    problem = f"{model.name} is for {USES[model.kind]}, not for {USES[wanted]}"
    return RequestError(f"{problem}; /v1/models gives the kind of each model", "model")
