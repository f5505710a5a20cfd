"""A server's life: take the port, load the model, serve, drain, save."""

import asyncio
import errno
import gc
import logging
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn, cast

import uvicorn

from .app import create_app
from .config import Config
from .http.access import is_local_name, is_loopback
from .http.connections import Connection
from .runtime.worker import FindModels, Worker

log = logging.getLogger(__name__)

# asyncio accepts a whole backlog before any connection is counted, and each takes a file. So its
# backlog is small, and the system's is raised afterwards.
ACCEPT_AT_ONCE, BACKLOG = 64, 4096
LAST_WORDS_S = 2.0  # for clients to take their errors
SWITCH_INTERVAL_S = 0.001

Fault = Callable[[], str | None]  # why the engine, although it runs, can serve no more


class StartError(Exception):
    """The server cannot start. The message says why, in one line."""


def serve(config: Config, find: FindModels | None = None, fault: Fault = lambda: None) -> None:
    """Raises `StartError` if it cannot begin, and exits with status 1 if the engine dies."""
    for number in signal.SIGINT, signal.SIGTERM:  # while it serves, the server has its own
        signal.signal(number, lambda *_: _exit_now())
    # Bind first, so that a busy port shows at once; listen last, so that no client waits on a load.
    with _naming_the_address(config):
        family, kind, _, _, address = socket.getaddrinfo(
            config.host, config.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        _require_a_key_if_exposed(config, str(address[0]))
        with socket.socket(family, kind) as probe:  # BSD would bind beside a wildcard's listener
            probe.settimeout(1)
            if config.port and not probe.connect_ex(address):
                raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
        listener.bind(address)

    # Or each full collection walks all that was imported, in mid-round. A model stays collectable.
    gc.freeze()
    # The engine waits so long for the GIL after each native call while a body is being parsed.
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    log.info("Loading %s", config.model)
    worker = Worker(config, find)
    try:
        server = Server(worker, config, fault)
        with _naming_the_address(config):
            listener.listen(BACKLOG)
        host = f"[{config.host}]" if ":" in config.host else config.host
        info = worker.host.default.info
        log.info("Drafter: %s. Kernels: %s. Context: %d.", info.drafter, info.kernels, info.context)
        if others := list(worker.host.models)[1:]:
            log.info("Also offered: %s", ", ".join(others))
        log.info("Serving %s at http://%s:%d/v1", info.name, host, listener.getsockname()[1])
        server.run([listener])
        cause = fault() or (None if worker.is_alive else "the engine has stopped")
    finally:
        worker.stop()
    if cause:
        log.error("Exiting, because %s", cause)
        sys.exit(1)
    if worker.is_alive:
        _exit_now()


def _require_a_key_if_exposed(config: Config, address: str) -> None:
    """A server on loopback needs another name only when a proxy or a tunnel leads to it."""
    ways_in = [] if is_loopback(address) else [config.host]
    ways_in += [f"--allow-host {name}" for name in config.allow_hosts if not is_local_name(name)]
    if ways_in and config.is_local_only:
        raise StartError(
            f"anyone who can reach the server through {ways_in[0]} could use the model:"
            " set --api-key, or accept that with --allow-unauthenticated"
        )


def _exit_now() -> NoReturn:
    """The interpreter's own exit can abort the process while another thread is inside MLX."""
    os._exit(0)


class Server(uvicorn.Server):
    def __init__(self, worker: Worker, config: Config, fault: Fault = lambda: None) -> None:
        settings = uvicorn.Config(
            create_app(worker, config),
            http=cast(type[Connection], partial(Connection, config)),
            ws="none",
            backlog=ACCEPT_AT_ONCE,
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=round(config.drain_s + 2 * LAST_WORDS_S),
        )
        super().__init__(settings)
        self._worker, self._fault = worker, fault
        self._drain_s = config.drain_s
        self._closes_at = math.inf  # when all connections are dropped

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        """Ten times a second. True ends the server."""
        now = time.monotonic()
        if counter % 5 == 0:
            for connection in self._connections():
                connection.drop_if_overdue(now)
        if not self._worker.is_alive or self._fault():
            self._drain(0)
        return await super().on_tick(counter) or now > self._closes_at

    def handle_exit(self, sig: int, frame: object) -> None:
        """uvicorn's own would abandon the running tasks at the second signal."""
        if self.should_exit:
            self._drain(0)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._drain(self._drain_s)
        if requests := self._worker.num_requests:
            message = "Stopping once %d request(s) end, within %.0f s. Ctrl-C ends them now"
            log.info(message, requests, self._drain_s)
        closing = asyncio.create_task(super().shutdown(sockets))
        while not closing.done():
            await asyncio.wait([closing], timeout=0.1)
            for connection in self._connections() if time.monotonic() > self._closes_at else ():
                connection.drop()
        await closing

    def _drain(self, seconds: float) -> None:
        self._worker.drain(seconds, self._fault())
        self._closes_at = min(self._closes_at, time.monotonic() + seconds + LAST_WORDS_S)

    def _connections(self) -> list[Connection]:
        return cast(list[Connection], list(self.server_state.connections))


@contextmanager
def _naming_the_address(config: Config) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StartError(
            f"cannot listen on {config.host} port {config.port}: {cause}; see --host and --port"
        ) from error
