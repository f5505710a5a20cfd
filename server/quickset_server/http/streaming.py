"""Sends a reply, streamed or whole, and abandons its work if the client leaves."""

import asyncio
import json
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from typing import Any, Protocol

from sse_starlette import EventSourceResponse
from sse_starlette.sse import SendTimeoutError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ..config import Config

Json = dict[str, Any]


class Work(Protocol):
    def abandon(self) -> None:
        """Nobody is listening any more."""


def event(payload: Json) -> str:
    # ASCII only: some clients split lines at Unicode's other line separators too.
    return json.dumps(payload, separators=(",", ":"))


class StreamedReply(EventSourceResponse):
    def __init__(self, work: Work, events: AsyncIterator[Any], config: Config) -> None:
        super().__init__(
            events,
            ping=config.keep_alive_s,
            sep="\n",
            shutdown_grace_period=config.drain_s + 1,
            send_timeout=config.send_timeout_s,
        )
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(SendTimeoutError):
                await super().__call__(scope, receive, send)
        finally:
            self._work.abandon()


async def whole_reply(work: Work, body: Coroutine[Any, Any, Json], request: Request) -> Response:
    reply = asyncio.create_task(body)
    # The body has been read, so the next message can only be the disconnect.
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([reply, disconnect], return_when=asyncio.FIRST_COMPLETED)
        return JSONResponse(reply.result()) if reply.done() else Response(status_code=499)
    finally:
        work.abandon()
        reply.cancel()
        disconnect.cancel()
