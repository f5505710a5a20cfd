"""Sends a reply, streamed or whole, and abandons its work if the client leaves."""

import asyncio
import io
import json
import operator
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import suppress
from typing import Any, Protocol

from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..config import Config
from .errors import ApiError
from .threads import off_loop

Json = dict[str, Any]

# A callable in a reply stands for its result, which is then made only as it is written.
WHOLE = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=operator.call
)


class Work(Protocol):
    def abandon(self) -> None:
        """Nobody is listening any more."""


def event(payload: Json) -> str:
    # ASCII only: some clients split lines at Unicode's other line separators too.
    return json.dumps(payload, separators=(",", ":"), default=operator.call)


class StreamedReply(EventSourceResponse):
    def __init__(self, work: Work, events: AsyncIterator[Any], config: Config) -> None:
        super().__init__(
            events,
            ping=config.keep_alive_s,
            sep="\n",
            shutdown_grace_period=config.drain_s + 1,
        )
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._work.abandon()


class LinesReply(StreamingResponse):
    """One JSON object on each line, as Ollama streams. An error is the last of them."""

    def __init__(self, work: Work | None, objects: AsyncGenerator[Json, None]) -> None:
        super().__init__(self._lines(), media_type="application/x-ndjson")
        self._work, self._objects = work, objects

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self.stream_response(send))
        disconnect = asyncio.create_task(self.listen_for_disconnect(receive))
        try:
            await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if self._work:
                self._work.abandon()
            disconnect.cancel()
            sending.cancel()
        with suppress(asyncio.CancelledError):
            await sending
        await self._objects.aclose()

    async def _lines(self) -> AsyncIterator[str]:
        try:
            async for payload in self._objects:
                yield event(payload) + "\n"
        except ApiError as error:
            yield event(error.ollama_body()) + "\n"


async def whole_reply(work: Work, body: Coroutine[Any, Any, Json], request: Request) -> Response:
    reply = asyncio.create_task(body)
    # The body has been read, so the next message can only be the disconnect.
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([reply, disconnect], return_when=asyncio.FIRST_COMPLETED)
        return await json_reply(reply.result()) if reply.done() else Response(status_code=499)
    finally:
        work.abandon()
        reply.cancel()
        disconnect.cancel()


async def json_reply(reply: Json) -> Response:
    return Response(await off_loop(_encode, reply), media_type="application/json")


def _encode(reply: Json) -> bytes:
    """In Python, piece by piece: the encoder in C would hold the GIL for all of a large reply."""
    text = io.StringIO()
    text.writelines(WHOLE.iterencode(reply))
    return text.getvalue().encode()
