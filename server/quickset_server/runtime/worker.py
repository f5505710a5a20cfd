"""The one thread that does all MLX work, and the bounded queue that leads to it."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue

from quickset_engine import Engine
from quickset_engine.backends import machine

from ..config import Config
from ..http.errors import ApiError
from ..metrics import Metrics
from .encoding import EncoderModel
from .language import DefaultModel, LanguageModel
from .offers import Offer, as_encoder, distinct, find_offers, spellings
from .registry import Registry
from .resident import Unfinished, Work
from .sharing import Model

log = logging.getLogger(__name__)

WATCH_EVERY_S = 0.1
IDLE_S = 0.1  # without a request, before the disk cache is written
SPARE_CONNECTIONS = 1 / 8  # of all, which no queue may take from /health

Load = Callable[[], Engine] | None  # None loads `config.model`, whichever kind it is


class Worker:
    """Loads the default model on a thread of its own, and returns once it is ready.

    A second thread watches it, so that no request waits on an engine that will never answer.
    """

    def __init__(self, load: Load, config: Config) -> None:
        self.unfinished = Unfinished()
        self._config = config
        self._inbox: SimpleQueue[Sequence[Work] | None] = SimpleQueue()
        self._places = min(
            config.engine.max_batch + config.max_queue,
            int(config.max_connections * (1 - SPARE_CONNECTIONS)),
        )
        self._preparing: set[asyncio.Task[object] | None] = set()  # the event loop's own
        self._stuck_at = self._drained_at = math.inf
        self._drained_for: str | None = None
        self._stopped = threading.Event()
        self._is_saving = False

        offers, ready = find_offers(config), Future[None]()
        self._thread = threading.Thread(target=self._run, args=(load, offers, ready), daemon=True)
        self._thread.start()
        if ready.exception():
            self._thread.join()
        ready.result()
        self.info = self.default.info
        if isinstance(self.default, LanguageModel):
            self.tokenizer = self.default.checkpoint.tokenizer
            self.vocabulary = self.default.checkpoint.vocabulary
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def engine(self) -> Engine | None:
        """The default model's, while it is loaded."""
        return self.default.engine if isinstance(self.default, LanguageModel) else None

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def num_requests(self) -> int:
        """Being prepared, waiting or running."""
        return len(self._preparing) + self.unfinished.num_requests

    @property
    def trouble(self) -> str | None:
        """Why requests cannot be served now."""
        if not self._thread.is_alive():
            return "the engine has stopped"
        if time.monotonic() > self._stuck_at:
            return f"the engine has been in one step for over {self._config.stall_s:g} s"
        return self._drained_for

    def check_room(self) -> None:
        """Refuse now what `submit` would, to spare the work of preparing a request."""
        if trouble := self.trouble:
            raise ApiError(503, trouble, headers={"Retry-After": "10"})
        if (requests := self.num_requests) >= self._places:
            message = f"the queue is full: {requests} requests are running or waiting"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Hold a place in the queue for the calling task, until it submits its jobs."""
        self.check_room()
        self._preparing.add(task := asyncio.current_task())
        try:
            yield
        finally:
            self._preparing.discard(task)

    def submit(self, jobs: Sequence[Work]) -> None:
        """The jobs of one request take one place."""
        self._preparing.discard(asyncio.current_task())
        self.check_room()
        self.unfinished.add(jobs)
        self._inbox.put(jobs)

    def drain(self, seconds: float, cause: str | None = None) -> None:
        """Take no more requests, and end with an error those that last longer than this."""
        self._drained_for = cause or self._drained_for or "the server is shutting down"
        self._drained_at = min(self._drained_at, time.monotonic() + seconds)

    def stop(self) -> None:
        self._stopped.set()
        self._inbox.put(None)
        self._thread.join(timeout=10)
        if self._is_saving:
            self._thread.join()

    def _run(self, load: Load, offers: list[Offer], ready: Future[None]) -> None:
        registry = None
        try:
            registry = self._open(load, offers)
            ready.set_result(None)
            self._serve(registry)
        except BaseException as error:
            if ready.done():
                log.exception("The engine has stopped")
            else:
                ready.set_exception(error)
        finally:
            if registry:
                registry.close()
            machine.release_thread()

    def _open(self, load: Load, offers: list[Offer]) -> Registry:
        self.default = default = self._load_default(load)
        _, *others = kept = distinct(offers := [default.offer, *offers])
        models: list[Model] = [default, *map(self._model_for, others)]
        options = default.options if isinstance(default, LanguageModel) else self._config.engine
        limit = options.memory or machine.safe_memory()
        registry = Registry(models, limit, self._config.idle_unload_s)
        self.models, self.names = registry.models, spellings(offers, kept)
        self.metrics = Metrics({model.name: model.metrics for model in models}, limit, self._config)
        return registry

    def _load_default(self, load: Load) -> LanguageModel | EncoderModel:
        name, options = self._config.model, self._config.engine
        if load is None and (offer := as_encoder(name, options)):
            model = EncoderModel(offer, options, self.unfinished)
            model.plan()
            model.load()
            return model
        return DefaultModel(load or partial(Engine, name, options), self.unfinished)

    def _model_for(self, offer: Offer) -> Model:
        kind = LanguageModel if offer.kind == "language" else EncoderModel
        return kind(offer, self._config.engine, self.unfinished)

    def _serve(self, registry: Registry) -> None:
        while self._take_requests(registry):
            registry.admit()  # a load is no stall, however long it takes
            self._stuck_at = time.monotonic() + self._config.stall_s
            registry.step()
            self._stuck_at = math.inf
        self._is_saving = True
        registry.save()

    def _take_requests(self, registry: Registry) -> bool:
        """Take in all that have come. If there is nothing to do, wait. False means stop."""
        with suppress(Empty):
            while not (registry.has_work and self._inbox.empty()):
                if (request := self._next_request(registry)) is None:
                    return False
                registry.add(request)
        return True

    def _next_request(self, registry: Registry) -> Sequence[Work] | None:
        """Meanwhile write the disk cache, a file at a time. `Empty` means a model has expired."""
        with suppress(Empty):
            return self._inbox.get(timeout=IDLE_S)
        while self._inbox.empty() and registry.write_cache():
            pass
        seconds = max(0, registry.next_expiry - time.monotonic())
        return self._inbox.get(timeout=min(seconds, threading.TIMEOUT_MAX / 2))

    def _watch(self) -> None:
        while not self._stopped.wait(WATCH_EVERY_S):
            overdue = time.monotonic() > min(self._stuck_at, self._drained_at)
            if (overdue or not self._thread.is_alive()) and (works := list(self.unfinished.works)):
                trouble = self.trouble or "the engine has stalled"
                log.error("Ending %d request(s): %s", len(works), trouble)
                for work in works:
                    self.models[work.model].fail(work, ApiError(503, trouble))
