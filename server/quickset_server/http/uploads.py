"""Takes in the bytes of bodies, within limits on size, time and memory."""

import asyncio
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError
from .limits import MAX_BODY_BYTES, SMALL_BODY_BYTES

MIN_BYTES_PER_S = 16 << 10
MAX_ARRIVING_BYTES = 256 << 20  # of all bodies together
LINGER_S = 10


class Uploads:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._arriving = 0

    async def receive(self, request: Request) -> bytearray:
        too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        body, clock = bytearray(), asyncio.get_running_loop().time
        start = clock()
        try:
            async with asyncio.timeout(self._timeout_s) as timeout:
                async for chunk in request.stream():
                    body += chunk
                    self._arriving += len(chunk)
                    if len(body) > MAX_BODY_BYTES:
                        raise too_large
                    if len(body) > SMALL_BODY_BYTES and self._arriving > MAX_ARRIVING_BYTES:
                        message = "too many large bodies are arriving at once"
                        raise ApiError(429, message, headers={"Retry-After": "1"})
                    earned = start + len(body) / MIN_BYTES_PER_S
                    timeout.reschedule(min(clock(), earned) + self._timeout_s)
        except TimeoutError as error:
            message = f"the body came too slowly: {len(body)} bytes in {clock() - start:.0f} s"
            raise ApiError(408, message, headers={"Connection": "close"}) from error
        except ClientDisconnect as error:
            raise ApiError(400, "the client left before sending the whole body") from error
        finally:
            self._arriving -= len(body)
        return body


class Linger:
    """Middleware that discards the rest of a refused body before it lets the response end.

    Many clients read nothing until they have sent all. To them, a connection that closes with
    bytes unread is a reset, and the refusal is lost.
    """

    def __init__(self, app: ASGIApp, timeout_s: float) -> None:
        self._app = app
        self._timeout_s = min(timeout_s, LINGER_S)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_unread = scope["type"] == "http" and _has_body(Headers(scope=scope))

        async def watched() -> Message:
            nonlocal is_unread
            message = await receive()
            is_unread = message.get("more_body", False)
            return message

        async def lingering(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and is_unread:
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._timeout_s):
                        while is_unread:
                            await watched()
            await send(message)

        await self._app(scope, watched, lingering)


def _has_body(headers: Headers) -> bool:
    return "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
