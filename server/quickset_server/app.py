"""The routes."""

from collections.abc import AsyncIterator
from functools import partial

from fastapi import Depends, FastAPI, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from quickset_engine.api import RequestError

from . import page
from .config import Config
from .http.access import protect
from .http.bodies import receive_body
from .http.errors import ApiError, refuse
from .http.paths import Paths, no_route
from .http.uploads import Linger, Uploads
from .protocols.anthropic.messages import Messages
from .protocols.documents import Documents
from .protocols.infill import Infills
from .protocols.ollama.models import Models
from .protocols.ollama.replies import Replies
from .protocols.openai.chat import ChatCompletions
from .protocols.openai.completions import Completions
from .protocols.openai.embeddings import Embeddings
from .protocols.openai.responses import Responses
from .protocols.rerank import Rerank
from .protocols.tokens import Tokens
from .runtime.services import Services
from .runtime.worker import Worker
from .status import Status


def create_app(worker: Worker, config: Config) -> FastAPI:
    app = FastAPI(title="Quickset", openapi_url=None)
    for kind in ApiError, RequestError, HTTPException, Exception:
        app.add_exception_handler(kind, refuse)
    protect(app, config)
    app.add_middleware(Linger, timeout_s=config.receive_timeout_s)
    app.state.uploads = Uploads(config.receive_timeout_s)
    app.add_middleware(Paths, routes=app.routes)
    app.router.default = no_route
    app.include_router(page.router)
    app.state.metrics = worker.metrics
    services = Services(worker)

    async def has_room(http: Request) -> AsyncIterator[None]:
        """A request takes a place once its body is here, so a slow sender keeps nobody out."""
        worker.check_room()
        await receive_body(http)
        with worker.preparing():
            yield

    post = partial(app.post, dependencies=[Depends(has_room, scope="function")])
    documents = Documents()
    chats = ChatCompletions(services, documents, config)
    responses = Responses(services, documents, config)
    messages = Messages(services, documents, config)
    completions, tokens = Completions(services, config), Tokens(services)
    post("/v1/chat/completions")(chats.create)
    post("/v1/chat/completions/input_tokens")(chats.count_tokens)
    post("/v1/completions")(completions.create)
    post("/v1/responses")(responses.create)
    post("/v1/responses/input_tokens")(responses.count_tokens)
    app.get("/v1/responses/{name}")(responses.retrieve)
    app.get("/v1/responses/{name}/input_items")(responses.list_input)
    app.delete("/v1/responses/{name}")(responses.delete)
    post("/v1/messages")(messages.create)
    post("/v1/messages/count_tokens")(messages.count_tokens)
    post("/v1/embeddings")(Embeddings(services, config).create)
    for path in "/v1/rerank", "/v2/rerank":
        post(path)(Rerank(services).create)
    post("/apply-template")(chats.apply_template)
    post("/tokenize")(tokens.tokenize)
    post("/detokenize")(tokens.detokenize)
    post("/infill")(Infills(services).create)

    replies, models = Replies(services, documents), Models(worker, services, config)
    post("/api/chat")(replies.chat)
    post("/api/generate")(replies.generate)
    post("/api/embed")(replies.embed)
    post("/api/embeddings")(replies.embeddings)
    post("/api/show")(models.show)
    app.post("/api/pull")(models.pull)
    app.delete("/api/delete")(models.delete)
    app.api_route("/api/tags", methods=["GET", "HEAD"])(models.tags)
    app.api_route("/api/version", methods=["GET", "HEAD"])(models.version)
    app.get("/api/ps")(models.ps)

    status = Status(worker, services)
    app.get("/v1/models")(status.list_models)
    app.get("/v1/models/{name:path}")(status.retrieve_model)
    app.get("/lora-adapters")(status.list_adapters)
    app.get("/health")(status.health)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(worker.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app
