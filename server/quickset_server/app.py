"""The routes."""

import logging
import time

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from quickset_engine import RequestError

from .config import Config
from .errors import ApiError
from .openai.chat import ChatCompletions
from .prompts import Prompter
from .replies import Json
from .worker import Worker

log = logging.getLogger(__name__)


def create_app(worker: Worker, config: Config) -> FastAPI:
    app = FastAPI(title="Quickset", openapi_url=None)
    for kind in ApiError, RequestError, HTTPException, Exception:
        app.add_exception_handler(kind, _refuse)
    info = worker.info
    prompter = Prompter(worker.tokenizer, info.context)
    card = {
        "id": info.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "quickset",
        "max_model_len": info.context,
    }

    app.post("/v1/chat/completions")(ChatCompletions(worker, prompter, config).create)

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        return card

    @app.get("/health")
    async def health() -> Response:
        healthy = worker.is_healthy
        report = {
            "status": "ok" if healthy else "unavailable",
            "model": info.name,
            "drafter": info.drafter,
            "kernels": info.kernels,
            "kernel_fallbacks": info.fallbacks,
        }
        return JSONResponse(report, 200 if healthy else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(worker.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


async def _refuse(request: Request, cause: Exception) -> Response:
    error = ApiError.of(cause)
    log.warning("%s %.200r: %d %.300r", request.method, request.url.path, error.status, str(error))
    return JSONResponse(error.openai_body(), error.status, error.headers)
