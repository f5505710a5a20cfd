"""POST /tokenize and /detokenize, in llama.cpp's form."""

from typing import Annotated

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import Response

from quickset_engine.api import RequestError

from ..chat.conversation import Json
from ..http.bodies import Schema, read_body
from ..http.streaming import json_reply
from ..http.threads import off_loop
from ..runtime.service import Service
from ..runtime.services import Services

MAX_LENGTH = 1 << 20  # in characters or in tokens


class TokenizeRequest(Schema):
    model: str = ""
    content: str = Field(max_length=MAX_LENGTH, validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(Schema):
    model: str = ""
    tokens: Annotated[list[int], Field(max_length=MAX_LENGTH)]


class Tokens:
    def __init__(self, services: Services) -> None:
        self._services = services

    async def tokenize(self, http: Request) -> Response:
        body = await read_body(http, TokenizeRequest)
        service = await self._services.language(body.model)
        return await json_reply(await off_loop(_tokenize, service, body))

    async def detokenize(self, http: Request) -> Json:
        body = await read_body(http, DetokenizeRequest)
        service = await self._services.language(body.model)
        vocab = service.info.vocab
        if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < vocab:
            raise RequestError(f"tokens: ids must lie between 0 and {vocab - 1}", "tokens")
        return {"content": await service.decode(body.tokens)}


def _tokenize(service: Service, body: TokenizeRequest) -> Json:
    tokens = service.tokenize(body.content, body.add_special, body.parse_special)
    return {"tokens": [_piece(service, t) for t in tokens] if body.with_pieces else tokens}


def _piece(service: Service, token: int) -> Json:
    """A token that is only part of a character is given as its bytes."""
    data = service.vocabulary.bytes_of(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}
