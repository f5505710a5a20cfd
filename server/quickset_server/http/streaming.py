"""Sends a reply, streamed or whole, and abandons its work if the client leaves."""

import asyncio
import json
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from typing import Any

from sse_starlette import EventSourceResponse
from sse_starlette.sse import SendTimeoutError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ..chat.conversation import Json
from ..config import Config
from ..runtime.generation import Generation


def event(payload: Json) -> str:
    # ASCII only: some clients split lines at Unicode's other line separators too.
    return json.dumps(payload, separators=(",", ":"))


class StreamedReply(EventSourceResponse):
    def __init__(self, generation: Generation, events: AsyncIterator[Any], config: Config) -> None:
        super().__init__(
            events,
            ping=config.keep_alive_s,
            sep="\n",
            shutdown_grace_period=config.drain_s + 1,
            send_timeout=config.send_timeout_s,
        )
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(SendTimeoutError):
                await super().__call__(scope, receive, send)
        finally:
            self._generation.abandon()


async def whole_reply(
    generation: Generation, body: Coroutine[Any, Any, Json], request: Request
) -> Response:
    reply = asyncio.create_task(body)
    # The body has been read, so the next message can only be the disconnect.
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([reply, disconnect], return_when=asyncio.FIRST_COMPLETED)
        return JSONResponse(reply.result()) if reply.done() else Response(status_code=499)
    finally:
        generation.abandon()
        reply.cancel()
        disconnect.cancel()
