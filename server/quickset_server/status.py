"""GET /v1/models, /lora-adapters and /health."""

import time
from typing import Any

from fastapi.responses import JSONResponse, Response

from quickset_engine.api import ServedModel

from .chat.conversation import Json
from .runtime.names import Offer
from .runtime.services import Services
from .runtime.worker import Worker


class Status:
    def __init__(self, worker: Worker, services: Services) -> None:
        self._worker, self._host, self._services = worker, worker.host, services
        self._started = int(time.time())

    async def list_models(self) -> Json:
        cards = [*map(self._card, await self._services.offers())]
        page = {"first_id": cards[0]["id"], "last_id": cards[-1]["id"], "has_more": False}
        return {"object": "list", "data": cards, **page}

    async def retrieve_model(self, name: str) -> Json:
        return self._card(await self._services.find(name, self._host.default.kind))

    async def list_adapters(self, model: str = "") -> list[Json]:
        """List a model's adapters as llama.cpp does, with the scales that its name gives them."""
        offer = await self._services.find(model)
        return [
            {"id": number, "path": name, "scale": float(name == offer.adapter)}
            for number, name in enumerate(offer.model.options.adapters)
        ]

    async def health(self) -> Response:
        trouble, info = self._worker.trouble, self._host.default.info
        report = {
            "status": trouble or "ok",
            "model": info.name,
            "drafter": info.drafter,
            "kernels": info.kernels,
            "kernel_fallbacks": info.fallbacks,
            "same_bits": info.same_bits,
            "slow_layers": info.slow_layers,
            "models": [*map(self._condition, self._host.models.values())],
        }
        return JSONResponse(report, 503 if trouble else 200)

    def _card(self, offer: Offer) -> Json:
        """A card has OpenAI's fields, Anthropic's and then Quickset's own."""
        model = offer.model
        return {
            "id": offer.name,
            "object": "model",
            "created": self._started,
            "owned_by": "quickset",
            "type": "model",
            "display_name": offer.name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)),
            "lifecycle": "active",
            "max_input_tokens": model.capacity or model.context,
            "max_tokens": (model.capacity or model.context) if model.kind == "language" else None,
            "max_model_len": model.context,
            "capacity": model.capacity,
            "kind": model.kind,
            "input_modalities": ["text", "image"] if model.sees else ["text"],
            "loaded": offer.is_loaded,
            "parent": model.name if offer.adapter else None,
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
