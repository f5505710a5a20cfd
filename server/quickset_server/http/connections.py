"""Drops the connections that a client leaves hanging, so that they cannot crowd out others."""

import asyncio
import logging
import time
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

from ..config import Config

log = logging.getLogger(__name__)


class Connection(H11Protocol):
    """uvicorn times only the pause between two requests, and its own cap refuses /health too."""

    def __init__(self, settings: Config, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._settings = settings
        self._received = 0
        self._awaited: tuple[str, object] | None = "headers", None
        self._since = time.monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._settings.max_connections:
            self._make_room()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def drop_if_overdue(self, now: float) -> None:
        """A body's time is kept by the request that reads it, which can still answer."""
        waited, settings = self._waited(now), self._settings
        match self._awaited:
            case "reader", _ if waited > settings.send_timeout_s:
                log.warning("Dropping a client that has taken no bytes for %.0f s", waited)
                self.drop()
            case "headers", _ if waited > settings.receive_timeout_s:
                self.drop()

    def drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()  # `close` would wait for the client to take what is unsent

    def _waited(self, now: float) -> float:
        """For how long the client has owed the server something, and made no progress."""
        awaited: tuple[str, object] | None = None
        if unsent := self.transport.get_write_buffer_size():
            awaited = "reader", unsent
        elif not self.cycle or self.cycle.response_complete:
            awaited = "headers", self.cycle  # single bytes are no progress here
        elif self.cycle.more_body:
            awaited = "body", self._received
        if awaited != self._awaited or not awaited:
            self._awaited, self._since = awaited, now
        return now - self._since

    def _make_room(self) -> None:
        """Drop an eighth at once, the longest idle first, so that a flood is seldom sorted."""
        now, connections = time.monotonic(), cast(set[Connection], self.connections)
        ranked = sorted(connections, key=lambda other: other._waited(now), reverse=True)
        idle = [other for other in ranked if other._awaited][: len(ranked) // 8 + 1]
        log.warning("%d connections are open, so %d idle ones are dropped", len(ranked), len(idle))
        for connection in idle:
            connection.drop()
