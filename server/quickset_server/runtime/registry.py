"""Loads a model when a request names it, and unloads idle ones to make room."""

import logging
import math
import time
from collections.abc import Sequence

from quickset_engine import LoadError
from quickset_engine.backends import machine
from quickset_engine.errors import one_line
from quickset_engine.models.locating import offline

from ..http.errors import ApiError
from . import sharing
from .resident import Work
from .sharing import Model

log = logging.getLogger(__name__)


class Registry:
    """Lives on the engine thread. A model is busy from a request's admission to its end.

    Requests are admitted in order, so one that must wait for a rival's memory holds back the
    rival's later ones. When its model has loaded, all that wait for that model join it.
    """

    def __init__(self, models: Sequence[Model], limit: int, idle_s: float | None) -> None:
        """The first model is loaded already."""
        self.models = {model.name: model for model in models}
        self._limit = limit
        self._idle_s = math.inf if idle_s is None else idle_s
        self._loaded = [models[0]]
        self._waiting: list[Sequence[Work]] = []
        models[0].state, models[0].used_at = "loaded", time.monotonic()

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._busy)

    @property
    def next_expiry(self) -> float:
        """When the next idle model is due to be unloaded."""
        return min((model.used_at for model in self._idle), default=math.inf) + self._idle_s

    def add(self, request: Sequence[Work]) -> None:
        self._waiting.append(request)

    def admit(self) -> None:
        """Hand requests to their models. This is where loads take their time."""
        for request in [request for request in self._waiting if request[0].abandoned]:
            self._refuse(request, ApiError.client_left())
        while self._waiting:
            model = self.models[self._waiting[0][0].model]
            try:
                with offline():
                    model.plan()
                    if not self._join(model, self._waiting[0]):
                        break
            except Exception as error:
                self._give_up(model, error)
            if model.state == "failed":
                machine.free_memory()  # now that no traceback refers to its weights
        while time.monotonic() >= self.next_expiry:
            self._unload(self._idle[0], f"after {self._idle_s:g} s without a request")

    def step(self) -> None:
        """One step of each busy model."""
        for model in self._busy:
            if len(self.models) > 1 and not self._make_room(model) and self._must_wait(model):
                continue
            model.step()
            model.used_at = time.monotonic()

    def write_cache(self) -> bool:
        return any(model.write_cache() for model in self._loaded)

    def save(self) -> None:
        for model in self._loaded:
            model.save()

    def close(self) -> None:
        for model in self._loaded:
            model.unload()

    @property
    def _busy(self) -> list[Model]:
        return [model for model in self._loaded if model.is_busy]

    @property
    def _idle(self) -> list[Model]:
        """The least recently used first."""
        return sorted((m for m in self._loaded if not m.is_busy), key=lambda m: m.used_at)

    def _join(self, model: Model, first: Sequence[Work]) -> bool:
        if not sharing.can_join(self._limit, self._busy, model, first):
            return False
        was_busy = model.is_busy
        if model.state != "loaded":
            self._load(model)
        for request in [first] if was_busy else self._waiting_for(model):
            if request is first or sharing.can_join(self._limit, self._busy, model, request):
                self._waiting.remove(request)
                model.add(request)
        return True

    def _load(self, model: Model) -> None:
        log.info("Loading %s", model.name)
        model.state, started = "loading", time.monotonic()
        self._loaded.append(model)
        self._make_room(model)
        model.load()
        model.state, model.used_at = "loaded", time.monotonic()
        model.metrics.count_load(model.used_at - started)
        log.info("Loaded %s in %.1f s", model.name, model.used_at - started)

    def _make_room(self, model: Model) -> bool:
        """False if the running requests want more than there is, even with no idle model left."""
        while (is_short := sharing.spare(self._limit, self._loaded, model) < 0) and (
            idle := [other for other in self._idle if other is not model]
        ):
            self._unload(idle[0], f"to make room for {model.name}")
        sharing.allot(self._limit, sorted(self._loaded, key=lambda m: m.used_at), model)
        return not is_short

    def _must_wait(self, model: Model) -> bool:
        """For an encoder to end and leave its memory."""
        return model.grows and not all(other.grows for other in self._busy)

    def _unload(self, model: Model, reason: str) -> None:
        log.info("Unloading %s %s", model.name, reason)
        model.save(is_unloading=True)
        model.unload()
        model.state = "unloaded"
        self._loaded.remove(model)
        machine.free_memory()

    def _give_up(self, model: Model, error: Exception) -> None:
        """On the requests that wait for it now. A later one tries again."""
        message = f"{model.name} could not be loaded: {one_line(error)}"
        log.error("%s", message, exc_info=not isinstance(error, LoadError))
        model.unload()
        model.state = "failed"
        model.metrics.count_load(None)
        self._loaded = [other for other in self._loaded if other is not model]
        for request in self._waiting_for(model):
            self._refuse(request, load_failure(message))

    def _waiting_for(self, model: Model) -> list[Sequence[Work]]:
        return [request for request in self._waiting if request[0].model == model.name]

    def _refuse(self, request: Sequence[Work], error: ApiError) -> None:
        self._waiting.remove(request)
        for work in request:
            self.models[work.model].fail(work, error)


def load_failure(message: str) -> ApiError:
    """The official SDKs would repeat a request that got this status, and with it the load."""
    return ApiError(500, message, code="model_load_failed", headers={"X-Should-Retry": "false"})
