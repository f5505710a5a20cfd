"""The routes."""

import time

from fastapi import Depends, FastAPI
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from quickset_engine import RequestError

from . import page
from .chat.conversation import Json
from .config import Config
from .http.access import protect
from .http.errors import ApiError, refuse
from .http.paths import Paths, no_route
from .protocols.anthropic.messages import Messages
from .protocols.openai.chat import ChatCompletions
from .protocols.openai.completions import Completions
from .protocols.openai.responses import Responses
from .protocols.tokens import Tokens
from .runtime.service import Service
from .runtime.worker import Worker


def create_app(worker: Worker, config: Config) -> FastAPI:
    app = FastAPI(title="Quickset", openapi_url=None)
    for kind in ApiError, RequestError, HTTPException, Exception:
        app.add_exception_handler(kind, refuse)
    protect(app, config)
    app.add_middleware(Paths, routes=app.routes)
    app.router.default = no_route
    app.include_router(page.router)
    app.state.metrics = worker.metrics
    info = worker.info
    service = Service(worker)
    card = {
        "id": info.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "quickset",
        "max_model_len": info.context,
    }

    async def has_room() -> None:
        worker.check_room()

    generating = [Depends(has_room)]
    chats, completions = ChatCompletions(service, config), Completions(service, config)
    responses, messages = Responses(service, config), Messages(service, config)
    tokens = Tokens(service)
    app.post("/v1/chat/completions", dependencies=generating)(chats.create)
    app.post("/v1/chat/completions/input_tokens")(chats.count_tokens)
    app.post("/v1/completions", dependencies=generating)(completions.create)
    app.post("/v1/responses", dependencies=generating)(responses.create)
    app.post("/v1/responses/input_tokens")(responses.count_tokens)
    app.get("/v1/responses/{name}")(responses.retrieve)
    app.delete("/v1/responses/{name}")(responses.delete)
    app.post("/v1/messages", dependencies=generating)(messages.create)
    app.post("/v1/messages/count_tokens")(messages.count_tokens)
    app.post("/apply-template")(chats.apply_template)
    app.post("/tokenize")(tokens.tokenize)
    app.post("/detokenize")(tokens.detokenize)

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        return card

    @app.get("/health")
    async def health() -> Response:
        trouble = worker.trouble
        report = {
            "status": trouble or "ok",
            "model": info.name,
            "drafter": info.drafter,
            "kernels": info.kernels,
            "kernel_fallbacks": info.fallbacks,
        }
        return JSONResponse(report, 503 if trouble else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(worker.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app
