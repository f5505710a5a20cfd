"""GET /v1/models and /health."""

import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from fastapi.responses import JSONResponse, Response

from quickset_engine import LoadError
from quickset_engine.models import Checkpoint
from quickset_engine.models.vision import image_format

from .chat.conversation import Json
from .runtime.language import LanguageModel
from .runtime.services import Services
from .runtime.sharing import Model
from .runtime.worker import Worker


class Status:
    def __init__(self, worker: Worker, services: Services) -> None:
        self._worker, self._services = worker, services
        self._started = int(time.time())

    async def list_models(self) -> Json:
        return {"object": "list", "data": [*map(self._card, self._worker.models.values())]}

    async def retrieve_model(self, name: str) -> Json:
        return self._card(self._services.find(name, self._worker.default.offer.kind))

    async def health(self) -> Response:
        trouble, info = self._worker.trouble, self._worker.default.info
        report = {
            "status": trouble or "ok",
            "model": info.name,
            "drafter": info.drafter,
            "kernels": info.kernels,
            "kernel_fallbacks": info.fallbacks,
            "slow_layers": info.slow_layers,
            "models": [*map(self._condition, self._worker.models.values())],
        }
        return JSONResponse(report, 503 if trouble else 200)

    def _card(self, model: Model) -> Json:
        return {
            "id": model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "quickset",
            "max_model_len": model.context,
            "capacity": model.capacity,
            "kind": model.offer.kind,
            "input_modalities": ["text", "image"] if _sees(model) else ["text"],
            "loaded": model.state == "loaded",
        }

    def _condition(self, model: Model) -> Json:
        engine = model.engine if isinstance(model, LanguageModel) else None
        return {
            "model": model.name,
            "kind": model.offer.kind,
            "state": model.state,
            "drafter": engine and engine.info.drafter,
            "requests": self._worker.unfinished.count(model.name),
        }


def _sees(model: Model) -> bool:
    if isinstance(model, LanguageModel) and (engine := model.engine):
        return engine.info.vision is not None
    return _has_tower(model.offer.folder)


@cache
def _has_tower(folder: Path) -> bool:
    with suppress(LoadError):  # that shows when the model is loaded
        return image_format(Checkpoint(str(folder))) is not None
    return False
