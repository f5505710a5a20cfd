"""The host owns the memory limit, the loaded models and the order of their steps."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..backends import machine
from ..checkpoints.locating import offline
from ..errors import LoadError, RequestError
from ..loading import catalog
from . import sharing
from .language import LanguageModel
from .served import Job, Updates
from .sharing import Model, with_caches

log = logging.getLogger(__name__)

Jobs = Sequence[Job[Any]]  # of one request


class Host:
    """Loads a model when a request names it, and unloads idle ones to make room.

    It is synchronous, and bound to the thread that creates it: `submit` requests, and call `admit`
    and `step` in turn while it `has_work`. Both return updates, and every job gets a last one.

    Requests are admitted in order, so one that must wait for a rival's memory holds back the
    rival's later ones. When its model has loaded, all that wait for that model join it. A model is
    busy from a request's admission to its end.
    """

    def __init__(self, models: Sequence[Model], idle_s: float | None = None) -> None:
        """Load the first model, which is the default. Only this load may download anything."""
        self.default = default = models[0]
        self.models = {model.name: model for model in models}
        self.limit = default.options.memory or machine.safe_memory()
        self.idle_s = math.inf if idle_s is None else idle_s
        self._loaded = [default]  # the least recently used first
        self._waiting: list[Jobs] = []
        default.plan()
        default.load()
        default.state, default.used_at = "loaded", time.monotonic()

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._busy)

    @property
    def patience(self) -> float:
        """The seconds after which `admit` is due, even if no request has come."""
        tending = [model.tend_every_s for model in self._loaded]
        return max(0, min([self._next_expiry - time.monotonic(), *tending]))

    @property
    def _next_expiry(self) -> float:
        """The time at which the next idle model is due to be unloaded."""
        return min(map(self.expiry, self._idle), default=math.inf)

    def expiry(self, model: Model) -> float:
        """Return the time at which a model is due to be unloaded, if no request comes."""
        return model.used_at + (self.idle_s if model.keep_alive_s is None else model.keep_alive_s)

    def keep_alive(self, model: Model, seconds: float, adapter: str = "") -> None:
        """Have a model, or one of its adapters, unloaded once it has been idle for so long."""
        if adapter and isinstance(model, LanguageModel):
            model.adapters_alive_s[adapter] = seconds
        elif model.can_unload:
            model.keep_alive_s = seconds

    def offer(self, models: Sequence[Model]) -> None:
        """Other threads read `models`, so it is replaced and never changed."""
        self.models = self.models | {model.name: model for model in models}

    def withdraw(self, model: Model) -> None:
        """Unload a model and stop offering it."""
        if model is self.default or model.is_busy or self._waiting_for(model):
            cause = "the server's default" if model is self.default else "in use"
            raise RequestError(f"{model.name} is {cause}", "model")
        if model in self._loaded:
            self._unload(model, "for good")
        self.models = {name: other for name, other in self.models.items() if other is not model}

    def find(self, name: str) -> Model | None:
        """Look a model up by its name, with or without the owner, its source or its short name."""
        wanted, models = name.strip().lower(), self.models.values()
        short = {repository: name for name, repository in catalog.MODELS.items()}
        names = [(model.name, model) for model in models]
        for model in models:
            for alias in model.aliases:
                names += [(a, model) for a in (alias, Path(alias).name, short.get(alias)) if a]
        return next((model for name, model in names if name.lower() == wanted), None)

    def submit(self, request: Jobs) -> None:
        self._waiting.append(request)

    def admit(self) -> Updates:
        """Hand waiting requests to their models. This is where loads take their time.

        It also unloads the models that have been idle for too long, and tends the others.
        """
        left = [r for r in self._waiting if r[0].abandoned or r[0].model not in self.models]
        ended = [job.end("abort") for job in self._withdraw(left)]
        while self._waiting:
            model = self.models[self._waiting[0][0].model]
            try:
                with offline():
                    model.plan()
                    if not self._join(model, self._waiting[0]):
                        break
            except Exception as error:  # one broken model must not end the others
                ended += self._give_up(model, error)
            if model.state == "failed":
                machine.free_memory()  # now that no traceback refers to its weights
        while time.monotonic() >= self._next_expiry:
            model = min(self._idle, key=self.expiry)
            seconds = self.expiry(model) - model.used_at
            self._unload(model, f"after {seconds:g} s without a request")
        for model in self._loaded:
            model.tend()
        for model in with_caches(self._loaded):
            model.expire_adapters(self.idle_s)
        return ended

    def step(self) -> Updates:
        """Run one step of the busy model whose turn it is."""
        updates: Updates = []
        has_encoder = len(with_caches(self._busy)) < len(self._busy)
        for model in self._busy:
            if isinstance(model, LanguageModel):
                updates += model.start()  # so that the room is made for the very jobs that run
            if not self._make_room(model) and has_encoder and isinstance(model, LanguageModel):
                continue  # until the encoder has ended, and leaves its memory
            updates += model.step()
            model.used_at = time.monotonic()
            self._loaded.sort(key=lambda model: model.used_at)
            break
        return updates

    def write_cache(self) -> bool:
        """Write one file of the disk cache, for a caller that is idle. False if none was due."""
        return any(model.write_cache() for model in with_caches(self._loaded))

    def save(self) -> None:
        for model in with_caches(self._loaded):
            model.save()

    def close(self) -> None:
        for model in self._loaded:
            model.unload()

    @property
    def _busy(self) -> list[Model]:
        return [model for model in self._loaded if model.is_busy]

    @property
    def _idle(self) -> list[Model]:
        return [model for model in self._loaded if not model.is_busy]

    def _join(self, model: Model, first: Jobs) -> bool:
        if not sharing.can_join(self.limit, self._busy, model, first):
            return False
        was_busy = model.is_busy
        if model.state != "loaded":
            self._load(model)
        for request in [first] if was_busy else self._waiting_for(model):
            if request is first or sharing.can_join(self.limit, self._busy, model, request):
                model.add(self._withdraw([request]))
        return True

    def _load(self, model: Model) -> None:
        log.info("Loading %s", model.name)
        model.state, started = "loading", time.monotonic()
        self._loaded.append(model)
        self._make_room(model)
        model.load()
        model.state, model.used_at = "loaded", time.monotonic()
        model.loads += 1
        model.load_seconds += model.used_at - started
        log.info("Loaded %s in %.1f s", model.name, model.used_at - started)

    def _make_room(self, model: Model) -> bool:
        """Return False if the batches want more than there is, even with no idle model left."""
        while (is_short := sharing.spare(self.limit, self._loaded, model) < 0) and (
            idle := [other for other in self._idle if other is not model]
        ):
            self._unload(idle[0], f"to make room for {model.name}")
        sharing.allot(self.limit, self._loaded[::-1], model)
        return not is_short

    def _unload(self, model: Model, reason: str) -> None:
        log.info("Unloading %s %s", model.name, reason)
        if isinstance(model, LanguageModel):
            model.save(is_unloading=True)
        model.unload()
        model.state, model.keep_alive_s = "unloaded", None
        self._loaded.remove(model)
        machine.free_memory()

    def _give_up(self, model: Model, cause: Exception) -> Updates:
        """End the requests that wait for a model which failed to load. A later one tries again."""
        error = model.failure(cause)
        log.error("%s", error, exc_info=not isinstance(cause, LoadError))
        model.unload()
        self._loaded = [other for other in self._loaded if other is not model]
        return [job.end("error", error) for job in self._withdraw(self._waiting_for(model))]

    def _waiting_for(self, model: Model) -> list[Jobs]:
        return [request for request in self._waiting if request[0].model == model.name]

    def _withdraw(self, requests: Sequence[Jobs]) -> Jobs:
        for request in requests:
            self._waiting.remove(request)
        return [job for request in requests for job in request]
