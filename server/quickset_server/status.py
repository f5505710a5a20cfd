"""GET /v1/models and /health."""

import time
from typing import Any

from fastapi.responses import JSONResponse, Response

from quickset_engine.api import ServedModel

from .chat.conversation import Json
from .runtime.services import Services
from .runtime.worker import Worker


class Status:
    def __init__(self, worker: Worker, services: Services) -> None:
        self._worker, self._host, self._services = worker, worker.host, services
        self._started = int(time.time())

    async def list_models(self) -> Json:
        return {"object": "list", "data": [*map(self._card, self._host.models.values())]}

    async def retrieve_model(self, name: str) -> Json:
        return self._card(self._services.find(name, self._host.default.kind))

    async def health(self) -> Response:
        trouble, info = self._worker.trouble, self._host.default.info
        report = {
            "status": trouble or "ok",
            "model": info.name,
            "drafter": info.drafter,
            "kernels": info.kernels,
            "kernel_fallbacks": info.fallbacks,
            "slow_layers": info.slow_layers,
            "models": [*map(self._condition, self._host.models.values())],
        }
        return JSONResponse(report, 503 if trouble else 200)

    def _card(self, model: ServedModel[Any]) -> Json:
        return {
            "id": model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "quickset",
            "max_model_len": model.context,
            "capacity": model.capacity,
            "kind": model.kind,
            "input_modalities": ["text", "image"] if model.sees else ["text"],
            "loaded": model.state == "loaded",
        }

    def _condition(self, model: ServedModel[Any]) -> Json:
        is_drafting = model.kind == "language" and model.state == "loaded"
        return {
            "model": model.name,
            "kind": model.kind,
            "state": model.state,
            "drafter": model.info.drafter if is_drafting else None,
            "requests": self._worker.unfinished.count(model.name),
        }
