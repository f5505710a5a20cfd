"""POST /v1/rerank. One reply has what Cohere's clients read, and what Jina's do."""

import uuid
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from quickset_engine.api import EncoderCheckpoint, RequestError, Text

from ..chat.conversation import Json
from ..http.bodies import read_body
from ..http.streaming import whole_reply
from ..http.threads import off_loop
from ..runtime.services import Services
from .encoding import Count, EncoderRequest

MAX_DOCUMENTS = 10_000  # as Cohere has it


def _all(value: Any) -> Any:
    """Clients of vLLM and Infinity write 0 or -1 for no limit."""
    return None if value in (0, -1) else value


class RerankRequest(EncoderRequest):
    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[list[Any], Field(max_length=MAX_DOCUMENTS)]
    top_n: Annotated[Count, BeforeValidator(_all)] = Field(
        None, validation_alias=AliasChoices("top_n", "top_k")
    )
    return_documents: bool = Field(
        True, validation_alias=AliasChoices("return_documents", "return_text")
    )
    rank_fields: Annotated[list[str], Field(min_length=1, max_length=64)] = Field(["text"])
    max_tokens_per_doc: Annotated[Count, BeforeValidator(_all)] = None
    instruction: str | None = None

    def text(self, index: int) -> str:
        document, place = self.documents[index], f"documents[{index}]"
        if isinstance(document, str):
            return document
        names = list(dict.fromkeys(self.rank_fields))
        if not isinstance(document, dict) or any(type(document.get(n)) is not str for n in names):
            problem = f"{place} must be a string, or an object with a string in each of {names}"
            raise RequestError(problem, place)
        return "\n".join(document[name] for name in names)


class Rerank:
    def __init__(self, services: Services) -> None:
        self._services = services

    async def create(self, http: Request) -> Response:
        body = await read_body(http, RerankRequest)
        service = await self._services.encoder(body.model, "rerank")
        pairs = await off_loop(self._pairs, body, service.checkpoint)
        tokens = sum(map(len, pairs))
        task = service.start(lambda encoder: encoder.rerank(pairs), tokens)

        async def reply() -> Json:
            scores = (await task.outcome()).tolist()
            best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
            return {
                "id": f"rerank-{uuid.uuid4().hex}",
                "model": service.name,
                "results": [_result(body, index, scores[index]) for index in best],
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
                "meta": {"tokens": {"input_tokens": tokens}} | _warnings(pairs),
            }

        return await whole_reply(task, reply(), http)

    def _pairs(self, body: RerankRequest, checkpoint: EncoderCheckpoint) -> list[Text]:
        documents = [body.text(index) for index in range(len(body.documents))]
        cut = body.cut(checkpoint, by_default=True)  # as Cohere and Jina do
        return checkpoint.pairs(
            body.query, documents, body.instruction, cut, body.max_tokens_per_doc
        )


def _warnings(pairs: list[Text]) -> Json:
    count = sum(pair.is_cut for pair in pairs)
    return {"warnings": [f"{count} of {len(pairs)} pairs were truncated"]} if count else {}


def _result(body: RerankRequest, index: int, score: float) -> Json:
    result, document = {"index": index, "relevance_score": score}, body.documents[index]
    shown = {"text": document} if isinstance(document, str) else document
    return result | {"document": shown} if body.return_documents else result
